"""Tasks that are only seeds, for an environment that makes its own problems."""

import re

from marsjax.core.records import Task
from marsjax.errors import require

TRAINING_SEEDS, HELD_OUT_SEEDS = "seeds", "seeds_test"
SEED_BOUND = 2**31
"""Every seed is under this, so that any library takes it."""

_NAME = re.compile(rf"(?P<set>{HELD_OUT_SEEDS}|{TRAINING_SEEDS})(?::(?P<count>.*))?")
_DEFAULT_COUNTS = {TRAINING_SEEDS: 50_000, HELD_OUT_SEEDS: 256}
_MOST_SEEDS = 1_000_000  # the held-out seeds start here


def seed_tasks(name: str) -> list[Task] | None:
    """Returns the tasks of "seeds" or "seeds_test", or None for any other name.

    A count may follow, as in "seeds:1000". The two sets have no seed in common.
    """
    if not (match := _NAME.fullmatch(name)):
        return None
    count = str(_DEFAULT_COUNTS[match["set"]]) if match["count"] is None else match["count"]
    require(
        re.fullmatch(r"[0-9]{1,7}", count) and 1 <= int(count) <= _MOST_SEEDS,
        f"{name}: the count after the colon must be from 1 to {_MOST_SEEDS}",
    )
    first = _MOST_SEEDS if match["set"] == HELD_OUT_SEEDS else 0
    return [_task(seed) for seed in range(first, first + int(count))]


def names_seeds(name: str) -> bool:
    """Returns whether a name is that of a set of seeds."""
    return bool(_NAME.fullmatch(name))


def seed_of(task: Task) -> int | None:
    """Returns the number in a task's column `seed`, or None if it has none."""
    seed = task.columns.get("seed")
    if seed is None or seed == "":
        return None
    require(
        re.fullmatch(r"[0-9]{1,10}", str(seed)) and int(seed) < 2**32,
        f"a task's seed must be a whole number from 0 to {2**32 - 1}, not {seed!r:.60}",
    )
    return int(seed)


def is_only_a_seed(task: Task) -> bool:
    """Returns whether a task is one of `seed_tasks`, and so from no file."""
    seed = seed_of(task)
    return seed is not None and task == _task(seed)


def _task(seed: int) -> Task:
    return Task(f"Seed {seed}", (), {"seed": seed})
