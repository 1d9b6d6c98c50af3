"""Messages to token ids, and sampled ids to text, through the model's own chat template."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from marsjax.core.agents.escaping import ControlStrings, cut_at, texts_in, unused_characters
from marsjax.core.agents.messages import plain_message
from marsjax.core.agents.reply_format import trimmed
from marsjax.core.agents.template import Template
from marsjax.core.agents.turns import Message, Turn
from marsjax.core.matcher import GrammarCompiler
from marsjax.core.records import Ints, Thinking, ints
from marsjax.files.text import well_formed

# How many encoded prompts are cached, and their lengths in characters. Short ones are cheap anyway.
_REMEMBERED_PROMPTS, _REMEMBERED_LENGTHS = 2048, range(2000, 2**21)
# A prompt with more characters than this for each token of its limit is first counted in blocks.
_USUAL_CHARACTERS_PER_TOKEN, _BLOCK_CHARACTERS = 8, 2**14


class OverLimit(Exception):
    """A prompt has more tokens than its limit. One that has far more is not counted to its end."""

    def __init__(self, tokens: int, limit: int, is_exact: bool = True) -> None:
        super().__init__(f"{'' if is_exact else 'at least '}{tokens} tokens is over {limit}")
        self.tokens = tokens


class _Prompt(NamedTuple):
    """A prompt's parts, in the form that its template takes."""

    turn: Turn | None
    """The turn whose tokens it continues."""
    messages: Sequence[Mapping[str, Any]]
    """The messages after that turn."""
    tools: Sequence[Any] = ()
    system: str = ""
    """The text of the whole chat's system message."""
    awaits_results: bool = False
    """Whether the turn is still open, for the results of its calls."""


class Chat:
    """Encodes prompts and decodes replies with a tokenizer and its chat template.

    Messages and tools are always plain text: only the template may write control tokens. A prompt
    whose messages have no control string is encoded whole, exactly as transformers would.
    """

    def __init__(self, tokenizer: Any, end_tokens: Collection[int], thinking: bool = True) -> None:
        """Finds the tokenizer's control strings and the template's markup.

        With `thinking` off, each prompt ends as if the model had finished thinking.
        """
        self._tokenizer = tokenizer
        self._remembered = functools.lru_cache(_REMEMBERED_PROMPTS)(self._encode_pairs)
        self._end_tokens = end_tokens
        self.template = Template(tokenizer, thinking)
        self.format = self.template.format
        think_tags = self.format.think_open, self.format.think_close
        controls, structural = set(think_tags), set(think_tags)
        self._end_of_calls: int | None = None
        markup = *think_tags, self.format.call_open, self.format.call_close
        self.markup_ids: dict[str, int] = {}
        """The tags and quotes of the reply format that are tokens of their own."""
        for token_id, token in tokenizer.added_tokens_decoder.items():
            text = token.content
            if len(text) > 1 and (token.special or re.fullmatch(r"<.+>|\[.+\]", text)):
                controls.add(text)
            if len(text) > 1 and token.special:
                structural.add(text)
            if text in (*markup, *self.format.syntax.quotes):
                self.markup_ids[text] = token_id
            if text == self.format.end_of_calls and token_id in end_tokens:
                self._end_of_calls = token_id
        self._controls = ControlStrings(controls)
        self._structural = ControlStrings(structural)
        # Sentencepiece puts a space before a text; a piece of one is encoded behind an anchor.
        adds_space = self.decode(self._encode_text("\n") + self._encode_text("a")) == "\n a"
        self._anchor = "\n" if adds_space else ""
        self._anchor_ids = self._encode_text(self._anchor)

    @functools.cached_property
    def without_thinking(self) -> "Chat":
        """The same template, with its thinking turned off."""
        return Chat(self._tokenizer, self._end_tokens, thinking=False)

    @functools.cached_property
    def grammars(self) -> GrammarCompiler:
        """The compiler of structured replies' grammars, which takes a second to make."""
        return GrammarCompiler(self._tokenizer, self._end_tokens)

    @property
    def has_thinking_tokens(self) -> bool:
        """Whether both of the tags around thinking are tokens of their own."""
        return self.markup_ids.keys() >= {self.format.think_open, self.format.think_close}

    def may_start_thinking(self, lead: str) -> bool:
        """Returns whether the model can think, and may itself open its thinking after `lead`."""
        can_think = self.has_thinking_tokens or self.template.mentions(self.format.think_close)
        return can_think and self.template.thinking and self.format.think_close not in lead

    @functools.cached_property
    def can_skip_thinking(self) -> bool:
        """Whether a reply that skips its thinking teaches a role whose thinking is off as well.

        It does not if the template's switch changes the prompt's own tokens.
        """
        question = [{"role": "user", "content": "?"}]
        on, off = self.encode(question), self.without_thinking.encode(question)
        return off[: len(on)] == on or not self.template.has_switch

    def encode(
        self,
        messages: Sequence[Message],
        opening: str = "",
        tools: Sequence[Any] = (),
        limit: int | None = None,
    ) -> Ints:
        """Returns the token ids of the prompt for the next reply. Do not change them.

        The last `Turn` in `messages` stands for the whole conversation up to it. `opening` is
        the system's own markup, so it is not escaped. A prompt over `limit` raises `OverLimit`,
        in a time that follows the limit and not the prompt.
        """
        prompt = self._prompt(messages, tools)
        if limit is not None:
            self._refuse_if_far_over(limit, prompt, opening)
        length = sum(len(message["content"]) for message in prompt.messages)
        is_only_text = not prompt.tools and all(len(message) == 2 for message in prompt.messages)
        if prompt.turn is None and is_only_text and length in _REMEMBERED_LENGTHS:
            pairs = tuple((message["role"], message["content"]) for message in prompt.messages)
            ids = self._remembered(pairs, opening)
        else:
            ids = self._encode(prompt, opening)
        if limit is not None and len(ids) > limit:
            raise OverLimit(len(ids), limit)
        return ids

    def lead(self, messages: Sequence[Message]) -> str:
        """Returns what the template writes just before the reply to `messages`.

        Reading that reply depends on it: a system message may switch the thinking, and a tool's
        result may open it.
        """
        prompt = self._prompt(messages, ())
        return self.template.lead_after(prompt.messages, prompt.system)

    def _prompt(self, messages: Sequence[Message], tools: Sequence[Any]) -> _Prompt:
        turn, after_turn = _split_at_last_turn(messages)
        written = [plain_message(message) for message in after_turn]
        open_calls, whole = None, written
        if turn:
            tools = next((each.tools for each in turn.conversation if each.tools), ())
            open_calls = self._open_calls(turn)
            whole = [plain_message(each) for each in turn.history[:1] if not isinstance(each, Turn)]
        system = whole[0]["content"] if whole and whole[0]["role"] == "system" else ""
        adapted, tools = self.template.adapted(written, tools, open_calls)
        return _Prompt(turn, adapted, tools, system, bool(open_calls))

    def _open_calls(self, turn: Turn) -> list[str]:
        """Returns the names of the calls whose results belong inside a turn."""
        last = turn.reply.tokens[-1]
        has_asked = last == self._end_of_calls
        if not self.format.end_of_calls or (last in self._end_tokens and not has_asked):
            return []
        names = [call["name"] for call, _, _ in self.format.find_calls(turn.text)]
        return names or (["unknown"] if has_asked else [])

    def _refuse_if_far_over(self, limit: int, prompt: _Prompt, opening: str) -> None:
        """Raises `OverLimit` if a part of a long prompt is enough to show that it does not fit."""
        characters = sum(map(len, texts_in([prompt.messages, prompt.tools])))
        if characters <= max(_USUAL_CHARACTERS_PER_TOKEN * limit, _BLOCK_CHARACTERS):
            return
        if len(prompt.messages) > limit:  # each has a token
            raise OverLimit(len(prompt.messages), limit, is_exact=False)
        pieces = self._pieces(prompt, opening)
        if len(pieces) - 1 > limit:  # so has each piece that ends at a mark
            raise OverLimit(len(pieces) - 1, limit, is_exact=False)
        text, tokens = "".join(pieces), 0
        for start in range(0, len(text), _BLOCK_CHARACTERS):
            tokens += len(self._encode_text(text[start : start + _BLOCK_CHARACTERS]))
            if tokens // 2 > limit:  # half, since a block's edges may cut tokens in two
                raise OverLimit(tokens // 2, limit, is_exact=False)

    def _encode_pairs(self, pairs: tuple[tuple[str, str], ...], opening: str) -> Ints:
        written = [{"role": role, "content": content} for role, content in pairs]
        return self._encode(_Prompt(None, written), opening)

    def _encode(self, prompt: _Prompt, opening: str) -> Ints:
        pieces, turn = self._pieces(prompt, opening), prompt.turn
        if turn is None:
            return ints(self._encode_text(pieces[0]) + self._encode_pieces(pieces[1:]))
        return turn.request.prompt + turn.reply.tokens + ints(self._encode_pieces(pieces))

    def _pieces(self, prompt: _Prompt, opening: str) -> list[str]:
        """Returns a prompt's text after its turn, cut inside its messages' control strings."""
        mark, stand_in = unused_characters([opening, *texts_in([prompt.messages, prompt.tools])])
        messages = [self._controls.marked_message(each, mark) for each in prompt.messages]
        if self.format.end_of_calls:  # such a template joins one reply's text to the next one's
            for reply in (each for each in messages if each["role"] == "assistant"):
                reply["content"] = self._controls.marked_ending(reply["content"], mark)
        tools = self._controls.marked(prompt.tools, mark)
        if self.template.drops_calls(tools):  # written after the marks, so their tags are tokens
            messages = [self.format.with_calls_as_text(message) for message in messages]
        if prompt.turn is None:
            return cut_at(mark, self.template.render(messages, tools) + opening)

        # Rendering the turn again could drop its thinking or encode it differently. So its tokens
        # are kept, and only what the template writes after a stand-in for it is encoded.
        suffix = self.template.render_after_reply(
            messages, tools, stand_in, prompt.system, prompt.awaits_results
        )
        said = prompt.turn.reply.tokens
        if said[-1] in self._end_tokens:
            end = self.decode(said[-1:])
            if suffix.lstrip(" ").startswith(end):  # the turn has written it already
                suffix = suffix.lstrip(" ").removeprefix(end)
        return cut_at(mark, suffix + opening)

    def reply_ids(self, text: str) -> list[int]:
        """Returns the token ids of a reply that says `text`, as plain letters, and then ends."""
        return [*self._encode_pieces(self._controls.cut(text)), self.end_of_turn]

    def demonstrated_ids(self, thinking: str, text: str, lead: str) -> list[int]:
        """Returns the token ids that the model should sample to think and say this, but no end.

        Markup that a model writes itself, such as a call's, becomes its tokens. Thinking tags
        and other special tokens inside either text stay letters.
        """
        reply_format = self.format
        is_open = reply_format.is_thinking(lead)
        start = "" if is_open else reply_format.start_of_thinking
        if thinking or (is_open and not reply_format.think_label):
            markup = [start, reply_format.end_of_thinking]
        elif is_open:  # Gemma 4's empty thought has no line of its own
            markup = ["", reply_format.end_of_thinking.lstrip()]
        else:  # where thinking is optional, as in Qwen3, a reply without any says so
            skipped = self.without_thinking.template.lead
            is_longer = lead == self.template.lead and skipped.startswith(lead)
            markup = ["", skipped.removeprefix(lead) if is_longer else ""]
        parts = self._structural.cut(thinking), self._structural.cut(text, self._markup_in(text))
        pieces = [""]
        for before, (first, *rest) in zip(markup, parts, strict=True):
            pieces[-1:] = [pieces[-1] + before + first, *rest]
        return self._encode_pieces(pieces)

    def end_after(self, text: str, usual: int) -> int:
        """Returns the token that ends a reply: the `usual` one, unless its calls have another."""
        if self._end_of_calls is None:
            return usual
        has_calls = text.endswith(self.format.call_close) or any(self.format.find_calls(text))
        return self._end_of_calls if has_calls else usual

    def _markup_in(self, text: str) -> set[int]:
        """Returns where the tags and the quotes of a reply's well-formed calls start."""
        starts: set[int] = set()
        for _, start, end in self.format.find_calls(text):
            starts.update((start, end - len(self.format.call_close)))
            for quote in self.format.syntax.quotes:
                found = re.compile(re.escape(quote)).finditer(text, start, end)
                starts.update(match.start() for match in found)
        return starts

    def decode(self, tokens: Sequence[int]) -> str:
        """Returns the text of `tokens`, control tokens included."""
        ids = np.asarray(tokens, np.int64)  # transformers would check a list's items one by one
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def read(
        self, tokens: Sequence[int], opening: str = "", lead: str | None = None
    ) -> tuple[str, str]:
        """Returns a reply's thinking and its text. Thinking that never ends leaves no text."""
        if tokens and tokens[-1] in self._end_tokens:
            tokens = tokens[:-1]
        thinking, _, text = opening.rpartition(self.format.think_close)
        still_thinking = self._starts_thinking(opening, lead)
        before, ended, after, reopened = self._split_thinking(list(tokens))
        if ended:
            thinking, text, still_thinking = thinking + text + before, "", False
        text += after
        if still_thinking or reopened:
            thinking, text = thinking + text, ""
        return self.format.bare_thinking(thinking), trimmed(text)

    def thinking_after(self, opening: str = "", lead: str | None = None) -> Thinking:
        """Returns how the sampler tells thinking from text, in a reply that follows `opening`."""
        starts_thinking = self._starts_thinking(opening, lead)

        def text_after(tokens: Sequence[int]) -> str | None:
            _, ended, after, reopened = self._split_thinking(list(tokens))
            if reopened or (starts_thinking and not ended):
                return None
            return after.lstrip() if ended else after

        return Thinking(self.format.think_close, text_after)

    @functools.cached_property
    def end_of_turn(self) -> int:
        """The end token that the template writes after a reply, or else the tokenizer's own."""
        after = self._encode_text(self.template.text_after_reply())
        for token in [*after, self._tokenizer.eos_token_id]:
            if token in self._end_tokens:
                return token
        return min(self._end_tokens)

    def _starts_thinking(self, opening: str, lead: str | None) -> bool:
        return self.format.is_thinking((self.template.lead if lead is None else lead) + opening)

    def _split_thinking(self, tokens: list[int]) -> tuple[str, bool, str, bool]:
        """Splits a reply at the last tag that closes thinking.

        Returns the text before it, whether there is one, the text after it (all the text if there
        is none), and whether that text starts to think.
        """
        open_tag, close_tag = self.format.think_open, self.format.think_close
        if not self.has_thinking_tokens:
            before, ended, after = self._decode_continuation(tokens).rpartition(close_tag)
            return before, bool(ended), after, after.lstrip().startswith(open_tag)
        # Where the tags are tokens, the same letters spelt out are only a quotation.
        ends = [i for i, token in enumerate(tokens) if token == self.markup_ids[close_tag]]
        if ends:
            head, tail = tokens[: ends[-1]], tokens[ends[-1] + 1 :]
        else:
            head, tail = [], tokens
        reopened = self.markup_ids[open_tag] in tail
        before, after = self._decode_continuation(head), self._decode_continuation(tail)
        return before, bool(ends), after, reopened

    def _decode_continuation(self, tokens: list[int]) -> str:
        """Returns the text of tokens that follow other text, so that a leading space is kept."""
        return self.decode(self._anchor_ids + tokens).removeprefix(self._anchor)

    def _encode_text(self, text: str) -> list[int]:
        return self._tokenizer.encode(well_formed(text), add_special_tokens=False, verbose=False)

    def _encode_pieces(self, pieces: Sequence[str]) -> list[int]:
        """Returns the ids of pieces that follow other text. No token spans two of them."""
        # A text that is full of control strings repeats a few short pieces.
        encoded = {piece: self._encode_piece(piece) for piece in set(pieces)}
        return [token for piece in pieces for token in encoded[piece]]

    def _encode_piece(self, piece: str) -> list[int]:
        anchor, anchored = self._anchor_ids, self._encode_text(self._anchor + piece)
        if anchored[: len(anchor)] == anchor:
            return anchored[len(anchor) :]
        return self._encode_text(piece)  # the anchor merged with the piece


def _split_at_last_turn(messages: Sequence[Message]) -> tuple[Turn | None, Sequence[Message]]:
    """Returns the last `Turn` among `messages`, if there is one, and the messages after it."""
    last_turn, start = None, 0
    for index, message in enumerate(messages):
        if isinstance(message, Turn):
            last_turn, start = message, index + 1
    return last_turn, messages[start:]
