"""Attention over packed rows, whose mask `tree_blocks.py` describes. Memory is linear in length."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from marsjax import mesh as meshes
from marsjax.kernels import tree_attention_tpu, tree_attention_xla
from marsjax.kernels.backends import LANES, choose_backend
from marsjax.kernels.tree_blocks import whole_blocks

BACKENDS = ("auto", "pallas", "interpret", "xla")
_ROWS, _HEADS = P(meshes.BATCH), P(meshes.BATCH, None, "tensor")

_Heads = Float[Array, "rows length _ head_dim"]


@dataclasses.dataclass(frozen=True)
class TreeKernel:
    backend: str
    mesh: Mesh
    largest_block: int

    def block_for(self, length: int) -> int:
        unit = 1 if self.backend == "xla" else LANES
        return min(self.largest_block, length + -length % unit)


def choose_tree_kernel(backend: str, mesh: Mesh) -> TreeKernel:
    # Small blocks follow the mask closely. On a GPU each one returns to the host.
    block = {"cpu": LANES, "gpu": 1024}.get(meshes.platform(mesh), 512)
    return TreeKernel(choose_backend(backend, mesh, "attention_backend"), mesh, block)


def tree_attention(
    subtree_end: Int[Array, "rows length"], kernel: TreeKernel
) -> Callable[[_Heads, _Heads, _Heads], _Heads]:
    """The function from queries, keys and values, for every layer. Each batch shard has one row."""
    rows, length = subtree_end.shape
    assert rows == meshes.batch_shards(kernel.mesh)
    block, xla = kernel.block_for(length), kernel.backend == "xla"

    @jax.shard_map(mesh=kernel.mesh, in_specs=_ROWS, out_specs=_ROWS, check_vma=False)
    def describe(subtree_end: Array) -> Any:
        ends = whole_blocks(subtree_end[0], block)
        return ends if xla else tree_attention_tpu.tables(ends)

    @jax.shard_map(mesh=kernel.mesh, in_specs=(_ROWS, _HEADS), out_specs=_HEADS, check_vma=False)
    def on_device(mask: Any, qkv: tuple[Array, ...]) -> Array:
        padding = (0, 0), (0, -length % block), (0, 0)
        q, k, v = (jnp.pad(x[0].swapaxes(0, 1), padding) for x in qkv)
        if xla:
            out = tree_attention_xla.attend(mask, q, k, v)
        else:
            out = tree_attention_tpu.attend(mask, q, k, v, kernel.backend == "interpret")
        return out.swapaxes(0, 1)[None, :length]

    mask = describe(subtree_end)
    return lambda *qkv: on_device(mask, qkv)
