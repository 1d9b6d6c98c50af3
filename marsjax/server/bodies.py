"""Reads a request's body: the fields that both APIs have, and errors that name a field."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any, Literal, TypeVar

import pydantic

from marsjax.core.agents.messages import is_too_deep
from marsjax.files.text import MAX_DEPTH
from marsjax.server.requests import Refusal, bad_field

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]

_TOOL_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
# Fields that only label a request or tune its delivery, and change no reply.
_IGNORED = (
    "user metadata store service_tier safety_identifier prediction include_obfuscation "
    "prompt_cache_key prompt_cache_retention prompt_cache_options"
).split()
# Fields that are supported only at the value that turns them off.
_OFF: dict[str, Any] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
    "logit_bias": {},
    "top_logprobs": 0,
    "modalities": ["text"],
    "background": False,
    "truncation": "disabled",
}
_LENGTH_SENTENCES = {"low": "Keep your reply brief.", "high": "Reply in full detail."}


def number(least: float, most: float, default: float | None = None) -> Any:
    """Returns a field with bounds. Its description is the error for a value outside them."""
    description = f"must be from {least:g} to {most:g}"
    return pydantic.Field(default, ge=least, le=most, description=description)


class JsonObject(pydantic.BaseModel, strict=True, extra="forbid"):
    """A JSON object in a request. Null counts as left out, and an unknown field is an error."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            name: value
            for name, value in fields.items()
            if (name in cls.model_fields or name not in _IGNORED)
            and value not in (None, _OFF.get(name))
        }


class NamedSchema(JsonObject):
    """A reply's JSON schema, with what the client says about it."""

    name: str = ""
    description: str = ""
    schema_: dict[str, Any] | None = pydantic.Field(default=None, alias="schema")
    strict: bool = False  # a reply's schema is enforced either way


class ReplyType(NamedSchema):
    """The form that a reply's text must have."""

    type: Literal["text", "json_object", "json_schema"] = "text"

    def json_schema(self, param: str) -> dict[str, Any] | None:
        """Returns the schema to enforce, or None for free text."""
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise bad_field(param, "needs both a schema and the type 'json_schema', or neither")
        return {"json_schema": self.schema_, "json_object": {"type": "object"}}.get(self.type)

    def guidance(self, may_call: bool) -> str:
        """Returns what the model is told of this form, since the mask shows it no description."""
        if self.type == "text":
            return ""
        start = "When you are not calling a tool, reply" if may_call else "Reply"
        if self.type == "json_object":
            return f"{start} with one JSON object."
        schema = json.dumps(self.schema_, ensure_ascii=False)
        return f"{start} with JSON that follows this schema: {schema}\n{self.description}".rstrip()


class StreamOptions(JsonObject):
    include_usage: bool = False


class _TemplateArguments(JsonObject):
    enable_thinking: bool | None = None


class Body(JsonObject):
    """The fields that both APIs have, under OpenAI's names, with vLLM's for the rest."""

    model: str = ""
    tools: list[Any] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    temperature: float | None = number(0, 2)
    top_p: float | None = number(1e-9, 1)
    top_k: int | None = number(-1, 2**31 - 1)
    seed: int | None = number(-(2**63), 2**64)
    chat_template_kwargs: _TemplateArguments = _TemplateArguments()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def shared_fields(
        self,
        *,
        tools: Sequence[Any],
        tool_choice: Any,
        reply_type: ReplyType,
        schema_field: str,
        effort: Effort | None,
        verbosity: Verbosity | None,
    ) -> dict[str, Any]:
        """Returns the fields of a `ChatRequest` that both APIs make in the same way.

        `tools` and `tool_choice` are in the form of chat completions.
        """
        checked = [_checked_tool(tool) for tool in tools]
        callable_tools, must_call = _chosen_tools(checked, tool_choice)
        sentences = reply_type.guidance(bool(checked)), _LENGTH_SENTENCES.get(verbosity or "")
        top_k = 0 if self.top_k == -1 else self.top_k  # vLLM turns it off with -1
        sampling = {"temperature": self.temperature, "top_p": self.top_p, "top_k": top_k}
        thinking = self.chat_template_kwargs.enable_thinking
        # Frameworks ask for some effort unbidden, so that does not turn a role's thinking on.
        if thinking is None and effort in ("none", "minimal"):
            thinking = False
        return {
            "model": self.model,
            "guidance": "\n\n".join(filter(None, sentences)),
            "schema": reply_type.json_schema(schema_field),
            "schema_field": schema_field,
            "tools": [_without_strict(tool) for tool in checked],
            "callable_tools": callable_tools,
            "must_call": must_call,
            "sampling": {name: value for name, value in sampling.items() if value is not None},
            "seed": self.seed,
            "thinking": thinking,
            "stream": self.stream,
        }

    def settings_among(self, own_names: Collection[str]) -> list[str]:
        """Returns the shared settings, and those of `own_names`, that are not at their defaults."""
        shared = "tools", "temperature", "top_p", "top_k", "seed", "chat_template_kwargs"
        given = self.model_dump(include={*shared, *own_names}, exclude_defaults=True)
        return [name for name, value in given.items() if value != {}]


_Body = TypeVar("_Body", bound=Body)


def read_body(kind: type[_Body], body: bytes) -> _Body:
    """Returns a body's fields, or raises a `Refusal` that names the field at fault."""
    # pydantic's own JSON parser refuses half a surrogate pair, which a client's text may hold.
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"the body is not JSON: {error}") from error
    if not isinstance(fields, dict):
        raise Refusal(400, "the body must be a JSON object")
    if is_too_deep(fields):
        raise Refusal(400, f"the body is nested over {MAX_DEPTH} deep")
    try:
        return kind.model_validate(fields)
    except pydantic.ValidationError as error:
        raise _refusal_of(kind, error) from error


def _refusal_of(kind: type[Body], error: pydantic.ValidationError) -> Refusal:
    """Returns the refusal of the first field that failed validation."""
    fault = error.errors()[0]
    name = ".".join(f"{part!s:.60}" for part in fault["loc"]) or "the body"
    value = f"{fault['input']!r:.60}"
    if fault["type"] == "extra_forbidden":
        return bad_field(name, "is not supported", "unsupported_parameter")
    if fault["type"] in ("greater_than_equal", "less_than_equal"):
        return bad_field(name, f"{kind.model_fields[name].description}, not {value}")
    if fault["type"] == "literal_error":
        return bad_field(name, f"must be {fault['ctx']['expected']}, not {value}")
    return bad_field(name, f"cannot be {value}")


def _checked_tool(tool: Any) -> dict[str, Any]:
    kind = tool.get("type") if isinstance(tool, dict) else None
    if kind != "function":
        raise bad_field("tools", f"of type {kind!r:.60} are not supported, only 'function'")
    name = _name_in(tool)
    if not (isinstance(name, str) and _TOOL_NAME.fullmatch(name)):
        raise bad_field("tools", f"need names of letters, digits, _, . and -, not {name!r:.60}")
    function = {key: value for key, value in tool["function"].items() if value is not None}
    if not isinstance(function.get("parameters", {}), dict):
        raise bad_field("tools", f"need a JSON schema as their parameters, and {name} has none")
    return {"type": "function", "function": function}


def _without_strict(tool: dict[str, Any]) -> dict[str, Any]:
    """Returns a tool as the prompt describes it: `strict` speaks only to the sampler."""
    return tool | {"function": {k: v for k, v in tool["function"].items() if k != "strict"}}


def _chosen_tools(tools: list[dict[str, Any]], choice: Any) -> tuple[list[dict[str, Any]], bool]:
    """Returns the tools that a `tool_choice` allows, and whether it requires a call."""
    if choice == "none":
        return [], False
    if choice == "auto" or (choice == "required" and tools):
        return tools, choice == "required"
    allowed = choice.get("allowed_tools") if isinstance(choice, dict) else None
    if not isinstance(allowed, dict):
        allowed = {"mode": "required", "tools": [choice]}
    by_name = {_name_in(tool): tool for tool in tools}
    listed, mode = allowed.get("tools"), allowed.get("mode")
    names = dict.fromkeys(map(_name_in, listed)) if isinstance(listed, list) else {}
    if not (names and names.keys() <= by_name.keys() and mode in ("auto", "required")):
        problem = f"must be auto, none, or a choice among tools, not {choice!r:.80}"
        raise bad_field("tool_choice", problem)
    return [by_name[name] for name in names], mode == "required"


def _name_in(tool: Any) -> str | None:
    function = tool.get("function") if isinstance(tool, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else None
