"""Scores a system on held-out tasks."""

import collections
import contextlib
import statistics
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from marsjax.records import Task
from marsjax.rollout.driver import Driver, Pause, no_pause
from marsjax.rollout.system import System


def evaluate(
    system: System,
    tasks: Sequence[Task],
    driver: Driver,
    max_open_tasks: int,
    pause: Pause = no_pause,
) -> dict[str, Any]:
    """`n` tasks were scored; `skipped` ones had an outage or a prompt over its limit."""
    results: dict[int, Any] = {}
    waiting = collections.deque(enumerate(tasks))
    bar = tqdm(total=len(tasks), desc="evaluating", leave=False, disable=None)
    with bar, contextlib.closing(driver):
        while len(results) < len(tasks):
            while waiting and driver.open_tasks < max_open_tasks:
                serial, task = waiting.popleft()
                driver.admit(serial, lambda ctx, task=task: system.evaluate(ctx, task))  # type: ignore[misc]
            results |= driver.tick(pause=pause).results
            pause()
            bar.update(len(results) - bar.n)

    scores: dict[str, list[float]] = collections.defaultdict(list)
    scored = 0
    for serial in sorted(results):
        result = {} if isinstance(results[serial], Exception) else results[serial]
        numbers = {name: value for name, value in result.items() if value is not None}
        scored += bool(numbers)
        for name, value in numbers.items():
            scores[name].append(value)
    means = {name: statistics.fmean(scores[name]) for name in sorted(scores)}
    return {"n": scored, "skipped": len(tasks) - scored, **system.summarize(means)}
