"""Packs samples into rows of a few fixed lengths, with every common prefix laid down once.

A row is a forest of token trees, depth first (see `kernels/tree_blocks.py`). Its trained tokens
are listed apart, each with the position that predicts it, since one position can predict several.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt8

from marsjax.grpo import Targets
from marsjax.records import Sample, route_array


class Batch(NamedTuple):
    """One micro-batch. It names no role: the weights carry the mask and every normalisation."""

    tokens: Int[Any, "rows length"]
    positions: Int[Any, "rows length"]
    subtree_end: Int[Any, "rows length"]
    predictor: Int[Any, "rows slots"]
    """The index in the row whose hidden state predicts each trained token."""
    predicted: Int[Any, "rows slots"]
    temperature: Float[Any, "rows slots"]
    targets: Targets
    routes: UInt8[Any, "rows layers*experts_per_token length"] | None = None
    """The sampler's experts at each predictor, and 0 where the router chooses."""


class Packed(NamedTuple):
    batch: Batch
    places: list[tuple[Sample, tuple[int, slice]]]
    """Each sample, and the index of its trained tokens in any [rows, slots] array."""
    used_tokens: int


@dataclasses.dataclass
class _Bundle:
    """Samples that go into a row together, and at most how many tokens and slots they take."""

    members: list[int] = dataclasses.field(default_factory=list)
    tokens: int = 0
    slots: int = 0

    @property
    def size(self) -> int:
        return max(self.tokens, self.slots)

    def take(self, other: "_Bundle", shared: int, capacity: int) -> bool:
        tokens, slots = self.tokens + other.tokens - shared, self.slots + other.slots
        if max(tokens, slots) > capacity:
            return False
        self.members, self.tokens, self.slots = self.members + other.members, tokens, slots
        return True


def pack(
    samples: Sequence[Sample], weights: Sequence[float], row_lengths: Sequence[int], rows: int
) -> list[Packed]:
    """Micro-batches of `rows` rows. `weights[i]` is the loss weight of each token of sample i."""
    groups = _bundle_by_prompt(samples, max(row_lengths))
    # Short rows on every shard beat long rows on a few.
    share = sum(group.size for group in groups) / rows
    capacity = _bucket(row_lengths, max(share, *(group.size for group in groups)))
    filled = _first_fit_decreasing(
        groups, [_prompt(samples[g.members[0]]) for g in groups], capacity
    )
    filled.sort(key=lambda row: -row.size)
    return [
        _lay_out(
            filled[at : at + rows], samples, weights, rows, _bucket(row_lengths, filled[at].size)
        )
        for at in range(0, len(filled), rows)
    ]


def with_routes(packed: Packed, width: int) -> Batch:
    """Laid out only when the batch is about to be used, since they dwarf its other columns."""
    batch = packed.batch
    routes = np.zeros((len(batch.tokens), width, batch.tokens.shape[1]), np.uint8)
    for sample, place in packed.places:
        if sample.routes:
            routes[place[0], :, batch.predictor[place]] = route_array(sample.routes)
    return batch._replace(routes=routes)


def empty_batch(rows: int, length: int) -> Batch:
    def full(value: Any, dtype: Any) -> Any:
        return np.full((rows, length), value, dtype)

    return Batch(
        tokens=full(0, np.int32),
        positions=full(0, np.int32),
        subtree_end=full(np.arange(1, length + 1), np.int32),
        predictor=full(0, np.int32),
        predicted=full(0, np.int32),
        temperature=full(1, np.float32),
        targets=Targets(
            weight=full(0, np.float32),
            advantage=full(0, np.float32),
            response=full(0, np.int32),
            rewarded=full(False, bool),
            sampler_logp=full(0, np.float32),
        ),
    )


def _bundle_by_prompt(samples: Sequence[Sample], capacity: int) -> list[_Bundle]:
    """In the order of their prompts. A prompt's samples are split only if no row holds them."""
    bundles: list[_Bundle] = []
    keys = [(_order(_prompt(sample)), _order(_inputs(sample))) for sample in samples]
    by_tokens = sorted(range(len(samples)), key=keys.__getitem__)
    for _, members in itertools.groupby(by_tokens, key=lambda index: keys[index][0]):
        previous = None
        for index in members:
            inputs = _inputs(samples[index])
            alone = _Bundle([index], len(inputs), len(samples[index].sampled))
            if alone.size > capacity:
                raise ValueError(f"a sample of {alone.size} tokens fits no row of {capacity}")
            if previous is None or not bundles[-1].take(alone, _common(previous, inputs), capacity):
                bundles.append(alone)
            previous = inputs
    return bundles


def _first_fit_decreasing(
    groups: list[_Bundle], prompts: list[np.ndarray], capacity: int
) -> list[_Bundle]:
    # The prompts are sorted, so two of them share the least that any neighbours between them do.
    neighbours = np.array([_common(a, b) for a, b in itertools.pairwise(prompts)], int)
    rows: list[tuple[_Bundle, list[int]]] = []
    for index in sorted(range(len(groups)), key=lambda i: -groups[i].size):
        before = np.minimum.accumulate(neighbours[:index][::-1])[::-1]
        shared = [*before.tolist(), 0, *np.minimum.accumulate(neighbours[index:]).tolist()]
        for row, residents in rows:
            if row.take(groups[index], max(shared[i] for i in residents), capacity):
                residents.append(index)
                break
        else:
            rows.append((dataclasses.replace(groups[index]), [index]))
    return [row for row, _ in rows]


def _lay_out(
    bundles: list[_Bundle],
    samples: Sequence[Sample],
    weights: Sequence[float],
    rows: int,
    length: int,
) -> Packed:
    batch, places, used_tokens = empty_batch(rows, length), [], 0
    for row, bundle in enumerate(bundles):
        previous = path = np.zeros(0, int)
        end = slot = 0
        members = sorted(bundle.members, key=lambda index: _order(_inputs(samples[index])))
        for response, index in enumerate(members):
            sample, inputs = samples[index], _inputs(samples[index])
            shared = _common(previous, inputs)
            new = np.arange(end, end + len(inputs) - shared)
            previous, path, end = inputs, np.concatenate([path[:shared], new]), end + len(new)
            batch.tokens[row, new] = inputs[shared:]
            batch.positions[row, new] = np.arange(shared, len(inputs))
            batch.subtree_end[row, path] = end

            place = row, slice(slot, slot + len(sample.sampled))
            slot += len(sample.sampled)
            batch.predictor[place] = path[sample.sampled - 1]
            batch.predicted[place] = sample.tokens[sample.sampled]
            batch.temperature[place] = np.where(sample.temperatures == 0, 1, sample.temperatures)
            batch.targets.weight[place] = weights[index]
            batch.targets.advantage[place] = sample.advantage
            batch.targets.response[place] = response
            batch.targets.rewarded[place] = sample.reward == 1
            batch.targets.sampler_logp[place] = sample.logprobs
            places.append((sample, place))
        used_tokens += end
    return Packed(batch, places, used_tokens)


def _prompt(sample: Sample) -> np.ndarray:
    return sample.tokens[: sample.sampled[0]]


def _inputs(sample: Sample) -> np.ndarray:
    """The last trained token predicts nothing, so it is never computed."""
    return sample.tokens[: sample.sampled[-1]]


def _order(tokens: np.ndarray) -> bytes:
    return tokens.astype(">u4").tobytes()


def _common(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def _bucket(lengths: Sequence[int], size: float) -> int:
    return min((length for length in lengths if length >= size), default=max(lengths))
