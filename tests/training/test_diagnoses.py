"""Runs at a wrong rate are told so, in the terminal and in the report."""

import types

import jax
import pytest

from marsjax.commands.parsing import TRAIN
from marsjax.errors import NotLearning
from marsjax.store.run_folder import EVAL_LOG, METRICS_LOG
from marsjax.training import monitor
from marsjax.training.run import TrainingRun
from tests.support.runs import train

SHORT = "--eval_data=", "--checkpoint_every=0"


def warnings_of_puzzles(run_dir, capsys, factor, steps):
    """Trains the first command's model at a multiple of its rate, with a smaller batch."""
    rate = TRAIN.config_from_flags(["--flagfile=puzzles"]).optimizer.learning_rate * factor
    flags = "--flagfile=puzzles", "--schedule=constant", "--groups_per_update=24", *SHORT
    own = "--row_lengths=256", f"--learning_rate={rate}", f"--steps={steps}", f"--run_dir={run_dir}"
    TrainingRun(TRAIN.config_from_flags([*flags, *own]), jax.devices()[:1]).run()
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_the_right_rate_gets_no_warning(tmp_path, capsys):
    assert not warnings_of_puzzles(tmp_path, capsys, 1, steps=12)


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_a_rate_30_times_too_high_is_told_once(tmp_path, capsys):
    [warning] = warnings_of_puzzles(tmp_path, capsys, 30, steps=5)
    assert "the learning rate is too high" in warning and "--learning_rate=" in warning


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_a_rate_100_times_too_low_is_told_once_though_the_run_was_resumed(tmp_path, capsys):
    assert not warnings_of_puzzles(tmp_path, capsys, 0.01, steps=7)
    [warning] = warnings_of_puzzles(tmp_path, capsys, 0.01, steps=12)
    assert "the learning rate is too low" in warning
    assert warning.removeprefix("warning: ") in (tmp_path / "report.html").read_text()


def test_a_high_rate_is_blamed_for_the_stop_that_follows(tmp_path):
    with pytest.raises(NotLearning, match="because the learning rate is too high") as stop:
        train(tmp_path, *SHORT, "--learning_rate=1", "--steps=20", "--patience=20")
    assert "grader" not in str(stop.value)


def test_a_very_long_run_is_looked_at_less_often_but_after_each_evaluation(monkeypatch):
    logs, looks = {METRICS_LOG: [], EVAL_LOG: []}, []
    monkeypatch.setattr(monitor, "diagnoses", lambda run: looks.append(len(run.metrics)) or {})
    monkeypatch.setattr(monitor, "rate_as_cause", lambda run: None)
    folder = types.SimpleNamespace(flags={}, rows=logs.get)
    sizes = {"total_steps": 0, "slots": 1, "groups_per_update": 1, "max_nonfinite_updates": 1}
    watcher = monitor.Monitor(folder, None, None, None, roles=(), trained_roles=(), **sizes)
    for _ in range(50_000):
        logs[METRICS_LOG].append({})
        watcher.warn_of_trouble()
    assert looks[:1000] == list(range(1, 1001)) and sum(looks) < 1100 * 50_000
    logs[EVAL_LOG].append({})
    watcher.warn_of_trouble()
    assert looks[-2] < looks[-1] == 50_000
