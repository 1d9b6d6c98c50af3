"""The fused loss as two Pallas TPU kernels.

The forward kernel does one vocabulary-sized matmul. The backward kernel does three: it forms a
tile of logits again and spends it on both gradients. A vocabulary tile's gradient accumulates on
the chip in float32 and is written once; the hidden states' gradient accumulates in HBM.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from marsjax.kernels.logprobs_masks import WORD_BITS, is_allowed
from marsjax.kernels.logprobs_tile import OnlineSoftmax, Shard, Tile, Tiles, Upstream
from marsjax.kernels.tpu import Chip, compiler_params


def choose_tiles(chip: Chip, hidden_size: int, itemsize: int) -> Tiles:
    """Returns the largest tiles whose backward pass fits on the chip.

    The vocabulary tile comes first: HBM traffic per FLOP falls in proportion to it.
    """
    candidates = [(512, 1024), (256, 1024), (256, 512), (256, 256), (128, 256), (128, 128)]
    for tokens, vocab in candidates:
        per_vocab_row = 5 * itemsize + 8  # in and out twice, a masked copy, the sum, a matmul
        per_token = 2 * itemsize + 8  # in twice, the sum, a matmul
        needed = hidden_size * (vocab * per_vocab_row + tokens * per_token) + 24 * tokens * vocab
        if needed <= 0.8 * chip.vmem_bytes:
            break
    return Tiles(tokens, vocab)


def forward(shard: Shard, tiles: Tiles, chip: Chip, interpret: bool) -> OnlineSoftmax:
    """Returns each token's softmax sums over this shard's vocabulary."""
    tokens, width = shard.hidden.shape
    vocab_tiles = pl.cdiv(len(shard.unembedding), tiles.vocab)

    # An idle step names the blocks of the last busy one, so that nothing is copied for it.
    def vocab_block(t: Array, v: Array, sizes: Any) -> tuple[Array, int]:
        return jnp.where(t < sizes[0], v, vocab_tiles - 1), 0

    def token_block(t: Array, sizes: Any) -> Array:
        return jnp.clip(t, 0, jnp.maximum(sizes[0] - 1, 0))

    row = pl.BlockSpec((1, tiles.tokens), lambda t, v, sizes: (0, token_block(t, sizes)))
    masks, mask_specs = _masks(
        shard, tiles, lambda t, v, sizes: (*vocab_block(t, v, sizes), token_block(t, sizes))
    )
    rows = pl.pallas_call(
        functools.partial(_forward_kernel, soft_cap=shard.soft_cap),
        name="fused_logprobs_forward",
        out_shape=[jax.ShapeDtypeStruct((1, tokens), jnp.float32)] * 4,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(tokens // tiles.tokens, vocab_tiles),
            in_specs=[
                pl.BlockSpec((tiles.vocab, width), vocab_block),
                pl.BlockSpec((tiles.tokens, width), lambda t, v, sizes: (token_block(t, sizes), 0)),
                row,
                row,
                *mask_specs,
            ],
            out_specs=[pl.BlockSpec((1, tiles.tokens), lambda t, v, sizes: (0, t))] * 4,
        ),
        compiler_params=compiler_params(chip, ("parallel", "arbitrary")),
        interpret=interpret,
    )(*_operands(shard), *masks)
    return OnlineSoftmax(*rows)


def _forward_kernel(sizes: Any, *refs: Any, soft_cap: float) -> None:
    """Adds one vocabulary tile to the softmax sums of one block of tokens."""
    inputs, softmax = refs[:-4], refs[-4:]
    block, vocab_tile = pl.program_id(0), pl.program_id(1)

    def store(values: OnlineSoftmax) -> None:
        for ref, value in zip(softmax, values, strict=True):
            ref[...] = value

    pl.when(vocab_tile == 0)(lambda: store(OnlineSoftmax.empty(softmax[0].shape[1])))

    @pl.when(block < sizes[0])
    def _() -> None:
        tile = _load_tile(sizes, vocab_tile, soft_cap, *inputs)
        store(tile.fold(OnlineSoftmax(*(ref[...] for ref in softmax))))


def backward(
    shard: Shard, upstream: Upstream, tiles: Tiles, chip: Chip, interpret: bool
) -> tuple[Float[Array, "tokens hidden"], Float[Array, "vocab hidden"]]:
    """Returns this shard's gradients of the hidden states and of the unembedding."""
    tokens, width = shard.hidden.shape
    vocab_tiles = pl.cdiv(len(shard.unembedding), tiles.vocab)
    # Each core takes a run of vocabulary tiles, and sums into its own copy of d_hidden.
    cores = min(chip.cores, vocab_tiles)
    per_core = pl.cdiv(vocab_tiles, cores)

    def token_block(t: Array, sizes: Any) -> Array:
        return jnp.clip(t, 0, jnp.maximum(sizes[0] - 1, 0))

    def vocab_block(core: Array, v: Array) -> tuple[Array, int]:
        return jnp.minimum(core * per_core + v, vocab_tiles - 1), 0

    vocab_rows = pl.BlockSpec((tiles.vocab, width), lambda c, v, t, sizes: vocab_block(c, v))
    masks, mask_specs = _masks(
        shard, tiles, lambda c, v, t, sizes: (*vocab_block(c, v), token_block(t, sizes))
    )
    hidden = pl.BlockSpec((tiles.tokens, width), lambda c, v, t, sizes: (token_block(t, sizes), 0))
    row = pl.BlockSpec((1, tiles.tokens), lambda c, v, t, sizes: (0, token_block(t, sizes)))
    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    d_hidden = jnp.zeros((cores, tokens, width), jnp.float32)
    operands = (*_operands(shard), *masks, *upstream, d_hidden)
    d_hidden, d_unembedding = pl.pallas_call(
        functools.partial(_backward_kernel, vocab_tiles=vocab_tiles, soft_cap=shard.soft_cap),
        name="fused_logprobs_backward",
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (d_hidden, shard.unembedding)],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(cores, per_core, tokens // tiles.tokens),
            in_specs=[vocab_rows, hidden, row, row, *mask_specs, *[row] * 4, in_hbm],
            out_specs=[in_hbm, vocab_rows],
            scratch_shapes=[
                pltpu.VMEM((tiles.tokens, width), jnp.float32),
                pltpu.VMEM((tiles.vocab, width), jnp.float32),
                pltpu.SemaphoreType.DMA(()),
            ],
        ),
        input_output_aliases={len(operands) - 1: 0},
        compiler_params=compiler_params(chip, ("parallel", "arbitrary", "arbitrary")),
        interpret=interpret,
    )(*operands)
    return d_hidden.sum(0), d_unembedding


def _backward_kernel(sizes: Any, *refs: Any, vocab_tiles: int, soft_cap: float) -> None:
    """Adds the terms of one vocabulary tile and one block of tokens to both gradients."""
    inputs, upstream = refs[:-10], refs[-10:-6]
    d_hidden_hbm, d_unembedding, d_hidden_sum, d_unembedding_sum, semaphore = refs[-5:]
    core, block = pl.program_id(0), pl.program_id(2)
    vocab_tile = core * pl.num_programs(1) + pl.program_id(1)
    exists = vocab_tile < vocab_tiles
    size = d_hidden_sum.shape[0]

    @pl.when(block == 0)
    def _() -> None:
        d_unembedding_sum[...] = jnp.zeros_like(d_unembedding_sum)

    @pl.when(exists & (block < sizes[0]))
    def _() -> None:
        # Each copy runs behind a matmul.
        home = d_hidden_hbm.at[core, pl.ds(pl.multiple_of(block * size, size), size)]
        fetch = pltpu.make_async_copy(home, d_hidden_sum, semaphore)
        put_back = pltpu.make_async_copy(d_hidden_sum, home, semaphore)
        fetch.start()
        tile = _load_tile(sizes, vocab_tile, soft_cap, *inputs)
        d_logits = tile.d_logits(Upstream(*(ref[...] for ref in upstream)))
        fetch.wait()
        d_hidden_sum[...] += tile.d_hidden(d_logits)
        put_back.start()
        d_unembedding_sum[...] += tile.d_unembedding(d_logits)
        put_back.wait()

    @pl.when(exists & (block == pl.num_programs(2) - 1))
    def _() -> None:
        d_unembedding[...] = d_unembedding_sum[...].astype(d_unembedding.dtype)


def _load_tile(
    sizes: Any, index: Array, soft_cap: float, unembedding: Any, *per_token: Any
) -> Tile:
    """Returns vocabulary tile `index` from its references, with zeros past the last real row."""
    size = unembedding.shape[0]
    ids = index * size + jax.lax.broadcasted_iota(jnp.int32, (size, 1), 0)
    included = ids < sizes[1]
    # Rows past a ragged edge hold whatever was in memory, and 0 * NaN is NaN.
    rows = jnp.where(included, unembedding[...].astype(jnp.float32), 0.0).astype(unembedding.dtype)
    hidden, labels, inverse_temperature = (ref[...] for ref in per_token[:3])
    for masks in per_token[3:]:
        shape = WORD_BITS, len(hidden)
        words = [jnp.broadcast_to(masks[at : at + 1, :], shape) for at in range(masks.shape[0])]
        included &= is_allowed(jnp.concatenate(words), ids)
    return Tile(rows, ids, included, hidden, labels, inverse_temperature, soft_cap)


def _masks(shard: Shard, tiles: Tiles, block_of: Any) -> tuple[list[Array], list[pl.BlockSpec]]:
    """Returns the masks as [vocabulary tiles, words, tokens] and their blocks, if there are any."""
    if shard.mask_words is None:
        return [], []
    size, tokens = tiles.vocab // WORD_BITS, len(shard.hidden)
    words = jnp.pad(shard.mask_words, [(0, -len(shard.mask_words) % size), (0, 0)])
    return [words.reshape(-1, size, tokens)], [pl.BlockSpec((None, size, tiles.tokens), block_of)]


def _operands(shard: Shard) -> tuple[Array, ...]:
    """Returns the inputs of both kernels. The first, `sizes`, is (busy blocks, vocabulary size)."""
    sizes = jnp.stack([shard.blocks, shard.vocab_size]).astype(jnp.int32)
    return sizes, shard.unembedding, shard.hidden, shard.labels, shard.inverse_temperature
