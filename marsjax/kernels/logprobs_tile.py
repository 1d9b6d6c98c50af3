"""The fused loss's arithmetic on one vocabulary x token tile, shared by both back ends.

Tokens lie along the last axis, so a per-token value is a [1, tokens] row, which a TPU stores
without padding.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from marsjax.kernels.matmul import precision_of

_EXCLUDED = -1e30  # finite, so that 0 * _EXCLUDED is 0


class Tiles(NamedTuple):
    """The size of a tile of logits."""

    tokens: int
    vocab: int


class OnlineSoftmax(NamedTuple):
    """The running sums of a softmax over logits z, with e = exp(z - max_logit)."""

    max_logit: Float[Array, "1 tokens"]
    sum_exp: Float[Array, "1 tokens"]
    """The sum of e."""
    weighted_sum: Float[Array, "1 tokens"]
    """The sum of e * (z - max_logit), which gives the entropy."""
    label_logit: Float[Array, "1 tokens"]
    """The label's z, once its tile has passed."""

    @classmethod
    def empty(cls, tokens: int) -> "OnlineSoftmax":
        """Returns the sums before any tile."""
        zeros = jnp.zeros((1, tokens), jnp.float32)
        return cls(zeros + _EXCLUDED, zeros, zeros, zeros)

    def rebased(self, max_logit: Float[Array, "1 tokens"]) -> "OnlineSoftmax":
        """Returns the same sums, taken relative to a higher `max_logit`."""
        shift = self.max_logit - max_logit
        scale = jnp.exp(shift)
        weighted_sum = scale * (self.weighted_sum + shift * self.sum_exp)
        return OnlineSoftmax(max_logit, scale * self.sum_exp, weighted_sum, self.label_logit)


class Upstream(NamedTuple):
    """The forward pass's results, and their cotangents."""

    log_sum_exp: Float[Array, "1 tokens"]
    entropy: Float[Array, "1 tokens"]
    d_logp: Float[Array, "1 tokens"]
    d_entropy: Float[Array, "1 tokens"]


class Tile(NamedTuple):
    """The inputs of one tile of logits: some rows of the unembedding, and a block of tokens."""

    unembedding: Float[Array, "vocab hidden"]
    ids: Int[Array, "vocab 1"]
    included: Bool[Array, "vocab #tokens"]
    """Whether each row counts: it is a real token's, no other tile's, and not masked."""
    hidden: Float[Array, "tokens hidden"]
    labels: Int[Array, "1 tokens"]
    inverse_temperature: Float[Array, "1 tokens"]
    soft_cap: float
    """The bound that tanh puts on the logits; 0 for none."""

    def fold(self, softmax: OnlineSoftmax) -> OnlineSoftmax:
        """Returns the softmax's sums with this tile's logits added."""
        logits = self._tempered(self._capped_logits())
        old = softmax.rebased(jnp.maximum(softmax.max_logit, jnp.max(logits, 0, keepdims=True)))
        shifted = logits - old.max_logit
        e = jnp.where(self.included, jnp.exp(shifted), 0.0)
        return OnlineSoftmax(
            old.max_logit,
            old.sum_exp + jnp.sum(e, 0, keepdims=True),
            old.weighted_sum + jnp.sum(e * shifted, 0, keepdims=True),
            old.label_logit
            + jnp.sum(jnp.where(self.ids == self.labels, logits, 0.0), 0, keepdims=True),
        )

    def d_logits(self, upstream: Upstream) -> Float[Array, "vocab tokens"]:
        """Returns the cotangent of the bare matmul's logits, in the operands' dtype."""
        capped = self._capped_logits()
        logp = self._tempered(capped) - upstream.log_sum_exp
        through_softmax = upstream.d_logp + upstream.d_entropy * (logp + upstream.entropy)
        direct = jnp.where(self.ids == self.labels, upstream.d_logp, 0.0)
        result = (direct - jnp.exp(logp) * through_softmax) * self.inverse_temperature
        if self.soft_cap:
            result *= 1 - jnp.square(capped / self.soft_cap)
        return jnp.where(self.included, result, 0.0).astype(self.hidden.dtype)

    def d_hidden(self, d_logits: Float[Array, "vocab tokens"]) -> Float[Array, "tokens hidden"]:
        """Returns this tile's term of the hidden states' gradient."""
        return _dot(d_logits, self.unembedding, 0, 0)

    def d_unembedding(self, d_logits: Float[Array, "vocab tokens"]) -> Float[Array, "vocab hidden"]:
        """Returns this tile's term of the unembedding's gradient."""
        return _dot(d_logits, self.hidden, 1, 0)

    def _capped_logits(self) -> Array:
        """Returns the logits after any soft cap."""
        logits = _dot(self.unembedding, self.hidden, 1, 1)
        return self.soft_cap * jnp.tanh(logits / self.soft_cap) if self.soft_cap else logits

    def _tempered(self, logits: Array) -> Array:
        """Returns the logits after temperature, and `_EXCLUDED` in rows that do not count."""
        return jnp.where(self.included, logits * self.inverse_temperature, _EXCLUDED)


def _dot(left: Array, right: Array, left_axis: int, right_axis: int) -> Array:
    """Returns the float32 matmul that contracts these two axes."""
    return jax.lax.dot_general(
        left,
        right,
        (((left_axis,), (right_axis,)), ((), ())),
        precision=precision_of(left.dtype),
        preferred_element_type=jnp.float32,
    )


class Shard(NamedTuple):
    """One device's part of the problem, with the tokens that carry loss moved to the front."""

    unembedding: Float[Array, "vocab hidden"]
    vocab_size: Int[Array, ""]
    """How many leading rows of `unembedding` are real tokens."""
    hidden: Float[Array, "tokens hidden"]
    labels: Int[Array, "1 tokens"]
    """Each label's row in this shard's `unembedding`; -1 where it is another shard's."""
    inverse_temperature: Float[Array, "1 tokens"]
    blocks: Int[Array, ""]
    """How many leading token blocks hold work. `tokens` is a whole number of blocks."""
    soft_cap: float
    mask_words: Int[Array, "vocab/32 tokens"] | None = None
    """A bit for each row of `unembedding` that a token could have been; None allows all."""
