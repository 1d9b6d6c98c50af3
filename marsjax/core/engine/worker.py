"""The state on one host's devices, and the methods that run the jitted programs on it.

The sampler and the learner share the devices and take turns with their memory, like verl's hybrid
engine: the KV cache is freed for an update, and allocated again afterwards. On many hosts, every
worker must make the same calls in the same order, which `proxy.py` ensures.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float, UInt8

from marsjax.core.learner import programs as learner
from marsjax.core.learner.packing import Batch
from marsjax.core.model.decoder import SplitWeights, Weights
from marsjax.core.model.layer_buffers import split_in_place, stack_in_place
from marsjax.core.model.lora import trainable
from marsjax.core.sampler import programs as sampler
from marsjax.core.sampler.commands import CopyCommand, DecodeCommand, PrefillCommand
from marsjax.core.sampler.config import WeightSet
from marsjax.devices import mesh as meshes
from marsjax.devices.hosts import any_host
from marsjax.errors import is_out_of_memory, require
from marsjax.files import console

_SHRINK = 7 / 8
_SPARE_ROW = 1024  # float32 values, which a TPU does not pad


class Worker:
    """Holds the weights, the KV cache, Adam's state and the summed gradient.

    A new worker can only sample, once it is given weights. `start_learning` lets it train too.
    """

    learner_setup: learner.Setup
    state: learner.TrainState

    def __init__(
        self,
        sampler_setup: sampler.Setup,
        working_bytes: int = 0,
        compile_sampler: Callable[[sampler.Setup, bool], int] = lambda setup, with_masks: 0,
    ) -> None:
        """`working_bytes` is what the sampler's programs need on each device beside the cache.

        `compile_sampler` compiles them for a cache of another size, or with those that decode under
        masks, and returns that figure anew.
        """
        self.sampler_setup = sampler_setup
        self._working_bytes = working_bytes
        self._compile_sampler = compile_sampler
        self._sampler_weights: dict[WeightSet, SplitWeights] = {}
        self._initial: SplitWeights = {}  # the trainable weights as they were at step 0
        self._cache: sampler.Cache | None = None
        self._uses_masks = False
        self._awaiting_masks: tuple[DecodeCommand, WeightSet, sampler.Predicted] | None = None

        self.gradient: Weights | None = None
        self.optimizer_steps = 0
        """How many optimiser steps this process has taken. It changes whenever the weights do."""
        self._base: Weights = {}  # the weights under LoRA adapters, which never train
        self._reference: Weights = {}

    @property
    def mesh(self) -> Mesh:
        """The devices of all hosts."""
        return self.sampler_setup.mesh

    @property
    def slots(self) -> int:
        """How many replies all replicas together decode at once."""
        return self.sampler_setup.shapes.slots

    # Sampling.

    def prefill(self, command: PrefillCommand, weight_set: WeightSet) -> None:
        """Starts to write the keys and values of the command's tokens into the cache."""
        weights, command = self._sampler_weights[weight_set], meshes.put_batch(command, self.mesh)
        self._cache = sampler.prefill(self.sampler_setup, weights, self._cache, command)

    def copy_pages(self, command: CopyCommand) -> None:
        """Starts to copy pages within the cache, for sequences that share part of a page."""
        command = meshes.put_batch(command, self.mesh)
        self._cache = sampler.copy_pages(self.sampler_setup, self._cache, command)

    def decode(self, command: DecodeCommand, weight_set: WeightSet) -> sampler.Decoded:
        """Starts to decode a chunk, and returns arrays that are still being computed."""
        weights, command = self._sampler_weights[weight_set], meshes.put_batch(command, self.mesh)
        self._cache, decoded = sampler.decode(self.sampler_setup, weights, self._cache, command)
        return decoded

    def start_masked_decode(self, command: DecodeCommand, weight_set: WeightSet) -> None:
        """Starts to compute the logits of a chunk's first tokens, which `draw_masked` draws."""
        self._predict(meshes.put_batch(command, self.mesh), weight_set)

    def draw_masked(
        self, masks: UInt8[np.ndarray, "replicas slots vocab/8"], goes_on: bool
    ) -> sampler.Decoded:
        """Starts to draw one token for each slot and, if the chunk `goes_on`, to predict the next.

        It returns arrays that are still being computed.
        """
        assert self._awaiting_masks
        (command, weight_set, predicted), self._awaiting_masks = self._awaiting_masks, None
        masks = meshes.put_batch(masks, self.mesh)
        command, drawn = sampler.draw_masked(self.sampler_setup, command, predicted, masks)
        del predicted  # so that the next logits can have its memory
        if goes_on:
            self._predict(command, weight_set)
        return drawn

    def prepare_for_masks(self) -> bool:
        """Compiles the programs that decode under masks, and returns whether the cache was lost.

        Most runs never need them, so they are not compiled at the start.
        """
        was_prepared, self._uses_masks = self._uses_masks, True
        if was_prepared or not self._working_bytes:  # a CPU compiles nothing ahead
            return False
        self.compile_sampler()
        if not self._allocate_cache():
            self._shrink_cache()
        return True

    def _predict(self, command: DecodeCommand, weight_set: WeightSet) -> None:
        weights = self._sampler_weights[weight_set]
        self._cache, predicted = sampler.predict(self.sampler_setup, weights, self._cache, command)
        self._awaiting_masks = command, weight_set, predicted

    def wait(self) -> None:
        """Waits until the devices have finished every command on the cache."""
        jax.block_until_ready(self._cache)

    # Learning.

    def start_learning(self, setup: learner.Setup, weights: Weights) -> None:
        """Takes ownership of the model's weights, and gives them a new optimiser state."""
        trained = trainable(weights)
        self.learner_setup = setup
        self._base = {name: w for name, w in weights.items() if name not in trained}
        moments = learner.zeros_like(setup, trained), learner.zeros_like(setup, trained)
        self.state = learner.TrainState(trained, *moments, self._zero_count())
        self.set_reference()

    def policy_weights(self) -> Weights:
        """Returns the whole policy in the learner's form, with its layers stacked."""
        stack_in_place(self._base)
        return self._base | self.state.weights

    def score(self, batch: Batch, reference: bool = False) -> Float[np.ndarray, "rows targets"]:
        """Returns the targets' log-probs under the policy, or under the KL term's reference."""
        weights = self.policy_weights() | (self._reference if reference else {})
        batch = meshes.put_batch(batch, self.mesh)
        return jax.device_get(learner.score(self.learner_setup, weights, batch))

    def add_gradient(self, batch: Batch, supervised: bool = False) -> learner.Losses:
        """Starts to add a micro-batch's gradient, and returns arrays still being computed."""
        total = self.gradient or learner.zeros_like(self.learner_setup, self.state.weights)
        setup = self.learner_setup.supervised if supervised else self.learner_setup
        weights, batch = self.policy_weights(), meshes.put_batch(batch, self.mesh)
        self.gradient, losses = learner.add_gradient(setup, weights, total, batch)
        return losses

    def take_step(self, rate: float) -> tuple[float, bool]:
        """Takes an optimiser step with the summed gradient, at the learning rate `rate`.

        Returns the gradient's norm, and whether the gradient was finite and therefore applied.
        """
        setup, gradient, self.gradient = self.learner_setup, self.gradient, None
        self.optimizer_steps += 1
        step = learner.step_program(setup)
        self.state, norm, finite = step(setup, self.state, gradient, np.float32(rate))
        # An accelerator needs the room for its cache. On a CPU, freeing it only fragments the heap.
        if meshes.platform(self.mesh) == "cpu":
            self.gradient = learner.zeroed(setup, gradient)
        return float(norm), bool(finite)

    def set_reference(self) -> None:
        """Makes the present weights the KL term's reference, and the weights of frozen roles."""
        self._reference = {}  # frees any earlier copy first
        if self.learner_setup.objective.kl_weight:
            self._reference = learner.frozen_copy(self.learner_setup, self.state.weights)
        if self.sampler_setup.frozen_roles:
            self.set_initial_weights(self.state.weights)

    def end_warm_start(self) -> None:
        """Resets Adam's state, and gives every role a copy of the one adapter that has trained."""
        setup = self.learner_setup
        if setup.model.lora_roles:
            adapters = learner.copy_first_adapter(setup, self.state.weights)
            self.state = self.state._replace(weights=adapters)
        self.state = self.state._replace(
            adam_mean=learner.zeroed(setup, self.state.adam_mean),
            adam_variance=learner.zeroed(setup, self.state.adam_variance),
            adam_count=self._zero_count(),
        )
        self.set_reference()

    def _zero_count(self) -> jax.Array:
        return jax.device_put(np.int32(0), meshes.replicated(self.mesh))

    # Taking turns with the devices' memory.

    def refresh_sampler(self) -> None:
        """Gives the sampler the learner's present weights, and an empty cache."""
        split_in_place(self._base)  # the base changes form, so that the devices hold it only once
        self.load_sampler(self._base | self.state.weights)

    def load_sampler(self, weights: SplitWeights) -> None:
        """Gives the sampler these weights and an empty cache, which shrinks if there is no room."""
        self.free_sampler()
        # Weights already in the sampler's form are shared. The rest are converted before the cache
        # is allocated, because their temporaries need its memory.
        to_convert = sampler.weights_to_convert(self.sampler_setup, weights)
        copies = sampler.sampling_weights(self.sampler_setup, to_convert) if to_convert else {}
        policy = jax.block_until_ready(weights | copies)
        self._sampler_weights = {"policy": policy, "initial": policy | self._initial}
        if not self._allocate_cache():
            self._shrink_cache()

    def set_initial_weights(self, weights: Weights) -> None:
        """Copies trainable weights for frozen roles to sample from, after the next load."""
        self.free_sampler()
        self._initial = {}  # frees any earlier copy first
        self._initial = sampler.sampling_weights(self.sampler_setup, weights)

    def free_sampler(self) -> None:
        """Frees the sampler's weights and cache, to make room for an update."""
        self._sampler_weights, self._cache, self._awaiting_masks = {}, None, None

    def make_room(self) -> bool:
        """Shrinks the cache after a call has run out of memory, and returns whether it could.

        On many hosts it cannot, because the others may still be waiting inside that call.
        """
        if jax.process_count() > 1:
            return False
        self._shrink_cache()
        return True

    def compile_sampler(self) -> None:
        """Compiles the sampler's programs. The compiler needs the memory of the cache."""
        self._free_cache()
        self._working_bytes = self._compile_sampler(self.sampler_setup, self._uses_masks)

    def close(self) -> None:
        """Frees the devices' memory, which a traceback in a notebook would otherwise keep."""
        self.free_sampler()
        self._initial, self._base, self._reference, self.gradient = {}, {}, {}, None
        if hasattr(self, "state"):
            del self.state

    def raise_background_error(self) -> None:
        """Raises the error of any work between calls. A worker that writes checkpoints has some."""

    def _allocate_cache(self) -> bool:
        """Starts an empty cache, and returns whether it leaves the programs room on every host.

        A spare array stands in for the programs' temporaries. A lack of room then shows here, where
        the hosts can still agree on a smaller cache, and not inside a collective.
        """
        is_refused = False
        try:
            self._cache = sampler.empty_cache(self.sampler_setup)
            self.wait()  # JAX may report a failed allocation only to whoever waits for the array
            if rows := self._working_bytes // (4 * _SPARE_ROW):
                everywhere = meshes.replicated(self.mesh)
                jnp.zeros((rows, _SPARE_ROW), jnp.float32, device=everywhere).block_until_ready()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._free_cache()
            is_refused = True
        return not any_host(is_refused)

    def _free_cache(self) -> None:
        """Frees the cache now, even if a failed call's traceback still refers to it."""
        for pool in jax.tree.leaves(self._cache):
            pool.delete()
        self._cache = None

    def _shrink_cache(self) -> None:
        """Replaces the cache with an empty, smaller one that every host has room for."""
        before = shapes = self.sampler_setup.shapes
        while True:
            require(
                shapes.pages > shapes.least_pages,
                "the devices are out of memory, with a cache that holds only one sequence; stop "
                "any other process that uses them, lower --slots, --prefill_tokens or the roles' "
                "limits, or use more devices",
            )
            self._free_cache()
            pages = max(int(_SHRINK * shapes.pages), shapes.least_pages)
            shapes = dataclasses.replace(shapes, pages=pages)
            self.sampler_setup = dataclasses.replace(self.sampler_setup, shapes=shapes)
            if self._allocate_cache():  # only a size that fits is worth compiling for
                self.compile_sampler()
                if self._allocate_cache():
                    break
        old, new = (each.pages * each.page_size for each in (before, shapes))
        console.warn(
            f"the devices ran out of memory, so each replica's cache shrinks from {old:,} to "
            f"{new:,} tokens; --cache_tokens={new - shapes.page_size} starts a run with that size"
        )
