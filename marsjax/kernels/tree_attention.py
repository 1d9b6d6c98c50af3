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
    grouped = q.reshape(rows, length, k.shape[2], -1, head_dim)
    index = jnp.arange(length)

    def attend(queries: Array, at: Array) -> Array:
        visible = (index <= at[:, None]) & (at[:, None] < subtree_end[:, None])
        scores = product("rqkgd,rtkd->rkgqt", queries, k) * head_dim**-0.5
        weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -1e30))
        return product("rkgqt,rtkd->rqkgd", weights.astype(v.dtype), v).astype(q.dtype)

    if length <= 2 * _QUERY_BLOCK:
        return attend(grouped, index).reshape(q.shape)
    # A block of queries at a time, formed again for the gradient, so memory is linear in length.
    blocks = jnp.minimum(jnp.arange(length + -length % _QUERY_BLOCK), length - 1)
    blocks = blocks.reshape(-1, _QUERY_BLOCK)
    out = jax.lax.map(
        lambda block: jax.checkpoint(attend)(*block), (grouped[:, blocks].swapaxes(0, 1), blocks)
    )
    return out.swapaxes(0, 1).reshape(rows, -1, heads, head_dim)[:, :length]
