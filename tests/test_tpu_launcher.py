"""`launch/tpu.py` against a stand-in for gcloud, whose two workers are folders on this machine."""

import json
import os
import sys

import pytest

from tests.support.commands import ROOT, run_script

ARGUMENTS = "--name=mars", "--zone=z", "--type=v6e-16", "--spot", "--poll_seconds=0.1"
FLAGS = "--run_dir=gs://bucket/run", "--solver_stop=a b; $(touch x) '"

GCLOUD = """
import pathlib, shutil, subprocess, sys
root = pathlib.Path(__file__).parent
verb, words, state = sys.argv[4], sys.argv[5:], root / "state"
with (root / "calls").open("a") as calls:
    print(verb, file=calls)
workers = [root / "worker0", root / "worker1"]
if verb == "describe":
    print(state.read_text()) if state.exists() else sys.exit("ERROR: NOT_FOUND")
elif verb == "create":
    state.write_text("ACTIVE")
    for worker in workers:
        (worker / "marsjax").mkdir(parents=True)
        shutil.copytree(root / "venv", worker / "marsjax-venv")
elif verb == "delete":
    state.unlink()
    list(map(shutil.rmtree, workers))
elif state.read_text() != "ACTIVE" or (root / "calls").read_text().count("ssh") == 1:
    sys.exit("unreachable")
elif verb == "scp":
    for worker in workers:
        shutil.copytree(words[1], worker / "marsjax-upload", dirs_exist_ok=True)
elif "pip install" not in (script := words[2].removeprefix("--command=")):
    for worker in workers:
        subprocess.run(["bash", "-c", script], cwd=worker, check=True, env={"PATH": "/bin"})
"""
TRAIN = """
import json, os, pathlib, sys
root, index = pathlib.Path.cwd().parents[1], 1 - int(pathlib.Path.cwd().parent.name[-1])
print(f"process {index} of 2")
if "--warned" in sys.argv and (root / "calls").read_text().count("scp") == 2:
    sys.exit(143)  # SIGTERM, on a slice that is still there
if index == 0:
    print(json.dumps([sys.argv[3:], os.environ.get("SERPER_API_KEY")]))
    if not (root / "preempted").exists():
        (root / "preempted").touch()
        (root / "state").write_text("SUSPENDED")
        sys.exit(9)
    sys.exit(int("--fail" in sys.argv))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the workers' scripts read /proc")
@pytest.mark.parametrize("more", [(), ("--fail",), ("--warned",)])
def test_a_preempted_run_resumes_and_a_failed_one_does_not(more, tmp_path, monkeypatch):
    (tmp_path / "venv/bin").mkdir(parents=True)
    (tmp_path / "train.py").write_text(TRAIN)
    python = f'#!/bin/sh\nexec {sys.executable} {tmp_path}/train.py "$@"'
    for path, text in (("gcloud", f"#!{sys.executable}{GCLOUD}"), ("venv/bin/python", python)):
        (tmp_path / path).write_text(text)
        (tmp_path / path).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SERPER_API_KEY", "s3 'cret")
    result = run_script("launch/tpu.py", *ARGUMENTS, "--", *FLAGS, *more, cwd=ROOT, timeout=60)
    assert result.returncode == ("--fail" in more), result.stderr
    calls = (tmp_path / "calls").read_text().split()
    assert [c for c in calls if c in ("create", "delete")] == ["create", "delete", "create"]
    assert calls[calls.index("ssh") + 1] == "describe"  # nothing is started blind
    shown = result.stdout.rpartition("preempted")[2]
    assert shown.count(json.dumps([[*FLAGS, *more], "s3 'cret"])) == 1
    assert "process 0 of 2" in shown and "process 1 of 2" not in shown


def test_a_dry_run_prints_each_step_and_no_key(monkeypatch):
    monkeypatch.setenv("SERPER_API_KEY", "s3cret")
    result = run_script("launch/tpu.py", *ARGUMENTS, "--dry_run", "--", *FLAGS, cwd=ROOT)
    assert result.returncode == 0 and "s3cret" not in result.stdout
    for step in (
        "queued-resources create mars",
        "v2-alpha-tpuv6e --spot",
        "--python 3.12",
        "nohup",
    ):
        assert step in result.stdout


def test_a_run_folder_that_would_be_lost_is_refused():
    result = run_script("launch/tpu.py", *ARGUMENTS, "--dry_run", "--", "--run_dir=runs", cwd=ROOT)
    assert result.returncode == 2 and "--run_dir=gs://" in result.stderr
