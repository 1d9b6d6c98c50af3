"""Checks and times marsjax on whatever devices JAX finds, with random weights and no network.

    python benchmarks/accelerator.py [--size small] [--mesh fsdp=-1]

Every kernel is held against its reference, and the real sampler and learner take a few updates.
It exits 1 if a check fails. The last line is JSON.
"""

import argparse
import dataclasses
import functools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from marsjax import environment

environment.prepare()

import jax
import jax.numpy as jnp
import numpy as np
from marsjax.run.chips import TPUS

from benchmarks import kernel_checks
from marsjax import mesh as meshes
from marsjax.kernels.logprobs import choose_kernel, token_logprobs
from marsjax.learner.device import LearnerDevice
from marsjax.learner.learner import Learner
from marsjax.models.config import parse_config
from marsjax.models.decoder import Weights
from marsjax.models.source import Outline
from marsjax.records import Reply, Request, Sample
from marsjax.run import estimates
from marsjax.run.blueprint import Blueprint
from marsjax.run.config import TrainConfig
from marsjax.run.memory import abstract_weights
from marsjax.run.train import train_flags
from marsjax.sampler.device import SamplerDevice
from marsjax.sampler.sampler import Sampler

GROUP_SIZE, UPDATES = 8, 3
PUBLISHED_GPU_FLOPS = {"H100 80GB HBM3": 989e12, "H200": 989e12, "A100": 312e12}


@dataclasses.dataclass(frozen=True)
class Size:
    layers: int
    hidden: int
    heads: int
    vocab: int
    groups: int
    """On each replica."""
    prompt: int
    reply: int
    loss_tokens: int
    matrix: int
    bytes_read: int


SIZES = {
    "full": Size(28, 1024, 16, 151_936, 8, 512, 448, 4096, 8192, 2**32),  # the shape of Qwen3-0.6B
    "small": Size(2, 128, 2, 4096, 2, 64, 24, 256, 1024, 2**28),
}


def best_seconds(function: Callable[..., Any], *arguments: Any) -> float:
    times = []
    for _ in range(4):  # the first compiles
        started = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        times.append(time.perf_counter() - started)
    return min(times[1:])


def measure_device(size: Size, dtype: Any) -> dict[str, float]:
    """One device's rates at a large matrix product, and at reading memory."""
    square = jax.random.normal(jax.random.key(0), (size.matrix, size.matrix), dtype)
    long = jnp.ones((size.bytes_read // 2**14, 2**12), jnp.float32)
    return {
        "flops": 2 * size.matrix**3 / best_seconds(jax.jit(jnp.matmul), square, square),
        "bandwidth": long.nbytes / best_seconds(jax.jit(jnp.sum), long),
    }


def measure_loss(size: Size, dtype: Any) -> dict[str, dict[str, float]]:
    mesh, rng = meshes.make_mesh({}, jax.local_devices()[:1]), np.random.default_rng(0)
    shape = 1, size.loss_tokens
    hidden = jnp.asarray(rng.standard_normal((*shape, size.hidden), np.float32), dtype)
    matrix = 0.02 * jax.random.normal(jax.random.key(0), (size.vocab, size.hidden), dtype)
    columns = rng.integers(size.vocab, size=shape), np.ones(shape), np.ones(shape, bool)

    def measure(backend: str) -> dict[str, float]:
        kernel = choose_kernel(backend, mesh, size.hidden, dtype)

        def loss(hidden: Any, matrix: Any, *columns: Any) -> jax.Array:
            return token_logprobs(hidden, matrix, *columns, size.vocab, kernel)[0].sum()  # type: ignore[call-arg]

        arguments = hidden, matrix, *jax.device_put(columns)
        program: Any = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*arguments).compile()
        return {
            "ms": 1000 * best_seconds(program, *arguments),
            "temporaries_mib": program.memory_analysis().temp_size_in_bytes / 2**20,
        }

    return {"fused": measure("auto"), "plain": measure("reference")}


def plan_run(size: Size, mesh: str) -> tuple[TrainConfig, Blueprint]:
    raw = {
        "model_type": "qwen3",
        "vocab_size": size.vocab,
        "hidden_size": size.hidden,
        "intermediate_size": 3 * size.hidden,
        "num_hidden_layers": size.layers,
        "num_attention_heads": size.heads,
        "num_key_value_heads": size.heads // 2,
        "tie_word_embeddings": True,
    }
    flags = (
        f"--system=single --model=random --mesh={mesh} --slots={size.groups * GROUP_SIZE} "
        f"--solver_max_prompt_tokens={size.prompt} --solver_max_tokens={size.reply} "
        f"--row_lengths={size.prompt + GROUP_SIZE * size.reply} --prefill_tokens={2 * size.prompt} "
        "--decode_steps=8 --page_size=32"
    )
    config = TrainConfig(**train_flags(flags.split()).build())
    never_ends = Outline(parse_config(raw), size.vocab, frozenset({-1}))
    return config, Blueprint.of(config, never_ends, jax.devices())


def random_weights(blueprint: Blueprint) -> Weights:
    like = abstract_weights(blueprint.learner.model, blueprint.learner.mesh, meshes.LEARNER_LAYOUT)

    @functools.partial(jax.jit, out_shardings={name: w.sharding for name, w in like.items()})
    def make() -> Weights:
        return {
            name: name.endswith(".scale") + 0.02 * jax.random.normal(jax.random.key(n), w.shape)
            for n, (name, w) in enumerate(like.items())
        }

    return make()


def as_sample(request: Request, reply: Reply, member: int) -> Sample:
    return Sample(
        role=request.role,
        tokens=np.array([*request.prompt, *reply.tokens]),
        sampled=len(request.prompt) + np.arange(len(reply.tokens)),
        logprobs=np.array(reply.logprobs),
        versions=np.array(reply.versions),
        temperatures=np.ones(len(reply.tokens)),
        reward=member % 2,
        advantage=member % 2 * 2 - 1,
    )


def measure_updates(size: Size, config: TrainConfig, blueprint: Blueprint) -> dict[str, float]:
    """The figures of the last update, which compiles nothing."""
    learning = LearnerDevice(blueprint.learner, random_weights(blueprint))
    sampling, rng = SamplerDevice(blueprint.sampler), np.random.default_rng(0)
    learner = Learner(learning, config.learner, blueprint.row_lengths)
    for version in range(UPDATES):
        sampling.load(learning.state.weights)
        sampler, requests = Sampler(sampling, str, version), {}
        for n in range(size.groups * blueprint.sampler.shapes.replicas):
            prompt = tuple(rng.integers(size.vocab, size=size.prompt).tolist())
            requests[n, 0] = Request((n, 0), "solver", prompt, GROUP_SIZE, n, size.reply)
            sampler.submit(requests[n, 0])
        replies = dict(sampler.step())  # the prefill, and a first chunk
        before, started = sampler.counts.copy(), time.perf_counter()
        while not sampler.idle:
            replies |= sampler.step()
        decoding, counts = time.perf_counter() - started, sampler.counts - before
        sampling.unload()
        groups = [
            [as_sample(requests[key], reply, member) for member, reply in enumerate(group)]
            for key, group in replies.items()
        ]
        started = time.perf_counter()
        metrics = learner.update(groups, version, 1e-5)
        updating = time.perf_counter() - started

    lengths = [estimates.Lengths(size.prompt, [size.reply] * GROUP_SIZE)] * len(groups)
    cached = size.groups * GROUP_SIZE * (size.prompt + size.reply / 2)
    step_bytes = blueprint.resident.sampler_weights + cached * blueprint.resident.cache_token
    return {
        "decode_tokens_per_second": counts["decoded_tokens"] / decoding,
        "bytes_per_decoded_token": step_bytes * counts["decode_steps"] / counts["decoded_tokens"],
        "update_seconds": updating,
        "useful_flops": estimates.learner_work(blueprint, lengths).useful_flops,
        **{name: metrics[name] for name in ("logprob_gap", "grad_norm", "nonfinite_steps")},
    }


def published_flops(kind: str) -> float | None:
    gpus = (flops for name, flops in PUBLISHED_GPU_FLOPS.items() if name in kind)
    return TPUS[kind].flops if kind in TPUS else next(gpus, None)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, help="by default full, and small on a CPU")
    parser.add_argument("--mesh", default="auto")
    options = parser.parse_args()
    if environment.has_tpu():
        jax.distributed.initialize()  # on a slice, every worker does all of this in step
    device = jax.devices()[0]
    size = SIZES[options.size or ("small" if device.platform == "cpu" else "full")]
    config, blueprint = plan_run(size, options.mesh)
    dtype = blueprint.learner.dtype
    print(blueprint.describe(), flush=True)

    bound = 1e-4 if dtype == jnp.float32 else 3e-2
    errors = {name: check(dtype) for name, check in kernel_checks.CHECKS.items()}
    for name, error in errors.items():
        print(f"{name:17}{'ok' if error <= bound else 'WRONG':6}relative error {error:.1e}")
    rates, loss = measure_device(size, dtype), measure_loss(size, dtype)
    for name, row in loss.items():
        print(f"{name} loss       {row['ms']:.1f} ms, {row['temporaries_mib']:.0f} MiB temporaries")

    run = measure_updates(size, config, blueprint)
    agrees = run["logprob_gap"] <= bound and run["grad_norm"] > 0 and not run["nonfinite_steps"]
    print(f"updates          {'ok' if agrees else 'WRONG':6}logprob_gap {run['logprob_gap']:.1e}")
    floor = rates["bandwidth"] / run["bytes_per_decoded_token"]
    print(
        f"decode           {run['decode_tokens_per_second']:,.0f} tokens/s; the measured "
        f"{rates['bandwidth'] / 1e9:,.0f} GB/s would allow {floor:,.0f}"
    )
    peak = published_flops(device.device_kind)
    mfu = (
        run["useful_flops"] / run["update_seconds"] / jax.device_count() / (peak or rates["flops"])
    )
    print(
        f"update           {run['update_seconds']:.2f} s, MFU {mfu:.1%} of the "
        f"{'published' if peak else 'measured'} {(peak or rates['flops']) / 1e12:.2f} TFLOP/s"
    )
    passed = agrees and all(error <= bound for error in errors.values())
    figures = {"errors": errors, "loss": loss, **rates, **run, "decode_floor": floor, "mfu": mfu}
    print(json.dumps({"device": device.device_kind, "passed": passed, **figures}))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
