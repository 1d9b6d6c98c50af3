"""Worker processes that answer JSON with JSON, and are killed if they miss a deadline.

They are fresh interpreters rather than forks: the parent has JAX's threads, and no user's script
needs a `__main__` guard.
"""

import atexit
import contextlib
import json
import math
import os
import queue
import select
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from marsjax.errors import Outage

_START_SECONDS = 120


class DeadlineMissed(Exception):
    """The job ran out of time, or took its worker down."""


class WorkerPool:
    """Up to `size` processes that run `module`, which must call `serve`.

    It is safe from any thread. Workers start on demand.
    """

    def __init__(self, module: str, size: int, deadline_seconds: float) -> None:
        self._module = module
        self._deadline = deadline_seconds
        self._started: set[subprocess.Popen[bytes]] = set()
        self._idle: queue.LifoQueue[subprocess.Popen[bytes] | None] = queue.LifoQueue()
        for _ in range(size):
            self._idle.put(None)  # stands for a worker that has not started
        atexit.register(self.close)

    def run(self, *args: Any) -> Any:
        """Returns a worker's result for `args`, or raises `DeadlineMissed`.

        The deadline counts neither waiting for a worker nor starting one.
        """
        worker = self._idle.get()
        try:
            if worker is not None and worker.poll() is not None:
                self._kill(worker)
            if worker not in self._started:
                worker = self._start()
            assert worker and worker.stdin
            try:
                worker.stdin.write(json.dumps([self._deadline, args]).encode() + b"\n")
                worker.stdin.flush()
                return _read_answer(worker, self._deadline)
            except BaseException:
                self._kill(worker)  # a late answer must never reach the next caller
                raise
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        """Kills every worker. A later `run` starts a new one."""
        for worker in list(self._started):
            self._kill(worker)

    def _start(self) -> subprocess.Popen[bytes]:
        """Returns a new worker once it is ready. Raises `Outage` if it does not start."""
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        worker = subprocess.Popen(
            [sys.executable, "-P", "-m", self._module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": path, "PYTHONHASHSEED": "0"},  # answers must repeat
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        self._started.add(worker)
        try:
            _read_answer(worker, _START_SECONDS)
        except DeadlineMissed:
            self._kill(worker)
            raise Outage(f"the worker {self._module} did not start") from None
        return worker

    def _kill(self, worker: subprocess.Popen[bytes]) -> None:
        self._started.discard(worker)
        with contextlib.suppress(BrokenPipeError), worker:
            worker.kill()


def _read_answer(worker: subprocess.Popen[bytes], seconds: float) -> Any:
    """Returns a worker's next line as JSON. Raises `DeadlineMissed` if it is late or has died."""
    assert worker.stdout
    poller = select.poll()
    poller.register(worker.stdout, select.POLLIN)
    if not poller.poll(seconds * 1000):
        raise DeadlineMissed
    line = worker.stdout.readline()
    if not line:
        raise DeadlineMissed
    return json.loads(line)


def serve(function: Callable[..., Any]) -> None:
    """Runs a worker's main loop, which answers each job with `function`, until the parent ends."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # dying would pass for a wrong answer
    answers, sys.stdout = sys.stdout, sys.stderr
    print("null", file=answers, flush=True)  # tells the parent that this worker is ready
    for line in sys.stdin:
        deadline, args = json.loads(line)
        signal.alarm(math.ceil(deadline) + 1)  # for when the parent has died and cannot kill us
        result = function(*args)
        signal.alarm(0)
        print(json.dumps(result), file=answers, flush=True)
