"""`marsjax plan`: whether a run fits TPUs or GPUs, by their compiler, on a machine with none."""

import concurrent.futures
import dataclasses
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from tqdm import tqdm

from marsjax import mesh as meshes
from marsjax.agents.system import roles_of
from marsjax.commands.config import TrainConfig, training_flags
from marsjax.data.task_sets import held_out_tasks
from marsjax.engine import memory
from marsjax.engine.compilation import prepare_xla, tune_compiler
from marsjax.engine.spec import Blueprint
from marsjax.errors import MarsjaxError, first_line, require
from marsjax.hardware import CHIPS, Chip
from marsjax.models.source import open_outline
from marsjax.options import Options, option
from marsjax.planning import estimates, gpu_targets, hlo, tpu_targets, traffic, workloads
from marsjax.planning.tracing import trace_programs

_GIB = 2**30
_EVALUATION_TASKS = 256
_SHORTER_ROWS = (
    "shorten the longest of --row_lengths (and the roles' limits with it), keep --remat on, "
    "raise --mesh's tensor axis, or use more chips"
)
_SMALLER_CACHE = "lower --cache_tokens, --slots or --prefill_tokens, or raise --mesh's tensor axis"
_ADVICE = {
    **dict.fromkeys(("gradient", "score"), _SHORTER_ROWS),
    **dict.fromkeys(("prefill", "copy", "decode"), _SMALLER_CACHE),
    **dict.fromkeys(("step", "refresh"), "use more chips, or raise --mesh's tensor or expert axis"),
}


@dataclasses.dataclass(frozen=True)
class Target(Options):
    topology: str = option("", "A TPU slice, as v6e:4x8 or v6e-32, or GPUs, as h100:8.")
    output: str = option("", "Also write the figures to this file, as JSON.")


@dataclasses.dataclass(frozen=True)
class PlanConfig(TrainConfig):
    target: Target


def main(arguments: Sequence[str]) -> None:
    flags = training_flags(arguments, PlanConfig)
    if flags.wants_help:
        print(flags.help())
        return
    config = PlanConfig(**flags.build())
    require(config.target.topology, "plan needs --topology, such as v6e:4x8, v6e-32 or h100:8")
    jax.config.update("jax_platforms", "cpu")
    prepare_xla((), config.pipeline.deterministic)
    devices = compile_only_devices(config.target.topology)
    tune_compiler(devices)
    blueprint = Blueprint.of(config, open_outline(config.run.model), devices)
    chip = CHIPS[devices[0].device_kind]
    print(blueprint.describe(), flush=True)
    figures = {
        "format_version": 1,
        "memory_gib": memory.device_memory(devices) / _GIB,
        **_capacity(blueprint),
        **_estimates(blueprint, config, chip),
        "programs": _compile(blueprint, config),
    }
    print(_report(figures, config))
    if config.target.output:
        try:
            with open(os.path.expanduser(config.target.output), "w") as file:
                json.dump(figures, file, indent=1)
        except OSError as error:
            raise MarsjaxError(f"cannot write --output: {first_line(error)}") from error
    for name, program in figures["programs"].items():
        require(
            program["peak_gib"] <= figures["memory_gib"],
            f"it does not fit: {name} needs {program['peak_gib']:.1f} GiB of a chip's "
            f"{figures['memory_gib']:.1f}; {_ADVICE[name]}",
        )
    print("It fits. Compiled, not run.")


def compile_only_devices(topology: str) -> list[jax.Device]:
    if gpu_targets.names_gpus(topology):
        return gpu_targets.compile_only_gpus(topology)
    return tpu_targets.compile_only_tpus(topology)


def _compile(blueprint: Blueprint, config: TrainConfig) -> dict[str, dict[str, Any]]:
    traced = trace_programs(blueprint, config.learner.mini_batches)
    on_gpu = meshes.platform(blueprint.learner.mesh) == "gpu"
    loads = traffic.typical_loads(blueprint, config.system) if on_gpu else {}
    options = gpu_targets.COMPILER_OPTIONS if on_gpu else None
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as threads:
        jobs = {
            name: threads.submit(each.lower().compile, options) for name, each in traced.items()
        }
        bar = tqdm(jobs.items(), "compiling", leave=False, disable=None)
        return {name: _measure(name, job, blueprint, loads.get(name)) for name, job in bar}


def _measure(
    name: str, job: concurrent.futures.Future[Any], blueprint: Blueprint, load: traffic.Load | None
) -> dict[str, Any]:
    """Returns a program's memory and kernels and, given a GPU's `load`, the bytes that it moves."""
    try:
        compiled = job.result()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        said = " ".join(str(error).split())[:240]
        raise MarsjaxError(f"it does not fit: {_ADVICE[name]}. Of {name}: {said}") from error
    held, size, text = blueprint.resident, compiled.memory_analysis(), compiled.as_text()
    # A program's arguments are counted by the compiler. These wait beside it.
    beside = {
        "gradient": held.state - held.gradient,
        "score": held.state,
        "step": held.state - 3 * held.gradient + held.frozen,
        "refresh": held.state - held.gradient + held.frozen,
        "copy": held.state + held.sampler_weights,
    }.get(name, held.state)
    if name == "prefill":  # it needs no output matrix, and is not handed what it does not use
        model = blueprint.sampler.model
        matrix = model.vocab_size * model.hidden_size * blueprint.sampler.dtype.itemsize
        beside += (not model.tied) * matrix // blueprint.sampler.mesh.shape["tensor"]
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


def _capacity(blueprint: Blueprint) -> dict[str, Any]:
    shapes, held = blueprint.sampler.shapes, blueprint.resident
    return {
        "state_gib": held.state / _GIB,
        "sampler_weights_gib": held.sampler_weights / _GIB,
        "cache_gib": shapes.pages * shapes.page_size * held.cache_token / _GIB,
        "full_length_sequences": shapes.replicas * (shapes.pages // shapes.pages_per_sequence),
        "slots": shapes.slots,
    }


def _estimates(blueprint: Blueprint, config: TrainConfig, chip: Chip) -> dict[str, Any]:
    roles, settings = roles_of(config.system), config.evaluation
    pipeline = config.pipeline.for_replicas(blueprint.sampler.shapes.replicas)
    size, chips = workloads.group_size_of(config.system), blueprint.learner.mesh.size
    groups = estimates.draw_lengths(roles, pipeline.groups_per_update, size)
    work = estimates.learner_work(blueprint, groups)
    tasks = settings.eval_tasks or _EVALUATION_TASKS
    if settings.eval_data:
        held_out = held_out_tasks(config.tasks, settings.eval_data)
        tasks = len(held_out[: settings.eval_tasks or None])
    learning = work.executed_flops / (chip.flops * chips)
    sampling = estimates.update_sampling_floor(blueprint, config.system, pipeline, chip)
    evaluation = estimates.evaluation_sampling_floor(blueprint, config.system, tasks, chip).total
    run_seconds = config.run.steps * (sampling.total + learning)
    run_seconds += _evaluations(config) * evaluation
    return {
        "groups_per_update": pipeline.groups_per_update,
        "group_size": size,
        "executed_attention_flops": work.executed_attention,
        "useful_attention_flops": work.useful_attention,
        "learning_seconds": learning,
        "sampling_seconds": sampling.total,
        "sampling_parts_seconds": sampling._asdict(),
        "evaluation_tasks": tasks,
        "evaluation_seconds": evaluation,
        "run_hours": run_seconds / 3600,
        "chip_hours": chips * run_seconds / 3600,
    }


def _evaluations(config: TrainConfig) -> int:
    """Returns how many times the run evaluates: first, last and every --eval_every updates."""
    steps, settings = config.run.steps, config.evaluation
    periodic = range(0, steps, settings.eval_every) if settings.eval_every else ()
    return len({0, steps, *periodic}) if settings.eval_data else 0


def _table(programs: Mapping[str, Any]) -> str:
    """Returns a line for each program. Only a GPU's have the bytes that they move."""
    columns = {"peak_gib": "peak", "temporaries_gib": "temporaries"}
    if "moved_gib" in programs["decode"]:
        columns |= {"moved_gib": "moved", "least_moved_gib": "least"}
    lines = ["  program " + "".join(f"{title:>13}" for title in columns.values()) + "  kernels"]
    for name, program in programs.items():
        numbers = "".join(f"{program[key]:13.2f}" for key in columns)
        lines.append(f"  {name:8}{numbers}  {', '.join(program['kernels'])}".rstrip())
    if "moved_gib" in columns:
        lines.append("Moved is for one call on a typical input; in decoding, for one token a slot.")
    return "\n".join(lines)


def _report(figures: Mapping[str, Any], config: TrainConfig) -> str:
    parts = figures["sampling_parts_seconds"]
    executed, useful = figures["executed_attention_flops"], figures["useful_attention_flops"]
    return f"""
GiB on each chip, of {figures["memory_gib"]:.1f}. A peak counts all that is resident at once: the \
learner's state ({figures["state_gib"]:.1f}),
and in sampling the sampler's weights ({figures["sampler_weights_gib"]:.1f}) and the cache \
({figures["cache_gib"]:.1f}).
{_table(figures["programs"])}

The cache holds {figures["full_length_sequences"]:,} sequences of {config.longest:,} tokens; \
there are {figures["slots"]:,} slots.

Estimates, for {figures["groups_per_update"]} groups of {figures["group_size"]} whose lengths \
are uniform up to each role's limits,
at peak FLOPs and bandwidth and with no communication:
  attention   {executed:.2e} FLOPs executed for {useful:.2e} useful ({executed / useful:.2f} x)
  update      at least {figures["sampling_seconds"]:,.2f} s of sampling and \
{figures["learning_seconds"]:,.2f} s of learning
  sampling    {parts["decode"]:,.2f} s of decoding, {parts["prefill"]:,.2f} of prefill, \
{parts["prefill_again"]:,.2f} of prefill again
              and {parts["waiting"]:,.2f} waiting for the busiest replica
  evaluation  at least {figures["evaluation_seconds"]:,.2f} s for {figures["evaluation_tasks"]} \
tasks with one reply of each role
  run         at least {figures["run_hours"]:,.1f} hours, or {figures["chip_hours"]:,.1f} \
chip-hours, for {config.run.steps} updates
"""
