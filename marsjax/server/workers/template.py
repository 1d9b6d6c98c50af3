"""The template: the process that has loaded the agent, forks the workers, and ends them.

It has one thread and runs no rollout, so it is safe to fork, and is always free to notice that the
trainer has gone.
"""

import collections
import contextlib
import dataclasses
import gc
import io
import math
import os
import pickle
import platform
import selectors
import signal
import socket
import struct
import sys
import tempfile
import time
from collections.abc import Iterable
from multiprocessing.connection import Connection
from typing import IO

import psutil

from marsjax.core.agents.failures import ErrorReport
from marsjax.errors import MarsjaxError, first_line
from marsjax.server.workers import processes, worker
from marsjax.server.workers.imports import ImportLog
from marsjax.server.workers.loading import AgentLoader, share_imports
from marsjax.server.workers.messages import Began, Cancel, Ended, Finished, FirstCall, Run

GRACE_SECONDS = 3
"""How long a worker that is being ended may run its `finally` blocks."""

RUN_FEWER = "lower --max_open_tasks or --group_size in training, or --slots in an evaluation"
"""How to have fewer workers."""

_HEAD_START_SECONDS = 15  # the longest that the first rollout runs alone
_IDLE_SECONDS = 300  # after which a worker's memory is given back
_START_SECONDS = 600  # for a new worker to begin a rollout, since it may have to load the agent
_WAKE_SECONDS = 30  # for an idle one
_POLL_SECONDS = 0.05
_MOST_STARTS = 3
_LONGEST_STACK = 2**13


@dataclasses.dataclass(eq=False)
class _Worker:
    """What the template knows of one of its forks."""

    pid: int
    connection: Connection
    stack_file: IO[bytes]
    run: Run | None = None
    has_begun: bool = False
    idle_since: float = 0.0
    kill_at: float = math.inf
    """Finite while it is to begin a rollout, and once it is being ended."""
    is_overdue: bool = False
    descendants: list[psutil.Process] = dataclasses.field(default_factory=list)


class _Template:
    """Gives each rollout an idle worker or a new one, and passes their messages on."""

    def __init__(self, trainer: Connection, loader: AgentLoader) -> None:
        self._trainer = trainer
        self._loader = loader
        self._selector = selectors.PollSelector()  # which has no descriptor for forks to share
        self._selector.register(trainer, selectors.EVENT_READ)
        self._workers: dict[int, _Worker] = {}
        self._services = set(self._other_children())  # which the agent's modules started
        self._idle: list[_Worker] = []
        self._waiting: collections.deque[Run] = collections.deque()
        self._cancelled: set[str] = set()
        self._failed_starts: collections.Counter[str] = collections.Counter()
        # The first rollout runs alone until it has imported what it needs to call the model.
        self._imports: ImportLog | None = ImportLog()
        self._head_start_ends = math.inf

    def serve(self, parent: int) -> None:
        """Serves the trainer until that closes the connection or dies, and ends every worker."""
        try:
            with contextlib.suppress(EOFError, ConnectionError):
                while os.getppid() == parent:  # a fork of the trainer may keep the connection open
                    self._read_messages()
                    self._end_unwanted()
                    self._reap()
                    self._start_next()
        finally:
            self._end(self._workers.values())
            while self._workers:
                time.sleep(_POLL_SECONDS)
                self._reap()

    def _read_messages(self) -> None:
        can_start = self._waiting and not self._is_in_head_start()
        for key, _ in self._selector.select(0 if can_start else _POLL_SECONDS):
            if key.data:
                self._read_worker(key.data)
        while self._trainer.poll():
            message = self._trainer.recv()
            if isinstance(message, Run):
                self._waiting.append(message)
            elif isinstance(message, Cancel):
                self._cancelled.add(message.key)
            elif isinstance(message, FirstCall):
                self._end_head_start()
            else:
                raise EOFError  # the pool has been closed

    def _read_worker(self, each: _Worker) -> None:
        try:
            message = each.connection.recv()
        except (EOFError, OSError):  # it is dying, or the agent has closed our descriptor
            self._hang_up(each)
            each.kill_at = time.monotonic() + GRACE_SECONDS
            return
        self._trainer.send(message)
        each.has_begun = isinstance(message, Began)
        each.kill_at = math.inf
        if isinstance(message, Finished):
            # A retiring one passes for long idle, and so is ended before another rollout starts.
            each.run, each.idle_since = None, -math.inf if message.is_last else time.monotonic()
            self._idle.append(each)
            self._end_head_start()

    def _is_in_head_start(self) -> bool:
        return self._imports is not None and self._head_start_ends < math.inf

    def _end_head_start(self) -> None:
        if self._imports and self._is_in_head_start():
            self._loader.flush()
            share_imports(self._imports.take())
            self._imports = None
            self._services = set(self._other_children())
            _outlive_signals()  # again, since a library may have set handlers of its own

    def _start_next(self) -> None:
        """Starts one rollout, so that the workers' messages need not wait for hundreds of forks."""
        if time.monotonic() > self._head_start_ends:
            self._end_head_start()
        if not self._waiting or self._is_in_head_start():
            return
        run = self._waiting.popleft()
        reuses = self._idle and run.key not in self._failed_starts  # others may have stalled too
        try:
            chosen = self._idle.pop() if reuses else self._fork()
        except OSError as error:
            self._give_up(run, f"failed with {first_line(error)}")
            return
        chosen.run = run
        chosen.kill_at = time.monotonic() + (_WAKE_SECONDS if reuses else _START_SECONDS)
        try:
            chosen.connection.send(run)
        except OSError:  # it has just died or does not read, and `_reap` will try another
            chosen.kill_at = 0

    def _fork(self) -> _Worker:
        ours, theirs = _pipe()
        stack_file = tempfile.TemporaryFile()  # noqa: SIM115
        self._loader.flush()
        gc.freeze()  # or a worker's collector would write to every shared page, and so copy it
        pid = os.fork()
        if pid == 0:
            try:
                for connection in (ours, self._trainer):
                    connection.close()
                for other in self._workers.values():
                    other.connection.close()
                    other.stack_file.close()
                if self._imports:
                    self._imports.record()
                worker.serve(theirs, self._loader, stack_file.fileno())
            finally:
                os._exit(1)  # it must never go on as a second template
        theirs.close()
        if self._imports:
            self._head_start_ends = time.monotonic() + _HEAD_START_SECONDS
        self._workers[pid] = _Worker(pid, ours, stack_file)
        self._selector.register(ours, selectors.EVENT_READ, self._workers[pid])
        return self._workers[pid]

    def _end_unwanted(self) -> None:
        """Ends the workers of cancelled rollouts, and those that have long been idle."""
        long_ago = time.monotonic() - _IDLE_SECONDS
        unwanted = [each for each in self._idle if each.idle_since < long_ago]
        if keys := self._cancelled:
            self._waiting = collections.deque(run for run in self._waiting if run.key not in keys)
            unwanted += [
                each for each in self._workers.values() if each.run and each.run.key in keys
            ]
            keys.clear()
        if unwanted:
            self._end(unwanted)

    def _end(self, workers: Iterable[_Worker]) -> None:
        """Interrupts workers, so that they can clean up before `_reap` kills them."""
        children = processes.children_by_parent()
        for each in workers:
            self._hang_up(each)  # at which an idle one exits
            each.descendants += processes.descendants(each.pid, children)
            each.kill_at = min(each.kill_at, time.monotonic() + GRACE_SECONDS)
            if each.run:
                os.kill(each.pid, signal.SIGINT)
            each.run = None

    def _hang_up(self, each: _Worker) -> None:
        if not each.connection.closed:
            self._selector.unregister(each.connection)
            each.connection.close()
        if each in self._idle:
            self._idle.remove(each)

    def _reap(self) -> None:
        """Kills the workers that are overdue, and clears up after those that have died."""
        now = time.monotonic()
        for each in self._workers.values():
            if each.kill_at < now:
                self._hang_up(each)
                each.is_overdue = True
                os.kill(each.pid, signal.SIGKILL)
        deaths = []
        while self._workers:
            pid, status, usage = os.wait4(-1, os.WNOHANG)
            if pid == 0:
                break
            if dead := self._workers.pop(pid, None):
                peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
                deaths.append((dead, os.waitstatus_to_exitcode(status), peak_bytes))
        if deaths:
            orphans = self._orphans()
            orphans_bytes = sum(processes.resident_bytes(each.pid) for each in orphans)
            processes.kill(orphans)
            for dead, status, peak_bytes in deaths:
                self._clear_up(dead, status, peak_bytes + orphans_bytes)

    def _other_children(self) -> list[psutil.Process]:
        return [each for each in psutil.Process().children() if each.pid not in self._workers]

    def _orphans(self) -> list[psutil.Process]:
        """Returns the processes that dead workers have left to this one."""
        children, orphans = processes.children_by_parent(), []
        for child in children[os.getpid()]:
            if child.pid not in self._workers and child not in self._services:
                orphans += [child, *processes.descendants(child.pid, children)]
        return orphans

    def _clear_up(self, dead: _Worker, status: int, size: int) -> None:
        while not dead.connection.closed and dead.connection.poll():  # its last words
            self._read_worker(dead)
        self._hang_up(dead)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(dead.pid, signal.SIGKILL)
        processes.kill(dead.descendants)  # which may have left the group
        with dead.stack_file as file:
            stack = os.pread(file.fileno(), _LONGEST_STACK, 0).decode(errors="replace")
        problem = "stalled" if dead.is_overdue else processes.describe_exit(status)
        if dead.run and dead.has_begun:
            # When memory runs out, the system kills a process, whether or not that is the cause.
            is_killed_by_another = status == -signal.SIGKILL and not dead.is_overdue
            is_crowded_out = is_killed_by_another and size <= 2 * self._usual_bytes()
            if is_crowded_out:
                problem += f", although it used little. If the machine is full, {RUN_FEWER}"
            self._finish(dead.run, ErrorReport(problem, trace=stack), is_outage=is_crowded_out)
        elif dead.run:  # which is none of the model's doing
            self._failed_starts[dead.run.key] += 1
            if self._failed_starts[dead.run.key] < _MOST_STARTS:
                self._waiting.appendleft(dead.run)
            else:
                self._give_up(dead.run, problem)
        if not self._workers and self._is_in_head_start():  # so the next rollout gets it
            self._imports, self._head_start_ends = ImportLog(), math.inf

    def _usual_bytes(self) -> int:
        """Returns the memory that a worker needs whatever the model writes."""
        smallest = min(map(processes.resident_bytes, self._workers), default=0)
        return max(smallest, processes.resident_bytes(os.getpid()))

    def _give_up(self, run: Run, problem: str) -> None:
        error = MarsjaxError(
            f"a worker process for an agent {problem} as it started, beside {len(self._workers)} "
            f"others. If the machine has no room for more, {RUN_FEWER}"
        )
        self._finish(run, error)

    def _finish(self, run: Run, error: BaseException, is_outage: bool = False) -> None:
        self._trainer.send(Finished(run.key, pickle.dumps(Ended(None, error, is_outage))))


def _pipe() -> tuple[Connection, Connection]:
    """Returns the template's end and a worker's. A stalled worker cannot block the first."""
    ours, theirs = socket.socketpair()
    for end in (ours, theirs):
        end.setblocking(True)  # whatever default time-out the agent's module has set
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _WAKE_SECONDS, 0))
    return Connection(ours.detach()), Connection(theirs.detach())


def _outlive_signals() -> None:
    """Ignores what a scheduler sends to all of a job's processes, or that would pass for a crash.

    Unlike SIG_IGN, a handler is not passed on to the programs that an agent starts.
    """
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, frame: None)


def main(descriptor: int, parent: int) -> None:
    """Loads the agent that the trainer sends on a socket, and serves until the trainer has gone."""
    _outlive_signals()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    os.set_inheritable(descriptor, False)
    platform.platform()  # clients send this, and the first call starts a program to find it out
    with contextlib.suppress(EOFError, ConnectionError), Connection(descriptor) as trainer:
        loader = AgentLoader(trainer.recv())
        loaded = loader.load_in_template()
        _outlive_signals()  # again, since a library may have set handlers of its own
        loader.flush()
        trainer.send(loaded)
        if loaded.error is None and not loaded.unforkable:
            processes.adopt_orphans()
            _Template(trainer, loader).serve(parent)
    started_by_modules = psutil.Process().children(recursive=True)
    processes.kill(started_by_modules)
    signal.alarm(GRACE_SECONDS)  # Python waits at exit for threads that the modules started
