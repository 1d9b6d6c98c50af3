"""All that a system may do: sample, call tools, draw random numbers, and emit groups."""

import concurrent.futures
import contextlib
import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from marsjax.core.agents.chat import Chat, OverLimit
from marsjax.core.agents.failures import FAILURES_BEFORE_A_STOP, Attempt, Tried
from marsjax.core.agents.grading import Grader, grader_arguments
from marsjax.core.agents.grammar import AllowedCalls, Schema, Structure
from marsjax.core.agents.groups import Group
from marsjax.core.agents.messages import plain_message
from marsjax.core.agents.reply_format import ReplyFormat
from marsjax.core.agents.runtime import (
    Call,
    CallResult,
    Event,
    OnTokens,
    RolloutConfig,
    Runtime,
    Signal,
    add_to_mean,
)
from marsjax.core.agents.turns import Message, Role, Turn
from marsjax.core.records import Reply, Request, Task
from marsjax.errors import Outage, PromptTooLong, require
from marsjax.services.endpoint import Endpoint, sampling_fields

_SAMPLING = {"temperature", "top_p", "top_k"}
_MEND_THE_FUNCTION = "Mend it, or have it return a result for a reply that it cannot use"


class Context:
    """One task's handle on the engine. marsjax makes it, and hands it to the system."""

    def __init__(self, runtime: Runtime, config: RolloutConfig) -> None:
        self._runtime = runtime
        self._config = config
        self._rng = np.random.default_rng(self.seed("rng"))
        self.prompt_tokens = 0
        """The total length of the prompts that this task has had answered."""
        self.sampled_tokens = 0
        """The total length of the replies that this task has been given."""
        self.last_truncated: Turn | None = None
        """The latest reply that this task has been given, if that was truncated."""

    async def generate(
        self,
        role: Role,
        messages: Sequence[Message],
        *,
        n: int = 1,
        opening: str = "",
        parent: Turn | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
        schema: Schema | None = None,
        calls: AllowedCalls | None = None,
        sampling: Mapping[str, Any] | None = None,
        seed: int | None = None,
        on_tokens: OnTokens | None = None,
    ) -> list[Turn]:
        """Samples `n` replies to one prompt, each of which starts with `opening`.

        `parent` is the turn that this prompt was made from, for the rollout logs. `tools` are
        JSON schemas for the chat template; a turn that is continued has its own already.
        With a `schema`, which is a JSON schema or a pydantic model, a reply's text is JSON that
        fits it, or else the reply is `truncated`. `calls` does the same for its tool calls.
        `sampling` sets `temperature`, `top_p` or `top_k` over both the role's and an evaluation's
        settings. `seed` replaces the seed that comes from the request's position in its task.
        `on_tokens` is shown the unfinished replies as they grow, and returns False to end them.
        Raises `PromptTooLong` if the prompt is over the role's limit.
        """
        if n < 1 or not messages or isinstance(messages, str):
            raise ValueError("generate needs a list of messages, and n of at least 1")
        if sampling:
            require(sampling.keys() <= _SAMPLING, f"sampling may set only {sorted(_SAMPLING)}")
            role = dataclasses.replace(role, **sampling)  # which checks their ranges
        limit = self._config.max_sequence_tokens
        require(
            role.max_prompt_tokens + role.max_tokens <= limit,
            f"role {role.name!r} allows more than the {limit} tokens that the "
            "system's own roles do; make it a field of the system",
        )
        history = _with_history(tuple(messages))
        chat = self.chat(role)
        try:
            prompt = chat.encode(history, opening, tools, limit=role.max_prompt_tokens)
        except OverLimit as error:
            self._runtime.counts[f"prompts_too_long/{role.name}"] += 1
            self._record(kind="too_long", role=role.name, tokens=error.tokens)
            raise PromptTooLong(f"a {role.name} prompt of {error}") from None
        lead = chat.lead(history)
        endpoint = self._config.endpoints.get(role.name)
        structure = None if schema is None and calls is None else Structure(schema, calls)
        if structure and chat.read([], opening, lead)[1]:
            raise ValueError("a structured reply's opening can only be thinking")
        if structure and not structure.allows_free_text:
            role = dataclasses.replace(role, stop=())  # a stop string would leave it unfinished
        request_id = self._runtime.next_request_id
        settings: dict[str, Any] = {
            "temperature": role.temperature,
            "top_p": role.top_p,
            "top_k": role.top_k,
            "stop": role.stop,
            "thinking": chat.thinking_after(opening, lead),
            **self._config.sampling,
            **(sampling or {}),
        }
        if structure and not endpoint:
            settings["grammar"] = structure.grammar(chat, lead + opening)
        key = self._runtime.task_id, request_id
        if seed is None:
            seed = self.seed(request_id - self._runtime.first_request_id)
        request = Request(key, role.name, prompt, n, seed, role.max_tokens, **settings)
        # The role's earlier turns in this conversation may be trained with the new ones.
        self._hold(role, [m for m in history if isinstance(m, Turn) and m.role == role.name])
        if endpoint:
            require(not tools, f"{role.name} has tool schemas, which an endpoint cannot be given")
            said = await self._from_endpoint(endpoint, role, request, history, opening, structure)
        else:
            replies = await self._runtime.wait_for(request, on_tokens)
            said = [(reply, *chat.read(reply.tokens, opening, lead)) for reply in replies]
        for reply, _, text in said:
            if structure and not structure.is_whole(text, self.call_format(role)):
                reply.finish = "length"
        turns = [
            Turn(text, thinking, request, reply, sample_index, history, parent, tuple(tools))
            for sample_index, (reply, thinking, text) in enumerate(said)
        ]
        self._hold(role, turns)
        self.last_truncated = turns[-1] if turns[-1].truncated else None
        self.prompt_tokens += len(prompt)
        self.sampled_tokens += sum(len(turn.reply.tokens) for turn in turns)
        if self._config.record_events:
            self._runtime.events += [_turn_event(turn, self._config.chat) for turn in turns]
        return turns

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs a blocking function on a thread, while decoding goes on.

        Its result must be plain data, and comes back as JSON would give it. If it raises `Outage`,
        `TimeoutError` or a client's network error, this raises `Outage`. Any other stops the run.
        A resumed task makes its calls again, to rebuild any state that they keep, and starts afresh
        if a result differs. `marsjax.stateless` spares a function that.
        """
        return await self._result_of(Call(function, args, kwargs))

    async def wait(self, future: concurrent.futures.Future[Any], is_due: Callable[[], bool]) -> Any:
        """Returns the result of a future that another thread completes, while decoding goes on.

        Such a wait cannot be replayed, so a resumed run starts this task again. `is_due` returns
        whether the future will complete without any more decoding. While it does, a deterministic
        run decodes nothing, so that the result arrives on the same step in every run.
        """
        return await self._runtime.wait_for(Signal(future, is_due))

    async def try_call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tried:
        """Runs a function that may fail on what the model wrote, as `call` does.

        It returns a `value`, or else a `failure` that says what the function raised, or that it
        returned None. Only a service's failure raises `Outage`. A function that never works stops
        the run.
        """
        return await self._tried(Call(function, args, kwargs))

    async def grade(self, grader: Grader, reply: Turn | str, task: Task) -> float | None:
        """Returns the `score` of a text or a turn, or a failure if it is empty or truncated."""
        if isinstance(reply, Turn):
            reply = "" if reply.truncated else reply.text
        if not reply:
            return Group.failure()
        args, kwargs = grader_arguments(grader, reply, task)
        return await self.score(grader, *args, **kwargs)

    async def score(
        self, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> float | None:
        """Returns the number that a grader or a reward function gives, or None on an outage.

        If the function raises an error or returns None, the result is `Group.failure()`. In an
        evaluation None is an outage, which is tried again and otherwise counts as unsolved.
        """
        call = Call(function, args, kwargs, is_grading=True)
        try:
            value, failure = await self._tried(call)
        except Outage:
            return None
        if failure:
            return Group.failure()
        require(
            isinstance(value, int | float) and math.isfinite(value),
            f"{call.name} must return a finite number or a bool, not {value!r:.100}",
        )
        return float(value)

    def attempt(
        self, subject: str, advice: str, limit: int = FAILURES_BEFORE_A_STOP
    ) -> contextlib.AbstractContextManager[Attempt]:
        """Returns a context for one run of code that the model may break, such as an agent.

        Call its `succeed()` or `fail(problem)`. The first failure of each kind is printed, and if
        the first `limit` attempts all fail, the run stops with `advice`.
        """
        return self._config.failures.attempt(subject, advice, limit)

    def count_tokens(self, messages: Sequence[Message], role: Role | None = None) -> int:
        """Returns the length of the prompt that `generate` would make of `messages` for a role.

        A function that `call` runs may use it. Long prompts are remembered for a while, so one
        that has been counted there is not encoded again on the thread that feeds the devices.
        """
        return len(self.chat(role).encode(_with_history(tuple(messages))))

    def chat(self, role: Role | None = None) -> Chat:
        """Returns a role's chat template, which encodes prompts and has the reply `format`."""
        chat = self._config.chat
        return chat if role is None or role.thinking else chat.without_thinking

    def tool_format(self, role: Role) -> str | None:
        """Returns the name of the syntax in which the role's template asks for calls, or None.

        It is "qwen" for JSON in <tool_call> tags, "qwen_xml" for Qwen3.5's XML, or "gemma4".
        """
        call_format = self.call_format(role)
        return call_format.syntax.name if call_format.native_tools else None

    def call_format(self, role: Role) -> ReplyFormat:
        """Returns the format of a role's tool calls: its template's, or JSON for an endpoint."""
        return ReplyFormat() if self.is_on_endpoint(role) else self._config.chat.format

    def is_on_endpoint(self, role: Role) -> bool:
        """Returns whether another model plays a role, so that its replies have no log-probs."""
        return role.name in self._config.endpoints

    def cite(self, title: str, source: str = "") -> None:
        """Names something that the task has read, for `marsjax ask` and the transcripts."""
        self._record(kind="source", title=str(title), source=str(source))

    def count(self, name: str, amount: float = 1) -> None:
        """Adds to `count/<name>` in the next update's row of metrics."""
        # NumPy's and JAX's numbers cannot be written as JSON.
        number = float(amount)
        counts: Any = self._runtime.counts  # a Counter is declared to hold integers only
        counts[f"count/{name}"] += int(number) if number.is_integer() else number

    def average(self, name: str, value: float) -> None:
        """Adds a value to `mean/<name>` in the next update's row of metrics."""
        add_to_mean(self._runtime.counts, name, float(value))

    def warn(self, message: str, subject: str = "") -> None:
        """Prints a warning once in a run. Warnings with the same `subject` count as one."""
        self._config.warn_once(message, subject)

    def record_outage(self, error: str) -> None:
        """Counts a failure that is not the model's fault, and adds it to the transcript."""
        self._runtime.counts["outages"] += 1
        self._record(kind="outage", error=error)

    def record_failure(self, error: str) -> None:
        """Counts a failure that the model's output caused, and adds it to the transcript."""
        self._runtime.counts["failures"] += 1
        self._record(kind="failure", error=error)

    def emit(self, group: Group) -> None:
        """Hands a group to the trainer at once. The rest of the task goes on."""
        if not isinstance(group, Group):
            raise TypeError(f"emit takes a Group, from Group.score; got {type(group).__name__}")
        self._runtime.emit(group)
        if self._config.record_events:
            label = {} if group.label is None else {"label": group.label}
            for turn, is_right in zip(group.turns, group.right, strict=True):
                if is_right and not turn.truncated:
                    row = demonstration_row(turn, self._config.chat.format)
                    self._record(kind="rewarded", chat=row | label)

    def rng(self) -> np.random.Generator:
        """Returns this task's random generator. A system that uses another cannot be resumed."""
        return self._rng

    def seed(self, purpose: int | str) -> int:
        """Returns a seed that depends only on the run's seed, the task and `purpose`."""
        name = f"{self._config.seed}/{self._runtime.task_id}/{purpose}".encode()
        return int.from_bytes(hashlib.blake2b(name, digest_size=8).digest())

    async def _result_of(self, call: Call) -> Any:
        return self._value_of(await self._runtime.wait_for(call))

    async def _tried(self, call: Call) -> Tried:
        subject = f"the function {call.name}"
        with self.attempt(subject, _MEND_THE_FUNCTION) as attempt:
            call = dataclasses.replace(call, on_failure=attempt.describe)
            result = await self._runtime.wait_for(call)
            if "failure" not in result and (value := self._value_of(result)) is not None:
                attempt.succeed()
                return Tried(value)
            failure = result.get("failure", "returned None")
            attempt.fail(failure)
        # None may mean that a service is down. Training cannot assume so, since a reply that
        # baffles the grader would then cost the model nothing.
        if call.is_grading and "failure" not in result and self._config.retries_outages:
            self.record_outage(f"{subject} {failure}")
            raise Outage(f"{subject} {failure}")
        self.record_failure(f"{subject} {failure}")
        return Tried(failure=failure)

    def _value_of(self, result: CallResult) -> Any:
        if "outage" in result:
            self.record_outage(result["outage"])
            raise Outage(result["outage"])
        return json.loads(result["value"])

    async def _from_endpoint(
        self,
        endpoint: Endpoint,
        role: Role,
        request: Request,
        history: Sequence[Message],
        opening: str,
        structure: Structure | None,
    ) -> list[tuple[Reply, str, str]]:
        """Returns a remote model's replies, each with its thinking and its text.

        They get this model's tokens, so that they can be counted and continued.
        """
        messages = [
            {"role": "assistant", "content": m.text}
            if isinstance(m, Turn)
            else self.call_format(role).with_calls_as_text(m)
            for m in history
        ]
        seeds = [(request.seed + index) % 2**31 for index in range(request.n)]
        sampling = sampling_fields(
            request.max_tokens, request.temperature, request.top_p, role.thinking
        )
        if structure and structure.calls and structure.calls.required:
            names = [tool.get("function", tool)["name"] for tool in structure.calls.tools]
            opening = self.call_format(role).call_opening(names[0] if len(names) == 1 else None)
        elif structure and not structure.calls:
            described = {"name": "reply", "schema": structure.schema}
            sampling["response_format"] = {"type": "json_schema", "json_schema": described}
        said = []
        for reply in await self.call(endpoint, messages, opening, seeds, sampling, request.stop):
            thinking, text = reply["thinking"], reply["text"]
            tokens = self._config.chat.reply_ids(
                f"{thinking}\n{text.removeprefix(opening)}".strip()
            )
            said.append((Reply.unsampled(tokens, reply["finish"]), thinking, text))
        return said

    def _hold(self, role: Role, turns: Sequence[Turn]) -> None:
        if role.name not in self._config.fixed_roles:
            self._runtime.hold(turns)

    def _record(self, **event: Any) -> None:
        if self._config.record_events:
            self._runtime.events.append(event)


def demonstration_row(turn: Turn, format: ReplyFormat) -> dict[str, Any]:
    """Returns a turn's conversation as a row of a warm-start file.

    Only its own role's turns carry loss. Other roles' turns and a prompt's worked examples do not.
    """
    messages, tools = [], list[Any]()
    for message in (*turn.history, turn):
        written: dict[str, Any]
        if isinstance(message, Turn):
            written = {"role": "assistant", "content": message.text}
            if message.thinking:
                written["reasoning_content"] = message.thinking
            is_trained = message.role == turn.role
            tools = tools or list(message.tools)
        else:
            written, is_trained = format.with_calls_as_text(message), False
        if written["role"] == "assistant" and not is_trained:
            written["weight"] = 0
        messages.append(written)
    row = {"role": turn.role, "messages": messages}
    return row | {"tools": tools} if tools else row


def _turn_event(turn: Turn, chat: Chat) -> Event:
    """Returns a turn's record with its prompt, which leaves out the turns that it continues."""
    continues, shown_tokens = None, 0
    if earlier := turn.conversation[:-1]:
        continues = earlier[-1].id
        shown_tokens = earlier[-1].prompt_tokens + len(earlier[-1].reply.tokens)
    return {
        "kind": "turn",
        **turn.record(),
        "continues": continues,
        "prompt": chat.decode(turn.request.prompt[shown_tokens:]),
        "prompt_tokens": turn.prompt_tokens - shown_tokens,
    }


def _with_history(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """Returns the messages, with the last `Turn` preceded by the whole history that it answered.

    The caller may have repeated that history, or left it out.
    """
    for index, message in reversed(list(enumerate(messages))):
        if isinstance(message, Turn):
            if index and _with_history(messages[:index]) != message.history:
                raise ValueError(
                    "the messages before a Turn must be those that it answered; to quote it in "
                    "another conversation, use its text"
                )
            return (*message.history, *map(_plain, messages[index:]))
    return tuple(map(_plain, messages))


def _plain(message: Message) -> Message:
    return message if isinstance(message, Turn) else plain_message(message)
