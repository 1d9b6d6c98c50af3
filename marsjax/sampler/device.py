"""The sampler's state on the devices. Every host must make the same calls in the same order."""

from typing import Any

import jax

from marsjax import mesh as meshes
from marsjax.models.decoder import SplitWeights
from marsjax.sampler import programs
from marsjax.sampler.commands import CopyCommand, DecodeCommand, PrefillCommand


class SamplerDevice:
    def __init__(self, setup: programs.Setup) -> None:
        self.setup = setup
        self._weights: SplitWeights | None = None
        self._cache: programs.Cache | None = None

    def load(self, weights: SplitWeights) -> None:
        """Takes weights, stacked or split, into the sampler's form, and starts an empty cache."""
        self.unload()
        # Those that already suit are shared, not copied. The rest are finished first, since
        # their temporaries need the memory that the cache will take.
        wanted = self.setup.weights
        unsuited = {name: w for name, w in weights.items() if not _suits(w, wanted[name])}
        copies = programs.sampling_weights(self.setup, unsuited) if unsuited else {}
        self._weights = jax.block_until_ready(weights | copies)
        self._cache = programs.empty_cache(self.setup)

    def unload(self) -> None:
        """Gives the memory back, for an update."""
        self._weights = self._cache = None

    def prefill(self, command: PrefillCommand) -> None:
        self._cache = programs.prefill(self.setup, self._weights, self._cache, self._put(command))

    def wait(self) -> None:
        jax.block_until_ready(self._cache)

    def copy_pages(self, command: CopyCommand) -> None:
        self._cache = programs.copy_pages(self.setup, self._cache, self._put(command))

    def decode(self, command: DecodeCommand) -> programs.Decoded:
        """Returns at once, with arrays that are still being computed."""
        self._cache, out = programs.decode(
            self.setup, self._weights, self._cache, self._put(command)
        )
        return out

    def _put(self, command: Any) -> Any:
        return meshes.put_batch(command, self.setup.mesh)


def _suits(array: Any, wanted: Any) -> bool:
    if isinstance(wanted, tuple):
        return isinstance(array, tuple)  # only weights of the right type and layout are ever split
    same_places = array.sharding.is_equivalent_to(wanted.sharding, array.ndim)
    return same_places and array.dtype == wanted.dtype
