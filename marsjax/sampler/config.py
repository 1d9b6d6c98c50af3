"""The sampler's settings, and the fixed shapes that follow from them."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from marsjax.errors import require
from marsjax.kernels.paged_attention import BACKENDS
from marsjax.options import Options, Trait, flag

_BUCKETS = 4


@dataclasses.dataclass(frozen=True)
class SamplerConfig(Options):
    slots: int = flag(
        64, "Replies that each replica decodes at once.", Trait.CHANGES_NO_SCORE, minimum=1
    )
    decode_steps: int = flag(
        16, "Tokens decoded between two visits to the host.", Trait.CHANGES_NO_SCORE, minimum=1
    )
    prefill_tokens: int = flag(
        1024, "Most prompt tokens a replica takes in one call.", Trait.CHANGES_NO_SCORE, minimum=1
    )
    page_size: int = flag(
        16, "Tokens in a page of the KV cache.", Trait.CHANGES_NO_SCORE, minimum=1
    )
    cache_tokens: int = flag(
        0,
        "Tokens in each replica's KV cache; 0 sizes it from the slots and the memory.",
        Trait.CHANGES_NO_SCORE | Trait.NOT_INHERITED,
        minimum=0,
    )
    paged_backend: str = flag(
        "auto",
        "The sampler's attention.",
        Trait.CHANGES_NO_SCORE | Trait.NOT_INHERITED,
        choices=BACKENDS,
    )
    kv_cache_dtype: str = flag(
        "auto",
        "auto is --dtype. float8 halves bfloat16's bytes, and makes --importance_cap 2 by default.",
        Trait.NOT_INHERITED | Trait.ADDED_LATER,
        choices=("auto", "float8"),
    )

    def cache_dtype(self, compute_dtype: DTypeLike) -> np.dtype:
        return jnp.dtype(jnp.float8_e4m3fn if self.kv_cache_dtype == "float8" else compute_dtype)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


@dataclasses.dataclass(frozen=True)
class Shapes:
    """Every size is for one replica."""

    replicas: int
    page_size: int
    pages: int
    """Usable pages, numbered from 1. In a command, page 0 marks padding."""
    pages_per_sequence: int
    decode_steps: int
    slot_buckets: tuple[int, ...]
    prefill_buckets: tuple[int, ...]

    @property
    def slots(self) -> int:
        """Of all replicas together."""
        return self.replicas * self.slot_buckets[-1]


def plan_shapes(config: SamplerConfig, replicas: int, longest: int, affordable: int) -> Shapes:
    """For sequences of up to `longest` tokens, where memory holds about `affordable`."""
    require(
        not 0 < config.cache_tokens < longest,
        f"--cache_tokens={config.cache_tokens} cannot hold a prompt and reply of {longest} tokens",
    )
    per_sequence = config.pages_for(longest)
    wanted = config.slots * per_sequence * config.page_size
    tokens = config.cache_tokens or max(longest, min(wanted, affordable))
    return Shapes(
        replicas=replicas,
        page_size=config.page_size,
        pages=config.pages_for(tokens) + 1,  # a lone sequence may copy from one more
        pages_per_sequence=per_sequence,
        decode_steps=config.decode_steps,
        slot_buckets=_halvings(config.slots, smallest=8),
        prefill_buckets=_halvings(config.prefill_tokens, smallest=32),
    )


def _halvings(size: int, smallest: int) -> tuple[int, ...]:
    return (*(size >> n for n in range(_BUCKETS - 1, 0, -1) if size >> n >= smallest), size)
