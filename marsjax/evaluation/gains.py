"""What the whole system gains over a role alone, or over a vote, on the same tasks."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

_Z = statistics.NormalDist().inv_cdf(0.975)


def paired_gain(system: Sequence[float], other: Sequence[float]) -> dict[str, float]:
    """Returns the mean difference of two accuracies for each task, with its 95% interval.

    Pairing takes out the tasks' difficulty. The interval is Agresti and Min's: a normal one, with
    half a task added to each way of agreeing and disagreeing, so that it is never of zero width.
    """
    differences = [ours - theirs for ours, theirs in zip(system, other, strict=True)]
    count = len(differences) + 2
    centre = sum(differences) / count
    variance = (sum(difference**2 for difference in differences) + 1) / count - centre**2
    half_width = _Z * math.sqrt(variance / count)
    return {
        "mean": statistics.fmean(differences),
        "low": max(-1.0, centre - half_width),
        "high": min(1.0, centre + half_width),
    }


def comparison(system: Sequence[Sequence[bool]], role: Sequence[Sequence[bool]]) -> dict[str, Any]:
    """Returns the system's gain over a role, and how many samples it turned each way.

    Each argument says, for every sample of every task, whether its answer was right.
    """
    pairs = [
        pair
        for ours, theirs in zip(system, role, strict=True)
        for pair in zip(theirs, ours, strict=True)
    ]
    shares = [[statistics.fmean(task) for task in answerer] for answerer in (system, role)]
    return {
        "gain": paired_gain(*shares),
        "wrong_to_right": pairs.count((False, True)),
        "right_to_wrong": pairs.count((True, False)),
    }
