"""An agent that runs the model's reply as the name of a function here."""

import asyncio
import atexit
import contextvars
import ctypes
import enum
import json
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

import numpy as np
import psutil

import marsjax

LOADED_BY = os.getpid()
FOLDER = os.getcwd()
GENERATOR = np.random.default_rng()
MARK = contextvars.ContextVar("mark", default=False)
LOG = open(os.environ.get("AGENT_LOG", os.devnull), "a")  # noqa: SIM115


def ask(url):
    body = json.dumps({"model": "any", "messages": [{"role": "user", "content": "?"}]}).encode()
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(f"{url}/chat/completions", body, headers)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]


def agent(task, urls):
    return globals()[ask(urls["agent"])](task)


def note(task, *pids):
    for pid in pids:
        Path(task.question, str(pid)).touch()


def win(task):
    return 1


def loop(task):
    children = [subprocess.Popen(["sleep", "300"], start_new_session=own) for own in (False, True)]
    note(task, os.getpid(), *(child.pid for child in children))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while True:
        time.sleep(0.01)


def hold_the_lock(task):
    note(task, os.getpid())
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    ctypes.PyDLL(None).sleep(300)


async def wait_and_clean_up(task):
    try:
        await asyncio.sleep(300)
    finally:
        note(task, os.getpid())


def segfault(task):
    note(task, subprocess.Popen(["sleep", "300"], start_new_session=True).pid)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def leave(task):
    os._exit(0)


def be_killed(task):
    signal.raise_signal(signal.SIGKILL)


def take_memory(task):
    _taken = b"x" * 2 * psutil.Process(LOADED_BY).memory_info().rss
    be_killed(task)


async def make_a_mess(task):
    os.chdir(task.question)
    os.environ["MESS"] = "1"
    signal.alarm(300)
    MARK.set(True)
    await asyncio.to_thread(int)
    asyncio.ensure_future(asyncio.sleep(300))  # noqa: RUF006
    return os.getpid()


async def tell_pid_if_tidy(task):
    is_tidy = os.getcwd() == FOLDER and len(asyncio.all_tasks()) == 1
    return is_tidy and not ("MESS" in os.environ or signal.alarm(0) or MARK.get()) and os.getpid()


def leave_a_thread(task):
    atexit.register(note, task, os.getpid())
    threading.Thread(target=time.sleep, args=[300]).start()
    return 1


def leave_a_process(task):
    script = "sleep 300 > /dev/null & echo $!"
    note(task, os.getpid(), int(subprocess.check_output(["sh", "-c", script])))
    return 1


def be_preempted(task):
    signal.raise_signal(signal.SIGTERM)
    return 1


def use_processes(task):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[300])
    child.start()
    while child.exitcode is None:
        child.terminate()
        child.join(0.05)
    return child.exitcode == -signal.SIGTERM


class Unpicklable(Exception):
    def __init__(self, message, lock):
        super().__init__(message)
        self.lock = lock


def fail(task):
    raise Unpicklable(f"refused {task.columns['key']}", threading.Lock())


def lose_a_service(task):
    raise RuntimeError("no results") from ConnectionRefusedError()


def misspell(task):
    return no_such_name


def misimport(task):
    import no_such_module  # noqa: F401


def stop(task):
    sys.modules["only_here"] = module = type(sys)("only_here")
    module.Stop = type("Stop", (marsjax.MarsjaxError,), {"__module__": "only_here"})
    raise module.Stop("the judge has no key")


def give_up(task):
    return marsjax.Group.failure(-3)


def score_by_role(task):
    return {enum.Enum("Roles", {"MAIN": "agent"}, type=str).MAIN: np.float32(0.5)}


def return_a_lock(task):
    return threading.Lock()


def talk(task):
    print("to stdout", task.columns["key"])
    print("to stderr", end="", file=sys.stderr)
    return 1


def write(task):
    return LOG.write("written\n")


def draw(task):
    return np.random.random()


def draw_plainly(task):
    return random.random()


def draw_from_generator(task):
    return GENERATOR.random()


def tell_pid(task):
    return os.getpid()


def tell_template(task):
    return LOADED_BY


def kill_template(task):
    note(task, os.getpid())
    os.kill(LOADED_BY, signal.SIGKILL)
    time.sleep(300)


def check_devices(task):
    return (os.environ["JAX_PLATFORMS"], os.environ["CUDA_VISIBLE_DEVICES"]) == ("cpu", "")
