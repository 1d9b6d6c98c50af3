"""Causal attention of flat query tokens over a paged KV cache, in XLA.

The arguments are those of JAX's ragged paged attention kernel.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from marsjax.kernels.products import product

_QUERY_TILE = 16


def paged_attention(
    q: Float[Array, "tokens heads head_dim"],
    kv_pages: Float[Array, "pages page_size 2*kv_heads head_dim"],
    kv_lengths: Int[Array, "sequences"],
    page_table: Int[Array, "sequences pages_per_sequence"],
    query_starts: Int[Array, "sequences+1"],
    block_pages: int,
) -> Float[Array, "tokens heads head_dim"]:
    """Sequence s has queries `query_starts[s]:query_starts[s + 1]`, the last of its tokens.

    Keys and values alternate on the third axis of `kv_pages`. They are read `block_pages` at a
    time, and only as far as the longest sequence goes.
    """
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
    positions = jnp.where(real, kv_lengths[owner, None] - (after_last - index), 0)

    queries = q.at[index].get(mode="clip")
    out = _attend_tiles(queries, positions, kv_pages, page_table[owner], block_pages)
    return jnp.zeros_like(q).at[jnp.where(real, index, tokens)].set(out, mode="drop")


def _attend_tiles(q: Array, positions: Array, pages: Array, table: Array, block: int) -> Array:
    tiles, tile, _, head_dim = q.shape
    page_size, kv_heads = pages.shape[1], pages.shape[2] // 2
    grouped = q.reshape(tiles, tile, kv_heads, -1, head_dim)
    table = jnp.pad(table, ((0, 0), (0, -table.shape[1] % block)))
    span = block * page_size

    def fold(step: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, mass, out = running
        kv = pages.at[jax.lax.dynamic_slice_in_dim(table, step * block, block, 1)].get(mode="clip")
        kv = kv.reshape(tiles, span, kv_heads, 2, head_dim)
        visible = step * span + jnp.arange(span) <= positions[..., None]
        scores = product("nqkgd,ntkd->nkqgt", grouped, kv[:, :, :, 0]) * head_dim**-0.5
        scores = jnp.where(visible[:, None, :, None], scores, -1e30)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, scale = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        values = product("nkqgt,ntkd->nkqgd", weights.astype(q.dtype), kv[:, :, :, 1])
        return new_peak, scale * mass + weights.sum(-1, keepdims=True), scale * out + values

    zeros = jnp.zeros(grouped.swapaxes(1, 2).shape, jnp.float32)
    start = zeros[..., :1] - 1e30, zeros[..., :1], zeros
    _, mass, out = jax.lax.fori_loop(0, positions.max() // span + 1, fold, start)
    return (out / mass).swapaxes(1, 2).reshape(q.shape).astype(q.dtype)
