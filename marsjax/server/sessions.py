"""Gives each rollout of an agent URLs of its own, on one loopback server."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import math
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

from marsjax.core.records import Task
from marsjax.server.replies import Progress, Send
from marsjax.server.requests import ChatRequest, Refusal
from marsjax.server.workers.messages import Ended
from marsjax.server.workers.pool import AgentPool

_MAX_REQUEST_BYTES = 2**24
_DEADLINE_CHECK_SECONDS = 0.25


@dataclasses.dataclass(frozen=True, eq=False)
class ModelCall:
    """An agent has asked a role for a reply."""

    role: str
    request: ChatRequest
    send: Send


class Dropped(NamedTuple):
    """An agent no longer waits for a call's reply."""

    call: ModelCall


class Hung(Exception):
    """An agent does not end. The message says what it did instead."""


Event = ModelCall | Dropped | Ended


class Session:
    """One rollout of an agent: the mailbox between its worker and the task that answers it."""

    def __init__(self, pool: AgentPool, roles: Sequence[str], seconds: float) -> None:
        """`seconds` is the longest that the agent may run while it waits for no reply."""
        self.roles = roles
        self._pool = pool
        self._seconds = seconds
        self._key = secrets.token_urlsafe(24)
        self._lock = threading.Lock()
        self._events: list[Event] = []
        self._arrival = concurrent.futures.Future[None]()
        self._open_calls: set[ModelCall] = set()  # those with no last result yet
        self._alone_since = math.inf  # starting a worker does not count
        self._is_closed = False

    def start(self, task: Task, seed: int) -> None:
        """Starts the agent in a worker, whose random numbers come from `seed`."""
        host = agent_host()
        host.sessions[self._key] = self
        urls = {role: f"{host.url}/{self._key}/{quote(role, safe='')}/v1" for role in self.roles}
        self._pool.run(self._key, task, urls, seed, self)

    def begin(self) -> None:
        """Starts the clock, since the agent's function has been called."""
        self._alone_since = time.monotonic()

    def end(self, ended: Ended) -> None:
        """Queues the agent's end."""
        self._post(ended)

    def close(self) -> None:
        """Revokes the key, fails the open calls, and ends the worker if the agent still runs."""
        self._pool.cancel(self._key)
        agent_host().sessions.pop(self._key, None)
        with self._lock:
            self._is_closed = True
            unanswered = list(self._open_calls)
        for call in unanswered:
            call.send(_ended())

    @property
    def arrival(self) -> concurrent.futures.Future[None]:
        """A future that is done once there are events to take."""
        return self._arrival

    def take_events(self) -> list[Event]:
        """Returns the events since the last call, in order."""
        with self._lock:
            events, self._events = self._events, []
            self._arrival = concurrent.futures.Future()
        return events

    def is_agents_turn(self) -> bool:
        """Returns whether an event has come, or will come with no more decoding."""
        return not self._open_calls or bool(self._events)

    def add_call(self, role: str, request: ChatRequest, send: Send) -> Callable[[], None]:
        """Queues a call, and returns what to call when its connection is done or dropped."""

        def send_and_note(result: Any) -> None:
            if not isinstance(result, Progress):
                self._forget(call)
            send(result)

        def finish() -> None:
            if call in self._open_calls:
                self._post(Dropped(call))
                self._forget(call)

        call = ModelCall(role, request, send_and_note)
        self._post(call)
        self._pool.note_call()
        return finish

    def check_deadline(self) -> None:
        """Ends the rollout if the agent has hung. Waiting for the model does not count."""
        if not self._open_calls and time.monotonic() - self._alone_since > self._seconds:
            self._alone_since = time.monotonic()
            what = f"ran for --agent_seconds={self._seconds:g} without waiting for the model"
            self._post(Ended(error=Hung(what)))

    def _forget(self, call: ModelCall) -> None:
        with self._lock:
            self._alone_since = time.monotonic()
            self._open_calls.discard(call)

    def _post(self, event: Event) -> None:
        with self._lock:
            if isinstance(event, ModelCall):
                if self._is_closed:
                    raise _ended()
                self._open_calls.add(event)
            self._events.append(event)
            with contextlib.suppress(concurrent.futures.InvalidStateError):  # done, or cancelled
                self._arrival.set_result(None)


class _RoleOfSession(NamedTuple):
    """The one model behind a base URL. It answers to any name, so that an agent needs no change."""

    session: Session
    role: str

    @property
    def names(self) -> list[str]:
        return [self.role]

    def start(self, request: ChatRequest, send: Send) -> Callable[[], None]:
        return self.session.add_call(self.role, request, send)


class _AgentHost:
    """What all of a process's agents share. Its threads last as long as the process."""

    def __init__(self) -> None:
        from marsjax.server import app  # which needs an extra

        self.sessions: dict[str, Session] = {}
        listener = app.listen("127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        app.Server(
            listener, self._find_role, prefix="/{key}/{role:path}", max_bytes=_MAX_REQUEST_BYTES
        )
        threading.Thread(None, self._check_deadlines, "marsjax-deadlines", daemon=True).start()

    def _find_role(self, path: Mapping[str, str], headers: Mapping[str, str]) -> _RoleOfSession:
        session = self.sessions.get(path["key"])
        if session is None:
            raise _ended()
        if path["role"] not in session.roles:
            raise Refusal(404, f"there is no role {path['role']!r:.60}")
        return _RoleOfSession(session, path["role"])

    def _check_deadlines(self) -> None:
        while True:
            time.sleep(_DEADLINE_CHECK_SECONDS)
            for session in self.sessions.copy().values():
                session.check_deadline()


@functools.cache
def agent_host() -> _AgentHost:
    """Returns this process's server for agents, which the first call starts."""
    return _AgentHost()


def _ended() -> Refusal:
    return Refusal(401, "this URL's rollout has ended, or never was", code="invalid_api_key")
