"""Runs many open tasks against one sampler, delivering one result at a time."""

import collections
import concurrent.futures
import dataclasses
import json
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from marsjax.errors import MarsjaxError, Outage, PromptTooLong, first_line
from marsjax.records import Reply, Request, RequestKey
from marsjax.rollout.context import Context, Stage
from marsjax.rollout.episode import Call, Entry, Episode, describe
from marsjax.rollout.groups import Group

_CALL_THREADS = 64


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
        self._threads = concurrent.futures.ThreadPoolExecutor(_CALL_THREADS, "marsjax-call")
        self._episodes: dict[int, Episode] = {}
        self._calls: dict[RequestKey, concurrent.futures.Future[Any]] = {}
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
        journal: Sequence[Entry] = saved["journal"] if saved else ()
        episode.start(main(Context(episode, self._stage)), journal)
        partial = {}
        if saved:
            episode.take_output()  # it was all handed over before the snapshot
            for number, pending in saved["partial"].items():
                episode.expect(int(number), pending["request"])
                partial[int(number)] = [Reply(**reply) for reply in pending["replies"]]
        self._settle(episode, 0, partial)

    def tick(self, start_new: bool = True) -> Output:
        """Delivers the finished calls, decodes a chunk, and delivers the finished replies."""
        decoding = not self._sampler.idle and (start_new or self._sampler.begun())
        if not (self._deterministic or decoding):
            concurrent.futures.wait(self._calls.values(), return_when="FIRST_COMPLETED")
        for key in sorted(
            k for k, call in self._calls.items() if self._deterministic or call.done()
        ):
            if key in self._calls:  # an earlier delivery may have ended its task
                self._deliver(key, self._calls.pop(key).result())
        for key, replies in self._sampler.step(start_new):
            self._deliver(key, [vars(reply) for reply in replies])
        output, self._output = self._output, Output()
        return output

    def snapshot(self) -> dict[str, Any]:
        """Each open task's journal and unfinished replies, as JSON. Take it between ticks."""
        tasks: dict[str, Any] = {
            str(serial): {"journal": list(episode.journal), "partial": {}}
            for serial, episode in self._episodes.items()
        }
        for (serial, number), replies in self._sampler.unfinished().items():
            tasks[str(serial)]["partial"][str(number)] = {
                "request": describe(self._episodes[serial].waits[number].work),
                "replies": [vars(reply) for reply in replies],
            }
        return tasks

    def close(self) -> None:
        for episode in list(self._episodes.values()):
            self._drop(episode)
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _deliver(self, key: RequestKey, result: Any) -> None:
        if episode := self._episodes.get(key[0]):
            first_new = episode.next_number
            episode.deliver(key[1], result)
            self._settle(episode, first_new, {})

    def _settle(self, episode: Episode, first_new: int, partial: dict[int, list[Reply]]) -> None:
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
        for number, (work, _) in episode.waits.items():
            if number < first_new:
                continue
            if isinstance(work, Call):
                self._calls[episode.serial, number] = self._threads.submit(_run_call, work)
            else:
                self._sampler.submit(work, partial.get(number))

    def _drop(self, episode: Episode) -> None:
        del self._episodes[episode.serial]
        episode.close()
        for number in episode.waits:
            self._sampler.cancel((episode.serial, number))
            if call := self._calls.pop((episode.serial, number), None):
                call.cancel()


def _run_call(call: Call) -> dict[str, Any]:
    try:
        value = call.function(*call.args, **call.kwargs)
    except (Outage, ConnectionError, TimeoutError) as error:
        return {"outage": f"{call.name}: {first_line(error)}"}
    try:
        # Through JSON at once, so that a first run and a replay see the very same value.
        return {"value": json.loads(json.dumps(value, default=_plain))}
    except (TypeError, ValueError) as error:
        raise MarsjaxError(f"ctx.call({call.name}) must return plain data: {error}") from error


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not a number, string, list or dict")
