"""Sends one request at a time, with all the items that came while the last was under way."""

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import Any


class Batcher:
    """Joins the items of many threads into batches. Whichever thread is next sends for all."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, list[tuple[Any, Future[Any]]]] = {}
        self._waiting_lock, self._sending_lock = threading.Lock(), threading.Lock()

    def run(self, kind: Hashable, item: Any, send: Callable[[list[Any]], Sequence[Any]]) -> Any:
        """Returns the result for `item`. `send` gives one for each of some items of one `kind`."""
        result: Future[Any] = Future()
        with self._waiting_lock:
            self._waiting.setdefault(kind, []).append((item, result))
        # A thread whose item went with another's batch must not wait for the batch after it.
        while not result.done():
            if self._sending_lock.acquire(timeout=0.02):
                try:
                    if not result.done():
                        self._send(kind, send)
                finally:
                    self._sending_lock.release()
        return result.result()

    def _send(self, kind: Hashable, send: Callable[[list[Any]], Sequence[Any]]) -> None:
        with self._waiting_lock:
            items, futures = zip(*self._waiting.pop(kind), strict=True)
        try:
            results = list(zip(futures, send(list(items)), strict=True))
        except Exception as error:
            for future in futures:
                future.set_exception(error)
            return
        for future, value in results:
            future.set_result(value)
