"""Which step of a run scored best in its evaluations."""

from collections.abc import Mapping, Sequence
from typing import Any

_WHAT_WAS_SCORED = "scoring", "tasks_digest"


def best_step(rows: Sequence[Mapping[str, Any]]) -> int | None:
    """Returns the step with the highest accuracy in `eval.jsonl`, or None if no row has one.

    Only rows of the last one's tasks and settings are compared, and a tie goes to the latest.
    """
    scored = []
    for row in rows:
        if are_comparable(row, rows[-1]) and (accuracy := _accuracy(row)) is not None:
            scored.append((accuracy, row["step"]))
    return max(scored)[1] if scored else None


def are_comparable(row: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Returns whether two rows of `eval.jsonl` scored the same tasks in the same way."""
    return all(row.get(name) == other.get(name) for name in _WHAT_WAS_SCORED)


def _accuracy(row: Mapping[str, Any]) -> float | None:
    """Returns the system's accuracy, or else the first role's, with any outages as wrong."""
    names = [name for name in row if name.partition("/")[0] == "accuracy"]
    if not names:
        return None
    name = min(names)
    return row.get(name.replace("accuracy", "accuracy_lower_bound", 1), row[name])
