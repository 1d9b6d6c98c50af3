"""Token masks: the tokens that a grammar allowed at one step of sampling. No JAX.

A mask has a bit for each token of the vocabulary, the lowest bit of a byte first. It is kept
compressed, and the steps that have one mask, as those inside a JSON string do, share one object.
"""

import functools
import zlib

import numpy as np
from jaxtyping import UInt8

Mask = bytes

FREE: Mask = b""
"""The mask of a step at which any token could be drawn."""
FORCED: Mask = b"\0"
"""The mask of a step at which only one token could be drawn. Such a token is not trained."""


@functools.lru_cache(1024)
def mask_of(bits: bytes) -> Mask:
    """Returns the mask that has these bits."""
    return FORCED if int.from_bytes(bits).bit_count() == 1 else zlib.compress(bits, level=1)


def bits_of(mask: Mask) -> UInt8[np.ndarray, "vocab/8"]:
    """Returns the bits of a mask that is neither `FREE` nor `FORCED`."""
    return np.frombuffer(zlib.decompress(mask), np.uint8)


def all_allowed(shape: tuple[int, ...], vocab_size: int) -> UInt8[np.ndarray, "*shape vocab/8"]:
    """Returns an array of masks' bits, each of which allows every token."""
    return np.full((*shape, -(-vocab_size // 8)), 0xFF, np.uint8)
