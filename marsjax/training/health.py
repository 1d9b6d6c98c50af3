"""Which of a run's steps had weights that could still learn, by its rows of metrics."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def is_healthy(row: Mapping[str, Any]) -> bool:
    """Returns whether an update's gradient was finite and not zero."""
    return not row.get("nonfinite_steps") and bool(row.get("grad_norm"))


def last_healthy_step(rows: Sequence[Mapping[str, Any]], saved: Iterable[int]) -> int | None:
    """Returns the latest of the `saved` steps from whose weights a healthy update was made.

    The update that ruins the weights still has a good gradient, so only the next one shows it.
    """
    healthy = {row["step"] - 1 for row in rows if is_healthy(row)}
    return max(healthy.intersection(saved), default=None)
