"""Brings saved tasks back to where they were, together with the state that their calls had made.

A call may have changed an environment, an argument or a global, and no snapshot holds those. So it
is made again, at the point where the task asks for it, and must give the result that it gave then.
"""

import collections
import concurrent.futures
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future

from marsjax.core.agents.groups import Group
from marsjax.core.agents.runtime import Call, CallResult
from marsjax.core.agents.samples import drop_routes
from marsjax.core.rollout.calls import CallPool
from marsjax.core.rollout.episode import Episode
from marsjax.core.rollout.snapshot import JournalEntry, Result, TaskSnapshot
from marsjax.errors import Changed, first_line

_WAIT_SECONDS = 0.5


class Replay:
    """Delivers a journal, in its order, to an episode that has just started."""

    def __init__(self, episode: Episode, saved: TaskSnapshot, threads: CallPool) -> None:
        self.episode = episode
        self.change: Changed | None = None
        """Why the task cannot go on from its journal, once that is known."""
        self._saved = saved
        self._threads = threads
        self._entries = collections.deque(saved.journal)
        self._calls: dict[int, Future[CallResult]] = {}  # made again, and not delivered yet
        self._next_request_id = saved.first_request_id

    @property
    def pending(self) -> dict[int, Result | Future[CallResult]]:
        """By open request, the call that is being made again, or else any result that was saved.

        The task never saw these calls' first results, so it may as well have the new ones.
        """
        saved = {entry.request_id: entry.result for entry in self._saved.pending}
        return {**saved, **self._calls}

    def advance(self) -> list[Future[CallResult]]:
        """Goes as far as it can without waiting, and returns the calls that it then waits for."""
        if self.change is None:
            try:
                return self._deliver()
            except Changed as change:
                self.change = change
                for call in self._calls.values():
                    call.cancel()
            finally:
                # The replay's output was handed over before the snapshot.
                release(self.episode.groups)
                self.episode.clear_output()
        # One that ran on could change what the restarted task works with, such as a file.
        return [call for call in self._calls.values() if not call.done()]

    def _deliver(self) -> list[Future[CallResult]]:
        self._start_calls()
        while self._entries:
            entry = self._entries[0]
            self.episode.require_same_request(entry)
            if call := self._calls.get(entry.request_id):
                if not call.done():
                    return [call]
                self._require_same_result(entry, self._calls.pop(entry.request_id))
            self.episode.deliver(entry.request_id, self._entries.popleft().result)
            self._start_calls()
        self._require_same_end()
        return []

    def _start_calls(self) -> None:
        """Starts the calls that the task has just asked for, if they may keep state."""
        for request_id in range(self._next_request_id, self.episode.next_request_id):
            request = self.episode.open_requests[request_id]
            work = request.work
            if isinstance(work, Call) and not (work.is_stateless or request.future.cancelled()):
                self._calls[request_id] = self._threads.submit(work)
        self._next_request_id = self.episode.next_request_id

    def _require_same_result(self, saved: JournalEntry, call: Future[CallResult]) -> None:
        assert isinstance(saved.result, dict)
        if error := call.exception():
            problem = f"raises {type(error).__name__}: {first_line(error)}"
        elif _outcome(call.result()) != _outcome(saved.result):
            problem = "gives another result"
        else:
            return
        raise self._changed(
            f"its {saved.fingerprint.partition('#')[0]} now {problem}; an environment must take "
            "its seed from ctx.rng(), and a function that keeps no state can be marked with "
            "marsjax.stateless"
        )

    def _require_same_end(self) -> None:
        """Raises `Changed` unless the task now waits for what it waited for when it was saved."""
        if self.episode.main.done():
            raise self._changed("it now ends where it used to wait")
        for entry in self._saved.pending:
            self.episode.require_same_request(entry)
        if any(self.episode.open_requests[key].future.cancelled() for key in self._calls):
            raise self._changed("it cancelled a call, which may or may not have been made")

    def _changed(self, reason: str) -> Changed:
        return Changed(f"cannot resume task {self.episode.task_id}: {reason}")


def _outcome(result: CallResult) -> tuple[list[str], str | None]:
    """Returns a result's kind and value. An error's words may hold a time or a port, and differ."""
    return sorted(result), result.get("value")


def finish_replays(replays: Sequence[Replay], while_waiting: Callable[[], None]) -> None:
    """Runs the replays side by side to their ends, and calls `while_waiting` between waits."""
    awaited = {replay: replay.advance() for replay in replays}
    while awaited := {replay: calls for replay, calls in awaited.items() if calls}:
        every_call = [call for calls in awaited.values() for call in calls]
        concurrent.futures.wait(every_call, _WAIT_SECONDS, "FIRST_COMPLETED")
        while_waiting()
        for replay, calls in awaited.items():
            if any(call.done() for call in calls):
                awaited[replay] = replay.advance()


def release(groups: Iterable[Group]) -> None:
    """Frees the routes of groups whose samples have been made."""
    for group in groups:
        for turn in group.turns:
            drop_routes(turn)
