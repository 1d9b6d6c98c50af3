"""What answers a request, whichever API it came by."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from marsjax.core.agents.turns import Turn
from marsjax.server.requests import ChatMessage, Refusal

Logprobs = Sequence[dict[str, Any]]
"""Each sampled token of a reply with its log-prob, in the form that both APIs send."""


class Progress(NamedTuple):
    """The part of each reply that is certain so far, for a stream."""

    messages: list[ChatMessage]
    logprobs: Sequence[Logprobs] = ()
    """Empty unless the request asks for them."""


class Completion(NamedTuple):
    """The whole replies, and their cost in tokens."""

    messages: list[ChatMessage]
    prompt_tokens: int
    completion_tokens: int
    turns: Sequence[Turn] = ()
    """The turn behind each message. A whole system's answer has none."""
    is_cut_off: bool = False
    """Whether a whole system has no answer because its last reply was truncated."""
    reasoning_tokens: int = 0
    """How many of the completion's tokens are thinking."""
    logprobs: Sequence[Logprobs] = ()
    """Empty unless the request asks for them."""

    def is_truncated(self, index: int) -> bool:
        """Returns whether one of the replies ran out of tokens."""
        return self.is_cut_off or bool(self.turns and self.turns[index].truncated)


Result = Progress | Completion | Refusal
Send = Callable[[Result], None]
"""Hands a result to a request's connection, from any thread. It never blocks or fails."""


class Writer(Protocol):
    """Writes one request's results as an API's JSON. For a stream, it knows what has been sent."""

    def whole(self, completion: Completion) -> dict[str, Any]:
        """Returns the body of a response that is not streamed."""

    def events(self, result: Result) -> list[dict[str, str]]:
        """Returns the `data`, and any `event` name, of each event that brings a stream this far."""


def assistant_message(content: str, thinking: str = "", calls: Sequence[Any] = ()) -> ChatMessage:
    """Returns a reply as a message, which has thinking and tool calls only if there are any."""
    message: ChatMessage = {"role": "assistant", "content": content}
    if thinking:
        message["reasoning_content"] = thinking
    if calls:
        message["tool_calls"] = list(calls)
    return message


def calls_as_sent(message: ChatMessage) -> list[dict[str, Any]]:
    """Returns a message's tool calls, with their arguments as JSON text."""
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return calls
