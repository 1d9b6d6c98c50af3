"""The run folder. It may be a bucket, so files are only ever written whole."""

import itertools
import json
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from marsjax import storage
from marsjax.errors import require
from marsjax.flags import flagfiles
from marsjax.storage import read_rows
from marsjax.store.lock import Claim
from marsjax.version import VERSION

FORMAT_VERSION = 1
_MANIFEST = "run.json"
_LOGS = ("metrics.jsonl", "eval.jsonl")
KEEP_WEIGHTS = "pass --keep_weights to keep its weights and restart its open tasks"


def folder_path(path: str) -> epath.Path:
    return epath.Path(
        path if storage.is_remote(path) else os.path.abspath(os.path.expanduser(path))
    )


def require_format(
    path: epath.Path, manifest: Mapping[str, Any], version: int = FORMAT_VERSION
) -> None:
    require(
        manifest.get("format_version") == version,
        f"{path} has format {manifest.get('format_version')}, "
        f"and this marsjax reads format {version}; upgrade it",
    )


def existing_run(run_dir: str) -> epath.Path:
    """For reading. It takes no claim, so the run may still be going."""
    path = folder_path(run_dir)
    require(
        path.is_dir() and (path / _MANIFEST).exists(),
        f"{run_dir} is no run folder: it has no {_MANIFEST}",
    )
    require_format(path, next(iter(read_rows(path / _MANIFEST)), {}))
    return path


class RunFolder:
    def __init__(self, path: str, identity: Mapping[str, Any], may_change: bool = False) -> None:
        """Claims a folder, and refuses another run's. `identity` is what a resumed run keeps."""
        self.path = folder_path(path)
        self.identity = dict(identity)
        self._may_change = may_change
        self._claim = Claim(self.path)
        try:
            self._logs = {name: read_rows(self.path / name) for name in _LOGS}
            self._check()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._claim.close()

    def check_claim(self) -> None:
        self._claim.check()

    def require_same_run(self, identity: Mapping[str, Any]) -> None:
        changed = [f"--{name}" for name in identity if self.identity.get(name) != identity[name]]
        require(
            self._may_change or not changed,
            f"{self.path} holds a run with a different {' and '.join(changed)}; choose another "
            f"--run_dir, or {KEEP_WEIGHTS}",
        )

    def _check(self) -> None:
        if not (saved := read_rows(self.path / _MANIFEST)):
            ours = (*_LOGS, "flags.txt", "checkpoints", "rollouts")
            require(
                not any((self.path / name).exists() for name in ours),
                f"{self.path} holds a run's files but no {_MANIFEST}; choose another --run_dir",
            )
            return
        require_format(self.path, saved[0])
        if any(self._logs.values()):
            self.require_same_run(saved[0].get("identity", {}))

    def begin(
        self, flags: Mapping[str, str] | None, step: int, model_revision: str = ""
    ) -> epath.Path | None:
        """Starts or resumes at `step`. Sets aside what was logged after it, and says where.

        With no `flags`, as when nothing is left to train, those that made the weights stay.
        """
        manifest = {
            "format_version": FORMAT_VERSION,
            "identity": self.identity,
            "marsjax": VERSION,
            "model_revision": model_revision,
        }
        self._write_rows(_MANIFEST, [manifest])
        with storage.writing(self.path):
            for draft in [*self.path.glob(".*.partial"), *self.path.glob("rollouts/.*.partial")]:
                draft.unlink(missing_ok=True)  # of a run that was killed
            aside = self._set_aside(step)
            if flags is not None:
                self._replace_flags(flagfiles.text_of(flags), step)
        for name, rows in self._logs.items():
            rows[:] = [row for row in rows if row["step"] <= step]
            self._write_rows(name, rows)
        return aside

    def _replace_flags(self, text: str, step: int) -> None:
        path, kept = self.path / "flags.txt", f"superseded/flags_until_step_{step}.txt"
        old = path.read_bytes().decode(errors="replace") if path.exists() else text
        if step and old != text and not (self.path / kept).exists():
            self._write(kept, old)
        self._write("flags.txt", text)

    def _set_aside(self, step: int) -> epath.Path | None:
        later = [
            path
            for path in (self.path / "rollouts").glob("step_*.jsonl")
            if (number := path.stem.removeprefix("step_")).isdecimal() and int(number) > step
        ]
        if not (later or any(row["step"] > step for rows in self._logs.values() for row in rows)):
            return None
        folders = (self.path / f"superseded/{number}" for number in itertools.count(1))
        aside = next(folder for folder in folders if not folder.exists())
        for name in ("flags.txt", *_LOGS):
            if (self.path / name).exists():
                storage.write_text(aside / name, (self.path / name).read_text())
        for path in later:
            path.replace(aside / path.name)
        return aside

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

    def _write_rows(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        self._write(name, "".join(json.dumps(row) + "\n" for row in rows))

    def _write(self, name: str, text: str) -> None:
        self._claim.check()
        storage.write_text(self.path / name, text)
