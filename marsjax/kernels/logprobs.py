"""The fused half of the GRPO loss: from hidden states to each token's log-prob and entropy.

It never holds tokens x vocabulary, forward or backward, and skips tokens with no loss. The
objective follows it, and hands back one cotangent for each of its two results.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from marsjax.devices import mesh as meshes
from marsjax.kernels import logprobs_tpu, logprobs_xla, tpu
from marsjax.kernels.backends import tpu_backends
from marsjax.kernels.logprobs_masks import TokenMasks, words_of_tokens
from marsjax.kernels.logprobs_tile import OnlineSoftmax, Shard, Tiles, Upstream
from marsjax.kernels.references import reference_logprobs

BACKENDS = ("auto", "pallas", "interpret", "xla", "reference")
_ROWS, _VOCAB = P(meshes.BATCH), P("tensor")
_INPUTS = (_ROWS, _VOCAB, _ROWS, _ROWS, _ROWS, _ROWS)


@dataclasses.dataclass(frozen=True)
class LossKernel:
    """A back end of the fused loss, with all that it must know before tracing."""

    backend: str
    mesh: Mesh
    tiles: Tiles
    chip: tpu.Chip

    @property
    def label(self) -> str:
        """Its back end and tile size, for a log."""
        return f"{self.backend} in tiles of {self.tiles.tokens} x {self.tiles.vocab}"


def loss_kernels(backend: str, mesh: Mesh, hidden_size: int, dtype: DTypeLike) -> list[LossKernel]:
    """Returns the candidates for the fused loss on the mesh's devices.

    The first is the one to use without a race. Those of "auto" end with XLA's.
    """
    chip = tpu.describe_chip(mesh.devices.flat[0])

    def tiles_of(backend: str) -> Tiles:
        if backend in tpu.BACKENDS:
            return logprobs_tpu.choose_tiles(chip, hidden_size, jnp.dtype(dtype).itemsize)
        return Tiles(256, 1024) if meshes.platform(mesh) == "cpu" else Tiles(2048, 8192)

    backends = tpu_backends(backend, mesh, "loss_backend")
    return [LossKernel(each, mesh, tiles_of(each), chip) for each in backends]


def token_logprobs(
    hidden: Float[Array, "rows targets hidden"],
    unembedding: Float[Array, "vocab hidden"],
    tokens: Int[Array, "rows targets"],
    temperature: Float[Array, "rows targets"],
    active: Bool[Array, "rows targets"],
    vocab_size: int,
    kernel: LossKernel,
    soft_cap: float = 0.0,
    masks: TokenMasks | None = None,
) -> tuple[Float[Array, "rows targets"], Float[Array, "rows targets"]]:
    """Returns the log-prob of each of `tokens`, and the entropy of its distribution.

    The distribution is softmax(hidden @ unembedding.T / temperature). Both results are float32, and
    0 where `active` is false, whatever the inputs hold there. Only the first `vocab_size` rows of
    `unembedding` take part. A `soft_cap` makes the logits soft_cap * tanh(logits / soft_cap)
    before the temperature. With `masks`, each softmax is over the tokens that its mask allows.
    """
    inputs = hidden, unembedding, tokens, temperature
    if kernel.backend == "reference":
        return reference_logprobs(*inputs, active, vocab_size, soft_cap, masks)
    return _fused(vocab_size, kernel, soft_cap, *inputs, masks, active)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _fused(
    vocab_size: int,
    kernel: LossKernel,
    soft_cap: float,
    hidden: Array,
    unembedding: Array,
    tokens: Array,
    temperature: Array,
    masks: TokenMasks | None,
    active: Array,
) -> tuple[Array, Array]:
    """Returns what `token_logprobs` does, by tiles and with a gradient of its own."""
    inputs = hidden, unembedding, tokens, temperature, masks, active
    return _forward(vocab_size, kernel, soft_cap, *inputs)[0]


def _forward(vocab_size: int, kernel: LossKernel, soft_cap: float, *inputs: Any) -> tuple[Any, Any]:
    """Returns the log-probs and entropies, and what the backward pass needs.

    Each device takes the softmax of its part of the vocabulary, and the tensor axis joins them.
    """

    @jax.shard_map(mesh=kernel.mesh, in_specs=_INPUTS, out_specs=_ROWS, check_vma=False)
    def on_device(*inputs: Any) -> tuple[Array, ...]:
        order = _ActiveFirst(inputs[-1], kernel.tiles.tokens)
        shard = _local_shard(order, vocab_size, soft_cap, *inputs[:-1])
        if kernel.backend == "xla":
            softmax = logprobs_xla.forward(shard, kernel.tiles)
        else:
            softmax = logprobs_tpu.forward(shard, *_pallas_options(kernel))
        max_logit, *sums = softmax.rebased(jax.lax.pmax(softmax.max_logit, "tensor"))
        whole = OnlineSoftmax(max_logit, *jax.lax.psum(sums, "tensor"))
        log_sum = jnp.log(whole.sum_exp)
        logp = whole.label_logit - max_logit - log_sum
        entropy = log_sum - whole.weighted_sum / whole.sum_exp
        return tuple(order.restore(row[0]) for row in (logp, entropy, max_logit + log_sum))

    logp, entropy, log_sum_exp = on_device(*inputs)
    return (logp, entropy), (inputs, log_sum_exp, entropy)


def _backward(
    vocab_size: int, kernel: LossKernel, soft_cap: float, saved: Any, cotangents: Any
) -> Any:
    """Returns the gradients of the hidden states and the unembedding, forming the logits again."""
    inputs, log_sum_exp, entropy = saved

    @jax.shard_map(
        mesh=kernel.mesh, in_specs=(_INPUTS, _ROWS), out_specs=(_ROWS, _VOCAB), check_vma=False
    )
    def on_device(inputs: tuple[Any, ...], columns: Upstream) -> tuple[Array, Array]:
        # A clipped or mastered token has no cotangent, and costs nothing here.
        active = inputs[-1] & ((columns.d_logp != 0) | (columns.d_entropy != 0))
        order = _ActiveFirst(active, kernel.tiles.tokens)
        shard = _local_shard(order, vocab_size, soft_cap, *inputs[:-1])
        upstream = Upstream(*(order.compact(column)[None] for column in columns))
        if kernel.backend == "xla":
            d_hidden, d_unembedding = logprobs_xla.backward(shard, upstream, kernel.tiles)
        else:
            d_hidden, d_unembedding = logprobs_tpu.backward(
                shard, upstream, *_pallas_options(kernel)
            )
        d_hidden = jax.lax.psum(d_hidden, "tensor").astype(shard.hidden.dtype)
        if meshes.batch_shards(kernel.mesh) > 1:  # a CPU would copy it for a sum of one
            d_unembedding = jax.lax.psum(d_unembedding, meshes.BATCH)
        return order.restore(d_hidden), d_unembedding

    d_hidden, d_unembedding = on_device(inputs, Upstream(log_sum_exp, entropy, *cotangents))
    return d_hidden, d_unembedding, None, None, None, None


_fused.defvjp(_forward, _backward)


def _pallas_options(kernel: LossKernel) -> tuple[Tiles, tpu.Chip, bool]:
    """Returns the TPU kernels' last arguments: the tiles, the chip and whether to interpret."""
    return kernel.tiles, kernel.chip, kernel.backend == "interpret"


class _ActiveFirst:
    """Moves the active tokens to the front of a whole number of blocks, and back."""

    def __init__(self, active: Array, block: int) -> None:
        size, is_active = active.size, active.reshape(-1)
        padded = -(-size // block) * block
        self.blocks = -(-is_active.sum() // block)
        # Both maps send an inactive token out of bounds, where a read gives zero.
        destination = jnp.where(is_active, jnp.cumsum(is_active) - 1, padded)
        self._source = jnp.full(padded, size).at[destination].set(jnp.arange(size), mode="drop")
        self._destination = destination.reshape(active.shape)

    def compact(self, values: Array) -> Array:
        """Returns the active entries of [rows, targets, ...] on one axis, followed by zeros."""
        per_token = values.reshape(-1, *values.shape[2:])
        return per_token.at[self._source].get(mode="fill", fill_value=0)

    def restore(self, values: Array) -> Array:
        """Undoes `compact`, with 0 for the inactive tokens."""
        return values.at[self._destination].get(mode="fill", fill_value=0)


def _local_shard(
    order: _ActiveFirst,
    vocab_size: int,
    soft_cap: float,
    hidden: Array,
    unembedding: Array,
    tokens: Array,
    temperature: Array,
    masks: TokenMasks | None,
) -> Shard:
    """Returns this device's inputs: the active tokens, and labels within its own vocabulary."""
    first_id = jax.lax.axis_index("tensor") * len(unembedding)
    local_size = jnp.clip(vocab_size - first_id, 0, len(unembedding))
    labels = order.compact(tokens) - first_id
    words = None
    if masks is not None:
        rows, size, _ = masks.table.shape
        index = order.compact(masks.index + size * jnp.arange(rows)[:, None])
        table = masks.table.reshape(rows * size, -1)
        words = words_of_tokens(table, index, first_id, len(unembedding))
    return Shard(
        unembedding=unembedding,
        vocab_size=local_size,
        hidden=order.compact(hidden),
        labels=jnp.where((labels >= 0) & (labels < local_size), labels, -1)[None],
        inverse_temperature=order.compact(1 / temperature.astype(jnp.float32))[None],
        blocks=order.blocks,
        soft_cap=soft_cap,
        mask_words=words,
    )
