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
    tokens: int
    vocab: int


class Running(NamedTuple):
    """A streamed softmax over logits z, with e = exp(z - peak)."""

    peak: Float[Array, "1 tokens"]
    mass: Float[Array, "1 tokens"]
    """The sum of e."""
    moment: Float[Array, "1 tokens"]
    """The sum of e * (z - peak)."""
    target: Float[Array, "1 tokens"]
    """The target token's z, once its tile has passed."""

    @classmethod
    def empty(cls, tokens: int) -> "Running":
        zeros = jnp.zeros((1, tokens), jnp.float32)
        return cls(zeros + _EXCLUDED, zeros, zeros, zeros)

    def rebased(self, peak: Float[Array, "1 tokens"]) -> "Running":
        """The same sums, taken from a higher peak."""
        shift = self.peak - peak
        scale = jnp.exp(shift)
        moment = scale * (self.moment + shift * self.mass)
        return Running(peak, scale * self.mass, moment, self.target)


class Upstream(NamedTuple):
    """The forward pass's results, and their cotangents."""

    log_mass: Float[Array, "1 tokens"]
    entropy: Float[Array, "1 tokens"]
    d_logp: Float[Array, "1 tokens"]
    d_entropy: Float[Array, "1 tokens"]


class Tile(NamedTuple):
    unembedding: Float[Array, "vocab hidden"]
    ids: Int[Array, "vocab 1"]
    included: Bool[Array, "vocab 1"]
    hidden: Float[Array, "tokens hidden"]
    targets: Int[Array, "1 tokens"]
    inverse_temperature: Float[Array, "1 tokens"]

    def fold(self, running: Running) -> Running:
        logits = self._logits()
        old = running.rebased(jnp.maximum(running.peak, jnp.max(logits, 0, keepdims=True)))
        shifted = logits - old.peak
        e = jnp.where(self.included, jnp.exp(shifted), 0.0)
        return Running(
            old.peak,
            old.mass + jnp.sum(e, 0, keepdims=True),
            old.moment + jnp.sum(e * shifted, 0, keepdims=True),
            old.target
            + jnp.sum(jnp.where(self.ids == self.targets, logits, 0.0), 0, keepdims=True),
        )

    def d_logits(self, upstream: Upstream) -> Float[Array, "vocab tokens"]:
        """The cotangent of the logits before temperature, in the operands' dtype."""
        logp = self._logits() - upstream.log_mass
        through_softmax = upstream.d_logp + upstream.d_entropy * (logp + upstream.entropy)
        direct = jnp.where(self.ids == self.targets, upstream.d_logp, 0.0)
        result = (direct - jnp.exp(logp) * through_softmax) * self.inverse_temperature
        return jnp.where(self.included, result, 0.0).astype(self.hidden.dtype)

    def d_hidden(self, d_logits: Float[Array, "vocab tokens"]) -> Float[Array, "tokens hidden"]:
        return _dot(d_logits, self.unembedding, 0, 0)

    def d_unembedding(self, d_logits: Float[Array, "vocab tokens"]) -> Float[Array, "vocab hidden"]:
        return _dot(d_logits, self.hidden, 1, 0)

    def _logits(self) -> Array:
        logits = _dot(self.unembedding, self.hidden, 1, 1) * self.inverse_temperature
        return jnp.where(self.included, logits, _EXCLUDED)


def _dot(left: Array, right: Array, left_axis: int, right_axis: int) -> Array:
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
    targets: Int[Array, "1 tokens"]
    """Rows of this shard's `unembedding`; -1 where the target is another shard's."""
    inverse_temperature: Float[Array, "1 tokens"]
    blocks: Int[Array, ""]
    """How many leading token blocks hold work. `tokens` is a whole number of blocks."""
