"""From k samples of each task: avg@k, pass@k and majority vote, each with a 95% interval."""

import collections
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from marsjax.agents.system import System
from marsjax.evaluation.scores import is_accuracy
from marsjax.graders.math.grader import grade_math
from marsjax.graders.qa import grade_exact, grade_f1
from marsjax.store.evaluation_folder import SampleResult

_Z = statistics.NormalDist().inv_cdf(0.975)
_LEAST_DRAWS = 64
_ABSTAINS = -1

Samples = Sequence[SampleResult]
"""One task's samples."""


def summary(system: System, tasks: Sequence[Samples], means: Mapping[str, float]) -> dict[str, Any]:
    """Returns the statistics of the whole system and of each role that has an accuracy.

    Every task has the same number of samples, and `means` are their mean scores.
    """
    samples = [sample for task in tasks for sample in task]
    tokens = collections.Counter[str]()
    for sample in samples:
        tokens.update(sample.tokens)
    system_cost = tokens.total() / len(samples)
    answerers = {}
    for name in ("system", *sorted(tokens)):
        suffix = "" if name == "system" else f"/{name}"
        scored = [task for task in tasks if all(_has(s, f"accuracy{suffix}") for s in task)]
        if scored:
            cost = means.get(f"length{suffix}") if suffix else system_cost
            answerers[name] = _answerer_statistics(system, scored, suffix, cost, system_cost)
    mean_tokens = {role: count / len(samples) for role, count in sorted(tokens.items())}
    return {"answerers": answerers, "tokens": mean_tokens, "means": means}


def passes(task: Samples) -> int:
    """Returns how many samples were right: the whole system's, or else the first role's."""
    names = [name for name in task[0].scores if is_accuracy(name)]
    name = min(names, default="")
    return sum(sample.numbers.get(name, 0) >= 1 for sample in task)


def interval(shares: Sequence[float], most_trials: int) -> dict[str, float]:
    """Returns the mean of the tasks' shares of right samples, and Wilson's 95% interval.

    Samples of one task are not independent, so the number of trials is what the spread between
    tasks is worth (Kish's effective size), up to `most_trials`.
    """
    mean, trials = statistics.fmean(shares), float(len(shares))
    if (variance := statistics.pvariance(shares)) > 0:
        trials = min(most_trials, trials * mean * (1 - mean) / variance)
    correction = _Z**2 / trials
    centre = (mean + correction / 2) / (1 + correction)
    half_width = math.sqrt(correction * mean * (1 - mean) + correction**2 / 4) / (1 + correction)
    return {
        "mean": mean,
        "low": max(0.0, centre - half_width),
        "high": min(1.0, centre + half_width),
    }


def vote(ballots: Sequence[int], right: Sequence[bool], voters: int) -> float:
    """Returns the chance that `voters` of the samples elect a right answer.

    A ballot of -1 abstains, and ties are drawn by lot. With fewer voters than samples, it is a
    mean over seeded draws in which every sample takes part equally often.
    """
    outcomes = []
    for draw in _draws(len(ballots), voters):
        tally = collections.Counter(ballots[i] for i in draw if ballots[i] != _ABSTAINS)
        most = max(tally.values(), default=-1)
        winners = [right[i] for i in draw if tally[ballots[i]] == most]
        outcomes.append(statistics.fmean(winners or [0]))
    return statistics.fmean(outcomes)


def _draws(samples: int, voters: int) -> list[list[int]]:
    """Returns sets of voters: every window of some shuffled rings of the samples."""
    if voters >= samples:
        return [list(range(samples))]
    rng, draws = np.random.default_rng(0), list[list[int]]()
    while len(draws) < _LEAST_DRAWS:
        ring = 2 * rng.permutation(samples).tolist()
        draws += [ring[start : start + voters] for start in range(samples)]
    return draws


def _has(sample: SampleResult, name: str) -> bool:
    return sample.scores.get(name) is not None


def _answerer_statistics(
    system: System, tasks: Sequence[Samples], suffix: str, cost: float | None, system_cost: float
) -> dict[str, Any]:
    """Returns the statistics of `accuracy<suffix>`. The costs are mean tokens a sample."""
    right = [[sample.numbers[f"accuracy{suffix}"] >= 1 for sample in task] for task in tasks]
    count, samples = len(tasks), len(tasks[0])
    row: dict[str, Any] = {
        "n": count,
        "avg": interval([statistics.fmean(task) for task in right], count * samples),
        "pass": interval([float(any(task)) for task in right], count),
        "tokens": cost,
    }
    if not any(_has(sample, f"answer{suffix}") for task in tasks for sample in task):
        return row
    ballots = [
        _ballots(system, [str(sample.scores.get(f"answer{suffix}") or "") for sample in task])
        for task in tasks
    ]

    def by_vote(voters: int) -> dict[str, float]:
        return interval([vote(*task, voters) for task in zip(ballots, right, strict=True)], count)

    row["majority"] = by_vote(samples)
    if suffix and cost:
        voters = max(1, round(system_cost / cost))
        row["equal_cost"] = {"voters": voters}
        if voters <= samples:
            row["equal_cost"] |= by_vote(voters)
    return row


def _ballots(system: System, texts: Sequence[str]) -> list[int]:
    """Returns a number for each text, which is the same for the same final answer."""
    answers = [system.final_answer(text) if text else "" for text in texts]
    distinct: list[str] = []
    numbers = {"": _ABSTAINS}
    for answer in answers:
        if answer in numbers:
            continue
        for number, earlier in enumerate(distinct):
            if _same_answer(system, answer, earlier):
                numbers[answer] = number
                break
        else:
            numbers[answer] = len(distinct)
            distinct.append(answer)
    return [numbers[answer] for answer in answers]


def _same_answer(system: System, answer: str, other: str) -> bool:
    """Returns whether a built-in grader takes two different texts for one answer.

    A user's own grader may call a paid service, so it is not asked.
    """
    if system.grader is grade_math:
        return bool(grade_math(f"\\boxed{{{answer}}}", other))
    if system.grader is grade_exact or system.grader is grade_f1:
        return bool(grade_exact(answer, other))
    return False
