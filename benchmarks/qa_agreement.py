"""How often the rule graders agree with the human verdicts of NQ301 (Kamalloo et al. 2023).

python benchmarks/qa_agreement.py NQ301_human.tsv NQ-open.dev.jsonl
"""

import argparse
import collections
import csv
import json
import sys
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from marsjax import grade_exact, grade_f1, load_tasks

GRADERS: dict[str, Callable[[str, tuple[str, ...]], bool]] = {
    "exact match": grade_exact,
    "F1 of 0.5 or more": lambda text, answers: grade_f1(text, answers) >= 0.5,
}


def main() -> None:
    """Prints each grader's agreement with the human verdicts, as a line of JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("verdicts", type=Path)
    parser.add_argument("questions", type=Path)
    paths = parser.parse_args()
    answers = {task.question: task.answers for task in load_tasks(paths.questions)}
    with paths.verdicts.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    for name, grader in GRADERS.items():
        counts = collections.Counter(
            (
                grader(row["Model answer"], answers[row["Question"].strip()]),
                row["Acceptable?"] == "Yes",
            )
            for row in rows
        )
        result = {
            "grader": name,
            "answers": len(rows),
            "agreement": round((counts[True, True] + counts[False, False]) / len(rows), 3),
            "wrongly_accepted": counts[True, False],
            "wrongly_refused": counts[False, True],
        }
        print(json.dumps(result))


if __name__ == "__main__":
    main()
