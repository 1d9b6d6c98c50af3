"""Reads a user's text file, however their editor encoded it."""

import codecs
import gzip
import os
import re
from pathlib import Path
from typing import Any

from etils import epath

from marsjax.errors import MarsjaxError, first_line, require

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: epath.PathLike) -> str:
    """UTF-8, or UTF-16 or -32 with a byte-order mark. Every line ending becomes a newline."""
    try:
        data = epath.Path(os.path.expanduser(path)).read_bytes()
    except OSError as error:
        raise MarsjaxError(f"cannot read {path}: {error.strerror or first_line(error)}") from error
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise MarsjaxError(
            f"{path}, line {line}: not UTF-8 text; save the file as UTF-8"
        ) from error
    require("\0" not in text, f"{path} holds NUL bytes, so it is not UTF-8 text; save it as UTF-8")
    return re.sub(r"\r\n?", "\n", text)


def open_text(path: Path, errors: str = "strict") -> Any:
    """As `read_text`, but as a stream, and through gzip if the name ends in .gz."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as file:
        return opener(path, "rt", encoding=_encoding(file.read(4)), errors=errors)


def well_formed(text: str) -> str:
    """JSON can carry half a surrogate pair, which neither UTF-8 nor any tokenizer accepts."""
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)


def _encoding(start: bytes) -> str:
    return next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
