"""Reads the chats of a supervised warm start, and turns them into training samples."""

import collections
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from marsjax.core.agents.call_syntax import JsonCalls
from marsjax.core.agents.chat import Chat
from marsjax.core.agents.messages import BadMessage
from marsjax.core.agents.samples import to_sample
from marsjax.core.agents.template import TemplateFailed
from marsjax.core.agents.turns import Message, Turn
from marsjax.core.records import Reply, Request, Sample
from marsjax.data import thinking_puzzles
from marsjax.data.call_spelling import in_format
from marsjax.data.chat_messages import ChatMessage
from marsjax.data.chat_rows import WANTED, Demonstration, read_chat
from marsjax.data.puzzles import puzzle_demonstrations
from marsjax.data.rows import read_rows
from marsjax.data.sources import local_files
from marsjax.data.tables import Wanted
from marsjax.data.task_sets import source_names
from marsjax.errors import MarsjaxError, require
from marsjax.files import console
from marsjax.files.text import BadRow, reading

Rows = Iterator[tuple[str, Any]]
"""A file's rows, each with its place, such as "line 3"."""

_ROLE = "warm_start"
_SPARE_TOKENS = 4  # for each message, since a tokenizer may put a space before a text


def load_demonstrations(sources: str) -> list[Demonstration]:
    """Returns the chats of some files, given as `a,b`, or of a generated set such as "puzzles".

    It warns of each kind of row or field that is left out, with its count.
    """
    demonstrations: list[Demonstration] = []
    for name, rows in rows_by_file(sources):
        notes = collections.defaultdict[str, list[str]](list)  # the places of each
        with reading(name):
            for where, row in rows:
                if isinstance(row, BadRow):
                    raise row
                noted: list[str] = []
                try:
                    demonstration = read_chat(row, f"{name}, {where}", noted.append)
                except (ValueError, BadMessage) as error:
                    raise BadRow(where, error) from error
                demonstrations += [demonstration] if demonstration else []
                for note in noted:
                    notes[note].append(where)
        for note, places in notes.items():
            console.warn(f"{name}: {len(places):,} row(s) {note} (the first is {places[0]})")
    require(demonstrations, f"--warm_start={sources} holds no chats to train on")
    return demonstrations


def rows_by_file(
    sources: str, read: Callable[[Path, Wanted], Rows] = read_rows
) -> Iterator[tuple[str, Rows]]:
    """Yields the name of each file or generated set, and its rows with their places."""
    for source in source_names(sources):
        if (generated := _generated_chats(source)) is not None:
            yield source, ((f"row {number}", row) for number, row in enumerate(generated, 1))
            continue
        for shown, file in local_files(source).items():
            yield shown, read(file, WANTED)


def _generated_chats(name: str) -> Iterable[dict[str, Any]] | None:
    if name == thinking_puzzles.NAME:
        return thinking_puzzles.thinking_demonstrations()
    return puzzle_demonstrations(name)


def digest_of(demonstrations: Sequence[Demonstration]) -> str:
    """Returns a hash of the chats and their order, whatever their files' names or formats."""
    digest = hashlib.blake2b(digest_size=8)
    for each in demonstrations:
        digest.update(json.dumps([each.messages, each.tools], default=str).encode())
    return digest.hexdigest()


def chat_of(demonstration: Demonstration, chat: Chat, is_thinking_off: bool) -> Chat:
    """Returns `chat`, with its thinking off if that is how a rollout would show the demonstration.

    `is_thinking_off` says whether any of the system's roles has its thinking off.
    """
    thinks = any(message.thinking for message in demonstration.messages)
    if thinks or not is_thinking_off or chat.can_skip_thinking:
        return chat
    return chat.without_thinking


def demonstrated_sample(
    demonstration: Demonstration, chat: Chat, end_token: int | None = None
) -> Sample:
    """Returns a chat in the tokens that a rollout would give it, with loss on its trained turns.

    They end with `end_token`, by default the template's. Its advantage is 1, which makes the
    policy gradient that of the log-likelihood.
    """
    end_token = chat.end_of_turn if end_token is None else end_token
    messages, tools = _as_a_rollout_shows(demonstration, chat)
    history: list[Message] = []
    for message in messages:
        if not message.pop("trained", False):
            history.append(message)
            continue
        text, thinking = message["content"], message.get("reasoning_content", "")
        prompt = chat.encode(history, tools=tools)
        tokens = chat.demonstrated_ids(thinking, text, chat.lead(history))
        tokens.append(chat.end_after(text, end_token))
        request = Request((0, 0), _ROLE, prompt, n=1, seed=0, max_tokens=len(tokens))
        reply = Reply.unsampled(tokens, "end")
        turn = Turn(text, thinking, request, reply, 0, tuple(history), None, tools)
        history.append(turn)
    # It is not marked as right, so that none of its tokens is masked as mastered.
    return to_sample(turn, reward=0.0, advantage=1.0, correct=False)


def lengths_over(
    limit: int, demonstrations: Sequence[Demonstration], chat: Chat, is_thinking_off: bool = False
) -> Iterator[tuple[Demonstration, int]]:
    """Yields each chat that has more than `limit` tokens, with its length.

    It raises an error for a chat that the template cannot show. Most chats need no encoding: one
    has no more tokens than another of the same form, and one for each byte of its own texts.
    """
    form_lengths: dict[Any, int] = {}
    for each in demonstrations:
        roles = tuple((m.role, m.trained, bool(m.thinking)) for m in each.messages)
        form = roles, json.dumps(each.tools, default=str) if each.tools else ""
        texts = "".join(message.text + message.thinking for message in _spelt_for(chat, each))
        own_tokens = len(texts.encode(errors="surrogatepass")) + _SPARE_TOKENS * len(roles)
        if form in form_lengths and form_lengths[form] + own_tokens <= limit:
            continue
        try:
            if form not in form_lengths:
                _require_system_shown(each, chat)
            length = len(demonstrated_sample(each, chat_of(each, chat, is_thinking_off)).tokens)
        except TemplateFailed as error:
            raise MarsjaxError(f"{each.place}: {error}") from error
        form_lengths[form] = min(length, form_lengths.get(form, length))
        if length > limit:
            yield each, length


def _require_system_shown(demonstration: Demonstration, chat: Chat) -> None:
    messages, tools = _as_a_rollout_shows(demonstration, chat)
    if messages[0]["role"] == "system" and not chat.template.shows("system", tools):
        what = "system message" if demonstration.messages[0].role == "system" else "tools"
        raise TemplateFailed(
            f"the chat template takes no system message, so the model would not see this chat's "
            f"{what}; write that into the user's message, or give another --chat_template"
        )


def _as_a_rollout_shows(
    demonstration: Demonstration, chat: Chat
) -> tuple[list[dict[str, Any]], Sequence[Any]]:
    """Returns a chat's messages and tools for its template. A reply says if it is `trained`."""
    tools, format, messages = demonstration.tools, chat.format, []
    names: list[Any] | None = [tool.get("function", tool).get("name") for tool in tools]
    if not (tools or isinstance(format.syntax, JsonCalls)):
        names = None  # no other syntax is written by chance, so each call in it is a real one
    for role, text, thinking, trained in _spelt_for(chat, demonstration):
        message: dict[str, Any] = {"role": role, "content": text}
        if thinking:
            message["reasoning_content"] = thinking
        if trained:
            message["trained"] = True
        elif role == "assistant" and format.native_tools:  # the template writes its calls
            content, calls = format.read_calls(text, names, tools)
            message |= {"content": content, "tool_calls": calls} if calls else {}
        messages.append(message)
    if _needs_tools_in_words(demonstration, chat):
        return [dict(message) for message in format.without_tool_markup(messages, tools)], ()
    return messages, tools


def _spelt_for(chat: Chat, demonstration: Demonstration) -> list[ChatMessage]:
    """Returns a chat's messages, with the replies' calls in the syntax of the model's template."""
    try:
        return [
            each._replace(text=in_format(each.text, chat.format, demonstration.tools))
            if each.role == "assistant"
            else each
            for each in demonstration.messages
        ]
    except ValueError as error:
        raise MarsjaxError(f"{demonstration.place}: {error}") from error


def _needs_tools_in_words(demonstration: Demonstration, chat: Chat) -> bool:
    """Returns whether the template would hide a chat's tools, or ask for other calls than its."""
    tools, messages = demonstration.tools, demonstration.messages
    if chat.format.native_tools:
        return False
    replies = [message.text for message in messages if message.role == "assistant"]
    has_calls = any(chat.format.call_open in text for text in replies)
    if tools and (has_calls or not chat.template.shows_tools):
        return True
    has_results = any(message.role == "tool" for message in messages)
    return has_results and not chat.template.shows("tool", tools)
