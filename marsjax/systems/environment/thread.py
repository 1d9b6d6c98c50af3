"""The threads that environments run on, and what happens when a call on one hangs."""

import atexit
import concurrent.futures
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from marsjax.files import console

_SLOW_SECONDS = 60.0
_SECONDS_AT_EXIT = 5.0

_Job = tuple[str, Callable[[], Any], concurrent.futures.Future[Any]]
_live_threads: set["EnvironmentThread"] = set()


class EnvironmentThread:
    """A daemon thread that makes calls in order, so that one that hangs cannot keep Python open."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._running: tuple[str, float] | None = None  # the call's name and start
        self._first_warning = threading.Lock()
        self._thread = threading.Thread(None, self._work, "marsjax-environment", daemon=True)
        self._thread.start()
        _live_threads.add(self)

    def submit(self, name: str, function: Callable[[], Any]) -> concurrent.futures.Future[Any]:
        """Queues a call, and returns the future of its result or of the error that it raised."""
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._jobs.put((name, function, future))
        return future

    def run(self, name: str, function: Callable[[], Any]) -> Any:
        """Makes a call after those before it, and warns of whichever of them hangs."""
        future = self.submit(name, function)
        while not concurrent.futures.wait([future], _SLOW_SECONDS / 4).done:
            self._warn_if_slow()
        # An error comes back as a value, or the future's file would pass for the user's in it.
        if isinstance(result := future.result(), BaseException):
            raise result
        return result

    def stop(self) -> None:
        """Has the thread end after the calls that are queued. It does not wait."""
        self._jobs.put(None)

    def join(self, deadline: float) -> None:
        """Waits for a stopped thread until a `time.monotonic()`, and names a call that goes on."""
        self._thread.join(max(0.0, deadline - time.monotonic()))
        if running := self._running:
            console.warn(f"{running[0]} has not returned, so its thread's environments stay open")

    def _warn_if_slow(self) -> None:
        if not (running := self._running):
            return
        name, started = running
        if time.monotonic() - started > _SLOW_SECONDS and self._first_warning.acquire(False):
            console.warn(
                f"{name} has not returned for {_SLOW_SECONDS:g} seconds, and every episode on its "
                "thread waits for it; an environment must keep its own deadline"
            )

    def _work(self) -> None:
        for name, function, future in iter(self._jobs.get, None):
            self._running = name, time.monotonic()
            try:
                result = function()
            except BaseException as error:
                result = error
            self._running = None
            future.set_result(result)
        _live_threads.discard(self)


@atexit.register
def _wait_for_closes() -> None:
    """Gives the environments that are still open a few seconds in all to close."""
    deadline = time.monotonic() + _SECONDS_AT_EXIT
    for thread in list(_live_threads):
        thread.stop()
        thread.join(deadline)
