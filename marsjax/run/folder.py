"""The run folder. It may be a bucket, so files are only ever written whole."""

import itertools
import json
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from marsjax.errors import MarsjaxError, first_line, require
from marsjax.storage import is_remote

FORMAT_VERSION = 1
_MANIFEST = "run.json"
_LOGS = ("metrics.jsonl", "eval.jsonl")


class RunFolder:
    def __init__(self, path: str, identity: Mapping[str, Any]) -> None:
        """Opens a folder, and refuses another run's. `identity` is what a resumed run must keep."""
        self.path = epath.Path(
            path if is_remote(path) else os.path.abspath(os.path.expanduser(path))
        )
        self._manifest: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "identity": dict(identity),
        }
        self._logs = {name: self._read(name) for name in _LOGS}
        self._check()
        self._write_rows(_MANIFEST, [self._manifest])

    def _check(self) -> None:
        if not (saved := self._read(_MANIFEST)):
            ours = (*_LOGS, "flags.txt", "checkpoints", "rollouts")
            require(
                not any((self.path / name).exists() for name in ours),
                f"{self.path} holds a run's files but no {_MANIFEST}; choose another --run_dir",
            )
            return
        require(
            saved[0].get("format_version") == FORMAT_VERSION,
            f"{self.path} has format {saved[0].get('format_version')}, "
            f"and this marsjax reads format {FORMAT_VERSION}; upgrade it",
        )
        for name, value in saved[0]["identity"].items() if any(self._logs.values()) else ():
            require(
                self._manifest["identity"].get(name) == value,
                f"{self.path} holds a run with a different --{name}; choose another --run_dir",
            )

    def begin(self, flags: Mapping[str, str], step: int) -> epath.Path | None:
        """Starts or resumes at `step`. Sets aside what was logged after it, and says where."""
        aside = None
        if any(row["step"] > step for rows in self._logs.values() for row in rows):
            names = (f"superseded/{number}" for number in itertools.count(1))
            aside = next(name for name in names if not (self.path / name).exists())
            for name in ("flags.txt", *_LOGS):
                if (self.path / name).exists():
                    self._write(f"{aside}/{name}", (self.path / name).read_text())
            for path in list((self.path / "rollouts").glob("step_*.jsonl")):
                if int(path.stem.removeprefix("step_")) > step:
                    path.replace(self.path / aside / path.name)
        self._write("flags.txt", "".join(f"--{name}={text}\n" for name, text in flags.items()))
        for name, rows in self._logs.items():
            rows[:] = [row for row in rows if row["step"] <= step]
            self._write_rows(name, rows)
        return None if aside is None else self.path / aside

    def rows(self, log: str) -> list[dict[str, Any]]:
        return self._logs[log]

    def append(self, log: str, row: Mapping[str, Any]) -> None:
        # Strict JSON has no NaN.
        finite = {
            k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
        }
        self._logs[log].append(finite)
        self._write_rows(log, self._logs[log])

    def write_rollouts(self, step: int, records: Iterable[Mapping[str, Any]]) -> None:
        self._write_rows(f"rollouts/step_{step:06d}.jsonl", records)

    def _read(self, name: str) -> list[dict[str, Any]]:
        path = self.path / name
        try:
            return list(map(json.loads, path.read_bytes().splitlines())) if path.exists() else []
        except (OSError, ValueError) as error:
            raise MarsjaxError(f"cannot read {path}: {first_line(error)}") from error

    def _write_rows(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        self._write(name, "".join(json.dumps(row) + "\n" for row in rows))

    def _write(self, name: str, text: str) -> None:
        path = self.path / name
        # A bucket replaces an object atomically; a disk needs a rename for that.
        draft = path if is_remote(path) else path.with_name(f".{path.name}.partial")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(text)
            if draft != path:
                draft.replace(path)
        except OSError as error:
            raise MarsjaxError(f"cannot write {path}: {error.strerror or error}") from error
