"""Log-probs and entropies the plain way, holding tokens x vocabulary."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from marsjax.kernels.matmul import matmul


def reference_logprobs(
    hidden: Float[Array, "rows targets hidden"],
    unembedding: Float[Array, "vocab hidden"],
    tokens: Int[Array, "rows targets"],
    temperature: Float[Array, "rows targets"],
    active: Bool[Array, "rows targets"],
    vocab_size: int,
) -> tuple[Float[Array, "rows targets"], Float[Array, "rows targets"]]:
    """Returns what `logprobs.token_logprobs` does, from all of the logits at once."""
    hidden = jnp.where(active[..., None], hidden, 0)
    logits = matmul("rsd,vd->rsv", hidden, unembedding[:vocab_size])
    every_logp = jax.nn.log_softmax(logits / jnp.where(active, temperature, 1)[..., None])
    logp = jnp.take_along_axis(every_logp, jnp.where(active, tokens, 0)[..., None], -1)[..., 0]
    entropy = -jnp.sum(jnp.exp(every_logp) * every_logp, -1)
    return jnp.where(active, logp, 0), jnp.where(active, entropy, 0)
