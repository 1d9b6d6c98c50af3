"""Runs tools and graders on threads, while decoding goes on."""

import dataclasses
import json
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np

from marsjax.errors import MarsjaxError, Outage, first_line

_THREADS = 64

Outcome = dict[str, str]
"""`{"value": JSON text}`, so that a first run and a replay see the same, or `{"outage": why}`."""


@dataclasses.dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        function = getattr(self.function, "func", self.function)  # a partial's
        return getattr(function, "__qualname__", type(function).__qualname__)


class CallPool:
    """Its threads are daemons: an executor's would keep a stopped run alive for a slow tool."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Call, Future[Outcome]] | None] = queue.SimpleQueue()
        self._threads = 0

    def submit(self, call: Call) -> Future[Outcome]:
        future: Future[Outcome] = Future()
        self._jobs.put((call, future))
        if self._threads < _THREADS:
            self._threads += 1
            threading.Thread(target=self._work, name="marsjax-call", daemon=True).start()
        return future

    def close(self) -> None:
        for _ in range(self._threads):
            self._jobs.put(None)
        self._threads = 0

    def _work(self) -> None:
        for call, future in iter(self._jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(_outcome(call))
                except BaseException as error:
                    future.set_exception(error)


def _outcome(call: Call) -> Outcome:
    try:
        value = call.function(*call.args, **call.kwargs)
    except (Outage, ConnectionError, TimeoutError) as error:
        return {"outage": f"{call.name}: {first_line(error)}"}
    try:
        return {"value": json.dumps(value, default=_plain)}
    except (TypeError, ValueError) as error:
        raise MarsjaxError(f"ctx.call({call.name}) must return plain data: {error}") from error


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not a number, string, list or dict")
