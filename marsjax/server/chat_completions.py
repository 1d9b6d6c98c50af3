"""`POST /v1/chat/completions`: from its body to a request, and from results to its JSON."""

import json
import time
import uuid
from typing import Any, Literal

import pydantic

from marsjax.core.agents.messages import BadMessage, plain_message
from marsjax.files.text import well_formed
from marsjax.server.bodies import (
    Body,
    Effort,
    JsonObject,
    NamedSchema,
    ReplyType,
    Verbosity,
    number,
    read_body,
)
from marsjax.server.replies import (
    Completion,
    Logprobs,
    Progress,
    Result,
    Writer,
    assistant_message,
    calls_as_sent,
)
from marsjax.server.requests import ChatMessage, ChatRequest, Refusal, bad_field

_MAX_CHOICES, _MAX_STOPS, _MAX_STOP_LENGTH = 16, 16, 256
_SETTINGS = (
    "functions n stop max_tokens max_completion_tokens response_format reasoning_effort verbosity "
    "logprobs"
).split()


class _ResponseFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema = NamedSchema()


class _ChatBody(Body):
    messages: list[Any] = pydantic.Field([])
    functions: list[Any] = pydantic.Field([])
    """OpenAI's earlier form of `tools`, as `function_call` is of `tool_choice`."""
    function_call: Any = "auto"
    n: int = number(1, _MAX_CHOICES, default=1)
    max_tokens: int | None = number(1, 2**63)
    max_completion_tokens: int | None = number(1, 2**63)
    stop: tuple[str, ...] = ()
    response_format: _ResponseFormat = _ResponseFormat()
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None
    logprobs: bool = False

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _stop_strings(cls, stop: Any) -> tuple[str, ...]:
        stops = stop if isinstance(stop, list) else [stop]
        are_texts = all(isinstance(each, str) and len(each) <= _MAX_STOP_LENGTH for each in stops)
        if not are_texts or len(stops) > _MAX_STOPS:
            limit = f"{_MAX_STOPS} strings of {_MAX_STOP_LENGTH} characters"
            raise bad_field("stop", f"takes up to {limit}")
        return tuple(well_formed(each) for each in stops if each)


def read(data: bytes) -> tuple[ChatRequest, Writer]:
    """Returns the request in a body and the writer of its results, or raises a `Refusal`."""
    body = read_body(_ChatBody, data)
    tools, tool_choice = _tools_and_choice(body)
    form = body.response_format
    shared = body.shared_fields(
        tools=tools,
        tool_choice=tool_choice,
        reply_type=ReplyType.model_construct(type=form.type, **dict(form.json_schema)),
        schema_field="response_format",
        effort=body.reasoning_effort,
        verbosity=body.verbosity,
    )
    request = ChatRequest(
        messages=_plain_messages(body.messages),
        messages_field="messages",
        parallel_calls=body.parallel_tool_calls and not body.functions,
        n=body.n,
        stop=body.stop,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        logprobs=body.logprobs,
        settings=body.settings_among(_SETTINGS),
        **shared,
    )
    return request, _ChatWriter(body)


def _tools_and_choice(body: _ChatBody) -> tuple[list[Any], Any]:
    if not body.functions:
        if body.function_call != "auto":
            raise bad_field("function_call", "goes with functions; for tools, use tool_choice")
        return body.tools, body.tool_choice
    if body.tools or body.tool_choice != "auto":
        raise bad_field("functions", "cannot be given together with tools or tool_choice")
    tools = [{"type": "function", "function": function} for function in body.functions]
    choice = body.function_call
    return tools, {"type": "function", "function": choice} if isinstance(choice, dict) else choice


def _plain_messages(messages: list[Any]) -> list[ChatMessage]:
    if not messages:
        raise bad_field("messages", "needs at least one message")
    plain = []
    for index, message in enumerate(messages):
        if isinstance(message, dict) and message.get("role") == "function":
            message = message | {"role": "tool"}
        try:
            plain.append(plain_message(message))
        except BadMessage as error:
            raise Refusal(400, f"messages[{index}]: {error}", f"messages[{index}]") from error
    return plain


class _ChatWriter:
    """Writes a chat completion, or the chunks of its stream."""

    def __init__(self, body: _ChatBody) -> None:
        self._include_usage = body.stream_options.include_usage
        self._calls_field = "function_call" if body.functions else "tool_calls"
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": body.model,
        }
        self._sent: dict[int, dict[str, str]] = {}
        self._logprobs_sent = [0] * body.n

    def whole(self, completion: Completion) -> dict[str, Any]:
        choices = []
        for index, reply in enumerate(completion.messages):
            message = assistant_message(reply["content"], reply.get("reasoning_content", ""))
            if calls := calls_as_sent(reply):
                message |= {"content": reply["content"] or None, **self._calling(calls)}
            reason = self._finish_reason(completion, index)
            logprobs = self._new_logprobs(completion, index)
            choices.append(_choice(index, reason, logprobs, message=_with_both_names(message)))
        usage = _usage(completion)
        return {**self._head, "object": "chat.completion", "choices": choices, "usage": usage}

    def events(self, result: Result) -> list[dict[str, str]]:
        if isinstance(result, Refusal):
            return [{"data": json.dumps(result.body)}]
        events = [{"data": json.dumps(chunk)} for chunk in self._chunks(result)]
        return [*events, {"data": "[DONE]"}] if isinstance(result, Completion) else events

    def _chunks(self, result: Progress | Completion) -> list[dict[str, Any]]:
        head, chunks = {**self._head, "object": "chat.completion.chunk"}, []
        for index, message in enumerate(result.messages):
            choices = [
                _choice(index, None, self._new_logprobs(result, index), delta=delta)
                for delta in self._deltas(index, message)
            ]
            if isinstance(result, Completion):
                reason = self._finish_reason(result, index)
                choices.append(_choice(index, reason, self._new_logprobs(result, index), delta={}))
            chunks += [{**head, "choices": [choice]} for choice in choices]
        if isinstance(result, Completion) and self._include_usage:
            chunks.append({**head, "choices": [], "usage": _usage(result)})
        return chunks

    def _deltas(self, index: int, message: ChatMessage) -> list[dict[str, Any]]:
        """Returns what is new in a reply: its thinking, its text and each call in a delta apart.

        Many clients take a delta for one of those kinds, and would lose whatever else it held.
        """
        deltas: list[dict[str, Any]] = []
        is_first, sent = index not in self._sent, self._sent.setdefault(index, {})
        # A late closing tag can turn text that was sent into thinking. The new text follows it.
        for field in ("reasoning_content", "content"):
            if added := message.get(field, "").removeprefix(sent.get(field, "")):
                deltas.append(_with_both_names({field: added}))
                sent[field] = message[field]
        for place, call in enumerate(calls_as_sent(message)):
            deltas.append(self._calling([{"index": place, **call}]))
        if is_first and deltas and "content" in deltas[0]:
            deltas[0] = assistant_message(deltas[0]["content"])
        elif is_first:
            deltas.insert(0, assistant_message(""))
        return deltas

    def _calling(self, calls: list[dict[str, Any]]) -> dict[str, Any]:
        is_single = self._calls_field == "function_call"
        return {self._calls_field: calls[0]["function"] if is_single else calls}

    def _finish_reason(self, completion: Completion, index: int) -> str:
        if completion.is_truncated(index):
            return "length"
        return self._calls_field if "tool_calls" in completion.messages[index] else "stop"

    def _new_logprobs(self, result: Progress | Completion, index: int) -> Logprobs:
        """Returns a reply's log-probs that have not been sent, and counts them as sent."""
        new = result.logprobs[index][self._logprobs_sent[index] :] if result.logprobs else ()
        self._logprobs_sent[index] += len(new)
        return new


def _with_both_names(message: dict[str, Any]) -> dict[str, Any]:
    """Returns a message or a delta with its thinking as `reasoning` too, which is vLLM's name."""
    thinking = message.get("reasoning_content")
    return message | {"reasoning": thinking} if thinking else message


def _choice(index: int, reason: str | None, logprobs: Logprobs, **content: Any) -> dict[str, Any]:
    listed = {"content": logprobs, "refusal": None} if logprobs else None
    return {"index": index, **content, "finish_reason": reason, "logprobs": listed}


def _usage(completion: Completion) -> dict[str, Any]:
    return {
        "prompt_tokens": completion.prompt_tokens,
        "completion_tokens": completion.completion_tokens,
        "total_tokens": completion.prompt_tokens + completion.completion_tokens,
        "completion_tokens_details": {"reasoning_tokens": completion.reasoning_tokens},
    }
