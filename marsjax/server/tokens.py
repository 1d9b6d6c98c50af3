"""What a client is told of a reply's tokens: their log-probs, and how many are thinking."""

import bisect
from collections.abc import Sequence
from typing import Any

from marsjax.core.agents.chat import Chat
from marsjax.core.agents.turns import Turn
from marsjax.core.records import Reply
from marsjax.server.replies import Logprobs

_MOST_TOKENS_OF_A_CHARACTER = 4


class LogprobReader:
    """Lists a growing reply's tokens with their log-probs, and decodes each only when it is new.

    A character that spans several tokens is given as the text of the last of them.
    """

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._listed: list[dict[str, Any]] = []
        # Tokens are decoded behind the last whole text, since one alone may lose its space.
        self._context = slice(0, 0)

    def read(self, reply: Reply) -> Logprobs:
        """Returns the tokens whose log-probs have arrived."""
        for index in range(len(self._listed), len(reply.logprobs)):
            text = self._text_completed_by(reply.tokens, index)
            entry = {"token": text, "bytes": list(text.encode()), "top_logprobs": []}
            self._listed.append(entry | {"logprob": reply.logprobs[index]})
        return self._listed.copy()

    def _text_completed_by(self, tokens: Sequence[int], index: int) -> str:
        before = self._chat.decode(tokens[self._context])
        text = self._chat.decode(tokens[self._context.start : index + 1])[len(before) :]
        pending = slice(self._context.stop, index + 1)
        if text.endswith("\ufffd") and len(tokens[pending]) < _MOST_TOKENS_OF_A_CHARACTER:
            return ""
        self._context = pending
        return text


def count_thinking(turn: Turn, chat: Chat) -> int:
    """Returns how many of a turn's tokens are its thinking, with the tags."""
    if not turn.thinking:
        return 0
    tokens = turn.reply.tokens

    def closing_tags(length: int) -> int:
        return chat.decode(tokens[:length]).count(chat.format.think_close)

    total = closing_tags(len(tokens))
    if not total:  # it never ended, or else an endpoint thought it, whose tags are not known
        return 0 if turn.text else len(tokens)
    return bisect.bisect_left(range(len(tokens)), total, key=closing_tags)
