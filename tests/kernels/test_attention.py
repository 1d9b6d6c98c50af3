import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ref_ragged_paged_attention

from marsjax.kernels.paged_attention import paged_attention
from marsjax.kernels.tree_attention import tree_attention
from tests.support.models import assert_trees_close


@pytest.mark.parametrize(
    ("tokens", "query_lengths", "kv_lengths"),
    [(64, [37, 1, 20, 0], [45, 30, 20, 0]), (4, [1, 1, 1, 1], [1, 48, 17, 16])],
    ids=["prefill", "decode"],
)
def test_paged_attention_agrees_with_the_tpu_kernels_reference(tokens, query_lengths, kv_lengths):
    rng = np.random.default_rng(0)
    q = jnp.asarray(rng.normal(size=(tokens, 6, 8)), jnp.float32)
    pages = jnp.asarray(rng.normal(size=(48, 4, 4, 8)), jnp.float32)
    table = jnp.asarray(rng.permutation(48).reshape(4, 12), jnp.int32)
    arguments = q, pages, jnp.array(kv_lengths), table, jnp.cumsum(jnp.array([0, *query_lengths]))
    used = jnp.array([np.count_nonzero(query_lengths)])
    expected = ref_ragged_paged_attention(*arguments, used, sm_scale=8**-0.5)
    actual = jax.jit(paged_attention, static_argnums=5)(*arguments, 5)
    assert_trees_close(actual[: len(expected)], expected)


@pytest.mark.parametrize("length", [40, 600])
def test_tree_attention_equals_causal_attention_on_each_path(length):
    # A trunk of 10 tokens with two branches, then a second tree that fills the row.
    paths = [np.r_[0:10, 10:16], np.r_[0:10, 16:25], np.r_[25:length]]
    subtree_end = np.repeat([25, 16, 25, length], [10, 6, 9, length - 25])[None]
    rng = np.random.default_rng(0)
    qkv = [jnp.asarray(rng.normal(size=(1, length, heads, 8)), jnp.float32) for heads in (4, 2, 2)]

    def packed(qkv):
        out = tree_attention(*qkv, subtree_end)
        return sum(jnp.sin(out[:, path]).sum() for path in paths)

    def apart(qkv):
        outs = (
            jax.nn.dot_product_attention(*(x[:, p] for x in qkv), is_causal=True) for p in paths
        )
        return sum(jnp.sin(out).sum() for out in outs)

    assert_trees_close(*(jax.jit(jax.value_and_grad(f))(qkv) for f in (packed, apart)), 1e-4)
