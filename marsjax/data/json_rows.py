"""JSON Lines, and JSON documents of any size, a row at a time."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from marsjax.data.tables import Wanted, folded
from marsjax.data.text import MAX_DEPTH, MAX_ROW, BadRow, check_text, lines, too_long

_LIST_NAMES = ("data", "documents", "passages", "corpus", "rows")
_TOO_DEEP = f"nested over the limit of {MAX_DEPTH} levels"
_MOST_FIELDS = 30  # an object with more is taken to map titles to texts
_VISIBLE = re.compile(r"\S")
_DECODER = json.JSONDecoder()


def json_rows(file: IO[str], wanted: Wanted, named_lines: bool) -> Iterator[tuple[str, Any]]:
    """Each kind is often saved under the other's name, so the content has the last word."""
    head: list[str] = []
    shown: list[str] = []
    size = 0
    while len(shown) < 2 and size <= MAX_ROW and (line := file.readline(MAX_ROW + 1)):
        head.append(line)
        size += len(line)
        shown += filter(None, [line.strip()])
    first, second, *_ = [*shown, "", ""]
    spread = first.startswith("[") or first == "{"
    if spread or not (named_lines or (first.endswith("}") and second.startswith("{"))):
        yield from _document(_Scanner("".join(head), file), wanted)
        return
    for number, line in lines(file, head):
        if line and not line.isspace():
            where = f"line {number}"
            try:
                check_text(line, number)
                if _too_deep(row := json.loads(line), line):
                    row = BadRow(where, _TOO_DEEP)
            except BadRow as error:
                row = error
            except (ValueError, RecursionError) as error:
                row = _invalid(where, error)
            yield where, row


def _invalid(where: str, error: Exception) -> BadRow:
    if isinstance(error, RecursionError):
        return BadRow(where, _TOO_DEEP)
    if isinstance(error, json.JSONDecodeError):
        found = error.doc[error.pos : error.pos + 20]
        return BadRow(where, f"not valid JSON ({error.msg}: {found!r})")
    return BadRow(where, f"not valid JSON ({error})")


def _too_deep(value: Any, text: str) -> bool:
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return False
    level = [value] if type(value) in (dict, list) else []
    for _ in range(MAX_DEPTH):
        inside = (v.values() if type(v) is dict else v for v in level)
        level = [v for values in inside for v in values if type(v) in (dict, list)]
    return bool(level)


def _document(scanner: "_Scanner", wanted: Wanted) -> Iterator[tuple[str, Any]]:
    def rows() -> Iterator[Any]:
        if scanner.peek() == "{":
            yield from _object(scanner, wanted)
        while start := scanner.peek():
            for _ in scanner.inside("[]") if start == "[" else [None]:
                yield scanner.value()

    return ((f"row {number}", row) for number, row in enumerate(rows(), 1))


def _object(scanner: "_Scanner", wanted: Wanted) -> Iterator[Any]:
    """It is one row, holds lists of rows, or maps titles to rows or texts."""
    held: dict[str, Any] = {}
    lists, titled = [], False
    for _ in scanner.inside("{}"):
        if scanner.peek() != '"':
            raise BadRow(scanner.place(), "not valid JSON (expected a name in double quotes)")
        key = scanner.value()
        scanner.take(":")
        # A title's value may be a list of sentences, so a list of strings goes by its name.
        listed = scanner.peek() == "[" and (folded(key) in _LIST_NAMES or scanner.peek(1) == "{")
        if listed and not titled and not any(wanted.met_by([*held, key])):
            lists.append(key)
            if wanted.one_list and len(lists) > 1:
                raise ValueError(f"it holds several lists of rows, {lists}; keep one to a file")
            yield from (scanner.value() for _ in scanner.inside("[]"))
            continue
        held[key] = scanner.value()
        if titled := titled or len(held) >= _MOST_FIELDS:
            yield from _titled(held)
            held.clear()
    if not lists and not titled:
        yield from [held] if any(wanted.met_by(held)) or scanner.peek() else _titled(held)


def _titled(members: dict[str, Any]) -> Iterator[Any]:
    for title, value in members.items():
        yield {"title": title} | (value if isinstance(value, dict) else {"text": value})


class _Scanner:
    """Steps through a document's outer brackets, and leaves each value inside them to `json`."""

    def __init__(self, start: str, file: IO[str]) -> None:
        self._text, self._at, self._line, self._file = start, 0, 1, file
        check_text(start, 1)

    def place(self, at: int | None = None) -> str:
        newlines = self._text.count("\n", 0, self._at if at is None else at)
        return f"line {self._line + newlines}"

    def peek(self, skip: int = 0) -> str:
        """The next character that is not a space, or with `skip` the one after it; or ""."""
        while not (found := _VISIBLE.search(self._text, self._at + skip)):
            if not self._more():
                return ""
        if not skip:
            self._at = found.start()
        return found[0]

    def take(self, expected: str) -> str:
        if not (found := self.peek()) or found not in expected:
            choices, actual = " or ".join(expected), repr(found) if found else "the file's end"
            raise BadRow(self.place(), f"not valid JSON (expected {choices} before {actual})")
        self._at += 1
        return found

    def inside(self, brackets: str) -> Iterator[None]:
        """Stops before each item, for the caller to read it."""
        self.take(brackets[0])
        while self.peek() != brackets[1]:
            yield
            if self.take("," + brackets[1]) != ",":
                return
        self._at += 1

    def value(self) -> Any:
        self.peek()
        while True:
            # Near the end of what has been read, neither a value nor a fault is yet certain.
            edge = len(self._text) - 16
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.pos > edge or error.msg.startswith("Unterminated")
                if cut and self._more():
                    continue
                raise _invalid(self.place(error.pos), error) from error
            except (ValueError, RecursionError) as error:
                raise _invalid(self.place(), error) from error
            if end > edge and self._more():
                continue
            if end - self._at > MAX_ROW:
                raise too_long(self.place())
            if _too_deep(value, self._text[self._at : end]):
                raise BadRow(self.place(), _TOO_DEEP)
            self._at = end
            return value

    def _more(self) -> bool:
        if (kept := len(self._text) - self._at) > MAX_ROW + 16:
            raise too_long(self.place())
        if more := self._file.read(max(2**16, kept)):
            self._line += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
            check_text(self._text, self._line)
        return bool(more)
