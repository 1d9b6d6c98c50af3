"""Runs many open tasks against one sampler, delivering one result at a time."""

import collections
import concurrent.futures
import dataclasses
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Protocol

from marsjax.agents.context import Context, Stage
from marsjax.agents.groups import Group
from marsjax.errors import Outage, PromptTooLong
from marsjax.records import Reply, Request, RequestKey
from marsjax.rollout.calls import Call, CallPool, Outcome
from marsjax.rollout.episode import Entry, Episode

_PAUSE_SECONDS = 0.5

Main = Callable[[Context], Coroutine[Any, Any, Any]]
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
    def step(self, start_new: bool, meanwhile: Pause) -> list[tuple[RequestKey, list[Reply]]]: ...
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
        self.seconds_waited = 0.0
        """For tools and graders."""
        self._sampler = sampler
        self._stage = stage
        self._deterministic = deterministic
        self._threads = CallPool()
        self._episodes: dict[int, Episode] = {}
        self._calls: dict[RequestKey, concurrent.futures.Future[Outcome]] = {}
        self._replies: dict[RequestKey, list[Reply]] = {}  # finished in the last chunk
        self._output = Output()

    @property
    def open_tasks(self) -> int:
        return len(self._episodes)

    def oldest_version(self) -> int | None:
        """Of all the tokens that open tasks have sampled, or are sampling, and not yet emitted."""
        held = (v for episode in self._episodes.values() for v in episode.unemitted.values())
        finished = (reply.versions[0] for replies in self._replies.values() for reply in replies)
        return min((*held, *finished, *self._sampler.begun().values()), default=None)

    def admit(
        self,
        serial: int,
        main: Main,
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

    def tick(
        self, start_new: bool = True, pause: Pause = no_pause, then: Pause = no_pause
    ) -> Output:
        """Decodes a chunk, and meanwhile delivers the finished calls and the last chunk's replies.

        `then` follows those deliveries, while the chunk is still being decoded.
        """
        sampler = self._sampler

        def has_work() -> bool:
            return bool(self._replies or (not sampler.idle and (start_new or sampler.begun())))

        def deliver() -> None:
            while (self._deterministic or not has_work()) and not self._calls_are_ready():
                pause()
            for key in sorted(key for key, call in self._calls.items() if call.done()):
                if key in self._calls:  # an earlier delivery may have ended its task
                    self._deliver(key, self._calls.pop(key).result())
            while self._replies:
                self._deliver(key := min(self._replies), self._replies.pop(key))
            then()

        self._replies |= sampler.step(start_new, deliver)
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
        pending: dict[RequestKey, Any] = self._sampler.unfinished() | self._replies | finished
        for (serial, number), result in pending.items():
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
        started = time.monotonic()
        done, running = concurrent.futures.wait(self._calls.values(), _PAUSE_SECONDS, when)
        self.seconds_waited += time.monotonic() - started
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
            key, saved = (episode.serial, number), progress.get(number)
            if isinstance(work, Call) and saved:
                self._calls[key] = concurrent.futures.Future()
                self._calls[key].set_result(saved)
            elif isinstance(work, Call):
                self._calls[key] = self._threads.submit(work)
            elif saved and all(reply.finish for reply in saved):
                self._replies[key] = saved
            else:
                self._sampler.submit(work, saved)

    def _drop(self, episode: Episode) -> None:
        del self._episodes[episode.serial]
        episode.close()
        for number in episode.waits:
            self._sampler.cancel((episode.serial, number))
            self._replies.pop((episode.serial, number), None)
            if call := self._calls.pop((episode.serial, number), None):
                call.cancel()
