"""Scores a system on held-out tasks."""

import collections
import contextlib
import functools
import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from marsjax.agents.context import Context
from marsjax.agents.system import System
from marsjax.errors import require
from marsjax.records import Task
from marsjax.rollout.driver import Driver, Main, Pause, no_pause


def evaluate(
    system: System,
    tasks: Sequence[Task],
    driver: Driver,
    max_open_tasks: int,
    pause: Pause = no_pause,
) -> dict[str, Any]:
    """`n` tasks were scored; `skipped` ones had an outage or a prompt over its limit."""
    jobs = {serial: scoring(system, task) for serial, task in enumerate(tasks)}
    results = dict(play_each(jobs, driver, max_open_tasks, pause))
    scored = [results[serial] for serial in sorted(results) if is_scored(results[serial])]
    return {"n": len(scored), "skipped": len(tasks) - len(scored), **averaged(system, scored)}


def play_each(
    jobs: Mapping[int, Main],
    driver: Driver,
    max_open_tasks: int,
    pause: Pause = no_pause,
    label: str | None = "evaluating",
) -> Iterator[tuple[int, Any]]:
    """As each job ends: its serial number, and its result or the error that ended it."""
    waiting, left = collections.deque(jobs.items()), len(jobs)
    bar = tqdm(total=left, desc=label, leave=False, disable=None if label else True)
    with bar, contextlib.closing(driver):
        while left:
            while waiting and driver.open_tasks < max_open_tasks:
                driver.admit(*waiting.popleft())
            results = driver.tick(pause=pause).results
            yield from results.items()
            pause()
            left -= len(results)
            bar.update(len(results))


def scoring(system: System, task: Task) -> Main:
    return functools.partial(_score, system, task)


def is_scored(result: Any) -> bool:
    return isinstance(result, Mapping) and bool(_numbers(result))


def averaged(system: System, results: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    scores: dict[str, list[float]] = collections.defaultdict(list)
    for result in results:
        for name, value in _numbers(result).items():
            scores[name].append(value)
    return system.summarize({name: statistics.fmean(scores[name]) for name in sorted(scores)})


async def _score(system: System, task: Task, ctx: Context) -> dict[str, float | str | None]:
    scores = await system.evaluate(ctx, task)
    plain = (str, type(None), bool, int, float, np.number, np.bool)
    require(
        isinstance(scores, Mapping) and all(isinstance(v, plain) for v in scores.values()),
        f"evaluate must return a dict of numbers, texts and None, not {scores!r:.100}",
    )
    return {name: _plain(value) for name, value in scores.items()}


def _plain(value: Any) -> float | str | None:
    if value is None or isinstance(value, str):
        return value
    return float(value) if math.isfinite(value) else None


def _numbers(result: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in result.items() if isinstance(value, float)}
