"""Plain versions of the fused loss, both kinds of attention and the experts, to check kernels."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from marsjax.kernels.experts import Activation, gated
from marsjax.kernels.logprobs_masks import TokenMasks
from marsjax.kernels.matmul import matmul


def reference_logprobs(
    hidden: Float[Array, "rows targets hidden"],
    unembedding: Float[Array, "vocab hidden"],
    tokens: Int[Array, "rows targets"],
    temperature: Float[Array, "rows targets"],
    active: Bool[Array, "rows targets"],
    vocab_size: int,
    soft_cap: float = 0.0,
    masks: TokenMasks | None = None,
) -> tuple[Float[Array, "rows targets"], Float[Array, "rows targets"]]:
    """Returns what `logprobs.token_logprobs` does, from all of the logits at once."""
    hidden = jnp.where(active[..., None], hidden, 0)
    logits = matmul("rsd,vd->rsv", hidden, unembedding[:vocab_size])
    if soft_cap:
        logits = soft_cap * jnp.tanh(logits / soft_cap)
    logits /= jnp.where(active, temperature, 1)[..., None]
    if masks is not None:
        bits = jnp.take_along_axis(masks.table, masks.index[..., None], 1)
        allowed = jnp.unpackbits(bits, axis=-1, count=vocab_size, bitorder="little")
        logits = jnp.where(allowed, logits, -1e30)  # finite, so that the entropy has no NaN
    every_logp = jax.nn.log_softmax(logits)
    logp = jnp.take_along_axis(every_logp, jnp.where(active, tokens, 0)[..., None], -1)[..., 0]
    entropy = -jnp.sum(jnp.exp(every_logp) * every_logp, -1)
    return jnp.where(active, logp, 0), jnp.where(active, entropy, 0)


def reference_tree_attention(
    subtree_end: Int[Array, "rows length"],
    q: Float[Array, "rows length heads head_dim"],
    k: Float[Array, "rows length kv_heads head_dim"],
    v: Float[Array, "rows length kv_heads head_dim"],
    positions: Int[Array, "rows length"] | None = None,
    window: int = 0,
) -> Float[Array, "rows length heads head_dim"]:
    """Returns attention over packed rows, through a whole length x length mask."""
    at = jnp.arange(q.shape[1])
    mask = (at <= at[:, None]) & (at[:, None] < subtree_end[:, None])
    if window:
        assert positions is not None, "a sliding window needs positions"
        mask &= positions[:, :, None] - positions[:, None] < window
    return jax.nn.dot_product_attention(q, k, v, mask=mask[:, None])


def reference_paged_attention(
    q: Float[Array, "tokens heads head_dim"],
    kv_pages: Float[Array, "pages page_size 2*kv_heads head_dim"],
    kv_lengths: Int[Array, "sequences"],
    page_table: Int[Array, "sequences pages_per_sequence"],
    query_starts: Int[Array, "sequences+1"],
    window: int = 0,
) -> Float[Array, "tokens heads head_dim"]:
    """Returns paged attention: it attends each query to every sequence, and keeps the right one."""
    token, out = jnp.arange(len(q)), jnp.zeros_like(q)
    for length, pages, start, end in zip(
        kv_lengths, page_table, query_starts[:-1], query_starts[1:], strict=True
    ):
        kv = kv_pages[pages].reshape(-1, *kv_pages.shape[2:])
        distance = (length - (end - token))[:, None] - jnp.arange(len(kv))
        mask = (distance >= 0) & (distance < (window or len(kv)))
        attended = jax.nn.dot_product_attention(q, kv[:, 0::2], kv[:, 1::2], mask=mask[None])
        out = jnp.where(((start <= token) & (token < end))[:, None, None], attended, out)
    return out


def reference_experts(
    x: Float[Array, "rows length hidden"],
    chosen: Int[Array, "rows length experts_per_token"],
    gates: Float[Array, "rows length experts_per_token"],
    gate: Float[Array, "experts hidden mlp"],
    up: Float[Array, "experts hidden mlp"],
    down: Float[Array, "experts mlp hidden"],
    activation: Activation = "silu",
) -> Float[Array, "rows length hidden"]:
    """Returns what `experts.mix_experts` does, by applying every expert to every token."""
    inner = gated(
        jnp.einsum("rld,edm->rlem", x, gate), jnp.einsum("rld,edm->rlem", x, up), activation
    )
    shares = jnp.einsum("rlk,rlke->rle", gates, jax.nn.one_hot(chosen, len(gate)))
    return jnp.einsum("rlem,emd,rle->rld", inner, down, shares)
