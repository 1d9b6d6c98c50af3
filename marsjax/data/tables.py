"""CSV and TSV, as spreadsheets and pandas save them."""

import ast
import csv
import dataclasses
import functools
import itertools
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import IO, Any

from marsjax.data.text import MAX_ROW, BadRow, check_text, lines, too_long

_HEADER_LINES = 50
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_PACKED = re.compile(r"""(\[\s*\{?|\{)\s*["'].*[\]}]|\[\s*\]""", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Wanted:
    """What a reader's caller looks for, by which a header or a row is told from its wrapping."""

    fields: tuple[tuple[str, ...], ...]
    """A row has one name of each group."""
    only: tuple[str, ...] = ()
    """If any, no other columns need be read."""
    one_list: bool = False
    """Refuse a JSON object with several lists of rows, such as a train and a test split."""
    hint: str = ""

    def met_by(self, names: Iterable[str]) -> list[bool]:
        present = set(map(folded, names))
        return [
            any({folded(name), folded(name.partition(".")[0])} & present for name in group)
            for group in self.fields
        ]


class Cells(dict[str, str]):
    """A table's row, in which a list or an object can only be text."""

    delimiter = ","


@functools.lru_cache(1024)
def folded(name: str) -> str:
    """So that "Golden Answers" is golden_answers."""
    return "_".join(name.casefold().replace("-", " ").split())


def table_rows(file: IO[str], wanted: Wanted, tabs: bool) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW + 1))
    source = lines(file)
    names, delimiter = _header(source, wanted, "\t,;|" if tabs else ",;\t|")
    record: list[str] = []
    start = size = 0

    def feed() -> Iterator[str]:
        nonlocal start, size
        for number, line in source:
            start, size = (start, size + len(line)) if record else (number, len(line))
            if size > MAX_ROW:
                raise too_long(f"line {start} (is a quote left open?)")
            record.append(line)
            yield line

    reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        record.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if delimiter != "\t" or len(record) > 1:
                problem = f"a quote is left open, or is not doubled inside a cell ({error})"
                raise BadRow(f"line {start}", problem) from error
            cells = record[0].rstrip("\n").split("\t")  # much TSV has no quoting at all
        cells = list(map(str.strip, cells))
        if not any(cells) or cells[: len(names)] == names:  # joined files repeat their header
            continue
        try:
            check_text("".join(record), start)
            if any(cells[len(names) :]):
                problem = f"more cells than the header; quote any cell that holds {delimiter!r}"
                raise BadRow(f"line {start}", problem)
        except BadRow as error:
            yield f"line {start}", error
        else:
            row = Cells(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))
            row.pop("", None)
            if delimiter != ",":
                row.delimiter = delimiter
            yield f"line {start}", row


def _header(
    source: Iterator[tuple[int, str]], wanted: Wanted, delimiters: str
) -> tuple[list[str], str]:
    """The first line that names the wanted fields under some delimiter. Above it is a title."""
    closest = (-1, "")
    for number, line in itertools.islice(source, _HEADER_LINES):
        check_text(line, number)
        for delimiter in sorted(delimiters, key=line.count, reverse=True) if line.strip() else ():
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            names = [cell.strip() for cell in cells]
            if all(met := wanted.met_by(names)):
                while not names[-1]:
                    names.pop()
                if len(named := list(filter(None, names))) != len(set(named)):
                    raise BadRow(f"line {number}", f"the header repeats a name: {named!r:.200}")
                return names, delimiter
            closest = max(closest, (sum(met), line.strip()), key=lambda pair: pair[0])
    if closest[0] < 0:
        raise ValueError(f"it is empty, or its first {_HEADER_LINES} lines are")
    needs = " and ".join(f"({' or '.join(group)})" for group in wanted.fields)
    raise ValueError(f"no header with {needs}; the closest is {closest[1]!r:.200}{wanted.hint}")


def unpacked(cell: str) -> Any:
    """The list of texts or the object that a cell spells. [1, 2] stays text: it is an interval."""
    if not _PACKED.fullmatch(cell):
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    # NumPy leaves out the commas, and Python would then join the texts into one.
    text = re.sub(rf"({_QUOTED})(\s+(?=['\"]))?", lambda m: m[1] + "," * bool(m[2]), cell[: 10**5])
    try:
        with warnings.catch_warnings(action="ignore"):  # about LaTeX's backslashes
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise ValueError(f"{cell!r:.60} begins as a list or an object, and is not JSON") from None
