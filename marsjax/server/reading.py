"""Reads sampled replies as the client is to see them, while they grow and once they have ended."""

import hashlib
import json
from collections.abc import Sequence

from marsjax.core.agents.chat import Chat
from marsjax.core.agents.reply_format import ReplyFormat
from marsjax.core.agents.turns import Turn
from marsjax.core.records import Reply
from marsjax.server.replies import Completion, Logprobs, Progress, assistant_message
from marsjax.server.requests import ChatMessage, ChatRequest
from marsjax.server.tokens import LogprobReader, count_thinking


class ReplyReader:
    """Turns one request's replies into messages, without stop strings and with calls parsed."""

    def __init__(
        self,
        request: ChatRequest,
        chat: Chat,
        call_format: ReplyFormat,
        lead: str,
        stops: Sequence[str],
    ) -> None:
        """`lead` is what the template writes just before each reply."""
        self._request = request
        self._chat = chat
        self._call_format = call_format
        self._lead = lead
        self._stops = stops
        self._logprobs = [LogprobReader(chat) for _ in range(request.n)]
        self._tokens_seen = 0

    def progress(self, replies: Sequence[Reply]) -> Progress | None:
        """Returns the part of each reply that later tokens cannot change, or None if none grew."""
        tokens = sum(len(reply.tokens) for reply in replies)
        if tokens <= self._tokens_seen:
            return None
        self._tokens_seen = tokens
        return Progress([self._certain(reply) for reply in replies], self._logprobs_of(replies))

    def completion(self, turns: Sequence[Turn]) -> Completion:
        """Returns the whole replies."""
        return Completion(
            [self._message_of(turn) for turn in turns],
            turns[0].prompt_tokens,
            sum(len(turn.reply.tokens) for turn in turns),
            turns,
            reasoning_tokens=sum(count_thinking(turn, self._chat) for turn in turns),
            logprobs=self._logprobs_of([turn.reply for turn in turns]),
        )

    def _message_of(self, turn: Turn) -> ChatMessage:
        request, text = self._request, turn.text
        if turn.finish == "stop":
            text = self._before_stop(text, turn.reply)
        names = request.callable_names if self._may_have_calls(text) else []
        content, functions = self._call_format.read_calls(text, names, request.tools)
        calls = []
        for index, function in enumerate(functions if request.parallel_calls else functions[:1]):
            # The id is not random, since a template may put it in a prompt, and runs should repeat.
            named = json.dumps([turn.id, len(request.messages), index, function]).encode()
            call_id = f"call_{hashlib.blake2b(named, digest_size=12).hexdigest()}"
            calls.append({"id": call_id, "type": "function", "function": function})
        return assistant_message(content, turn.thinking, calls)

    def _certain(self, reply: Reply) -> ChatMessage:
        thinking, text = self._chat.read(reply.tokens, "", self._lead)
        if reply.finish == "stop":  # and another of the request's replies goes on
            text = self._before_stop(text, reply)
        tags = self._chat.format.think_open, self._chat.format.think_close
        markers = [*tags, *(stop.strip() for stop in self._stops if stop.strip())]
        if self._may_have_calls(text):
            text = text.partition(self._call_format.call_open)[0]
            markers.append(self._call_format.call_open)
        text, thinking = _without_start_of(markers, text), _without_start_of(tags, thinking)
        return assistant_message(text, thinking)

    def _may_have_calls(self, text: str) -> bool:
        """Returns whether call markup in a text counts. In JSON it is only a part of a string."""
        if self._request.schema is not None:
            call_open = self._call_format.call_open
            if not call_open.startswith(text.lstrip()[: len(call_open)]):
                return False
        return bool(self._request.callable_tools)

    def _before_stop(self, text: str, reply: Reply) -> str:
        """Returns a text up to its stop string, which may have lost its outer spaces there."""
        sampled = self._chat.decode(reply.tokens).rpartition(self._chat.format.think_close)[2]
        for stop in self._stops:
            if stop in text:
                text = text.partition(stop)[0]
            elif stop in sampled and stop.strip() and stop.strip() in text:
                text = text.rpartition(stop.strip())[0]
        return text

    def _logprobs_of(self, replies: Sequence[Reply]) -> list[Logprobs]:
        if not self._request.logprobs:
            return []
        return [reader.read(reply) for reader, reply in zip(self._logprobs, replies, strict=True)]


def _without_start_of(markers: Sequence[str], text: str) -> str:
    """Returns a text without an ending that may yet become a marker, or a whole character."""
    text = text.rstrip("\ufffd").rstrip()
    for length in range(min(len(text), max(map(len, markers))), 0, -1):
        if any(marker.startswith(text[-length:]) for marker in markers):
            return text[:-length].rstrip()
    return text
