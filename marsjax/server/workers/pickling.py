"""Pickles an agent and its tasks for the workers, and names whatever cannot be sent.

cloudpickle sends a function that can be imported by its name. Any other, such as a notebook's, goes
with its code and the variables that it uses.
"""

import contextlib
import contextvars
import functools
import inspect
import io
import linecache
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle

from marsjax.core.records import Task
from marsjax.errors import MarsjaxError, first_line
from marsjax.files.locations import is_installed
from marsjax.server.workers.messages import Load

# What the clients of OpenAI and Anthropic make for themselves, from a base URL and a time-out.
_CONNECTION_POOLS = "SyncHttpxClientWrapper", "AsyncHttpxClientWrapper"
LOCK, REENTRANT_LOCK = type(threading.Lock()), type(threading.RLock())


def pack_agent(agent: Callable[..., Any]) -> Load:
    """Returns all that the template needs to load an agent, with its variables as they are now."""
    try:
        pickled = _dumps(agent)
    except Exception as error:
        name, value = _unsendable_variable(agent)
        culprit = f"uses the {type(value).__name__} `{name}`, which" if name else "itself"
        raise MarsjaxError(
            f"the agent {culprit} cannot be sent to a worker process ({first_line(error):.200}). "
            "Make it inside the agent's function, or move both to a file and import the agent"
        ) from error
    cached = linecache.cache.copy().items()
    sources = {name: entry for name, entry in cached if len(entry) > 1 and entry[1] is None}
    return Load(pickled, sys.argv, _users_files(), sources)


def pack_task(task: Task) -> bytes:
    """Returns a task's pickle, or raises an error that names the column that has none."""
    try:
        return _dumps(task)
    except Exception as error:
        names = [name for name, value in task.columns.items() if not _is_sendable(value)]
        culprit = f"the tasks' column {names[0]!r:.60}" if names else "a task"
        raise MarsjaxError(
            f"{culprit} cannot be sent to an agent's worker process ({first_line(error):.200}). "
            "Give the task a name or an address in its place, and open that in the agent"
        ) from error


def variables_of(value: Any) -> dict[str, Any]:
    """Returns a function's closure and the globals that it names, or an object's attributes."""
    if isinstance(value, functools.partial):
        arguments = {f"argument {index + 1}": each for index, each in enumerate(value.args)}
        return {"": value.func} | arguments | value.keywords
    if inspect.ismethod(value):
        return {"": value.__func__, "self": value.__self__}
    if not inspect.isfunction(value):
        return dict(getattr(value, "__dict__", {}))
    known = value.__globals__
    found = {name: known[name] for name in _names(value.__code__) if name in known}
    for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has not been assigned yet
            found[name] = cell.cell_contents
    parameters = inspect.signature(value, follow_wrapped=False).parameters
    return found | {name: parameter.default for name, parameter in parameters.items()}


def module_variables(agent: Any) -> dict[str, Any]:
    """Returns the variables of an agent and of its module, through partials and decorators."""
    variables = variables_of(agent)
    inner = variables.pop("", None) or getattr(agent, "__wrapped__", None)
    around = module_variables(inner) if inner else getattr(agent, "__globals__", {})
    return around | variables


class _Pickler(cloudpickle.Pickler):
    """Also sends objects that a worker can make anew, since they hold nothing worth sharing."""

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind.__name__.lstrip("_") in _CONNECTION_POOLS:
            return functools.partial(kind, base_url=str(value.base_url), timeout=value.timeout), ()
        if kind is threading.Condition:  # each semaphore, event, barrier and queue has one
            raise TypeError("agents cannot wait for each other through memory")
        if kind in (LOCK, REENTRANT_LOCK):
            return _new_lock, (kind is REENTRANT_LOCK,)
        if kind is weakref.ref and (target := value()) is not None:
            return kind, (target,)
        if kind is contextvars.ContextVar:
            try:
                return functools.partial(kind, value.name, default=value.get()), ()
            except LookupError:
                return kind, (value.name,)
        return super().reducer_override(value)


def _new_lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


def _dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def _is_sendable(value: Any) -> bool:
    try:
        _dumps(value)
    except Exception:  # an object's own `__reduce__` may raise anything
        return False
    return True


def _unsendable_variable(agent: Any) -> tuple[str, Any]:
    """Returns the name and the value of a variable that keeps an agent from being pickled."""
    pending, seen = [agent], {id(agent)}
    while pending:
        for name, value in variables_of(pending.pop()).items():
            if id(value) in seen or _is_sendable(value):
                continue
            seen.add(id(value))
            if not (inspect.isroutine(value) or isinstance(value, functools.partial | type)):
                return name, value
            pending.append(value)
    return "", agent


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _users_files() -> dict[str, str]:
    """Returns the file of each top-level module that is not an installed package's."""
    files = {}
    for name, module in sys.modules.copy().items():
        if "." in name or name == "__main__" or not isinstance(module, types.ModuleType):
            continue
        file = vars(module).get("__file__")
        if isinstance(file, str) and not is_installed(Path(file)):
            files[name] = file
    return files
