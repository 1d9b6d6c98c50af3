"""Paged attention in XLA. Its work is in proportion to the distinct pages in use."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from marsjax.kernels.products import product

_QUERY_TILE = 16
_SIBLINGS = 8
_MASKED = -1e30


class _Running(NamedTuple):
    """A streamed softmax, each part [tiles, kv_heads, tile, heads of one key, 1 or head_dim]."""

    peak: Array
    mass: Array
    out: Array


def attend(
    q: Float[Array, "tokens heads head_dim"],
    kv_pages: Float[Array, "pages page_size 2*kv_heads head_dim"],
    kv_lengths: Int[Array, "sequences"],
    page_table: Int[Array, "sequences pages_per_sequence"],
    query_starts: Int[Array, "sequences+1"],
    block_pages: int,
) -> Float[Array, "tokens heads head_dim"]:
    tokens, sequences = len(q), len(kv_lengths)
    if tokens == sequences:
        tile, tiles = 1, tokens
    else:
        tile, tiles = _QUERY_TILE, tokens // _QUERY_TILE + sequences
    # Cut each sequence's queries into tiles, so that a tile reads its pages once.
    tile_counts = -(-jnp.diff(query_starts) // tile)
    tile_ends = jnp.cumsum(tile_counts)
    owner = jnp.minimum((jnp.arange(tiles)[:, None] >= tile_ends).sum(1), sequences - 1)
    nth_tile = jnp.arange(tiles) - (tile_ends - tile_counts)[owner]
    index = (query_starts[owner] + nth_tile * tile)[:, None] + jnp.arange(tile)
    after_last = query_starts[owner + 1, None]
    real = index < after_last
    positions = jnp.where(real, kv_lengths[owner, None] - (after_last - index), -1)

    kv_heads, span = kv_pages.shape[2] // 2, block_pages * kv_pages.shape[1]
    queries = q.at[index].get(mode="clip").reshape(tiles, tile, kv_heads, -1, q.shape[-1])
    table = jnp.pad(page_table[owner], ((0, 0), (0, -page_table.shape[1] % block_pages)))
    inputs = queries.swapaxes(1, 2), positions, table.reshape(tiles, -1, block_pages)
    done, running = jnp.zeros(tiles, int), _empty(inputs[0])
    if tile == 1 and tiles >= _SIBLINGS:
        done, running = _fold_shared_blocks(kv_pages, *inputs)
    _, mass, out = _fold(kv_pages, *inputs, done, positions.max(1) // span + 1, running, tiles)
    out = (out / mass).swapaxes(1, 2).reshape(tiles, tile, *q.shape[1:]).astype(q.dtype)
    return jnp.zeros_like(q).at[jnp.where(real, index, tokens)].set(out, mode="drop")


def _fold_shared_blocks(
    pages: Array, q: Array, positions: Array, table: Array
) -> tuple[Array, _Running]:
    """In decoding, neighbours that hold the same first blocks, as a group does, read them once.

    Gives how many blocks that covered for each slot, and its softmax so far.
    """
    slots, at = len(q), jnp.arange(len(q))
    whole = positions[:, 0] // (table.shape[2] * pages.shape[1])
    same = jnp.pad((table[1:] == table[:-1]).all(-1), ((0, 0), (0, 1))).argmin(1)
    links = jnp.pad(jnp.minimum(same, jnp.minimum(whole[1:], whole[:-1])).clip(0), (2, 1))
    link = links[1:-1]  # the blocks that a slot shares with the one before
    starts_run = (link == 0) | (link < jnp.maximum(links[:-2], links[2:]))
    rank = (at - jax.lax.cummax(jnp.where(starts_run, at, 0))) % _SIBLINGS
    leads = (rank == 0) & (jnp.roll(rank, -1) > 0)
    # There is room for this many tiles. A slot that is alone, or comes after those, is in none.
    count = slots // 4
    tile = jnp.where(leads | (rank > 0), jnp.cumsum(leads) - 1, count)
    follows = (tile == jnp.arange(count)[:, None]) & (rank > 0)
    depth = jnp.where(follows.any(1), jnp.where(follows, link, table.shape[1]).min(1), 0)

    first = (follows.argmax(1) - 1).clip(0)
    members = (first[:, None] + jnp.arange(_SIBLINGS)).clip(max=slots - 1)
    tiled = q[members, :, 0].swapaxes(1, 2)
    inputs = tiled, positions[members, 0], table[first]
    shared = _fold(pages, *inputs, jnp.zeros_like(depth), depth, _empty(tiled), slots)
    done = depth.at[tile].get(mode="fill", fill_value=0)

    def of_slot(part: Array, empty: Array) -> Array:
        own = part.at[tile, :, rank].get(mode="clip")[:, :, None]
        return jnp.where(done[:, None, None, None, None] > 0, own, empty)

    return done, jax.tree.map(of_slot, shared, _empty(q))


def _empty(q: Array) -> _Running:
    zeros = jnp.zeros(q.shape, jnp.float32)
    return _Running(zeros[..., :1] + _MASKED, zeros[..., :1], zeros)


def _fold(
    pages: Array,
    q: Array,
    positions: Array,
    table: Array,
    first: Array,
    end: Array,
    running: _Running,
    width: int,
) -> _Running:
    """Each tile's blocks from `first` to `end`. A job is one of those, and a step does `width`."""
    kv_heads, head_dim, span = q.shape[1], q.shape[-1], table.shape[2] * pages.shape[1]
    job_ends = jnp.cumsum(end - first)

    def fold(step: Array, running: _Running) -> _Running:
        peak, mass, out = running
        job = step * width + jnp.arange(width)
        owner = (job[:, None] >= job_ends).sum(1)  # past the last job, out of bounds and dropped

        def of_owner(values: Array) -> Array:
            return values.at[owner].get(mode="clip")

        nth = job + of_owner(end - job_ends)
        kv = pages.at[table.at[owner, nth].get(mode="clip")].get(mode="clip")
        kv = kv.reshape(width, span, kv_heads, 2, head_dim)
        keys = nth[:, None] * span + jnp.arange(span)
        visible = keys[:, None] <= of_owner(positions)[..., None]
        scores = product("nkqgd,ntkd->nkqgt", of_owner(q), kv[:, :, :, 0]) * head_dim**-0.5
        scores = jnp.where(visible[:, None, :, None], scores, _MASKED)
        new_peak = peak.at[owner].max(scores.max(-1, keepdims=True), mode="drop")
        weights, scale = jnp.exp(scores - of_owner(new_peak)), jnp.exp(peak - new_peak)
        values = product("nkqgt,ntkd->nkqgd", weights.astype(q.dtype), kv[:, :, :, 1])
        return _Running(
            new_peak,
            (scale * mass).at[owner].add(weights.sum(-1, keepdims=True), mode="drop"),
            (scale * out).at[owner].add(values, mode="drop"),
        )

    return jax.lax.fori_loop(0, -(-job_ends[-1] // width), fold, running)
