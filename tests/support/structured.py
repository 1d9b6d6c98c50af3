"""Structured replies from a policy with no weights, and a random model that can write JSON."""

import dataclasses
import json

import numpy as np

from marsjax import Group, Role, System
from marsjax.core.matcher import Matcher
from marsjax.models.tiny import write_tiny_model
from marsjax.testing import ScriptedSampler, byte_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "n": {"type": "integer", "minimum": 0, "maximum": 99},
        "s": {"type": "string", "maxLength": 3},
    },
    "required": ["n", "s"],
    "additionalProperties": False,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Filler(System):
    """A free turn and then a structured one, whose number should be small."""

    writer: Role = Role("writer", max_prompt_tokens=72, max_tokens=32)

    async def rollout(self, ctx, task):
        brief = dataclasses.replace(self.writer, max_tokens=3)
        [first] = await ctx.generate(brief, [{"role": "user", "content": "?"}])
        messages = [first, {"role": "user", "content": "!"}]
        turns = await ctx.generate(self.writer, messages, n=4, schema=SCHEMA)
        rewards = [-100 if turn.truncated else -json.loads(turn.text)["n"] for turn in turns]
        ctx.emit(Group.score(turns, rewards))


def write_byte_model(folder, **changes):
    """Writes the tiny model with a token for each byte, and returns its folder."""
    tokenizer = byte_tokenizer()
    write_tiny_model(folder, vocab_size=272, eos_token_id=tokenizer.eos_token_id, **changes)
    tokenizer.save_pretrained(folder)
    return folder


def allowed_tokens(matcher, vocab_size):
    bits = matcher.allowed()
    if bits is None:
        return np.arange(vocab_size)
    return np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little"))


def accepts(grammar, tokens):
    """Whether a grammar allows each of a whole reply's tokens in turn."""
    matcher = Matcher(grammar)
    for token in tokens:
        if token not in allowed_tokens(matcher, max(tokens) + 1):
            return False
        matcher.take(token)
    return not matcher.failure


class WanderingSampler(ScriptedSampler):
    """Draws any token that the grammar allows, with a leaning to markup so that replies end."""

    def __init__(self, tokenizer=None):
        super().__init__(self._wander, tokenizer)
        self._rng = np.random.default_rng(0)
        self._texts = [self.tokenizer.decode([token]) for token in range(len(self.tokenizer))]
        is_markup = [text in '"]},\n' or text.startswith("<") for text in self._texts]
        self._weights = np.where(is_markup, 12.0, 1.0)

    def _wander(self, role, prompt, index):
        request = self.requests[-1]
        matcher, tokens = Matcher(request.grammar), []
        while len(tokens) < request.max_tokens and self._ends.isdisjoint(tokens[-1:]):
            allowed = allowed_tokens(matcher, len(self._texts))
            weights = self._weights[allowed]
            written = "".join(self._texts[token] for token in tokens[-12:])
            for end in ("\n</parameter>\n", "<tool_call>", "</think>"):  # too long to come by luck
                for length in range(1, len(end)):
                    if written.endswith(end[:length]):
                        weights[[self._texts[token] == end[length] for token in allowed]] *= 3000
            tokens.append(int(self._rng.choice(allowed, p=weights / weights.sum())))
            matcher.take(tokens[-1])
        assert not matcher.failure
        return tokens
