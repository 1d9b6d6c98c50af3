"""Follows a reply through its grammar, with llguidance, to say which tokens may come next."""

import functools
import string
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import llguidance

from marsjax.errors import BadSchema, first_line
from marsjax.files.text import well_formed

_REMEMBERED_GRAMMARS = 256
_SPELT = string.ascii_letters + string.digits + string.punctuation + " \n"


class ThinkingTokens(NamedTuple):
    """The two tags between which a reply is free of its grammar."""

    open: int
    close: int
    is_open: bool
    """Whether the prompt ends between them."""


class Grammar(NamedTuple):
    """A compiled grammar of whole replies."""

    text: str
    """Its source, in llguidance's dialect of Lark. Any thinking is left out between its tags."""
    start: llguidance.LLMatcher
    """A matcher before the first token, which is only ever copied."""
    thinking: ThinkingTokens | None = None


class GrammarCompiler:
    """Compiles grammars for one tokenizer, and remembers the latest."""

    def __init__(self, tokenizer: Any, end_tokens: Collection[int]) -> None:
        """Raises `BadSchema` if the tokenizer cannot write JSON."""
        import llguidance.hf  # here, since it imports transformers

        unable = "this model's tokenizer cannot write a structured reply"
        try:
            self._tokens = llguidance.hf.from_tokenizer(
                tokenizer, n_vocab=len(tokenizer), eos_token=sorted(end_tokens)
            )
        except ValueError as error:
            raise BadSchema(f"{unable}: {first_line(error)}") from error
        for character in _SPELT:
            if self._tokens.decode_str(self._tokens.tokenize_str(character)) != character:
                raise BadSchema(f"{unable}: it has no token for {character!r}")
        self._matcher = functools.lru_cache(_REMEMBERED_GRAMMARS)(self._new_matcher)

    def compile(self, text: str, thinking: ThinkingTokens | None = None) -> Grammar:
        """Returns a grammar, or raises `BadSchema` with llguidance's reason."""
        matcher = self._matcher(text)
        if matcher.is_error():
            # The message starts with a place in the grammar, and ends by quoting that.
            message = matcher.get_error().partition(" | ")[0].rstrip("0123456789 ")
            reason = message.partition("): ")[2] or message
            reason = reason.removeprefix("failed to compile JSON schema: ")
            raise BadSchema(f"the schema cannot be enforced: {' '.join(reason.split()):.300}")
        return Grammar(text, matcher, thinking)

    def require_spelling(self, texts: Iterable[str]) -> None:
        """Raises `BadSchema` if one of a schema's texts holds a control token, as a tag does."""
        for text in texts:
            if any(
                map(self._tokens.is_special_token, self._tokens.tokenize_str(well_formed(text)))
            ):
                raise BadSchema(
                    f"the schema's text {text!r:.60} has one of the model's control tokens"
                )

    def _new_matcher(self, text: str) -> llguidance.LLMatcher:
        limits = llguidance.LLParserLimits(verbose_errors=False)
        return llguidance.LLMatcher(self._tokens, text, log_level=0, limits=limits)


class Matcher:
    """One reply's place in its grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self.length = 0
        """How many of the reply's tokens it has taken."""
        self._matcher = grammar.start.deep_copy()
        self._thinking = grammar.thinking
        self._is_thinking = bool(grammar.thinking and grammar.thinking.is_open)

    def allowed(self) -> bytes | None:
        """Returns a bit for each token that may come next, or None if any may.

        A matcher that has failed allows only the end tokens.
        """
        return None if self._is_thinking else self._matcher.compute_bitmask()

    def take(self, token: int) -> None:
        """Moves past one more token."""
        self.length += 1
        if self._thinking and token in (self._thinking.open, self._thinking.close):
            if self._is_thinking and token == self._thinking.open:
                return
            self._is_thinking = token == self._thinking.open
        elif self._is_thinking:
            return
        self._matcher.consume_token(token)

    @property
    def must_end(self) -> bool:
        """Whether only an end token may come next."""
        return not self._is_thinking and self._matcher.is_stopped()

    @property
    def failure(self) -> str:
        """Why the grammar cannot go on, as at one of llguidance's limits, or "" if it can."""
        if self._matcher.stop_reason() == "NoExtensionBias":
            return "no token fits"
        return self._matcher.get_error().partition("\n")[0]
