"""The examples of five agent frameworks, with the real libraries: trained, and against `serve`."""

import asyncio
import collections
import contextlib
import functools
import importlib
import inspect
import json
import socket
import threading
import zlib

import jax
import pytest

from marsjax import Single
from marsjax.commands import serve
from marsjax.commands.parsing import TRAIN
from marsjax.core.masks import FREE
from marsjax.core.rollout import scored_group
from marsjax.models.tiny import write_tiny_model
from marsjax.server import app
from marsjax.server.replies import Completion, Progress
from marsjax.testing import byte_tokenizer
from marsjax.training.run import TrainingRun
from tests.support.agents import CALL, TOOL_TEMPLATE, roll_out, served
from tests.support.commands import read_rows

pytestmark = pytest.mark.slow
END = "<|im_end|>"
# Only the ends of long messages, since smolagents' prompt alone has 9,000 bytes.
SHORT_TEMPLATE = TOOL_TEMPLATE.replace("m.content", "m.content[-40:]").replace(
    "tools | tojson", "tools | length"
)


def calling(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


# The replies that use each example's tool, and then give its result.
REPLIES = {
    "openai_agents": (CALL, '{"total": 4}'),
    "pydantic_ai": (CALL, calling("final_result", {"total": 4})),
    "langgraph": (CALL, '{"total": 4}'),
    "dspy": (CALL, calling("submit", {"result": {"total": 4}})),
    "smolagents": ("<code>print(add(2, 2))</code>", '<code>final_answer({"total": 4})</code>'),
}
CONSTRAINED = {"openai_agents", "pydantic_ai", "langgraph"}


def example(name):
    return importlib.import_module(f"examples.agents.frameworks.with_{name}")


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    """Refuses to look up any host but loopback, and fails the test if a library tries."""
    hosts, look_up = [], socket.getaddrinfo

    def only_loopback(host, *args, **kwargs):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            hosts.append(host)
            raise OSError("no network in tests")
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    yield
    assert not hosts


def script_of(name):
    def script(role, prompt, index):
        if "assistant\n" not in prompt.removesuffix("assistant\n"):
            return f"<think>first</think>{REPLIES[name][0]}"
        return REPLIES[name][1] if "4" in prompt.split("assistant\n")[-2] else "no result"

    return script


@functools.cache
def event_loop():
    """One loop for all, since an example's client belongs to the first that uses it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def call(function, *arguments):
    result = function(*arguments)
    if inspect.isawaitable(result):
        return asyncio.run_coroutine_threadsafe(result, event_loop()).result()
    return result


def solve(name, url):
    return call(example(name).solve, "What is 2 + 2?", url)


def solver_url(url):
    return url.replace("/v1", "/solver/v1")


@pytest.mark.parametrize("name", REPLIES)
def test_an_example_calls_its_tool_and_gives_its_type_against_serve(name):
    with served(Single(), script_of(name), byte_tokenizer(SHORT_TEMPLATE)) as (url, sampler):
        assert solve(name, solver_url(url)) == example(name).Sum(total=4)
    assert [bool(request.grammar) for request in sampler.requests] == [name in CONSTRAINED] * 2


@pytest.mark.parametrize("name", REPLIES)
def test_each_rollout_of_an_example_asks_the_model_and_joins_its_calls(name):
    def agent(task, urls):
        return call(example(name).agent, task, urls)

    event_loop()  # now, or the rollouts' threads would race to make it
    rolled = roll_out(agent, script_of(name), byte_tokenizer(SHORT_TEMPLATE))
    first, second = REPLIES[name]
    samples = [f"<think>first</think>{first}{END}{second}{END}"]
    if name == "smolagents":  # which ends each reply with a stop string
        samples = [f"<think>first</think>{first}", second]
    assert [trained for _, trained in rolled.samples()] == samples * 2
    assert set(rolled.groups[0].rewards) == {1}


@pytest.fixture(scope="module")
def random_model(tmp_path_factory):
    """The flags of a random model with a token for each byte."""
    folder, tokenizer = (
        tmp_path_factory.mktemp("model"),
        byte_tokenizer(SHORT_TEMPLATE, think_tokens=False),
    )
    write_tiny_model(folder, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    tokenizer.save_pretrained(folder)
    return [f"--model={folder}", "--slots=4", "--decode_steps=4", "--prefill_tokens=256"]


def all_examples(task, urls):
    """Runs each example as a role of its own, and rewards it by lot.

    A random model gets no sum right, and equal rewards would give no gradient.
    """
    for name, url in urls.items():
        with contextlib.suppress(Exception):  # which each library raises when it gives up
            call(example(name).agent, task, {"agent": url})
    return {name: zlib.crc32(url.encode()) / 2**32 for name, url in urls.items()}


@pytest.fixture
def results(monkeypatch):
    """The last result of each request that a server of this process has read."""
    found, put = [], app._Connection._put

    def note(connection, result):
        found.extend([] if isinstance(result, Progress) else [result])
        put(connection, result)

    async def refuse(request, refusal, usual=app._refuse):
        found.append(refusal)
        return await usual(request, refusal)

    monkeypatch.setattr(app._Connection, "_put", note)
    monkeypatch.setattr(app, "_refuse", refuse)
    return found


def test_the_examples_take_updates_on_what_was_sampled(
    random_model, results, tmp_path, monkeypatch
):
    masked_tokens, to_sample = collections.Counter(), scored_group.to_sample
    joined = set()  # the roles that have a sample of several turns

    def count_masked(*args, **kwargs):
        sample = to_sample(*args, **kwargs)
        masked_tokens[sample.role] += sum(mask != FREE for mask in sample.masks)
        if sample.sampled[-1] - sample.sampled[0] >= len(sample.sampled):
            joined.add(sample.role)
        return sample

    monkeypatch.setattr(scored_group, "to_sample", count_masked)
    flags = (
        f"--system=agent --agent={__name__}:all_examples --roles={','.join(REPLIES)} "
        f"--run_dir={tmp_path} --train_data=arithmetic:3 --steps=2 --synchronous --group_size=2 "
        "--max_open_tasks=1 --role_max_prompt_tokens=432 --role_max_tokens=80 --row_lengths=512"
    )
    config = TRAIN.config_from_flags([*random_model, *flags.split()])
    TrainingRun(config, jax.devices()[:1]).run()
    rows = read_rows(tmp_path / "metrics.jsonl")
    assert len(rows) == 2
    for row in rows:
        assert row["logprob_gap"] < 1e-3 and row["grad_norm"] > 0
        assert all(row[f"trained_tokens/{name}"] > 0 for name in REPLIES)
        assert not row.keys() & {"failures", "outages"}
    assert set(+masked_tokens) >= CONSTRAINED and joined & CONSTRAINED
    # A library that keeps trying may outgrow so short a prompt, but nothing else is refused.
    refusals = [each.body["error"] for each in results if not isinstance(each, Completion)]
    assert {error["code"] for error in refusals} <= {"context_length_exceeded"}, refusals


def try_to_solve(name, url):
    with contextlib.suppress(Exception):  # which each library raises when it gives up
        return solve(name, solver_url(url))


def test_the_examples_run_against_serve_on_the_real_sampler(random_model, results):
    flags = "--system=single --port=0 --solver_max_prompt_tokens=432 --solver_max_tokens=80"
    config = serve.PARSER.config_from_flags([*random_model, *flags.split(), "--eval_temperature=1"])
    with serve.serving(config) as (url, _):
        for name in REPLIES:
            results.clear()
            try_to_solve(name, url)
            assert results and all(isinstance(result, Completion) for result in results), name
        # Its grammar leads even a random model to a typed result, unless a number goes on too long.
        assert any(try_to_solve("openai_agents", url) for _ in range(10))
