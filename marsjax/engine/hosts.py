"""Many hosts. Process 0 runs the systems and the scheduler; the others repeat its device calls."""

import contextlib
import dataclasses
import functools
import itertools
import os
import pickle
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax
import numpy as np
from jax.experimental import multihost_utils

from marsjax import environment
from marsjax.engine.cluster import claim_cards
from marsjax.engine.signals import SIGNALS
from marsjax.errors import MarsjaxError, Stopped, first_line, require
from marsjax.options import Options, option

_HEARTBEAT_SECONDS = 100
# Two fixed sizes, so that a broadcast compiles twice: one for most commands, one for the rest.
_FIRST_BYTES, _LATER_BYTES = 2**16, 2**22
_START, _POLL, _STOP = "start", "poll", "stop"
_POLL_SECONDS = 1


@dataclasses.dataclass(frozen=True)
class HostConfig(Options):
    coordinator: str = option(
        "auto",
        "auto joins a TPU slice's other hosts; none is one host; cluster asks Slurm, MPI or "
        "Kubernetes; or the host:port of the process whose --process_index is 0.",
    )
    process_count: int = option(1, "With a --coordinator address: processes in all.", minimum=1)
    process_index: int = option(0, "With a --coordinator address: this process's.", minimum=0)
    stall_seconds: int = option(
        1800, "On many hosts, exit when no device call has ended for this long.", minimum=5
    )


class Hosts:
    """On one host it does nothing. Messages travel through the devices, as any array would."""

    def __init__(self, stall_seconds: float = HostConfig.stall_seconds) -> None:
        self.index, self.count = jax.process_index(), jax.process_count()
        self.in_step = True
        """False once a call has failed, since the others may be anywhere in it."""
        self._stall_seconds = stall_seconds
        self._calls: dict[str, Callable[..., Any]] = {}
        self._progress = self._exchanged = time.monotonic()
        self._signal = 0
        self._done = threading.Event()
        if self.count > 1:
            threading.Thread(target=self._watch, name="marsjax-stall", daemon=True).start()

    def start(self, message: Any = None) -> Any:
        """Gives every process process 0's `message`."""
        return self._exchange(_START, message)[1] if self.count > 1 else message

    def mirror(self, target: Any, *methods: str) -> None:
        """From now on all hosts repeat process 0's calls."""
        for method in methods if self.count > 1 else ():
            name = f"{type(target).__name__}.{method}"
            self._calls[name] = getattr(target, method)
            if self.index == 0:
                setattr(target, method, functools.partial(self._lead, name))

    def follow(self, between: Callable[[], object]) -> None:
        """Until process 0 stops."""
        while (message := self._exchange())[0] != _STOP:
            between()
            if message[0] != _POLL:
                self._call(*message)

    def any(self, value: bool) -> bool:
        """Within a mirrored call: whether `value` is true on any host."""
        return bool(multihost_utils.process_allgather(np.array(value)).any())

    def request_stop(self, signal: int) -> None:
        self._signal = signal

    def stop_signal(self) -> int:
        """On process 0: a signal that any host has had, or 0. It travels with the commands."""
        if self.count > 1 and time.monotonic() - self._exchanged > _POLL_SECONDS:
            self._exchange(_POLL)
        return self._signal

    def stop(self, error: BaseException | None) -> None:
        signal = error.signal if isinstance(error, Stopped) else 0
        self._exchange(_STOP, (signal, error and first_line(error)))
        self._done.set()

    def _lead(self, name: str, *args: Any) -> Any:
        self._exchange(name, args)
        return self._call(name, args)

    def _call(self, name: str, args: tuple[Any, ...]) -> Any:
        with self._together():
            result = self._calls[name](*args)
        self._progress = time.monotonic()
        return result

    def _exchange(self, name: str = "", content: Any = None) -> tuple[str, Any]:
        with self._together():
            message = b"" if self.index else pickle.dumps((name, content))
            message, signal = _broadcast(message, self._signal)
        name, content = pickle.loads(message)
        if signal:
            self._signal = signal
        self._exchanged = time.monotonic()
        if name != _POLL:  # a tool that never returns is a stall too
            self._progress = self._exchanged
        if name == _STOP and self.index:
            self._done.set()
            if content[0]:
                raise Stopped(*content)
            require(content[1] is None, f"process 0 stopped: {content[1]}")
        return name, content

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        self.in_step = False
        yield
        self.in_step = True

    def _watch(self) -> None:
        # JAX's heartbeat comes from a thread of its own, and so goes on in a host that hangs.
        while not self._done.wait(1):
            if time.monotonic() - self._progress > self._stall_seconds:
                self.abandon(
                    f"no device call has ended for {self._stall_seconds:g} seconds, so a host has "
                    "stalled; if start-up, a compilation or a tool needs longer, raise "
                    "--stall_seconds"
                )

    def agree_after(self, error: BaseException | None) -> bool:
        """Whether the hosts can still act together. A decode fails after its call has returned."""
        on_devices = self.count > 1 and isinstance(error, jax.errors.JaxRuntimeError)
        return self.in_step and not on_devices

    def abandon(self, reason: str) -> NoReturn:
        """Exits at once, where JAX's own shutdown would wait for the other hosts."""
        print(f"error: process {self.index}: {reason}", file=sys.stderr, flush=True)
        os._exit(1)

    @property
    def stopped(self) -> bool:
        return self._done.is_set()


@contextlib.contextmanager
def join(config: HostConfig) -> Iterator[Hosts]:
    """Before JAX has looked for devices. However one host leaves this, the others leave too."""
    _initialize(config)
    hosts = Hosts(config.stall_seconds)
    if hosts.count == 1:
        yield hosts
        return
    print(f"process {hosts.index} of {hosts.count}", flush=True)
    failure: BaseException | None = None
    try:
        try:
            yield hosts
        except BaseException as error:
            failure = error
            raise
        finally:
            if hosts.index == 0 and hosts.agree_after(failure):
                hosts.stop(failure)
    except BaseException as error:
        if hosts.stopped:
            raise
        if not isinstance(error, MarsjaxError):
            traceback.print_exc()
        hosts.abandon(f"this host or another failed: {first_line(error)}")


def _initialize(config: HostConfig) -> None:
    address = config.coordinator
    named = address not in ("auto", "none", "cluster")
    require(
        not named or re.fullmatch(r"\S+:\d+", address),
        f"--coordinator={address}: expected auto, none, cluster or host:port",
    )
    require(named or config.process_count == 1, "--process_count needs --coordinator=host:port")
    require(config.process_index < config.process_count, "--process_index is over --process_count")
    if address == "none" or (address == "auto" and not environment.has_tpu()):
        return
    settings: dict[str, Any] = {}
    if named:
        settings = {
            "coordinator_address": address,
            "coordinator_bind_address": address if address.startswith("127.") else None,
            "num_processes": config.process_count,
            "process_id": config.process_index,
            "cluster_detection_method": "deactivate",
        }
    jax.config.update("jax_enable_preemption_service", False)  # it would take our SIGTERM
    try:
        heartbeat = min(_HEARTBEAT_SECONDS, config.stall_seconds)
        jax.distributed.initialize(heartbeat_timeout_seconds=heartbeat, **settings)
    except (RuntimeError, ValueError, OSError) as error:
        raise MarsjaxError(
            f"cannot join the other hosts ({first_line(error)}); for one, pass --coordinator=none"
        ) from error
    if address == "cluster":
        claim_cards()


def _broadcast(data: bytes, signal: int) -> tuple[bytes, int]:
    """Process 0's `data`, where the others give none, and the highest `signal` of them all."""
    # JAX broadcasts by a sum, so with every host a source, the others can add a vote to it.
    votes = np.array([signal == number for number in SIGNALS], np.uint32).tobytes()
    header = len(votes) + 8
    framed = votes + len(data).to_bytes(8) + data

    def piece(start: int, size: int) -> bytes:
        words = np.frombuffer(framed[start : start + size].ljust(size, b"\0"), np.uint32)
        return multihost_utils.broadcast_one_to_all(words, is_source=True).tobytes()

    first = piece(0, _FIRST_BYTES)
    end = header + int.from_bytes(first[len(votes) : header])
    later = (piece(start, _LATER_BYTES) for start in range(_FIRST_BYTES, end, _LATER_BYTES))
    voted = itertools.compress(SIGNALS, np.frombuffer(first[: len(votes)], np.uint32))
    return b"".join([first, *later])[header:end], max(voted, default=0)
