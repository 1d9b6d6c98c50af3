"""Attention over a packed row: a forest of token trees, laid out depth first.

Token j is an ancestor of token i, or i itself, when j <= i < subtree_end[j]. That one comparison
gives causality, keeps packed samples apart, and lets them share a prefix.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from marsjax.kernels.products import product

_QUERY_BLOCK = 256


def tree_attention(
    q: Float[Array, "rows length heads head_dim"],
    k: Float[Array, "rows length kv_heads head_dim"],
    v: Float[Array, "rows length kv_heads head_dim"],
    subtree_end: Int[Array, "rows length"],
) -> Float[Array, "rows length heads head_dim"]:
    rows, length, heads, head_dim = q.shape
    index, sharers = jnp.arange(length), heads // k.shape[2]
    # Heads first, and those that share a key folded into the queries: then both products and
    # their gradients are plain batched ones, and no array of scores is ever transposed.
    k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)

    def attend(queries: Array, at: Array) -> Array:
        folded = queries.swapaxes(1, 2).reshape(rows, -1, sharers * len(at), head_dim)
        at = jnp.tile(at, sharers)[:, None]
        visible = (index <= at) & (at < subtree_end[:, None, None])
        scores = product("rkqd,rktd->rkqt", folded, k) * head_dim**-0.5
        weights = jax.nn.softmax(scores + jnp.where(visible, 0, -1e30))
        out = product("rkqt,rktd->rkqd", weights.astype(v.dtype), v).astype(q.dtype)
        return out.reshape(rows, heads, -1, head_dim).swapaxes(1, 2)

    if length <= 2 * _QUERY_BLOCK:
        return attend(q, index)
    # A block of queries at a time, formed again for the gradient, so memory is linear in length.
    blocks = jnp.minimum(jnp.arange(length + -length % _QUERY_BLOCK), length - 1)
    blocks = blocks.reshape(-1, _QUERY_BLOCK)
    out = jax.lax.map(
        lambda block: jax.checkpoint(attend)(*block), (q[:, blocks].swapaxes(0, 1), blocks)
    )
    return out.swapaxes(0, 1).reshape(rows, -1, heads, head_dim)[:, :length]
