"""From k samples of each task: avg@k, pass@k and majority vote, each with a 95% interval."""

import collections
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from marsjax.agents.system import System
from marsjax.evaluation.evaluator import averaged
from marsjax.graders.math.grader import grade_math
from marsjax.graders.qa import grade_exact, grade_f1

_Z = statistics.NormalDist().inv_cdf(0.975)
_ORDERS = 64
_SAME_ANSWER = {grade_math: grade_math, grade_exact: grade_exact, grade_f1: grade_exact}

Samples = Sequence[Mapping[str, Any]]
"""One task's transcripts, each with its `scores` and its `tokens` by role."""


def summary(system: System, tasks: Sequence[Samples]) -> dict[str, Any]:
    """Of tasks that all have the same number of samples."""
    samples = [sample for task in tasks for sample in task]
    spent = sum((collections.Counter(s["tokens"]) for s in samples), collections.Counter[str]())
    means = averaged(system, (sample["scores"] for sample in samples))
    whole, answerers = spent.total() / len(samples), {}
    for name in ("system", *sorted(spent)):
        suffix = "" if name == "system" else f"/{name}"
        if scored := [task for task in tasks if all(_has(s, f"accuracy{suffix}") for s in task)]:
            cost = means.get(f"length{suffix}") if suffix else whole
            answerers[name] = _answerer(system, scored, suffix, cost, whole)
    by_role = {role: count / len(samples) for role, count in sorted(spent.items())}
    return {"answerers": answerers, "tokens": by_role, "means": means}


def passes(task: Samples) -> int:
    """How many samples were right: the whole system's, or if it did not play, its first role's."""
    names = [name for name in task[0]["scores"] if name.partition("/")[0] == "accuracy"]
    return sum((sample["scores"].get(min(names, default="")) or 0) >= 1 for sample in task)


def interval(shares: Sequence[float], most_trials: int) -> dict[str, float]:
    """Wilson's, for as many trials as the spread between tasks is worth (Kish's effective size)."""
    mean, trials = statistics.fmean(shares), float(len(shares))
    if (variance := statistics.pvariance(shares)) > 0:
        trials = min(most_trials, trials * mean * (1 - mean) / variance)
    pull = _Z**2 / trials
    centre = (mean + pull / 2) / (1 + pull)
    half = math.sqrt(pull * mean * (1 - mean) + pull**2 / 4) / (1 + pull)
    return {"mean": mean, "low": max(0.0, centre - half), "high": min(1.0, centre + half)}


def vote(ballots: Sequence[int], right: Sequence[bool], voters: int) -> float:
    """The chance that this many of the samples elect a right answer. A ballot of -1 abstains.

    Ties are drawn by lot. With fewer voters than samples, it is a mean over seeded draws in which
    every sample takes part equally often.
    """
    count, rng = len(ballots), np.random.default_rng(0)
    orders = [rng.permutation(count).tolist() for _ in range(-(-_ORDERS // count))]
    draws = [(2 * order)[at : at + voters] for order in orders for at in range(count)]
    outcomes = []
    for draw in draws if voters < count else draws[:1]:
        tally = collections.Counter(ballots[at] for at in draw if ballots[at] >= 0)
        most = max(tally.values(), default=-1)
        winners = [right[at] for at in draw if tally[ballots[at]] == most]
        outcomes.append(statistics.fmean(winners or [0]))
    return statistics.fmean(outcomes)


def _has(sample: Mapping[str, Any], name: str) -> bool:
    return sample["scores"].get(name) is not None


def _answerer(
    system: System, tasks: Sequence[Samples], suffix: str, cost: float | None, whole: float
) -> dict[str, Any]:
    right = [[sample["scores"][f"accuracy{suffix}"] >= 1 for sample in task] for task in tasks]
    count, samples = len(tasks), len(tasks[0])
    row: dict[str, Any] = {
        "n": count,
        "avg": interval([statistics.fmean(task) for task in right], count * samples),
        "pass": interval([float(any(task)) for task in right], count),
        "tokens": cost,
    }
    if not any(_has(sample, f"answer{suffix}") for task in tasks for sample in task):
        return row
    texts = ([sample["scores"].get(f"answer{suffix}") or "" for sample in task] for task in tasks)
    ballots = [_ballots(system, each) for each in texts]

    def by_vote(voters: int) -> dict[str, float]:
        return interval([vote(*task, voters) for task in zip(ballots, right, strict=True)], count)

    row["majority"] = by_vote(samples)
    if suffix and cost:
        voters = max(1, round(whole / cost))
        row["equal_cost"] = {"voters": voters, **(by_vote(voters) if voters <= samples else {})}
    return row


def _ballots(system: System, texts: Sequence[str]) -> list[int]:
    """The same number for the same answer. The reference plays no part."""
    same = next((rule for grader, rule in _SAME_ANSWER.items() if grader is system.grader), None)
    form = "\\boxed{%s}" if same is grade_math else "%s"
    answers = [text and system.final_answer(text) for text in texts]
    leaders: list[str] = []
    numbers = {"": -1}
    for answer in filter(None, dict.fromkeys(answers)):
        equal = (n for n, leader in enumerate(leaders) if same and same(form % answer, leader))
        numbers[answer] = next(equal, len(leaders))
        leaders += [answer] * (numbers[answer] == len(leaders))
    return [numbers[answer] for answer in answers]
