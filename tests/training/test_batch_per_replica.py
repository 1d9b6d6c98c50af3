"""`--batch_per_replica` in a whole run."""

import jax
import numpy as np
import pytest

from tests.support.commands import read_rows
from tests.support.runs import state_of, train, untimed


@pytest.mark.slow
def test_open_tasks_and_an_updates_groups_grow_with_the_replicas(tmp_path):
    counts = "--groups_per_update=2", "--max_open_tasks=3", "--batch_per_replica"
    train(tmp_path, *counts, "--steps=1", "--eval_data=", devices=2)
    [row] = read_rows(tmp_path / "metrics.jsonl")
    assert row["groups"] == 4 and row["tasks"] >= 6


@pytest.mark.slow
def test_a_run_on_two_replicas_resumes_bit_for_bit(tmp_path):
    flags = "--groups_per_update=2", "--max_open_tasks=3", "--batch_per_replica", "--eval_data="
    flags += ("--cache_tokens=600",)  # small enough that the busier replica pauses sequences
    unbroken = train(tmp_path / "unbroken", *flags, "--steps=4", devices=2)
    train(tmp_path / "resumed", *flags, "--steps=2", devices=2)
    resumed = train(tmp_path / "resumed", *flags, "--steps=4", devices=2)
    assert untimed(tmp_path / "resumed/metrics.jsonl") == untimed(
        tmp_path / "unbroken/metrics.jsonl"
    )
    jax.tree.map(np.testing.assert_array_equal, state_of(resumed), state_of(unbroken))
