"""Streams a corpus as passages, whatever its files' format and size."""

import dataclasses
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from marsjax.data.documents import html_text, pdf_pages
from marsjax.data.facts import fact_sentences
from marsjax.data.rows import SUFFIXES, plain_name, read_rows
from marsjax.data.tables import Wanted, folded
from marsjax.data.text import BadRow, as_text, open_bytes, well_formed
from marsjax.errors import first_line, require

GENERATED = "facts"
INDEX_MANIFEST = "marsjax-index.json"
PASSAGE_CHARACTERS = 1200
_OVERLAP = 150  # so that a fact that straddles a cut is whole on one side
_TEXT_COLUMNS = ("contents", "text", "content", "passage", "body")
_WANTED = Wanted((_TEXT_COLUMNS,), only=("title", *_TEXT_COLUMNS))


@dataclasses.dataclass(frozen=True)
class Passage:
    title: str
    text: str
    source: str
    page: int | None = None


class Corpus:
    """A file, a folder, or "facts". Iterating fills `problems` with what could not be read."""

    def __init__(self, name: str) -> None:
        self.problems: dict[str, str] = {}
        self._root = None if name == GENERATED else Path(os.path.abspath(os.path.expanduser(name)))
        require(self._root is None or os.path.exists(self._root), f"no such corpus: {name}")

    def files(self) -> Iterator[Path]:
        """In a fixed order. Hidden files and folders, and indexes, are no part of a corpus."""
        if self._root is None or not self._root.is_dir():
            yield from filter(None, [self._root])
            return

        def note(error: OSError) -> None:
            self.problems[self._name(Path(error.filename))] = error.strerror or first_line(error)

        seen = set()
        for folder, folders, names in os.walk(self._root, onerror=note, followlinks=True):
            if (real := os.path.realpath(folder)) in seen or INDEX_MANIFEST in names:
                folders.clear()
                continue
            seen.add(real)
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))

    def __iter__(self) -> Iterator[Passage]:
        if self._root is None:
            yield from (Passage("", sentence, GENERATED) for sentence in fact_sentences())
        for path in self.files():
            source, count = self._name(path), 0
            try:
                for title, pieces, page in self._documents(path):
                    for text in split_text(pieces):
                        count += 1
                        yield Passage(well_formed(title), well_formed(text), source, page)
            except Exception as error:  # every parser has errors of its own
                kept = f" (its first {count} passages are kept)" if count else ""
                earlier = f"{self.problems[source]}; then " if source in self.problems else ""
                self.problems[source] = earlier + first_line(error) + kept
            if not count:
                self.problems.setdefault(source, "it holds no text")

    def _name(self, path: Path) -> str:
        assert self._root
        return well_formed(str(path.relative_to(self._root) if path != self._root else path.name))

    def _documents(self, path: Path) -> Iterator[tuple[str, Iterable[str], int | None]]:
        plain = plain_name(path)
        kind = plain.suffix.lower()
        if not path.is_file():
            raise ValueError("not a regular file")
        if kind in SUFFIXES:
            bad = 0
            for where, row in read_rows(path, _WANTED):
                try:
                    title, text = _title_and_text(row)
                except ValueError as error:
                    bad += 1
                    if bad == 1:
                        first = f"the first is {error if error is row else BadRow(where, error)}"
                    self.problems[self._name(path)] = f"{bad} unreadable row(s); {first}"
                else:
                    yield title, [text], None
        elif kind in (".txt", ".md", ".markdown", ".rst"):
            with open_bytes(path) as file:
                read = as_text(file, errors="strict").read
                yield plain.stem, iter(lambda: read(2**16), ""), None
        elif path.suffix.lower() in (".html", ".htm"):
            title, text = html_text(path.read_bytes())
            yield title or path.stem, [text], None
        elif path.suffix.lower() == ".pdf":
            yield from ((path.stem, [text], page) for page, text in enumerate(pdf_pages(path), 1))
        else:
            raise ValueError("not JSON Lines, JSON, CSV, TSV, parquet, text, Markdown, HTML or PDF")


def split_text(pieces: Iterable[str]) -> Iterator[str]:
    """Overlapping passages of the joined `pieces`, cut after a sentence or a word if possible."""
    rest, half = "", PASSAGE_CHARACTERS // 2
    for piece in pieces:
        if "\0" in piece:
            raise ValueError("it holds NUL bytes, so it is not UTF-8 text")
        rest, start = rest + piece, 0
        while len(rest) - start > PASSAGE_CHARACTERS:
            window = rest[start : start + PASSAGE_CHARACTERS]
            sentence = max(window.rfind(end, half) for end in (". ", "? ", "! ", "\n"))
            cut = (sentence + 1) or (window.rfind(" ", half) + 1) or len(window)
            if text := window[:cut].strip():
                yield text
            space = re.search(r"\s", window[cut - _OVERLAP : cut - 1])
            start += cut - _OVERLAP + (space.end() if space else 0)
        rest = rest[start:]
    if rest.strip():
        yield rest.strip()


def split_contents(contents: str) -> tuple[str, str]:
    """FlashRAG and Search-R1 put the title, in quotes, on the first line."""
    first, _, rest = contents.partition("\n")
    return (first.strip().strip('"'), rest) if rest.strip() and len(first) < 300 else ("", contents)


def _title_and_text(row: Any) -> tuple[str, str]:
    if isinstance(row, BadRow):
        raise row
    if isinstance(row, str):
        row = {"text": row}
    if not isinstance(row, dict):
        raise ValueError("a row must be an object or a string")
    fields = {folded(name): value for name, value in row.items()}
    if not (columns := [name for name in _TEXT_COLUMNS if name in fields]):
        raise ValueError(f"no {' or '.join(_TEXT_COLUMNS)} field among {list(row)!r:.100}")
    column = next((name for name in columns if fields[name]), columns[0])
    text = fields[column] or ""
    if isinstance(text, list) and all(isinstance(sentence, str) for sentence in text):
        text = " ".join(sentence.strip() for sentence in text)
    if not isinstance(text, str):
        raise ValueError(f"{column!r} is not text")
    if "\0" in text or not text.strip():
        raise ValueError(f"{column!r} is empty, or holds a NUL")
    if column == "contents" and not fields.get("title"):
        return split_contents(text)
    return str(fields.get("title") or ""), text
