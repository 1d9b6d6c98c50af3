"""Statistics of k samples of each task: avg@k, pass@k, majority votes and the gains over them.

A lost sample counts as wrong in every share. In a gain it counts against the system on both sides:
the system's lost samples are wrong, and the baseline's are right.
"""

import collections
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from marsjax.core.agents.declarations import is_accuracy
from marsjax.core.agents.groups import Group
from marsjax.core.agents.system import System
from marsjax.evaluation.scores import Samples, lacks
from marsjax.evaluation.votes import ballots_of, vote
from marsjax.store.evaluation_folder import SampleResult

_Z = statistics.NormalDist().inv_cdf(0.975)
# Each way to count tokens, and the name of the vote that costs as many as the system.
_VOTES = {"tokens": "equal_cost", "tokens_with_prompts": "equal_cost_with_prompts"}

Outcomes = Sequence[Sequence[bool | None]]
"""Whether each sample of each task was right, or None if it was lost."""


def summary(
    system: System,
    tasks: Sequence[Samples],
    means: Mapping[str, float],
    extra_tries: Sequence[Samples] = (),
) -> dict[str, Any]:
    """Returns the statistics of the whole system and of each role that has an accuracy.

    Every task has the same number of samples, and `means` are their mean scores. `extra_tries`
    are each task's tries by a role alone, which count only in that role's votes.
    """
    samples = [sample for task in tasks for sample in task]
    answerers = {}
    for role in ("", *_answerers(samples)):
        suffix = f"/{role}" if role else ""
        places = _places(system, tasks, f"accuracy{suffix}")
        if not places or f"accuracy{suffix}" not in means:  # `summarize` may drop one
            continue
        scored = [tasks[at] for at in places]
        row = _answerer_statistics(system, scored, suffix)
        row |= {"tokens": None} | _costs(samples, means, role)
        if "system" in answerers and not _is_whole_system(system, samples, role):
            row |= _comparison(_right(scored, "accuracy"), _right(scored, f"accuracy{suffix}"))
        pools = scored
        if f"accuracy{suffix}" in _names([sample for task in extra_tries for sample in task]):
            pools = [[*tasks[at], *extra_tries[at]] for at in places]
        for name, voters in _voters(samples, means, role).items():
            row[name] = _equal_cost_vote(system, scored, pools, role, voters)
        answerers[role or "system"] = row
    return {
        "answerers": answerers,
        "tokens": _mean_tokens([sample.tokens for sample in samples]),
        "prompt_tokens": _mean_tokens([sample.prompt_tokens for sample in samples]),
        "means": means,
    }


def voters_needed(tasks: Sequence[Samples], means: Mapping[str, float]) -> int:
    """Returns the most tries at a task that any role's equal-cost vote takes."""
    samples = [sample for task in tasks for sample in task]
    counts = [n for role in _answerers(samples) for n in _voters(samples, means, role).values()]
    return max(counts, default=0)


def passes(task: Samples) -> int | None:
    """Returns how many samples were right: the whole system's, or else the first role's.

    It is None if one of them was lost.
    """
    name = min(filter(is_accuracy, _names(task)), default="accuracy")
    [right] = _right([task], name)
    return None if None in right else right.count(True)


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


def _comparison(system: Outcomes, role: Outcomes) -> dict[str, Any]:
    """Returns the system's gain over a role, and how many samples it turned each way."""
    pairs = [
        (theirs is not False, ours is True)
        for our_task, their_task in zip(system, role, strict=True)
        for ours, theirs in zip(our_task, their_task, strict=True)
    ]
    return {
        "gain": paired_gain(_shares(system), _shares(role, lost=True)),
        "wrong_to_right": pairs.count((False, True)),
        "right_to_wrong": pairs.count((True, False)),
    }


def _places(system: System, tasks: Sequence[Samples], name: str) -> list[int]:
    """Returns the indices of the tasks to which an accuracy applies.

    There are none for a conditional one that a sample has lost, since its tasks are then unknown.
    """
    roles = [role.name for role in system.declare_roles()]
    samples = [sample for task in tasks for sample in task]
    if name not in _names(samples):
        return []
    lost = sum(lacks(sample, name, roles) for sample in samples)
    if lost + sum(_has(sample, name) for sample in samples) == len(samples):
        return list(range(len(tasks)))
    if lost:
        return []
    return [at for at, task in enumerate(tasks) if all(_has(sample, name) for sample in task)]


def _is_whole_system(system: System, samples: Samples, role: str) -> bool:
    """Returns whether a role's scores only repeat the system's, so that a gain means nothing.

    That needs it to be the only role, or to give no answers of its own.
    """
    roles = [each.name for each in system.declare_roles()]
    has_own_answers = {f"answer/{role}", f"length/{role}"} & _names(samples)
    if role not in roles or (len(roles) > 1 and has_own_answers):
        return False
    return all(
        sample.scores.get(name) == sample.scores.get(f"{name}/{role}", sample.scores.get(name))
        for sample in samples
        for name in ("accuracy", "answer")
    )


def _names(samples: Samples) -> set[str]:
    return {name for sample in samples for name in sample.scores}


def _has(sample: SampleResult, name: str) -> bool:
    return sample.scores.get(name) is not None


def _mean_tokens(counts: Sequence[Mapping[str, int]]) -> dict[str, float]:
    """Returns each role's mean over the samples' counts."""
    totals = collections.Counter[str]()
    for count in counts:
        totals.update(count)
    return {role: total / len(counts) for role, total in sorted(totals.items())}


def _answerers(samples: Samples) -> list[str]:
    """Returns the names after `accuracy/` in the samples' scores."""
    names = [name for name in _names(samples) if name.startswith("accuracy/")]
    return sorted(name.removeprefix("accuracy/") for name in names)


def _costs(samples: Samples, means: Mapping[str, float], role: str = "") -> dict[str, float]:
    """Returns the mean tokens of the system or of one try by a role, under each way to count them.

    They are of the samples that ran to their end. The count with prompts is left out if one of
    those has no record of its prompts.
    """
    samples = [sample for sample in samples if sample.numbers]
    if not samples:
        return {}
    if role:
        name = f"length/{role}"
        lengths = [sample.numbers[name] for sample in samples if name in sample.numbers]
        sampled = means.get(name) or statistics.fmean(lengths or [0])
        prompts = [sample.first_prompt_tokens.get(role) for sample in samples]
    else:
        sampled = statistics.fmean(sum(sample.tokens.values()) for sample in samples)
        prompts = [sum(sample.prompt_tokens.values()) or None for sample in samples]
    if not sampled:
        return {}
    if None in prompts:
        return {"tokens": sampled}
    return {
        "tokens": sampled,
        "tokens_with_prompts": sampled + statistics.fmean(filter(None, prompts)),
    }


def _voters(samples: Samples, means: Mapping[str, float], role: str) -> dict[str, int]:
    """Returns, by the name of each equal-cost vote, how many of a role's tries the system costs."""
    if not any(_has(sample, f"answer/{role}") for sample in samples):
        return {}
    # A sample that was cut short may have been a costly one, and a smaller vote is a weaker one.
    if any(not (sample.numbers or sample.prompts_too_long) for sample in samples):
        return {}
    ours, system = _costs(samples, means, role), _costs(samples, means)
    return {_VOTES[way]: max(1, round(system[way] / ours[way])) for way in ours if way in system}


def _right(tasks: Sequence[Samples], name: str) -> list[list[bool | None]]:
    """Returns whether each sample of each task has a score of 1 or more under this name."""

    def outcome(sample: SampleResult) -> bool | None:
        value = sample.numbers.get(name)
        return None if value is None else Group.is_right(value)

    return [list(map(outcome, task)) for task in tasks]


def _shares(outcomes: Outcomes, lost: bool = False) -> list[float]:
    """Returns each task's share of right samples, where `lost` is what a lost one counts as."""
    return [statistics.fmean(lost if each is None else each for each in task) for task in outcomes]


def _vote_shares(
    system: System, tasks: Sequence[Samples], suffix: str, voters: int
) -> tuple[list[float], list[float]]:
    """Returns, for each task, the chance that `voters` of its samples elect a right answer.

    The first list is at worst, and the second at best. They differ only where samples were lost.
    """
    at_worst, at_best = [], []
    for task, right in zip(tasks, _right(tasks, f"accuracy{suffix}"), strict=True):
        texts = [str(sample.scores.get(f"answer{suffix}") or "") for sample in task]
        ballots = ballots_of(system, texts)
        at_worst.append(vote(ballots, right, voters))
        at_best.append(vote(ballots, right, voters, undecided=1) if None in right else at_worst[-1])
    return at_worst, at_best


def _answerer_statistics(system: System, tasks: Sequence[Samples], suffix: str) -> dict[str, Any]:
    """Returns avg@k, pass@k and, if the answers' texts are known, maj@k of `accuracy<suffix>`."""
    right = _right(tasks, f"accuracy{suffix}")
    count, samples = len(tasks), len(tasks[0])
    # Losses can make the tasks look alike, which must not pass for more trials.
    most_trials = count if any(None in task for task in right) else count * samples
    row: dict[str, Any] = {
        "n": count,
        "avg": interval(_shares(right), most_trials),
        "pass": interval([float(any(task)) for task in right], count),
    }
    if any(_has(sample, f"answer{suffix}") for task in tasks for sample in task):
        row["majority"] = interval(_vote_shares(system, tasks, suffix, samples)[0], count)
    return row


def _equal_cost_vote(
    system: System, tasks: Sequence[Samples], pools: Sequence[Samples], role: str, voters: int
) -> dict[str, Any]:
    """Returns the accuracy of a vote of a role's tries, and the system's gain over it.

    `pools` are all the tries at each task. With too few, it gives only the number of voters.
    """
    if voters > len(pools[0]):
        return {"voters": voters}
    at_worst, at_best = _vote_shares(system, pools, f"/{role}", voters)
    result: dict[str, Any] = {"voters": voters, **interval(at_worst, len(tasks))}
    if lost := sum(task.count(None) for task in _right(pools, f"accuracy/{role}")):
        result["lost"] = lost
    samples = [sample for task in tasks for sample in task]
    is_itself = voters == 1 and _is_whole_system(system, samples, role)
    if "accuracy" in _names(samples) and not is_itself:
        result["gain"] = paired_gain(_shares(_right(tasks, "accuracy")), at_best)
    return result
