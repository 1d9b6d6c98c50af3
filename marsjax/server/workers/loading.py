"""Loads an agent and its libraries into the template, so that all workers share their memory."""

import contextlib
import fcntl
import gc
import importlib.util
import io
import linecache
import os
import pickle
import signal
import stat
import sys
import threading
import types
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

import tqdm

from marsjax.core.agents.failures import ErrorReport
from marsjax.files import console
from marsjax.server.workers.environment import IS_TEMPLATE
from marsjax.server.workers.imports import Import, import_libraries, replay
from marsjax.server.workers.messages import Load, Loaded

_REPLAY_SECONDS = 120


class AgentLoader:
    """An agent, which is loaded in the template if a fork can share it, and else in each worker."""

    def __init__(self, load: Load) -> None:
        self._load = load
        self._agent: Callable[..., Any] | None = None
        self._logs: list[io.IOBase] = []

    def load_in_template(self) -> Loaded:
        """Loads the agent or only its libraries, and returns the answer for the trainer."""
        sys.argv = self._load.argv
        linecache.cache.update(self._load.sources)
        sys.meta_path.append(_FileFinder(self._load.files))
        if self._load.libraries is not None:
            import_libraries(self._load.libraries)
            return Loaded()
        descriptors = _open_descriptors()
        try:
            self.agent()
        except BaseException as error:  # the user's module may raise anything
            return Loaded(ErrorReport.of(error))
        unforkable = _unforkable(_open_descriptors() - descriptors)
        return Loaded(None, unforkable, list(sys.modules) if unforkable else None)

    def agent(self) -> Callable[..., Any]:
        """Returns the agent, which the first call loads."""
        if self._agent is None:
            self._agent = pickle.loads(self._load.agent)
            os.environ.pop(IS_TEMPLATE, None)
            kinds = io.TextIOWrapper, io.BufferedWriter
            objects = gc.get_objects()
            self._logs = [each for each in objects if type(each) in kinds]
            _bind_in_main(objects)
        return self._agent

    def flush(self) -> None:
        """Writes out the prints and the files that the agent's modules hold open.

        A fork would otherwise write the template's buffers again, and lose its own as it ends.
        """
        for file in (*self._logs, sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):  # it has been closed
                file.flush()


def share_imports(imports: list[Import]) -> None:
    """Repeats a worker's imports in the template, if a trial shows that forks can share them."""
    if not imports:
        return
    trial = os.fork()
    if trial == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_REPLAY_SECONDS)
            descriptors = _open_descriptors()
            replay(imports)
            os._exit(1 if _unforkable(_open_descriptors() - descriptors) else 0)
        finally:
            os._exit(1)
    _, status = os.waitpid(trial, 0)
    if status == 0:
        replay(imports)
    else:
        console.warn(
            "a library that the agent imports as it runs starts a thread or does something else "
            "that processes cannot share, so each worker imports it. That takes time and memory"
        )


def _bind_in_main(objects: list[Any]) -> None:
    """Names a script's functions and classes in `__main__`, where `pickle` looks for them."""
    names = vars(sys.modules["__main__"])
    for each in objects:
        if type(each) is types.FunctionType and each.__globals__.get("__name__") == "__main__":
            names.setdefault(each.__qualname__, each)
            # Given `__file__`, multiprocessing would run the whole script again.
            used = each.__globals__.items()
            names.update({name: value for name, value in used if not name.startswith("__")})
        elif issubclass(type(each), type) and vars(each).get("__module__") == "__main__":
            names.setdefault(each.__qualname__, each)


class _FileFinder:
    """Finds the modules that the trainer imported from a file, as for `--agent=file.py:name`."""

    def __init__(self, files: dict[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        file = self._files.get(name)
        return importlib.util.spec_from_file_location(name, file) if file else None


def _unforkable(new_descriptors: set[int]) -> str:
    """Returns what this process has done that its forks could not share, or ""."""
    for descriptor in new_descriptors:
        mode = os.fstat(descriptor).st_mode
        only_writes = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
        # Forks would share a position in a file, and would read each other's answers from a socket.
        if not (only_writes or stat.S_ISCHR(mode)):
            return "leaves a connection or a file open"
    if any(not isinstance(each, tqdm.TMonitor) for each in threading.enumerate()[1:]):
        return "starts a thread"
    bridge = sys.modules.get("jax._src.xla_bridge")
    if bridge and bridge.backends_are_initialized():
        return "runs JAX"
    return ""


def _open_descriptors() -> set[int]:
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # the listing's own has been closed
            os.fstat(descriptor)
            found.add(descriptor)
    return found
