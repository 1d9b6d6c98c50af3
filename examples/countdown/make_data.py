"""Writes Countdown's tasks, and a warm start that shows each role its form, into a folder.

python examples/countdown/make_data.py data/countdown
"""

import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import reasoning_gym
import sympy

import marsjax

Row = dict[str, Any]

SIZES = {"train": 4000, "test": 256}
EASY = {"min_numbers": 3, "max_numbers": 3, "max_value": 20, "min_target": 5, "max_target": 40}
PROMPTS = marsjax.load_prompts(Path(__file__).with_name("prompts.toml"))
# The same as --question_template. The library's own question asks for another form of answer.
QUESTION = "Make {target} from {numbers}, using each number once."


def chats(row: Row, rng: random.Random) -> Iterator[tuple[list[dict[str, str]], str]]:
    """Yields a right solution, a report on it, a report on a wrong one, and its correction."""
    target, numbers = row["metadata"]["target"], row["metadata"]["numbers"]
    problem = QUESTION.format(target=target, numbers=numbers)
    guess = "{} {} {} {} {}".format(
        numbers[0], rng.choice("+-"), numbers[1], rng.choice("+-"), numbers[2]
    )
    right = f"<answer>{row['answer']}</answer>"
    yield PROMPTS.solver(problem=problem), right
    for expression in (row["answer"], guess):
        value, solution = sympy.sympify(expression), f"<answer>{expression}</answer>"
        verdict = PROMPTS.correct if value == target else PROMPTS.incorrect
        report = f"{expression} = {value}, and the target is {target}. {verdict}"
        yield PROMPTS.verifier(problem=problem, solution=solution), report
        if value != target:
            yield PROMPTS.corrector(problem=problem, solution=solution, report=report), right


def write(path: Path, rows: list[Row]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    dataset = reasoning_gym.create_dataset(
        "countdown", size=sum(SIZES.values()), seed=0, operators=("+", "-"), **EASY
    )
    # One row for each puzzle, so that none is in both files.
    puzzles = {(r["metadata"]["target"], *sorted(r["metadata"]["numbers"])): r for r in dataset}
    rows = list(puzzles.values())
    test, train = rows[-SIZES["test"] :], rows[: -SIZES["test"]]
    write(folder / "train.jsonl", train)
    write(folder / "test.jsonl", test)
    rng, warm_start = random.Random(0), []
    for row in train:
        for prompt, reply in chats(row, rng):
            warm_start.append({"messages": [*prompt, {"role": "assistant", "content": reply}]})
    write(folder / "warm_start.jsonl", warm_start)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
