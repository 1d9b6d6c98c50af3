"""Causal attention of flat query tokens over a paged KV cache: JAX's TPU kernel, or XLA."""

import dataclasses

import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as ragged
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from marsjax import mesh as meshes
from marsjax.errors import require
from marsjax.kernels import paged_attention_xla

BACKENDS = ("auto", "pallas", "xla")
_SCALAR_MEMORY_ENTRIES = 200_000  # of a TPU core's 1 MiB, which holds the page table
_BLOCK_BYTES = 2**20
_MOST_BLOCK_PAGES = 32  # the kernel unrolls a copy for each


@dataclasses.dataclass(frozen=True)
class PagedKernel:
    backend: str
    block_pages: int
    """Pages of one sequence that are read at a time."""


def choose_paged_kernel(
    backend: str,
    mesh: Mesh,
    page: tuple[int, int, int],
    table: tuple[int, int],
    dtype: DTypeLike,
) -> PagedKernel:
    """`page` is a device's (page size, key-value heads, head size), and `table` the largest one."""
    (page_size, kv_heads, head_dim), platform = page, meshes.platform(mesh)
    itemsize = jnp.dtype(dtype).itemsize
    words = 2 * kv_heads * itemsize // 4  # the kernel tiles the heads by 32-bit words
    suits = platform == "tpu" and head_dim == 128 and (words in (1, 2, 4) or words % 8 == 0)
    require(
        backend != "pallas" or suits,
        "--paged_backend=pallas needs a TPU, heads of size 128, and a power of two of key-value "
        f"heads on each chip; here {platform} has {kv_heads} of size {head_dim}",
    )
    if backend == "xla" or not suits:
        # Small blocks follow a CPU's short contexts closely; accelerators want fewer, larger steps.
        pages = (32 if platform == "cpu" else 512) // page_size
        return PagedKernel("xla", min(max(1, pages), table[1]))
    require(
        table[0] * table[1] <= _SCALAR_MEMORY_ENTRIES,
        f"a page table of {table[0]} slots x {table[1]} pages is too large for a TPU's scalar "
        "memory; raise --page_size or lower --slots",
    )
    pages = min(_BLOCK_BYTES // (4 * words * head_dim), 2048) // page_size
    return PagedKernel("pallas", min(max(1, pages), _MOST_BLOCK_PAGES, table[1]))


def paged_attention(
    q: Float[Array, "tokens heads head_dim"],
    kv_pages: Float[Array, "pages page_size 2*kv_heads head_dim"],
    kv_lengths: Int[Array, "sequences"],
    page_table: Int[Array, "sequences pages_per_sequence"],
    query_starts: Int[Array, "sequences+1"],
    kernel: PagedKernel,
) -> Float[Array, "tokens heads head_dim"]:
    """Sequence s has queries `query_starts[s]:query_starts[s + 1]`, the last of its tokens.

    Sequences with no query come last, and tokens after the last query give 0. Keys and values
    alternate on the third axis of `kv_pages`.
    """
    if kernel.backend == "xla":
        return paged_attention_xla.attend(
            q, kv_pages, kv_lengths, page_table, query_starts, kernel.block_pages
        )
    # The kernel starts a copy for a first sequence whatever it is told, so an idle replica has one.
    starts = query_starts.at[1:].max(1)
    out = ragged.ragged_paged_attention(
        q,
        kv_pages,
        jnp.maximum(kv_lengths, 1),
        page_table,
        starts,
        jnp.count_nonzero(jnp.diff(starts))[None],
        sm_scale=q.shape[-1] ** -0.5,
        num_kv_pages_per_block=kernel.block_pages,
        # Each sequence pays for a whole block of queries, and in decoding it has only one.
        num_queries_per_block=min(len(q), 4 if len(q) == len(kv_lengths) else 32),
    )
    return jnp.where(jnp.arange(len(q))[:, None, None] < query_starts[-1], out, 0)
