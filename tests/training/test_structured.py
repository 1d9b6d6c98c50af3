"""Structured replies from a random model: the real sampler and learner, and a resumed run."""

import dataclasses
import json
import re

import jax
import jsonschema
import numpy as np
import pytest

from marsjax.commands.parsing import TRAIN
from marsjax.core.agents.chat import Chat
from marsjax.core.agents.grammar import Structure
from marsjax.core.engine.worker import Worker
from marsjax.core.masks import FORCED, FREE, bits_of
from marsjax.core.matcher import Matcher
from marsjax.core.records import Request, ints
from marsjax.core.sampler.config import plan_shapes
from marsjax.core.sampler.sampler import Sampler
from marsjax.models.source import open_model
from marsjax.startup import precompile
from marsjax.training.run import TrainingRun
from tests.core.engine.test_hosts import log, two_hosts
from tests.core.sampler.test_sampler import finish, tokens_of
from tests.startup.test_memory import compiled  # noqa: F401
from tests.support.commands import read_rows
from tests.support.models import EXPERTS, HYBRID, assert_trees_close, load, mesh_of, plain_logits
from tests.support.runs import latest_checkpoint, logged_groups, state_of
from tests.support.structured import SCHEMA, allowed_tokens, write_byte_model
from tests.support.workers import ROOMY, tiny_worker


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return open_model(str(write_byte_model(tmp_path_factory.mktemp("bytes"))))


def start(model, config=ROOMY):
    mesh = mesh_of()
    setup = dataclasses.replace(
        tiny_worker(mesh, end_tokens=model.end_tokens).sampler_setup,
        model=model.config,
        vocab_size=model.vocab_size,
        shapes=plan_shapes(config, 1, 96, 10_000),
    )
    worker = Worker(setup, precompile.compile_sampler(setup), precompile.compile_sampler)
    worker.load_sampler(load(model, mesh))
    return Sampler(worker, model.tokenizer.decode)


def request(model, task_id, schema=SCHEMA, lead="</think>", **settings):
    chat = Chat(model.tokenizer, model.end_tokens)
    grammar = schema and Structure(schema, None).grammar(chat, lead)
    settings = {"n": 4, "max_tokens": 50, "seed": task_id, **settings}
    return Request((task_id, 0), "role", ints(range(9)), grammar=grammar, **settings)


def test_each_logprob_is_that_among_the_tokens_of_its_recorded_mask(model):
    asked = request(model, 0, temperature=0.7, top_k=9)
    [replies] = finish(start(model), [asked]).values()
    weights = load(model, mesh_of())
    for reply in replies:
        assert reply.finish == "end" and FORCED in reply.masks
        jsonschema.validate(json.loads(model.tokenizer.decode(reply.tokens[:-1].tolist())), SCHEMA)
        tokens = np.array([*asked.prompt, *reply.tokens])
        logits = plain_logits(model.config, weights, np.pad(tokens, (0, 64 - len(tokens))))
        logits, matcher = np.asarray(logits, np.float64)[8:] / 0.7, Matcher(asked.grammar)
        for step, (token, mask) in enumerate(zip(reply.tokens, reply.masks, strict=True)):
            allowed = allowed_tokens(matcher, model.vocab_size)
            if mask == FORCED:
                assert allowed.tolist() == [token]
            else:
                bits = np.unpackbits(bits_of(mask), bitorder="little")
                assert np.flatnonzero(bits).tolist() == allowed.tolist()
            expected = logits[step, token] - np.log(np.exp(logits[step, allowed]).sum())
            assert reply.logprobs[step] == pytest.approx(expected, abs=1e-4)
            matcher.take(token)


def test_free_replies_and_thinking_are_as_they_would_be_with_no_grammar(model):
    free = request(model, 0, schema=None)
    alone = finish(start(model), [free])[0, 0]
    thinking = request(model, 1, lead="<think>", seed=0)
    together = finish(start(model), [free, thinking, request(model, 2)])
    for expected, beside, thought in zip(alone, together[0, 0], together[1, 0], strict=True):
        assert beside.tokens == expected.tokens and not beside.masks
        np.testing.assert_allclose(beside.logprobs, expected.logprobs, atol=1e-5)
        length = thought.masks.count(FREE)
        assert length > 0 and thought.tokens[:length] == expected.tokens[:length]


def test_a_run_with_no_grammar_never_decodes_by_step(model, monkeypatch):
    sampler = start(model)
    finish(sampler, [request(model, 0)])
    monkeypatch.delattr(Worker, "start_masked_decode")
    assert len(finish(sampler, [request(model, 1, schema=None)])[1, 0]) == 4


def test_replies_go_on_after_a_save_a_lost_chunk_and_a_cancelled_neighbour(model, monkeypatch):
    asked = request(model, 0)
    expected = finish(start(model), [asked])
    first, second = start(model), start(model)
    first.submit(asked)
    first.collect(first.dispatch())
    second.submit(asked, first.unfinished()[0, 0])
    second.submit(request(model, 1))
    chunk = second.dispatch()
    assert not second.is_ready(chunk)
    second.cancel((1, 0))
    second.collect(chunk)

    chunk = second.dispatch()
    second.is_ready(chunk)
    with monkeypatch.context() as patched:

        def run_out(*_):
            raise RuntimeError("RESOURCE_EXHAUSTED")

        patched.setattr(Worker, "draw_masked", run_out)
        patched.setattr(Worker, "make_room", lambda _: True)
        assert second.collect(chunk) == {}
    actual = finish(second)
    assert tokens_of(actual) == tokens_of(expected)
    assert [reply.masks for reply in actual[0, 0]] == [reply.masks for reply in expected[0, 0]]


def test_an_accelerator_compiles_for_masks_once_and_with_no_cache(model, compiled, monkeypatch):  # noqa: F811
    free, asked = request(model, 0, schema=None), request(model, 1)
    expected = finish(start(model), [free, asked])
    monkeypatch.setattr(precompile, "PLATFORMS", ("cpu",))
    sampler = start(model, dataclasses.replace(ROOMY, slots=9))
    allocate = Worker._allocate_cache
    monkeypatch.setattr(
        Worker, "_allocate_cache", lambda w: compiled.append("cache") or allocate(w)
    )
    sampler.submit(free)
    sampler.collect(sampler.dispatch())
    compiled.clear()
    assert tokens_of(finish(sampler, [asked])) == tokens_of(expected)
    ours = [name for name in compiled if re.search("predict|draw_masked|decode|cache", name)]
    assert sorted(ours[:2]) == ["jit(draw_masked)", "jit(predict)"] and ours[2:] == ["cache"]


def test_a_grammar_that_comes_to_a_dead_end_cuts_its_reply_off(model, capsys):
    endless = {"$ref": "#"}
    [replies] = finish(start(model), [request(model, 0, endless)]).values()
    assert {reply.finish for reply in replies} == {"length"}
    assert capsys.readouterr().err.count("since its schema fails") == 1


def flags_for(folder):
    return [
        "--system=tests.support.structured:Filler",
        f"--model={folder}",
        *"--train_data=arithmetic:3 --groups_per_update=2 --max_open_tasks=3 --slots=8".split(),
        *"--row_lengths=256 --prefill_tokens=32 --decode_steps=5 --segment_tokens=5".split(),
        *"--learning_rate=1e-3 --deterministic --dtype=float32".split(),
    ]


def train_filler(run_dir, folder, *flags):
    config = TRAIN.config_from_flags([*flags_for(folder), f"--run_dir={run_dir}", *flags])
    run = TrainingRun(config, jax.devices()[:1])
    run.run()
    return run


def assert_on_policy(run_dir):
    rows = read_rows(run_dir / "metrics.jsonl")
    assert all(row["grad_norm"] > 0 for row in rows)
    assert max(row["logprob_gap"] or 0 for row in rows) < 1e-4 and rows[0]["logprob_gap"] > 0
    replies = [reply for group in logged_groups(run_dir) for reply in group["replies"]]
    finished = [reply for reply in replies if not reply["truncated"]]
    assert len(finished) > len(replies) / 2
    for reply in finished:
        jsonschema.validate(json.loads(reply["text"]), SCHEMA)
    # Over half of such a reply is forced.
    assert sum(row["trained_tokens/writer"] for row in rows) < sum(r["tokens"] for r in replies)


@pytest.mark.slow
def test_training_is_on_policy_and_resumes_in_the_middle_of_a_reply(model, tmp_path):
    unbroken = train_filler(tmp_path / "unbroken", model.folder, "--steps=3")
    assert_on_policy(tmp_path / "unbroken")
    train_filler(tmp_path / "resumed", model.folder, "--steps=1")
    saved = latest_checkpoint(tmp_path / "resumed").rollouts.open_tasks.values()
    partial = [reply for task in saved for entry in task.pending for reply in entry.result]
    assert any(reply.masks and not reply.finish for reply in partial)
    resumed = train_filler(tmp_path / "resumed", model.folder, "--steps=3")
    assert_trees_close(state_of(resumed), state_of(unbroken), 0)


@pytest.mark.slow
def test_a_hybrid_with_experts_is_on_policy_on_two_hosts(tmp_path):
    changes = EXPERTS | HYBRID | {"model_type": "qwen3_5_moe_text"}
    (tmp_path / "model").mkdir()
    folder = write_byte_model(tmp_path / "model", **changes, shared_expert_intermediate_size=16)
    with two_hosts(tmp_path, [*flags_for(folder), "--steps=1", "--mesh=fsdp=2,tensor=2"]) as hosts:
        assert [each.wait(300) for each in hosts] == [0, 0], log(tmp_path, 0) + log(tmp_path, 1)
    assert_on_policy(tmp_path / "run")
