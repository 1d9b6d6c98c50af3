"""Runs tools and graders on threads, while decoding goes on."""

import json
import queue
import threading
from concurrent.futures import Future
from typing import Any

import numpy as np

from marsjax.agents.runtime import Call, CallResult
from marsjax.errors import MarsjaxError, Outage, first_line

_THREADS = 64


class CallPool:
    """A pool of threads for `ctx.call`.

    They are daemon threads. `ThreadPoolExecutor` joins its threads at exit, so a slow tool would
    keep a stopped run alive.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Call, Future[CallResult]] | None] = queue.SimpleQueue()
        self._threads = 0

    def submit(self, call: Call) -> Future[CallResult]:
        """Queues a call, and returns the future of its result."""
        future: Future[CallResult] = Future()
        self._jobs.put((call, future))
        if self._threads < _THREADS:
            self._threads += 1
            threading.Thread(target=self._work, name="marsjax-call", daemon=True).start()
        return future

    def close(self) -> None:
        """Tells the threads to end once the queue is empty, and does not wait for them."""
        for _ in range(self._threads):
            self._jobs.put(None)
        self._threads = 0

    def _work(self) -> None:
        for call, future in iter(self._jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(_run_call(call))
                except BaseException as error:
                    future.set_exception(error)


def _run_call(call: Call) -> CallResult:
    try:
        value = call.function(*call.args, **call.kwargs)
    except (Outage, ConnectionError, TimeoutError) as error:
        return {"outage": f"{call.name}: {first_line(error)}"}
    try:
        return {"value": json.dumps(value, default=_numpy_to_json)}
    except (TypeError, ValueError) as error:
        raise MarsjaxError(f"ctx.call({call.name}) must return plain data: {error}") from error


def _numpy_to_json(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not a number, string, list or dict")
