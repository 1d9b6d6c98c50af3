"""Compiles a run's programs in parallel, while the devices' memory is still free.

A GPU's autotuner needs that memory, and a device that no other program is using. JAX keeps each
result, and the run's later calls find it there. Every host compiles the same programs in the same
order, since GPUs share the autotuning of a program between hosts.
"""

import dataclasses
import time
from concurrent.futures import Future

from jax.stages import Compiled

from marsjax.core.model.lora import trainable
from marsjax.core.sampler import programs as sampler
from marsjax.devices import mesh as meshes
from marsjax.devices.hosts import any_host
from marsjax.errors import MarsjaxError, first_line, is_out_of_memory
from marsjax.files import console
from marsjax.startup import tracing
from marsjax.startup.compilation import compiling_threads
from marsjax.startup.memory import SPARE_SHARE, device_memory, shard_bytes
from marsjax.startup.spec import EngineSpec

PLATFORMS = ("gpu", "tpu")
"""Where programs are compiled ahead. A CPU gains nothing, and compiles each at its first use."""

SHORTER_ROWS = (
    "shorten the longest of --row_lengths (and the roles' limits with it), keep --remat on, "
    "raise --mesh's tensor axis, or use more devices"
)
"""The advice for a learner's program that does not fit."""
SMALLER_CACHE = (
    "lower --cache_tokens, --slots or --prefill_tokens, raise --mesh's tensor axis, or use more "
    "devices"
)
"""The advice for a sampler's program that does not fit."""


def compile_training(spec: EngineSpec, mini_batches: int) -> EngineSpec:
    """Compiles the learner's and the sampler's programs, and returns the spec that they are for.

    If the compiled gradient has no room to keep attention's output, that spec recomputes it.
    """
    if meshes.platform(spec.learner.mesh) not in PLATFORMS:
        return spec
    started = time.monotonic()
    with compiling_threads() as start:

        def start_learner(spec: EngineSpec) -> list[Future[Compiled]]:
            return [start(each.lower()) for each in tracing.learner_programs(spec, mini_batches)]

        learning = start_learner(spec)
        sampling = [start(each.lower()) for each in tracing.sampler_programs(spec.sampler)]
        converting = []
        if converted := sampler.weights_to_convert(spec.sampler, trainable(spec.learner.weights)):
            converting.append(start(sampler.sampling_weights.lower(spec.sampler, converted)))
        _working_bytes(converting, SMALLER_CACHE)  # it runs before the cache is allocated
        working_bytes = _working_bytes(sampling, SMALLER_CACHE)
        spec = dataclasses.replace(spec, sampler_working_bytes=working_bytes)
        if spec.learner.keeps_attention and any_host(not _fit(learning, spec)):
            console.warn("attention's output does not fit, so --remat computes it again")
            spec = spec.without_kept_attention()
            learning = start_learner(spec)
        _working_bytes(learning, SHORTER_ROWS)
    if not _fit(learning, spec):
        console.warn(f"an update may run out of memory; if it does, {SHORTER_ROWS}")
    count, seconds = len(learning + sampling + converting), time.monotonic() - started
    console.say(f"compiled {count} programs in {seconds:.0f} s")
    return spec


def compile_sampler(setup: sampler.Setup, with_masks: bool = False) -> int:
    """Compiles the sampler's programs, and returns the bytes that they need beside the cache."""
    if meshes.platform(setup.mesh) not in PLATFORMS:
        return 0
    with compiling_threads() as start:
        jobs = [start(each.lower()) for each in tracing.sampler_programs(setup)]
        if not with_masks:
            return _working_bytes(jobs, SMALLER_CACHE)
        jobs += [start(each.lower()) for each in tracing.masked_programs(setup)]
        # One step's logits are still being drawn from while the next ones are allocated.
        logits = sampler.abstract_predicted(setup, setup.shapes.slot_buckets[-1]).logits
        return _working_bytes(jobs, SMALLER_CACHE) + 2 * shard_bytes({"logits": logits})


def _fit(learning: list[Future[Compiled]], spec: EngineSpec) -> bool:
    """Waits for the learner's programs, and returns whether they fit beside the training state."""
    held, limit = spec.memory, device_memory(list(spec.learner.mesh.devices.flat))
    try:
        needed = _working_bytes(learning, SHORTER_ROWS)
    except MarsjaxError:
        return False
    return held.in_update + needed <= (1 - SPARE_SHARE) * limit


def _working_bytes(jobs: list[Future[Compiled]], advice: str) -> int:
    """Waits for programs, and returns the bytes of all their code and the largest temporaries.

    The TPU's compiler refuses a program that does not fit. The error then gives the `advice`.
    """
    code = temporaries = 0
    for job in jobs:
        if (error := job.exception()) and is_out_of_memory(error):
            raise MarsjaxError(f"a program does not fit ({first_line(error)}); {advice}") from error
        sizes = job.result().memory_analysis()
        assert sizes is not None
        code += sizes.generated_code_size_in_bytes
        temporaries = max(temporaries, sizes.temp_size_in_bytes)
    return code + temporaries
