"""The mask of a packed row, a block at a time.

A row is a forest of token trees, laid out depth first. Token j is an ancestor of token i, or i
itself, when j <= i < subtree_end[j]. That one comparison gives causality, keeps packed samples
apart, and lets them share a prefix.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

HIDDEN, PARTLY, WHOLLY = 0, 1, 2


def visible(
    queries: Int[Array, "..."], keys: Int[Array, "..."], subtree_end: Int[Array, "..."]
) -> Bool[Array, "..."]:
    """Returns whether each query may attend to each key, given their indices in the row.

    `subtree_end` is that of `keys`. The three broadcast together.
    """
    return (keys <= queries) & (queries < subtree_end)


def whole_blocks(subtree_end: Int[Array, "length"], block: int) -> Int[Array, "blocks block"]:
    """Returns `subtree_end` in blocks, padded with tokens that see only themselves."""
    length = len(subtree_end)
    padding = jnp.arange(length, length + -length % block, dtype=subtree_end.dtype) + 1
    return jnp.concatenate([subtree_end, padding]).reshape(-1, block)


def block_kinds(ends: Int[Array, "blocks block"]) -> Int[Array, "blocks blocks"]:
    """Returns how much of each block of keys (columns) each block of queries (rows) sees.

    Each entry is `HIDDEN`, `PARTLY` or `WHOLLY`.
    """
    count, block = ends.shape
    query, key = jnp.arange(count)[:, None], jnp.arange(count)
    some = (key <= query) & (ends.max(1) > query * block)
    every = (key < query) & (ends.min(1) >= (query + 1) * block)
    return some.astype(jnp.int32) + every
