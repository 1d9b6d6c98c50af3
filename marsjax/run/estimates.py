"""Floors on a run's time, from FLOPs and bytes alone. Communication and host work are left out."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from marsjax.kernels.tree_blocks import HIDDEN, block_kinds, whole_blocks
from marsjax.learner.packing import Packed, pack
from marsjax.models.config import ModelConfig
from marsjax.models.decoder import weight_shapes
from marsjax.records import Sample
from marsjax.rollout.turns import Role
from marsjax.run.blueprint import Blueprint
from marsjax.run.chips import Tpu


class Lengths(NamedTuple):
    prompt: int
    replies: list[int]


class LearnerWork(NamedTuple):
    executed_flops: float
    useful_flops: float
    """Without padding, masked scores and rematerialisation."""
    executed_attention: float
    useful_attention: float


def draw_lengths(roles: Sequence[Role], groups: int, group_size: int) -> list[Lengths]:
    """The roles take turns, and each length is uniform up to its limit."""
    rng = np.random.default_rng(0)
    return [
        Lengths(
            int(rng.integers(role.max_prompt_tokens)) + 1,
            (rng.integers(role.max_tokens, size=group_size) + 1).tolist(),
        )
        for role in (roles[n % len(roles)] for n in range(groups))
    ]


def samples_of(lengths: Lengths, rng: np.random.Generator, vocab_size: int) -> list[Sample]:
    """A group of random tokens, with these lengths and unequal rewards."""
    prompt = rng.integers(vocab_size, size=lengths.prompt, dtype=np.int32)
    return [
        Sample(
            role="role",
            tokens=np.concatenate([prompt, rng.integers(vocab_size, size=reply, dtype=np.int32)]),
            sampled=lengths.prompt + np.arange(reply, dtype=np.int32),
            logprobs=np.zeros(reply, np.float16),
            versions=np.zeros(reply, np.int8),
            temperatures=np.ones(reply, np.float16),
            reward=member % 2,
            advantage=member % 2 * 2 - 1,
        )
        for member, reply in enumerate(lengths.replies)
    ]


def learner_work(blueprint: Blueprint, groups: Sequence[Lengths]) -> LearnerWork:
    """Of one update on `groups`, as the real packer lays them out."""
    setup, rng = blueprint.learner, np.random.default_rng(0)
    samples = [s for lengths in groups for s in samples_of(lengths, rng, setup.vocab_size)]
    batches = pack(
        samples, [1] * len(samples), blueprint.row_lengths, blueprint.sampler.shapes.replicas
    )
    pairs = sum(_executed_pairs(blueprint, packed) for packed in batches)
    useful_pairs = sum(_visible_pairs(lengths) for lengths in groups)
    # A reply's last token predicts nothing.
    useful_tokens = sum(each.prompt + sum(each.replies) - len(each.replies) for each in groups)
    tokens = sum(packed.batch.tokens.size for packed in batches)
    per_pair, per_token = attention_flops(setup.model), 2 * active_parameters(setup.model)
    loss = 2 * setup.vocab_size * setup.model.hidden_size * sum(len(s.sampled) for s in samples)
    # Splash forms the scores again in each of its two backward kernels: 9 products, not 6.
    attention_passes = (4.5 if setup.attention.backend != "xla" else 3.5) + setup.remat
    executed, useful = attention_passes * per_pair * pairs, 3 * per_pair * useful_pairs
    passes = 2 if setup.model.lora_rank else 3  # a frozen matrix needs no gradient
    return LearnerWork(
        executed_flops=(passes + setup.remat) * per_token * tokens + executed + 4 * loss,
        useful_flops=passes * (per_token * useful_tokens + loss) + useful,
        executed_attention=executed,
        useful_attention=useful,
    )


def sampling_seconds(blueprint: Blueprint, groups: Sequence[Lengths], chip: Tpu) -> float:
    """Prefill at the peak FLOP rate, and decoding at the peak bandwidth with full slots."""
    model, shapes, resident = blueprint.sampler.model, blueprint.sampler.shapes, blueprint.resident
    prefill = sum(
        2 * active_parameters(model) * g.prompt + attention_flops(model) * g.prompt**2 / 2
        for g in groups
    )
    replies = [(g.prompt, reply) for g in groups for reply in g.replies]
    read = sum(reply * (prompt + reply / 2) for prompt, reply in replies) / shapes.replicas
    decoded = sum(reply for _, reply in replies) / shapes.replicas
    steps = max(decoded / shapes.slot_buckets[-1], *(reply for _, reply in replies))
    weights = resident.sampler_weights * _share_read(model, decoded / steps)
    decode = (steps * weights + read * resident.cache_token) / chip.bandwidth
    return prefill / (chip.flops * blueprint.sampler.mesh.size) + decode


def active_parameters(model: ModelConfig) -> float:
    """In the layers, for one token."""
    return sum(_parameters(model, model.experts_per_token / (model.experts or 1), "layers."))


def attention_flops(model: ModelConfig) -> int:
    """Forward, for one query and one key, in all layers."""
    return 4 * model.layers * model.heads * model.head_dim


def _parameters(model: ModelConfig, expert_share: float, prefix: str = "") -> list[float]:
    return [
        math.prod(shape) * (expert_share if len(shape) == 4 else 1)
        for name, shape in weight_shapes(model).items()
        if name.startswith(prefix) and (name != "embedding" or model.tied)
    ]


def _share_read(model: ModelConfig, tokens: float) -> float:
    """Of the weights, by a decode step of this many tokens, each routed at random."""
    touched = 1 - (1 - model.experts_per_token / (model.experts or 1)) ** max(tokens, 1)
    return sum(_parameters(model, touched)) / sum(map(math.prod, weight_shapes(model).values()))


def _visible_pairs(lengths: Lengths) -> float:
    prompt = lengths.prompt
    return prompt**2 / 2 + sum(reply * (prompt + reply / 2) for reply in lengths.replies)


def _executed_pairs(blueprint: Blueprint, packed: Packed) -> int:
    rows = packed.batch.subtree_end
    block = blueprint.learner.attention.block_for(rows.shape[1])
    kinds = (block_kinds(whole_blocks(jnp.asarray(row), block)) for row in rows)
    return block**2 * sum(int((each != HIDDEN).sum()) for each in kinds)
