"""Agents in real worker processes, against scripted replies."""

import asyncio
import contextlib
import dataclasses
import itertools
import os
import pickle
import signal
import socket
import sqlite3
import subprocess
import sys
import textwrap
import threading
import time
import traceback

import openai
import psutil
import pytest

from marsjax import Agent, MarsjaxError, Task, keys
from marsjax.flags.imports import find_object
from marsjax.server.workers import environment, loading, pickling
from marsjax.testing import ScriptedSampler, run_task
from tests.support.agents import chat, roll_out, said
from tests.support.commands import CASES, ROOT

OBEDIENT = CASES / "agents/obedient.py"
KEY = "a-key-that-only-the-trainer-knows"


@pytest.fixture(scope="module")
def obedient(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AGENT_LOG", str(tmp_path_factory.getbasetemp() / "agent.log"))
        patch.setenv("JAX_PLATFORMS", "cuda,cpu")
        patch.setenv("CUDA_VISIBLE_DEVICES", "0")
        system = Agent(agent=find_object(f"{OBEDIENT}:agent"), group_size=8, agent_seconds=2)
        system.prepare()
    return system


@pytest.fixture
def obey(obedient, tmp_path, monkeypatch):
    """Rolls out a group in which the agents run these functions, and the rest win."""
    monkeypatch.setattr(keys, "_known", frozenset([KEY]))

    def obey(*names):
        replies = itertools.chain(names, itertools.repeat("win"))
        return rewards_and_counts(obedient, replies, Task(str(tmp_path), (), {"key": KEY}))

    return obey


def rewards_and_counts(system, replies, task=Task("?", ())):  # noqa: B008
    sampler = ScriptedSampler(lambda role, prompt, index: next(replies))
    _, [group], counts = run_task(lambda ctx: system.rollout(ctx, task), sampler)
    return group.rewards, counts


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_noted_processes_end(folder, count):
    wait_until(lambda: len(os.listdir(folder)) == count)
    wait_until(lambda: all(has_ended(int(name)) for name in os.listdir(folder)))


def test_an_agent_that_loops_and_one_that_segfaults_each_cost_only_their_own_rollout(
    obey, tmp_path, capsys
):
    rewards, counts = obey("loop", "segfault", "hold_the_lock", "wait_and_clean_up", "segfault")
    assert rewards == (0, 0, 0, 0, 0, 1, 1, 1)
    assert (counts["failures"], counts["outages"]) == (5, 0)
    shown = capsys.readouterr().err
    assert shown.count("ran for --agent_seconds=2") == shown.count("crashed with SIGSEGV") == 1
    assert shown.count(" in segfault") == 1
    assert_noted_processes_end(tmp_path, 7)
    assert obey()[0] == (1,) * 8


def test_a_worker_may_exit_or_be_killed_but_outlives_a_schedulers_signal(obey, capsys):
    assert obey("leave", "take_memory", "be_preempted", "use_processes")[0] == (0, 0, *[1] * 6)
    shown = capsys.readouterr().err
    assert "ended its process with status 0" in shown and "for lack of memory" in shown


def test_a_small_worker_that_is_killed_is_left_out(obey):
    rewards, counts = obey("be_killed")
    assert rewards == (None, *[1] * 7) and (counts["failures"], counts["outages"]) == (0, 1)


def test_a_worker_is_tidied_for_its_next_rollout(obey):
    pids = set(obey(*["make_a_mess"] * 8)[0])
    tidy = set(obey(*["tell_pid_if_tidy"] * 8)[0])
    assert 0 not in tidy and tidy & pids


def test_a_worker_that_is_left_busy_exits_with_its_processes(obey, tmp_path):
    assert obey("leave_a_thread", "leave_a_process")[0] == (1,) * 8
    assert_noted_processes_end(tmp_path, 3)


@pytest.mark.parametrize("name", ["draw", "draw_plainly", "draw_from_generator"])
def test_random_numbers_differ_between_rollouts_and_repeat_between_runs(obey, name):
    drawn, _ = obey(*[name] * 8)
    assert len(set(drawn)) == 8 and obey(*[name] * 8)[0] == drawn


def test_the_error_that_stops_a_run_shows_no_key(obey, monkeypatch):
    monkeypatch.setattr("marsjax.Context.attempt.__defaults__", (8,))
    with pytest.raises(MarsjaxError) as stopped:
        obey(*["fail"] * 8)
    shown = "".join(traceback.format_exception(stopped.value))
    assert "raise Unpicklable(" in shown and KEY not in shown


def test_a_worker_may_close_a_stream_and_is_ended_if_it_calls_for_ever(capsys):
    def agent(task, urls):
        with chat(urls["agent"], [{"role": "user", "content": "endless"}], stream=True) as stream:
            if next(stream).choices[0].delta.content.startswith("y"):
                return 1
        while True:
            with contextlib.suppress(openai.BadRequestError):
                said(urls["agent"], [{"role": "user", "content": "?"}])

    def script(role, prompt, index):
        return next(starts) + "x" * 10**5 if "endless" in prompt else "4"

    starts = iter("yn")
    rolled = roll_out(agent, script, in_workers=True, max_calls=1)
    assert rolled.groups[0].rewards == (1, 0)
    assert rolled.sampler.idle and rolled.sampler.counts["decoded_tokens"] < 10**5
    assert "went on calling past --max_calls=1" in capsys.readouterr().err


LIBRARIES = {
    "sets_a_variable": "import os; os.environ['SET_ON_IMPORT'] = '1'; import its_part",
    "its_part": "",
    "only_probed": "",
    "starts_a_thread": "import concurrent.futures as f; POOL = f.ThreadPoolExecutor(1); "
    "POOL.submit(int).result()",
}


@pytest.mark.parametrize("is_forkable", [True, False])
def test_imports_in_the_function_work_in_every_worker_and_a_stalled_one_is_replaced(
    is_forkable, tmp_path, monkeypatch, capsys
):
    (tmp_path / "site-packages").mkdir()
    for name, source in LIBRARIES.items():
        (tmp_path / f"site-packages/{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    source = f"""
    import importlib.util, os, sys
    from marsjax.flags.imports import find_object
    from marsjax.server.workers import template

    ask = find_object("{OBEDIENT}:ask")
    if "MARSJAX_LOADS_AN_AGENT" in os.environ:
        template._WAKE_SECONDS = 1

    def agent(task, urls):
        assert "only_probed" not in sys.modules and "OWN" not in os.environ
        os.environ["OWN"] = "1"
        importlib.util.find_spec("only_probed")
        import sets_a_variable
        if not {is_forkable}:
            import starts_a_thread
            starts_a_thread.POOL.submit(int).result()
        ask(urls["agent"])
        return os.environ["SET_ON_IMPORT"] and os.getpid()
    """
    file = tmp_path / f"lazy_{is_forkable}.py"
    file.write_text(textwrap.dedent(source))
    system = Agent(agent=find_object(f"{file}:agent"), group_size=3, agent_seconds=10)
    pids, counts = rewards_and_counts(system, itertools.repeat("?"))
    assert counts["failures"] == 0
    assert ("so each worker imports it" in capsys.readouterr().err) != is_forkable
    os.kill(int(pids[1]), signal.SIGSTOP)
    later, counts = rewards_and_counts(system, itertools.repeat("?"))
    assert counts["failures"] == counts["outages"] == 0 and pids[1] not in later


def test_a_run_in_which_every_rollout_crashes_stops(obedient, monkeypatch):
    monkeypatch.setattr("marsjax.Context.attempt.__defaults__", (8,))
    with pytest.raises(MarsjaxError, match=r"every one of 8 tries.*ended its process"):
        rewards_and_counts(obedient, itertools.repeat("leave"))


def test_errors_and_rewards_keep_their_meaning(obey, capsys):
    rewards, counts = obey("fail", "fail", "lose_a_service", "give_up", "score_by_role")
    assert rewards == (0, 0, None, -3, 0.5, 1, 1, 1)
    assert (counts["failures"], counts["outages"]) == (3, 1)
    shown = capsys.readouterr().err
    assert shown.count("raise Unpicklable(") == 1
    assert f"refused {keys.HIDDEN}" in shown and KEY not in shown


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("misspell", r"raised NameError.*\(at .*obedient.py:\d+\), which is a bug in it"),
        ("misimport", "raised ModuleNotFoundError.*which is a bug in it"),
        ("stop", "^the judge has no key$"),
        ("return_a_lock", "must return a finite number, or one by role, not <unlocked"),
    ],
)
def test_a_users_mistake_stops_the_run(obey, name, message):
    with pytest.raises(MarsjaxError, match=message):
        obey(name)


def test_prints_are_shown_without_keys(obey, capsys):
    obey("talk")
    assert capsys.readouterr() == (f"to stdout {keys.HIDDEN}\n", "to stderr\n")


def test_a_file_that_the_module_opened_gets_each_line_once(obey, tmp_path_factory):
    obey("write", "write", "write")
    assert (tmp_path_factory.getbasetemp() / "agent.log").read_text() == "written\n" * 3


def test_a_fork_cannot_share_a_connection_or_a_file_that_is_being_read():
    with socket.socket() as connection, OBEDIENT.open() as file:
        for each in (connection, file):
            assert "a connection or a file" in loading._unforkable({each.fileno()})


def test_a_frameworks_agent_in_a_notebooks_variable_is_sent():
    pydantic_ai = pytest.importorskip("pydantic_ai")
    helper = pydantic_ai.Agent("test")
    helper.tool_plain(name="count")(lambda: 7)
    sent = pickle.loads(pickling.pack_agent(lambda task, urls: helper).agent)(None, None)
    assert sent is not helper and asyncio.run(sent.run("?")).output == '{"count":7}'


def test_workers_share_one_import_and_have_no_accelerator(obey):
    [template] = set(obey(*["tell_template"] * 8)[0])
    pids = set(obey(*["tell_pid"] * 8)[0])
    assert len(pids) == 8 and {psutil.Process(int(pid)).ppid() for pid in pids} == {template}
    assert set(obey(*["tell_pid"] * 8)[0]) == pids
    assert obey(*["check_devices"] * 8)[0] == (1,) * 8


def test_an_idle_workers_death_costs_nothing(obey):
    for pid in obey(*["tell_pid"] * 8)[0]:
        os.kill(int(pid), signal.SIGKILL)
    assert obey()[0] == (1,) * 8


def test_the_templates_death_is_an_outage_and_the_run_goes_on(obey, tmp_path):
    rewards, counts = obey("kill_template")
    assert rewards[0] is None and counts["failures"] == 0
    assert_noted_processes_end(tmp_path, 1)
    assert obey()[0] == (1,) * 8


def test_what_cannot_be_sent_is_named(obedient):
    database, turn = sqlite3.connect(":memory:"), threading.Semaphore()

    def look_up():
        return database.execute("select 1")

    with pytest.raises(MarsjaxError, match=r"uses the Connection `database`.*inside the agent's"):
        Agent(agent=lambda task, urls: look_up()).prepare()
    with pytest.raises(MarsjaxError, match="uses the Semaphore `turn`"):
        Agent(agent=lambda task, urls: turn.acquire()).prepare()
    with pytest.raises(MarsjaxError, match="column 'db' cannot be sent"):
        rewards_and_counts(obedient, iter([]), Task("?", (), {"level": 1, "db": database}))
    database.close()


def test_a_module_that_starts_a_thread_is_imported_by_each_worker_off_the_clock(tmp_path, capsys):
    source = """
    import concurrent.futures, os, threading, time

    LIMIT, TURN = threading.Semaphore(4), threading.RLock()
    THREADS = concurrent.futures.ThreadPoolExecutor(1)
    THREADS.submit(int).result()
    if os.getppid() != int(os.environ["TRAINER"]) != os.getpid():
        time.sleep(1.5)

    def agent(task, urls):
        return THREADS.submit(lambda: "done").result()
    """
    (tmp_path / "threaded.py").write_text(textwrap.dedent(source))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINER", str(os.getpid()))
        system = Agent(agent=find_object(f"{tmp_path}/threaded.py:agent"), agent_seconds=1)
        system.prepare()
    assert run_task(lambda ctx: system.answer(ctx, "?"), ScriptedSampler(str))[0] == "done"
    shown = capsys.readouterr().err
    assert "starts a thread" in shown and "the semaphore `LIMIT` limits only one" in shown
    assert "the lock `TURN` does not keep other rollouts out" in shown

    (tmp_path / "threaded.py").write_text(
        "import marsjax\nmarsjax.Agent(agent=lambda task, urls: 1).prepare()"
    )
    with pytest.raises(MarsjaxError, match=r"starts a run as it is imported.*threaded.py:2"):
        dataclasses.replace(system).prepare()


SCRIPT = """
import multiprocessing, os, sys
import openai
import marsjax
from marsjax.flags.imports import find_object
from marsjax.testing import play

CLIENT = openai.OpenAI(api_key="unused", default_query={"from": "script"})
loop = find_object(sys.argv[1] + ":loop")

class Box:
    pass

def box(text):
    return Box()

def agent(task, urls):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert isinstance(pool.apply(box, ["?"]), Box)
    was_imported = "tabnanny" in sys.modules
    import tabnanny
    client = CLIENT.with_options(base_url=urls["agent"])
    assert client.default_query == {"from": "script"}
    reply = client.chat.completions.create(model="any", messages=[{"role": "user", "content": "?"}])
    return was_imported + bonus if reply.choices[0].message.content == "go" else loop(task)

system, task = marsjax.Agent(agent=agent, group_size=3), marsjax.Task(sys.argv[2], ())
for bonus in (0, 10):
    system.prepare()
    print(*play(system.rollout, task, lambda *_: "go").groups[0].rewards, flush=True)
play(system.rollout, task, lambda *_: "loop")
"""


def test_a_scripts_agent_and_client_work_and_its_workers_die_with_it(tmp_path):
    command = [sys.executable, "-c", SCRIPT, OBEDIENT, tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as script:
        try:
            # Only the first worker imports for itself, and each run sees the variables of its time.
            assert script.stdout.readline() == "0.0 1.0 1.0\n"
            assert script.stdout.readline() == "10.0 11.0 11.0\n"
            wait_until(lambda: len(os.listdir(tmp_path)) == 9)
            family = psutil.Process(script.pid).children(recursive=True)
            assert all(os.getpgid(0) != os.getpgid(int(pid)) for pid in os.listdir(tmp_path))
        finally:
            script.kill()
    wait_until(lambda: all(has_ended(each.pid) for each in family))


def test_workers_reach_the_server_past_a_proxy_and_keep_the_sdks_tracing_off(monkeypatch):
    import agents

    agents.set_tracing_disabled(True)
    monkeypatch.delenv("OPENAI_AGENTS_DISABLE_TRACING", raising=False)
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.setenv("NO_PROXY", "example.test")
    variables = environment.for_template()
    assert variables["no_proxy"] == variables["NO_PROXY"] == "example.test,127.0.0.1"
    assert variables["OPENAI_AGENTS_DISABLE_TRACING"] == "1"
