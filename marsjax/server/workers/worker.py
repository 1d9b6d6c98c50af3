"""A worker: a fork of the template that runs one rollout at a time."""

import asyncio
import atexit
import contextlib
import contextvars
import faulthandler
import inspect
import numbers
import os
import pickle
import random
import signal
from collections.abc import Awaitable, Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from marsjax.core.agents.failures import ErrorReport
from marsjax.core.agents.groups import Group
from marsjax.core.records import Task
from marsjax.errors import MarsjaxError
from marsjax.keys import hide_in_message
from marsjax.server.workers.leftovers import CleanState
from marsjax.server.workers.loading import AgentLoader
from marsjax.server.workers.messages import Began, Ended, Finished, Run
from marsjax.server.workers.pickling import module_variables
from marsjax.server.workers.processes import adopt_orphans
from marsjax.services.outages import is_outage

_LONGEST_DESCRIPTION = 1000


def serve(connection: Connection, loader: AgentLoader, stack_file: int) -> None:
    """Runs rollouts while this process is wanted. A crash's stack goes to `stack_file`."""
    os.setpgid(0, 0)  # so that the agent's children can be ended with it
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The template's handler would keep `multiprocessing` from ending the agent's own forks.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    faulthandler.enable(stack_file)
    with contextlib.suppress(OSError):  # if memory runs out, Linux is to kill this, not the trainer
        Path("/proc/self/oom_score_adj").write_text("1000")
    adopt_orphans()
    atexit._clear()  # the template's handlers may remove what other workers still use
    pid = os.getpid()
    try:
        _run_rollouts(connection, loader)
    finally:
        if os.getpid() == pid:
            atexit._run_exitfuncs()
            loader.flush()


def _run_rollouts(connection: Connection, loader: AgentLoader) -> None:
    # One loop for all rollouts, since an async client is bound to its first.
    runner, pid = asyncio.Runner(), os.getpid()
    loop = runner.get_loop()

    def run_coroutine(coroutine: Any) -> Ended:
        return runner.run(coroutine, context=contextvars.copy_context())

    clean, is_clean = None, True
    while is_clean:
        run: Run = connection.recv()
        try:
            agent, task = loader.agent(), pickle.loads(run.task)
        except Exception as error:
            ended = Ended(error=cannot_load(ErrorReport.of(error)))
        else:
            clean = clean or CleanState()
            _seed_generators(agent, run.seed)
            connection.send(Began(run.key, pid))
            ended = contextvars.copy_context().run(run_agent, agent, task, run.urls, run_coroutine)
        loader.flush()
        if os.getpid() != pid:  # the agent has forked, and its child has returned too
            return
        is_clean = clean is not None and clean.restore(loop)
        connection.send(Finished(run.key, pickle.dumps(ended), is_last=not is_clean))


def _seed_generators(agent: Callable[..., Any], seed: int) -> None:
    """Seeds the global generators and the agent's own, so that runs repeat and rollouts differ."""
    seeds = random.Random(seed)
    random.seed(seeds.getrandbits(64))
    np.random.seed(seeds.getrandbits(32))
    for _, value in sorted(module_variables(agent).items()):
        if type(value) in (random.Random, np.random.RandomState):
            value.seed(seeds.getrandbits(32))
        elif type(value) is np.random.Generator:
            bits = value.bit_generator
            bits.state = type(bits)(seeds.getrandbits(64)).state


def run_agent(
    agent: Callable[..., Any],
    task: Task,
    urls: dict[str, str],
    run_coroutine: Callable[[Any], Ended],
) -> Ended:
    """Runs an agent once, and returns how it ended, in a form that can be pickled."""
    try:
        result = agent(task, urls)
        if inspect.isawaitable(result):
            return run_coroutine(_await(result))
        return Ended(_sendable_result(result))
    except BaseException as error:  # sys.exit too
        return _failed(error)


def cannot_load(report: ErrorReport) -> MarsjaxError:
    """Returns the error that stops a run whose agent or task a worker process cannot load."""
    error = MarsjaxError(
        f"the agent's worker process, which imports its modules again, {report}{report.place} as "
        "it loaded the agent"
    )
    error.__cause__ = report
    return error


async def _await(result: Awaitable[Any]) -> Ended:
    try:
        return Ended(_sendable_result(await result))
    except BaseException as error:  # caught here, so that its traceback starts in the agent
        return _failed(error)


def _failed(error: BaseException) -> Ended:
    if not isinstance(error, MarsjaxError):
        return Ended(None, ErrorReport.of(error), is_outage(error))
    return Ended(error=MarsjaxError(str(error)))  # the trainer may not know a user's subclass


class _Described:
    """Stands for a value that is no reward, and has its `repr`."""

    def __init__(self, value: Any) -> None:
        self._text = hide_in_message(repr(value))[:_LONGEST_DESCRIPTION]

    def __repr__(self) -> str:
        return self._text


def _sendable_result(result: Any) -> Any:
    if isinstance(result, Mapping):
        return {_sendable(role): _sendable(reward) for role, reward in result.items()}
    return _sendable(result)


def _sendable(value: Any) -> Any:
    """Returns a number or a text as Python's own type, so that the trainer imports nothing."""
    if value is None or Group.is_failure(value) or type(value) in (bool, int):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # `str` would give an enum's name
    if isinstance(value, numbers.Real | np.bool):
        return float(value)
    return _Described(value)
