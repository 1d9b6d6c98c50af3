"""Notes what a worker imports, so that the template can import it once for all later workers."""

import contextlib
import importlib
import importlib.util
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from marsjax.files.locations import is_installed


class Import(NamedTuple):
    """An import that has succeeded."""

    began: float
    name: str
    variables: dict[str, str]
    """The environment variables as it began."""


def after_each_import(note: Callable[[Import], None]) -> None:
    """Calls `note` whenever this process has imported a new module.

    A finder in `sys.meta_path` would also hear of a search, and of an import that fails or hangs.
    """
    machinery: Any = sys.modules["_frozen_importlib"]
    find_and_load = machinery._find_and_load

    def load_and_note(name: str, *arguments: Any) -> Any:
        if name in sys.modules:
            return find_and_load(name, *arguments)
        this = Import(time.monotonic(), name, dict(os.environ))
        module = find_and_load(name, *arguments)
        note(this)
        return module

    machinery._find_and_load = load_and_note


class ImportLog:
    """A list of what one worker imports, from which the template imports the same for the rest.

    Clients import most of their code at their first request, and an agent may import a framework
    inside its function. In every worker, that would take seconds and its own copy of the memory.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile("a+", buffering=1)  # noqa: SIM115
        self._variables = dict(os.environ)

    def record(self) -> None:
        """Starts to note this process's imports."""
        after_each_import(self._write)

    def take(self) -> list[Import]:
        """Returns the imports so far in the order they began, with only the changed variables."""
        with self._file as file:
            *lines, _ = os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).split(b"\n")
        return sorted((Import(*json.loads(line)) for line in lines), key=lambda each: each.began)

    def _write(self, done: Import) -> None:
        changed = dict(done.variables.items() - self._variables.items())
        self._file.write(json.dumps(done._replace(variables=changed)) + "\n")


def replay(imports: Iterable[Import]) -> None:
    """Imports libraries as a worker did, and keeps only the variables that they set themselves."""
    for _, module, variables in imports:
        if module in sys.modules:
            continue
        # One of the agent's variables may turn a library's telemetry off, and one may be its URL.
        before = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        import_libraries([module])
        for name, value in before.items():
            if os.environ.get(name) != variables[name]:
                continue
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def import_libraries(names: Iterable[str]) -> None:
    """Imports those modules that are installed. The user's own may do what a fork cannot share."""
    for name in names:
        if name in sys.modules:
            continue
        # It is only a saving: a worker that needs the module meets the same error.
        with contextlib.suppress(Exception, SystemExit):
            spec = importlib.util.find_spec(name.partition(".")[0])
            places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
            if any(place and is_installed(Path(place)) for place in places):
                importlib.import_module(name)
