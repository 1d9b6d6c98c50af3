"""One open task: its coroutines, what they wait for, and the journal that can rebuild them."""

import asyncio
import collections
import hashlib
import json
from collections.abc import Coroutine, Sequence
from typing import Any, NamedTuple, TypedDict

from marsjax.agents.groups import Group
from marsjax.errors import Changed, require
from marsjax.records import Request
from marsjax.rollout.calls import Call
from marsjax.rollout.event_loop import OUTSIDE_WAIT, EventLoop


class Entry(TypedDict):
    """A delivered result. A journal is a list of these, in the order of delivery."""

    number: int
    request: str
    result: Any


class Wait(NamedTuple):
    work: Request | Call
    future: asyncio.Future[Any]
    description: str
    """Taken at once, since a tool may change its arguments."""


class Episode:
    def __init__(self, serial: int) -> None:
        self.serial = serial
        self.journal: list[Entry] = []
        self.groups: list[Group] = []
        self.counts: collections.Counter[str] = collections.Counter()
        self.waits: dict[int, Wait] = {}
        self.unemitted: dict[int, int] = {}
        """For each answered request that is in no group yet, its oldest token's version."""
        self.next_number = 0
        self._loop = EventLoop()

    def start(self, main: Coroutine[Any, Any, Any], journal: Sequence[Entry] = ()) -> None:
        """Runs `main` until it is blocked, and then through `journal` with its output muted."""
        self.main = self._loop.create_task(main)
        self._run()
        for entry in journal:
            self.expect(entry["number"], entry["request"])
            self.deliver(entry["number"], entry["result"])

    def expect(self, number: int, saved: str) -> None:
        """Refuses to hand a saved result to a request that is not the one that it answered."""
        asked = self.waits[number].description if number in self.waits else "nothing"
        if asked != saved:
            raise Changed(
                f"cannot resume task {self.serial}: its request {number} was {saved}, and is now "
                f"{asked}; the system, its prompts or that role's settings have changed"
            )

    def wait_for(self, work: Request | Call) -> asyncio.Future[Any]:
        wait = self.waits[self.next_number] = Wait(
            work, self._loop.create_future(), _describe(work)
        )
        self.next_number += 1
        return wait.future

    def deliver(self, number: int, result: Any) -> None:
        _, future, description = self.waits.pop(number)
        self.journal.append(Entry(number=number, request=description, result=result))
        if not future.cancelled():
            future.set_result(result)
        self._run()

    def take_output(self) -> tuple[list[Group], collections.Counter[str]]:
        output = self.groups, self.counts
        self.groups, self.counts = [], collections.Counter()
        return output

    def close(self) -> None:
        self._loop.close()

    def _run(self) -> None:
        self._loop.run_until_blocked()
        require(self.main.done() or self.waits, f"task {self.serial} is stuck: {OUTSIDE_WAIT}")


def _describe(work: Request | Call) -> str:
    """Names a request, with a digest that changes when what it asks for does."""
    if isinstance(work, Request):
        settings = work.max_tokens, work.temperature, work.top_p, work.top_k, work.stop
        name, content = f"generate({work.role})", [work.prompt, work.n, settings]
    else:
        name, content = f"call({work.name})", [work.args, list(work.kwargs.items())]
    # Only plain data is compared: another object's repr may hold an address.
    text = json.dumps(content, skipkeys=True, default=lambda value: type(value).__name__)
    return f"{name}#{hashlib.blake2b(text.encode(), digest_size=6).hexdigest()}"
