"""The fused half of the GRPO loss: from hidden states to each token's log-prob and entropy.

It never holds tokens x vocabulary, forward or backward, and skips tokens with no loss. The
objective in `grpo.py` follows it, and hands back one cotangent for each of its two results.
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

from marsjax import mesh as meshes
from marsjax.kernels import logprobs_tpu, logprobs_xla
from marsjax.kernels.backends import choose_backend
from marsjax.kernels.logprobs_reference import reference_logprobs
from marsjax.kernels.logprobs_tile import Running, Shard, Tiles, Upstream

BACKENDS = ("auto", "pallas", "interpret", "xla", "reference")
_ROWS, _VOCAB = P(meshes.BATCH), P("tensor")
_INPUTS = (_ROWS, _VOCAB, _ROWS, _ROWS, _ROWS)


@dataclasses.dataclass(frozen=True)
class LossKernel:
    """A back end, with all that it must know before tracing."""

    backend: str
    mesh: Mesh
    tiles: Tiles
    chip: logprobs_tpu.Chip


def choose_kernel(backend: str, mesh: Mesh, hidden_size: int, dtype: DTypeLike) -> LossKernel:
    backend, platform = choose_backend(backend, mesh, "loss_backend"), meshes.platform(mesh)
    chip = logprobs_tpu.describe_chip(mesh.devices.flat[0])
    if backend in ("pallas", "interpret"):
        tiles = logprobs_tpu.choose_tiles(chip, hidden_size, jnp.dtype(dtype).itemsize)
    else:
        tiles = Tiles(256, 1024) if platform == "cpu" else Tiles(2048, 8192)
    return LossKernel(backend, mesh, tiles, chip)


def token_logprobs(
    hidden: Float[Array, "rows targets hidden"],
    unembedding: Float[Array, "vocab hidden"],
    tokens: Int[Array, "rows targets"],
    temperature: Float[Array, "rows targets"],
    active: Bool[Array, "rows targets"],
    vocab_size: int,
    kernel: LossKernel,
) -> tuple[Float[Array, "rows targets"], Float[Array, "rows targets"]]:
    """The log-prob of `tokens`, and the entropy, of softmax(hidden @ unembedding.T / temperature).

    Both are float32, and 0 where `active` is false, whatever the inputs hold there. Only the
    first `vocab_size` rows of `unembedding` take part.
    """
    if kernel.backend == "reference":
        return reference_logprobs(hidden, unembedding, tokens, temperature, active, vocab_size)
    return _fused(vocab_size, kernel, hidden, unembedding, tokens, temperature, active)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _fused(
    vocab_size: int,
    kernel: LossKernel,
    hidden: Array,
    unembedding: Array,
    tokens: Array,
    temperature: Array,
    active: Array,
) -> tuple[Array, Array]:
    return _forward(vocab_size, kernel, hidden, unembedding, tokens, temperature, active)[0]


def _forward(vocab_size: int, kernel: LossKernel, *inputs: Array) -> tuple[Any, Any]:
    @jax.shard_map(mesh=kernel.mesh, in_specs=_INPUTS, out_specs=_ROWS, check_vma=False)
    def on_device(*inputs: Array) -> tuple[Array, ...]:
        order = _Order(inputs[-1], kernel.tiles.tokens)
        shard = _shard(order, vocab_size, *inputs[:-1])
        if kernel.backend == "xla":
            running = logprobs_xla.forward(shard, kernel.tiles)
        else:
            running = logprobs_tpu.forward(shard, *_pallas_options(kernel))
        peak, *sums = running.rebased(jax.lax.pmax(running.peak, "tensor"))
        whole = Running(peak, *jax.lax.psum(sums, "tensor"))
        log_mass = jnp.log(whole.mass)
        logp, entropy = whole.target - peak - log_mass, log_mass - whole.moment / whole.mass
        return tuple(order.restore(row[0]) for row in (logp, entropy, peak + log_mass))

    logp, entropy, log_mass = on_device(*inputs)
    return (logp, entropy), (inputs, log_mass, entropy)


def _backward(vocab_size: int, kernel: LossKernel, saved: Any, cotangents: Any) -> Any:
    inputs, log_mass, entropy = saved

    @jax.shard_map(
        mesh=kernel.mesh, in_specs=(_INPUTS, _ROWS), out_specs=(_ROWS, _VOCAB), check_vma=False
    )
    def on_device(inputs: tuple[Array, ...], columns: Upstream) -> tuple[Array, Array]:
        # A clipped or mastered token has no cotangent, and costs nothing here.
        active = inputs[-1] & ((columns.d_logp != 0) | (columns.d_entropy != 0))
        order = _Order(active, kernel.tiles.tokens)
        shard = _shard(order, vocab_size, *inputs[:-1])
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

    return *on_device(inputs, Upstream(log_mass, entropy, *cotangents)), None, None, None


_fused.defvjp(_forward, _backward)


def _pallas_options(kernel: LossKernel) -> tuple[Tiles, logprobs_tpu.Chip, bool]:
    return kernel.tiles, kernel.chip, kernel.backend == "interpret"


class _Order:
    """Moves the active tokens to the front of a whole number of blocks, and back."""

    def __init__(self, active: Array, block: int) -> None:
        size, flat = active.size, active.reshape(-1)
        padded = -(-size // block) * block
        self.blocks = -(-flat.sum() // block)
        # Both maps send an inactive token out of bounds, where a read gives zero.
        place = jnp.where(flat, jnp.cumsum(flat) - 1, padded)
        self._source = jnp.full(padded, size).at[place].set(jnp.arange(size), mode="drop")
        self._place = place.reshape(active.shape)

    def compact(self, values: Array) -> Array:
        flat = values.reshape(-1, *values.shape[2:])
        return flat.at[self._source].get(mode="fill", fill_value=0)

    def restore(self, values: Array) -> Array:
        return values.at[self._place].get(mode="fill", fill_value=0)


def _shard(
    order: _Order,
    vocab_size: int,
    hidden: Array,
    unembedding: Array,
    tokens: Array,
    temperature: Array,
) -> Shard:
    first_id = jax.lax.axis_index("tensor") * len(unembedding)
    local_size = jnp.clip(vocab_size - first_id, 0, len(unembedding))
    targets = order.compact(tokens) - first_id
    return Shard(
        unembedding=unembedding,
        vocab_size=local_size,
        hidden=order.compact(hidden),
        targets=jnp.where((targets >= 0) & (targets < local_size), targets, -1)[None],
        inverse_temperature=order.compact(1 / temperature.astype(jnp.float32))[None],
        blocks=order.blocks,
    )
