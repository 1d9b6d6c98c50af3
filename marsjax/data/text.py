"""Opens a user's file, however it was compressed and encoded, within bounds.

Faults in a file are `ValueError`s here and in the row readers. `reading` adds the file's name.
"""

import codecs
import contextlib
import gzip
import io
import itertools
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from marsjax.errors import MarsjaxError, first_line

MAX_ROW = 32_000_000  # characters; a row with a photograph in it has a few million
MAX_DEPTH = 64
MAX_EXPANSION, _SMALL = 200, 1_000_000  # text expands 3 to 10 times, and gzip can reach 1,000
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_SURROGATE = re.compile("[\ud800-\udfff]")


class BadRow(ValueError):
    """A fault at a place, such as "line 3"."""

    def __init__(self, where: str, problem: object) -> None:
        super().__init__(f"{where}: {problem}")


def too_long(where: str) -> BadRow:
    return BadRow(where, f"longer than the limit of {MAX_ROW:,} characters for one row")


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    """Turns whatever is wrong with a file into a `MarsjaxError` that names it."""
    try:
        yield
    except BadRow as error:
        raise MarsjaxError(f"{name}, {error}") from error
    except (OSError, ValueError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise MarsjaxError(f"cannot read {name}: {cause}") from error


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Through gzip if the file is gzipped, whatever its name. It may be a pipe."""
    with open(os.path.expanduser(path), "rb") as file:
        yield io.BufferedReader(_Gunzip(file)) if file.peek(2).startswith(b"\x1f\x8b") else file


def as_text(file: io.BufferedReader, errors: str = "surrogateescape") -> IO[str]:
    """UTF-8, or UTF-16 or -32 with a byte-order mark. Every line ending becomes a newline.

    By default a bad byte is left for `check_text` to find, so that it spoils only its own row.
    """
    start = file.peek(4)
    encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
    return io.TextIOWrapper(file, encoding, errors)


def lines(file: IO[str], head: Iterable[str] = ()) -> Iterator[tuple[int, str]]:
    """Numbered, after those of `head`, which were read already."""
    rest = iter(lambda: file.readline(MAX_ROW + 1), "")
    for number, line in enumerate(itertools.chain(head, rest), 1):
        if len(line) > MAX_ROW:
            raise too_long(f"line {number}")
        yield number, line.lstrip("\ufeff")  # files that were joined keep their marks


def check_text(text: str, line: int) -> None:
    if "\0" in text or not (text.isascii() or _SURROGATE.search(text) is None):
        before, bad, _ = re.split("([\0\ud800-\udfff])", text, maxsplit=1)
        line += before.count("\n")
        problem = "not UTF-8 text" + " (it holds a NUL)" * (bad == "\0")
        raise BadRow(f"line {line}", f"{problem}; save the file as UTF-8")


def well_formed(text: str) -> str:
    """JSON can carry half a surrogate pair, which neither UTF-8 nor any tokenizer accepts."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


class _Counted:
    """A pipe cannot tell how much of it has been read."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.count = file, 0

    def read(self, size: int) -> bytes:
        data = self._file.read(min(size, 2**13))
        self.count += len(data)
        return data


class _Gunzip(io.RawIOBase):
    def __init__(self, file: IO[bytes]) -> None:
        packed: Any = _Counted(file)
        self._packed, self._gzip, self._count = packed, gzip.GzipFile(fileobj=packed, mode="rb"), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._count += (size := self._gzip.readinto(buffer))
        if self._count > max(_SMALL, MAX_EXPANSION * self._packed.count):
            raise ValueError(f"it expands over {MAX_EXPANSION} times; if that is right, gunzip it")
        return size
