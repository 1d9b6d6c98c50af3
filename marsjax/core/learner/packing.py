"""Packs samples into rows of a few fixed lengths, with every common prefix laid down once.

A row is a forest of token trees, depth first (see `kernels/tree_blocks.py`). Its trained tokens,
the targets, are listed apart, each with the index of its logits, since one position can predict
several.

A recurrent layer's state can fork only between chunks (`kernels/delta_rule_tree.py`). For a model
with such layers, samples therefore share whole chunks, and each is padded to the end of its last.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt8

from marsjax.core.learner.placing import (
    Row,
    assign_rows,
    common_prefix,
    inputs_of,
    round_down,
    round_up,
    sort_key,
)
from marsjax.core.masks import FORCED, FREE, Mask, all_allowed, bits_of
from marsjax.core.objective import Targets
from marsjax.core.records import Sample
from marsjax.kernels.logprobs_masks import TokenMasks

_LEAST_MASKS, _MASKS_GROWTH = 128, 4  # each size of a row's table of masks compiles once


class Batch(NamedTuple):
    """One micro-batch. It has no roles: `targets.weight` holds the loss mask and normalisation."""

    tokens: Int[Any, "rows length"]
    positions: Int[Any, "rows length"]
    adapters: Int[Any, "rows length"]
    subtree_end: Int[Any, "rows length"]
    """The index after each token's last descendant, which gives the attention mask."""
    logit_index: Int[Any, "rows targets"]
    """The index in the row whose hidden state predicts each target."""
    labels: Int[Any, "rows targets"]
    """Each target's token id."""
    temperature: Float[Any, "rows targets"]
    targets: Targets
    routes: UInt8[Any, "rows length layers*experts_per_token"] | None = None
    """The sampler's experts at each logit index, as in `routes.py`; 0 where the router chooses."""
    masks: TokenMasks | None = None
    """The tokens among which each target was drawn, if any of them followed a grammar."""


class Packed(NamedTuple):
    """A micro-batch, and where its samples are in it."""

    batch: Batch
    target_spans: list[tuple[Sample, tuple[int, slice]]]
    """Each sample, and the index of its targets in any [rows, targets] array."""
    used_tokens: int
    """How many of the batch's tokens are not padding."""


class Layout(NamedTuple):
    """A micro-batch that is made only when it is needed."""

    length: int
    """The length of its rows, in tokens."""
    lay_out: Callable[[], Packed]


def pack(
    samples: Sequence[Sample],
    weights: Sequence[float],
    row_lengths: Sequence[int],
    rows: int,
    chunk_size: int = 1,
) -> list[Packed]:
    """Returns the samples as micro-batches of `rows` rows each.

    `weights[i]` is the loss weight of each token of sample i. `chunk_size` divides every length.
    """
    return [each.lay_out() for each in layouts(samples, weights, row_lengths, rows, chunk_size)]


def layouts(
    samples: Sequence[Sample],
    weights: Sequence[float],
    row_lengths: Sequence[int],
    rows: int,
    chunk_size: int = 1,
) -> list[Layout]:
    """Returns `pack`'s micro-batches, not yet made."""
    assigned = assign_rows(samples, row_lengths, rows, chunk_size)
    by_length = collections.defaultdict[int, list[Row]](list)
    for start in range(0, len(assigned), rows):
        length = _bucket(row_lengths, assigned[start].size)  # the first row is the largest
        by_length[length] += assigned[start : start + rows]
    micro_batches: list[Layout] = []
    for length, alike in by_length.items():
        if rows > 1:
            # A micro-batch lasts as long as its costliest row. Rows that are padded to one length
            # differ in little but their attention, so those with about as much go together.
            alike.sort(key=lambda row: -row.pairs)
        for start in range(0, len(alike), rows):
            together = alike[start : start + rows]
            lay_out = functools.partial(
                _lay_out, together, samples, weights, rows, length, chunk_size
            )
            micro_batches.append(Layout(length, lay_out))
    return micro_batches


def with_routes(packed: Packed, width: int) -> Batch:
    """Returns the batch with the experts that the sampler chose, `width` for each token.

    Call it only when the batch is about to be used, since the routes dwarf its other columns.
    """
    batch = packed.batch
    routes = np.zeros((*batch.tokens.shape, width), np.uint8)
    for sample, span in packed.target_spans:
        row, places = routes[span[0]], batch.logit_index[span]
        for block in sample.routes:
            rows, at, places = block.rows(), places[: block.tokens], places[block.tokens :]
            if not (known := rows[:, 0] > 0).all():  # another sample may know these places' experts
                rows, at = rows[known], at[known]
            row[at] = rows
    return batch._replace(routes=routes)


def with_masks(packed: Packed, vocab_size: int) -> Batch:
    """Returns the batch with the masks under which its targets were drawn, if any has one."""
    batch = packed.batch
    rows, length = batch.labels.shape
    numbers: list[dict[Mask, int]] = [{FREE: 0} for _ in range(rows)]
    index = np.zeros((rows, length), np.int32)
    for sample, span in packed.target_spans:
        if sample.masks:
            of_row = numbers[span[0]]
            scored = (FREE if mask == FORCED else mask for mask in sample.masks)
            index[span] = [of_row.setdefault(mask, len(of_row)) for mask in scored]
    if not index.any():
        return batch
    size = _LEAST_MASKS
    while size < max(map(len, numbers)):
        size *= _MASKS_GROWTH
    table = no_masks(rows, length, min(size, length + 1), vocab_size).table
    for row, of_row in enumerate(numbers):
        for mask, number in of_row.items():
            if mask != FREE:
                table[row, number] = bits_of(mask)[: table.shape[-1]]
    return batch._replace(masks=TokenMasks(table, index))


def no_masks(rows: int, length: int, size: int, vocab_size: int) -> TokenMasks:
    """Returns tables of `size` masks each, which allow every target any token."""
    return TokenMasks(all_allowed((rows, size), vocab_size), np.zeros((rows, length), np.int32))


def empty_batch(rows: int, length: int) -> Batch:
    """Returns a micro-batch that is all padding: no loss, and each token sees only itself."""

    def full(value: Any, dtype: Any) -> Any:
        return np.full((rows, length), value, dtype)

    return Batch(
        tokens=full(0, np.int32),
        positions=full(0, np.int32),
        adapters=full(0, np.int32),
        subtree_end=full(np.arange(1, length + 1), np.int32),
        logit_index=full(0, np.int32),
        labels=full(0, np.int32),
        temperature=full(1, np.float32),
        targets=Targets(
            weight=full(0, np.float32),
            advantage=full(0, np.float32),
            response=full(0, np.int32),
            correct=full(False, bool),
            sampler_logp=full(0, np.float32),
        ),
    )


def _lay_out(
    assigned: list[Row],
    samples: Sequence[Sample],
    weights: Sequence[float],
    rows: int,
    length: int,
    chunk_size: int,
) -> Packed:
    """Returns one micro-batch of the `assigned` rows, padded to `rows` x `length`."""
    batch, target_spans, used_tokens = empty_batch(rows, length), [], 0
    for row, (sample_indices, *_) in enumerate(assigned):
        previous = np.zeros(0, int)  # the tokens of the sample before
        path = np.zeros(0, int)  # and the index in the row of each one
        end = first_target = 0
        sample_indices = sorted(
            sample_indices, key=lambda index: sort_key(inputs_of(samples[index]))
        )
        for response, index in enumerate(sample_indices):
            sample, inputs = samples[index], inputs_of(samples[index])
            shared = common_prefix(previous, inputs)
            if shared < len(previous):  # a fork; otherwise it goes on where the last one ended
                shared, end = round_down(shared, chunk_size), round_up(end, chunk_size)
            new = np.arange(end, end + len(inputs) - shared)
            previous = inputs
            path = np.concatenate([path[:shared], new])
            end += len(new)
            used_tokens += len(new)
            batch.tokens[row, new] = sample.tokens[shared : len(inputs)]
            batch.adapters[row, new] = sample.adapter
            batch.positions[row, new] = np.arange(shared, len(inputs))
            batch.subtree_end[row, path] = end

            span = row, slice(first_target, first_target + len(sample.sampled))
            first_target += len(sample.sampled)
            batch.logit_index[span] = path[sample.sampled - 1]
            batch.labels[span] = sample.tokens[sample.sampled]
            batch.temperature[span] = np.where(sample.temperatures == 0, 1, sample.temperatures)
            batch.targets.weight[span] = weights[index] * sample.chosen
            batch.targets.advantage[span] = sample.advantage
            batch.targets.response[span] = response
            batch.targets.correct[span] = sample.correct
            batch.targets.sampler_logp[span] = sample.logprobs
            target_spans.append((sample, span))
    return Packed(batch, target_spans, used_tokens)


def _bucket(lengths: Sequence[int], size: float) -> int:
    """Returns the shortest of `lengths` that holds `size`, or the longest if none does."""
    return min((length for length in lengths if length >= size), default=max(lengths))
