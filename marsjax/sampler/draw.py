"""Draws a token from logits, with temperature, top-k and top-p, and without sorting."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_BLOCK = 256


def draw(
    logits: Float[Array, "*slots vocab"],
    uniform: Float[Array, "*slots 2"],
    temperature: Float[Array, "*slots"],
    top_p: Float[Array, "*slots"],
    top_k: Int[Array, "*slots"],
) -> tuple[Int[Array, "*slots"], Float[Array, "*slots"]]:
    """Tokens, and their log-probs after temperature and before top-k and top-p.

    Temperature 0 takes the likeliest token, and gives its log-prob at temperature 1. Top-k (0 is
    off) comes before top-p, and both keep every token that ties with the last one kept.
    """
    greedy = temperature == 0
    largest, scale = logits.max(-1), 1 / jnp.where(greedy, 1, temperature)

    # The logits dwarf all else here. So each pass computes from them, and none writes them again.
    def scaled(logits: Array) -> Array:
        return (logits - largest[..., None]) * scale[..., None]

    def weights_from(logits: Array, cutoff: Array) -> Array:
        return jnp.where(logits >= cutoff[..., None], jnp.exp(scaled(logits)), 0)

    def top_k_cutoff(cutoff: Array) -> Array:
        weights = weights_from(logits, cutoff)
        kept = _likeliest(weights, jnp.ones_like(weights), top_k)
        return jnp.where(top_k > 0, jnp.where(kept, logits, jnp.inf).min(-1), cutoff)

    def top_p_cutoff(cutoff: Array) -> Array:
        weights = weights_from(logits, cutoff)
        kept = _likeliest(weights, weights, top_p * weights.sum(-1))
        return jnp.where(top_p < 1, jnp.where(kept, logits, jnp.inf).min(-1), cutoff)

    cutoff = jnp.full_like(largest, -jnp.inf)  # the least logit that may be drawn
    with jax.named_scope("top_k"):
        cutoff = jax.lax.cond(jnp.any(top_k > 0), top_k_cutoff, lambda same: same, cutoff)
    with jax.named_scope("top_p"):
        filtered = jax.lax.cond(jnp.any(top_p < 1), top_p_cutoff, lambda same: same, cutoff)
    cutoff = jnp.where(greedy, largest, jnp.maximum(cutoff, filtered))

    # A block first and then a token in it: two short running sums, and two random numbers.
    padding = [(0, 0)] * (logits.ndim - 1) + [(0, -logits.shape[-1] % _BLOCK)]
    padded = jnp.pad(logits, padding, constant_values=-jnp.inf)
    in_blocks = (*logits.shape[:-1], -1, _BLOCK)
    block = _pick(weights_from(padded, cutoff).reshape(in_blocks).sum(-1), uniform[..., 0])
    within = jnp.take_along_axis(padded.reshape(in_blocks), block[..., None, None], -2)[..., 0, :]
    offset = _pick(weights_from(within, cutoff), uniform[..., 1])
    chosen = jnp.take_along_axis(scaled(within), offset[..., None], -1)[..., 0]
    return block * _BLOCK + offset, chosen - jnp.log(jnp.exp(scaled(logits)).sum(-1))


def _likeliest(weights: Array, worth: Array, needed: Array) -> Array:
    """Marks the fewest of the largest `weights`, at most 1 each, whose `worth` reaches `needed`."""

    def reaches(bits: Array) -> Array:
        # Positive floats are ordered as their bits are, so the threshold is found a bit at a time.
        return weights >= jax.lax.bitcast_convert_type(bits, jnp.float32)[..., None]

    def try_bit(step: Array, threshold: Array) -> Array:
        higher = threshold | (1 << (29 - step))
        enough = jnp.where(reaches(higher), worth, 0).sum(-1) >= needed
        return jnp.where(enough, higher, threshold)

    return reaches(jax.lax.fori_loop(0, 30, try_bit, jnp.zeros(needed.shape, jnp.int32)))


def _pick(weights: Array, uniform: Array) -> Array:
    """The first index whose running sum passes `uniform`; rounding never picks a weight of 0."""
    sums, possible = jnp.cumsum(weights, -1), weights > 0
    passed = possible & (sums > uniform[..., None] * sums[..., -1:])
    return jnp.where(passed.any(-1), passed.argmax(-1), weights.argmax(-1))
