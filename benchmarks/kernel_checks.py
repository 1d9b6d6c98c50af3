"""Each kernel that one device would use: its error, and its time beside XLA's."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from marsjax.kernels import checks
from marsjax.kernels.experts import choose_experts_backend
from marsjax.kernels.logprobs import choose_kernel, token_logprobs
from marsjax.kernels.paged_attention import PagedShape, choose_paged_kernel
from marsjax.kernels.tree_attention import choose_tree_kernel
from marsjax.models.config import ModelConfig


class KernelSizes(NamedTuple):
    """The sizes of the kernels' inputs, beyond the model's own."""

    row: int
    context: int
    slots: int
    tokens: int
    """The tokens in a call of prefill, of the experts and of the loss."""
    experts: tuple[int, int, int, int]
    """The count of experts, the count for each token, and an expert's two sides."""
    against: str
    """What attention is held against in float32. The plain reference suits only short contexts."""


class Kernel(NamedTuple):
    """A kernel's back end on this device, its inputs, and what it is compared with."""

    backend: str
    case: Callable[[], checks.Case]
    against: str
    baseline: str = "xla"

    def measure(self) -> dict[str, Any]:
        """Returns the back end's error, and its milliseconds beside the baseline's."""
        case = self.case()
        return {
            "backend": self.backend,
            "error": case.error(self.backend, self.against),
            "ms": 1000 * best_seconds(case.compile(self.backend)),
            "xla_ms": 1000 * best_seconds(case.compile(self.baseline)),
        }


def best_seconds(function: Callable[[], Any]) -> float:
    """Returns the quickest of three calls, after one that compiles."""
    times = []
    for _ in range(4):
        started = time.perf_counter()
        jax.block_until_ready(function())
        times.append(time.perf_counter() - started)
    return min(times[1:])


def kernels(model: ModelConfig, sizes: KernelSizes, dtype: Any) -> Iterator[tuple[str, Kernel]]:
    """Yields each kernel by name. Packed attention, the experts and the loss have gradients."""
    mesh, heads = checks.one_device(), (model.heads, model.kv_heads)

    def packed(head_dim: int) -> Kernel:
        return Kernel(
            choose_tree_kernel("auto", mesh, head_dim, dtype).backend,
            lambda: checks.packed_attention_case(*heads, head_dim, sizes.row, dtype),
            sizes.against,
        )

    def paged(case: Any, queries: int, head_dim: int, cache_dtype: Any) -> Kernel:
        shape, table = PagedShape(64, *heads, head_dim), (sizes.slots, sizes.context // 64)
        return Kernel(
            choose_paged_kernel("auto", mesh, shape, table, dtype, cache_dtype).backend,
            lambda: case(shape, queries, sizes.context, dtype, cache_dtype),
            sizes.against,
        )

    yield "decode", paged(checks.decode_case, sizes.slots, 128, dtype)
    yield "decode, float8", paged(checks.decode_case, sizes.slots, 128, jnp.float8_e4m3fn)
    yield "decode, heads of 64", paged(checks.decode_case, sizes.slots, 64, dtype)
    yield "prefill", paged(checks.prefill_case, sizes.tokens, 128, dtype)
    yield "packed", packed(128)
    yield "packed, heads of 64", packed(64)
    experts = Kernel(
        choose_experts_backend("auto", mesh, *sizes.experts[2:], dtype),
        lambda: checks.experts_case(*sizes.experts, sizes.tokens, dtype),
        "reference",
    )
    yield "experts", experts
    loss = Kernel(
        choose_kernel("auto", mesh, model.hidden_size, dtype).backend,
        lambda: _loss_case(model, sizes.tokens, dtype),
        against="reference",
        baseline="reference",
    )
    yield "loss", loss


def _loss_case(model: ModelConfig, tokens: int, dtype: Any) -> checks.Case:
    """Returns the fused loss and its gradients, on tokens of which a tenth are masked."""
    rng, shape = np.random.default_rng(0), (1, tokens)
    vocab_size = model.vocab_size - 100  # as where a tokenizer has fewer tokens than the matrix
    temperature, active = rng.uniform(0.6, 1.2, shape), rng.random(shape) < 0.9

    def function(backend: str, values: Any, columns: Any) -> Any:
        kernel = choose_kernel(backend, checks.one_device(), model.hidden_size, values[0].dtype)
        targets, temperature, active = columns

        def logprobs(hidden: jax.Array, matrix: jax.Array) -> jax.Array:
            inputs = hidden, matrix, targets, temperature, active
            return jnp.stack(token_logprobs(*inputs, vocab_size, kernel), -1)

        return checks.with_gradients(logprobs, values)

    width = model.hidden_size
    hidden, matrix = checks.normal(dtype, (*shape, width), (model.vocab_size, width))
    columns = rng.integers(vocab_size, size=shape), temperature, active
    return checks.Case(function, (hidden, matrix * width**-0.5), columns)
