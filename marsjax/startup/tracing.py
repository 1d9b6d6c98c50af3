"""A run's programs, traced as the run will call them, with no array behind their arguments."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.stages import Traced

from marsjax.core.learner import programs as learner
from marsjax.core.learner.packing import Batch, empty_batch, no_masks
from marsjax.core.masks import all_allowed
from marsjax.core.model.decoder import abstract_weights
from marsjax.core.model.lora import trainable
from marsjax.core.sampler import commands
from marsjax.core.sampler import programs as sampler
from marsjax.devices import mesh as meshes
from marsjax.startup.spec import EngineSpec


def learner_programs(spec: EngineSpec, mini_batches: int) -> Iterator[Traced]:
    """Yields every program that an update calls, for the longest rows first."""
    for length in reversed(spec.row_lengths):
        yield gradient(spec, length, with_old_logp=False)
        yield _score(spec, length, reference=False)
        if mini_batches > 1:
            yield gradient(spec, length, with_old_logp=True)
        if spec.learner.objective.kl_weight:
            yield _score(spec, length, reference=True)
    yield _step(spec.learner)


def sampler_programs(setup: sampler.Setup) -> Iterator[Traced]:
    """Yields every program that sampling calls, for each of its buckets."""
    for slots in setup.shapes.slot_buckets:
        yield _decode(setup, slots)
    for tokens in setup.shapes.prefill_buckets:
        yield _prefill(setup, tokens)
    for slots in setup.shapes.slot_buckets:
        yield _copy(setup, slots)
    for kind in dict.fromkeys(setup.model.pattern):
        yield sampler.empty_pool.trace(setup, kind)


def masked_programs(setup: sampler.Setup) -> Iterator[Traced]:
    """Yields the two programs of a step under masks, for each bucket of slots."""
    for slots in setup.shapes.slot_buckets:
        command = _by_rows(commands.empty_decode(setup.shapes, slots), setup.mesh)
        masks = _by_rows(all_allowed((1, slots), setup.vocab_size), setup.mesh)
        predicted = sampler.abstract_predicted(setup, slots)
        yield sampler.predict.trace(setup, setup.weights, sampler.abstract_cache(setup), command)
        yield sampler.draw_masked.trace(setup, command, predicted, masks)


def largest_programs(spec: EngineSpec, mini_batches: int) -> dict[str, Traced]:
    """Returns each of the learner's and the sampler's programs at its largest shapes, by name."""
    shapes, length = spec.sampler.shapes, spec.row_lengths[-1]
    return {
        "gradient": gradient(spec, length, with_old_logp=mini_batches > 1),
        "step": _step(spec.learner),
        "refresh": sampler.sampling_weights.trace(spec.sampler, trainable(spec.learner.weights)),
        "prefill": _prefill(spec.sampler, shapes.prefill_buckets[-1]),
        "copy": _copy(spec.sampler, shapes.slot_buckets[-1]),
        "decode": _decode(spec.sampler, shapes.slot_buckets[-1]),
        "score": _score(spec, length, reference=False),
    }


def gradient(spec: EngineSpec, length: int, with_old_logp: bool, masks: int = 0) -> Traced:
    """Returns `add_gradient` for rows of a length. Only later mini-batches have old log-probs.

    `masks` is the size of each row's table of masks, if it trains structured replies.
    """
    setup, batch = spec.learner, _batch(spec, length)
    if masks:
        tables = no_masks(1, length, masks, setup.vocab_size)
        batch = batch._replace(masks=_by_rows(tables, setup.mesh))
    needs = {"old_logp": with_old_logp, "reference_logp": setup.objective.kl_weight}
    scores: dict[str, Any] = {name: batch.temperature for name in needs if needs[name]}
    batch = batch._replace(targets=batch.targets._replace(**scores))
    held: Any = setup.weights
    return learner.add_gradient.trace(setup, held, trainable(held), batch)


def _score(spec: EngineSpec, length: int, reference: bool) -> Traced:
    """Returns `score` for rows of a length, under the policy or the KL term's reference."""
    setup, batch = spec.learner, _batch(spec, length)
    weights: Any = setup.weights
    if reference:
        copy = abstract_weights(setup.model, setup.mesh, meshes.LEARNER_LAYOUT, setup.dtype)
        weights, batch = weights | trainable(copy), batch._replace(routes=None)
    return learner.score.trace(setup, weights, batch)


def _step(setup: learner.Setup) -> Traced:
    """Returns the optimiser's step."""
    master: Any = trainable(setup.weights)
    count: Any = jax.ShapeDtypeStruct((), jnp.int32, sharding=meshes.replicated(setup.mesh))
    state = learner.TrainState(master, master, master, count)
    return learner.step_program(setup).trace(setup, state, master, np.float32(0))


def _prefill(setup: sampler.Setup, tokens: int) -> Traced:
    """Returns `prefill` for a bucket of tokens."""
    command = _by_rows(commands.empty_prefill(setup.shapes, tokens), setup.mesh)
    return sampler.prefill.trace(setup, setup.weights, sampler.abstract_cache(setup), command)


def _copy(setup: sampler.Setup, slots: int) -> Traced:
    """Returns `copy_pages` for a bucket of slots."""
    command = _by_rows(commands.empty_copy(setup.shapes, slots), setup.mesh)
    return sampler.copy_pages.trace(setup, sampler.abstract_cache(setup), command)


def _decode(setup: sampler.Setup, slots: int) -> Traced:
    """Returns `decode` for a bucket of slots."""
    command = _by_rows(commands.empty_decode(setup.shapes, slots), setup.mesh)
    return sampler.decode.trace(setup, setup.weights, sampler.abstract_cache(setup), command)


def _batch(spec: EngineSpec, length: int) -> Batch:
    batch, model = empty_batch(1, length), spec.learner.model
    if spec.sampler.records_routes:
        width = model.layers * model.experts_per_token
        batch = batch._replace(routes=np.zeros((1, length, width), np.uint8))
    return _by_rows(batch, spec.learner.mesh)


def _by_rows(arrays: Any, mesh: Mesh) -> Any:
    """Returns the arrays' shapes on the devices, with a row on each batch shard."""
    rows, sharding = meshes.batch_shards(mesh), meshes.batch_sharding(mesh)
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype, sharding=sharding), arrays
    )
