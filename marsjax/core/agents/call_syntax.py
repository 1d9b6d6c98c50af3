"""The three ways in which chat templates write one tool call between its two tags."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol

Call = dict[str, Any]
"""A tool's `name`, and its `arguments`."""
Tools = Sequence[Mapping[str, Any]]
"""Tools' JSON schemas, each with or without OpenAI's wrapping in `function`."""

_JSON = json.JSONDecoder(strict=False)  # models write real newlines inside strings
_SPACE = re.compile(r"\s*")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
TYPE_NAMES: dict[type, set[str]] = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    type(None): {"null"},
    list: {"array"},
    dict: {"object"},
}
"""The JSON Schema types that a Python value has."""

_XML_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>")
_XML_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]*)>")
# A value is bare, so it may quote its closing tag: the real one is followed by another tag. If the
# next parameter or call starts before that, the value was never closed.
_XML_END_OF_VALUE = re.compile(
    r"</parameter>(?=\s*(?:<parameter=|</function>))|\n<parameter=|<tool_call>\s*<function="
)
_XML_END = re.compile(r"\s*</function>")

_GEMMA_QUOTE = '<|"|>'
_GEMMA_FUNCTION = re.compile(r"\s*call:([^{}<>\n]+)(?=\{)")
_GEMMA_KEY = re.compile(r"[^:{}<>]*")


class CallSyntax(Protocol):
    """Writes and reads what stands between a call's tags."""

    name: ClassVar[str]
    """What `Context.tool_format` calls it."""
    after_text: ClassVar[str]
    """What parts a reply's text from its first call."""
    between_calls: ClassVar[str]
    quotes: ClassVar[tuple[str, ...]]
    """The control strings that it writes inside a call."""

    def write(self, call: Mapping[str, Any]) -> str:
        """Returns a call as the chat template writes it."""

    def opening(self, name: str | None) -> str:
        """Returns the start of a call of this tool, or of any tool if `name` is None."""

    def read(self, text: str, start: int, tools: Tools) -> tuple[Any, Any, int]:
        """Returns the name, arguments and end of the call at `start`, or raises `ValueError`."""


@dataclasses.dataclass(frozen=True)
class JsonCalls:
    """A JSON object with a `name` and `arguments`, as Qwen3, SmolLM3 and Hermes write it."""

    name: ClassVar[str] = "qwen"
    after_text: ClassVar[str] = "\n"
    between_calls: ClassVar[str] = "\n"
    quotes: ClassVar[tuple[str, ...]] = ()

    def write(self, call: Mapping[str, Any]) -> str:
        return f"\n{json.dumps(call, ensure_ascii=False)}\n"

    def opening(self, name: str | None) -> str:
        return '\n{"name": "' + ("" if name is None else f'{name}", "arguments":')

    def read(self, text: str, start: int, tools: Tools) -> tuple[Any, Any, int]:
        call, end = _JSON.raw_decode(text, after_spaces(text, start))
        if not isinstance(call, dict):
            raise ValueError("a call is an object")
        return call.get("name"), call.get("arguments"), end


@dataclasses.dataclass(frozen=True)
class XmlCalls:
    """Qwen3.5's `<function=f>` around `<parameter=p>` blocks, whose values the schema types."""

    python_words: bool = False
    """Whether a value is written as True, False or None, and not as JSON's word for it."""

    name: ClassVar[str] = "qwen_xml"
    after_text: ClassVar[str] = "\n\n"
    between_calls: ClassVar[str] = "\n"
    quotes: ClassVar[tuple[str, ...]] = ()

    def write(self, call: Mapping[str, Any]) -> str:
        blocks = [
            f"<parameter={name}>\n{self.value_text(value)}\n</parameter>\n"
            for name, value in as_object(call["arguments"]).items()
        ]
        return f"{self.opening(call['name'])}{''.join(blocks)}</function>\n"

    def opening(self, name: str | None) -> str:
        return "\n<function=" + ("" if name is None else f"{name}>\n")

    def read(self, text: str, start: int, tools: Tools) -> tuple[Any, Any, int]:
        function = _expect(_XML_FUNCTION, text, start)
        name, position, arguments = function[1].strip(), function.end(), {}
        while parameter := _XML_PARAMETER.match(text, position):
            end = _XML_END_OF_VALUE.search(text, parameter.end())
            if not (end and end[0] == "</parameter>"):
                raise ValueError("a parameter is not closed")
            value = text[parameter.end() : end.start()].removeprefix("\n").removesuffix("\n")
            arguments[parameter[1]] = _typed(value, _types_of(parameter[1], name, tools))
            position = end.end()
        return name, arguments, _expect(_XML_END, text, position).end()

    def value_text(self, value: Any) -> str:
        """Returns a parameter's value as the template writes it."""
        is_word = value is None or isinstance(value, bool)
        if isinstance(value, str) or (is_word and self.python_words):
            return str(value)
        return json.dumps(value, ensure_ascii=False)


@dataclasses.dataclass(frozen=True)
class GemmaCalls:
    """Gemma 4's `call:f{n:1}`, whose keys are bare and whose strings have a token as quotes."""

    name: ClassVar[str] = "gemma4"
    after_text: ClassVar[str] = ""
    between_calls: ClassVar[str] = ""
    quotes: ClassVar[tuple[str, ...]] = (_GEMMA_QUOTE,)

    def write(self, call: Mapping[str, Any]) -> str:
        return f"call:{call['name']}{_gemma_text(as_object(call['arguments']))}"

    def opening(self, name: str | None) -> str:
        return "call:" + ("" if name is None else f"{name}{{")

    def read(self, text: str, start: int, tools: Tools) -> tuple[Any, Any, int]:
        function = _expect(_GEMMA_FUNCTION, text, start)
        return function[1].strip(), *_gemma_value(text, function.end())


def read_arguments(arguments: Any) -> dict[str, Any] | None:
    """Returns a call's arguments as a JSON object, or None if they are not one."""
    try:
        if isinstance(arguments, str):
            arguments = _JSON.decode(arguments) if arguments.strip() else None
        json.dumps(arguments, allow_nan=False)
    except (ValueError, RecursionError):
        return None
    if arguments is None:
        return {}
    return arguments if isinstance(arguments, dict) else None


def as_object(arguments: Any) -> Mapping[str, Any]:
    """Returns arguments for a syntax that names each one. Broken JSON becomes a single argument."""
    return arguments if isinstance(arguments, Mapping) else {"arguments": arguments}


def after_spaces(text: str, start: int) -> int:
    """Returns the position of the first character from `start` on that is not blank."""
    return _expect(_SPACE, text, start).end()


def _expect(pattern: re.Pattern[str], text: str, start: int) -> re.Match[str]:
    found = pattern.match(text, start)
    if found is None:
        raise ValueError(f"expected {pattern.pattern}")
    return found


def _typed(text: str, types: set[str]) -> Any:
    """Returns a bare value as one of its JSON `types`. The tool judges one that fits none."""
    try:
        value = (
            _PYTHON_WORDS[word] if (word := text.strip()) in _PYTHON_WORDS else _JSON.decode(text)
        )
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return text
    if isinstance(value, str) or ("string" in types and not types & TYPE_NAMES[type(value)]):
        return text
    return value


def _types_of(parameter: str, name: str, tools: Tools) -> set[str]:
    """Returns the JSON types that a tool's schema allows a parameter, or none if it is silent."""
    functions = (tool.get("function", tool) for tool in tools)
    root = next((each.get("parameters") for each in functions if each.get("name") == name), None)
    types: set[str] = set()
    for schema in _alternatives(_at(root, ["properties", parameter]), root):
        types.update(each for each in _listed(schema.get("type")) if isinstance(each, str))
        constants = [schema["const"]] if "const" in schema else _listed(schema.get("enum", []))
        types.update(*(TYPE_NAMES.get(type(each), ()) for each in constants))
    return types


def _alternatives(schema: Any, root: Any) -> Iterator[Mapping[str, Any]]:
    """Yields a schema and all that it joins or refers to. A client may send anything as one."""
    waiting, seen = [schema], set()
    while waiting:
        schema = waiting.pop()
        if not isinstance(schema, Mapping) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        for joined in ("anyOf", "oneOf", "allOf"):
            waiting += _listed(schema.get(joined))
        if str(schema.get("$ref")).startswith("#/"):
            waiting.append(_at(root, schema["$ref"].split("/")[1:]))


def _at(value: Any, path: Sequence[str]) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _gemma_text(value: Any) -> str:
    if isinstance(value, str):
        return f"{_GEMMA_QUOTE}{value}{_GEMMA_QUOTE}"
    if isinstance(value, Mapping):  # in the order of Jinja's dictsort, which ignores case
        keys = sorted(value, key=lambda key: str(key).lower())
        return "{" + ",".join(f"{key}:{_gemma_text(value[key])}" for key in keys) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_gemma_text, value)) + "]"
    return json.dumps(value)


def _gemma_value(text: str, start: int) -> tuple[Any, int]:
    """Returns the value at `start`, and its end."""
    start = after_spaces(text, start)
    if text.startswith(_GEMMA_QUOTE, start):
        start += len(_GEMMA_QUOTE)
        end = text.index(_GEMMA_QUOTE, start)
        return text[start:end], end + len(_GEMMA_QUOTE)
    if not text.startswith(("{", "["), start):
        return _JSON.raw_decode(text, start)
    closer = "}" if text[start] == "{" else "]"
    keys, values = [], list[Any]()
    position = after_spaces(text, start + 1)
    while not text.startswith(closer, position):
        if values:
            position = _after(",", text, position)
        if closer == "}":
            key, position = _gemma_key(text, position)
            keys.append(key)
        value, position = _gemma_value(text, position)
        values.append(value)
        position = after_spaces(text, position)
    return dict(zip(keys, values, strict=True)) if closer == "}" else values, position + 1


def _gemma_key(text: str, start: int) -> tuple[str, int]:
    """Returns the key at `start`, which a model may have quoted, and the end of its colon."""
    if text.startswith((_GEMMA_QUOTE, '"'), start):
        key, end = _gemma_value(text, start)
    else:
        bare = _expect(_GEMMA_KEY, text, start)
        key, end = bare[0].strip(), bare.end()
    return key, _after(":", text, end)


def _after(sign: str, text: str, start: int) -> int:
    """Returns the position after a sign that must come next, and after the spaces around it."""
    start = after_spaces(text, start)
    if not text.startswith(sign, start):
        raise ValueError(f"expected {sign}")
    return after_spaces(text, start + len(sign))
