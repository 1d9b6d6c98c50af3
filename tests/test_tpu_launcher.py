"""`launch/tpu.py` against a stand-in for gcloud, whose two workers are folders on this machine."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from marsjax import MarsjaxError
from marsjax.commands.preflight import prepare
from marsjax.flags.flagfiles import expand
from tests.support.commands import ROOT, run_script
from tests.support.trackers import keep_local

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the workers' scripts read /proc")

ARGUMENTS = "--name=mars", "--zone=z", "--type=v6e-16", "--spot", "--poll_seconds=0.1"
FLAGS = "--run_dir=gs://bucket/run", "--solver_stop=a b; $(touch x) '"

GCLOUD = """
import json, os, pathlib, shutil, subprocess, sys
root = pathlib.Path(__file__).parent
verb, words, state = sys.argv[4], sys.argv[5:], root / "state"
with (root / "calls").open("a") as calls:
    print(verb, file=calls)
with (root / "command_lines").open("a") as command_lines:
    print(*sys.argv, file=command_lines)
workers = [root / "worker0", root / "worker1"]
# A test may give the code to run instead, by a verb and the number of its call.
number = (root / "calls").read_text().split().count(verb)
if mishap := json.loads((root / "mishaps").read_text()).get(f"{verb} {number}"):
    exec(mishap)
elif verb == "describe":
    print(state.read_text()) if state.exists() else sys.exit("ERROR: NOT_FOUND")
elif verb == "create":
    state.write_text("ACTIVE")
    for worker in workers:
        (worker / "marsjax").mkdir(parents=True)
        shutil.copytree(root / "venv", worker / "marsjax-venv")
elif verb == "delete":
    state.unlink()
    list(map(shutil.rmtree, filter(os.path.exists, workers)))
elif not state.exists() or state.read_text() != "ACTIVE":
    sys.exit("unreachable")
elif (root / "calls").read_text().count("ssh") == 1:
    sys.exit("unreachable")
elif verb == "scp":
    if words[3] == "--worker=all":
        sys.exit("SSH Key is not present in the SSH agent.")
    worker = workers[int(words[3][-1])]
    shutil.copytree(words[1], worker / "marsjax-upload", dirs_exist_ok=True)
    shutil.unpack_archive(worker / "marsjax-upload/code.tar.gz", worker / "marsjax")
elif "pip install" not in (script := words[2].removeprefix("--command=")):
    for worker in workers * (2 if "nohup" in script else 1):  # as if the connection had dropped
        subprocess.run(["bash", "-c", script], cwd=worker, check=True, env={"PATH": "/bin"})
"""
# Process 0 meets the next of the test's fates at each start.
TRAIN = """
import json, os, pathlib, signal, sys, time
root, index = pathlib.Path.cwd().parents[1], 1 - int(pathlib.Path.cwd().parent.name[-1])
print(f"process {index} of 2")
if index == 0:
    print(json.dumps([sys.argv[3:], os.environ.get("SERPER_API_KEY")]), flush=True)
    fate, *later = json.loads((root / "fates").read_text())
    (root / "fates").write_text(json.dumps(later))
    if fate == "gone":
        (root / "state").unlink()
    elif fate.startswith("SUSPEND"):
        (root / "state").write_text(fate)
    elif fate == "reboot":
        os.kill(os.getppid(), signal.SIGKILL)
    elif fate == "shutdown":
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(1)
        print("saved")
    sys.exit({"done": 0, "shutdown": 143}.get(fate, 1))
"""


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Returns the launcher's result, and the verbs that gcloud was given."""
    (tmp_path / "venv/bin").mkdir(parents=True)
    (tmp_path / "train.py").write_text(TRAIN)
    python = f'#!/bin/sh\nexec {sys.executable} {tmp_path}/train.py "$@"'
    for path, text in (("gcloud", f"#!{sys.executable}{GCLOUD}"), ("venv/bin/python", python)):
        (tmp_path / path).write_text(text)
        (tmp_path / path).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SERPER_API_KEY", "s3 'cret")

    def run(fates, options=("--skip_check",), flags=(), mishaps=None, cwd=ROOT):
        (tmp_path / "mishaps").write_text(json.dumps(mishaps or {}))
        (tmp_path / "fates").write_text(json.dumps(fates))
        (tmp_path / "calls").touch()
        words = *ARGUMENTS, *options, "--", *FLAGS, *flags
        result = run_script("launch/tpu.py", *words, cwd=cwd, timeout=180)
        assert (tmp_path / "fates").read_text() == "[]", result.stderr
        return result, (tmp_path / "calls").read_text().split()

    return run


@pytest.mark.parametrize("last", ["done", "fail"])
def test_a_preempted_run_resumes_and_a_failed_one_does_not(launch, last):
    result, calls = launch(["SUSPENDED\tSERVICE", last])
    assert result.returncode == (last == "fail"), result.stderr
    assert [c for c in calls if c in ("create", "delete")] == ["create", "delete", "create"]
    assert calls[calls.index("ssh") + 1] == "describe"  # nothing is started blind
    shown = result.stdout.rpartition("preempted")[2]
    assert shown.count(json.dumps([[*FLAGS], "s3 'cret"])) == 1
    assert "process 0 of 2" in shown and "process 1 of 2" not in shown


def test_a_hosts_restart_resumes_the_run_once_it_has_saved(launch):
    result, calls = launch(["shutdown", "reboot", "done"])
    assert result.returncode == 0 and calls.count("create") == 1
    assert result.stdout.index("saved") < result.stdout.index("preempted")


def test_restarts_are_bounded(launch):
    result, _ = launch(["reboot"] * 2, ("--skip_check", "--max_restarts=1"))
    assert result.returncode == 1 and "interrupted 2 times in a row" in result.stderr


@pytest.mark.parametrize("fate", ["gone", "SUSPENDED\tUSER"])
def test_a_slice_that_the_user_deletes_is_not_rented_again(launch, fate):
    result, calls = launch([fate], ("--skip_check", "--project=p"))
    assert result.returncode == 1 and calls.count("create") == 1
    assert "deleted by a user" in result.stderr and "--force --zone=z --project=p" in result.stderr


def test_a_queued_request_that_the_user_deletes_is_not_made_again(launch):
    result, calls = launch([], mishaps={"describe 1": "print('WAITING_FOR_RESOURCES')"})
    assert "deleted by a user" in result.stderr and "create" not in calls


def test_an_outage_does_not_leave_a_request_to_be_billed_unwatched(launch):
    outage = {f"describe {number}": "sys.exit('no network')" for number in range(2, 7)}
    result, _ = launch(["done"], mishaps=outage)
    assert result.returncode == 0 and result.stderr.count("describe failed: no network") == 5


def test_a_gcloud_that_never_answers_ends_the_launcher(launch):
    signed_out = {f"describe {number}": "sys.exit('signed out')" for number in range(1, 4)}
    result, calls = launch([], mishaps=signed_out)
    assert result.returncode == 1 and "signed out" in result.stderr and "create" not in calls


def test_only_the_first_request_is_given_up_at_once(launch):
    unfilled = "state.write_text('FAILED')"
    result, calls = launch([], mishaps={"create 1": unfilled})
    assert "describe mars --zone=z" in result.stderr and calls.count("create") == 1
    refusals = {f"create {number}": "sys.exit('no quota')" for number in range(3, 6)}
    result, _ = launch(["SUSPENDED\tSERVICE", "done"], mishaps=refusals | {"create 6": unfilled})
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("poll", "shown"),
    [
        ("sys.exit('Permission denied')", "is active, but some workers do not answer ssh: Perm"),
        ("pass", "do not answer ssh"),
        ("print('marsjax-state:0')", "do not answer ssh"),
        (r"os.write(1, b'\xff\n' + b'marsjax-state:running\n' * 2)", "\N{REPLACEMENT CHARACTER}"),
        (r"print('stmarsjax-state:running\nep 1\nmarsjax-state:1')", "step 1"),
    ],
    ids=["refused", "no worker", "one worker", "not UTF-8", "interleaved"],
)
def test_a_bad_poll_is_shown_and_does_not_end_the_run(launch, poll, shown):
    result, _ = launch(["done"], mishaps={"ssh 5": poll})  # the first after the start
    assert result.returncode == 0 and shown in result.stdout + result.stderr


def test_following_a_live_run_says_that_the_flags_wait(launch, tmp_path):
    (tmp_path / "state").write_text("ACTIVE")
    polls = {"ssh 1": "print('marsjax-state:running')", "ssh 2": "print('marsjax-state:0')"}
    result, calls = launch([], mishaps=polls)
    assert "already on this slice" in result.stdout and "scp" not in calls


def test_a_terminated_launcher_says_how_to_stop_paying(launch):
    result, _ = launch([], mishaps={"describe 2": "os.kill(os.getppid(), 15)"})
    assert result.returncode == 143 and "To stop paying" in result.stderr


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "checkout/launch").mkdir(parents=True)
    (tmp_path / "checkout/launch/train.py").write_text("as launched")
    return tmp_path / "checkout"


def test_a_restart_gets_the_code_as_it_was_launched(launch, checkout, tmp_path):
    subprocess.run(["git", "init", "-q"], cwd=checkout, check=True)
    (tmp_path / "outside").write_text("linked")
    (checkout / "link").symlink_to(tmp_path / "outside")
    edit = "pathlib.Path('launch/train.py').write_text('edited'); sys.exit(1)"
    launch(["SUSPENDED\tSERVICE", "done"], mishaps={"delete 1": edit}, cwd=checkout)
    assert (tmp_path / "worker0/marsjax/launch/train.py").read_text() == "as launched"
    assert not (tmp_path / "worker0/marsjax/link").is_symlink()


def test_a_folder_that_git_cannot_list_rents_nothing(launch, checkout):
    result, calls = launch([], cwd=checkout)
    assert result.returncode == 1 and "cannot pack the checkout" in result.stderr and not calls


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("--lerning_rate=3", "did you mean --learning_rate"), ("--train_data=no.csv", "no.csv")],
)
def test_a_mistake_in_the_flags_rents_nothing(launch, flag, cause):
    result, calls = launch([], (), ["--model=tiny", flag])
    assert result.returncode == 1 and cause in result.stderr and not calls


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--flagfile=mars_8b"], "needs SERPER_API_KEY"),
        (["--trackers=wandb"], "needs WANDB_API_KEY"),
        (["--trackers=mlflow"], "needs a server's address in MLFLOW_TRACKING_URI"),
        (["--warm_start=no.jsonl"], "no.jsonl"),
        (["--prompts=no.toml"], "no.toml"),
        (["--answer_pattern=("], "no regular expression"),
        (["--chat_template=no.jinja"], "no.jinja"),
        (["--system=research", "--corpus=papers"], "--corpus=papers: no such"),
    ],
)
def test_the_check_finds_what_would_stop_a_run_at_its_start(monkeypatch, tmp_path, flags, cause):
    keep_local(monkeypatch, tmp_path)
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.delenv("SERPER_API_KEY", raising=False)
    with pytest.raises(MarsjaxError, match=cause):
        prepare(["--model=tiny", "--train_data=arithmetic", *flags])


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("configs/*.flags")), ids=lambda path: path.stem)
def test_every_recipe_passes_the_check(monkeypatch, recipe):
    monkeypatch.setenv("SERPER_API_KEY", "key")
    monkeypatch.chdir(ROOT)
    prepare([f"--flagfile={recipe}", "--train_data=gs://bucket/tasks.jsonl"])


def test_the_check_does_not_wait_for_the_chats_that_made_puzzler(monkeypatch):
    monkeypatch.setattr("marsjax.data.thinking_puzzles.thinking_demonstrations", pytest.fail)
    assert "--warm_start=thinking_puzzles" in prepare(["--flagfile=puzzler"]).arguments


def test_what_a_users_code_imports_and_its_flags_name_is_sent(tmp_path, monkeypatch):
    files = {
        "mine/system.py": "import dataclasses, marsjax, sent_helpers.text\n"
        "@dataclasses.dataclass(frozen=True)\nclass Mine(marsjax.Single):\n    table: str = ''",
        "mine/sent_helpers/text.py": "",
        "library/sent_graders/__init__.py": "",
        "library/sent_graders/exact.py": "def grade(text, answers): return 1",
        "table.csv": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "library")
    flags = f"--system={tmp_path}/mine/system.py:Mine", "--grader=sent_graders.exact:grade"
    sent = prepare([*flags, f"--table={tmp_path}/table.csv"], is_dry_run=True)
    assert f"--table=.sent{tmp_path}/table.csv" in sent.arguments
    assert sent.files.keys() >= {
        Path(f".sent{tmp_path}/table.csv"),
        Path(f".sent{tmp_path}/mine/sent_helpers/text.py"),
        Path("sent_graders/__init__.py"),
        Path("sent_graders/exact.py"),
    }


AGENT = """
import dataclasses, os, marsjax
@dataclasses.dataclass(frozen=True, kw_only=True)
class Keyed(marsjax.Agent):
    hook: str = marsjax.option("", "A key by no usual name.", marsjax.Trait.SECRET)
    tool_url: str = ""
def agent(task, urls):
    import openai
    return os.environ["MY_TOOL_TOKEN"]
"""


def test_the_workers_get_the_extras_and_keys_that_the_flags_need(launch, tmp_path, monkeypatch):
    keep_local(monkeypatch, tmp_path)
    (tmp_path / "netrc").write_text("machine 127.0.0.1:0 login user password inv3nted-login")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/agent.py").write_text(AGENT)
    sent = "ENDPOINT_API_KEY MLFLOW_TRACKING_TOKEN MY_TOOL_TOKEN OPENAI_API_KEY NAMED".split()
    for name in [*sent, "UNRELATED_API_KEY"]:
        monkeypatch.setenv(name, f"inv3nted-{name}")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:0")
    flags = f"""--model=tiny --train_data=arithmetic --system={tmp_path}/mine/agent.py:Keyed
    --agent={tmp_path}/mine/agent.py:agent --roles=a,b --trackers=wandb,mlflow --endpoint_roles=b
    --endpoint_model=m --endpoint_url=http://127.0.0.1:0 --hook inv3nted-hook
    --tool_url=wss://host/?key=inv3nted-query""".split()
    monkeypatch.setattr(sys.modules[__name__], "FLAGS", FLAGS[:1])
    result, _ = launch(["done"], ["--env=NAMED"], flags)

    command_lines, upload = (
        (tmp_path / "command_lines").read_text(),
        tmp_path / "worker1/marsjax-upload",
    )
    assert "inv3nted" not in command_lines + result.stdout + result.stderr
    assert "set -- '.[tpu,server,mlflow,wandb]'" in command_lines
    assert (upload / "requirements.txt").read_text() == "openai"
    keys = (upload / "keys").read_text()
    assert all(f"export {name}=inv3nted-{name}\n" in keys for name in sent)
    assert "WANDB_API_KEY=inv3nted-login" in keys and "MLFLOW_TRACKING_URI=" in keys
    assert "UNRELATED" not in keys and "WANDB_DIR" not in keys
    [shown] = [line for line in result.stdout.splitlines() if line.startswith("[[")]
    monkeypatch.chdir(tmp_path / "worker1/marsjax")
    given = list(expand(json.loads(shown)[0]))
    assert given[-2:] == ["--hook=inv3nted-hook", "--tool_url=wss://host/?key=inv3nted-query"]


def test_a_plain_run_needs_no_extra_and_a_hub_model_gets_the_stored_login(monkeypatch):
    monkeypatch.setattr("huggingface_hub.get_token", lambda: "inv3nted")
    assert prepare(["--model=tiny", "--train_data=arithmetic"]).needs == ([], [], {})
    needs = prepare(["--model=lab/gated", "--train_data=arithmetic"]).needs
    assert needs.variables == {"HF_TOKEN": "inv3nted"}


def test_a_corpus_is_sent_with_its_linked_folders(tmp_path):
    for folder in ("corpus", "papers"):
        (tmp_path / folder).mkdir()
    (tmp_path / "papers/a.txt").touch()
    (tmp_path / "corpus/linked").symlink_to(tmp_path / "papers")
    (tmp_path / "papers/back").symlink_to(tmp_path / "corpus")
    sent = prepare(["--system=research", f"--corpus={tmp_path}/corpus"], is_dry_run=True)
    assert sent.files[Path(f".sent{tmp_path}/corpus/linked/a.txt")] == tmp_path / "papers/a.txt"


def test_local_tasks_code_and_requirements_reach_the_workers(launch, tmp_path):
    (mine := tmp_path / "mine").mkdir()
    files = {
        "a.jsonl": '{"question": "?", "answer": 1}',
        "its_helper.py": "",
        "grader.py": "import its_helper\ndef grade(text, answers): return 1",
        "run.flags": f"--train_data=arithmetic,{mine}/*.jsonl\n--grader={mine}/grader.py:grade",
        "requirements.txt": "reasoning-gym",
    }
    for name, text in files.items():
        (mine / name).write_text(text)
    options = [f"--requirements={mine}/requirements.txt"]
    result, _ = launch(["done"], options, ["--model=tiny", f"--flagfile={mine}/run.flags"])
    [shown] = [line for line in result.stdout.splitlines() if line.startswith("[[")]
    flags = dict(flag.split("=", 1) for flag in json.loads(shown)[0])
    assert flags["--train_data"] == f"arithmetic,.sent{mine}/*.jsonl" and "--flagfile" not in flags
    assert flags["--grader"] == f".sent{mine}/grader.py:grade"
    sent = {path.name for path in (tmp_path / f"worker1/marsjax/.sent{mine}").iterdir()}
    assert sent == {"a.jsonl", "its_helper.py", "grader.py"}
    assert (tmp_path / "worker1/marsjax-upload/requirements.txt").read_text() == "reasoning-gym"


@pytest.mark.parametrize(("locked", "status"), [(2, 0), (99, 1)])
def test_installing_waits_out_apts_lock_and_never_goes_on_without_the_sandbox(
    tmp_path, locked, status
):
    (tmp_path / "marsjax-upload").mkdir()
    (tmp_path / "marsjax-upload/keys").touch()
    stand_ins = f"""
    command() {{ test -e installed; }}
    sudo() {{ echo >> tries; test "$(wc -l < tries)" -gt {locked} && touch installed; }}
    sleep() {{ :; }}; tar() {{ :; }}; python3() {{ echo "$@"; }}
    """
    script = stand_ins + (ROOT / "launch/tpu_worker/install.sh").read_text()
    result = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == status and ("uv pip install" in result.stdout) == (status == 0)


@pytest.fixture
def on_worker(tmp_path):
    """Returns a function that runs a worker's script. A run lasts until the file `stop` exists."""
    for folder in ("marsjax", "marsjax-upload", "marsjax-venv/bin"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "marsjax-upload/keys").touch()
    python = tmp_path / "marsjax-venv/bin/python"
    python.write_text("#!/bin/sh\necho >> ../starts; until test -e ../stop; do sleep 0.05; done")
    python.chmod(0o755)

    def run(script, start_id=""):
        stand_ins = "sudo() { :; }; tar() { :; }; python3() { :; }; bwrap() { :; }\n"
        text = stand_ins + (ROOT / "launch/tpu_worker" / script).read_text()
        command = ["bash", "-c", text, "bash", start_id]
        return subprocess.check_output(command, cwd=tmp_path, text=True, timeout=30)

    yield run
    (tmp_path / "stop").touch()


def test_a_second_launcher_neither_replaces_nor_repeats_a_live_run(on_worker, tmp_path):
    (tmp_path / "marsjax/code.py").touch()
    on_worker("start.sh", "first")
    on_worker("install.sh")
    on_worker("start.sh", "second")
    assert on_worker("poll.sh") == "marsjax-state:running\n"
    (tmp_path / "stop").touch()
    while "running" in (state := on_worker("poll.sh")):
        time.sleep(0.05)
    assert state == "marsjax-state:0\n" and (tmp_path / "starts").read_text() == "\n"
    assert (tmp_path / "marsjax/code.py").exists()


def test_a_run_that_the_first_release_started_is_seen(on_worker, tmp_path):
    with subprocess.Popen(
        ["sh", "-c", "read line", "launch/train.py"], stdin=subprocess.PIPE
    ) as run:
        (tmp_path / "marsjax.pid").write_text(str(run.pid))
        assert on_worker("poll.sh") == "marsjax-state:running\n"


def test_a_status_that_is_empty_or_an_earlier_runs_is_no_failure(on_worker, tmp_path):
    (tmp_path / "marsjax.status").touch()
    assert on_worker("poll.sh") == "marsjax-state:idle\n"
    (tmp_path / "marsjax.status").write_text("1\n")
    on_worker("install.sh")
    assert on_worker("poll.sh") == "marsjax-state:idle\n"


def test_a_dry_run_prints_each_step_and_no_key(monkeypatch):
    monkeypatch.setenv("SERPER_API_KEY", "s3cret")
    options = "--dry_run", "--track=alpha", "--ssh_flag=--tunnel-through-iap"
    result = run_script("launch/tpu.py", *ARGUMENTS, *options, "--", *FLAGS, cwd=ROOT)
    assert result.returncode == 0 and "s3cret" not in result.stdout
    for step in (
        "gcloud alpha compute tpus queued-resources create mars",
        "v2-alpha-tpuv6e --spot",
        "--worker=all --tunnel-through-iap",
        "--python 3.12",
        "nohup",
    ):
        assert step in result.stdout


@pytest.mark.parametrize("flags", [["--steps=1"], [FLAGS[0], "--run_dir", "runs"]])
def test_a_run_folder_that_would_be_lost_is_refused(flags):
    options = "--dry_run", "--skip_check"
    result = run_script("launch/tpu.py", *ARGUMENTS, *options, "--", *flags, cwd=ROOT)
    assert result.returncode == 2 and "--run_dir=gs://" in result.stderr


def test_a_flag_file_may_override_the_run_folder(launch, tmp_path):
    (tmp_path / "run.flags").write_text("--flagfile=smoke\n--run_dir=runs")
    result, calls = launch([], (), [f"--flagfile={tmp_path}/run.flags"])
    assert result.returncode == 2 and "--run_dir=gs://" in result.stderr and not calls


def test_the_launcher_needs_only_the_standard_library():
    command = [sys.executable, "-S", "launch/tpu.py", *ARGUMENTS, "--dry_run", "--", *FLAGS]
    keys = "--api_key", "inv3nted", "--db=sql://me:inv3nted@host"
    result = subprocess.run([*command, *keys], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "the flags are not checked" in result.stderr
    assert "inv3nted" not in result.stdout and ".[tpu,server,mlflow,wandb]" in result.stdout
