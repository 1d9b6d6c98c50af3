"""Finds the question and the answers in a row, in the layouts that public data sets have."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

from marsjax.data.tables import Cells, Wanted, folded, unpacked
from marsjax.records import Task

_QUESTIONS = ("question", "problem", "prompt", "query", "input")
_ANSWERS = (
    *("answer", "answers", "golden_answers", "final_answer", "ans_box"),
    *("reward_model.ground_truth", "solution"),
)
_IMAGES = ("image", "images")
_HINT = "; list the names to use in question_column and answer_column"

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

Field = tuple[str, str, list[str]]
"""The name that was sought, the row's key, and the keys below that."""


class Layout:
    """Reads rows. `note` hears of whatever is dropped or doubtful; faults are `ValueError`s."""

    def __init__(self, questions: Sequence[str], answers: Sequence[str]) -> None:
        self._names = tuple(questions or _QUESTIONS), tuple(answers or _ANSWERS)
        self._chosen = bool(answers)
        self.wanted = Wanted(self._names, one_list=True, hint=_HINT)
        self._fields = functools.lru_cache(256)(self._find_fields)

    def task(self, row: Any, note: Callable[[str], None]) -> Task | None:
        if not isinstance(row, dict):
            raise ValueError(f"a row must be a JSON object, not {row!r:.60}")
        keys, questions, answers, images = self._fields(tuple(row))
        for _, key, _ in images:
            if not _blank(_value(row, key, [])):
                note("skipped for an image")
                return None
        asked, question = _first(row, questions)
        answered, answer = _first(row, answers)
        texts = _answers(answer)
        if not texts or not all(texts):
            problem = f"must be text, a number or a list of them, not {answer!r:.60}"
            raise ValueError(f"{answered[0]!r} {problem}")
        if folded(answered[0]) == "solution" and isinstance(answer, str) and "####" not in answer:
            if not (final := _final_answer(answer)):
                note("skipped for a solution with no \\boxed answer")
                return None
            texts = (final,)
        if type(row) is Cells:
            if texts[0] in _SHEET_ERRORS:
                raise ValueError(f"{answered[0]!r} is a spreadsheet's error, {texts[0]}")
            if row.delimiter == ";" and _DECIMAL_COMMA.fullmatch(texts[0]):
                note("with a comma in the answer, which is not read as a decimal point")
        used = None if asked[2] else asked[1], None if answered[2] else answered[1]
        columns = {key: row[key] for key in keys if key not in used}  # rows share `keys`' strings
        return Task(_question(question, asked[0], note), texts, columns)

    def _find_fields(self, keys: tuple[str, ...]) -> tuple[Any, ...]:
        found = []
        for names in self._names:
            found.append(_present(names, keys))
            if not found[-1]:
                raise ValueError(f"no {' or '.join(names)} field among {list(keys)!r:.200}{_HINT}")
        questions, answers = found
        if self._chosen and not answers[0][2]:  # later names are for other files, not for gaps
            del answers[1:]
        return keys, questions[:1], answers, _present(_IMAGES, keys)


def _present(names: Sequence[str], keys: Sequence[str]) -> list[Field]:
    fields: list[Field] = []
    for name in names:
        top, *below = name.split(".")
        if (key := _key(name, keys)) is not None:  # a flattened table has dots in its header
            fields.append((key, key, []))
        elif (key := _key(top, keys)) is not None:
            fields.append((name, key, below))
    return fields


def _key(name: str, keys: Any) -> str | None:
    if name in keys:
        return name
    alike = [key for key in keys if folded(str(key)) == folded(name)]
    if len(alike) > 1:
        raise ValueError(f"{name!r} could be any of {alike}")
    return alike[0] if alike else None


def _first(row: dict[str, Any], fields: list[Field]) -> tuple[Field, Any]:
    """The first field with a value, or else the first."""
    for field in fields:
        if type(value := row[field[1]]) is str and value[:1] not in "[{" and not field[2]:
            return field, value  # the usual case, quickly
        if not _blank(value := _value(row, field[1], field[2])):
            return field, value
    return fields[0], _value(row, *fields[0][1:])


def _value(row: dict[str, Any], key: str, below: list[str]) -> Any:
    value = unpacked(row[key]) if type(row) is Cells else row[key]
    for name in below:
        if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        else:
            value = value.get(_key(name, value)) if isinstance(value, dict) else None
    return value


def _blank(value: Any) -> bool:
    return value is None or value == "" or value == [] or value != value  # pandas' gaps are NaN


def _question(value: Any, name: str, note: Callable[[str], None]) -> str:
    if isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value):
        turns = [turn for turn in value if turn.get("role") != "system"]
        if len(turns) != 1 or turns[0].get("role") != "user":
            roles = [turn.get("role") for turn in turns]
            raise ValueError(f"{name!r} must hold one user message, not {roles!r:.60}")
        if len(value) > 1:
            note("had a system message dropped")
        value = turns[0].get("content")
    whole = text = value.strip() if isinstance(value, str) else ""
    if instruction := _BEFORE.match(text):
        text = text[instruction.end() :].lstrip()
    if text.endswith(_AFTER):
        text = text.removesuffix(next(filter(text.endswith, _AFTER))).rstrip()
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
    """Empty if `value` is no answer."""
    if isinstance(value, str):
        return value.rpartition("####")[2].strip()  # GSM8K puts a worked solution first
    if type(value) is int:
        return str(value)
    if type(value) in (float, Decimal) and math.isfinite(value):
        text = format(Decimal(str(value)), "f")
        return text.rstrip("0").rstrip(".") if "." in text else text
    return ""


def _final_answer(solution: str) -> str:
    """What the last box holds; or, with no box, the solution if it is one word. Else empty."""
    if not (boxes := list(_BOX.finditer(solution))):
        return solution.strip() if len(solution.split()) == 1 else ""
    rest, depth = solution[boxes[-1].end() :], 0
    if not rest.startswith("{"):  # as in $\boxed 2$
        return rest.partition("$")[0].strip() if "$" in rest else ""
    for brace in re.finditer(r"\\.|[{}]", rest):
        if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
            return rest[1 : brace.start()].strip()
    return ""
