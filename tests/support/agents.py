"""Agents and servers on a scripted sampler, for the real OpenAI clients to call."""

import asyncio
import contextlib
import dataclasses
import pickle
import threading
from unittest import mock

import openai

from marsjax import Agent, LoadedSystem
from marsjax.core.records import ints
from marsjax.core.rollout.driver import Driver
from marsjax.core.rollout.scored_group import ScoredGroup
from marsjax.core.sampler.stops import StopFinder
from marsjax.server import app
from marsjax.server.served import ServedModels
from marsjax.server.workers.worker import run_agent
from marsjax.testing import ScriptedSampler, run_task
from tests.support.scripted import TASK

CLIENT = openai.OpenAI(api_key="unused", base_url="http://127.0.0.1:9/v1", max_retries=0)
ADD = {
    "type": "function",
    "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}},
}
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 2}}\n</tool_call>'
# As much of Qwen's template as concerns tools.
TOOL_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}\n"
    '<tool_call>\n{"name": ...}\n</tool_call><|im_end|>\n{% endif %}'
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class StoppingSampler(ScriptedSampler):
    """A scripted sampler whose replies end at their stop strings, as the real one's do."""

    def submit(self, request, partial=None):
        super().submit(request, partial)
        for ids in self.open[request.key][1] if request.stop else ():
            finder = StopFinder(request, self.tokenizer.decode)
            if length := finder.length_at_stop(ints(), ints(ids[:-1])):
                ids[length:] = [None]

    def _add_token(self, reply, ids):
        super()._add_token(reply, ids)
        if ids[-1] is None and len(reply.tokens) == len(ids) - 1:
            reply.finish = "stop"


def chat(url, messages, model="any", **settings):
    client = CLIENT.with_options(base_url=url)
    return client.chat.completions.create(model=model, messages=messages, **settings)


def said(url, messages, **settings):
    return chat(url, messages, **settings).choices[0].message.content


@dataclasses.dataclass
class Rolled:
    groups: list
    counts: dict
    sampler: ScriptedSampler

    def samples(self, index=0):
        """Each sample of a group, as its whole text and the text that carries loss."""
        decode, chat = self.sampler.tokenizer.decode, self.sampler.rollout_config.chat
        group = dataclasses.replace(
            self.groups[index], advantages=(1,) * len(self.groups[index].turns)
        )
        samples = ScoredGroup.of(group, "?", chat, trained=True).samples
        return [(decode(each.tokens), decode(each.tokens[each.sampled])) for each in samples]


class ThreadPool:
    """Stands in for `AgentPool`, which takes a second or two to start for each agent.

    Its agents share the test's variables, so a test can see what they were told.
    """

    loop = None  # one for all, since the agents share their async clients

    def __init__(self, agent):
        self._agent = agent
        if ThreadPool.loop is None:
            ThreadPool.loop = asyncio.new_event_loop()
            threading.Thread(target=ThreadPool.loop.run_forever, daemon=True).start()

    def run(self, key, task, urls, seed, listener):
        def run_on_loop(coroutine):
            return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

        def work():
            listener.begin()
            ended = run_agent(self._agent, task.copy(), urls, run_on_loop)
            listener.end(pickle.loads(pickle.dumps(ended)))

        threading.Thread(target=work, daemon=True).start()

    def cancel(self, key):
        pass

    def note_call(self):
        pass

    def close(self):
        pass


def in_threads():
    """Returns a context or a decorator in which agents run on a `ThreadPool`."""
    return mock.patch("marsjax.systems.agent.system.AgentPool", ThreadPool)


def roll_out(agent, script, tokenizer=None, deterministic=True, in_workers=False, **fields):
    system = Agent(agent=agent, **{"group_size": 2, **fields})
    sampler = StoppingSampler(script, tokenizer)
    with contextlib.nullcontext() if in_workers else in_threads():
        result, groups, counts = run_task(
            lambda ctx: system.rollout(ctx, TASK), sampler, 0, deterministic
        )
    assert result is None
    return Rolled(groups, counts, sampler)


@contextlib.contextmanager
def served(system, script, tokenizer=None, key="", max_bytes=10**6, max_requests=100):
    """Yields the base URL of `marsjax serve`'s models, and their sampler."""
    sampler = StoppingSampler(script, tokenizer)
    driver = Driver(sampler, sampler.rollout_config, deterministic=False, returns_errors=True)
    with LoadedSystem(system, driver) as loaded, app.listen("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        models = ServedModels(system, loaded, key)
        limits = {"max_bytes": max_bytes, "max_requests": max_requests}
        with contextlib.closing(app.Server(listener, models.authorize, **limits)):
            yield url, sampler
