"""The grammar of a structured reply: free thinking, and then JSON of a schema or tool calls."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pydantic

from marsjax.core.agents.call_grammar import ANY_ARGUMENTS, arguments_grammar, closed_parameters
from marsjax.core.agents.chat import Chat
from marsjax.core.agents.lark_rules import Rules, json_value, literal, text_until, text_without
from marsjax.core.agents.reply_format import ReplyFormat
from marsjax.core.agents.schemas import (
    fixed_texts,
    for_grammar,
    require_simple,
    require_small_json,
    validator_of,
)
from marsjax.core.matcher import Grammar, ThinkingTokens
from marsjax.errors import BadSchema

Schema = Mapping[str, Any] | type[pydantic.BaseModel]
"""A JSON schema, or a pydantic model that has one."""

_MOST_TOOLS = 256
_BLANK = "/[ \\n]{0,2}/"  # bounded, or a weak model would write nothing else


@dataclasses.dataclass(frozen=True)
class AllowedCalls:
    """The tool calls that a reply may make, which `ctx.generate` enforces while it samples.

    Each call has the name of one of the tools, and arguments that fit its `parameters`. If those
    cannot be enforced, a tool that is marked `strict` is refused, and another takes any arguments.
    """

    tools: Sequence[Mapping[str, Any]]
    """The tools' JSON schemas, as `generate` takes them for the prompt."""
    _: dataclasses.KW_ONLY
    required: bool = False
    """Whether the reply must consist of calls."""
    parallel: bool = True
    """Whether it may have more than one."""


class Structure:
    """What a reply's text must be. It has a schema, or calls, or the choice between them."""

    def __init__(self, schema: Schema | None, calls: AllowedCalls | None = None) -> None:
        """Raises `BadSchema` for what is no schema, or is past the limits."""
        self.calls = calls
        self.schema: dict[str, Any] | None = None
        self._model: type[pydantic.BaseModel] | None = None
        self._enforced: dict[str, Any] = {}  # the validator of each tool that the grammar enforces
        if calls:
            if not 0 < len(calls.tools) <= _MOST_TOOLS:
                raise BadSchema(f"a reply may choose among 1 to {_MOST_TOOLS} tools", tool="")
            with _naming_the_tool(""):
                require_small_json(list(calls.tools), "the tools")
        if schema is None or (calls and calls.required):
            return
        if isinstance(schema, type) and issubclass(schema, pydantic.BaseModel):
            self._model, schema = schema, schema.model_json_schema()
        if not isinstance(schema, Mapping):
            raise TypeError(f"schema is a JSON schema or a pydantic model, not {schema!r:.60}")
        self.schema = dict(schema)
        require_small_json(self.schema, "the schema")
        require_simple(self.schema)
        self._validator = validator_of(self.schema)

    @property
    def allows_free_text(self) -> bool:
        """Whether the reply may be any text, which may go on to calls."""
        return self.schema is None and not (self.calls and self.calls.required)

    def is_whole(self, text: str, reply_format: ReplyFormat) -> bool:
        """Returns whether a reply's text reads as this structure, and validates.

        A grammar does not ensure that. Thinking may end the reply, a number may overflow, a date
        may not exist, and a bare argument may be read as another type.
        """
        if self.schema is not None and self._fits_schema(text):
            return True
        if not self.calls:
            return False
        rest, calls = reply_format.read_calls(text, None, self.calls.tools)
        for call in calls:
            validator = self._enforced.get(call["name"])
            if validator and not validator.is_valid(call["arguments"]):
                return False
        if self.allows_free_text:
            return reply_format.call_open not in rest
        return bool(calls) and not rest

    def grammar(self, chat: Chat, lead: str) -> Grammar:
        """Returns the grammar of the reply that follows `lead`, or raises `BadSchema`."""
        rules = Rules("r")
        thinking, tokens = _thinking(rules, chat, lead)
        texts = []
        if self.schema is not None:
            chat.grammars.require_spelling(fixed_texts(self.schema))
            texts.append(rules.add(json_value(for_grammar(self.schema))))
        if self.calls:
            texts += self._texts_with_calls(rules, chat, self.calls)
        return chat.grammars.compile(rules.text(f"{thinking} ({' | '.join(texts)})"), tokens)

    def _fits_schema(self, text: str) -> bool:
        try:
            value = json.loads(text, parse_float=_finite)
            if self._model:
                self._model.model_validate_json(text)
            return bool(self._validator.is_valid(value))
        except (ValueError, RecursionError):
            return False

    def _texts_with_calls(self, rules: Rules, chat: Chat, calls: AllowedCalls) -> list[str]:
        """Returns the forms of a text that has, or may have, calls."""
        bodies = [
            self._call_body(rules, chat, tool.get("function", tool), f"t{index}")
            for index, tool in enumerate(calls.tools)
        ]
        call_open = chat.format.call_open
        rest_of_call = rules.add(f"({' | '.join(bodies)}) {_tag(chat, chat.format.call_close)}")
        call = f"{_tag(chat, call_open)} {rest_of_call}"
        more = f"({_BLANK} {call})*" if calls.parallel else ""
        if not self.allows_free_text:
            return [f"{call} {more}"]
        # A call is found in the text by its letters, so the free text must not spell the tag.
        free_text = rules.terminal(text_without(call_open))
        if call_open in chat.markup_ids:
            return [f"{free_text} ({call} {more})?"]
        return [free_text, f"{rules.lazy(text_until(call_open))} {rest_of_call} {more}"]

    def _call_body(self, rules: Rules, chat: Chat, function: Mapping[str, Any], prefix: str) -> str:
        """Adds the rules of what stands between the tags of a call of one tool, and returns it."""
        name, syntax = function["name"], chat.format.syntax
        quotes = [_tag(chat, quote) for quote in syntax.quotes]
        try:
            with _naming_the_tool(name):
                parameters = closed_parameters(function.get("parameters") or {})
                require_simple(parameters)
                validator, parameters = validator_of(parameters), for_grammar(parameters)
                chat.grammars.require_spelling(fixed_texts(parameters))
                # Whatever the syntax, llguidance says whether the schema can be enforced.
                chat.grammars.compile(Rules(prefix).text(json_value(parameters)))
                own = Rules(prefix)
                body = arguments_grammar(own, syntax, name, parameters, quotes)
                chat.grammars.compile(own.text(body))
            self._enforced[name] = validator
        except BadSchema as error:
            if function.get("strict"):
                raise BadSchema(f"{error}; a tool that is not strict may have it", name) from error
            own = Rules(prefix)
            body = arguments_grammar(own, syntax, name, ANY_ARGUMENTS, quotes)
        rules.include(own)
        return rules.add(body)


@contextlib.contextmanager
def _naming_the_tool(name: str) -> Iterator[None]:
    """Marks a `BadSchema` as a tool's, or with an empty name as that of the tools together."""
    try:
        yield
    except BadSchema as error:
        raise BadSchema(f"in the tool {name}, {error}" if name else str(error), name) from error


def _thinking(rules: Rules, chat: Chat, lead: str) -> tuple[str, ThinkingTokens | None]:
    """Returns the grammar of a reply's thinking, and its tags if they are tokens."""
    think_open, think_close = chat.format.think_open, chat.format.think_close
    is_open = chat.format.is_thinking(lead)
    if not (is_open or chat.may_start_thinking(lead)):
        return "", None
    if chat.has_thinking_tokens:
        tokens = ThinkingTokens(chat.markup_ids[think_open], chat.markup_ids[think_close], is_open)
        start, rest = _tag(chat, think_open), _tag(chat, think_close)
    else:
        tokens, start, rest = None, literal(think_open), rules.lazy(text_until(think_close))
    return f"{rest} {_BLANK}" if is_open else f"({start} {rest} {_BLANK})?", tokens


def _tag(chat: Chat, text: str) -> str:
    """Returns a tag in a grammar: its token if it has one, and otherwise its letters."""
    return f"<[{chat.markup_ids[text]}]>" if text in chat.markup_ids else literal(text)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("the number is too large")
    return number
