"""Reads tasks from a file."""

import json
import math
import os
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from marsjax.data.generated import generated_tasks
from marsjax.data.text import read_text
from marsjax.errors import MarsjaxError, first_line, require
from marsjax.records import Task

_QUESTION_COLUMNS = ("question", "problem")
_ANSWER_COLUMNS = ("answer", "answers", "golden_answers")
_OTHER_FORMATS = (".parquet", ".csv", ".tsv", ".gz", ".xlsx", ".zip")


def load_tasks(path: str | os.PathLike[str]) -> list[Task]:
    """The tasks of a JSON Lines file, a JSON list, or a generated set such as "arithmetic"."""
    name = os.fspath(path)
    if (tasks := generated_tasks(name)) is not None:
        return tasks
    require(not name.lower().endswith(_OTHER_FORMATS), f"{name}: tasks must be JSON Lines or JSON")
    tasks = [_task(row, f"{name}, {where}") for where, row in _rows(name)]
    require(tasks, f"{name} holds no tasks")
    return tasks


def _rows(path: str) -> Iterator[tuple[str, Any]]:
    text = read_text(path)
    if text.lstrip().startswith("["):
        yield from ((f"row {n}", row) for n, row in enumerate(_parse(text, path), 1))
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield f"line {number}", _parse(line, f"{path}, line {number}")


def _parse(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise MarsjaxError(f"{where}: not valid JSON ({first_line(error)})") from error


def _task(row: Any, where: str) -> Task:
    require(isinstance(row, dict), f"{where}: a row must be a JSON object")
    question, answer = _column(row, _QUESTION_COLUMNS, where), _column(row, _ANSWER_COLUMNS, where)
    require(
        isinstance(row[question], str) and row[question].strip(),
        f"{where}: {question!r} must be text, not {row[question]!r:.60}",
    )
    values = row[answer] if isinstance(row[answer], list) else [row[answer]]
    answers = tuple(map(_answer_text, values))
    require(
        answers and all(answers),
        f"{where}: {answer!r} must be text, a number or a list of them, not {row[answer]!r:.60}",
    )
    columns = {name: value for name, value in row.items() if name not in (question, answer)}
    return Task(row[question].strip(), answers, columns)


def _column(row: dict[str, Any], names: tuple[str, ...], where: str) -> str:
    present = {key.strip().lower(): key for key in row}
    for name in names:
        if name in present:
            return present[name]
    raise MarsjaxError(f"{where}: no {' or '.join(names)} field among {list(row)!r:.200}")


def _answer_text(value: Any) -> str:
    """Empty if `value` is no answer."""
    if isinstance(value, str):
        return value.rpartition("####")[2].strip()  # GSM8K puts a worked solution first
    if type(value) is int:
        return str(value)
    if type(value) is float and math.isfinite(value):
        return format(Decimal(repr(value)).normalize(), "f")
    return ""
