"""One open task: its coroutines, what they wait for, and the journal that can rebuild them."""

import asyncio
import collections
import contextvars
import functools
import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any, NamedTuple, cast

from marsjax.core.agents.groups import Group
from marsjax.core.agents.runtime import Call, Event, OnTokens, Signal, Work
from marsjax.core.agents.turns import Turn, own_turns
from marsjax.core.records import Request, RequestKey
from marsjax.core.rollout.credit import Credit
from marsjax.core.rollout.snapshot import JournalEntry, Result
from marsjax.errors import Changed, MarsjaxError, Outage, PromptTooLong, first_line, require

_OUTSIDE_WAIT = (
    "a system may await only ctx and asyncio's combinators, such as gather; "
    "put I/O, sleeps and time-outs in a plain function and await ctx.call(function, ...)"
)
_MOST_CANCELS = 100  # a coroutine may ignore every one


class OpenRequest(NamedTuple):
    """A request whose result a coroutine waits for."""

    work: Work
    future: asyncio.Future[Any]
    fingerprint: str
    """Taken when the request is made, since a tool may change its arguments."""
    on_tokens: OnTokens | None = None


class Episode:
    """Runs one task's coroutines on an event loop of their own, one result at a time."""

    def __init__(self, task_id: int, first_request_id: int = 0) -> None:
        self.task_id = task_id
        self.first_request_id = self.next_request_id = first_request_id
        self.open_requests: dict[int, OpenRequest] = {}
        self.journal: list[JournalEntry] = []
        self.can_be_replayed = True
        """False once it has waited for a `Signal`. It then keeps no journal, and resumes afresh."""
        self.cancelled: list[int] = []
        """The open requests that the task has given up, until the driver has stopped their work."""
        self.held_versions: dict[RequestKey, int] = {}
        """The oldest policy version of each request whose turns a later group may train."""
        # What the task has given since `clear_output`.
        self.groups: list[Group] = []
        self.counts: collections.Counter[str] = collections.Counter()
        self.events: list[Event] = []
        self._credit = Credit()
        self._loop = _EventLoop()

    def start(self, main: Coroutine[Any, Any, Any]) -> None:
        """Runs `main` until it is blocked."""
        self.main = self._loop.create_task(main)
        self._run()

    def require_same_request(self, saved: JournalEntry) -> None:
        """Raises `Changed` unless the task now makes the request that `saved` answered."""
        request = self.open_requests.get(saved.request_id)
        fingerprint = request.fingerprint if request else "nothing"
        if fingerprint != saved.fingerprint:
            raise Changed(
                f"cannot resume task {self.task_id}: its request {saved.request_id} was "
                f"{saved.fingerprint}, and is now {fingerprint}; the system, its prompts or that "
                "role's settings have changed"
            )

    def wait_for(self, work: Work, on_tokens: OnTokens | None = None) -> asyncio.Future[Any]:
        """Opens a request, and returns the future that `deliver` completes."""
        future = self._loop.create_future()
        if isinstance(work, Signal):
            self.can_be_replayed = False
            self.journal.clear()
        fingerprint = _fingerprint(work) if self.can_be_replayed else ""
        self.open_requests[self.next_request_id] = OpenRequest(work, future, fingerprint, on_tokens)
        future.add_done_callback(functools.partial(self._note_cancelled, self.next_request_id))
        self.next_request_id += 1
        return future

    def deliver(self, request_id: int, result: Result) -> None:
        """Journals a request's result, hands it over, and runs the task until it is blocked."""
        request = self.open_requests.pop(request_id)
        if self.can_be_replayed:
            self.journal.append(JournalEntry(request_id, request.fingerprint, result))
        if not request.future.cancelled():
            request.future.set_result(result)
        self._run()

    def hold(self, turns: Sequence[Turn]) -> None:
        """Notes that these turns may still be trained, so that updates wait for them."""
        for turn in itertools.filterfalse(self._credit.is_settled, turns):
            key, version = turn.request.key, turn.reply.versions[0]
            self.held_versions[key] = min(version, self.held_versions.get(key, version))

    def emit(self, group: Group) -> None:
        """Adds a group to the output, and releases the requests whose turns it trains.

        Their other replies are released too, since a system may leave some out for good. Another
        role's turn in the same conversation stays held, since its own group is to come.
        """
        self._credit.note_scored(group)
        self.groups.append(group)
        for last_turn in group.turns:
            for turn in own_turns(last_turn):
                self.held_versions.pop(turn.request.key, None)

    def clear_output(self) -> None:
        """Forgets the groups, counts and events, once they have been handed over."""
        self.groups, self.counts, self.events = [], collections.Counter(), []

    def close(self) -> None:
        """Cancels the coroutines that are still running."""
        self._loop.close()

    def unseen_error(self) -> MarsjaxError | None:
        """Returns an error that names a failed child coroutine which nothing awaited, if any.

        Ask before `close`, which makes asyncio forget that.
        """
        for task, error in self._loop.unseen_errors():
            # Outages and long prompts have been counted, in a TaskGroup's wrapping or not.
            _, others = BaseExceptionGroup("", [error]).split((Outage, PromptTooLong))
            if others and task is not self.main:
                name = getattr(task.get_coro(), "__qualname__", "a child task")
                return MarsjaxError(
                    f"task {self.task_id} never awaited {name}, which raised "
                    f"{type(error).__name__}: {first_line(error)}"
                )
        return None

    def _note_cancelled(self, request_id: int, future: asyncio.Future[Any]) -> None:
        # The request stays open, since a stored journal may hold its result.
        if future.cancelled():
            self.cancelled.append(request_id)

    def _run(self) -> None:
        first_new = len(self.groups)
        self._loop.run_until_blocked()
        self.groups[first_new:] = map(self._credit.assign, self.groups[first_new:])
        waits = any(not request.future.done() for request in self.open_requests.values())
        can_go_on = self.main.done() or waits
        require(can_go_on, f"task {self.task_id} is stuck: {_OUTSIDE_WAIT}")


def _fingerprint(work: Work) -> str:
    """Returns a request's kind, and a digest of what it asks for. Checkpoints store it."""
    if isinstance(work, Request):
        settings = work.max_tokens, work.temperature, work.top_p, work.top_k, work.stop
        name, content = f"generate({work.role})", [work.prompt.tolist(), work.n, settings]
        if work.grammar:
            content.append(work.grammar.text)
    else:
        assert isinstance(work, Call)
        name, content = f"call({work.name})", [work.args, list(work.kwargs.items())]
    # Only plain data is compared: another object's repr may hold an address.
    text = json.dumps(content, skipkeys=True, default=lambda value: type(value).__name__)
    return f"{name}#{hashlib.blake2b(text.encode(), digest_size=6).hexdigest()}"


class _EventLoop:
    """An asyncio loop with no clock and no I/O, so that coroutines always run in the same order.

    It has only the methods that tasks and futures need. Any other, such as a timer or a socket,
    raises an error that says what to do instead.
    """

    def __init__(self) -> None:
        self._ready = collections.deque[tuple[asyncio.Handle, Callable[[], Any]]]()
        self._tasks: list[asyncio.Task[Any]] = []

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise MarsjaxError(_OUTSIDE_WAIT)

    def run_until_blocked(self) -> None:
        """Runs ready callbacks until there are none left."""
        outer = asyncio.events._get_running_loop()  # a notebook has its own
        asyncio.events._set_running_loop(self._as_loop)
        try:
            while self._ready:
                handle, run = self._ready.popleft()
                if not handle.cancelled():
                    run()
        except SystemExit as error:  # a task passes it on, and it would end the run as a success
            raise MarsjaxError(f"the system called sys.exit({error.code!r})") from error
        finally:
            asyncio.events._set_running_loop(outer)

    def close(self) -> None:
        """Cancels whatever is still running, and then whatever its clean-up waits for."""
        for _ in range(_MOST_CANCELS):
            for task in self._tasks:
                task.cancel()
            self.run_until_blocked()
            if all(task.done() for task in self._tasks):
                return

    def unseen_errors(self) -> Iterator[tuple[asyncio.Task[Any], BaseException]]:
        """Yields each task that failed and that nothing has awaited, with its error."""
        for task in self._tasks:
            # asyncio has no public way to ask this, and only logs it when the task is collected.
            if task._log_traceback and (error := task.exception()):
                yield task, error

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:
        context = contextvars.copy_context() if context is None else context
        handle = asyncio.Handle(callback, args, self._as_loop, context)
        self._ready.append((handle, lambda: context.run(callback, *args)))
        return handle

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self._as_loop)

    def create_task(self, coro: Any, **kwargs: Any) -> asyncio.Task[Any]:
        self._tasks.append(asyncio.Task(coro, loop=self._as_loop, **kwargs))
        return self._tasks[-1]

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        logging.getLogger("marsjax").error(context["message"], exc_info=context.get("exception"))

    def get_debug(self) -> bool:
        return False

    def is_closed(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    @property
    def _as_loop(self) -> asyncio.AbstractEventLoop:
        return cast(asyncio.AbstractEventLoop, self)
