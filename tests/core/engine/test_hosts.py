"""Two processes with two CPU devices each, joined over loopback."""

import contextlib
import functools
import os
import shutil
import signal
import socket

import jax
import pytest

from marsjax import MarsjaxError
from marsjax.commands.parsing import TRAIN
from marsjax.startup.cluster import HostConfig, join
from marsjax.training.resume import restore_latest
from marsjax.training.run import TrainingRun
from tests.support import stand_ins, tiny_research
from tests.support.commands import read_rows
from tests.support.models import assert_trees_close
from tests.support.processes import running
from tests.support.runs import (
    assert_no_group_lost_or_repeated,
    latest_checkpoint,
    saved_steps,
    train,
)

SYSTEMS = {
    "svc": ["--flagfile=smoke", "--steps=2", "--mesh=fsdp=2,tensor=2"],
    "research": [
        *tiny_research.WITH_SEARCH,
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
def two_hosts(folder, flags, second=(), prepare=(None, None)):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with contextlib.ExitStack() as stack:
        both = [*flags, f"--coordinator={address}", "--process_count=2", f"--run_dir={folder}/run"]
        own = [both, [*both, "--process_index=1", *second]]
        yield [
            stack.enter_context(running(own[n], folder / f"{n}.log", 2, prepare[n])) for n in (0, 1)
        ]


def log(folder, index):
    return (folder / f"{index}.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("system", ["svc", "research"])
def test_two_processes_match_one(system, tmp_path, monkeypatch):
    monkeypatch.setattr("marsjax.systems.research.prompts.read_move", tiny_research.read_move)
    flags = [*SYSTEMS[system], STEADY]
    with two_hosts(tmp_path, flags) as processes:
        one = TrainingRun(
            TRAIN.config_from_flags([*flags, f"--run_dir={tmp_path}/one"]), jax.devices()[:4]
        )
        one.run()
        assert [p.wait(300) for p in processes] == [0, 0], log(tmp_path, 0) + log(tmp_path, 1)
    assert "step 2/2" in log(tmp_path, 0) and "step" not in log(tmp_path, 1)

    for name in ("metrics.jsonl", "eval.jsonl"):
        rows = (read_rows(tmp_path / run / name) for run in ("run", "one"))
        for ours, theirs in zip(*rows, strict=True):
            # That digest covers the modules imported from the tool's folder, of which we have more.
            for key in (key for key in theirs if "second" not in key and key != "scoring"):
                if key == "intervals":  # which approx cannot take whole
                    for score, ends in theirs[key].items():
                        assert ours[key][score] == pytest.approx(ends, abs=1e-5), score
                else:
                    assert ours[key] == pytest.approx(theirs[key], abs=1e-5), key
    groups = read_rows(tmp_path / "run/rollouts/step_000002.jsonl")
    assert len({reply["tokens"] for group in groups for reply in group["replies"]}) > 2

    # The two hosts' checkpoint, opened on one device.
    alone = [*flags, f"--run_dir={tmp_path}/run", "--mesh=auto"]
    restored = TrainingRun(TRAIN.config_from_flags(alone), jax.devices()[:1])
    checkpoint_id, _ = restore_latest(restored.worker, restored.folder)
    assert checkpoint_id.step == 2
    states = (jax.device_get(run.worker.state) for run in (restored, one))
    assert_trees_close(*states, 1e-3)
    restored.close()


@pytest.mark.slow
def test_adapters_and_a_frozen_role_resume_bit_for_bit_on_two_hosts(tmp_path):
    roles = "--lora_rank=4", "--adapter_per_role", "--frozen_roles=corrector", "--eval_data="
    flags = [*SYSTEMS["svc"], *roles, "--steps=3", "--checkpoint_every=1", "--learning_rate=1e-2"]
    checksums = []
    for _ in range(2):
        shutil.rmtree(tmp_path / "run/checkpoints/3", ignore_errors=True)
        with two_hosts(tmp_path, flags) as processes:
            assert [p.wait(300) for p in processes] == [0, 0], log(tmp_path, 0) + log(tmp_path, 1)
        checksums.append(latest_checkpoint(tmp_path / "run").checksums)
    assert "resuming at step 2" in log(tmp_path, 0) and checksums[0] == checksums[1]
    rows = read_rows(tmp_path / "run/metrics.jsonl")
    assert len(rows) == 3 and all(row["grad_norm"] > 0 for row in rows)
    assert all((row["logprob_gap"] or 0) < 1e-5 for row in rows)


@pytest.mark.slow
def test_two_hosts_take_one_kernel_and_one_cache_though_only_one_has_trouble(tmp_path):
    flags = [*SYSTEMS["svc"], "--eval_data=", "--nodeterministic"]
    backends = "a", "b", "c"
    # Alone, process 0 would take "a", and process 1 "b".
    first = {"a": "right", "b": "slow", "c": "a little slow", "xla": "slow"}
    second = {"a": "wrong", "b": "right", "c": "a little slow", "xla": "slow"}
    install = functools.partial(stand_ins.prepare_process, compiles_ahead=True)
    prepare = [
        functools.partial(install, tmp_path / "cache0", backends, first),
        functools.partial(install, tmp_path / "cache1", backends, second, refused_loads={1}),
    ]
    with two_hosts(tmp_path, flags, prepare=prepare) as processes:
        assert [p.wait(300) for p in processes] == [0, 0], log(tmp_path, 0) + log(tmp_path, 1)
    for index in (0, 1):
        assert "paged attention: c in blocks" in log(tmp_path, index)
        assert "cache shrinks from 2,656 to 2,320 tokens" in log(tmp_path, index)
        ahead, later = log(tmp_path, index).split("cache shrinks")
        for name, count in (("decode", 2), ("prefill", 2), ("add_gradient", 1)):
            line = f"Finished XLA compilation of jit({name})"
            assert (ahead.count(line), later.count(line)) == (count, 0)
    assert "a in blocks of 32 failed on another host" in log(tmp_path, 0)
    assert [row["grad_norm"] > 0 for row in read_rows(tmp_path / "run/metrics.jsonl")] == [True] * 2


@pytest.mark.slow
def test_sigterm_to_either_host_saves_and_ends_both_and_one_host_goes_on(tmp_path):
    flags, run_dir = [*SYSTEMS["svc"], STEADY, "--steps=9999", "--eval_data="], tmp_path / "run"
    for victim in (1, 0):
        with two_hosts(tmp_path, flags) as processes:
            processes[0].wait_for(lambda: processes[0].output.count("| reward") >= 2)
            os.kill(processes[victim].pid, signal.SIGTERM)
            assert [p.wait(60) for p in processes] == [143] * 2, log(tmp_path, 0) + log(tmp_path, 1)
        assert all("stopped by SIGTERM: saved at step" in p.output for p in processes)
        if victim:  # the next start finds a later checkpoint that only process 1 cannot read
            step = saved_steps(run_dir)[-1]
            later = shutil.copytree(run_dir / f"checkpoints/{step}", run_dir / "checkpoints/999")
            shutil.rmtree(later / "state/ocdbt.process_1")
    assert "999/state is damaged" in log(tmp_path, 0)
    assert f"resuming at step {step}," in log(tmp_path, 0)
    train(run_dir, f"--steps={saved_steps(run_dir)[-1] + 2}", "--eval_data=")
    assert_no_group_lost_or_repeated(run_dir)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fate", "victim"),
    [
        ("killed", 0),
        ("stalled", 1),
        ("killed", 1),
        ("stalled", 0),
    ],
)
def test_losing_either_host_ends_the_other_with_an_error(fate, victim, tmp_path):
    flags = "--flagfile=smoke", "--steps=9999", "--eval_data="
    with two_hosts(tmp_path, [*flags, f"--stall_seconds={STALL_SECONDS}"]) as processes:
        processes[0].wait_for(lambda: "step    1/" in processes[0].output)
        if fate == "killed":
            processes[victim].kill()
        else:
            processes[victim].hang()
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
    # Process 0 learns that another has left when its heartbeat stops, and this shortens the wait.
    flags = ["--flagfile=smoke", f"--stall_seconds={STALL_SECONDS}", *both]
    with two_hosts(tmp_path, flags, second) as processes:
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


@pytest.mark.slow
def test_two_hosts_evaluate_a_checkpoint(unbroken, tmp_path):
    shutil.copytree(unbroken[0], tmp_path / "run")
    flags = "evaluate", "--samples=4", "--mesh=fsdp=2,tensor=2"
    with two_hosts(tmp_path, flags) as processes:
        assert [p.wait() for p in processes] == [0, 0], log(tmp_path, 0) + log(tmp_path, 1)
    assert "1 tasks x 4" in log(tmp_path, 0) and "tasks" not in log(tmp_path, 1)
