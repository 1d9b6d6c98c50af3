"""A mixture of experts, from the sampler's routes to the learner's."""

import dataclasses

import jax
import numpy as np
import pytest

from marsjax.commands.parsing import TRAIN
from marsjax.core.agents.samples import to_sample
from marsjax.core.agents.turns import Turn
from marsjax.core.records import Request, ints
from marsjax.core.rollout.scored_group import ScoredGroup
from marsjax.core.routes import RouteBlock, gaps_of
from marsjax.models.tiny import write_tiny_model
from marsjax.training.run import TrainingRun
from tests.support.commands import read_rows
from tests.support.models import EXPERTS
from tests.support.stored import stored_and_read


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    write_tiny_model(model := tmp_path_factory.mktemp("experts"), **EXPERTS)

    def make(*flags, devices=1):
        own = f"--model={model}", f"--run_dir={tmp_path_factory.mktemp('run')}", "--eval_data="
        return TrainingRun(
            TRAIN.config_from_flags(["--flagfile=smoke", *own, *flags]), jax.devices()[:devices]
        )

    return make


@pytest.mark.slow
def test_a_run_on_an_expert_axis(training):
    run = training("--steps=2", "--mesh=expert=2,tensor=2", devices=4)
    run.run()
    first, second = read_rows(run.folder.path / "metrics.jsonl")
    assert first["routing_disagreement"] == 0 and first["logprob_gap"] < 1e-5
    # A reply that spans the update keeps its old routes, which its second prefill did not take.
    assert 0 < second["routing_disagreement"] < 0.5 and second["logprob_gap"] < 1e-3
    assert first["grad_norm"] > 0 and second["grad_norm"] > 0


def test_the_learner_follows_the_recorded_routes_and_counts_its_disagreement(training):
    run = training()
    run.worker.refresh_sampler()
    sampler, replies = run.new_sampler(0), {}
    sampler.submit(request := Request((0, 0), "role", ints([4, 5, 6, 7]), 8, 3, 12))
    while not sampler.idle:
        replies |= sampler.collect(sampler.dispatch())
    longest = max(replies[0, 0], key=lambda reply: len(reply.tokens))
    sample = to_sample(Turn("", "", request, longest, 0, (), None), 1, 1)
    routes = np.concatenate([block.rows() for block in sample.routes])
    assert routes.shape == (len(sample.sampled), 2 * 2) and len(routes) > 1

    def update(*rows):
        routed = dataclasses.replace(sample, routes=tuple(map(RouteBlock.of, rows)))
        [group] = stored_and_read(queue=[ScoredGroup(0, "role", "?", (), (), (routed,))]).queue
        return run.learner.update([group.samples], version=0, rate=0)

    same, moved = update(routes), routes.copy()
    moved[:, 2:] = gaps_of(moved[:, 2:].cumsum(1) % 6 + 1)  # in the last of two layers
    other = update(moved)
    assert same["routing_disagreement"] == 0 and same["logprob_gap"] < 1e-6
    assert other["routing_disagreement"] == 0.5 and other["logprob_gap"] > 1e-4
    assert update()["logprob_gap"] < 1e-6
