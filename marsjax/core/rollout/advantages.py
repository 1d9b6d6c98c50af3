"""Everything that rescales advantages between `Group.score` and the learner.

A group starts with GRPO's advantages, (reward - mean) / deviation. They are then rescaled by:

1. `with_estimator`, as the group is queued, for the estimator that `--advantage` names.
2. `batch_normalised`, as an update takes the group, only for `--advantage=batch`.
3. `weighted_samples`, for labelled groups. The logs show the advantages before this step.
"""

import collections
import dataclasses
import math
import statistics
from collections.abc import Sequence

from marsjax.core.agents.groups import Group
from marsjax.core.records import Sample
from marsjax.core.rollout.scored_group import ScoredGroup


def with_estimator(group: Group, estimator: str) -> Group:
    """Returns a group with an estimator's advantages. Only "batch" keeps the group's baseline.

    "centred" is the reward minus the mean, and so is "batch" until `batch_normalised` divides it.
    "rloo" is the reward minus the mean of the other rewards, which is n / (n - 1) times that.
    A group with no baseline has its system's own advantages, and keeps them.
    """
    size, scale = len(group.baseline), 1.0
    if estimator != "grpo" and size >= 2:
        scale = _deviation_within(group)
        if estimator == "rloo":
            scale *= size / (size - 1)
    return dataclasses.replace(
        group,
        advantages=tuple(scale * advantage for advantage in group.advantages),
        baseline=group.baseline if estimator == "batch" else (),
    )


def batch_normalised(groups: Sequence[ScoredGroup]) -> list[ScoredGroup]:
    """Returns the groups with each role's advantages divided by the deviation of its rewards.

    A group with no baseline keeps its advantages, and does not count in the deviation.
    """
    by_role: dict[str, list[ScoredGroup]] = collections.defaultdict(list)
    for group in groups:
        if group.baseline:
            by_role[group.role].append(group)
    deviations = {role: _pooled_deviation(own) for role, own in by_role.items()}
    normalised = []
    for group in groups:
        if group.baseline and (deviation := deviations.get(group.role)):
            scale = 1 / deviation
            replies = tuple(
                reply | {"advantage": scale * reply["advantage"]} for reply in group.replies
            )
            samples = _scaled(group.samples, scale)
            group = dataclasses.replace(group, replies=replies, samples=samples)
        normalised.append(group)
    return normalised


def weighted_samples(groups: Sequence[ScoredGroup]) -> list[tuple[Sample, ...]]:
    """Returns the samples of each group that trains, with a role's two labels weighing the same.

    A labelled group's advantages are multiplied by twice the other label's share of the role's
    groups. Flat groups count in the shares, because a judge that always gives one verdict
    has only such groups for that label. If an update has only one label, its groups get no weight,
    since they would teach the judge to give that verdict always.
    """
    counts = collections.Counter((group.role, group.label) for group in groups)
    trained = []
    for group in groups:
        samples = group.samples
        if group.label is not None:
            same, other = counts[group.role, group.label], counts[group.role, not group.label]
            samples = _scaled(samples, 2 * other / (same + other))
        if samples:
            trained.append(samples)
    return trained


def _deviation_within(group: Group | ScoredGroup) -> float:
    """Returns the deviation of what a group compared: turns may differ where totals do not."""
    return statistics.pstdev(group.baseline) if group.deviation is None else group.deviation


def _pooled_deviation(groups: Sequence[ScoredGroup]) -> float:
    """Returns the deviation of some groups' rewards, from that within and that between them."""
    mean = statistics.mean(reward for group in groups for reward in group.baseline)
    variances = []
    for group in groups:
        between = statistics.mean(group.baseline) - mean
        variances.append(_deviation_within(group) ** 2 + between**2)
    return math.sqrt(statistics.fmean(variances, [len(group.baseline) for group in groups]))


def _scaled(samples: Sequence[Sample], scale: float) -> tuple[Sample, ...]:
    return tuple(dataclasses.replace(each, advantage=scale * each.advantage) for each in samples)
