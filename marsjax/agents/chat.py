"""Messages to token ids, and sampled ids to text, through the model's own chat template."""

import datetime
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jinja2

from marsjax.agents.turns import Message, Turn
from marsjax.data.text import well_formed
from marsjax.errors import MarsjaxError, first_line

_THINK, _END_THINK = "<think>", "</think>"
_SPEAKERS = ("system", "user", "assistant", "tool")
_QUESTION = {"role": "user", "content": "?"}
# Some templates print the date, and a prompt that changed overnight could not be resumed.
_TODAY = datetime.date(2025, 1, 1)


class Chat:
    """A message's content is always plain text: only the template may write control tokens.

    To that end each control string inside a content gets a mark after its first character. The
    rendered prompt is cut at the marks and its pieces are encoded apart. A prompt with no such
    string is encoded whole, exactly as transformers would.
    """

    def __init__(self, tokenizer: Any, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._end_tokens = end_tokens
        self._template = re.sub(
            r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""",
            lambda call: repr(_TODAY.strftime(call[2])),
            tokenizer.get_chat_template(),
        )
        added = {token.content: (i, token) for i, token in tokenizer.added_tokens_decoder.items()}
        controls = {_THINK, _END_THINK} | {
            text
            for text, (_, token) in added.items()
            if len(text) > 1 and (token.special or re.fullmatch(r"<.+>|\[.+\]", text))
        }
        self._controls = re.compile(f"(?=(?:{'|'.join(map(re.escape, sorted(controls)))})).", re.S)
        self._think_ids = {tag: added[tag][0] for tag in (_THINK, _END_THINK) if tag in added}
        # Sentencepiece puts a space before a text; a piece of one is encoded behind an anchor.
        self._anchor = "\n" if self.decode(self._ids("\n") + self._ids("a")) == "\n a" else ""
        without_opener = self._render([_QUESTION], opener=False)
        self._opener = self._render([_QUESTION]).removeprefix(without_opener)
        self.tool_format = "qwen" if self._asks_for_json_calls() else None

    def encode(
        self, messages: Sequence[Message], opening: str = "", tools: Sequence[Any] = ()
    ) -> tuple[int, ...]:
        """The prompt for the next reply. `opening` and `tools` are the system's, not escaped."""
        last = max((i for i, m in enumerate(messages) if isinstance(m, Turn)), default=-1)
        written = [_checked(message) for message in messages[last + 1 :]]
        used = set(opening).union(*(message["content"] for message in written))
        mark, stand_in = itertools.islice(
            (c for c in map(chr, range(0xF0000, 0x110000)) if c not in used), 2
        )
        escaped = [
            {**m, "content": self._controls.sub(rf"\g<0>{mark}", m["content"])} for m in written
        ]
        if last < 0:
            first, *rest = (self._render(escaped, tools=tools) + opening).split(mark)
            return (*self._ids(first), *self._piece_ids(rest))

        # Rendering the turn again could drop its thinking or encode it differently.
        turn = messages[last]
        assert isinstance(turn, Turn)
        before = [_QUESTION, {"role": "assistant", "content": stand_in}]
        glue = self._render(before + escaped).partition(stand_in)[2]
        if turn.tokens[-1] in self._end_tokens:
            end = self.decode(turn.tokens[-1:])
            glue = glue.lstrip(" ").removeprefix(end) if glue.lstrip(" ").startswith(end) else glue
        return (*turn._request.prompt, *turn.tokens, *self._piece_ids((glue + opening).split(mark)))

    def reply_ids(self, text: str) -> list[int]:
        """As if the model had said `text`, as plain letters, and ended."""
        cuts = [0, *(control.end() for control in self._controls.finditer(text)), len(text)]
        end = self._tokenizer.eos_token_id
        pieces = [text[start:stop] for start, stop in itertools.pairwise(cuts)]
        return [*self._piece_ids(pieces), min(self._end_tokens) if end is None else end]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    def read(self, tokens: Sequence[int], opening: str = "") -> tuple[str, str]:
        """A reply's thinking and its text. Thinking that never ends leaves no text."""
        if tokens and tokens[-1] in self._end_tokens:
            tokens = tokens[:-1]
        thinking, _, text = opening.rpartition(_END_THINK)
        still_thinking = _THINK in (self._opener + opening).rpartition(_END_THINK)[2]
        before, ended, after, reopened = self._split_thinking(list(tokens))
        if ended:
            thinking, text, still_thinking = thinking + text + before, "", False
        text += after
        if still_thinking or reopened:
            thinking, text = thinking + text, ""
        return thinking.strip().removeprefix(_THINK).strip(), text.strip()

    def _asks_for_json_calls(self) -> bool:
        tool = {"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}
        try:
            prompt = self._render([_QUESTION], tools=[tool])
        except MarsjaxError:
            return False
        return bool(re.search(r'<tool_call>\s*\{"name"', prompt))

    def _split_thinking(self, tokens: list[int]) -> tuple[str, bool, str, bool]:
        """What precedes the last end of thinking, if any; what follows; whether that thinks."""
        if len(self._think_ids) < 2:
            before, ended, after = self._continuation(tokens).rpartition(_END_THINK)
            return before, bool(ended), after, after.lstrip().startswith(_THINK)
        # Where the tags are tokens, the same letters spelt out are only a quotation.
        ends = [i for i, token in enumerate(tokens) if token == self._think_ids[_END_THINK]]
        head, tail = (tokens[: ends[-1]], tokens[ends[-1] + 1 :]) if ends else ([], tokens)
        reopened = self._think_ids[_THINK] in tail
        return self._continuation(head), bool(ends), self._continuation(tail), reopened

    def _continuation(self, tokens: list[int]) -> str:
        return self.decode(self._ids(self._anchor) + tokens).removeprefix(self._anchor)

    def _render(
        self, messages: Sequence[Mapping[str, str]], opener: bool = True, tools: Sequence[Any] = ()
    ) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                tokenize=False,
                add_generation_prompt=opener,
                chat_template=self._template,
            )
        except jinja2.TemplateError as error:
            raise MarsjaxError(f"the model's chat template failed: {first_line(error)}") from error

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(well_formed(text), add_special_tokens=False, verbose=False)

    def _piece_ids(self, pieces: Sequence[str]) -> list[int]:
        anchor, ids = self._ids(self._anchor), []
        for piece in pieces:
            anchored = self._ids(self._anchor + piece)
            ids += (
                anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else self._ids(piece)
            )
        return ids


def _checked(message: Any) -> Mapping[str, str]:
    if not (
        isinstance(message, Mapping)
        and message.keys() == {"role", "content"}
        and message["role"] in _SPEAKERS
        and isinstance(message["content"], str)
    ):
        raise TypeError(
            f"a message is a Turn, or has a role ({', '.join(_SPEAKERS)}) and a string content; "
            f"got {message!r:.100}"
        )
    return message
