"""Decides which replies decode next, and on which pages. It holds no arrays.

The cache holds every token of a running sequence but its last, which the next decode step feeds.
So prefill needs no logits, and the replies to one prompt differ in nothing until they sample.
"""

import dataclasses
from collections.abc import Container
from typing import NamedTuple

from marsjax.records import Reply, Request, RequestKey
from marsjax.sampler.config import Shapes
from marsjax.sampler.pages import PagePool, prefix_keys


@dataclasses.dataclass(eq=False)
class Sequence:
    request: Request
    member: int
    reply: Reply
    pages: list[int] = dataclasses.field(default_factory=list)

    @property
    def rank(self) -> tuple[RequestKey, int]:
        return self.request.key, self.member

    @property
    def tokens(self) -> list[int]:
        return [*self.request.prompt, *self.reply.tokens]

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.reply.tokens)

    @property
    def budget(self) -> int:
        return self.request.max_tokens - len(self.reply.tokens)


class Prefill(NamedTuple):
    sequence: Sequence
    start: int
    end: int


class Plan(NamedTuple):
    """One replica's work, in the order in which it must run."""

    prefills: list[Prefill]
    copies: list[tuple[int, int]]
    decodes: list[Sequence]


class _Replica:
    def __init__(self, shapes: Shapes) -> None:
        self.pool = PagePool(shapes.pages)
        self.running: list[Sequence] = []
        self.replies: set[int] = set()  # the pages that were last filled by decoding


class Scheduler:
    """Older tasks go first, and when pages run out the youngest sequence gives its own up."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes
        self.evictions = 0
        self._waiting: list[Sequence] = []
        self._replicas = [_Replica(shapes) for _ in range(shapes.replicas)]

    def add(self, sequence: Sequence) -> None:
        capacity = self.shapes.pages_per_sequence * self.shapes.page_size
        if sequence.length + sequence.budget > capacity or not sequence.request.prompt:
            raise ValueError(f"a request must have a prompt, and at most {capacity} tokens in all")
        self._waiting.append(sequence)

    def remove(self, sequences: set[Sequence]) -> None:
        self._waiting = [s for s in self._waiting if s not in sequences]
        for replica in self._replicas:
            for sequence in [s for s in replica.running if s in sequences]:
                self._stop(replica, sequence)

    def forget_cache(self) -> None:
        """Unfinished replies keep their tokens, and will be prefilled again."""
        for replica in self._replicas:
            self._waiting += replica.running
        self._replicas = [_Replica(self.shapes) for _ in self._replicas]

    def plan(self, only: Container[RequestKey] | None = None) -> list[Plan]:
        """A plan for each replica, with pages in hand for one more chunk of every sequence.

        If `only` is given, no other request's sequences are started.
        """
        for replica in self._replicas:
            self._grow(replica)
        plans = {replica: Plan([], [], replica.running) for replica in self._replicas}
        homes = {s.request.key: replica for replica in self._replicas for s in replica.running}
        accepting, still_waiting = list(filter(self._has_slot, self._replicas)), []
        for sequence in sorted(self._waiting, key=lambda s: s.rank):
            if accepting and (only is None or sequence.request.key in only):
                # A group stays on one replica, where its prompt's pages are.
                replica = homes.get(sequence.request.key) or self._home(sequence, accepting)
                if replica in accepting:
                    if self._start(replica, sequence, plans[replica]):
                        homes[sequence.request.key] = replica
                        continue
                    accepting.remove(replica)  # nobody overtakes, or a long prompt could starve
            still_waiting.append(sequence)
        self._waiting = still_waiting
        for replica, plan in plans.items():
            replica.pool.release([source for source, _ in plan.copies])
        return [plan._replace(decodes=list(plan.decodes)) for plan in plans.values()]

    def _home(self, sequence: Sequence, replicas: list[_Replica]) -> _Replica:
        """The least busy, unless one with room holds a reply that the sequence continues."""
        if len(replicas) == 1:
            return replicas[0]
        keys = prefix_keys(sequence.tokens[:-1], self.shapes.page_size)

        def cost(replica: _Replica) -> tuple[bool, int, int]:
            pool, known = replica.pool, replica.pool.find(keys)
            needed = self._pages_for_chunk(sequence) - len(known) + pool.unheld(known)
            has_room = self._has_slot(replica) and needed < pool.free
            # Not for an opening that all prompts share, which would draw them all to one replica.
            continues = has_room and not replica.replies.isdisjoint(known)
            return not continues, len(replica.running), -replica.pool.free

        return min(replicas, key=cost)

    def _has_slot(self, replica: _Replica) -> bool:
        return len(replica.running) < self.shapes.slot_buckets[-1]

    def _pages_for_chunk(self, sequence: Sequence) -> int:
        cached = sequence.length - 1 + min(self.shapes.decode_steps, sequence.budget)
        return -(-cached // self.shapes.page_size)

    def _grow(self, replica: _Replica) -> None:
        by_age = sorted(replica.running, key=lambda s: s.rank, reverse=True)
        while by_age:
            oldest = by_age[-1]
            missing = self._pages_for_chunk(oldest) - len(oldest.pages)
            if missing <= replica.pool.free:
                by_age.pop().pages += replica.pool.allocate(missing)
            else:
                youngest = by_age.pop(0)
                self._stop(replica, youngest)
                self._waiting.append(youngest)
                self.evictions += 1

    def _start(self, replica: _Replica, sequence: Sequence, plan: Plan) -> bool:
        if not self._has_slot(replica):
            return False
        pool, page_size, cached = replica.pool, self.shapes.page_size, sequence.length - 1
        keys = prefix_keys(sequence.tokens[:-1], page_size)
        known = pool.find(keys)
        # Whole pages are shared. A partial one is copied, since each reply goes on writing in it.
        shared = known[: cached // page_size]
        missing = self._pages_for_chunk(sequence) - len(shared)
        if missing + pool.unheld(known) > pool.free:
            return False
        pool.hold(known)
        own = pool.allocate(missing)
        sequence.pages = shared + own
        if len(known) > len(shared):
            plan.copies.append((known[-1], own[0]))
        elif len(known) < len(keys):
            plan.prefills.append(Prefill(sequence, len(shared) * page_size, cached))
            pool.publish(keys[len(shared) :], own)
        replica.running.append(sequence)
        return True

    def _stop(self, replica: _Replica, sequence: Sequence) -> None:
        """Its whole pages stay known, for a next turn, or for itself after an eviction."""
        replica.running.remove(sequence)
        page_size = self.shapes.page_size
        whole = (sequence.length - 1) // page_size * page_size
        replica.pool.publish(prefix_keys(sequence.tokens[:whole], page_size), sequence.pages)
        first_own = len(sequence.request.prompt) // page_size
        replica.replies.difference_update(sequence.pages[:first_own])
        replica.replies.update(sequence.pages[first_own:])
        replica.pool.release(sequence.pages)
        sequence.pages = []
