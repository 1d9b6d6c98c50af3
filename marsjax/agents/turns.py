"""Who speaks, and what was said."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from marsjax.options import Options, option
from marsjax.records import Reply, Request, Sample


@dataclasses.dataclass(frozen=True)
class Role(Options):
    """A name and its sampling settings. As a field of a system, each setting becomes a flag."""

    name: str
    _: dataclasses.KW_ONLY
    max_prompt_tokens: int = option(2048, "A longer prompt is skipped and counted.", minimum=1)
    max_tokens: int = option(1024, "A reply that reaches this length is truncated.", minimum=1)
    temperature: float = option(1.0, "0 takes the likeliest token.", minimum=0)
    top_p: float = option(
        1.0, "Sample from the likeliest tokens with this mass.", above=0, maximum=1
    )
    top_k: int = option(0, "Sample from this many tokens; 0 is all.", minimum=0, maximum=2**31 - 1)
    stop: tuple[str, ...] = option((), "A reply ends with the token that completes one of these.")


@dataclasses.dataclass(frozen=True, eq=False)
class Turn:
    """One reply. Put back into `messages`, it continues its exact token ids."""

    text: str
    """What the role said, from its prefilled opening on, less any thinking."""
    thinking: str
    _request: Request = dataclasses.field(repr=False)
    _reply: Reply = dataclasses.field(repr=False)
    _member: int = dataclasses.field(repr=False)
    _messages: tuple["Message", ...] = dataclasses.field(repr=False)
    _parent: "Turn | None" = dataclasses.field(repr=False)

    @property
    def role(self) -> str:
        return self._request.role

    @property
    def truncated(self) -> bool:
        """Whether the reply reached its role's `max_tokens` without ending."""
        return self._reply.finish == "length"

    @property
    def tokens(self) -> tuple[int, ...]:
        """The sampled ids, with the end token."""
        return tuple(self._reply.tokens)


Message = Mapping[str, str] | Turn
"""`{"role": "system" | "user" | "assistant" | "tool", "content": text}`, or an earlier turn."""


def conversation(turn: Turn) -> list[Turn]:
    """The turns whose tokens `turn` continues, oldest first, and then itself."""
    earlier = [message for message in turn._messages if isinstance(message, Turn)]
    return [*earlier, turn]


def turn_id(turn: Turn) -> str:
    return "/".join(map(str, (*turn._request.key, turn._member)))


def turn_record(turn: Turn) -> dict[str, Any]:
    """What logs and transcripts hold of every turn."""
    return {
        "id": turn_id(turn),
        "parent": turn._parent and turn_id(turn._parent),
        "thinking": turn.thinking,
        "text": turn.text,
        "tokens": len(turn.tokens),
        "truncated": turn.truncated,
    }


def to_sample(turn: Turn, reward: float, advantage: float) -> Sample:
    """The whole conversation, with loss on every token that `turn`'s role sampled in it."""
    own = [(t._request, t._reply) for t in conversation(turn) if t.role == turn.role]
    routes = tuple(route for _, reply in own for route in reply.routes)
    return Sample(
        role=turn.role,
        tokens=np.array([*turn._request.prompt, *turn.tokens]),
        sampled=np.concatenate([len(q.prompt) + np.arange(len(r.tokens)) for q, r in own]),
        logprobs=np.concatenate([reply.logprobs for _, reply in own]),
        versions=np.concatenate([reply.versions for _, reply in own]),
        temperatures=np.concatenate([np.full(len(r.tokens), q.temperature) for q, r in own]),
        reward=reward,
        advantage=advantage,
        # A run that was resumed with --replay_routing changed has routes for some tokens only.
        routes=routes if len(routes) == sum(len(reply.tokens) for _, reply in own) else (),
    )
