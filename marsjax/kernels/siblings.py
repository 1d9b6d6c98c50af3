"""Finds the neighbouring slots whose contexts begin with the same pages, as a group's replies do.

Decoding stacks such siblings' queries in one tile, so that their prompt is read once.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int


class Siblings(NamedTuple):
    """Tiles of neighbouring slots, and the blocks of pages that each tile has in common."""

    first_slot: Int[Array, "tiles"]
    shared_blocks: Int[Array, "tiles"]
    """0 for a tile that is not in use."""
    tile: Int[Array, "slots"]
    """Each slot's tile; out of bounds if it has none."""
    rank: Int[Array, "slots"]
    """Each slot's place in its tile."""

    def blocks_of_slots(self) -> Int[Array, "slots"]:
        """Returns how many of each slot's first blocks its tile reads for it."""
        return self.shared_blocks.at[self.tile].get(mode="fill", fill_value=0)


def find_siblings(
    table: Int[Array, "slots blocks pages_per_block"],
    whole_blocks: Int[Array, "slots"],
    tile_size: int,
    tiles: int,
) -> Siblings:
    """Returns at most `tiles` tiles, each of two to `tile_size` slots.

    Only a slot's first `whole_blocks`, which its query sees all of, can be shared.
    """
    slots = jnp.arange(len(table))
    equal_blocks = jnp.pad((table[1:] == table[:-1]).all(-1), ((0, 0), (0, 1))).argmin(1)
    in_common = jnp.minimum(equal_blocks, jnp.minimum(whole_blocks[1:], whole_blocks[:-1]))
    links = jnp.pad(in_common.clip(0), (2, 1))
    link = links[1:-1]  # the blocks that a slot shares with the one before
    # A weak link, such as a system prompt that two groups have, must not cut either's sharing.
    starts_run = (link == 0) | (link < jnp.maximum(links[:-2], links[2:]))
    rank = (slots - jax.lax.cummax(jnp.where(starts_run, slots, 0))) % tile_size
    leads = (rank == 0) & (jnp.roll(rank, -1) > 0)
    tile = jnp.where(leads | (rank > 0), jnp.cumsum(leads) - 1, tiles)
    follows = (tile == jnp.arange(tiles)[:, None]) & (rank > 0)
    least_link = jnp.where(follows, link, table.shape[1]).min(1)
    shared_blocks = jnp.where(follows.any(1), least_link, 0)
    return Siblings((follows.argmax(1) - 1).clip(0), shared_blocks, tile, rank)
