"""Every choice that the flags, the model and the devices imply, checked with no compilation."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from marsjax import mesh as meshes
from marsjax.errors import require
from marsjax.kernels.logprobs import choose_kernel
from marsjax.kernels.paged_attention import choose_paged_kernel
from marsjax.kernels.tree_attention import choose_tree_kernel
from marsjax.learner import programs as learner_programs
from marsjax.models.decoder import weight_shapes
from marsjax.models.source import Outline
from marsjax.run import memory
from marsjax.run.config import TrainConfig
from marsjax.sampler import programs as sampler_programs
from marsjax.sampler.config import plan_shapes


@dataclasses.dataclass(frozen=True)
class Blueprint:
    learner: learner_programs.Setup
    sampler: sampler_programs.Setup
    row_lengths: tuple[int, ...]
    resident: memory.Resident

    @classmethod
    def of(
        cls, config: TrainConfig, outline: Outline, devices: Sequence[jax.Device]
    ) -> "Blueprint":
        model, learning, sampling = outline.config, config.learner, config.sampler
        limit = memory.device_memory(devices) or math.inf
        least = 16 * sum(map(math.prod, weight_shapes(model).values())) / len(devices)
        require(
            least < limit,
            f"weights, optimiser state and gradient take at least {least / 2**30:.0f} GiB on each "
            f"of {len(devices)} devices, which have {limit / 2**30:.0f}; use more devices or a "
            "smaller model",
        )
        shape = meshes.parse_mesh(config.run.mesh, len(devices), model.axis_sizes)
        mesh = meshes.make_mesh(shape, devices)
        default = "float32" if meshes.platform(mesh) == "cpu" else "bfloat16"
        dtype = jnp.dtype(default if config.run.dtype == "auto" else config.run.dtype)
        require(
            config.longest <= model.max_positions,
            f"a role's max_prompt_tokens and max_tokens come to {config.longest}, "
            f"and the model has {model.max_positions} positions",
        )
        replays = learning.replay_routing and model.experts > 0
        require(not replays or model.experts < 256, "over 255 experts need --noreplay_routing")

        resident = memory.Resident.of(model, mesh, dtype, bool(config.objective.kl_weight))
        _require_room(resident, limit, config.longest)
        page = sampling.page_size, model.kv_heads // shape["tensor"], model.head_dim
        table = sampling.slots, -(-config.longest // sampling.page_size)
        paged = choose_paged_kernel(sampling.paged_backend, mesh, page, table, dtype)
        affordable = memory.affordable_tokens(resident, model, mesh, sampling, paged.backend)
        shapes = plan_shapes(sampling, meshes.batch_shards(mesh), config.longest, affordable)
        common = model, mesh, dtype, outline.vocab_size
        learner = learner_programs.Setup(
            *common,
            choose_kernel(learning.loss_backend, mesh, model.hidden_size, dtype),
            config.objective,
            config.optimizer,
            learning.remat,
            choose_tree_kernel(learning.attention_backend, mesh),
        )
        sampler = sampler_programs.Setup(*common, shapes, outline.end_tokens, paged, replays)
        return cls(learner, sampler, learning.rows_for(config.longest), resident)

    def describe(self) -> str:
        learner, shapes = self.learner, self.sampler.shapes
        mesh = learner.mesh
        axes = ",".join(f"{axis}={size}" for axis, size in mesh.shape.items())
        return (
            f"{mesh.size} x {mesh.devices.flat[0].device_kind} ({axes}), {learner.dtype}, "
            f"{learner.kernel.backend} loss, {learner.attention.backend} packed attention, "
            f"{self.sampler.attention.backend} paged attention, "
            f"rows of {list(self.row_lengths)} tokens, "
            f"a cache of {shapes.pages * shapes.page_size:,} tokens a replica"
        )


def _require_room(resident: memory.Resident, limit: float, longest: int) -> None:
    learning = resident.state + resident.gradient
    require(
        learning < limit,
        f"weights, optimiser state and gradient take {learning / 2**30:.1f} GiB on each device, "
        f"which has {limit / 2**30:.1f}; move devices from --mesh's data axis to its fsdp axis",
    )
    sampling = resident.state + resident.sampler_weights + longest * resident.cache_token
    require(
        sampling < limit,
        f"the learner's state, the sampler's weights and one sequence's cache take "
        f"{sampling / 2**30:.1f} GiB on each device, which has {limit / 2**30:.1f}; raise --mesh's "
        "tensor or expert axis, use more devices, or shorten the roles' limits",
    )
