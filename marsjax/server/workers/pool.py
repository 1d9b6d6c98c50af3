"""The trainer's side of the workers: it starts the template, and sends it rollouts."""

import asyncio
import concurrent.futures
import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Pipe, wait
from typing import IO, Any, Protocol

from marsjax.core.agents.failures import ErrorReport
from marsjax.core.records import Task
from marsjax.errors import require
from marsjax.files import console
from marsjax.server.workers import environment, pickling
from marsjax.server.workers.messages import (
    Began,
    Cancel,
    Ended,
    Finished,
    FirstCall,
    Load,
    Loaded,
    Run,
)
from marsjax.server.workers.processes import describe_exit
from marsjax.server.workers.template import RUN_FEWER, main
from marsjax.server.workers.worker import cannot_load

_LOAD_SECONDS = 600
_LONGEST_LINE = 2**16
_POLL_SECONDS = 0.5
_SEMAPHORES = (
    threading.Semaphore,
    threading.BoundedSemaphore,
    asyncio.Semaphore,
    asyncio.BoundedSemaphore,
)
_LOCKS = pickling.LOCK, pickling.REENTRANT_LOCK, asyncio.Lock


class Listener(Protocol):
    """What hears of one rollout. It is called on a thread of the pool's."""

    def begin(self) -> None:
        """Notes that the agent's function has been called."""

    def end(self, ended: Ended) -> None:
        """Notes how the agent ended."""


class AgentPool:
    """The worker processes of one agent. There are as many as it has rollouts at once."""

    def __init__(self, agent: Callable[..., Any]) -> None:
        """Starts the template. Raises `MarsjaxError` if the agent cannot be sent or loaded."""
        require(
            environment.IS_TEMPLATE not in os.environ,
            "a module of the agent starts a run as it is imported; put that call under "
            '`if __name__ == "__main__":`',
        )
        self._load = pickling.pack_agent(agent)
        self._variables = environment.for_template()
        _warn_of_locks(agent)
        self._template = self._start_template()

    def run(
        self, key: str, task: Task, urls: dict[str, str], seed: int, listener: Listener
    ) -> None:
        """Starts a rollout, which `key` names from then on."""
        run = Run(key, pickling.pack_task(task), urls, seed)
        while not self._template.start(run, listener):
            self._template = self._start_template()

    def cancel(self, key: str) -> None:
        """Ends a rollout's worker with its child processes, unless the rollout is over."""
        self._template.cancel(key)

    def note_call(self) -> None:
        """Notes that an agent has called the model."""
        self._template.note_call()

    def close(self) -> None:
        """Ends every worker, without waiting for that."""
        self._template.close()

    def _start_template(self) -> "_TemplateProcess":
        template = _TemplateProcess(self._load, self._variables)
        loaded = template.wait_until_loaded()
        if not loaded.unforkable:
            return template
        console.warn(
            f"importing the agent's code {loaded.unforkable}, which processes cannot share, so "
            "each worker runs your modules again. That takes more time and memory"
        )
        self._load = self._load._replace(libraries=loaded.libraries)
        return self._start_template()


class _TemplateProcess:
    """A template, with one thread that writes to it and one that reads from it."""

    def __init__(self, load: Load, variables: dict[str, str]) -> None:
        self._connection, theirs = Pipe()
        # PYTHONPATH would also reach any other Python that an agent starts.
        program = (
            "import sys; sys.path[:] = sys.argv[1:]; "
            f"from {main.__module__} import main; main({theirs.fileno()}, {os.getpid()})"
        )
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", program, *map(os.path.abspath, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=variables,
                start_new_session=True,  # Ctrl-C is the trainer's to handle
            )
        self._lock = threading.Lock()
        self._listeners: dict[str, Listener] = {}
        self._pids: dict[str, int] = {}
        self._has_ended = self._has_been_called = False
        self._loaded = concurrent.futures.Future[Loaded]()
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._outbox.put(load)
        self._writer = threading.Thread(target=self._write, name="marsjax-to-agents", daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, name="marsjax-from-agents", daemon=True).start()

    def wait_until_loaded(self) -> Loaded:
        """Returns the template's first message, or raises `MarsjaxError` if that is a failure."""
        try:
            loaded = self._loaded.result(_LOAD_SECONDS)
        except BaseException as error:
            self._process.kill()
            if isinstance(error, TimeoutError):
                raise cannot_load(ErrorReport(f"stalled for {_LOAD_SECONDS} seconds")) from None
            raise
        if loaded.error:
            raise cannot_load(loaded.error)
        return loaded

    def start(self, run: Run, listener: Listener) -> bool:
        """Sends a rollout, or returns False if the template has ended."""
        with self._lock:
            if not self._has_ended:
                self._listeners[run.key] = listener
                self._outbox.put(run)
            return not self._has_ended

    def cancel(self, key: str) -> None:
        with self._lock:
            self._pids.pop(key, None)
            if self._listeners.pop(key, None):
                self._outbox.put(Cancel(key))

    def note_call(self) -> None:
        if not self._has_been_called:
            self._has_been_called = True
            self._outbox.put(FirstCall())

    def close(self) -> None:
        self._outbox.put(None)

    def _write(self) -> None:
        """Sends the messages. It has its own thread, since the template may be busy for seconds."""
        with contextlib.suppress(OSError):
            while (message := self._outbox.get()) is not None:
                self._connection.send(message)
            self._connection.send(None)

    def _read(self) -> None:
        """Passes on the agents' prints and the template's messages, until the template ends."""
        assert self._process.stdout and self._process.stderr
        outputs = [
            _Output(self._process.stdout, console.say),
            _Output(self._process.stderr, console.complain),
        ]
        try:
            with contextlib.suppress(EOFError, ConnectionError):
                while self._process.poll() is None or self._connection.poll():
                    ready = wait([self._connection, *outputs], _POLL_SECONDS)  # type: ignore[list-item]
                    message = self._connection.recv() if self._connection in ready else None
                    for output in outputs:  # first, so that a rollout's prints precede its end
                        output.relay(is_complete=isinstance(message, Finished | Loaded))
                    self._receive(message)
        except BaseException:
            self._process.kill()
            raise
        finally:
            self._clear_up(outputs)

    def _receive(self, message: Any) -> None:
        if isinstance(message, Loaded):
            self._loaded.set_result(message)
        elif isinstance(message, Began):
            with self._lock:
                if listener := self._listeners.get(message.key):
                    self._pids[message.key] = message.pid
                    listener.begin()
        elif isinstance(message, Finished):
            ended = pickle.loads(message.ended)
            with self._lock:
                self._pids.pop(message.key, None)
                if listener := self._listeners.pop(message.key, None):
                    listener.end(ended)

    def _clear_up(self, outputs: list["_Output"]) -> None:
        """Ends the rollouts that the template has left, as outages: no model is to blame."""
        problem = describe_exit(self._process.wait())
        with self._lock:
            self._has_ended = True
            for pid in self._pids.values():
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGKILL)
            lost = ErrorReport(f"lost the process that starts its workers, which {problem}")
            for listener in self._listeners.values():
                listener.end(Ended(None, lost, is_outage=True))
        if not self._loaded.done():
            self._loaded.set_result(Loaded(ErrorReport(problem)))
        for output in outputs:
            output.close()
        self.close()
        self._writer.join()
        self._connection.close()


class _Output:
    """A pipe of the agents' prints, which go to the console by lines and without keys.

    A notebook would not show what a process writes to the descriptors that it inherits.
    """

    def __init__(self, pipe: IO[bytes], show: Callable[[str], None]) -> None:
        self._pipe, self._show = pipe, show
        self._unfinished = b""
        os.set_blocking(pipe.fileno(), False)

    def fileno(self) -> int:
        return self._pipe.fileno()

    def relay(self, is_complete: bool) -> None:
        """Shows the lines that have come. With `is_complete`, the last needs no line break."""
        with contextlib.suppress(BlockingIOError):
            self._unfinished += os.read(self.fileno(), _LONGEST_LINE)
        lines, line_break, self._unfinished = self._unfinished.rpartition(b"\n")
        if line_break:
            self._show(lines.decode(errors="replace"))
        if self._unfinished and (is_complete or len(self._unfinished) > _LONGEST_LINE):
            self._show(self._unfinished.decode(errors="replace"))
            self._unfinished = b""

    def close(self) -> None:
        with self._pipe:
            self.relay(is_complete=True)


def _warn_of_locks(agent: Callable[..., Any]) -> None:
    """Warns of a limit that the agent's module sets on all rollouts, since it would not hold."""
    for name, value in pickling.module_variables(agent).items():
        if type(value) in _SEMAPHORES:
            console.warn(
                f"each agent runs in its own process, so the semaphore `{name}` limits only one "
                f"rollout. To run fewer at once, {RUN_FEWER}"
            )
        elif type(value) in _LOCKS:
            console.warn(
                f"each agent runs in its own process, so the lock `{name}` does not keep other "
                "rollouts out. If it guards a file or a service, use filelock.FileLock instead"
            )
