"""Sends process 0's calls of its worker to the workers of all other hosts.

A JAX program that spans several hosts runs only if each of them starts it. So process 0, which
alone runs the systems and the scheduler, announces each call before it makes it.
"""

import dataclasses
import functools
import inspect
from typing import Any, NamedTuple, TypeVar, cast

import jax

from marsjax.core.engine.worker import Worker
from marsjax.devices.hosts import Hosts
from marsjax.devices.scatter import scatter_rows

_ON_ROWS = {
    "prefill",
    "copy_pages",
    "decode",
    "start_masked_decode",
    "draw_masked",
    "score",
    "add_gradient",
}
"""The methods whose first argument is a batch, of which each host receives only its own rows."""
_LOCAL = {"wait", "make_room", "close"}
"""The methods that start no work on the other hosts' devices, and so are not sent."""

_Worker = TypeVar("_Worker", bound=Worker)


class _Call(NamedTuple):
    """A call of one of the worker's methods."""

    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def on_all_hosts(worker: _Worker, hosts: Hosts) -> _Worker:
    """Returns a stand-in for process 0's worker, whose methods run on every host.

    A call returns process 0's result. On one host, the stand-in is the worker itself.
    """
    return worker if hosts.count == 1 else cast(_Worker, _Proxy(worker, hosts))


def follow(worker: Worker, hosts: Hosts) -> None:
    """Repeats process 0's calls on another host's worker, until process 0 stops."""
    for call in hosts.received():
        worker.raise_background_error()
        if call is not None:
            _run(call, worker, hosts)


@dataclasses.dataclass(frozen=True)
class _Proxy:
    """Has the attributes of a worker, and announces each call of a method before making it."""

    _worker: Worker
    _hosts: Hosts

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._worker, name)
        if inspect.ismethod(attribute) and name not in _LOCAL:
            return functools.partial(self._call, name)
        return attribute

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        sent = args
        if method in _ON_ROWS:  # only the batch's shapes are sent; the devices deal out its rows
            shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args[0])
            sent = (shapes, *args[1:])
        self._hosts.broadcast(_Call(method, sent, kwargs))
        return _run(_Call(method, args, kwargs), self._worker, self._hosts)


def _run(call: _Call, worker: Worker, hosts: Hosts) -> Any:
    """Makes a call on this host's worker, while every other host does the same."""
    method, args, kwargs = call
    with hosts.together():
        if method in _ON_ROWS:
            args = (scatter_rows(args[0], worker.mesh), *args[1:])
        result = getattr(worker, method)(*args, **kwargs)
    hosts.note_progress()
    return result
