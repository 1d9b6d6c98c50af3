"""Compiles a run's programs for devices that are not there, and measures each one."""

import concurrent.futures
import os
import re
from typing import Any

import jax
from tqdm import tqdm

from marsjax import mesh as meshes
from marsjax.agents.system import System
from marsjax.engine.spec import EngineSpec
from marsjax.errors import MarsjaxError
from marsjax.planning import gpu_targets, hlo, tpu_targets, traffic
from marsjax.planning.tracing import trace_programs

_GIB = 2**30
_SHORTER_ROWS = (
    "shorten the longest of --row_lengths (and the roles' limits with it), keep --remat on, "
    "raise --mesh's tensor axis, or use more chips"
)
_SMALLER_CACHE = "lower --cache_tokens, --slots or --prefill_tokens, or raise --mesh's tensor axis"
ADVICE = {
    **dict.fromkeys(("gradient", "score"), _SHORTER_ROWS),
    **dict.fromkeys(("prefill", "copy", "decode"), _SMALLER_CACHE),
    **dict.fromkeys(("step", "refresh"), "use more chips, or raise --mesh's tensor or expert axis"),
}
"""What to change when a program does not fit, by the program's name."""


def compile_only_devices(topology: str) -> list[jax.Device]:
    """Returns the devices of a `--topology`, which can be compiled for and not run on."""
    if gpu_targets.names_gpus(topology):
        return gpu_targets.compile_only_gpus(topology)
    return tpu_targets.compile_only_tpus(topology)


def compile_programs(
    spec: EngineSpec, system: System, mini_batches: int
) -> dict[str, dict[str, Any]]:
    """Returns each program's figures, by its name."""
    traced = trace_programs(spec, mini_batches)
    on_gpu = meshes.platform(spec.learner.mesh) == "gpu"
    loads = traffic.typical_loads(spec, system) if on_gpu else {}
    options = gpu_targets.COMPILER_OPTIONS if on_gpu else None
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as threads:
        jobs = {
            name: threads.submit(each.lower().compile, options) for name, each in traced.items()
        }
        bar = tqdm(jobs.items(), "compiling", leave=False, disable=None)
        return {name: _measure(name, job, spec, loads.get(name)) for name, job in bar}


def _measure(
    name: str, job: concurrent.futures.Future[Any], spec: EngineSpec, load: traffic.Load | None
) -> dict[str, Any]:
    """Returns a program's memory and kernels and, given a GPU's `load`, the bytes that it moves."""
    try:
        compiled = job.result()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        said = " ".join(str(error).split())[:240]
        raise MarsjaxError(f"it does not fit: {ADVICE[name]}. Of {name}: {said}") from error
    held, size, text = spec.memory, compiled.memory_analysis(), compiled.as_text()
    # A program's arguments are counted by the compiler. These wait beside it.
    beside = {
        "gradient": held.state - held.gradient,
        "score": held.state,
        "step": held.state - 3 * held.gradient + held.frozen,
        "refresh": held.state - held.gradient + held.frozen,
        "copy": held.state + held.sampler_weights,
    }.get(name, held.state)
    if name == "prefill":  # it needs no output matrix, and is not handed what it does not use
        model = spec.sampler.model
        matrix = model.vocab_size * model.hidden_size * spec.sampler.dtype.itemsize
        if not model.tied:
            beside += matrix // spec.sampler.mesh.shape["tensor"]
    new = size.output_size_in_bytes - size.alias_size_in_bytes + size.generated_code_size_in_bytes
    gathers = re.findall(r"= \(?(?:\w+\[[\d,]*\]\S*,? ?)+\)? all-gather(?:-start)?\(", text)
    shapes = re.findall(r"\w\[([\d,]+)\]", " ".join(gathers))
    kernels = re.findall(r"%([a-z_-]+?)[._\d]* = .*custom_call_target=\"tpu_custom_call\"", text)
    moved = {}
    if load is not None:
        module = hlo.Module(text)
        kernels = [each.mosaic_kernel for each in module.instructions() if each.mosaic_kernel]
        moved = {"moved_gib": load.bytes_moved(module) / _GIB, "least_moved_gib": load.least / _GIB}
    return {
        **moved,
        "peak_gib": (beside + size.argument_size_in_bytes + new + size.temp_size_in_bytes) / _GIB,
        "temporaries_gib": size.temp_size_in_bytes / _GIB,
        "kernels": sorted(set(kernels)),
        "gathered_shapes": sorted({tuple(map(int, shape.split(","))) for shape in shapes}),
    }
