"""A sampler that says what a script tells it to, a token a step, and ways to play against it."""

import collections
import contextlib
import copy

from marsjax import Task
from marsjax.records import Reply
from marsjax.rollout.context import Stage
from marsjax.rollout.driver import Driver
from tests.support.tokenizers import byte_tokenizer, chat_for

TASK = Task("What is 2 + 2?", ("4",))


class Cut(str):
    """A scripted reply that runs out of tokens instead of ending."""


class ScriptedSampler:
    """`script(role, prompt, member)` gives a reply's text, or its exact ids."""

    def __init__(self, script, tokenizer=None):
        self.tokenizer = tokenizer or byte_tokenizer()
        self.stage = Stage(chat_for(self.tokenizer), seed="0", longest=10_000)
        self.version = 0
        self.counts = collections.Counter()
        self.requests = []
        self.open = {}
        self._script = script

    @property
    def idle(self):
        return not self.open

    def prompts(self, role):
        return [self.tokenizer.decode(r.prompt) for r in self.requests if r.role == role]

    def submit(self, request, partial=None):
        self.requests.append(request)
        prompt = self.tokenizer.decode(request.prompt)
        texts = [self._script(request.role, prompt, member) for member in range(request.n)]
        replies = partial or [Reply() for _ in texts]
        self.open[request.key] = request, [self._ids(text) for text in texts], replies

    def cancel(self, key):
        self.open.pop(key, None)

    def begun(self):
        firsts = {k: [r.versions[0] for r in v[2] if r.tokens] for k, v in self.open.items()}
        return {key: min(versions) for key, versions in firsts.items() if versions}

    def unfinished(self):
        return {key: copy.deepcopy(replies) for key, (_, _, replies) in self.open.items()}

    def step(self, start_new=True, meanwhile=lambda: None):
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
                    if reply.tokens == ids:
                        reply.finish = "end" if ids[-1] == self.tokenizer.eos_token_id else "length"
        done = [key for key in running if all(reply.finish for reply in self.open[key][2])]
        return [(key, self.open.pop(key)[2]) for key in done]

    def _ids(self, text):
        if isinstance(text, list):
            return text
        return self.tokenizer.encode(text if isinstance(text, Cut) else text + "<|im_end|>")


def play(main, sampler, serial=0, deterministic=True):
    """Runs `main(ctx)` to its end. Gives its result, its groups and its counts."""
    groups, counts = [], collections.Counter()
    with contextlib.closing(Driver(sampler, sampler.stage, deterministic)) as driver:
        driver.admit(serial, main)
        for _ in range(100_000):
            output = driver.tick()
            groups += output.groups
            counts += output.counts
            if output.results:
                return output.results[serial], groups, counts
    raise AssertionError("the task never ended")


def first_word(text, answers):
    """A grader for scripts."""
    return text.split()[0] in answers


def user(text):
    return {"role": "user", "content": text}
