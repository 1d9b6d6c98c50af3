"""The fused loss as two nested XLA loops, for CPU and GPU."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from marsjax.kernels.logprobs_masks import WORD_BITS, is_allowed
from marsjax.kernels.logprobs_tile import OnlineSoftmax, Shard, Tile, Tiles, Upstream
from marsjax.kernels.matmul import matmul, unfused_on_cpu


def forward(shard: Shard, tiles: Tiles) -> OnlineSoftmax:
    """Returns each token's softmax sums over this shard's vocabulary."""

    def vocab_step(index: Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
        rows = _vocab_rows(shard, tiles, index)

        def token_step(block: Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
            at = block * tiles.tokens
            folded = _tile(shard, tiles, rows, at).fold(_columns(softmax, tiles, at))
            return jax.tree.map(
                lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, at, 1),
                softmax,
                folded,
            )

        return _over_token_tiles(shard, token_step, softmax)

    return _over_vocabulary_tiles(shard, tiles, vocab_step, OnlineSoftmax.empty(len(shard.hidden)))


def backward(
    shard: Shard, upstream: Upstream, tiles: Tiles
) -> tuple[Float[Array, "tokens hidden"], Float[Array, "vocab hidden"]]:
    """Returns this shard's gradients of the hidden states and of the unembedding."""

    def vocab_step(index: Array, grads: tuple[Array, Array]) -> tuple[Array, Array]:
        d_hidden, d_unembedding = grads
        unembedding, ids, _ = rows = _vocab_rows(shard, tiles, index)

        def token_step(block: Array, grads: tuple[Array, Array]) -> tuple[Array, Array]:
            d_hidden, d_rows = grads
            at = block * tiles.tokens
            tile = _tile(shard, tiles, rows, at)
            d_logits = tile.d_logits(_columns(upstream, tiles, at))
            d_hidden = _add_at(d_hidden, _d_hidden(tile, d_logits), at)
            return d_hidden, d_rows + tile.d_unembedding(d_logits)

        d_rows = jnp.zeros(unembedding.shape, jnp.float32)
        d_hidden, d_rows = _over_token_tiles(shard, token_step, (d_hidden, d_rows))
        return d_hidden, _add_at(d_unembedding, d_rows, ids[0, 0])

    grads = jnp.zeros(shard.hidden.shape, jnp.float32), jnp.zeros_like(shard.unembedding)
    return _over_vocabulary_tiles(shard, tiles, vocab_step, grads)


def _over_vocabulary_tiles(shard: Shard, tiles: Tiles, step: Any, start: Any) -> Any:
    """Loops `step` over the tiles of real vocabulary, or over none if no token is active."""
    count = jnp.where(shard.blocks > 0, -(-shard.vocab_size // tiles.vocab), 0)
    with jax.named_scope("vocabulary_tiles"):
        return lax.fori_loop(0, count, step, start)


def _over_token_tiles(shard: Shard, step: Any, start: Any) -> Any:
    """Loops `step` over the blocks that hold active tokens."""
    with jax.named_scope("token_tiles"):
        return lax.fori_loop(0, shard.blocks, step, start)


def _vocab_rows(shard: Shard, tiles: Tiles, index: Array) -> tuple[Array, Array, Array]:
    """Returns vocabulary tile `index`: its rows of the unembedding, their ids, and which count."""
    # A ragged last tile steps back, and leaves out the rows that it shares with the one before.
    size = min(tiles.vocab, len(shard.unembedding))
    start = jnp.minimum(index * size, len(shard.unembedding) - size)
    ids = start + jnp.arange(size)[:, None]
    included = (ids >= index * size) & (ids < shard.vocab_size)
    unembedding = lax.dynamic_slice_in_dim(shard.unembedding, start, size)
    return jnp.where(included, unembedding, 0), ids, included


def _tile(shard: Shard, tiles: Tiles, rows: tuple[Array, Array, Array], at: Array) -> Tile:
    """Returns the tile of these vocabulary rows and the block of tokens that starts `at`."""
    unembedding, ids, included = rows
    hidden = lax.dynamic_slice_in_dim(shard.hidden, at, tiles.tokens)
    labels, scale = _columns((shard.labels, shard.inverse_temperature), tiles, at)
    label_ids = jnp.where(included, ids, -2)
    if shard.mask_words is not None:
        words = _columns(shard.mask_words, tiles, at)[ids[:, 0] // WORD_BITS]
        included &= is_allowed(words, ids)
    return Tile(unembedding, label_ids, included, hidden, labels, scale, shard.soft_cap)


def _d_hidden(tile: Tile, d_logits: Array) -> Array:
    """Returns `tile.d_hidden(d_logits)`."""

    def transposed(d_logits: Array) -> Array:
        return unfused_on_cpu(matmul("hv,vt->ht", unfused_on_cpu(tile.unembedding.T), d_logits)).T

    tokens, hidden_size = tile.hidden.shape
    if hidden_size >= tokens:
        return tile.d_hidden(d_logits)
    # A CPU transposes the left operand, slowly, so that is the narrower of the two.
    return lax.platform_dependent(d_logits, cpu=transposed, default=tile.d_hidden)


def _columns(rows: Any, tiles: Tiles, at: Array) -> Any:
    """Returns the block of tokens that starts `at`, from each [..., tokens] array of a tree."""
    return jax.tree.map(lambda row: lax.dynamic_slice_in_dim(row, at, tiles.tokens, 1), rows)


def _add_at(whole: Array, part: Array, at: Array) -> Array:
    """Returns `whole` with `part` added to its rows from `at` on."""
    total = lax.dynamic_slice_in_dim(whole, at, len(part)) + part.astype(whole.dtype)
    return lax.dynamic_update_slice_in_dim(whole, total, at, 0)
