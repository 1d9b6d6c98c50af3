"""The arithmetic of a group: what a failure earns, and what each reward is compared with."""

import math
import statistics
from collections.abc import Sequence

_ROUNDING = 1e-9
"""Returns that differ by less than this share of the largest reward count as equal."""


class Failure(float):
    """The reward of a turn that failed. As a number, it is the most that the turn can earn."""

    masked = False


def as_numbers(rewards: Sequence[float | None]) -> tuple[float | None, ...]:
    """Returns the rewards as plain numbers, with no failure above a turn that finished."""
    _require_finite(rewards)
    scored = iter(_with_failures_lowest([each for each in rewards if each is not None]))
    return tuple(None if reward is None else next(scored) for reward in rewards)


def standardised(rewards: Sequence[float | None]) -> tuple[float, ...]:
    """Returns the standardised rewards: 0 for a None, and for all if the rest are equal."""
    scored = [reward for reward in rewards if reward is not None]
    if len(set(scored)) < 2:  # by equality: a rounded deviation can be tiny without being 0
        return (0.0,) * len(rewards)
    mean, deviation = statistics.mean(scored), statistics.pstdev(scored)
    return tuple(0.0 if reward is None else (reward - mean) / deviation for reward in rewards)


def episode_reward(rewards: Sequence[float | None]) -> float | None:
    """Returns the sum of an episode's rewards, a failure with their costs, or else their None."""
    _require_finite(rewards)
    if any(isinstance(reward, Failure) for reward in rewards):
        return _failed_returns(rewards, discount=1.0)[0]
    known = [reward for reward in rewards if reward is not None]
    return math.fsum(known) if len(known) == len(rewards) else None


def turn_advantages(
    episodes: Sequence[Sequence[float | None]], discount: float
) -> tuple[list[list[float]], float]:
    """Returns each turn's advantage, given its reward, and the deviation that divided them all.

    The k-th turns' returns are compared with each other. An episode that has ended by then takes
    part with its last turn's return. So no turn lacks a baseline, and rewards that come only at
    the end give GRPO's advantages if there is no discount.
    """
    returns = {
        index: _returns(rewards, discount)
        for index, rewards in enumerate(episodes)
        if episode_reward(rewards) is not None
    }
    largest = max((abs(each or 0) for rewards in episodes for each in rewards), default=0)
    differences: dict[tuple[int, int], float] = {}  # by episode and place
    for place in range(max(map(len, returns.values()), default=0)):
        at_place = [own[min(place, len(own) - 1)] for own in returns.values()]
        compared = _with_failures_lowest(at_place)
        are_equal = max(compared) - min(compared) <= _ROUNDING * largest
        mean = statistics.fmean(compared)
        for index, value in zip(returns, compared, strict=True):
            differences[index, place] = 0.0 if are_equal else value - mean
    # With a deviation for each place, the smallest differences would train as much as the largest.
    deviation = math.hypot(*differences.values()) / math.sqrt(len(differences) or 1)
    advantages = [
        [differences.get((index, place), 0.0) / (deviation or 1) for place in range(len(rewards))]
        for index, rewards in enumerate(episodes)
    ]
    return advantages, deviation


def _returns(rewards: Sequence[float | None], discount: float) -> list[float]:
    """Returns each turn's reward plus the discounted later ones."""
    if any(isinstance(reward, Failure) for reward in rewards):
        return _failed_returns(rewards, discount)
    returns, later = [], 0.0
    for reward in reversed(rewards):
        later = float(reward or 0) + discount * later
        returns.append(later)
    return returns[::-1]


def _failed_returns(rewards: Sequence[float | None], discount: float) -> list[float]:
    """Returns a failure for each turn: the episode's own, plus the costs from that turn on.

    Gains are lost and costs stand, so failing is never a way out of one.
    """
    worst = min(reward for reward in rewards if isinstance(reward, Failure))
    costs = [0.0 if isinstance(each, Failure) else min(0.0, each or 0.0) for each in rewards]
    returns: list[float] = []
    for later_costs in _returns(costs, discount):
        failure = Failure(worst + later_costs)
        failure.masked = worst.masked
        returns.append(failure)
    return returns


def _with_failures_lowest(rewards: Sequence[float]) -> list[float]:
    finished = {float(each) for each in rewards if not isinstance(each, Failure)}
    ceiling = min(finished, default=math.inf)
    if len(finished) == 1 and ceiling < 0:
        ceiling *= 2  # a tie would leave nothing to learn
    return [
        min(float(each), ceiling) if isinstance(each, Failure) else float(each) for each in rewards
    ]


def _require_finite(rewards: Sequence[float | None]) -> None:
    if not all(math.isfinite(float(reward)) for reward in rewards if reward is not None):
        raise ValueError(f"rewards must be finite numbers or None, not {list(rewards)}")
