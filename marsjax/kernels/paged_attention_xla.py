"""Paged attention in XLA. Its work is in proportion to the pages in use."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from marsjax.kernels.products import product

_QUERY_TILE = 16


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

    queries = q.at[index].get(mode="clip")
    out = _attend_tiles(queries, positions, kv_pages, page_table[owner], block_pages)
    return jnp.zeros_like(q).at[jnp.where(real, index, tokens)].set(out, mode="drop")


def _attend_tiles(q: Array, positions: Array, pages: Array, table: Array, block: int) -> Array:
    """A job is a tile and one block of its pages. Each step does as many as there are tiles."""
    tiles, tile, _, head_dim = q.shape
    page_size, kv_heads = pages.shape[1], pages.shape[2] // 2
    grouped = q.reshape(tiles, tile, kv_heads, -1, head_dim).swapaxes(1, 2)
    table = jnp.pad(table, ((0, 0), (0, -table.shape[1] % block))).reshape(tiles, -1, block)
    span = block * page_size
    jobs = positions.max(1) // span + 1
    job_ends = jnp.cumsum(jobs)

    def fold(step: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, mass, out = running
        job = step * tiles + jnp.arange(tiles)
        owner = (job[:, None] >= job_ends).sum(1)  # past the last job, out of bounds and dropped

        def of_owner(values: Array) -> Array:
            return values.at[owner].get(mode="clip")

        nth = job - of_owner(job_ends - jobs)
        kv = pages.at[table.at[owner, nth].get(mode="clip")].get(mode="clip")
        kv = kv.reshape(tiles, span, kv_heads, 2, head_dim)
        visible = (nth[:, None] * span + jnp.arange(span))[:, None] <= of_owner(positions)[
            ..., None
        ]
        scores = product("nkqgd,ntkd->nkqgt", of_owner(grouped), kv[:, :, :, 0]) * head_dim**-0.5
        scores = jnp.where(visible[:, None, :, None], scores, -1e30)
        new_peak = peak.at[owner].max(scores.max(-1, keepdims=True), mode="drop")
        weights, scale = jnp.exp(scores - of_owner(new_peak)), jnp.exp(peak - new_peak)
        values = product("nkqgt,ntkd->nkqgd", weights.astype(q.dtype), kv[:, :, :, 1])
        return (
            new_peak,
            (scale * mass).at[owner].add(weights.sum(-1, keepdims=True), mode="drop"),
            (scale * out).at[owner].add(values, mode="drop"),
        )

    zeros = jnp.zeros(grouped.shape, jnp.float32)
    start = zeros[..., :1] - 1e30, zeros[..., :1], zeros
    _, mass, out = jax.lax.fori_loop(0, -(-job_ends[-1] // tiles), fold, start)
    return (out / mass).swapaxes(1, 2).reshape(q.shape).astype(q.dtype)
