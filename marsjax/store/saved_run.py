"""A run folder, opened for reading. It takes no claim, so the run may still be going."""

import functools
from typing import Any

from marsjax.errors import MarsjaxError, require
from marsjax.flags.flagfiles import argument_of
from marsjax.models.lora import LoraConfig
from marsjax.models.source import Model, open_model
from marsjax.store.checkpoints import CheckpointConfig, Checkpoints, Damaged
from marsjax.store.run_folder import existing_run
from marsjax.training import progress as display


class SavedRun:
    def __init__(self, run_dir: str) -> None:
        self.path = existing_run(run_dir)
        try:
            text = (self.path / "flags.txt").read_bytes().decode(errors="surrogateescape")
        except OSError as error:
            raise MarsjaxError(
                f"cannot read {self.path / 'flags.txt'}: {error.strerror}"
            ) from error
        self.arguments = [argument_of(line) for line in text.splitlines() if line.startswith("--")]

    @functools.cached_property
    def checkpoints(self) -> Checkpoints:
        """Not before the hosts have joined, since Orbax looks for devices."""
        return Checkpoints(self.path / "checkpoints", CheckpointConfig())

    def flag(self, name: str) -> str:
        values = dict(argument.partition("=")[::2] for argument in self.arguments)
        return values.get(f"--{name}", "")

    def checkpoint(self, step: int | None) -> tuple[int, dict[str, Any]]:
        """The latest whole one, or that of `step`: its step, and all that it holds but arrays."""
        whole = [each for each in self.checkpoints.steps() if self.checkpoints.places(each)]
        require(whole, f"{self.path} has no checkpoint yet")
        require(step is None or step in whole, f"--step={step}: {self.path} has {sorted(whole)}")
        for each in whole if step is None else [step]:
            for place in self.checkpoints.places(each):
                try:
                    return each, self.checkpoints.read_moment(place)
                except Damaged as error:
                    display.warn(str(error))
        raise MarsjaxError(f"{self.path} has no checkpoint that can be used")

    def source_model(self, host: dict[str, Any], moved_to: str = "") -> Model:
        """The model that the run began from."""
        name = moved_to or self.flag("model")
        try:
            model = open_model(name)
        except MarsjaxError as error:
            raise MarsjaxError(f"{error}; if it has moved, say where with --model") from error
        require(
            model.digest == host["identity"]["model"],
            f"{name} is not the model that {self.path} began from; name that one with --model",
        )
        return model


def lora_of(host: dict[str, Any]) -> LoraConfig:
    """As it was when this checkpoint was saved."""
    return LoraConfig(host["identity"]["lora_rank"], host["identity"]["lora_alpha"])
