"""Admits tasks, queues their groups, and says when there is enough for an update."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from marsjax.agents.context import Stage
from marsjax.agents.system import System
from marsjax.errors import Changed, MarsjaxError
from marsjax.options import Options, option
from marsjax.records import Task
from marsjax.rollout.driver import Driver, Pause, ReplySource, no_pause
from marsjax.rollout.scored_group import Finished, role_metrics


@dataclasses.dataclass(frozen=True)
class PipelineConfig(Options):
    groups_per_update: int = option(32, "Groups with unequal rewards in an update.", minimum=1)
    max_flat_groups: int = option(
        0, "Update on fewer groups once this many train nothing; 0 always waits.", minimum=0
    )
    max_open_tasks: int = option(32, "Tasks that are played at once.", minimum=1)
    batch_per_replica: bool = option(
        False,
        "Multiply --groups_per_update, --max_flat_groups and --max_open_tasks by the replicas.",
    )
    synchronous: bool = option(
        False, "Play --max_open_tasks tasks to their end, then update on all of their groups."
    )
    segment_tokens: int = option(
        1024,
        "Least decode steps between two updates that interrupt replies; 0 never interrupts one.",
        minimum=0,
    )
    max_staleness: int = option(8, "Most updates by which a trained token may lag.", minimum=0)
    train_roles: tuple[str, ...] = option((), "The roles that train; by default, all.")
    patience: int = option(
        512, "Stop after this many tasks in a row have given nothing to train on.", minimum=1
    )
    deterministic: bool = option(False, "Wait for tools on fixed ticks, so that a run repeats.")

    def for_replicas(self, replicas: int) -> "PipelineConfig":
        """Returns the settings of a run with this many replicas, with every count as a total.

        More open tasks alone would fill the slots, but their groups would queue and go stale.
        """
        if not self.batch_per_replica:
            return self
        return dataclasses.replace(
            self,
            groups_per_update=replicas * self.groups_per_update,
            max_flat_groups=replicas * self.max_flat_groups,
            max_open_tasks=replicas * self.max_open_tasks,
            batch_per_replica=False,
        )


class Pipeline:
    def __init__(
        self,
        config: PipelineConfig,
        system: System,
        task_at: Callable[[int], Task],
        sampler: ReplySource,
        stage: Stage,
    ) -> None:
        self._config = config
        self._system = system
        self._task_at = task_at
        self._sampler = sampler
        self._stage = stage
        self._driver = Driver(sampler, stage, config.deterministic)
        self._queue: list[Finished] = []
        self._next_serial = 0
        self._barren_tasks = 0
        self._fruitful: set[int] = set()  # open tasks that have given a group to train on
        self._counts: Any = collections.Counter()

    def play(self, pause: Pause = no_pause) -> None:
        """Until an update is due. A snapshot may be taken in `pause`, and before or after."""
        while not self._due:
            self._admit()
            self._take()
            counts, waited = self._sampler.counts.copy(), self._driver.seconds_waited
            self._driver.tick(not self._draining, pause, then=self._take)
            self._counts += self._sampler.counts - counts
            self._counts["seconds/tools"] += self._driver.seconds_waited - waited
            pause()

    def take_batch(self) -> tuple[list[Finished], dict[str, Any]]:
        """The due update's groups and metrics.

        Groups that train nothing come along with their neighbours, to be logged.
        """
        config = self._config
        self._queue.sort(key=lambda group: group.oldest_version)
        trained = [index for index, group in enumerate(self._queue) if group.samples]
        # A backlog makes the update larger: dropping it would fall on each tree's later stages.
        left_over = [
            index
            for index in ([] if config.synchronous else trained[config.groups_per_update :])
            if not self._is_last_chance(self._queue[index].oldest_version)
        ]
        cut = left_over[0] if left_over else len(self._queue)
        batch, self._queue = self._queue[:cut], self._queue[cut:]
        counts, self._counts = self._counts, collections.Counter()
        return batch, {**role_metrics(batch), **counts, "tasks": self._next_serial}

    def snapshot(self) -> dict[str, Any]:
        """All that a resumed run needs. Nothing that the pipeline does later changes it."""
        return {
            "next_serial": self._next_serial,
            "barren_tasks": self._barren_tasks,
            "fruitful": sorted(self._fruitful),
            "counts": dict(self._counts),
            "queue": [vars(group) for group in self._queue],
            "open_tasks": self._driver.snapshot(),
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Raises `Changed` if the system now asks for other things."""
        self._next_serial, self._barren_tasks = saved["next_serial"], saved["barren_tasks"]
        self._queue = [Finished(**group) for group in saved["queue"]]
        self._fruitful, self._counts = set(saved["fruitful"]), collections.Counter(saved["counts"])
        longest = max((len(s.tokens) for group in self._queue for s in group.samples), default=0)
        if longest > self._stage.longest:
            raise Changed(
                f"cannot resume: a queued sample has {longest} tokens, over the roles' limits now"
            )
        for serial in sorted(map(int, saved["open_tasks"])):
            self._open(serial, saved["open_tasks"][str(serial)])

    def restart(self, saved: Mapping[str, Any]) -> None:
        """Keeps only the data position: tasks that were open or queued are played afresh."""
        self._driver.close()  # on whatever a `restore` that failed had opened
        self._queue, self._fruitful, self._counts = [], set(), collections.Counter()
        self._next_serial, self._barren_tasks = saved["next_serial"], 0
        queued = {group["record"]["task"] for group in saved["queue"]}
        for serial in sorted(queued.union(map(int, saved["open_tasks"]))):
            self._open(serial)

    def close(self) -> None:
        self._driver.close()

    @property
    def ready(self) -> int:
        """Groups in the queue that have something to train."""
        return sum(bool(group.samples) for group in self._queue)

    @property
    def _enough(self) -> bool:
        config, ready = self._config, self.ready
        scarce = ready > 0 and 0 < config.max_flat_groups <= len(self._queue) - ready
        return scarce or ready >= config.groups_per_update

    @property
    def _interrupts(self) -> bool:
        return self._config.segment_tokens > 0 and self._config.max_staleness > 0

    @property
    def _waiting_on_old_tokens(self) -> bool:
        """An update waits for tokens that it would make too stale, rather than waste them."""
        oldest = self._driver.oldest_version()
        return oldest is not None and self._is_last_chance(oldest)

    def _is_last_chance(self, version: int) -> bool:
        return self._sampler.version - version >= self._config.max_staleness

    @property
    def _draining(self) -> bool:
        """Whether an update waits only for the replies under way, which it may not interrupt."""
        return (
            not (self._config.synchronous or self._interrupts or self._waiting_on_old_tokens)
            and self._enough
        )

    @property
    def _due(self) -> bool:
        config, decode_steps = self._config, self._counts["decode_steps"]
        if config.synchronous:
            return self.ready > 0 and not self._driver.open_tasks
        if not self._enough or self._waiting_on_old_tokens:
            return False
        # An update empties the cache, so it waits for a segment, unless the cache is empty anyway.
        segment_passed = decode_steps == 0 or decode_steps >= config.segment_tokens
        return not self._sampler.begun() or (self._interrupts and segment_passed)

    def _admit(self) -> None:
        config = self._config
        if config.synchronous and self._driver.open_tasks:
            return
        # While an update waits, the slots stay busy with the one after it, and no further ahead.
        room = self.ready < 2 * config.groups_per_update if self._interrupts else not self._enough
        if not (room or config.synchronous):
            return
        for _ in range(config.max_open_tasks - self._driver.open_tasks):
            self._open(self._next_serial)
            self._next_serial += 1

    def _open(self, serial: int, saved: Mapping[str, Any] | None = None) -> None:
        task = self._task_at(serial)
        self._driver.admit(serial, lambda ctx: self._system.rollout(ctx, task), saved)

    def _take(self) -> None:
        output, roles = self._driver.take_output(), self._config.train_roles
        self._counts += output.counts
        if abandoned := sum(isinstance(result, Exception) for result in output.results.values()):
            self._counts["abandoned_tasks"] += abandoned
        for group in output.groups:
            question = self._task_at(group.turns[0]._request.key[0]).question
            trained = not roles or group.role in roles
            finished = Finished.of(group, question, self._stage.chat, trained)
            self._queue.append(finished)
            if finished.samples:
                self._fruitful.add(finished.record["task"])
                self._barren_tasks = 0
        self._barren_tasks += len(output.results.keys() - self._fruitful)
        self._fruitful -= output.results.keys()
        if self._barren_tasks >= self._config.patience:
            raise MarsjaxError(self._diagnosis())

    def _diagnosis(self) -> str:
        means = role_metrics(self._queue)
        facts = [f"{name} {value:.2f}" for name, value in means.items() if "length" not in name]
        facts += [
            f"{name} {count}" for name, count in self._counts.items() if "seconds" not in name
        ]
        return (
            f"{self._barren_tasks} tasks in a row gave no group with unequal rewards to train on "
            f"({', '.join(facts) or 'no group was emitted'}); check the roles' length limits, "
            "the grader and the data's difficulty, or raise --patience"
        )
