"""An asyncio loop with no clock and no I/O, so that coroutines always run in the same order."""

import asyncio
import collections
import contextvars
import logging
from collections.abc import Callable
from typing import Any

from marsjax.errors import MarsjaxError

OUTSIDE_WAIT = (
    "a system may await only ctx and asyncio's combinators, such as gather; "
    "put I/O, sleeps and time-outs in a plain function and await ctx.call(function, ...)"
)


class _Refusing(asyncio.AbstractEventLoop):
    """Every method that `EventLoop` does not define is an error that points to `ctx.call`."""


def _refuse(*args: Any, **kwargs: Any) -> Any:
    raise MarsjaxError(OUTSIDE_WAIT)


for _name in vars(asyncio.AbstractEventLoop):
    if not _name.startswith("_"):
        setattr(_Refusing, _name, _refuse)
_Refusing.__abstractmethods__ = frozenset()


class EventLoop(_Refusing):
    def __init__(self) -> None:
        self._ready: collections.deque[tuple[asyncio.Handle, Callable[[], Any]]] = (
            collections.deque()
        )
        self._tasks: list[asyncio.Task[Any]] = []

    def run_until_blocked(self) -> None:
        outer = asyncio.events._get_running_loop()  # a notebook has its own
        asyncio.events._set_running_loop(self)
        try:
            while self._ready:
                handle, run = self._ready.popleft()
                if not handle.cancelled():
                    run()
        finally:
            asyncio.events._set_running_loop(outer)

    def close(self) -> None:
        """Cancels whatever is still running."""
        for task in self._tasks:
            task.cancel()
        self.run_until_blocked()

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        context = contextvars.copy_context() if context is None else context
        handle = asyncio.Handle(callback, args, self, context)
        self._ready.append((handle, lambda: context.run(callback, *args)))
        return handle

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def create_task(self, coro: Any, **kwargs: Any) -> asyncio.Task[Any]:
        self._tasks.append(asyncio.Task(coro, loop=self, **kwargs))
        return self._tasks[-1]

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        logging.getLogger("marsjax").error(context["message"], exc_info=context.get("exception"))

    def get_debug(self) -> bool:
        return False

    def is_closed(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True
