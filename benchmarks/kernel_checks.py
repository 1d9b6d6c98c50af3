"""Each kernel that one device would use, against plain float32 code, in value and gradient.

A check gives its largest error, over the largest expected value. NaN fails any bound.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ref_ragged_paged_attention
from jax.sharding import Mesh

from marsjax import mesh as meshes
from marsjax.kernels.experts import mix_experts
from marsjax.kernels.logprobs import choose_kernel, token_logprobs
from marsjax.kernels.paged_attention import choose_paged_kernel, paged_attention
from marsjax.kernels.references import reference_experts, reference_tree_attention
from marsjax.kernels.tree_attention import choose_tree_kernel, tree_attention


def check_loss(dtype: Any) -> float:
    rng = np.random.default_rng(0)
    shape = 1, 700
    columns = rng.integers(9000, size=shape), rng.uniform(0.6, 1.2, shape), rng.random(shape) < 0.7

    def run(backend: str, hidden: Any, matrix: Any) -> Any:
        kernel = choose_kernel(backend, _mesh(), 256, hidden.dtype)
        tokens, temperature, active = map(jnp.asarray, columns)
        return jnp.stack(
            token_logprobs(hidden, matrix / 8, tokens, temperature, active, 9000, kernel)
        )

    inputs = _normal(dtype, (*shape, 256), (9100, 256))
    return _compare(functools.partial(run, "auto"), functools.partial(run, "reference"), inputs)


def check_packed_attention(dtype: Any) -> float:
    # A prompt with two replies, and then a second sample.
    ends = jnp.asarray(np.repeat([2300, 1800, 2300, 3000], [1100, 700, 500, 700]))[None]
    inputs = _normal(dtype, *((1, 3000, heads, 128) for heads in (4, 2, 2)))
    return _compare(
        lambda *qkv: tree_attention(ends, choose_tree_kernel("auto", _mesh()))(*qkv),
        functools.partial(reference_tree_attention, ends),
        inputs,
    )


def check_paged_attention(dtype: Any) -> float:
    errors, table = [], jnp.asarray(np.random.default_rng(0).permutation(256).reshape(4, 64))
    kernel = choose_paged_kernel("auto", _mesh(), (32, 2, 128), (4, 64), dtype)
    for tokens, queries in ((128, [70, 1, 33, 0]), (4, [1, 1, 1, 1])):
        q, pages = _normal(dtype, (tokens, 8, 128), (256, 32, 4, 128))
        where = jnp.array([2000, 900, 33, queries[-1]]), table, jnp.cumsum(jnp.array([0, *queries]))
        actual = jax.jit(paged_attention, static_argnums=5)(q, pages, *where, kernel)
        wide, used = (q.astype("f"), pages.astype("f")), jnp.array([np.count_nonzero(queries)])
        with jax.default_matmul_precision("highest"):
            expected = ref_ragged_paged_attention(*wide, *where, used, sm_scale=128**-0.5)
        errors.append(_error(actual[: len(expected)], expected))
    return float(np.max(errors))


def check_experts(dtype: Any) -> float:
    # Of twelve experts four are elsewhere, as on an expert axis, so some rows are in no group.
    chosen = jnp.asarray(np.random.default_rng(0).random((1, 500, 12)).argsort()[..., :2])
    x, gates, *weights = _normal(
        dtype, (1, 500, 256), (1, 500, 2), (8, 256, 128), (8, 256, 128), (8, 128, 256)
    )
    return _compare(
        lambda x, *rest: mix_experts(x, chosen, *rest, mesh=_mesh()),
        lambda x, *rest: reference_experts(x, chosen, *rest),
        [x, gates, *(w / 16 for w in weights)],
    )


CHECKS = {
    "fused loss": check_loss,
    "packed attention": check_packed_attention,
    "paged attention": check_paged_attention,
    "experts": check_experts,
}


def _mesh() -> Mesh:
    return meshes.make_mesh({}, jax.local_devices()[:1])


def _normal(dtype: Any, *shapes: tuple[int, ...]) -> list[jax.Array]:
    rng = np.random.default_rng(1)
    return [jnp.asarray(rng.standard_normal(shape, np.float32), dtype) for shape in shapes]


def _compare(kernel: Callable[..., Any], reference: Callable[..., Any], inputs: Any) -> float:
    def with_gradients(function: Callable[..., Any], inputs: Any) -> Any:
        out, pull_back = jax.vjp(function, *inputs)
        return out, pull_back(jax.random.normal(jax.random.key(0), out.shape).astype(out.dtype))

    run = jax.jit(with_gradients, static_argnums=0)
    actual = run(kernel, inputs)
    with jax.default_matmul_precision("highest"):
        return _error(actual, run(reference, [x.astype(jnp.float32) for x in inputs]))


def _error(actual: Any, expected: Any) -> float:
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    return float(np.max([jnp.abs(a - b).max() / jnp.abs(b).max() for a, b in pairs]))
