"""The fused loss's masks, which say among which tokens each target was drawn.

A row has few distinct masks, so the host sends a table of them. A device expands that to a bit for
each target and each token of its own vocabulary, which is a 32nd of the logits that it never holds.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, UInt8

WORD_BITS = 32


class TokenMasks(NamedTuple):
    """The distinct masks of each row, and which one each target has."""

    table: UInt8[Any, "rows masks vocab/8"]
    """A bit for each token, the lowest bit of a byte first."""
    index: Int[Any, "rows targets"]


def words_of_tokens(
    table: UInt8[Array, "masks vocab/8"],
    index: Int[Array, "tokens"],
    first_id: Int[Array, ""],
    size: int,
) -> Int[Array, "size/32 tokens"]:
    """Returns the tokens' masks of the `size` ids from `first_id` on, in words of 32 bits."""
    size += -size % WORD_BITS
    bits = jnp.unpackbits(table, axis=-1, bitorder="little")
    # A slice that starts past the real vocabulary is moved back, and none of its rows counts.
    own = jax.lax.dynamic_slice_in_dim(jnp.pad(bits, [(0, 0), (0, size)]), first_id, size, axis=1)
    in_words = own.reshape(len(table), -1, WORD_BITS).astype(jnp.int32)
    words = jnp.sum(in_words << jnp.arange(WORD_BITS), axis=-1)
    return words[index].T


def is_allowed(
    words: Int[Array, "vocab tokens"], ids: Int[Array, "vocab 1"]
) -> Bool[Array, "vocab tokens"]:
    """Returns whether each id's bit is set, given for each id the word that holds it."""
    return (words >> (ids & (WORD_BITS - 1))) & 1 == 1
