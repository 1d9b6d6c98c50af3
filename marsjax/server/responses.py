"""`POST /v1/responses`: from its body to a request, with the stored conversation that it names."""

from collections.abc import Sequence
from typing import Any, Literal

import pydantic

from marsjax.core.agents.messages import BadMessage
from marsjax.server.bodies import Body, Effort, JsonObject, ReplyType, Verbosity, number, read_body
from marsjax.server.replies import Writer
from marsjax.server.requests import ChatMessage, ChatRequest, Refusal, bad_field
from marsjax.server.response_items import item_as_message, joined_replies
from marsjax.server.response_writer import ResponseWriter
from marsjax.server.stored import StoredResponses

_LOGPROBS = "message.output_text.logprobs"
# Thinking is always sent as plain text, so there is nothing more to include for the second.
_INCLUDABLE = _LOGPROBS, "reasoning.encrypted_content"
_FUNCTION_FIELDS = "name", "description", "parameters", "strict"
_ECHOED = (
    "model instructions max_output_tokens metadata parallel_tool_calls previous_response_id store "
    "temperature top_p tool_choice tools"
).split()


class _Text(JsonObject):
    format: ReplyType = ReplyType()
    verbosity: Verbosity | None = None


class _Reasoning(JsonObject):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    context: Literal["auto", "all_turns"] = "auto"


class _ResponsesBody(Body):
    input: Any = pydantic.Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    include: list[str] = pydantic.Field([])
    max_output_tokens: int | None = number(1, 2**63)
    max_tool_calls: int | None = None  # which limits only hosted tools
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    metadata: Any = None


def read(data: bytes, stored: StoredResponses) -> tuple[ChatRequest, Writer]:
    """Returns the request in a body and the writer of its results, or raises a `Refusal`."""
    body = read_body(_ResponsesBody, data)
    for name in body.include:
        if name not in _INCLUDABLE:
            raise bad_field("include", f"of {name!r:.60} is not supported", "unsupported_parameter")
    items = _earlier_items(body.previous_response_id, stored) + _input_items(body.input, stored)
    if not (items or body.instructions):
        raise bad_field("input", "needs at least one item")
    # As at OpenAI, the instructions are not stored for the next request.
    instructions = [{"role": "system", "content": body.instructions}] if body.instructions else []
    shared = body.shared_fields(
        tools=[_chat_tool(tool) for tool in body.tools],
        tool_choice=_chat_tool_choice(body.tool_choice),
        reply_type=body.text.format,
        schema_field="text.format",
        effort=body.reasoning.effort,
        verbosity=body.text.verbosity,
    )
    logprobs = _LOGPROBS in body.include
    settings = body.settings_among(["instructions", "max_output_tokens", "text", "reasoning"])
    request = ChatRequest(
        messages=instructions + joined_replies(items),
        messages_field="input",
        parallel_calls=body.parallel_tool_calls,
        max_tokens=body.max_output_tokens,
        logprobs=logprobs,
        settings=[*settings, "include"] if logprobs else settings,
        **shared,
    )

    def store(response_id: str, output: Sequence[dict[str, Any]]) -> None:
        if body.store:
            ids = {item["id"]: len(items) + index for index, item in enumerate(output)}
            stored.add([*items, *map(item_as_message, output)], ids | {response_id: -1})

    echoed = {name: getattr(body, name) for name in _ECHOED}
    echoed["reasoning"] = body.reasoning.model_dump(exclude_unset=True)
    text = body.text.model_dump(by_alias=True, exclude_unset=True)
    echoed["text"] = {"format": {"type": "text"}} | text
    return request, ResponseWriter(echoed, bool(body.reasoning.summary), store)


def _earlier_items(response_id: str | None, stored: StoredResponses) -> list[ChatMessage]:
    if response_id is None:
        return []
    if items := stored.conversation(response_id):
        return items
    message = (
        f"the previous response {response_id!r:.60} was not found; it may have been made with "
        "store=false, or dropped to make room"
    )
    raise Refusal(400, message, "previous_response_id", "previous_response_not_found")


def _input_items(given: Any, stored: StoredResponses) -> list[ChatMessage]:
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list):
        raise bad_field("input", f"must be a string or a list of items, not {given!r:.60}")
    items, referred = [], set[str]()
    for index, item in enumerate(given):
        param = f"input[{index}]"
        if not _is_reference(item):
            try:
                items.append(item_as_message(item))
            except BadMessage as error:
                raise Refusal(400, f"{param}: {error}", param) from error
            continue
        name = str(item.get("id"))
        if name in referred:  # or a small body could stand for gigabytes
            raise bad_field(param, f"refers to the item {name!r:.60} a second time")
        referred.add(name)
        if (found := stored.item(name)) is None:
            raise Refusal(404, f"{param}: the item {name!r:.60} was not found", param)
        items.append(found)
    return items


def _is_reference(item: Any) -> bool:
    return isinstance(item, dict) and (
        item.get("type") == "item_reference" or item.keys() == {"id"}
    )


def _chat_tool(tool: Any) -> Any:
    """Returns a function in the form of chat completions, and anything else as it is."""
    if not (isinstance(tool, dict) and tool.get("type") == "function"):
        return tool
    # An output_schema describes what the tool returns, and so changes no reply.
    for name in tool.keys() - {"type", "output_schema", *_FUNCTION_FIELDS}:
        if tool[name]:
            raise bad_field("tools", f"cannot have {name:.60}", "unsupported_parameter")
    function = {name: tool[name] for name in _FUNCTION_FIELDS if name in tool}
    return {"type": "function", "function": function}


def _chat_tool_choice(choice: Any) -> Any:
    if isinstance(choice, dict) and isinstance(choice.get("tools"), list):
        allowed = {"mode": choice.get("mode"), "tools": [*map(_chat_tool, choice["tools"])]}
        return {"type": choice.get("type"), "allowed_tools": allowed}
    return _chat_tool(choice)
