"""Where an inference engine's weights come from: a model, or a checkpoint of a run."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from marsjax.engine.hosts import Hosts
from marsjax.models.lora import LoraConfig, trainable
from marsjax.models.source import Model, open_model
from marsjax.options import Step
from marsjax.store.checkpoint import Checkpoint, Checksums
from marsjax.store.saved_run import SavedRun


@dataclasses.dataclass(frozen=True)
class WeightsSource:
    """A model, and the checkpoint whose weights replace or adapt its own, if there is one."""

    description: str
    model: Model
    run: SavedRun | None = None
    step: int | None = None
    checkpoint: Checkpoint | None = None
    """None for step 0 of a run with no warm start, which is the model that it began from."""

    @classmethod
    def of_model(cls, name: str) -> "WeightsSource":
        """Returns a model's own weights."""
        return cls(name, open_model(name))

    @classmethod
    def of_run(
        cls, run_dir: str, step: Step | None, moved_to: str, hosts: Hosts
    ) -> "WeightsSource":
        """Returns a run's weights at `step`, by default the latest. All hosts call it together.

        `moved_to` names the run's model, if that is no longer where it was.
        """
        run = SavedRun(run_dir)
        wanted = run.step_number(step)
        found_step, checkpoint = run.checkpoint(wanted or None)
        # A run that is still going may save as the hosts look, so process 0 decides.
        number = hosts.broadcast(0 if wanted == 0 else found_step)
        is_untrained = number == 0 and not checkpoint.identity.warm_start
        if number != found_step and not is_untrained:
            _, checkpoint = run.checkpoint(number)
        model = run.source_model(checkpoint, moved_to)
        description = f"step {number} of {run_dir}"
        return cls(description, model, run, number, None if is_untrained else checkpoint)

    @property
    def lora(self) -> LoraConfig:
        """The settings of the checkpoint's adapters."""
        return self.checkpoint.lora if self.checkpoint else LoraConfig()

    @property
    def checksums(self) -> Checksums:
        """The checksums of the checkpoint's state, or none."""
        return self.checkpoint.checksums if self.checkpoint else {}

    def load(self, like: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Any]:
        """Returns the weights, in the shardings and dtypes of `like`."""
        weights = {}
        if self.run and self.checkpoint and self.step is not None:
            checkpoints = self.run.checkpoints
            for name in trainable(like):
                weights[name] = checkpoints.read_weight(self.step, name, self.checksums, like[name])
        if len(weights) < len(like):
            weights |= self.model.files.load(like)
        return weights
