"""An evaluation's folder. Its transcripts are also what it resumes from."""

import json
import time
from collections.abc import Mapping
from typing import Any

from etils import epath

from marsjax import storage
from marsjax.errors import require
from marsjax.storage import read_rows
from marsjax.store.lock import Claim
from marsjax.store.run_folder import require_format
from marsjax.version import VERSION

FORMAT_VERSION = 1
_MANIFEST = "evaluation.json"
_FLUSH_SECONDS = 10
_KEPT = "scores", "tokens", "error", "prompts_too_long"

Key = tuple[str, int]
"""A task's digest, and a sample's number."""


class Transcripts:
    def __init__(self, path: epath.Path, identity: Mapping[str, str], source: str) -> None:
        """Claims a folder, and refuses one that was scored in another way."""
        self.path = path
        self.settings = " ".join(f"{k}={text}" for k, text in identity.items() if k[0] == "-")
        self.known: dict[Key, dict[str, Any]] = {}
        """Each sample's latest row, less its turns."""
        self._unwritten: list[str] = []
        self._written_at = time.monotonic()
        self._claim = Claim(path, "--output")
        try:
            self._check(identity, source)
            files = sorted((path / "transcripts").glob("[0-9]*.jsonl"))
            self._files = max((int(f.stem) for f in files if f.stem.isdecimal()), default=0)
            for file in files:
                for row in read_rows(file):
                    self._remember(row, file)
        except BaseException:
            self._claim.close()
            raise

    def add(self, row: dict[str, Any]) -> None:
        self._unwritten.append(json.dumps(row) + "\n")
        self._remember(row, self.path)

    def flush(self, now: bool = False) -> None:
        """A new file each time, since a bucket cannot append."""
        if self._unwritten and (now or time.monotonic() - self._written_at > _FLUSH_SECONDS):
            self.write(f"transcripts/{self._files + 1:06d}.jsonl", "".join(self._unwritten))
            self._files, self._unwritten, self._written_at = self._files + 1, [], time.monotonic()

    def write(self, name: str, text: str) -> None:
        self._claim.check()
        storage.write_text(self.path / name, text)

    def close(self) -> None:
        try:
            self.flush(now=True)
        finally:
            self._claim.close()

    def _remember(self, row: dict[str, Any], file: epath.Path) -> None:
        whole = {"task_digest", "sample", *_KEPT} <= row.keys()
        require(whole, f"{file} holds a row that is no transcript")
        kept = {name: row[name] for name in _KEPT}
        self.known[row["task_digest"], row["sample"]] = kept

    def _check(self, identity: Mapping[str, str], source: str) -> None:
        if not (saved := read_rows(self.path / _MANIFEST)):
            others = [p for p in self.path.iterdir() if p.name != "claim.json" and p.name[0] != "."]
            require(not others, f"{self.path} holds other files; choose another --output")
            manifest = {"format_version": FORMAT_VERSION, "identity": identity}
            about = {"weights": source, "marsjax": VERSION}
            return self.write(_MANIFEST, json.dumps(manifest | about) + "\n")
        require_format(self.path, saved[0], FORMAT_VERSION)
        theirs = saved[0].get("identity", {})
        changed = sorted(k for k in {*theirs, *identity} if theirs.get(k) != identity.get(k))
        require(
            not changed,
            f"{self.path} holds an evaluation that differs in {', '.join(changed)}; "
            "choose another --output",
        )
