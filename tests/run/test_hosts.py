"""Two processes with two CPU devices each, joined over loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import time

import jax
import pytest

from marsjax import MarsjaxError
from marsjax.run.hosts import HostConfig, join
from marsjax.run.train import Training, train_flags
from tests.support import tiny_research
from tests.support.commands import ROOT, read_rows
from tests.support.models import assert_trees_close

SYSTEMS = {
    "svc": ["--flagfile=smoke", "--steps=2", "--mesh=fsdp=2,tensor=2"],
    "research": [
        *tiny_research.FLAGS,
        "--search_tool=tests.support.tiny_research:search",
        "--eval_data=facts_test",
        "--eval_tasks=3",
        "--steps=2",
        "--mesh=data=2,fsdp=2",
    ],
}
# Adam's first steps would blow a rounding error in a gradient near 0 up to a whole step.
STEADY = "--adam_epsilon=1e-4"
STALL_SECONDS = 40


@contextlib.contextmanager
def two_hosts(folder, flags, second=()):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with contextlib.ExitStack() as stack:
        processes = []
        for index in range(2):
            own = f"--coordinator={address}", "--process_count=2", f"--process_index={index}"
            command = [sys.executable, "-m", "tests.support.one_host", "2", *flags, *own]
            process = subprocess.Popen(
                [*command, f"--run_dir={folder}/run", *second * index],
                stdout=stack.enter_context((folder / f"{index}.log").open("w")),
                stderr=subprocess.STDOUT,
                cwd=folder,
                env={**os.environ, "PYTHONPATH": str(ROOT)},
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
        yield processes


def log(folder, index):
    return (folder / f"{index}.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("system", SYSTEMS)
def test_two_processes_match_one(system, tmp_path, monkeypatch):
    monkeypatch.setattr("marsjax.systems.research_prompts.read_move", tiny_research.read_move)
    flags = [*SYSTEMS[system], STEADY]
    with two_hosts(tmp_path, flags) as processes:
        one = Training(train_flags([*flags, f"--run_dir={tmp_path}/one"]), jax.devices()[:4])
        one.run()
        assert [p.wait(300) for p in processes] == [0, 0], log(tmp_path, 0) + log(tmp_path, 1)
    assert "step 2/2" in log(tmp_path, 0) and "step" not in log(tmp_path, 1)

    for name in ("metrics.jsonl", "eval.jsonl"):
        rows = (read_rows(tmp_path / run / name) for run in ("run", "one"))
        for ours, theirs in zip(*rows, strict=True):
            untimed = [key for key in theirs if "seconds" not in key]
            assert [ours[key] for key in untimed] == pytest.approx(
                [theirs[key] for key in untimed], abs=1e-5
            )
    groups = read_rows(tmp_path / "run/rollouts/step_000002.jsonl")
    assert len({reply["tokens"] for group in groups for reply in group["replies"]}) > 2

    # The two hosts' checkpoint, opened on one device.
    alone = [*flags, f"--run_dir={tmp_path}/run", "--mesh=auto"]
    restored = Training(train_flags(alone), jax.devices()[:1])
    assert restored.load_latest_weights() == 2
    states = (jax.device_get(run.engine.learning.state) for run in (restored, one))
    assert_trees_close(*states, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("fate", ["killed", "stalled"])
def test_losing_either_host_ends_the_other_with_an_error(fate, victim, tmp_path):
    flags = "--flagfile=smoke", "--steps=9999", "--eval_data="
    with two_hosts(tmp_path, [*flags, f"--stall_seconds={STALL_SECONDS}"]) as processes:
        deadline = time.monotonic() + 200
        while not (tmp_path / "run/flags.txt").exists():
            assert time.monotonic() < deadline and processes[0].poll() is None, log(tmp_path, 0)
            time.sleep(0.1)
        if fate == "killed":
            processes[victim].kill()
        else:
            (tmp_path / f"hang-{processes[victim].pid}").touch()
        assert processes[1 - victim].wait(STALL_SECONDS + 60) != 0
    if fate == "stalled":
        assert "a host has stalled" in log(tmp_path, 0) + log(tmp_path, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("both", "second", "cause"),
    [
        (["--train_data=missing.jsonl"], (), "error: process 0 stopped: cannot read missing.jsonl"),
        ([], ("--seed=1",), "differs from process 0 in --seed"),
    ],
)
def test_a_fault_at_start_up_ends_both(both, second, cause, tmp_path):
    with two_hosts(tmp_path, ["--flagfile=smoke", *both], second) as processes:
        assert all(process.wait(200) != 0 for process in processes)
    assert cause in log(tmp_path, 1)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"coordinator": "somewhere"}, "expected auto, none, cluster or host:port"),
        ({"process_count": 2}, "needs --coordinator"),
        ({"coordinator": "127.0.0.1:1", "process_index": 1}, "over --process_count"),
    ],
)
def test_bad_host_flags(settings, cause):
    with pytest.raises(MarsjaxError, match=cause), join(HostConfig(**settings)):
        pass
