"""Files on a disk or in a bucket: writing them whole, and local copies for readers."""

import concurrent.futures
import contextlib
import errno
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from etils import epath
from tqdm import tqdm

from marsjax.errors import MarsjaxError, first_line, require


def cache_root(chosen: str = "") -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "marsjax")
    return Path(os.path.expanduser(chosen or default))


def is_remote(path: epath.PathLike) -> bool:
    return "://" in str(path)


@contextlib.contextmanager
def writing(path: epath.PathLike) -> Iterator[None]:
    """Names `path` and the cause in whatever goes wrong."""
    try:
        yield
    except MarsjaxError:
        raise
    except Exception as error:  # a bucket's client and TensorStore have errors of their own
        causes = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
        full = next((cause for cause in causes if cause in f"{error} {error.__cause__}"), None)
        cause = full or getattr(error, "strerror", None) or first_line(error)
        raise MarsjaxError(f"cannot write {path}: {cause}") from error


@contextlib.contextmanager
def replacing(path: epath.PathLike) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` all at once, and only if the block succeeds."""
    target = epath.Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    if is_remote(path):  # a bucket replaces an object at once, with whatever it was sent
        with tempfile.NamedTemporaryFile() as file:
            yield file
            file.flush()
            epath.Path(file.name).copy(target, overwrite=True)
        return
    draft = Path(target).with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: epath.PathLike, text: str) -> None:
    with writing(path), replacing(path) as file:
        file.write(text.encode(errors="surrogateescape"))


def read_rows(path: epath.Path) -> list[dict[str, Any]]:
    """Of a JSON Lines file that marsjax wrote. One that is absent has none. NaN is None."""
    try:
        lines = path.read_bytes().splitlines() if path.exists() else []
        return [
            dict(json.loads(line, parse_constant=lambda name: None))
            for line in lines
            if line.strip()
        ]
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise MarsjaxError(f"cannot read {path}: {first_line(error)}") from error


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
        root = cache / "copies" / digest(str(source)) / digest(state)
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
    with writing(target):
        target.mkdir(parents=True, exist_ok=True)
        for path in sorted(folder.iterdir(), key=lambda path: path.name == last):
            epath.Path(path).copy(target / path.name)


def digest(plain: object, size: int = 12) -> str:
    """Of plain data, in `size` bytes. Folders are named by it, so it must never change."""
    return hashlib.blake2b(json.dumps(plain, sort_keys=True).encode(), digest_size=size).hexdigest()


def _fetch(path: epath.Path, target: Path) -> None:
    with replacing(target) as file:
        path.copy(file.name, overwrite=True)


def _listing(path: epath.Path, name: str) -> list[tuple[str, epath.Path]]:
    if not path.is_dir():
        return [(name, path)]
    # A bucket lists a folder's placeholder object as a child that is not there.
    inside = sorted((p for p in path.iterdir() if p != path and p.exists()), key=str)
    return [entry for p in inside for entry in _listing(p, f"{name}/{p.name}")]
