"""The maths grader beside Math-Verify alone: labelled cases, GSM8K's labels, and speed.

python benchmarks/math_grader.py tests/graders/grading_cases.jsonl example_model_solutions.jsonl
"""

import argparse
import functools
import json
import logging
import multiprocessing.pool
import sys
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import math_verify

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from marsjax import grade_math


def _math_verify(response: str, reference: str) -> bool:
    return math_verify.verify(
        math_verify.parse(f"\\boxed{{{reference}}}", parsing_timeout=None),
        math_verify.parse(response, parsing_timeout=None),
        timeout_seconds=None,
    )


@functools.cache
def _process() -> multiprocessing.pool.Pool:
    """Returns a pool of one process, which has already loaded Math-Verify."""
    pool = multiprocessing.get_context("spawn").Pool(1, logging.disable)
    pool.apply(_math_verify, ("1", "1"))  # starting is not charged to an answer
    return pool


def math_verify_alone(response: str, reference: str) -> bool:
    """Returns Math-Verify's own verdict, or False after 5 seconds.

    It runs in a process that can be killed, since a power tower would never end.
    """
    try:
        return _process().apply_async(_math_verify, (response, reference)).get(5)
    except multiprocessing.TimeoutError:
        _process().terminate()
        _process.cache_clear()
        return False


GRADERS: dict[str, Callable[[str, str], bool]] = {
    "marsjax": grade_math,
    "Math-Verify": math_verify_alone,
}


def read(path: Path) -> list[dict[str, Any]]:
    """Returns the rows of a JSON Lines file."""
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def graded(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the rows, each with every grader's verdict under that grader's name."""
    return [
        row | {name: grader(row["response"], row["reference"]) for name, grader in GRADERS.items()}
        for row in rows
    ]


def report(kind: str, rows: list[dict[str, Any]]) -> None:
    """Prints how many rows each grader got right, and how many it wrongly accepted."""
    scores = {
        name: {
            "right": sum(row[name] == row["correct"] for row in rows),
            "wrongly_accepted": sum(row[name] and not row["correct"] for row in rows),
        }
        for name in GRADERS
    }
    print(json.dumps({"kind": kind, "rows": len(rows), **scores}), flush=True)


def main() -> None:
    """Prints the scores for each kind of case and for GSM8K, and then the grader's speed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("gsm8k", type=Path, nargs="?")
    paths = parser.parse_args()
    cases = graded(read(paths.cases))
    for kind in dict.fromkeys(row["kind"] for row in cases):
        report(kind, [row for row in cases if row["kind"] == kind])
    report("all cases", cases)
    if paths.gsm8k:
        solutions = [
            {"response": each["solution"], "reference": answer, "correct": each["is_correct"]}
            for row in read(paths.gsm8k)
            for answer in [row["ground_truth"].rpartition("A: ")[2]]
            for each in row.values()
            if isinstance(each, dict)
        ]
        report("GSM8K", graded(solutions))
    _process().terminate()
    for reply in ("The answer is \\boxed{42}.", "The answer is \\boxed{41}.", "12 + 30 = 41."):
        timer = timeit.Timer("grade(reply, '42')", globals={"grade": grade_math, "reply": reply})
        print(json.dumps({"reply": reply, "milliseconds": round(timer.timeit(1000), 3)}))


if __name__ == "__main__":
    main()
