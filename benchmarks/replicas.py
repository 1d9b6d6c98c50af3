"""How evenly the scheduler loads its replicas, with each recipe's shapes and invented lengths.

    python benchmarks/replicas.py [--only gpu] [--seed 0] [--resolution 256] [--uniform]

It drives the real scheduler with no arrays and no network. Prompts and replies are log-normal, with
a median of a quarter of the role's limit and a sigma of 1, cut at that limit. Every group trains.

"Busiest over mean" is the KV that each decode step's busiest replica reads, summed over the steps,
over the same sum for the mean replica. It is given both ways: with a group's shared prompt read
once, as the XLA and Hopper kernels do, and read for each reply, as the TPU kernel does. The other
columns are for the machine's own kernel. Seconds are at peak rates. The last line is JSON.
"""

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from marsjax import environment

environment.prepare()

from marsjax.agents.system import roles_of
from marsjax.commands.config import TrainConfig
from marsjax.commands.parsing import training_flags
from marsjax.hardware import CHIPS, H100, TPUS
from marsjax.mesh import BATCH, parse_mesh
from marsjax.models.config import ModelConfig, parse_config
from marsjax.models.decoder import weight_shapes
from marsjax.planning import estimates, simulation, workloads
from marsjax.sampler.config import plan_shapes


class Case(NamedTuple):
    """A recipe on a machine."""

    flags: list[str]
    device_kind: str
    devices: int
    cache_tokens: int
    """The tokens of KV cache that one replica's memory affords."""


# A TPU's cache is from docs/performance.md. A card's is what the state and the weights leave.
CASES = {
    "gpu, h100:8": Case(["--flagfile=gpu"], H100, 8, 600_000),
    "marsrl_4b, h100:8": Case(["--flagfile=marsrl_4b"], H100, 8, 1_800_000),
    "marsrl_4b, h100:8, --mesh=auto": Case(
        ["--flagfile=marsrl_4b", "--mesh=auto"], H100, 8, 410_000
    ),
    "marsrl_4b, v4-32": Case(["--flagfile=marsrl_4b"], "TPU v4", 16, 28 * 24_576),
    "marsrl_4b, v6e-16": Case(["--flagfile=marsrl_4b"], "TPU v6 lite", 16, 29 * 24_576),
    "mars_8b, v6e-32": Case(["--flagfile=mars_8b"], "TPU v6 lite", 32, 43 * 31_744),
    "marsrl_30b, v5p-128": Case(["--flagfile=marsrl_30b"], "TPU v5p", 64, 16 * 98_304),
}
BFLOAT16_BYTES = 2


def qwen3(hidden: int, mlp: int, layers: int, heads: int, **others: Any) -> ModelConfig:
    """Returns the shape of a Qwen3 model, so that no file has to be fetched."""
    config = {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
    }
    return parse_config(config | others)


MODELS = {
    "Qwen/Qwen3-1.7B": qwen3(2048, 6144, 28, 16, tie_word_embeddings=True),
    "Qwen/Qwen3-4B": qwen3(2560, 9728, 36, 32, tie_word_embeddings=True),
    "Qwen/Qwen3-8B": qwen3(4096, 12288, 36, 32),
    "Qwen/Qwen3-30B-A3B-Thinking-2507": qwen3(
        2048,
        6144,
        48,
        32,
        model_type="qwen3_moe",
        num_key_value_heads=4,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    ),
}


def measure(
    case: Case,
    shares_reads: bool,
    resolution: int,
    seed: int = 0,
    draw: workloads.DrawLength = workloads.log_normal,
) -> dict[str, float]:
    """Returns the figures of one case in the steady state, under one kind of kernel."""
    config = TrainConfig(**training_flags(case.flags).build())
    model = MODELS[config.run.model]
    mesh = parse_mesh(config.devices.mesh, case.devices, model.axis_sizes)
    replicas = math.prod(mesh[axis] for axis in BATCH)
    shapes = plan_shapes(config.sampler, replicas, config.max_sequence_tokens, case.cache_tokens)
    costs = _costs(model, case, mesh, shares_reads)
    work, _ = simulation.steady_state(
        simulation.Simulation(shapes, costs, resolution),
        workloads.training_tasks(config.system, draw, seed),
        config.pipeline.for_replicas(replicas),
        longest_reply=max(role.max_tokens for role in roles_of(config.system)),
    )
    millions = work.decoded_tokens / 1e6
    return {
        "replicas": replicas,
        "busiest_over_mean": work.busiest_reads / work.mean_reads,
        "slot_occupancy": work.decoded_tokens / (work.decode_steps * shapes.slots),
        "seconds_per_million_tokens": estimates.seconds_of(work, costs).total / millions,
        "of_which_prefill_again": work.busiest_prefill_again_seconds / millions,
    }


def _costs(
    model: ModelConfig, case: Case, mesh: dict[str, int], shares_reads: bool
) -> simulation.Costs:
    """Returns one replica's costs on the case's chip, with bfloat16 weights and cache."""
    weights = 0.0
    for shape in weight_shapes(model).values():
        of_experts = len(shape) == 4
        weights += math.prod(shape) / (mesh["expert"] if of_experts else 1)
    cache_token = 2 * model.layers * model.kv_heads * model.head_dim
    on_device = BFLOAT16_BYTES / mesh["tensor"]
    chip = CHIPS[case.device_kind]
    return estimates.replica_costs(
        model, chip, mesh, weights * on_device, cache_token * on_device, shares_reads
    )


def main() -> None:
    """Prints a line for each case, and then all the figures as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="Run the cases whose names contain this.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--resolution", type=int, default=256, help="Most simulated tokens in a sequence."
    )
    parser.add_argument(
        "--uniform", action="store_true", help="Lengths as `marsjax plan` has them."
    )
    options = parser.parse_args()
    names = [name for name in CASES if options.only in name]
    if not names:
        parser.error(f"--only={options.only} matches none of: {'; '.join(CASES)}")
    draw = workloads.uniform if options.uniform else workloads.log_normal
    print(f"{'':41}{'busiest over mean':^22}{'':10}{'seconds a million tokens':>26}")
    print(f"{'':32} replicas  prompt once  for each  occupancy     all  prefilled again")
    results = {}
    for name in names:
        case = CASES[name]
        once = measure(case, True, options.resolution, options.seed, draw)
        each = measure(case, False, options.resolution, options.seed, draw)
        own = each if case.device_kind in TPUS else once
        results[name] = {"prompt_read_once": once, "prompt_read_for_each": each}
        print(
            f"{name:32}{own['replicas']:9}{once['busiest_over_mean']:13.3f}"
            f"{each['busiest_over_mean']:10.3f}{own['slot_occupancy']:11.0%}"
            f"{own['seconds_per_million_tokens']:8.1f}{own['of_which_prefill_again']:17.2f}",
            flush=True,
        )
    print(json.dumps(results))


if __name__ == "__main__":
    main()
