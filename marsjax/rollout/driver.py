"""Runs many open tasks against one sampler, delivering one result at a time."""

import collections
import concurrent.futures
import dataclasses
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Protocol

from marsjax.errors import Outage, PromptTooLong
from marsjax.records import Reply, Request, RequestKey
from marsjax.rollout.calls import Call, CallPool, Outcome
from marsjax.rollout.context import Context, Stage
from marsjax.rollout.episode import Entry, Episode
from marsjax.rollout.groups import Group

_PAUSE_SECONDS = 0.5

Pause = Callable[[], object]
"""Called wherever a run could save and stop. It may raise."""


def no_pause() -> None:
    pass


class ReplySource(Protocol):
    """What the runtime needs of a sampler. `sampler/sampler.py` documents each member."""

    version: int
    counts: collections.Counter[str]

    @property
    def idle(self) -> bool: ...
    def submit(self, request: Request, partial: list[Reply] | None = None) -> None: ...
    def cancel(self, key: RequestKey) -> None: ...
    def step(self, start_new: bool = True) -> list[tuple[RequestKey, list[Reply]]]: ...
    def begun(self) -> dict[RequestKey, int]: ...
    def unfinished(self) -> dict[RequestKey, list[Reply]]: ...


@dataclasses.dataclass
class Output:
    """What the open tasks have given since it was last taken."""

    groups: list[Group] = dataclasses.field(default_factory=list)
    results: dict[int, Any] = dataclasses.field(default_factory=dict)
    """By serial number. A task that an outage or a long prompt ended gives that error."""
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)


class Driver:
    """In deterministic mode each call's result arrives on the next tick, however long it takes."""

    def __init__(self, sampler: ReplySource, stage: Stage, deterministic: bool) -> None:
        self._sampler = sampler
        self._stage = stage
        self._deterministic = deterministic
        self._threads = CallPool()
        self._episodes: dict[int, Episode] = {}
        self._calls: dict[RequestKey, concurrent.futures.Future[Outcome]] = {}
        self._output = Output()

    @property
    def open_tasks(self) -> int:
        return len(self._episodes)

    def oldest_version(self) -> int | None:
        """Of all the tokens that open tasks have sampled, or are sampling, and not yet emitted."""
        held = (v for episode in self._episodes.values() for v in episode.unemitted.values())
        return min((*held, *self._sampler.begun().values()), default=None)

    def admit(
        self,
        serial: int,
        main: Callable[[Context], Coroutine[Any, Any, Any]],
        saved: Mapping[str, Any] | None = None,
    ) -> None:
        """Opens a task, or with its part of a `snapshot`, takes it up where it was."""
        episode = self._episodes[serial] = Episode(serial)
        episode.start(main(Context(episode, self._stage)), saved["journal"] if saved else ())
        progress = {}
        if saved:
            episode.take_output()  # it was all handed over before the snapshot
            for pending in saved["pending"]:
                episode.expect(pending["number"], pending["request"])
                progress[pending["number"]] = pending["result"]
        self._settle(episode, 0, progress)

    def tick(self, start_new: bool = True, pause: Pause = no_pause) -> Output:
        """Delivers the finished calls, decodes a chunk, and delivers the finished replies."""
        decoding = not self._sampler.idle and (start_new or self._sampler.begun())
        while (self._deterministic or not decoding) and not self._calls_are_ready():
            pause()
        for key in sorted(key for key, call in self._calls.items() if call.done()):
            if key in self._calls:  # an earlier delivery may have ended its task
                self._deliver(key, self._calls.pop(key).result())
        for key, replies in self._sampler.step(start_new):
            self._deliver(key, replies)
        return self.take_output()

    def take_output(self) -> Output:
        output, self._output = self._output, Output()
        return output

    def snapshot(self) -> dict[str, Any]:
        """Each open task's journal, and what it has not been given yet, once the output is taken.

        That is its unfinished replies and its finished calls. Later ticks change none of it.
        """
        tasks: dict[str, Any] = {
            str(serial): {"journal": list(episode.journal), "pending": []}
            for serial, episode in self._episodes.items()
        }
        finished = {k: c.result() for k, c in self._calls.items() if c.done() and not c.exception()}
        for (serial, number), result in [*self._sampler.unfinished().items(), *finished.items()]:
            request = self._episodes[serial].waits[number].description
            tasks[str(serial)]["pending"].append(
                Entry(number=number, request=request, result=result)
            )
        return tasks

    def close(self) -> None:
        for episode in list(self._episodes.values()):
            self._drop(episode)
        self._threads.close()

    def _calls_are_ready(self) -> bool:
        when = "ALL_COMPLETED" if self._deterministic else "FIRST_COMPLETED"
        done, running = concurrent.futures.wait(self._calls.values(), _PAUSE_SECONDS, when)
        return not running or (bool(done) and not self._deterministic)

    def _deliver(self, key: RequestKey, result: Any) -> None:
        if episode := self._episodes.get(key[0]):
            first_new = episode.next_number
            episode.deliver(key[1], result)
            self._settle(episode, first_new, {})

    def _settle(self, episode: Episode, first_new: int, progress: dict[int, Any]) -> None:
        groups, counts = episode.take_output()
        self._output.groups += groups
        self._output.counts += counts
        if episode.main.done():
            self._drop(episode)
            try:
                self._output.results[episode.serial] = episode.main.result()
            except* (Outage, PromptTooLong) as errors:  # a TaskGroup wraps them
                error = errors.exceptions[0]
                self._output.results[episode.serial] = error
            return
        for number, (work, *_) in episode.waits.items():
            if number < first_new:
                continue
            if not isinstance(work, Call):
                self._sampler.submit(work, progress.get(number))
            elif number in progress:
                call = self._calls[episode.serial, number] = concurrent.futures.Future()
                call.set_result(progress[number])
            else:
                self._calls[episode.serial, number] = self._threads.submit(work)

    def _drop(self, episode: Episode) -> None:
        del self._episodes[episode.serial]
        episode.close()
        for number in episode.waits:
            self._sampler.cancel((episode.serial, number))
            if call := self._calls.pop((episode.serial, number), None):
                call.cancel()
