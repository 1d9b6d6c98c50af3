"""Runs that lose their terminal or their pipe, or whose process is killed by the user's code."""

import ctypes
import dataclasses
import functools
import os
import pty
import random
import resource
import signal
from pathlib import Path

import jax
import pytest

import marsjax
from marsjax.commands.parsing import TRAIN
from marsjax.core.engine.worker import Worker
from marsjax.training import checkpoint_manager
from marsjax.training.run import TrainingRun
from tests.support.commands import read_rows
from tests.support.processes import running
from tests.support.runs import latest_checkpoint, logged_groups, saved_steps, train
from tests.support.scripted import user

SMOKE = "--flagfile=smoke", "--run_dir=run", "--eval_data="
# Those of the smoke run, whose compiled programs then serve.
SHAPES = (
    "--model=tiny --train_data=arithmetic:3 --slots=15 --decode_steps=4 --prefill_tokens=48 "
    "--row_lengths=256 --learning_rate=1e-3"
)


def after_update(number, action):
    """Does `action` in the first decode after that update has been logged."""
    decode, actions = Worker.decode, [action]

    def decode_after_action(*arguments):
        if actions and len(read_rows(Path("run/metrics.jsonl"))) == number:
            actions.pop()()
        return decode(*arguments)

    Worker.decode = decode_after_action


def hang_up_later(disposition):
    signal.signal(signal.SIGHUP, disposition)
    window, terminal = pty.openpty()
    for stream in (1, 2):
        os.dup2(terminal, stream)
    after_update(1, lambda: (os.close(window), signal.raise_signal(signal.SIGHUP)))


def close_pipe_later():
    reader, writer = os.pipe()
    os.dup2(writer, 1)
    after_update(1, lambda: os.close(reader))


@pytest.mark.parametrize(
    ("prepare", "status", "step"),
    [
        (functools.partial(hang_up_later, signal.SIG_DFL), 129, 1),
        (functools.partial(hang_up_later, signal.SIG_IGN), 0, 3),
        (close_pipe_later, 141, 2),
    ],
    ids=["hang-up", "nohup", "head"],
)
def test_a_run_that_loses_its_output_keeps_its_updates(tmp_path, prepare, status, step):
    with running([*SMOKE, "--steps=3"], tmp_path / "log", prepare=prepare) as run:
        assert run.wait() == status, run.output
    assert saved_steps(tmp_path / "run") == [step]
    assert "Traceback" not in run.output and "stopped" not in run.output


def crash_after_two_updates():
    if len(read_rows(Path("run/metrics.jsonl"))) == 2:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)


def crashing_grader(text, answers):
    crash_after_two_updates()
    return len(text) % 2


def test_finished_updates_survive_a_grader_that_crashes_the_process(tmp_path):
    flags = (
        f"--system=single --grader={__name__}:crashing_grader --run_dir=run --group_size=4 "
        "--solver_max_prompt_tokens=160 --solver_max_tokens=12 --groups_per_update=1 "
        f"--max_open_tasks=1 --synchronous {SHAPES}"
    )
    with running(flags.split(), tmp_path / "log") as run:
        assert run.wait() == -signal.SIGSEGV, run.output
    assert saved_steps(tmp_path / "run") == [1, 2] and "step   2/100" in run.output


def by_length(text, answers):
    return len(text) % 2


@pytest.mark.parametrize(
    ("flags", "is_large", "steps"),
    [
        ([f"--grader={__name__}:by_length"], False, [1, 2, 3]),
        ([f"--grader={__name__}:by_length", "--checkpoint_every=0"], False, [3]),
        ([f"--grader={__name__}:by_length"], True, [3]),
        ([], False, [3]),
    ],
)
def test_only_a_run_with_users_code_and_cheap_saves_saves_each_update(
    tmp_path, monkeypatch, flags, is_large, steps
):
    if is_large:
        monkeypatch.setattr(checkpoint_manager, "_SMALL_STATE_BYTES", 0)
        monkeypatch.setattr(checkpoint_manager, "_GUESSED_BYTES_PER_SECOND", 1)
    saving = "--checkpoint_every=50", "--keep_checkpoints=3"
    train(tmp_path, "--eval_data=", "--steps=3", *saving, *flags)
    assert saved_steps(tmp_path) == steps


class Dice:
    def __init__(self, seed):
        self._random, self.moves = random.Random(seed), 0

    def step(self):
        self.moves += 1
        return [self.moves, self._random.randrange(10**6)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Game(marsjax.System):
    """Gives a group after each move, and checks that its environment is in step."""

    player: marsjax.Role = marsjax.Role("player", max_prompt_tokens=160, max_tokens=12)
    seeded: bool = marsjax.option(True, "Whether the environment is deterministic.")

    async def rollout(self, ctx, task):
        env = Dice(ctx.seed("env") if self.seeded else None)
        for move in range(1, 6):
            moves, roll = await ctx.call(env.step)
            assert moves == move
            turns = await ctx.generate(self.player, [user(f"{move}: {roll}")], n=2)
            ctx.emit(marsjax.Group.score(turns, [0, 1]))

    async def answer(self, ctx, question):
        return ""


def play(run_dir, steps, seeded):
    flags = (
        f"--system={__name__}:Game --seeded={seeded} --run_dir={run_dir} --steps={steps} "
        f"--groups_per_update=4 --max_open_tasks=2 --segment_tokens=4 --deterministic {SHAPES}"
    )
    TrainingRun(TRAIN.config_from_flags(flags.split()), jax.devices()[:1]).run()
    return logged_groups(run_dir), latest_checkpoint(run_dir).checksums


def test_a_run_with_a_seeded_environment_resumes_bit_for_bit(tmp_path, capsys):
    play(tmp_path / "resumed", 1, seeded=True)
    assert play(tmp_path / "resumed", 3, seeded=True) == play(tmp_path / "whole", 3, seeded=True)
    assert "start again" not in capsys.readouterr().err


def test_tasks_with_unseeded_environments_start_again_and_give_each_move_once(tmp_path, capsys):
    play(tmp_path, 1, seeded=False)
    groups, _ = play(tmp_path, 3, seeded=False)
    assert "2 of the open tasks must start again" in capsys.readouterr().err
    ids = [reply["id"] for group in groups for reply in group["replies"]]
    assert len(ids) == len(set(ids)) and sum(group["task"] == 0 for group in groups) == 5
