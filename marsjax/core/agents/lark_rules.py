"""Writes grammars in llguidance's dialect of Lark. No user's text enters one unescaped."""

import json
from collections.abc import Mapping
from typing import Any

from marsjax.errors import BadSchema

ANY_TEXT = "/(?s:.*)/"

_MOST_CHARACTERS = 2**22
# JSON has no blank space but one after a comma or a colon, so a reply cannot be lost in it.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Rules:
    """The rules of a grammar as it is written. Each method returns the name of what it adds."""

    def __init__(self, prefix: str) -> None:
        """`prefix` starts every name, so that the rules of several can be joined."""
        self._prefix = prefix
        self._names = 0
        self._lines: list[str] = []
        self._characters = 0

    def new_name(self) -> str:
        """Returns a name for a rule that is added later, as one that refers to itself must be."""
        self._names += 1
        return f"{self._prefix}_{self._names}"

    def add(self, body: str, name: str = "") -> str:
        """Adds a rule."""
        name = name or self.new_name()
        self._add_line(f"{name}: {body}")
        return name

    def terminal(self, body: str) -> str:
        """Adds a terminal, which is a regular expression that matches as much as it can."""
        return self.add(body, self.new_name().upper())

    def lazy(self, body: str) -> str:
        """Adds a regular expression that ends as soon as it can."""
        name = self.new_name()
        self._add_line(f"{name}[lazy]: {body}")
        return name

    def include(self, other: "Rules") -> None:
        """Adds all the rules of another grammar."""
        for line in other._lines:
            self._add_line(line)

    def text(self, start: str) -> str:
        """Returns the whole grammar, given the body of its first rule."""
        return "\n".join([f"start: {start}", *self._lines])

    def _add_line(self, line: str) -> None:
        self._characters += len(line)
        if self._characters > _MOST_CHARACTERS:
            raise BadSchema(f"the schema needs a grammar of over {_MOST_CHARACTERS:,} characters")
        self._lines.append(line)


def literal(text: str) -> str:
    """Returns the expression that matches exactly this text."""
    return json.dumps(text) if text else ""


def text_until(end: str) -> str:
    """Returns the expression of any text that ends with `end`."""
    return f"{ANY_TEXT} {literal(end)}"


def text_without(part: str) -> str:
    """Returns the expression of any text that does not hold `part`."""
    return f"{ANY_TEXT} & ~({ANY_TEXT} {literal(part)} {ANY_TEXT})"


def json_value(schema: Mapping[str, Any]) -> str:
    """Returns the body of a rule that matches JSON of a schema."""
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS})
