"""The example game, trained by the command in a process of its own."""

import os
import re
import signal

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from marsjax.core.rollout.pipeline import Pipeline
from tests.support.commands import ROOT, read_rows
from tests.support.manual import undocumented_keys
from tests.support.processes import running
from tests.support.runs import logged_groups, untimed

EXAMPLE = ROOT / "examples/environments"
STEPS = 6
FLAGS = (
    f"--flagfile={EXAMPLE}/nim.flags",
    f"--environment={EXAMPLE}/nim.py:Nim",
    *"--model=random:layers=1,hidden=16,heads=2 --train_data=seeds:64 --eval_tasks=4".split(),
    *"--groups_per_update=3 --max_open_tasks=3 --group_size=4 --slots=8".split(),
    *f"--row_lengths=64 --prefill_tokens=64 --steps={STEPS} --checkpoint_every=1".split(),
)


def die_at_update_4():
    take_batch, batches = Pipeline.take_batch, []

    def take_batch_or_die(self):
        batches.append(take_batch(self))
        if len(batches) == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        return batches[-1]

    Pipeline.take_batch = take_batch_or_die


def test_the_game_is_short_and_needs_nothing_of_marsjax():
    source = (EXAMPLE / "nim.py").read_text()
    assert len(source.splitlines()) < 40 and "marsjax" not in source


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_a_game_that_is_killed_in_the_middle_of_its_episodes_ends_the_same_bit_for_bit(tmp_path):
    with running([*FLAGS, "--run_dir=unbroken"], tmp_path / "log") as run:
        assert run.wait() == 0, run.output
    with running([*FLAGS, "--run_dir=killed"], tmp_path / "log", prepare=die_at_update_4) as run:
        assert run.wait() == -9, run.output
    with running([*FLAGS, "--run_dir=killed"], tmp_path / "log") as run:
        assert run.wait() == 0, run.output
    assert re.search(r"resuming at step [1-3], with [1-3] open tasks", run.output), run.output

    killed, unbroken = tmp_path / "killed", tmp_path / "unbroken"
    assert untimed(killed / "metrics.jsonl") == untimed(unbroken / "metrics.jsonl")
    assert logged_groups(killed) == logged_groups(unbroken)
    states = (run / f"checkpoints/{STEPS}/state" for run in (killed, unbroken))
    np.testing.assert_equal(*(jax.device_get(ocp.PyTreeCheckpointer().restore(s)) for s in states))
    rows = read_rows(unbroken / "metrics.jsonl")
    for role in ("first", "second"):
        assert any(row.get(f"trained_tokens/{role}") for row in rows)
    assert undocumented_keys(unbroken) == set()
