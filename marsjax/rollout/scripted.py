"""A sampler that says what a script tells it to, a token a step."""

import collections
import contextlib
import copy
from collections.abc import Callable
from typing import Any

from marsjax.agents.chat import Chat
from marsjax.agents.context import Stage
from marsjax.agents.groups import Group
from marsjax.records import Reply, Request, RequestKey
from marsjax.rollout.driver import Driver, Main, Pause, no_pause

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MERGED = "ab"  # the one pair of letters that also has a token of its own


class Truncated(str):
    """A scripted reply that runs out of tokens instead of ending."""


def byte_tokenizer(template: str = CHATML, think_tokens: bool = True) -> Any:
    """One token a byte, and Qwen's control tokens."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast  # seconds to import

    alphabet = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), MERGED]
    vocab = {piece: index for index, piece in enumerate(alphabet)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [(MERGED[0], MERGED[1])]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|endoftext|>"])
    backend.add_tokens(["<tool_call>", "</tool_call>", *["<think>", "</think>"] * think_tokens])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=template,
    )


class ScriptedSampler:
    """`script(role, prompt, member)` gives a reply's text, or its exact ids."""

    def __init__(self, script: Callable[[str, str, int], Any], tokenizer: Any = None) -> None:
        self.tokenizer = tokenizer or byte_tokenizer()
        self._end = self.tokenizer.eos_token_id
        self.stage = Stage(Chat(self.tokenizer, {self._end}), seed="0", longest=2**31)
        self.version = 0
        self.counts = collections.Counter[str]()
        self.requests: list[Request] = []
        self.open: dict[RequestKey, tuple[Request, list[list[int]], list[Reply]]] = {}
        self._script = script

    @property
    def idle(self) -> bool:
        return not self.open

    def prompts(self, role: str) -> list[str]:
        return [self.tokenizer.decode(r.prompt) for r in self.requests if r.role == role]

    def submit(self, request: Request, partial: list[Reply] | None = None) -> None:
        self.requests.append(request)
        prompt = self.tokenizer.decode(request.prompt)
        texts = [self._script(request.role, prompt, member) for member in range(request.n)]
        replies = partial or [Reply() for _ in texts]
        self.open[request.key] = request, [self._ids(text) for text in texts], replies

    def cancel(self, key: RequestKey) -> None:
        self.open.pop(key, None)

    def begun(self) -> dict[RequestKey, int]:
        firsts = {k: [r.versions[0] for r in v[2] if r.tokens] for k, v in self.open.items()}
        return {key: min(versions) for key, versions in firsts.items() if versions}

    def unfinished(self) -> dict[RequestKey, list[Reply]]:
        return {key: copy.deepcopy(replies) for key, (_, _, replies) in self.open.items()}

    def step(
        self, start_new: bool = True, meanwhile: Pause = no_pause
    ) -> list[tuple[RequestKey, list[Reply]]]:
        running = sorted(self.open if start_new else self.begun())
        meanwhile()
        running = [key for key in running if key in self.open]
        self.counts["decode_steps"] += bool(running)
        for key in running:
            for ids, reply in zip(*self.open[key][1:], strict=True):
                if not reply.finish:
                    reply.tokens.append(ids[len(reply.tokens)])
                    reply.logprobs.append(-1.0)
                    reply.versions.append(self.version)
                    self.counts["decoded_tokens"] += 1
                    if len(reply.tokens) == len(ids):
                        reply.finish = "end" if ids[-1] == self._end else "length"
        done = [key for key in running if all(reply.finish for reply in self.open[key][2])]
        return [(key, self.open.pop(key)[2]) for key in done]

    def _ids(self, text: Any) -> list[int]:
        if isinstance(text, list):
            return text
        if not isinstance(text, str):
            raise TypeError(f"a script must return a string, not {text!r:.60}")
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        if isinstance(text, Truncated):
            return ids or self.tokenizer.encode(" ", add_special_tokens=False)
        return [*ids, self._end]


def play_through(
    main: Main, sampler: ScriptedSampler, serial: int = 0, deterministic: bool = True
) -> tuple[Any, list[Group], collections.Counter[str]]:
    """Runs `main(ctx)` to its end. Gives its result, its groups and its counts."""
    groups, counts = list[Group](), collections.Counter[str]()
    with contextlib.closing(Driver(sampler, sampler.stage, deterministic)) as driver:
        driver.admit(serial, main)
        while True:
            output = driver.tick()
            groups += output.groups
            counts += output.counts
            if output.results:
                return output.results[serial], groups, counts
