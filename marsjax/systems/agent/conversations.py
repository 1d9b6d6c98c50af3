"""Joins an agent's calls into conversations to train on.

An agent sends text, and encoding a reply's text again need not give the tokens that were sampled.
So a call whose messages go on from an earlier reply is given that reply's own tokens.
"""

import dataclasses
import operator
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from marsjax.core.agents.turns import Turn
from marsjax.server.answering import Earlier
from marsjax.server.replies import Completion
from marsjax.server.requests import ChatRequest

_Answer = Callable[[Earlier | None], Awaitable[Completion]]


@dataclasses.dataclass(eq=False)
class _Conversation:
    """A chat as the agent knows it, which ends with a reply, and that reply's turn."""

    keys: list[Any]
    """The `_comparison_key` of each message."""
    thoughts: list[str]
    """Each message's thinking, which an agent need not send back."""
    settings: tuple[Any, ...]
    turn: Turn
    can_go_on: bool
    is_taken: bool = False
    """Whether a call that is being answered goes on from it."""


class Conversations:
    """One role's conversations in one rollout. Each sampled turn is in exactly one of them."""

    def __init__(self, join_calls: bool, end_of_tool_call: str) -> None:
        self._join_calls = join_calls
        self._end_of_tool_call = end_of_tool_call
        self._all: list[_Conversation] = []

    @property
    def last_turns(self) -> list[Turn]:
        """Each conversation's last turn, which stands for all of it."""
        return [each.turn for each in self._all]

    async def add(self, request: ChatRequest, answer: _Answer) -> Completion:
        """Answers a request, from the turn that it goes on from if any, and records the replies."""
        asked = [_comparison_key(message) for message in request.messages]
        found = self._longest_start_of(request, asked)
        if found is None:
            completion = await answer(None)
        else:
            found.is_taken = True
            try:
                completion = await answer(Earlier(found.turn, len(found.keys)))
            finally:
                found.is_taken = False
            self._all.remove(found)
        sent_thoughts = _thoughts(request)[len(found.keys) if found else 0 :]
        for turn, message in zip(completion.turns, completion.messages, strict=True):
            # The agent never saw the stop string, so its next prompt must not hold those tokens.
            was_cut = turn.finish == "stop" and not turn.text.endswith(self._end_of_tool_call)
            keys = [*asked, _comparison_key(message)]
            thoughts = [*(found.thoughts if found else ()), *sent_thoughts, turn.thinking]
            self._all.append(_Conversation(keys, thoughts, _settings(request), turn, not was_cut))
        return completion

    def _longest_start_of(self, request: ChatRequest, keys: list[Any]) -> _Conversation | None:
        # Each of several replies would train the earlier turn again.
        if request.n > 1 or not self._join_calls:
            return None
        before_last, settings = keys[:-1], _settings(request)
        starts = [
            each
            for each in self._all
            if each.can_go_on
            and not each.is_taken
            and each.settings == settings
            and each.keys == before_last[: len(each.keys)]
        ]
        thoughts = _thoughts(request)

        def closeness(each: _Conversation) -> tuple[int, int]:
            """Replies that say the same, as those of a vote do, differ in their thinking."""
            return len(each.keys), sum(map(operator.eq, each.thoughts, thoughts))

        return max(starts, key=closeness, default=None)


def _settings(request: ChatRequest) -> tuple[Any, ...]:
    """Returns what may stand at a prompt's start, and so cannot change in a call that goes on."""
    return request.tools, request.guidance, request.thinking


def _thoughts(request: ChatRequest) -> list[str]:
    return [message.get("reasoning_content", "") for message in request.messages]


def _comparison_key(message: Mapping[str, Any]) -> tuple[str, str, list[Any]]:
    """Returns what a message says, without the ids and spaces that a client may change."""
    content = message["content"].strip() if message["role"] == "assistant" else message["content"]
    return message["role"], content, [call["function"] for call in message.get("tool_calls", ())]
