"""The device side of a run: a learner and a sampler that take turns with the memory."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from marsjax import mesh as meshes
from marsjax.errors import require
from marsjax.kernels.logprobs import choose_kernel
from marsjax.learner import programs as learner_programs
from marsjax.learner.device import LearnerDevice
from marsjax.learner.learner import Learner
from marsjax.models.decoder import weight_shardings
from marsjax.models.source import Model
from marsjax.records import Sample
from marsjax.run.config import TrainConfig
from marsjax.sampler import programs as sampler_programs
from marsjax.sampler.config import plan_shapes
from marsjax.sampler.device import SamplerDevice, affordable_tokens
from marsjax.sampler.sampler import Sampler


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """Every choice that the flags, the model and the devices imply, checked with no compilation."""

    learner: learner_programs.Setup
    sampler: sampler_programs.Setup
    row_lengths: tuple[int, ...]

    @classmethod
    def of(cls, config: TrainConfig, model: Model, devices: Sequence[jax.Device]) -> "Blueprint":
        hosts = len({device.process_index for device in devices})
        require(hosts == 1, f"the devices are on {hosts} hosts, and marsjax trains on one")
        shape = meshes.parse_mesh(config.run.mesh, len(devices), model.config.axis_sizes)
        mesh = meshes.make_mesh(shape, devices)
        default = "float32" if meshes.platform(mesh) == "cpu" else "bfloat16"
        dtype = jnp.dtype(default if config.run.dtype == "auto" else config.run.dtype)
        require(
            config.longest <= model.config.max_positions,
            f"a role's max_prompt_tokens and max_tokens come to {config.longest}, "
            f"and the model has {model.config.max_positions} positions",
        )
        kernel = choose_kernel(config.learner.loss_backend, mesh, model.config.hidden_size, dtype)
        affordable = affordable_tokens(model.config, mesh, dtype)
        shapes = plan_shapes(config.sampler, meshes.batch_shards(mesh), config.longest, affordable)
        common = model.config, mesh, dtype, model.vocab_size
        return cls(
            learner_programs.Setup(
                *common, kernel, config.objective, config.optimizer, config.learner.remat
            ),
            sampler_programs.Setup(*common, shapes, model.end_tokens),
            config.learner.rows_for(config.longest),
        )

    def describe(self) -> str:
        mesh, shapes = self.learner.mesh, self.sampler.shapes
        axes = ",".join(f"{axis}={size}" for axis, size in mesh.shape.items())
        return (
            f"{mesh.size} x {mesh.devices.flat[0].device_kind} ({axes}), {self.learner.dtype}, "
            f"{self.learner.kernel.backend} loss, rows of {list(self.row_lengths)} tokens, "
            f"a cache of {shapes.pages * shapes.page_size:,} tokens a replica"
        )


class Engine:
    def __init__(self, config: TrainConfig, model: Model, blueprint: Blueprint) -> None:
        shardings = weight_shardings(model.config, blueprint.learner.mesh, meshes.LEARNER_LAYOUT)
        self.learning = LearnerDevice(blueprint.learner, model.files.load(shardings))
        self.sampling = SamplerDevice(blueprint.sampler)
        self._learner = Learner(self.learning, config.learner, blueprint.row_lengths)

    def sampler(self, detokenize: Callable[[list[int]], str], version: int) -> Sampler:
        return Sampler(self.sampling, detokenize, version)

    def refresh_sampler(self) -> None:
        """Gives the sampler the learner's present weights, and an empty cache."""
        self.sampling.load(self.learning.state.weights)

    def update(
        self, groups: Sequence[Sequence[Sample]], flat: Mapping[str, int], version: int, rate: float
    ) -> dict[str, Any]:
        self.sampling.unload()
        metrics = self._learner.update(groups, version, rate, flat)
        self.refresh_sampler()
        return metrics
