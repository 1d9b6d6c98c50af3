"""Turns the items of the Responses API into chat messages."""

from collections.abc import Mapping, Sequence
from typing import Any

from marsjax.core.agents.messages import BadMessage, plain_message
from marsjax.server.requests import ChatMessage


def item_as_message(item: Any) -> ChatMessage:
    """Returns an item as a message, which may be only a part of a reply, or raises `BadMessage`."""
    if not isinstance(item, Mapping):
        raise BadMessage(f"an item is a JSON object, not {item!r:.60}")
    kind = item.get("type") or "message"
    if kind == "message":
        return plain_message(item)
    if kind == "function_call":
        function = {"name": item.get("name"), "arguments": item.get("arguments")}
        call = {"id": item.get("call_id"), "function": function}
        return plain_message({"role": "assistant", "tool_calls": [call]})
    if kind == "function_call_output":
        result = {"content": item.get("output"), "tool_call_id": item.get("call_id")}
        return plain_message({"role": "tool", **result})
    if kind == "reasoning":
        parts = item.get("content") or item.get("summary") or []
        return plain_message({"role": "assistant", "reasoning_content": _text_in(parts)})
    raise BadMessage(f"an item of type {kind!r:.60} is not supported")


def joined_replies(parts: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Returns messages in which each reply's thinking, text and calls are one message."""
    runs: list[list[ChatMessage]] = []
    has_text = has_calls = False
    for part in parts:
        is_reply = part["role"] == "assistant"
        follows_reply = bool(runs) and runs[-1][0]["role"] == "assistant"
        # Thinking comes first in a reply, and a reply has one text.
        is_another = ("reasoning_content" in part and (has_text or has_calls)) or (
            has_text and bool(part["content"])
        )
        if is_another or not (is_reply and follows_reply):
            runs.append([])
            has_text = has_calls = False
        runs[-1].append(part)
        has_text, has_calls = has_text or bool(part["content"]), has_calls or "tool_calls" in part
    return [_joined(run) for run in runs]


def _joined(parts: Sequence[ChatMessage]) -> ChatMessage:
    message = parts[0] | {"content": "".join(part["content"] for part in parts)}
    if thinking := "".join(part.get("reasoning_content", "") for part in parts):
        message["reasoning_content"] = thinking
    if calls := [call for part in parts for call in part.get("tool_calls", ())]:
        message["tool_calls"] = calls
    return message


def _text_in(parts: Any) -> str:
    if not (isinstance(parts, list) and all(isinstance(part, Mapping) for part in parts)):
        raise BadMessage(f"a reasoning item's text is a list of parts, not {parts!r:.60}")
    return "\n".join(str(part.get("text") or "") for part in parts)
