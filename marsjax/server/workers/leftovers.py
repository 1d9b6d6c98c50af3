"""Keeps what one rollout leaves in a worker from reaching the next."""

import asyncio
import contextlib
import os
import signal
import sys
import threading

import psutil

from marsjax.server.workers.imports import Import, after_each_import

_CANCEL_SECONDS = 1
_MOST_THREADS = 64
# The modules and functions in which a thread waits for work.
_WAITS = ("threading", "wait"), ("selectors", "select"), ("concurrent.futures.thread", "_worker")


class CleanState:
    """A worker as it was before its first rollout."""

    def __init__(self) -> None:
        self._folder = os.getcwd()
        self._variables = dict(os.environ)
        self._threads = _busy_threads()
        self._most_threads = threading.active_count() + _MOST_THREADS
        self._children = _children()
        after_each_import(self._keep_variables)

    def restore(self, loop: asyncio.AbstractEventLoop) -> bool:
        """Undoes what a rollout has left. Returns False if only a new worker would be clean."""
        for timer in (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF):
            signal.setitimer(timer, 0)
        try:
            if tasks := asyncio.all_tasks(loop):
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(tasks, timeout=_CANCEL_SECONDS))
            os.chdir(self._folder)
        except (OSError, RuntimeError):  # the agent has removed the folder, or closed the loop
            return False
        for name in os.environ.keys() - self._variables.keys():
            del os.environ[name]
        os.environ.update(self._variables.items() - os.environ.items())
        return (
            not (loop.is_closed() or asyncio.all_tasks(loop))
            and _busy_threads() <= self._threads
            and threading.active_count() <= self._most_threads
            and _children() <= self._children
        )

    def _keep_variables(self, done: Import) -> None:
        """Keeps the variables that a module has set, since it will not be imported again."""
        self._variables.update(os.environ.items() - done.variables.items())


def _busy_threads() -> set[threading.Thread]:
    """Returns the threads that do not just wait for work, as those of clients and pools do."""
    frames, busy = sys._current_frames(), set()
    for thread in threading.enumerate():
        frame = frames.get(thread.ident or 0)
        if frame is None or thread is threading.current_thread():
            continue
        is_waiting = (frame.f_globals.get("__name__"), frame.f_code.co_name) in _WAITS
        is_armed = isinstance(thread, threading.Timer) and not thread.finished.is_set()
        if is_armed or not is_waiting:
            busy.add(thread)
    return busy


def _children() -> set[psutil.Process]:
    """Returns the child processes that still run."""
    with contextlib.suppress(ChildProcessError):  # there are none, which is far quicker to learn
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
        return set(psutil.Process().children())
    return set()
