"""Where indexes and remote results are kept between runs."""

import contextlib
import hashlib
import json
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any


def cache_root(chosen: str) -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "marsjax")
    return Path(os.path.expanduser(chosen or default))


class ResultCache:
    """A JSON file a result. A cache that cannot be read or written only costs the request again."""

    def __init__(self, root: Path) -> None:
        self._folder = root / "results-1"

    def get(self, key: Any, compute: Callable[[], Any]) -> Any:
        digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()
        path = self._folder / digest[:2] / f"{digest}.json"
        with contextlib.suppress(OSError, ValueError):
            return json.loads(path.read_bytes())
        value = compute()
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f".{uuid.uuid4().hex}")
            draft.write_text(json.dumps(value))
            draft.replace(path)
        return value
