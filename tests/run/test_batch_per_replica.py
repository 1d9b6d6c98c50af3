"""`--batch_per_replica` in a whole run."""

import pytest

from tests.support.commands import read_rows
from tests.support.runs import train


@pytest.mark.slow
def test_open_tasks_and_an_updates_groups_grow_with_the_replicas(tmp_path):
    counts = "--groups_per_update=2", "--max_open_tasks=3", "--batch_per_replica"
    train(tmp_path, *counts, "--steps=1", "--eval_data=", devices=2)
    [row] = read_rows(tmp_path / "metrics.jsonl")
    assert row["groups"] == 4 and row["tasks"] >= 6
