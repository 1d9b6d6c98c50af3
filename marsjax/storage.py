"""Local copies of what lies in a bucket, for the readers that need real files."""

import concurrent.futures
import hashlib
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

from etils import epath
from tqdm import tqdm

from marsjax.errors import MarsjaxError, first_line, require


def cache_root(chosen: str = "") -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "marsjax")
    return Path(os.path.expanduser(chosen or default))


def is_remote(path: epath.PathLike) -> bool:
    return "://" in str(path)


def local_copy(
    source: epath.Path, cache: Path, wanted: Callable[[str], bool] = lambda name: True
) -> Path:
    """Of a file, or of a folder's files whose relative names are `wanted`.

    A file is fetched once. When any changes its size or its time, a new copy replaces the old.
    """
    try:
        require(source.exists(), f"no such file or folder: {source}")
        files = _listing(source, source.name)
        state = [(name, (stat := path.stat()).length, stat.mtime) for name, path in files]
        root = cache / "copies" / _digest(str(source)) / _digest(state)
        for stale in set(root.parent.glob("*")) - {root}:
            shutil.rmtree(stale, ignore_errors=True)
        missing = [
            (path, root / name)
            for name, path in files
            if wanted(name.partition("/")[2]) and not (root / name).exists()
        ]
        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            copies = threads.map(lambda pair: _fetch(*pair), missing)
            list(tqdm(copies, f"copying {source}", len(missing), leave=False, disable=None))
    except MarsjaxError:
        raise
    except Exception as error:  # a bucket's client has errors of its own
        raise MarsjaxError(f"cannot copy {source}: {first_line(error)}") from error
    return root / source.name


def upload(folder: Path, target: epath.Path, last: str) -> None:
    """The files of `folder`. The one named `last` appears only once all the others are there."""
    try:
        target.mkdir(parents=True, exist_ok=True)
        for path in sorted(folder.iterdir(), key=lambda path: path.name == last):
            epath.Path(path).copy(target / path.name)
    except Exception as error:
        raise MarsjaxError(f"cannot write {target}: {first_line(error)}") from error


def _digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=12).hexdigest()


def _fetch(path: epath.Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}")
    try:
        path.copy(draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _listing(path: epath.Path, name: str) -> list[tuple[str, epath.Path]]:
    if not path.is_dir():
        return [(name, path)]
    # A bucket lists a folder's placeholder object as a child that is not there.
    inside = sorted((p for p in path.iterdir() if p != path and p.exists()), key=str)
    return [entry for p in inside for entry in _listing(p, f"{name}/{p.name}")]
