"""Packs samples into rows of a few fixed lengths, with every common prefix laid down once.

A row is a forest of token trees, depth first (see `kernels/tree_blocks.py`). Its trained tokens
are listed apart, each with the position that predicts it, since one position can predict several.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt8

from marsjax.grpo import Targets
from marsjax.learner.placing import Row, assign_rows, common_prefix, inputs_of, sort_key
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


def pack(
    samples: Sequence[Sample], weights: Sequence[float], row_lengths: Sequence[int], rows: int
) -> list[Packed]:
    """Micro-batches of `rows` rows. `weights[i]` is the loss weight of each token of sample i."""
    filled = assign_rows(samples, row_lengths, rows)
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


def _lay_out(
    filled: list[Row],
    samples: Sequence[Sample],
    weights: Sequence[float],
    rows: int,
    length: int,
) -> Packed:
    batch, places, used_tokens = empty_batch(rows, length), [], 0
    for row, (members, _) in enumerate(filled):
        previous = path = np.zeros(0, int)
        end = slot = 0
        members = sorted(members, key=lambda index: sort_key(inputs_of(samples[index])))
        for response, index in enumerate(members):
            sample, inputs = samples[index], inputs_of(samples[index])
            shared = common_prefix(previous, inputs)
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


def _bucket(lengths: Sequence[int], size: float) -> int:
    return min((length for length in lengths if length >= size), default=max(lengths))
