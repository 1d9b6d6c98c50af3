"""Every back end of the fused loss against the reference, in value and in both gradients."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from marsjax import MarsjaxError
from marsjax.core.objective import Objective, Targets, grpo_loss
from marsjax.kernels.logprobs import loss_kernels, token_logprobs
from marsjax.kernels.logprobs_masks import TokenMasks
from marsjax.kernels.logprobs_tile import Tiles
from tests.support.models import assert_trees_close, mesh_of

WIDTH = 32
EVERYTHING = Objective(
    kl_weight=0.3,
    entropy_bonus=0.2,
    importance_cap=1.5,
    mask_mastered=True,
    mastered_probability=0.002,
    mastered_entropy=5.0,
)
ALONE = pytest.mark.slow
fused = pytest.mark.parametrize("backend", ["xla", "interpret"])


def problem(rows=2, targets=150, matrix_rows=300, vocab_size=300, share=0.8, dtype=jnp.float32):
    rng = np.random.default_rng(0)

    def real(low, high):
        return rng.uniform(low, high, (rows, targets)).astype(np.float32)

    response = np.tile(np.arange(targets) // 10, (rows, 1))
    return {
        "hidden": jnp.asarray(rng.normal(size=(rows, targets, WIDTH)), dtype),
        "matrix": jnp.asarray(rng.normal(0, 0.2, (matrix_rows, WIDTH)), dtype),
        "tokens": rng.integers(vocab_size, size=(rows, targets)),
        "temperature": real(0.6, 1.4),
        "targets": Targets(
            weight=real(0.5, 1) * (real(0, 1) < share),
            advantage=real(-2, 2),
            response=response,
            correct=response % 2 == 0,
            sampler_logp=real(-7, -5),
            old_logp=real(-7, -5),
            reference_logp=real(-7, -5),
        ),
    }


@functools.partial(jax.jit, static_argnums=(0, 1, 2), static_argnames="soft_cap")
def _loss_and_gradients(
    kernel,
    objective,
    vocab_size,
    hidden,
    matrix,
    tokens,
    temperature,
    targets,
    soft_cap=0.0,
    masks=None,
):
    def loss(hidden, matrix):
        active = targets.weight != 0
        results = token_logprobs(
            hidden, matrix, tokens, temperature, active, vocab_size, kernel, soft_cap, masks
        )
        return grpo_loss(*results, targets, objective)

    (value, stats), gradients = jax.value_and_grad(loss, (0, 1), has_aux=True)(hidden, matrix)
    return value, stats, *gradients


def solve(backend, inputs, vocab_size=300, objective=EVERYTHING, cores=1, **mesh):
    kernel = loss_kernels(backend, mesh_of(**mesh), WIDTH, inputs["hidden"].dtype)[0]
    kernel = dataclasses.replace(
        kernel, tiles=Tiles(128, 128), chip=kernel.chip._replace(cores=cores)
    )
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(num_cores_or_threads=cores)):
        return jax.device_get(_loss_and_gradients(kernel, objective, vocab_size, **inputs))


def test_the_reference_worked_by_hand():
    # At temperature 0.5 these logits give 1/10 and 9/10. The third row is not a real token.
    matrix = jnp.array([[0.0], [np.log(3)], [50.0]])
    one = jnp.ones((1, 1))
    kernel = loss_kernels("reference", mesh_of(), 1, jnp.float32)[0]
    logp, entropy = token_logprobs(one[None], matrix, one.astype(int), one / 2, one > 0, 2, kernel)
    assert logp.item() == pytest.approx(np.log(0.9), abs=1e-6)
    assert entropy.item() == pytest.approx(-0.1 * np.log(0.1) - 0.9 * np.log(0.9), abs=1e-6)


@fused
@pytest.mark.parametrize(
    "objective",
    [
        pytest.param(Objective(), marks=ALONE),
        pytest.param(Objective(clip_low=0.1, clip_high=0.5), marks=ALONE),
        pytest.param(Objective(kl_weight=0.3), marks=ALONE),
        pytest.param(Objective(entropy_bonus=0.2), marks=ALONE),
        pytest.param(Objective(importance_cap=1.5), marks=ALONE),
        EVERYTHING,
    ],
)
def test_every_option(backend, objective):
    expected = solve("reference", problem(), objective=objective)
    assert expected[1].clipped.any() and expected[1].mastered.any() == objective.mask_mastered
    assert_trees_close(solve(backend, problem(), objective=objective), expected)


@fused
@pytest.mark.parametrize(
    ("rows", "targets", "matrix_rows", "vocab_size"),
    [(1, 7, 50, 50), (1, 256, 256, 256), (3, 43, 400, 129)],
)
def test_ragged_sizes_and_rows_that_are_not_tokens(backend, rows, targets, matrix_rows, vocab_size):
    inputs = problem(rows, targets, matrix_rows, vocab_size, share=1)
    inputs["matrix"] = inputs["matrix"].at[vocab_size:].set(jnp.nan)
    actual = solve(backend, inputs, vocab_size)
    assert_trees_close(actual, solve("reference", inputs, vocab_size))
    assert not actual[3][vocab_size:].any()


@fused
@pytest.mark.parametrize("share", [0.8, 0.1, 0.0])
def test_masked_blocks_may_hold_anything(backend, share):
    clean = problem(share=share)
    active = clean["targets"].weight != 0
    spoilt = {
        name: np.where(active, getattr(clean["targets"], name), np.nan)
        for name in ("advantage", "sampler_logp", "old_logp", "reference_logp")
    }
    dirty = {
        "hidden": jnp.where(active[..., None], clean["hidden"], jnp.array([jnp.nan, 1e38] * 16)),
        "matrix": clean["matrix"],
        "tokens": np.where(active, clean["tokens"], 10**9),
        "temperature": np.where(active, clean["temperature"], 0),
        "targets": clean["targets"]._replace(**spoilt),
    }
    expected = solve("reference", clean)
    assert_trees_close(solve(backend, dirty), expected)
    assert_trees_close(solve("reference", dirty), expected)


@fused
def test_sharded_vocabulary_and_rows(backend):
    # Of four shards of 150 rows, the third is part real and the fourth not at all.
    inputs = problem(matrix_rows=600, vocab_size=333)
    actual = solve(backend, inputs, 333, fsdp=2, tensor=4 if backend == "xla" else 2)
    assert_trees_close(actual, solve("reference", inputs, 333))


def test_two_cores_that_share_an_odd_number_of_tiles():
    assert_trees_close(solve("interpret", problem(), cores=2), solve("reference", problem()))


@fused
def test_bfloat16_inputs_accumulate_in_float32(backend):
    inputs = problem(dtype=jnp.bfloat16)
    actual, expected = solve(backend, inputs), solve("reference", inputs)
    assert actual[1].logp.dtype == jnp.float32 and actual[3].dtype == jnp.bfloat16
    assert_trees_close(actual[:2], expected[:2])
    assert_trees_close(actual[2:], expected[2:], 2e-2)


def test_the_soft_cap_comes_before_the_temperature():
    matrix, one = jnp.array([[0.0], [2 * np.arctanh(np.log(3) / 2)]]), jnp.ones((1, 1))
    kernel = loss_kernels("reference", mesh_of(), 1, jnp.float32)[0]
    logp, _ = token_logprobs(one[None], matrix, one.astype(int), one / 2, one > 0, 2, kernel, 2.0)
    assert logp.item() == pytest.approx(np.log(0.9), abs=1e-6)


@fused
def test_a_soft_cap(backend):
    inputs = problem(rows=1) | {"soft_cap": 1.5}
    assert_trees_close(solve(backend, inputs), solve("reference", inputs))


@fused
def test_large_logits(backend):
    inputs = problem()
    inputs["matrix"] *= 100
    inputs["targets"] = inputs["targets"]._replace(old_logp=None)
    actual, expected = (
        solve(b, inputs, objective=Objective(entropy_bonus=1)) for b in (backend, "reference")
    )
    assert_trees_close(actual, expected, 1e-3)


def test_the_xla_back_end_never_holds_tokens_by_vocabulary():
    inputs = problem(rows=1, targets=4096, matrix_rows=32768)
    kernel = loss_kernels("auto", mesh_of(), WIDTH, jnp.float32)[0]
    compiled = _loss_and_gradients.lower(kernel, EVERYTHING, 32768, **inputs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 32768 * 4 / 16


def test_a_named_back_end_never_falls_back():
    with pytest.raises(MarsjaxError, match="pallas needs a TPU"):
        loss_kernels("pallas", mesh_of(), WIDTH, jnp.float32)[0]


def with_masks(inputs, vocab_size):
    """Each row has five masks, from one that allows everything to one of hardly any tokens."""
    rng, (rows, targets) = np.random.default_rng(1), inputs["tokens"].shape
    allowed = rng.random((rows, 5, vocab_size)) < np.array([1, 0.9, 0.5, 0.05, 0])[:, None]
    allowed[:, :, [vocab_size - 1, vocab_size - 2]] = True
    index = rng.integers(5, size=(rows, targets))
    of_targets = np.take_along_axis(allowed, index[..., None], 1)
    tokens = (of_targets * rng.uniform(1, 2, of_targets.shape)).argmax(-1)
    table = np.packbits(allowed, axis=-1, bitorder="little")
    return inputs | {"tokens": tokens, "masks": TokenMasks(table, index)}


def test_a_mask_worked_by_hand():
    # Of weights 1, 3, 50 and 4, the mask 0b1011 leaves out the third.
    matrix, one = jnp.log(jnp.array([[1.0], [3], [50], [4]])), jnp.ones((1, 1))
    masks = TokenMasks(np.array([[[0b1111], [0b1011]]], np.uint8), one.astype(int))
    kernel = loss_kernels("reference", mesh_of(), 1, jnp.float32)[0]
    logp, entropy = token_logprobs(
        one[None], matrix, masks.index, one, one > 0, 4, kernel, 0, masks
    )
    shares = np.array([1, 3, 4]) / 8
    assert logp.item() == pytest.approx(np.log(3 / 8), abs=1e-6)
    assert entropy.item() == pytest.approx(-(shares * np.log(shares)).sum(), abs=1e-6)


@fused
def test_masks_on_shards_that_start_inside_a_word(backend):
    inputs = with_masks(problem(matrix_rows=600, vocab_size=333), 333) | {"soft_cap": 1.5}
    actual = solve(backend, inputs, 333, fsdp=2, tensor=4 if backend == "xla" else 2)
    assert_trees_close(actual, solve("reference", inputs, 333))


@fused
def test_masks_of_two_rows_on_one_device(backend):
    inputs = with_masks(problem(targets=70), 300)
    assert_trees_close(solve(backend, inputs), solve("reference", inputs))
