"""Turns SIGTERM and Ctrl-C into a request, which the run answers when it can save."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

SIGNALS = signal.SIGINT, signal.SIGTERM


@contextlib.contextmanager
def stop_requests(request: Callable[[int], None]) -> Iterator[None]:
    """Within the block, passes SIGINT and SIGTERM to `request` instead of stopping.

    A second Ctrl-C kills at once. Schedulers repeat SIGTERM, so that never does.
    """

    def handle(number: int, frame: Any) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        request(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number in SIGNALS:
                stack.callback(signal.signal, number, signal.signal(number, handle))
        yield
