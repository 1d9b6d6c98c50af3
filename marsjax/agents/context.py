"""All that a system may do: sample, call tools, draw random numbers, and emit groups."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from marsjax.agents.chat import Chat
from marsjax.agents.groups import Group
from marsjax.agents.turns import Message, Role, Turn, conversation, turn_id, turn_record
from marsjax.errors import Outage, PromptTooLong, require
from marsjax.records import Reply, Request, Task
from marsjax.rollout.calls import Call
from marsjax.rollout.episode import Episode
from marsjax.services.endpoint import Endpoint

Grader = Callable[[str, tuple[str, ...]], float]
"""(a reply's text, the accepted answers) -> a reward; True is 1 and False is 0."""
Listener = Callable[[int, dict[str, Any]], None]
"""Hears a task's serial number, and each turn, source, outage or refused prompt as it comes."""


@dataclasses.dataclass(frozen=True)
class Stage:
    """What all the tasks of one training run, or of one evaluation, have in common."""

    chat: Chat
    seed: str
    longest: int
    """The most tokens, prompt and reply together, that the engine was built for."""
    sampling: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """Replaces every role's own settings, as in an evaluation."""
    endpoints: Mapping[str, Endpoint] = dataclasses.field(default_factory=dict)
    """The roles that other models play."""
    listener: Listener | None = None


class Context:
    """One task's handle on the engine. marsjax makes it, and hands it to the system."""

    def __init__(self, episode: Episode, stage: Stage) -> None:
        self._episode = episode
        self._stage = stage
        self._rng = np.random.default_rng(self._seed("rng"))

    async def generate(
        self,
        role: Role,
        messages: Sequence[Message],
        *,
        n: int = 1,
        opening: str = "",
        parent: Turn | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> list[Turn]:
        """Samples `n` replies to one prompt, each of which starts with `opening`.

        `parent` is the turn that this prompt was made from, for the rollout logs. `tools` are
        JSON schemas for the chat template; a turn that is continued has its own already.
        Raises `PromptTooLong` if the prompt is over the role's limit.
        """
        if n < 1 or not messages or isinstance(messages, str):
            raise ValueError("generate needs a list of messages, and n of at least 1")
        require(
            role.max_prompt_tokens + role.max_tokens <= self._stage.longest,
            f"role {role.name!r} allows more than the {self._stage.longest} tokens that the "
            "system's own roles do; make it a field of the system",
        )
        history = _with_history(tuple(messages))
        prompt = self._stage.chat.encode(history, opening, tools)
        if len(prompt) > role.max_prompt_tokens:
            self._episode.counts[f"prompts_too_long/{role.name}"] += 1
            self._tell(kind="too_long", role=role.name, tokens=len(prompt))
            raise PromptTooLong(
                f"a {role.name} prompt of {len(prompt)} tokens is over {role.max_prompt_tokens}"
            )
        number = self._episode.next_number
        settings: dict[str, Any] = {
            "temperature": role.temperature,
            "top_p": role.top_p,
            "top_k": role.top_k,
            "stop": role.stop,
            **self._stage.sampling,
        }
        key = self._episode.serial, number
        request = Request(
            key, role.name, prompt, n, self._seed(number), role.max_tokens, **settings
        )
        if endpoint := self._stage.endpoints.get(role.name):
            require(not tools, f"{role.name} has tool schemas, which an endpoint cannot be given")
            said = await self._from_endpoint(endpoint, request, history, opening)
        else:
            replies = await self._episode.wait_for(request)
            said = [(reply, *self._stage.chat.read(reply.tokens, opening)) for reply in replies]
        turns = [
            Turn(text, thinking, request, reply, member, history, parent)
            for member, (reply, thinking, text) in enumerate(said)
        ]
        self._episode.unemitted[number] = min(turn._reply.versions[0] for turn in turns)
        for turn in turns if self._stage.listener else ():
            self._tell(**_event(turn, self._stage.chat))
        return turns

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs a blocking function on a thread, while decoding goes on.

        Its result must be plain data, and comes back as JSON would give it. If it raises `Outage`,
        `ConnectionError` or `TimeoutError`, this raises `Outage`. Any other error stops the run.
        A resumed task gets the result without the call, so rely on no change to `args`.
        """
        outcome = await self._episode.wait_for(Call(function, args, kwargs))
        if "outage" in outcome:
            self._episode.counts["outages"] += 1
            self._tell(kind="outage", error=outcome["outage"])
            raise Outage(outcome["outage"])
        return json.loads(outcome["value"])

    async def grade(self, grader: Grader, reply: Turn | str, task: Task) -> float | None:
        """The reward for a text or a turn's: 0 if it is empty or truncated, None on an outage."""
        text = reply if isinstance(reply, str) else "" if reply.truncated else reply.text
        if not text:
            return 0.0
        try:
            reward = await self.call(grader, text, task.answers)
        except Outage:
            return None
        require(
            reward is None or (isinstance(reward, int | float) and math.isfinite(reward)),
            f"a grader must return a finite number or a bool, not {reward!r:.100}",
        )
        return None if reward is None else float(reward)

    def count_tokens(self, messages: Sequence[Message]) -> int:
        """The length of the prompt that `generate` would make of `messages`."""
        return len(self._stage.chat.encode(_with_history(tuple(messages))))

    def tool_format(self, role: Role) -> str | None:
        """The name "qwen" if the role's template asks for calls as JSON in <tool_call> tags."""
        return None if role.name in self._stage.endpoints else self._stage.chat.tool_format

    def cite(self, title: str, source: str = "") -> None:
        """Names something that the task has read, for `marsjax ask` and the transcripts."""
        self._tell(kind="source", title=str(title), source=str(source))

    def count(self, name: str, amount: int = 1) -> None:
        """Adds to `count/<name>` in the next update's row of metrics."""
        self._episode.counts[f"count/{name}"] += amount

    def emit(self, group: Group) -> None:
        """Hands a group to the trainer at once. The rest of the task goes on."""
        if not isinstance(group, Group):
            raise TypeError(f"emit takes a Group, from Group.score; got {type(group).__name__}")
        self._episode.groups.append(group)
        for turn in group.turns:
            for each in conversation(turn):
                self._episode.unemitted.pop(each._request.key[1], None)

    def rng(self) -> np.random.Generator:
        """This task's generator. A system that draws from any other cannot be resumed."""
        return self._rng

    async def _from_endpoint(
        self, endpoint: Endpoint, request: Request, history: Sequence[Message], opening: str
    ) -> list[tuple[Reply, str, str]]:
        """Its replies get this model's tokens, so that they can be counted and continued."""
        messages = [
            {"role": "assistant", "content": m.text} if isinstance(m, Turn) else m for m in history
        ]
        seeds = [(request.seed + member) % 2**31 for member in range(request.n)]
        sampling = {name: getattr(request, name) for name in ("max_tokens", "temperature", "top_p")}
        said = []
        for reply in await self.call(endpoint, messages, opening, seeds, sampling, request.stop):
            thinking, text = reply["thinking"], reply["text"]
            tokens = self._stage.chat.reply_ids(f"{thinking}\n{text.removeprefix(opening)}".strip())
            zeros = [0] * len(tokens)
            said.append((Reply(tokens, [*zeros], zeros, reply["finish"]), thinking, text))
        return said

    def _tell(self, **event: Any) -> None:
        if self._stage.listener:
            self._stage.listener(self._episode.serial, event)

    def _seed(self, purpose: int | str) -> int:
        name = f"{self._stage.seed}/{self._episode.serial}/{purpose}".encode()
        return int.from_bytes(hashlib.blake2b(name, digest_size=8).digest())


def _event(turn: Turn, chat: Chat) -> dict[str, Any]:
    """Its prompt leaves out the conversation that it continues."""
    earlier = conversation(turn)[-2:-1]
    known = sum(len(each._request.prompt) + len(each.tokens) for each in earlier)
    return {
        "kind": "turn",
        "role": turn.role,
        "continues": turn_id(earlier[0]) if earlier else None,
        "prompt": chat.decode(turn._request.prompt[known:]),
        **turn_record(turn),
    }


def _with_history(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """A turn brings its own history, which the messages before it may repeat or leave out."""
    for index, message in reversed(list(enumerate(messages))):
        if isinstance(message, Turn):
            if index and _with_history(messages[:index]) != message._messages:
                raise ValueError(
                    "the messages before a Turn must be those that it answered; to quote it in "
                    "another conversation, use its text"
                )
            return (*message._messages, *messages[index:])
    return tuple(dict(m) if isinstance(m, Mapping) else m for m in messages)
