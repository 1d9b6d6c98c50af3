"""Roles and their turns, and the record that the logs keep of a turn."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from marsjax.core.records import Finish, Reply, Request
from marsjax.options import Options, option


@dataclasses.dataclass(frozen=True)
class Role(Options):
    """A name and its sampling settings. As a field of a system, each setting becomes a flag."""

    name: str
    _: dataclasses.KW_ONLY
    max_prompt_tokens: int = option(
        2048, "The maximum length of a prompt. A longer one is skipped and counted.", minimum=1
    )
    max_tokens: int = option(
        1024, "The maximum length of a reply. One that reaches it is truncated.", minimum=1
    )
    temperature: float = option(1.0, "The sampling temperature; 0 decodes greedily.", minimum=0)
    top_p: float = option(
        1.0, "Sample from the likeliest tokens that add up to this probability.", above=0, maximum=1
    )
    top_k: int = option(
        0, "Sample from this many of the likeliest tokens; 0 is all.", minimum=0, maximum=2**31 - 1
    )
    stop: tuple[str, ...] = option(
        (),
        "Stop strings. A reply ends with the token that completes one of them, after any thinking.",
    )
    thinking: bool = option(True, "Let the model think, if its chat template supports that.")


class TurnRecord(TypedDict):
    """A turn as JSON data, which rollout logs, transcripts and checkpoints all store as it is.

    These keys are stored names, so none may be renamed. A key that is added will be missing from
    the records that were stored before.
    """

    id: str
    parent: str | None
    """The id of the turn that its prompt was made from."""
    role: str
    thinking: str
    text: str
    tokens: int
    truncated: bool

    # A turn has the rest once it is in a scored group.
    reward: NotRequired[float | None]
    advantage: NotRequired[float]
    correct: NotRequired[bool]
    unparsed: NotRequired[bool]
    masked: NotRequired[bool]
    """True if it counts in its group's statistics and carries no loss."""
    prompt: NotRequired[int]
    """The index of its prompt among the group's prompts."""
    earlier: NotRequired[list["TurnRecord"]]
    """The turns whose conversation it continues, oldest first, back to any that `follows` names."""
    follows: NotRequired[str]
    """The id of its conversation's previous turn in the same group. Its prompt starts after it."""
    episode: NotRequired[int]
    """The index of its episode in the group. Its `reward` is then that of the whole episode."""
    turn_reward: NotRequired[float | None]
    """What it earned by itself."""
    versions: NotRequired[list[int]]
    """The policy versions that sampled its conversation's first and last tokens."""


@dataclasses.dataclass(frozen=True, eq=False)
class Turn:
    """One reply. Put it into the `messages` of a later prompt to continue its exact token ids."""

    text: str
    """What the role said, including its prefilled opening and excluding any thinking."""
    thinking: str
    request: Request = dataclasses.field(repr=False)
    """The sampler's request, which the turns of one `generate` call share."""
    reply: Reply = dataclasses.field(repr=False)
    index: int = dataclasses.field(repr=False)
    """Its position among the request's replies."""
    history: tuple["Message", ...] = dataclasses.field(repr=False)
    """The messages that it answered."""
    parent: "Turn | None" = dataclasses.field(repr=False)
    tools: Sequence[Mapping[str, Any]] = dataclasses.field(default=(), repr=False)

    @property
    def id(self) -> str:
        """`<task id>/<request id>/<index>`, which is unique in a run."""
        task_id, request_id = self.request.key
        return f"{task_id}/{request_id}/{self.index}"

    @property
    def role(self) -> str:
        """The name of the role that spoke."""
        return self.request.role

    @property
    def finish(self) -> Finish | None:
        """Why the reply ended: "end" for an end token, "stop" for a stop string, or "length"."""
        return self.reply.finish

    @property
    def truncated(self) -> bool:
        """Whether the reply was cut off: by its role's `max_tokens`, or short of its schema."""
        return self.reply.finish == "length"

    @property
    def tokens(self) -> tuple[int, ...]:
        """The sampled token ids, including the end token."""
        return tuple(self.reply.tokens)

    @property
    def prompt_tokens(self) -> int:
        """The length of its prompt, including any turns that it continues."""
        return len(self.request.prompt)

    @property
    def conversation(self) -> list["Turn"]:
        """The turns whose tokens it continues, oldest first, and then itself."""
        return [*(message for message in self.history if isinstance(message, Turn)), self]

    def record(self) -> TurnRecord:
        """Returns what the logs keep of this turn."""
        return TurnRecord(
            id=self.id,
            parent=self.parent.id if self.parent else None,
            role=self.role,
            thinking=self.thinking,
            text=self.text,
            tokens=len(self.reply.tokens),
            truncated=self.truncated,
        )


Message = Mapping[str, Any] | Turn
"""A message in OpenAI's form, such as `{"role": "user", "content": text}`, or a turn."""


def own_turns(turn: Turn) -> list[Turn]:
    """Returns the turns of `turn`'s role in its conversation, which can be trained with it."""
    return [each for each in turn.conversation if each.role == turn.role]
