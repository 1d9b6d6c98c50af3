import jax
import numpy as np
import pytest

from marsjax.kernels.experts import mix_experts
from marsjax.kernels.references import reference_experts
from tests.support.models import EIGHT_WITH_EXPERTS, assert_trees_close, mesh_of


@pytest.mark.parametrize("shape", [{}, EIGHT_WITH_EXPERTS], ids=["one", "eight"])
def test_no_token_is_dropped_even_when_all_choose_the_same_experts(shape):
    rng = np.random.default_rng(0)
    sizes = (4, 21, 16), (4, 21, 2), (6, 16, 8), (6, 16, 8), (6, 8, 16)
    inputs = [rng.standard_normal(size, np.float32) for size in sizes]

    @jax.jit
    def both(chosen):
        def run(function, **settings):
            out, back = jax.vjp(lambda x, *rest: function(x, chosen, *rest, **settings), *inputs)
            return out, back(inputs[0])

        return run(mix_experts, mesh=mesh_of(**shape), chunk_tokens=16), run(reference_experts)

    for chosen in (rng.random((4, 21, 6)).argsort()[..., :2], np.full((4, 21, 2), [5, 4])):
        assert_trees_close(*both(chosen), 1e-5)
