"""Which rows of a run's `eval.jsonl` count, and which step scored best in them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from marsjax.core.agents.declarations import is_accuracy
from marsjax.store.migrate_scores import upgraded_row


def standing_rows(rows: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Returns the rows in today's form, without those of a step that was later scored again."""
    standing: dict[tuple[Any, ...], dict[str, Any]] = {}
    for row in rows:
        key = row["step"], row.get("prefix"), *_what_was_scored(row)
        standing.pop(key, None)  # so that the order stays that of the log
        standing[key] = upgraded_row(row)
    return list(standing.values())


def first_file(rows: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Returns the standing rows of the first file of `--eval_data`, which chooses the best step."""
    return [row for row in standing_rows(rows) if not row.get("prefix")]


def best_step(rows: Sequence[Mapping[str, Any]]) -> int | None:
    """Returns the step with the highest accuracy in `eval.jsonl`, or else the highest reward.

    Only rows of the last one's tasks and settings are compared, and a tie goes to the latest.
    It is None if they have neither score.
    """
    rows = first_file(rows)
    rows = [row for row in rows if are_comparable(row, rows[-1])]
    for score_of in (_accuracy, _reward):
        if scored := [(score, row["step"]) for row in rows if (score := score_of(row)) is not None]:
            return int(max(scored)[1])
    return None


def best_steps(rows: Sequence[Mapping[str, Any]]) -> set[int]:
    """Returns the best step on each set of tasks and settings that the run has been scored on."""
    rows = first_file(rows)
    ends = {_what_was_scored(row): index + 1 for index, row in enumerate(rows)}
    steps = {best_step(rows[:end]) for end in ends.values()}
    return {step for step in steps if step is not None}


def are_comparable(row: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Returns whether two rows of `eval.jsonl` scored the same tasks in the same way."""
    return _what_was_scored(row) == _what_was_scored(other)


def _what_was_scored(row: Mapping[str, Any]) -> tuple[Any, Any]:
    return row.get("scoring"), row.get("tasks_digest")


def _accuracy(row: Mapping[str, Any]) -> float | None:
    """Returns the system's accuracy, or else the first role's."""
    names = [name for name in row if is_accuracy(name)]
    return row[min(names)] if names else None


def _reward(row: Mapping[str, Any]) -> float | None:
    """Returns the sum of the roles' rewards."""
    rewards = [value for name, value in row.items() if name.startswith("reward/")]
    return math.fsum(rewards) if rewards else None
