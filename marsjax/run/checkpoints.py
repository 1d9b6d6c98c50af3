"""Orbax checkpoints: the learner's arrays, and the host's state as JSON."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from marsjax.errors import MarsjaxError, first_line, require
from marsjax.learner.programs import TrainState

FORMAT_VERSION = 1


class Checkpoints:
    def __init__(self, path: epath.Path, keep: int) -> None:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=keep, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        self._path = path
        self._manager = ocp.CheckpointManager(path, options=options)

    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, state: TrainState, host: dict[str, Any]) -> None:
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(state._asdict()),
            host=ocp.args.JsonSave({"format_version": FORMAT_VERSION, **host}),
        )
        try:
            self._manager.save(step, args=items, force=True)
        except (OSError, ValueError) as error:  # TensorStore reports I/O as ValueError
            raise MarsjaxError(
                f"cannot write {self._path / str(step)}: {first_line(error)}"
            ) from error

    def restore(self, step: int, like: TrainState) -> tuple[TrainState, dict[str, Any]]:
        """Into the shapes and shardings of `like`, whatever mesh saved it; every leaf must match.

        `like` is deleted first, since the devices need not have room for two states.
        """
        host = {}
        if jax.process_index() == 0:  # it may be gigabytes, and no other host needs it
            host = self._read_host(step)
            require(
                host.get("format_version") == FORMAT_VERSION,
                f"{self._path / str(step)} has format {host.get('format_version')}, "
                f"and this marsjax reads format {FORMAT_VERSION}; upgrade it",
            )
        target = jax.tree.map(ocp.utils.to_shape_dtype_struct, like._asdict())
        jax.tree.map(lambda array: array.delete(), like)
        with self._reading(step):
            items = ocp.args.Composite(state=ocp.args.StandardRestore(target))
            return TrainState(**self._manager.restore(step, args=items)["state"]), host

    def close(self) -> None:
        self._manager.close()

    def _read_host(self, step: int) -> dict[str, Any]:
        with self._reading(step):  # not through the manager, which would wait for every host
            return ocp.JsonCheckpointHandler().restore(self._path / str(step) / "host")  # type: ignore[return-value]

    @contextlib.contextmanager
    def _reading(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax wraps TensorStore's errors in bare Exceptions
            raise MarsjaxError(
                f"cannot restore {self._path / str(step)}: {first_line(error)}"
            ) from error
