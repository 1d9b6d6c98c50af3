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
    logp = jax.nn.log_softmax(logits / jnp.where(greedy, 1, temperature)[..., None])
    probs = jnp.exp(logp)

    def keep_top_k(probs: Array) -> Array:
        needed = jnp.where(greedy, 1, jnp.where(top_k > 0, top_k, jnp.inf))
        return _keep_likeliest(probs, jnp.ones_like(probs), needed)

    def keep_top_p(probs: Array) -> Array:
        return _keep_likeliest(probs, probs, jnp.where(top_p < 1, top_p * probs.sum(-1), jnp.inf))

    probs = jax.lax.cond(jnp.any(greedy | (top_k > 0)), keep_top_k, lambda p: p, probs)
    probs = jax.lax.cond(jnp.any(top_p < 1), keep_top_p, lambda p: p, probs)

    # A block first and then a token in it: two short running sums, and two random numbers.
    padding = [(0, 0)] * (probs.ndim - 1) + [(0, -probs.shape[-1] % _BLOCK)]
    blocks = jnp.pad(probs, padding).reshape(*probs.shape[:-1], -1, _BLOCK)
    block = _pick(blocks.sum(-1), uniform[..., 0])
    within = jnp.take_along_axis(blocks, block[..., None, None], -2)[..., 0, :]
    tokens = block * _BLOCK + _pick(within, uniform[..., 1])
    return tokens, jnp.take_along_axis(logp, tokens[..., None], -1)[..., 0]


def _keep_likeliest(probs: Array, worth: Array, needed: Array) -> Array:
    """Zeroes all but the fewest likeliest tokens whose `worth` adds up to `needed`."""
    bits = jax.lax.bitcast_convert_type(probs, jnp.int32)  # ordered as the floats are

    def try_bit(step: Array, threshold: Array) -> Array:
        higher = threshold | (1 << (29 - step))
        enough = jnp.where(bits >= higher[..., None], worth, 0).sum(-1) >= needed
        return jnp.where(enough, higher, threshold)

    threshold = jax.lax.fori_loop(0, 30, try_bit, jnp.zeros(needed.shape, jnp.int32))
    return jnp.where(bits >= threshold[..., None], probs, 0)


def _pick(weights: Array, uniform: Array) -> Array:
    """The first index whose running sum passes `uniform`; rounding never picks a weight of 0."""
    sums, possible = jnp.cumsum(weights, -1), weights > 0
    passed = possible & (sums > uniform[..., None] * sums[..., -1:])
    return jnp.where(passed.any(-1), passed.argmax(-1), weights.argmax(-1))
