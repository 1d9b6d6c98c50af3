"""Finds the question and the answers in a row, in the layouts that public data sets have."""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Callable, Collection, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from marsjax.data import templates
from marsjax.data.tables import Cells, Wanted, folded, unpacked
from marsjax.records import Task

_QUESTIONS = ("question", "problem", "prompt", "query", "input")
_ANSWERS = (
    *("answer", "answers", "golden_answers", "final_answer", "ans_box"),
    *("reward_model.ground_truth", "solution"),
)
_IMAGES = ("image", "images")
_HINT = "; list the names to use in question_column and answer_column"
_NO_REFERENCE_HINT = ", or give the grader a parameter named task"

# Other trainers' instructions, which ask for a form of answer that our roles do not give.
_BEFORE = re.compile(
    r"Solve the following math problem step by step\. The last line of your response should be of "
    r"the form Answer: \S+ \(without quotes\) where \S+ is the answer to the problem\."
    r"|Answer the given question\. You must conduct reasoning inside <think>.{,900}?\sQuestion:",
    re.DOTALL,
)
_AFTER = (
    'Remember to put your answer on its own line after "Answer:".',
    "Let's think step by step and output the final answer within \\boxed{}.",
    'Let\'s think step by step and output the final answer after "####".',
    "Please reason step by step, and put your final answer within \\boxed{}.",
)
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_DECIMAL_COMMA = re.compile(r"[-+]?[\d.]+,\d+")
_SHEET_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!"}


class _Field(NamedTuple):
    """The place of a value in a row."""

    name: str
    """What messages call it."""
    key: str
    path: Sequence[str] = ()
    """The keys or list indices below `key`, if the name is dotted."""


class _Fields(NamedTuple):
    """The fields that matter in rows with the same keys."""

    keys: tuple[str, ...]
    """The first such row's keys. All their tasks share these strings, which saves memory."""
    questions: dict[str, _Field]
    """The question's field, or those of the question's template, by their names there."""
    answers: list[_Field]
    images: list[_Field]


@dataclasses.dataclass(frozen=True)
class RowFormat:
    """What the user has said about a file's rows."""

    question_names: Sequence[str] = ()
    answer_names: Sequence[str] = ()
    question_template: str = ""
    keep_system_message: bool = False
    require_answers: bool = True


class Layout:
    """Turns rows into tasks, by the user's column names or else the usual ones."""

    def __init__(self, format: RowFormat) -> None:
        self._format = format
        self._template_names = templates.field_names(format.question_template)
        self._question_names = tuple(self._template_names or format.question_names or _QUESTIONS)
        self._answer_names = tuple(format.answer_names or _ANSWERS)
        needed = [self._question_names]
        if format.require_answers:
            needed.append(self._answer_names)
        self.wanted = Wanted(tuple(needed), one_list=True, hint=_HINT)
        self._fields = functools.lru_cache(256)(self._find_fields)

    def task(self, row: Any, note: Callable[[str], None]) -> Task | None:
        """Returns a row's task, or None if it is skipped. A faulty row raises `ValueError`.

        `note` is told of whatever is skipped, changed or doubtful.
        """
        if not isinstance(row, dict):
            raise ValueError(f"a row must be a JSON object, not {row!r:.60}")
        keys, question_fields, answer_fields, image_fields = self._fields(tuple(row))
        for field in image_fields:
            if not _blank(_value(row, field)):
                note("skipped for an image")
                return None
        used: list[_Field] = []
        answers: tuple[str, ...] | None = ()
        if answer_fields:
            answer_field, answer = _first_filled(row, answer_fields)
            if self._format.require_answers or _is_reference(answer):
                answers = _references(row, answer_field.name, answer, note)
                used += [answer_field] if answers else []
        if answers is None and self._format.require_answers:
            note("skipped for a solution with no \\boxed answer")
            return None
        if self._template_names:
            question = self._filled_template(row, question_fields)
        else:
            question = _value(row, question_fields["question"])
            used.append(question_fields["question"])
        system = _system_message(question)
        if system and not self._format.keep_system_message:
            note("had a system message dropped")
            system = ""
        # A column that was only reached into holds more than was used, so it is kept.
        used_keys = [field.key for field in used if not field.path]
        columns = {key: row[key] for key in keys if key not in used_keys}
        text = _question(question, next(iter(question_fields.values())).name, note)
        return Task(text, answers or (), columns, system=system)

    def _filled_template(self, row: dict[str, Any], fields: dict[str, _Field]) -> str:
        values = {}
        for name, field in fields.items():
            value = _value(row, field)
            if value is None or value != value:
                raise ValueError(f"{field.name!r} has no value for the question's template")
            is_text = isinstance(value, str)
            values[name] = value if is_text else _answer_text(value) or _as_json(value)
        return templates.fill(self._format.question_template, values)

    def _find_fields(self, keys: tuple[str, ...]) -> _Fields:
        if self._template_names:
            hint = "; question_template names it"
            _required(self._question_names, keys, hint)
            questions = {}
            for name, is_field in self._template_names.items():
                if is_field or _present([name], keys):
                    questions[name] = _required([name], keys, hint)[0]
        else:
            questions = {"question": _required(self._question_names, keys)[0]}
        if self._format.require_answers:
            answers = _required(self._answer_names, keys, _HINT + _NO_REFERENCE_HINT)
        elif self._format.answer_names:
            answers = _required(self._answer_names, keys)
        else:
            answers = _present(self._answer_names, keys)
        if self._format.answer_names and not answers[0].path:
            del answers[1:]  # later names are for other files, not for gaps
        return _Fields(keys, questions, answers, _present(_IMAGES, keys))


def _is_reference(answer: Any) -> bool:
    texts = _answers(answer)
    return bool(texts) and all(texts)


def _references(
    row: dict[str, Any], name: str, answer: Any, note: Callable[[str], None]
) -> tuple[str, ...] | None:
    """Returns the accepted answers in a field's value, or None for a solution with no box."""
    texts = _answers(answer)
    if not texts or not all(texts):
        raise ValueError(f"{name!r} must be text, a number or a list of them, not {answer!r:.60}")
    if folded(name) == "solution" and isinstance(answer, str) and "####" not in answer:
        if not (final := _final_answer(answer)):
            return None
        texts = (final,)
    if type(row) is Cells:
        if texts[0] in _SHEET_ERRORS:
            raise ValueError(f"{name!r} is a spreadsheet's error, {texts[0]}")
        if row.delimiter == ";" and _DECIMAL_COMMA.fullmatch(texts[0]):
            note("with a comma in the answer, which is not read as a decimal point")
    return texts


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _system_message(question: Any) -> str:
    """Returns the system messages of a question that is a chat, joined; else empty text."""
    turns = question if isinstance(question, list) else []
    system = [turn for turn in turns if isinstance(turn, dict) and turn.get("role") == "system"]
    return "\n\n".join(str(turn.get("content") or "") for turn in system).strip()


def _required(names: Sequence[str], keys: Sequence[str], hint: str = _HINT) -> list[_Field]:
    if not (fields := _present(names, keys)):
        raise ValueError(f"no {' or '.join(names)} field among {list(keys)!r:.200}{hint}")
    return fields


def _present(names: Sequence[str], keys: Sequence[str]) -> list[_Field]:
    """Returns a field for each of `names` that a row with these keys may have."""
    fields = []
    for name in names:
        top, *path = name.split(".")
        if (key := _key(name, keys)) is not None:  # a flattened table has dots in its header
            fields.append(_Field(key, key))
        elif (key := _key(top, keys)) is not None:
            fields.append(_Field(name, key, path))
    return fields


def _key(name: str, keys: Collection[str]) -> str | None:
    """Returns the key that is `name`, or else the one that differs only in case and spacing."""
    if name in keys:
        return name
    alike = [key for key in keys if folded(str(key)) == folded(name)]
    if len(alike) > 1:
        raise ValueError(f"{name!r} could be any of {alike}")
    return alike[0] if alike else None


def _first_filled(row: dict[str, Any], fields: list[_Field]) -> tuple[_Field, Any]:
    """Returns the first field that is not blank, or else the first, with its value."""
    for field in fields:
        if not _blank(value := _value(row, field)):
            return field, value
    return fields[0], _value(row, fields[0])


def _value(row: dict[str, Any], field: _Field) -> Any:
    """Returns a field's value, or None if its path leads nowhere."""
    value = row[field.key]
    if type(row) is Cells:
        value = unpacked(value)
    for name in field.path:
        if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        elif isinstance(value, dict):
            value = value.get(_key(name, value))
        else:
            return None
    return value


def _blank(value: Any) -> bool:
    return value is None or value == "" or value == [] or value != value  # pandas' gaps are NaN


def _question(value: Any, name: str, note: Callable[[str], None]) -> str:
    """Returns the question in a text or a chat, without another trainer's instructions."""
    if isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value):
        turns = [turn for turn in value if turn.get("role") != "system"]
        if len(turns) != 1 or turns[0].get("role") != "user":
            roles = [turn.get("role") for turn in turns]
            raise ValueError(f"{name!r} must hold one user message, not {roles!r:.60}")
        value = turns[0].get("content")
    whole = text = value.strip() if isinstance(value, str) else ""
    if instruction := _BEFORE.match(text):
        text = text[instruction.end() :].lstrip()
    if text.endswith(_AFTER):
        ending = next(ending for ending in _AFTER if text.endswith(ending))
        text = text.removesuffix(ending).rstrip()
    if not text:
        raise ValueError(f"{name!r} must be text that asks something, not {value!r:.60}")
    if text != whole:
        note("had an instruction stripped")
    return text


def _answers(value: Any) -> tuple[str, ...]:
    if isinstance(value, dict) and "target" in value:  # Search-R1
        value = value["target"]
    return tuple(map(_answer_text, value)) if isinstance(value, list) else (_answer_text(value),)


def _answer_text(value: Any) -> str:
    """Returns an answer as text, which is empty if `value` is no answer."""
    if isinstance(value, str):
        return value.rpartition("####")[2].strip()  # GSM8K puts a worked solution first
    if type(value) is int:
        return str(value)
    if type(value) in (float, Decimal) and math.isfinite(value):
        text = format(Decimal(str(value)), "f")  # never with an exponent
        return text.rstrip("0").rstrip(".") if "." in text else text
    return ""


def _final_answer(solution: str) -> str:
    """Returns what the last box holds, or a one-word solution that has none; else empty text."""
    if not (boxes := list(_BOX.finditer(solution))):
        return solution.strip() if len(solution.split()) == 1 else ""
    rest = solution[boxes[-1].end() :]
    if not rest.startswith("{"):  # as in $\boxed 2$
        return rest.partition("$")[0].strip() if "$" in rest else ""
    depth = 0
    for token in re.finditer(r"\\.|[{}]", rest):  # an escaped brace is one token, and is no brace
        if token[0] == "{":
            depth += 1
        elif token[0] == "}":
            depth -= 1
        if depth == 0:
            return rest[1 : token.start()].strip()
    return ""
