"""One run at a time in a folder, on a disk or in a bucket. A dead run's claim blocks nobody."""

import contextlib
import fcntl
import itertools
import json
import os
import socket
import threading
import time
import uuid
from typing import Any

from etils import epath

from marsjax import storage
from marsjax.errors import MarsjaxError, require

_BEAT_SECONDS = 5.0
_MISSED_BEATS = 4


class Claim:
    """On one machine the kernel's lock decides. Between machines a file that keeps changing does.

    No clocks are compared. A run that was only frozen finds the other's claim, and stops.
    """

    def __init__(self, folder: epath.Path, flag: str = "--run_dir") -> None:
        """`flag` is the one that names the folder."""
        self._flag = flag
        self._path = folder / "claim.json"
        self._ours = {"host": socket.gethostname(), "pid": os.getpid(), "id": uuid.uuid4().hex}
        self._taken_by: dict[str, Any] = {}
        self._released = threading.Event()
        with contextlib.ExitStack() as stack:
            locked = not storage.is_remote(folder) and self._lock(stack)
            theirs = self._read()
            if theirs and not (locked and theirs.get("host") == self._ours["host"]):
                for _ in range(_MISSED_BEATS):
                    time.sleep(_BEAT_SECONDS)
                    require(self._read() in (theirs, {}), self._in_use(theirs))
            self._write(0)
            self._looked_at = time.monotonic()
            self._unlock = stack.pop_all()
        self._heart = threading.Thread(target=self._beat, name="marsjax-claim", daemon=True)
        self._heart.start()

    def check(self) -> None:
        if time.monotonic() - self._looked_at > 2 * _BEAT_SECONDS:  # as after being frozen
            self._look()
        require(not self._taken_by, self._in_use(self._taken_by))

    def close(self) -> None:
        self._released.set()
        self._heart.join()
        with self._unlock, contextlib.suppress(OSError):
            if self._read().get("id") == self._ours["id"]:
                self._path.unlink()

    def _lock(self, stack: contextlib.ExitStack) -> bool:
        with storage.writing(self._path.parent):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            folder = os.open(self._path.parent, os.O_RDONLY)
        stack.callback(os.close, folder)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise MarsjaxError(self._in_use(self._read())) from None
        except OSError:  # some network file systems have no such lock
            return False
        return True

    def _beat(self) -> None:
        for beat in itertools.count(1):
            if self._released.wait(_BEAT_SECONDS):
                return
            with contextlib.suppress(Exception):  # the run's own writes report a failing disk
                self._look()
                if self._taken_by:
                    return
                self._write(beat)

    def _look(self) -> None:
        if (present := self._read()) and present.get("id") != self._ours["id"]:
            self._taken_by = present
        self._looked_at = time.monotonic()

    def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def _write(self, beat: int) -> None:
        storage.write_text(self._path, json.dumps(self._ours | {"beat": beat}))

    def _in_use(self, claim: dict[str, Any]) -> str:
        who = f" (process {claim.get('pid')} on {claim.get('host')})" if claim else ""
        folder = self._path.parent
        return f"{folder} is in use by another run{who}; stop it, or choose another {self._flag}"
