"""The device side of a run, on every host: a learner and a sampler that take turns with memory."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etils import epath

from marsjax import mesh as meshes
from marsjax.learner.device import LearnerDevice
from marsjax.learner.learner import Learner
from marsjax.models.decoder import weight_shardings
from marsjax.models.source import Model
from marsjax.records import Sample
from marsjax.run.blueprint import Blueprint
from marsjax.run.checkpoints import Checkpoints
from marsjax.run.config import TrainConfig
from marsjax.run.hosts import Hosts
from marsjax.sampler.device import SamplerDevice
from marsjax.sampler.sampler import Sampler


class Engine:
    def __init__(
        self,
        config: TrainConfig,
        model: Model,
        blueprint: Blueprint,
        folder: epath.Path,
        hosts: Hosts,
    ) -> None:
        self.checkpoints = Checkpoints(folder / "checkpoints", config.run.keep_checkpoints)
        shardings = weight_shardings(model.config, blueprint.learner.mesh, meshes.LEARNER_LAYOUT)
        self.learning = LearnerDevice(blueprint.learner, model.files.load(shardings))
        self.sampling = SamplerDevice(blueprint.sampler)
        self._learner = Learner(self.learning, config.learner, blueprint.row_lengths)
        # These are all the calls that touch a device.
        hosts.mirror(self.sampling, "prefill", "copy_pages", "decode")
        hosts.mirror(self.learning, "score", "add_gradient", "take_step")
        hosts.mirror(self, "refresh_sampler", "free_sampler", "restore")
        hosts.mirror(self, "save", sent=1)

    def sampler(self, detokenize: Callable[[list[int]], str], version: int) -> Sampler:
        return Sampler(self.sampling, detokenize, version)

    def refresh_sampler(self) -> None:
        """Gives the sampler the learner's present weights, and an empty cache."""
        self.sampling.load(self.learning.state.weights)

    def free_sampler(self) -> None:
        self.sampling.unload()

    def update(
        self, groups: Sequence[Sequence[Sample]], flat: Mapping[str, int], version: int, rate: float
    ) -> dict[str, Any]:
        self.free_sampler()
        metrics = self._learner.update(groups, version, rate, flat)
        self.refresh_sampler()
        return metrics

    def save(self, step: int, host_state: dict[str, Any] | None = None) -> None:
        """Only process 0 has, or writes, a `host_state`."""
        self.checkpoints.save(step, self.learning.state, host_state or {})

    def restore(self, step: int) -> dict[str, Any]:
        self.learning.state, host_state = self.checkpoints.restore(step, self.learning.state)
        return host_state
