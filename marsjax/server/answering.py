"""Samples one role's replies to a chat request, for training and for `marsjax serve` alike."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from marsjax.core.agents.chat import Chat
from marsjax.core.agents.context import Context
from marsjax.core.agents.grammar import AllowedCalls
from marsjax.core.agents.inline_results import with_named_results
from marsjax.core.agents.reply_format import ReplyFormat
from marsjax.core.agents.template import TemplateFailed
from marsjax.core.agents.turns import Message, Role, Turn
from marsjax.core.records import Reply
from marsjax.errors import BadSchema, Outage, PromptTooLong, first_line
from marsjax.server.reading import ReplyReader
from marsjax.server.replies import Completion, Send
from marsjax.server.requests import ChatMessage, ChatRequest, Refusal, bad_field

REFUSED_ERRORS = Refusal, Outage
"""The errors of `answer` that concern only one request, and that its client is told about."""


class Earlier(NamedTuple):
    """A turn whose conversation a request continues."""

    turn: Turn
    messages: int
    """How many of the request's messages it stands for."""


async def answer(
    ctx: Context,
    role: Role,
    request: ChatRequest,
    send: Send,
    *,
    sampling: Mapping[str, Any],
    seed: int | None,
    earlier: Earlier | None = None,
    is_wanted: Callable[[], bool] = lambda: True,
) -> Completion:
    """Returns the completion of a request. It calls `send` only with a stream's progress.

    `sampling` and `seed` replace the task's own. A stream stops early once `is_wanted` is false.
    """
    call_format, calls = ctx.call_format(role), _enforced_calls(request)
    is_remote = ctx.is_on_endpoint(role)
    if request.logprobs and is_remote:
        problem = f"are not supported by {role.name}, whose model is on an endpoint"
        raise bad_field("logprobs", problem, "unsupported_parameter")
    # A stop string would leave JSON unfinished.
    stops = () if request.schema is not None or request.must_call else role.stop + request.stop
    has_grammar = calls is not None and not is_remote
    stops_after_call = request.callable_tools and not (request.parallel_calls or has_grammar)
    role = dataclasses.replace(
        role,
        max_tokens=min(role.max_tokens, request.max_tokens or role.max_tokens),
        stop=(*stops, call_format.call_close) if stops_after_call else stops,
        thinking=role.thinking if request.thinking is None else request.thinking,
    )
    chat = ctx.chat(role)
    messages, tools = _prompt_of(request, earlier, chat, call_format)

    def on_tokens(replies: Sequence[Reply]) -> bool:
        if progress := reader.progress(replies):
            send(progress)
        return is_wanted()

    try:
        reader = ReplyReader(request, chat, call_format, chat.lead(messages), stops)
        turns = await ctx.generate(
            role,
            messages,
            n=request.n,
            tools=tools,
            schema=request.schema,
            calls=calls,
            sampling=sampling,
            seed=seed,
            on_tokens=on_tokens if request.stream else None,
        )
    except BadSchema as error:
        field = (
            request.schema_field if request.schema is not None and error.tool is None else "tools"
        )
        raise Refusal(400, f"{field}: {error}", field, "invalid_json_schema") from error
    except (PromptTooLong, TemplateFailed) as error:
        raise refusal_for(error, request.messages_field) from error
    return reader.completion(turns)


def refusal_for(error: BaseException, messages_field: str = "messages") -> Refusal:
    """Returns what a client is told of an error in answering it."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, PromptTooLong):
        return Refusal(400, str(error), messages_field, "context_length_exceeded")
    if isinstance(error, TemplateFailed):
        return Refusal(400, str(error), messages_field)
    if isinstance(error, Outage):
        return Refusal(503, first_line(error))
    return Refusal(500, "the server failed to answer; its own output says why")


def _enforced_calls(request: ChatRequest) -> AllowedCalls | None:
    """Returns the calls that the sampler must enforce, or None if it can sample them freely."""
    tools = request.callable_tools
    is_strict = any(tool["function"].get("strict") for tool in tools)
    if tools and (request.must_call or is_strict or request.schema is not None):
        return AllowedCalls(tools, required=request.must_call, parallel=request.parallel_calls)
    return None


def _prompt_of(
    request: ChatRequest, earlier: Earlier | None, chat: Chat, call_format: ReplyFormat
) -> tuple[list[Message], list[Any]]:
    """Returns the messages and the tools of a request's prompt."""
    tools: list[Any] = request.tools
    written: Sequence[Mapping[str, Any]] = request.messages
    if earlier and call_format.end_of_calls:  # only the client's messages have the ids of its calls
        written = with_named_results(written[earlier.messages - 1 :])[1:]
    elif earlier:
        written = written[earlier.messages :]
    else:
        written = _with_one_system_message(request.messages, request.guidance, chat)
    if earlier:  # whose own prompt has the tools
        tools = []
    if not call_format.native_tools:
        tools, written = [], call_format.without_tool_markup(written, tools)
    return [earlier.turn, *written] if earlier else [*written], tools


def _with_one_system_message(
    messages: list[ChatMessage], guidance: str, chat: Chat
) -> list[ChatMessage]:
    """Returns a chat whose opening system messages and `guidance` are one message.

    Frameworks send several, and some templates take only one.
    """
    others = (index for index, message in enumerate(messages) if message["role"] != "system")
    count = next(others, len(messages))
    if count < 2 and not guidance:
        return messages
    texts = [*(message["content"] for message in messages[:count]), guidance]
    text, rest = "\n\n".join(filter(None, texts)), messages[count:]
    if count or chat.template.shows("system"):
        return [{"role": "system", "content": text}, *rest]
    return [rest[0] | {"content": f"{text}\n\n{rest[0]['content']}"}, *rest[1:]]
