"""Reads a user's text file, however their editor encoded it."""

import codecs
import os
import re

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
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise MarsjaxError(
            f"{path}, line {line}: not UTF-8 text; save the file as UTF-8"
        ) from error
    require("\0" not in text, f"{path} holds NUL bytes, so it is not UTF-8 text; save it as UTF-8")
    return re.sub(r"\r\n?", "\n", text)
