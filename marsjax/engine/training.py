"""The device side of a run, on every host: a learner and a sampler that take turns with memory."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from etils import epath

from marsjax.commands.config import TrainConfig
from marsjax.engine.hosts import Hosts
from marsjax.engine.spec import Blueprint
from marsjax.learner.device import LearnerDevice
from marsjax.learner.learner import Learner
from marsjax.models.lora import fresh_adapters
from marsjax.models.source import Model
from marsjax.records import Sample
from marsjax.rollout.driver import Pause, no_pause
from marsjax.sampler.device import SamplerDevice
from marsjax.sampler.sampler import Sampler
from marsjax.store.checkpoints import Checkpoints, Checksums, Damaged, checksums_of


class Engine:
    def __init__(
        self,
        config: TrainConfig,
        model: Model,
        blueprint: Blueprint,
        folder: epath.Path,
        hosts: Hosts,
    ) -> None:
        self.checkpoints = Checkpoints(folder / "checkpoints", config.checkpoints)
        self._hosts = hosts
        like = blueprint.learner.weights
        weights = model.files.load(like) | fresh_adapters(like, config.run.seed)
        self.learning = LearnerDevice(blueprint.learner, weights)
        checksums_of(self.learning.state)  # compiled now, so that the first save need not wait
        self.sampling = SamplerDevice(blueprint.sampler)
        self._learner = Learner(self.learning, config.learner, blueprint.row_lengths)
        # These are all the calls that touch a device.
        hosts.mirror(self.sampling, *SamplerDevice.COMMANDS)
        hosts.mirror(self.learning, "score", "add_gradient", "take_step")
        hosts.mirror(self, "refresh_sampler", "free_sampler", "save_state", "restore_state")

    def sampler(self, detokenize: Callable[[list[int]], str], version: int) -> Sampler:
        return Sampler(self.sampling, detokenize, version)

    def refresh_sampler(self) -> None:
        """Gives the sampler the learner's present weights, and an empty cache."""
        self.sampling.load(self.learning.weights_for_sampling())

    def free_sampler(self) -> None:
        self.sampling.unload()

    def update(
        self,
        groups: Sequence[Sequence[Sample]],
        flat: Mapping[str, int],
        version: int,
        rate: float,
        pause: Pause = no_pause,
    ) -> dict[str, Any]:
        self.free_sampler()
        metrics = self._learner.update(groups, version, rate, flat, pause)
        self.refresh_sampler()
        return metrics

    def save_state(self, step: int) -> Checksums:
        return self.checkpoints.save_state(step, self.learning.state)

    def restore_state(self, step: int, checksums: Checksums) -> str | None:
        """Says what is damaged, if any host finds anything; there is then no state to use."""
        old, problem = self.learning.state, None
        self.learning.state = like = jax.tree.map(_abstract, old)
        for array in jax.tree.leaves(old):  # the devices need not have room for two states
            if isinstance(array, jax.Array):
                array.delete()
        path = self.checkpoints.path / str(step) / "state"
        try:
            self.learning.state = self.checkpoints.read_state(step, like)
        except Damaged as error:
            problem = str(error)
        if self._hosts.any(problem is not None):
            return problem or f"{path} is damaged (another host cannot read its part)"
        if checksums_of(self.learning.state) != checksums:
            return f"{path} is damaged (its arrays are not those that were saved)"
        return None


def _abstract(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
