"""The grammar of one tool's call, in each syntax of `call_syntax.py`.

llguidance turns a schema into a grammar of JSON. Qwen3.5's and Gemma 4's calls are not JSON, so
the parts that they write otherwise are translated here, and llguidance is left the rest.
"""

import abc
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import llguidance

from marsjax.core.agents.call_syntax import TYPE_NAMES, CallSyntax, GemmaCalls, XmlCalls
from marsjax.core.agents.lark_rules import ANY_TEXT, Rules, json_value, literal
from marsjax.errors import BadSchema

ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}

_Schema = Mapping[str, Any]

_ANNOTATIONS = set(
    "title description default examples deprecated readOnly writeOnly discriminator "
    "$schema $comment $defs definitions".split()
)
_OBJECT_KEYS = {"type", "properties", "required", "additionalProperties"}
_STRING_KEYS = {"type", "pattern", "format", "minLength", "maxLength"}
_ARRAY_KEYS = {"type", "items", "minItems", "maxItems"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_DEFINITIONS = "$defs", "definitions"
_NAME = re.compile(r"[\w.-]+( [\w.-]+)*")
_REFERENCE = re.compile(r"#/(\$defs|definitions)/([^/~%]+)")
_REFERENCE_IN_JSON = re.compile(r'"\$ref": "(.*?)"')
_XML_END_OF_VALUE = "\n</parameter>\n"

_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@[A-Za-z0-9]+([.-][A-Za-z0-9]+)*",
    "uri": r"[a-z][a-z0-9+.-]*:[A-Za-z0-9._~:\/?#@!$&'()*+,;=%-]+",
}
"""The usual forms of the formats that a bare string may have."""


def closed_parameters(parameters: Any) -> dict[str, Any]:
    """Returns a tool's parameters as the schema of an object with only the members it names."""
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise BadSchema("the parameters must be the schema of an object")
    if _keys(parameters) == {"type"}:  # which, unlike no schema at all, asks for any object
        return ANY_ARGUMENTS
    closed = {"additionalProperties": False} if _keys(parameters) <= _OBJECT_KEYS else {}
    return {"type": "object", **closed, **parameters}


def arguments_grammar(
    rules: Rules, syntax: CallSyntax, name: str, parameters: _Schema, quotes: Sequence[str]
) -> str:
    """Returns the expression of what stands between the tags of a call, and adds its rules.

    `parameters` is a valid schema, and `quotes` are the expressions of the syntax's own quotes.
    Raises `BadSchema`.
    """
    try:
        if isinstance(syntax, XmlCalls):
            blocks = _XmlArguments(rules, parameters, syntax).blocks()
            return f"{literal(syntax.opening(name))} {blocks} {_lines('</function>')}"
        if isinstance(syntax, GemmaCalls):
            writer = _GemmaArguments(rules, parameters, syntax, quotes[0])
            return f"{literal(syntax.opening(name).removesuffix('{'))} {writer.value(writer.top)}"
    except RecursionError as error:
        raise BadSchema("the parameters' references are nested too deep") from error
    arguments = rules.add(json_value(parameters))
    return f"{literal(syntax.opening(name) + ' ')} {arguments} {_lines('}')}"


class _Arguments(abc.ABC):
    """What both translations share: choices, references and constants."""

    def __init__(self, rules: Rules, root: _Schema, write: Callable[[Any], str]) -> None:
        """`write` gives the expression of a constant."""
        self._rules = rules
        self._root = root
        self._write = write
        self._rule_of_reference: dict[str, str] = {}
        # pydantic gives a model that refers to itself as a reference.
        self.top = self._target(root["$ref"]) if _keys(root) == {"type", "$ref"} else root
        """The schema that lists the arguments."""

    def value(self, schema: Any) -> str:
        """Returns the name of a rule that matches a value of a schema."""
        if schema is False:
            raise BadSchema("this model's calls cannot enforce a schema of false")
        schema = {} if schema is True else schema
        keys = _keys(schema)
        if keys == {"$ref"}:
            return self._referred(schema["$ref"])
        if keys in ({"anyOf"}, {"oneOf"}):  # llguidance has checked that those of oneOf are apart
            choices = [self.value(each) for each in schema[keys.pop()]]
        elif keys - {"type"} in ({"enum"}, {"const"}):
            constants = schema["enum"] if "enum" in schema else [schema["const"]]
            choices = [self._write(each) for each in constants if _has_type(each, schema)]
        elif isinstance(schema.get("type"), list):
            choices = [self._simple(_of_one_type(schema, each)) for each in schema["type"]]
        else:
            choices = [self._simple(schema)]
        if not choices:
            raise BadSchema(f"no value fits {json.dumps(schema):.100}")
        return self._rules.add(" | ".join(choices))

    @abc.abstractmethod
    def _simple(self, schema: _Schema) -> str:
        """Returns the expression of a value whose schema offers no choice of its own."""

    def _referred(self, reference: str) -> str:
        if reference not in self._rule_of_reference:
            name = self._rule_of_reference[reference] = self._rules.new_name()
            self._rules.add(self.value(self._target(reference)), name)
        return self._rule_of_reference[reference]

    def _target(self, reference: str) -> Any:
        found = _REFERENCE.fullmatch(reference)
        target = self._root.get(found[1], {}).get(found[2]) if found else None
        if not isinstance(target, Mapping):
            raise BadSchema(f"the reference {reference:.80} must name one of $defs")
        return target

    def _as_json(self, schema: _Schema) -> str:
        """Returns the name of a rule for a part of the parameters that is written as JSON."""
        if schema is not self._root and '"$ref"' in json.dumps(schema):
            schema = {**schema, **{k: self._root[k] for k in _DEFINITIONS if k in self._root}}
            for reference in _REFERENCE_IN_JSON.findall(json.dumps(schema)):
                self._target(reference)  # any other kind would now lead somewhere else
        return self._rules.add(json_value(schema))


class _XmlArguments(_Arguments):
    """Qwen3.5's blocks, in which a string is bare and any other value is JSON."""

    def __init__(self, rules: Rules, root: _Schema, syntax: XmlCalls) -> None:
        super().__init__(rules, root, lambda x: literal(syntax.value_text(x) + _XML_END_OF_VALUE))

    def blocks(self) -> str:
        """Returns the expression of all the parameters, in the order of their schema."""
        if self.top == ANY_ARGUMENTS:
            return f'("<parameter=" /[A-Za-z0-9_.-]+/ {_lines(">")} {self.value({})})*'
        if not _names_its_members(self.top):
            raise BadSchema("this model's calls need parameters that are listed in properties")
        blocks = []
        for name, schema in self.top.get("properties", {}).items():
            block = f"{_lines(f'<parameter={name}>')} {self.value(schema)}"
            blocks.append(block if name in self.top.get("required", ()) else f"({block})?")
        return " ".join(blocks)

    def _simple(self, schema: _Schema) -> str:
        kind, keys = schema.get("type"), _keys(schema)
        if kind in ("boolean", "null") and not keys & {"enum", "const"}:
            return " | ".join(map(self._write, [None] if kind == "null" else [True, False]))
        if kind not in ("string", None):
            return f"{self._as_json(schema)} {literal(_XML_END_OF_VALUE)}"
        if not _can_be_bare(schema):
            raise BadSchema(f"this model's calls cannot enforce {json.dumps(schema):.100}")
        return self._rules.lazy(f"({_bare_string(schema)}) {literal(_XML_END_OF_VALUE)}")


class _GemmaArguments(_Arguments):
    """Gemma 4's object, whose keys are bare and whose strings have a token as quotes.

    Its reader also takes JSON, in which anything more particular is written.
    """

    def __init__(self, rules: Rules, root: _Schema, syntax: GemmaCalls, quote: str) -> None:
        super().__init__(rules, root, self._constant)
        self._quote = quote
        [self._letters_of_quote] = syntax.quotes
        self._rule_of_anything = ""

    def _constant(self, value: Any) -> str:
        if isinstance(value, str) and self._letters_of_quote not in value:
            return f"{self._quote} {literal(value)} {self._quote}"
        return literal(json.dumps(value))

    def _simple(self, schema: _Schema) -> str:
        kind, keys = schema.get("type"), _keys(schema)
        if not keys:
            return self._anything()
        if kind == "string" and _can_be_bare(schema):
            return f"{self._quote} {self._rules.terminal(_bare_string(schema))} {self._quote}"
        if kind == "array" and keys <= _ARRAY_KEYS and schema.get("maxItems") != 0:
            return self._array(schema)
        if kind == "array" and _is_tuple(schema):
            items = ' "," '.join(map(self.value, schema["prefixItems"]))
            return f'"[" {items} "]"'
        if kind == "object" and _names_its_members(schema):
            others = schema.get("additionalProperties", "properties" not in schema)
            if others is False or schema.get("properties"):
                return self._object(schema)
            member = f'/[A-Za-z0-9_.-][A-Za-z0-9_. -]*/ ":" {self.value(others)}'
            return f'"{{" ({member} ("," {member})*)? "}}" | {self._as_json(schema)}'
        return self._as_json(schema)

    def _anything(self) -> str:
        if not self._rule_of_anything:
            self._rule_of_anything = self._rules.new_name()
            kinds = ["string", "number", "boolean", "null", "array", "object"]
            self._rules.add(self.value({"type": kinds}), self._rule_of_anything)
        return self._rule_of_anything

    def _array(self, schema: _Schema) -> str:
        item, least = self.value(schema.get("items", {})), int(schema.get("minItems", 0))
        most = int(schema["maxItems"]) - 1 if "maxItems" in schema else ""
        items = item if most == 0 else f'{item} ("," {item}){{{max(0, least - 1)},{most}}}'
        return f'"[" ({items}){"" if least else "?"} "]"'

    def _object(self, schema: _Schema) -> str:
        # From the last member to the first: the rest if nothing precedes it, and after a member.
        first = later = ""
        for name in sorted(schema.get("properties", {}), key=str.lower, reverse=True):
            member = f"{literal(name + ':')} {self.value(schema['properties'][name])}"
            if name in schema.get("required", ()):
                first = self._rules.add(f"{member} {later}")
                later = self._rules.add(f'"," {first}')
            else:
                taken = f"{member} {later}"
                first = self._rules.add(f"{taken} | {first}" if first else f"({taken})?")
                later = self._rules.add(f'("," {member})? {later}')
        return f'"{{" {first} "}}"'


def _keys(schema: _Schema) -> set[str]:
    """Returns those of a schema's keywords that restrict a value."""
    return {key for key in schema.keys() - _ANNOTATIONS if not key.startswith("x-")}


def _of_one_type(schema: _Schema, kind: str) -> _Schema:
    """Returns a schema of several types for one of them, without the keywords of the others."""
    own = {"string": _STRING_KEYS, "array": _ARRAY_KEYS, "object": _OBJECT_KEYS}.get(kind, set())
    others = (_STRING_KEYS | _ARRAY_KEYS | _OBJECT_KEYS | _BOUNDS) - own
    if kind in ("integer", "number"):
        others -= _BOUNDS
    return {key: schema[key] for key in schema if key not in others} | {"type": kind}


def _has_type(constant: Any, schema: _Schema) -> bool:
    """Returns whether a constant has one of a schema's types, if that names any."""
    types = schema.get("type", [])
    types = [types] if isinstance(types, str) else types
    return not types or not TYPE_NAMES[type(constant)].isdisjoint(types)


def _names_its_members(schema: _Schema) -> bool:
    """Returns whether an object's schema only lists members, whose names can be written bare."""
    names = schema.get("properties", {}).keys()
    is_listed = _keys(schema) <= _OBJECT_KEYS and names >= set(schema.get("required", ()))
    return is_listed and all(map(_NAME.fullmatch, names))


def _is_tuple(schema: _Schema) -> bool:
    """Returns whether an array's schema gives each of a fixed number of items its own."""
    count = len(schema.get("prefixItems", ()))
    is_plain = _keys(schema) == {"type", "prefixItems", "minItems", "maxItems"}
    return is_plain and schema["minItems"] == schema["maxItems"] == count


def _can_be_bare(schema: _Schema) -> bool:
    """Returns whether `_bare_string` can enforce all that a string's schema asks."""
    return _keys(schema) <= _STRING_KEYS and schema.get("format", "date") in _FORMATS


def _bare_string(schema: _Schema) -> str:
    """Returns the expression of a string with no quotes."""
    conditions = [f"/{_FORMATS[schema['format']]}/"] if "format" in schema else []
    if "minLength" in schema or "maxLength" in schema:
        most = int(schema["maxLength"]) if "maxLength" in schema else ""
        conditions.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{most}}})/")
    if pattern := schema.get("pattern"):  # which may match anywhere, unless it is anchored
        before = "" if pattern.startswith("^") else ANY_TEXT
        is_anchored = pattern.endswith("$") and not pattern.endswith("\\$")
        bare = (pattern[:-1] if is_anchored else pattern).removeprefix("^")
        escaped = llguidance.regex_to_lark(bare, "dw")
        conditions.append(f"({before} /{escaped or '(?:)'}/ {'' if is_anchored else ANY_TEXT})")
    return " & ".join(conditions) or ANY_TEXT


def _lines(text: str) -> str:
    """Returns the expression of a text and a newline."""
    return literal(f"{text}\n")
