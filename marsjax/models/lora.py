"""Low-rank adapters on every dense matrix of the layers: y = W x + scale * B A x."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Float

from marsjax.models.config import ModelConfig
from marsjax.options import Options, option

_Value = TypeVar("_Value")


@dataclasses.dataclass(frozen=True)
class LoraConfig(Options):
    """The flags of LoRA."""

    lora_rank: int = option(0, "Train adapters of this rank, not the model; 0 is off.", minimum=0)
    lora_alpha: float = option(32.0, "An adapter's output is scaled by this / rank.", above=0)

    def adapt(self, model: ModelConfig) -> ModelConfig:
        """Returns the architecture with these adapters, or unchanged if LoRA is off."""
        if not self.lora_rank:
            return model
        scale = self.lora_alpha / self.lora_rank
        return dataclasses.replace(model, lora_rank=self.lora_rank, lora_scale=scale)


def trainable(weights: Mapping[str, _Value]) -> dict[str, _Value]:
    """Returns the weights that train: the adapters, or all of a model that has none."""
    adapters = {name: w for name, w in weights.items() if is_adapter(name)}
    return adapters or dict(weights)


def is_adapter(name: str) -> bool:
    """Returns whether a weight's path names a LoRA matrix."""
    return name.endswith((".lora_a", ".lora_b"))


def fresh_adapters(like: Mapping[str, jax.ShapeDtypeStruct], seed: int) -> dict[str, jax.Array]:
    """Returns initial values for the adapters among `like`, the same on every host and mesh.

    A is uniform and B is 0, so they change nothing yet.
    """
    rng = np.random.default_rng(seed)
    adapters: dict[str, jax.Array] = {}
    for name in sorted(filter(is_adapter, like)):
        shape = like[name].shape
        bound = shape[-1] ** -0.5 if name.endswith("_a") else 0
        values: Any = rng.uniform(-bound, bound, shape).astype(np.float32)
        adapters[name] = jax.make_array_from_callback(
            shape, like[name].sharding, values.__getitem__
        )
    return adapters


def merged(
    weight: Float[np.ndarray, "layers outputs inputs"],
    a: Float[np.ndarray, "layers rank inputs"],
    b: Float[np.ndarray, "layers outputs rank"],
    scale: float,
) -> Float[np.ndarray, "layers outputs inputs"]:
    """Returns `weight + scale * B A`: a stack of matrices with their adapters folded in."""
    return weight + np.float32(scale) * b @ a
