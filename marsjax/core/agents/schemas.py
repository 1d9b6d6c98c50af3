"""The limits on a JSON schema that is to be enforced, and the check of a value against one."""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import jsonschema_rs

from marsjax.core.agents.messages import is_too_deep
from marsjax.errors import BadSchema, first_line
from marsjax.files.text import MAX_DEPTH

# Grammars compile on the thread that feeds the devices, and these keep that to about a second.
_MOST_CHARACTERS, _MOST_OBJECTS, _LONGEST_PATTERN = 2**18, 2500, 1000
# llguidance follows references by recursion, and overflows its stack some thousands deep.
_MOST_REFERRING_OBJECTS = 600
# The formats that llguidance knows. It refuses any other, such as pydantic's "path".
_FORMATS = "date-time time date duration email hostname ipv4 ipv6 uuid uri".split()


def require_small_json(value: Any, subject: str) -> None:
    """Raises `BadSchema` unless a value is JSON data of a bounded depth and length."""
    if is_too_deep(value):
        raise BadSchema(f"{subject} must be nested at most {MAX_DEPTH} deep")
    try:
        length = len(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise BadSchema(f"{subject} must be JSON data: {error}") from error
    if length > _MOST_CHARACTERS:
        raise BadSchema(f"{subject} must have at most {_MOST_CHARACTERS:,} characters")


def require_simple(schema: Mapping[str, Any]) -> None:
    """Raises `BadSchema` if a small schema would still take too long or too much to compile."""
    objects = list(_objects_in(schema))
    if len(objects) > _MOST_OBJECTS:
        raise BadSchema(f"the schema must have at most {_MOST_OBJECTS:,} objects")
    if _referring_objects(schema) > _MOST_REFERRING_OBJECTS:
        raise BadSchema(
            f"at most {_MOST_REFERRING_OBJECTS} of the schema's objects may hold a $ref"
        )
    for each in objects:
        for pattern in (each.get("pattern"), *_keys_under(each, "patternProperties")):
            if isinstance(pattern, str) and len(pattern) > _LONGEST_PATTERN:
                raise BadSchema(f"a pattern must have at most {_LONGEST_PATTERN:,} characters")


def for_grammar(schema: Any) -> Any:
    """Returns a schema without those usual keywords that only its validator can check."""
    if isinstance(schema, list | tuple):
        return [for_grammar(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    kept = {}
    for key, value in schema.items():
        is_other_format = key == "format" and isinstance(value, str) and value not in _FORMATS
        if not (is_other_format or (key == "uniqueItems" and isinstance(value, bool))):
            kept[key] = value if key in ("const", "enum") else for_grammar(value)
    return kept


def fixed_texts(schema: Mapping[str, Any]) -> Iterator[str]:
    """Yields the names and constants that a value of a schema may have to spell."""
    for each in _objects_in(schema):
        choices = each.get("enum") if isinstance(each.get("enum"), list) else []
        texts = [each.get("const"), *(choices or []), *_keys_under(each, "properties")]
        yield from (text for text in texts if isinstance(text, str))


def validator_of(schema: Mapping[str, Any]) -> Any:
    """Returns an object whose `is_valid` checks a value, or raises `BadSchema`."""
    # The grammar reads every schema by the latest draft, whichever it names.
    return _validator(json.dumps({key: schema[key] for key in schema if key != "$schema"}))


@functools.lru_cache(256)
def _validator(schema: str) -> Any:
    linear_time = jsonschema_rs.RegexOptions()
    try:
        return jsonschema_rs.validator_for(
            json.loads(schema), validate_formats=True, pattern_options=linear_time, offline=True
        )
    except ValueError as error:
        raise BadSchema(f"the schema cannot be enforced: {first_line(error):.300}") from error


def _objects_in(value: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Mapping):
        yield value
    for item in _items_of(value):
        yield from _objects_in(item)


def _referring_objects(value: Any) -> int:
    """Returns how many objects have a reference in or under them, which bounds a chain's depth."""
    under = sum(map(_referring_objects, _items_of(value)))
    return under + int(isinstance(value, Mapping) and bool(under or "$ref" in value))


def _items_of(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else []


def _keys_under(schema: Mapping[str, Any], keyword: str) -> list[str]:
    return list(schema[keyword]) if isinstance(schema.get(keyword), Mapping) else []
