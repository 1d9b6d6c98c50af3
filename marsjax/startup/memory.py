"""What each device holds between programs, and how much cache fits beside that."""

import bisect
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from marsjax.core.learner.programs import held_weights
from marsjax.core.model.config import Kind, ModelConfig
from marsjax.core.model.decoder import abstract_weights
from marsjax.core.model.lora import trainable
from marsjax.core.sampler.config import Shapes
from marsjax.devices import environment
from marsjax.devices import mesh as meshes
from marsjax.devices.hardware import GPUS, TPUS
from marsjax.kernels.backends import LANES

_CPU_CACHE_BYTES = 2**30
SPARE_SHARE = 0.03
"""The share of a device's memory that is kept for compiled code, commands and fragmentation."""


class MemoryBudget(NamedTuple):
    """The bytes that each device holds between programs."""

    state: int
    """The float32 weights that train, Adam's two moments, and any copies of their first values."""
    gradient: int
    sampler_weights: int
    cache_token: int
    """The keys and values of one token, in all the layers with full attention."""
    frozen: int
    """The base model under adapters. It is among the sampler's weights, and stays in an update."""
    window_token: int = 0
    """The keys and values of one token, in all the sliding-window layers."""
    recurrent_state: int = 0
    """The state of one sequence, in all the recurrent layers."""

    @property
    def in_update(self) -> int:
        """The bytes that stay on each device throughout an update."""
        return self.state + self.gradient + self.frozen

    def pools(self, shapes: Shapes) -> dict[Kind, int]:
        """Returns the bytes of each kind of layer's part of a cache, without its padding."""
        return {
            "full": shapes.pages * shapes.page_size * self.cache_token,
            "window": (shapes.pool_length("window") - 1) * shapes.page_size * self.window_token,
            "recurrent": shapes.pool_sizes["recurrent"] * self.recurrent_state,
        }

    def cache(self, shapes: Shapes) -> int:
        """Returns the bytes of a whole cache of these shapes."""
        return sum(self.pools(shapes).values())

    @classmethod
    def of(
        cls, model: ModelConfig, mesh: Mesh, dtype: Any, cache_dtype: Any, reference: bool
    ) -> "MemoryBudget":
        """Returns the budget of a model on a mesh. `reference` adds the KL term's copy."""
        held = held_weights(model, mesh, dtype)
        master = shard_bytes(trainable(held))
        copy = shard_bytes(trainable(abstract_weights(model, mesh, meshes.LEARNER_LAYOUT, dtype)))
        return cls(
            state=3 * master + (copy if reference else 0),
            gradient=master,
            sampler_weights=shard_bytes(
                abstract_weights(model, mesh, meshes.SAMPLER_LAYOUT, dtype)
            ),
            cache_token=_token_values(model, mesh, "full") * cache_dtype.itemsize,
            frozen=shard_bytes(held) - master,
            window_token=_token_values(model, mesh, "window") * cache_dtype.itemsize,
            recurrent_state=_state_bytes(model, mesh, dtype),
        )


def starting_weights_bytes(model: ModelConfig, mesh: Mesh, dtype: Any) -> int:
    """Returns the bytes on each device of the weights that only frozen roles sample from."""
    return shard_bytes(trainable(abstract_weights(model, mesh, meshes.SAMPLER_LAYOUT, dtype)))


def device_memory(devices: Sequence[jax.Device]) -> float:
    """Returns the bytes that one device may allocate; infinite on a CPU."""
    if tpu := TPUS.get(devices[0].device_kind):
        return tpu.memory
    if devices[0].client.runtime_type == "compile_only_runtime":
        return GPUS[devices[0].device_kind].memory * environment.gpu_memory_share()
    local = next(device for device in devices if device.process_index == jax.process_index())
    return (local.memory_stats() or {}).get("bytes_limit", math.inf)


def affordable_tokens(
    budget: MemoryBudget,
    model: ModelConfig,
    mesh: Mesh,
    shapes: Shapes,
    paged_backend: str,
    memory: float,
) -> int:
    """Returns how many tokens each replica's cache can hold on devices of `memory` bytes.

    It ignores `shapes.pages`. The room that it keeps for temporaries is a bound, which
    `marsjax plan` checks.
    """
    slots = shapes.slot_buckets[-1]
    most = slots * shapes.pages_per_sequence * shapes.page_size
    if memory == math.inf:  # the states take what the slots need, beside this
        token_bytes = budget.cache_token or budget.window_token
        return _CPU_CACHE_BYTES // token_bytes if token_bytes else most
    on_tpu = meshes.platform(mesh) == "tpu"
    routed = model.experts_per_token * mesh.shape["expert"] * model.hidden_size
    heads = [each.heads * each.head_dim for each in model.attentions.values()]
    widest = max(routed, model.mlp_size, model.expert_size, _recurrent_width(model), *heads)
    temporaries = (
        (3 * budget.sampler_weights // model.layers if on_tpu else 0)  # room to lay weights out
        + 2 * _misaligned_bytes(model, mesh)
        + 24 * slots * model.vocab_size
        + 24 * max(shapes.prefill_buckets[-1], slots) * widest
        + 5 * slots * budget.recurrent_state // 4  # decoding works on a copy of its slots' states
    )
    left = (1 - SPARE_SHARE) * memory - budget.state - budget.sampler_weights - temporaries
    # For attention in XLA, the TPU compiler lays the whole cache out again, twice over.
    copies = 4 if paged_backend == "xla" and on_tpu else 1

    def needed(tokens: int) -> float:
        # Windows and states grow with the pages, up to what the slots can use.
        pages, rest = divmod(tokens, shapes.page_size)
        whole = budget.cache(dataclasses.replace(shapes, pages=pages))
        return copies * (whole + rest * budget.cache_token)

    return bisect.bisect_right(range(1, most + 1), left, key=needed)


def attention_fits(
    budget: MemoryBudget, model: ModelConfig, mesh: Mesh, dtype: Any, row_length: int, memory: float
) -> bool:
    """Returns whether an update under `--remat` has room to keep every layer's attention output.

    The room for the rest of the gradient is a bound, which a run checks once it has compiled that.
    """
    tensor = mesh.shape["tensor"]
    kept, widths = 0, [_recurrent_width(model) // tensor]
    for kind, attention in model.attentions.items():
        heads = attention.heads // tensor
        per_head = attention.head_dim * dtype.itemsize + 4  # with its log-sum-exp
        kept += model.pattern.count(kind) * heads * per_head
        widths.append(heads * attention.head_dim)
    layer_inputs = model.layers * model.hidden_size * dtype.itemsize // tensor
    inner = max(model.mlp_size, model.expert_size) // tensor
    mlp = max(model.experts_per_token * model.hidden_size, inner)
    # One layer's activations and their gradients, counted as if all were float32.
    working = 16 * (2 * model.hidden_size + max(widths) + mlp)
    # The output matrix and one layer's weights, gathered, each with its float32 gradient.
    output_matrix = model.vocab_size * model.hidden_size * dtype.itemsize // tensor
    gathered = 4 * (output_matrix + budget.sampler_weights // model.layers)
    held = budget.in_update
    needed = held + gathered + row_length * (kept + layer_inputs + working)
    return bool(needed <= (1 - SPARE_SHARE) * memory)


def _token_values(model: ModelConfig, mesh: Mesh, kind: Kind) -> int:
    """Returns the numbers that a device caches for a token, in all of one kind's attention."""
    attention, tensor = model.attentions.get(kind), mesh.shape["tensor"]
    if attention is None:
        return 0
    width = attention.head_dim + -attention.head_dim % _lanes(mesh)
    return model.pattern.count(kind) * 2 * attention.cached_heads(tensor) // tensor * width


def _state_bytes(model: ModelConfig, mesh: Mesh, dtype: Any) -> int:
    """Returns a device's bytes of one sequence's recurrent states and convolution inputs."""
    net = model.delta_net
    if net is None:
        return 0
    memory = 4 * net.value_heads * net.key_dim * net.value_dim
    history = (net.conv_width - 1) * net.key_heads * net.head_channels * dtype.itemsize
    return model.pattern.count("recurrent") * (memory + history) // mesh.shape["tensor"]


def _recurrent_width(model: ModelConfig) -> int:
    """Returns about how many numbers the chunks of a recurrent layer hold for each token."""
    net = model.delta_net
    return 2 * net.value_heads * (net.key_dim + net.value_dim) if net else 0


def shard_bytes(weights: dict[str, jax.ShapeDtypeStruct]) -> int:
    """Returns the bytes that some arrays take on each device."""
    return sum(
        math.prod(w.sharding.shard_shape(w.shape)) * w.dtype.itemsize for w in weights.values()
    )


def _misaligned_bytes(model: ModelConfig, mesh: Mesh) -> int:
    """Returns the bytes of weights that a TPU copies because their last axis is not whole lanes."""
    weights = abstract_weights(model, mesh, meshes.SAMPLER_LAYOUT).values()
    shards = [w.sharding.shard_shape(w.shape) for w in weights]
    return 2 * sum(math.prod(shard) for shard in shards if shard[-1] % _lanes(mesh))


def _lanes(mesh: Mesh) -> int:
    return LANES if meshes.platform(mesh) == "tpu" else 1
