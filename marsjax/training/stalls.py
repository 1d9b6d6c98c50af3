"""Notices a role that has stopped learning, because its groups give no gradient."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

WINDOW = 10
"""The updates over which a role is judged."""
_FLAT_SHARE = 0.98

Row = Mapping[str, Any]


def stall_warning(role: str, rows: Sequence[Row]) -> str | None:
    """Returns a warning if a role has had next to no gradient in the last rows of the metrics."""
    recent = rows[-WINDOW:]
    if len(recent) < WINDOW:
        return None
    start = f"the {role} has stopped learning: in the last {WINDOW} updates"
    flat = _mean(recent, f"flat/{role}")
    if flat is None:
        return f"{start} it had no group at all"
    has_trained = any(row.get(f"trained_tokens/{role}") for row in recent)
    if flat < _FLAT_SHARE and has_trained:
        return None
    cause = f"{flat:.0%} of its groups had equal rewards"
    if flat < _FLAT_SHARE:
        cause = "none of its tokens had a gradient, as when it is shown only one kind of case"
    names = [f"reward/{role}", f"truncated/{role}", f"unparsed/{role}"]
    names += sorted({name for row in recent for name in row if name.startswith(f"mean/{role}")})
    means = {name: _mean(recent, name) for name in names}
    figures = ", ".join(f"{name} {mean:.2f}" for name, mean in means.items() if mean is not None)
    return f"{start} {cause} ({figures}); that is well only if it has mastered its task"


def _mean(rows: Sequence[Row], name: str) -> float | None:
    values = [row[name] for row in rows if row.get(name) is not None]
    return statistics.fmean(values) if values else None
