"""The sampler's device commands: plans laid out as fixed-shape arrays, a row for each replica."""

import collections
import hashlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt32

from marsjax.sampler.config import Shapes
from marsjax.sampler.scheduler import Plan, Prefill, Sequence

_TOKENS_PER_PREFILLED_SEQUENCE = 32


class PrefillCommand(NamedTuple):
    tokens: Int[Any, "replicas tokens"]
    positions: Int[Any, "replicas tokens"]
    write_pages: Int[Any, "replicas tokens"]
    kv_lengths: Int[Any, "replicas sequences"]
    query_starts: Int[Any, "replicas sequences+1"]
    page_table: Int[Any, "replicas sequences pages_per_sequence"]


class CopyCommand(NamedTuple):
    sources: Int[Any, "replicas copies"]
    destinations: Int[Any, "replicas copies"]


class DecodeCommand(NamedTuple):
    tokens: Int[Any, "replicas slots"]
    positions: Int[Any, "replicas slots"]
    budgets: Int[Any, "replicas slots"]
    """Tokens that each slot may still sample; 0 for an empty one."""
    page_table: Int[Any, "replicas slots pages_per_sequence"]
    keys: UInt32[Any, "replicas slots 2"]
    temperature: Float[Any, "replicas slots"]
    top_p: Float[Any, "replicas slots"]
    top_k: Int[Any, "replicas slots"]


def prefill_commands(plans: list[Plan], shapes: Shapes) -> Iterator[PrefillCommand]:
    """In order, since a sequence may read pages that an earlier one writes."""
    queues = [collections.deque(plan.prefills) for plan in plans]
    while any(queues):
        most = max(sum(p.end - p.start for p in queue) for queue in queues)
        command = empty_prefill(shapes, _bucket(shapes.prefill_buckets, most))
        for replica, queue in enumerate(queues):
            _fill_prefill(PrefillCommand(*(a[replica] for a in command)), queue, shapes.page_size)
        yield command


def empty_prefill(shapes: Shapes, tokens: int) -> PrefillCommand:
    sequences = min(max(2, tokens // _TOKENS_PER_PREFILLED_SEQUENCE), shapes.slot_buckets[-1])
    zeros = _zeros_for(shapes)
    return PrefillCommand(
        tokens=zeros(tokens),
        positions=zeros(tokens),
        write_pages=zeros(tokens),
        kv_lengths=zeros(sequences),
        query_starts=zeros(sequences + 1),
        page_table=zeros(sequences, shapes.pages_per_sequence),
    )


def _fill_prefill(row: PrefillCommand, queue: collections.deque[Prefill], page_size: int) -> None:
    used = 0
    for index in range(len(row.kv_lengths)):
        if not queue or used == len(row.tokens):
            return
        sequence, start, end = queue.popleft()
        stop = min(end, start + len(row.tokens) - used)
        if stop < end:
            queue.appendleft(Prefill(sequence, stop, end))
        positions, span = np.arange(start, stop), slice(used, used + stop - start)
        row.page_table[index, : len(sequence.pages)] = sequence.pages
        row.tokens[span] = sequence.tokens[start:stop]
        row.positions[span] = positions
        row.write_pages[span] = row.page_table[index, positions // page_size]
        row.kv_lengths[index] = stop
        row.query_starts[index + 1 :] = used = span.stop


def copy_command(plans: list[Plan], shapes: Shapes) -> CopyCommand:
    pairs = _zeros_for(shapes)(_bucket(shapes.slot_buckets, max(len(p.copies) for p in plans)), 2)
    for replica, plan in enumerate(plans):
        pairs[replica, : len(plan.copies)] = np.reshape(plan.copies, (-1, 2))
    return CopyCommand(pairs[..., 0], pairs[..., 1])


def empty_decode(shapes: Shapes, slots: int) -> DecodeCommand:
    zeros = _zeros_for(shapes)
    return DecodeCommand(
        tokens=zeros(slots),
        positions=zeros(slots),
        budgets=zeros(slots),
        page_table=zeros(slots, shapes.pages_per_sequence),
        keys=zeros(slots, 2).astype(np.uint32),
        temperature=zeros(slots).astype(np.float32) + 1,
        top_p=zeros(slots).astype(np.float32) + 1,
        top_k=zeros(slots),
    )


def decode_command(plans: list[Plan], shapes: Shapes) -> DecodeCommand:
    busiest = max(len(plan.decodes) for plan in plans)
    command = empty_decode(shapes, _bucket(shapes.slot_buckets, busiest))
    for replica, plan in enumerate(plans):
        for slot, sequence in enumerate(plan.decodes):
            at, request = (replica, slot), sequence.request
            command.tokens[at] = (sequence.reply.tokens or request.prompt)[-1]
            command.positions[at] = sequence.length - 1
            command.budgets[at] = sequence.budget
            command.page_table[at][: len(sequence.pages)] = sequence.pages
            command.keys[at] = _key(sequence)
            command.temperature[at] = request.temperature
            command.top_p[at] = request.top_p
            command.top_k[at] = request.top_k
    return command


def _key(sequence: Sequence) -> np.ndarray:
    """From the request alone, so that a reply is the same in any slot and any company."""
    name = f"{sequence.request.seed}/{sequence.member}".encode()
    return np.frombuffer(hashlib.blake2b(name, digest_size=8).digest(), "<u4")


def _zeros_for(shapes: Shapes) -> Any:
    return lambda *shape: np.zeros((shapes.replicas, *shape), np.int32)


def _bucket(buckets: Iterable[int], size: int) -> int:
    return min((bucket for bucket in buckets if bucket >= size), default=max(buckets))
