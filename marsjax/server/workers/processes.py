"""Finds, measures and kills the processes that agents start."""

import collections
import contextlib
import ctypes
import signal
import sys
from collections.abc import Iterable

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Makes this process the parent of any descendant whose own parent dies. Only Linux can."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def resident_bytes(pid: int) -> int:
    """Returns a process's memory, or 0 if it has ended."""
    try:
        return int(psutil.Process(pid).memory_info().rss)
    except psutil.Error:
        return 0


def describe_exit(status: int) -> str:
    """Returns how a process died, such as "crashed with SIGSEGV", given its exit status."""
    if status >= 0:
        return f"ended its process with status {status}"
    if -status == signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    names = {each.value: each.name for each in signal.Signals}
    return f"crashed with {names.get(-status, f'signal {-status}')}"


def children_by_parent() -> dict[int, list[psutil.Process]]:
    """Returns all processes by their parents' ids. `Process.children` would list them each time."""
    children = collections.defaultdict(list)
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            children[process.ppid()].append(process)
    return children


def descendants(pid: int, children: dict[int, list[psutil.Process]]) -> list[psutil.Process]:
    """Returns a process's children, theirs and so on, given `children_by_parent`."""
    found = list(children.get(pid, ()))
    for process in found:  # which grows
        found += children.get(process.pid, ())
    return found


def kill(processes: Iterable[psutil.Process]) -> None:
    """Kills those of the processes that still run."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
