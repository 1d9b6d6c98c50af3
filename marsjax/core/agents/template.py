"""A chat template as text: what it renders, and what probing it shows about its habits."""

import datetime
import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from marsjax.core.agents.inline_results import with_named_results, with_turn_left_open
from marsjax.core.agents.reply_format import ReplyFormat
from marsjax.errors import MarsjaxError, first_line

SWITCHES = "/no_think", "/think", "/system_override"
"""The words that SmolLM3's template obeys in a system message, and removes in this order."""

_Message = Mapping[str, Any]

# Placeholders, for renderings that only find out what the template writes around a message.
_STAND_IN = "\U000f0000"
_QUESTION = {"role": "user", "content": "?"}
_TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}
# Some templates print the date, and a prompt that changed overnight could not be resumed.
_FIXED_DATE = datetime.date(2025, 1, 1)
# A template that is given data of another shape than it expects raises Python's own errors.
_TEMPLATE_ERRORS = jinja2.TemplateError, TypeError, AttributeError, LookupError, ValueError


class TemplateFailed(MarsjaxError):
    """The chat template has refused some messages, or has a fault."""


class Template:
    """A tokenizer's chat template, with thinking on or off. It escapes nothing.

    A reply's *lead* is what the template writes just before it, which may open its thinking.
    """

    def __init__(self, tokenizer: Any, thinking: bool = True) -> None:
        """Probes the template. With `thinking` off, each lead ends as if thinking had finished."""
        self._tokenizer = tokenizer
        self.thinking = thinking
        self._thinking_closer = ""
        self._source = _with_fixed_date(tokenizer.get_chat_template())
        # A model may have a second template, named tool_use, for chats with tools.
        self._tool_source = _with_fixed_date(tokenizer.get_chat_template(tools=[_TOOL]))
        prompt_with_tool = self._render_or_empty([_QUESTION], [_TOOL])
        self.shows_tools = prompt_with_tool not in ("", self.render([_QUESTION]))
        """Whether the template describes tools at all. If not, they are described in words."""
        self.format = ReplyFormat.of_template(
            prompt_with_tool,
            self._render_or_empty([_QUESTION, _calling(["f"])], [_TOOL]),
            self._render_or_empty([_QUESTION], thinking=False),
        )
        if "<|channel|>final" in self._render_or_empty([_QUESTION, _saying("?"), _QUESTION]):
            raise TemplateFailed(
                "the chat template is in gpt-oss's Harmony format, whose channels and tool calls "
                "are not supported; give another --chat_template"
            )
        self.lead = self._lead_after([_QUESTION])
        """The usual lead, which follows a user's message."""
        self.has_switch = self.render([_QUESTION]) != self._render_or_empty(
            [_QUESTION], thinking=not thinking
        )
        """Whether the template itself turns thinking on and off."""
        if not thinking and self.format.is_thinking(self.lead):
            self._thinking_closer = self.format.end_of_thinking
            self.lead += self._thinking_closer

    def render(
        self,
        messages: Sequence[_Message],
        tools: Sequence[Any] = (),
        *,
        with_lead: bool = True,
        thinking: bool | None = None,
    ) -> str:
        """Returns the template's text for `messages`, or raises `TemplateFailed`."""
        try:
            text = self._tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                tokenize=False,
                add_generation_prompt=with_lead,
                chat_template=self._tool_source if tools else self._source,
                enable_thinking=self.thinking if thinking is None else thinking,
            )
        except _TEMPLATE_ERRORS as error:
            raise TemplateFailed(
                f"the model's chat template failed: {first_line(error)}"
            ) from error
        return text + self._thinking_closer if with_lead else text

    def render_after_reply(
        self,
        messages: Sequence[_Message],
        tools: Sequence[Any],
        stand_in: str,
        system: str,
        awaits_results: bool,
    ) -> str:
        """Returns what the template writes for `messages` after a reply, from its end token on.

        `stand_in` is a character that they lack, and `system` is the chat's system message.
        """
        if self._tool_source == self._source:  # the reply's own prompt has the tools
            tools = ()
        reply = _calling([stand_in]) if awaits_results else _saying(stand_in)
        chat = [*self._switching(system), _QUESTION, reply, *messages]
        after = self.render(chat, tools).partition(stand_in)[2]
        return after.partition(self.format.call_close)[2] if awaits_results else after

    def lead_after(self, messages: Sequence[_Message], system: str) -> str:
        """Returns the lead that follows `adapted` messages, in a chat with this system message."""
        if self.format.end_of_calls and messages and messages[-1]["role"] == "tool":
            return self._lead_after_results
        if switching := self._switching(system):
            return self._lead_after([*switching, _QUESTION])
        return self.lead

    def adapted(
        self, messages: Sequence[_Message], tools: Sequence[Any], open_calls: Sequence[str] | None
    ) -> tuple[list[_Message], Sequence[Any]]:
        """Returns plain messages and tools in a form of which the template loses nothing.

        If they follow a sampled reply, `open_calls` names the calls whose results its turn awaits.
        """
        reply_format, written = self.format, list(messages)
        has_results = any(message["role"] == "tool" for message in written)
        if reply_format.native_tools:
            written = [reply_format.with_writable_calls(message) for message in written]
        elif (tools and not self.shows_tools) or (has_results and not self._shows_results):
            described = tools if open_calls is None and not self.shows_tools else ()
            written = reply_format.without_tool_markup(written, described)
            tools = tools if self.shows_tools else ()
        elif self.drops_calls(tools):
            written = [reply_format.with_calls_as_text(message) for message in written]
        if reply_format.end_of_calls:
            before = [_calling(open_calls)] if open_calls else []
            written = with_turn_left_open(with_named_results([*before, *written]))[len(before) :]
            tools = [tool if "function" in tool else {"function": tool} for tool in tools]
        has_repeats = any(a["role"] == b["role"] for a, b in itertools.pairwise(written))
        return _joined(written) if has_repeats and self._needs_alternation else written, tools

    def mentions(self, text: str) -> bool:
        """Returns whether the template's source has a text in it."""
        return text in self._source

    def drops_calls(self, tools: Sequence[Any]) -> bool:
        """Returns whether the template leaves out a message's `tool_calls`."""
        return "tool_calls" not in (self._tool_source if tools else self._source)

    def shows(self, role: str, tools: Sequence[Any] = ()) -> bool:
        """Returns whether the template writes out the messages of a role, "system" or "tool"."""
        message = {"role": role, "content": _STAND_IN}
        if role == "system":
            return _STAND_IN in self._render_or_empty([message, _QUESTION], tools)
        return _STAND_IN in self._render_or_empty([_QUESTION, _saying("?"), message], tools)

    def text_after_reply(self) -> str:
        """Returns what the template writes after the last reply of a chat."""
        chat = [_QUESTION, _saying(_STAND_IN)]
        return self.render(chat, with_lead=False).partition(_STAND_IN)[2]

    @functools.cached_property
    def _shows_results(self) -> bool:
        return self.shows("tool") or self.shows("tool", [_TOOL])

    @functools.cached_property
    def _needs_alternation(self) -> bool:
        return not self._render_or_empty([_QUESTION, _QUESTION])

    @functools.cached_property
    def _obeys_switches(self) -> bool:
        chats = ([{"role": "system", "content": switch}, _QUESTION] for switch in SWITCHES[:2])
        try:
            return len({self._lead_after(chat) for chat in chats}) > 1
        except TemplateFailed:  # it takes no system message
            return False

    @functools.cached_property
    def _lead_after_results(self) -> str:
        return self._lead_after([_QUESTION, _calling(["f"]), {"role": "tool", "content": "?"}])

    def _switching(self, system: str) -> list[_Message]:
        """Returns a system message with only those words of `system` that switch thinking."""
        switches = [switch for switch in SWITCHES[:2] if switch in system]
        if switches and self._obeys_switches:
            return [{"role": "system", "content": " ".join(switches)}]
        return []

    def _lead_after(self, messages: Sequence[_Message]) -> str:
        return self.render(messages).removeprefix(self.render(messages, with_lead=False))

    def _render_or_empty(
        self, messages: Sequence[_Message], tools: Sequence[Any] = (), thinking: bool | None = None
    ) -> str:
        """Returns a prompt's text, or empty text if the template refuses it."""
        try:
            return self.render(messages, tools, thinking=thinking)
        except TemplateFailed:
            return ""


def _saying(text: str) -> _Message:
    return {"role": "assistant", "content": text}


def _calling(names: Sequence[str]) -> _Message:
    functions = [{"name": name, "arguments": {"x": True}} for name in names]
    calls = [{"type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _joined(messages: Sequence[_Message]) -> list[_Message]:
    """Returns a chat in which neighbours of one role are one message, unless a tool takes part."""
    joined: list[_Message] = []
    for role, grouped in itertools.groupby(messages, lambda message: message["role"]):
        run = list(grouped)
        if role == "tool" or any("tool_calls" in message for message in run):
            joined += run
        else:
            joined.append({**run[0], "content": "\n\n".join(each["content"] for each in run)})
    return joined


def _with_fixed_date(template: str) -> str:
    return re.sub(
        r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""",
        lambda call: repr(_FIXED_DATE.strftime(call[2])),
        template,
    )
