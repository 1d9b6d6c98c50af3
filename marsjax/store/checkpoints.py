"""Checkpoints on disk. `<step>/state` is the learner's arrays, in Orbax's format.

Beside it, each `host-<n>.zip` is one moment of the rollouts under those weights. It is written
last and all at once, so a step is whole exactly when it has one.
"""

import concurrent.futures
import contextlib
import dataclasses
import errno
import logging
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import absl.logging
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from etils import epath

from marsjax import storage
from marsjax.errors import MarsjaxError, first_line, require
from marsjax.learner.programs import TrainState
from marsjax.options import Options, option
from marsjax.store.archive import read_snapshot, write_snapshot

FORMAT_VERSION = 1
_MOMENTS_KEPT = 2
_CHUNK_BYTES = 2**25
_WRITE_SECONDS = 3600
_PASSING_FAULTS = "UNAVAILABLE|DEADLINE_EXC|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXH|ABORTED"

Checksums = dict[str, dict[str, Any]]
"""For each array of the state, its shape and the sum of its bits."""


@dataclasses.dataclass(frozen=True)
class CheckpointConfig(Options):
    checkpoint_every: int = option(50, "Updates between checkpoints; 0 is off.", minimum=0)
    checkpoint_minutes: float = option(
        10.0,
        "Most minutes between checkpoints, in the middle of decoding too; 0 is off.",
        minimum=0,
    )
    keep_checkpoints: int = option(2, "How many of the latest steps' checkpoints stay.", minimum=1)
    keep_every: int = option(0, "Also save and keep every this many updates; 0 is off.", minimum=0)
    keep_weights: bool = option(
        False,
        "If the model, system, data or seed has changed, keep the checkpoint's weights and "
        "restart its open tasks, rather than refuse.",
    )


class Damaged(MarsjaxError):
    """A checkpoint that does not read back as it was written."""


class Place(NamedTuple):
    step: int
    moment: int


class Checkpoints:
    """Every host writes and reads its own shards of the state. Process 0 does all the rest."""

    def __init__(self, path: epath.Path, config: CheckpointConfig) -> None:
        self.path = path
        self._config = config
        # A failure to make the folder in the background would be noticed only at the time-out.
        options = ocp.AsyncOptions(_WRITE_SECONDS, create_directories_asynchronously=False)
        self._orbax = ocp.AsyncCheckpointer(ocp.StandardCheckpointHandler(), async_options=options)
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "marsjax-checkpoint")
        self._writing: concurrent.futures.Future[None] | None = None
        self._failed = False

    def steps(self) -> list[int]:
        """Whole or not, the latest first."""
        names = [path.name for path in self.path.iterdir()] if self.path.exists() else []
        return sorted((int(name) for name in names if re.fullmatch("[0-9]+", name)), reverse=True)

    def places(self, step: int) -> list[Place]:
        """The latest first."""
        paths = (self.path / str(step)).glob("host-*.zip")
        numbers = (re.fullmatch(r"host-([0-9]+)\.zip", path.name) for path in paths)
        return sorted((Place(step, int(number[1])) for number in numbers if number), reverse=True)

    def save_state(self, step: int, state: TrainState) -> Checksums:
        """Returns once the arrays are in the host's memory, and writes them in the background."""
        self.wait()
        with self._writing_step(step):
            items = ocp.args.StandardSave(state._asdict(), jax.tree.map(_chunks, state._asdict()))
            self._orbax.save(self.path / str(step) / "state", args=items, force=True)
        self._writing = self._writer.submit(self._finish_state, step)
        return checksums_of(state)

    def save_moment(self, place: Place, host: dict[str, Any]) -> None:
        """In the background, after its state. Nothing in `host` may change meanwhile."""
        require(not self._failed, "an earlier save failed")  # so its state may not be there
        self._writing = self._writer.submit(self._commit, self._writing, place, host)

    @property
    def busy(self) -> bool:
        """Whether a save is under way. If one has failed, this raises its error."""
        if self._writing and self._writing.done():
            self.wait()
        return self._writing is not None

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        with self._writer:
            self.wait()

    def read_moment(self, place: Place) -> dict[str, Any]:
        path = self._file(place)
        with _reading(path), path.open("rb") as file:
            host = dict(read_snapshot(file))
        require(
            host.get("format_version") == FORMAT_VERSION,
            f"{path} has format {host.get('format_version')}, "
            f"and this marsjax reads format {FORMAT_VERSION}; upgrade it",
        )
        return host

    def read_state(self, step: int, like: TrainState) -> TrainState:
        """Into the shapes and shardings of `like`, whatever mesh saved it, leaf for leaf."""
        path = self.path / str(step) / "state"
        with _reading(path):  # by the handler: a checkpointer would wait for a host that failed
            items = ocp.args.StandardRestore(like._asdict())
            return TrainState(**ocp.StandardCheckpointHandler().restore(path, args=items))

    def read_array(
        self, step: int, name: str, checksum: int, like: jax.ShapeDtypeStruct
    ) -> jax.Array:
        """One array of the state, in the sharding and dtype of `like`."""
        path, stored = self._open_array(step, name)
        with _reading(path):
            array = jax.make_array_from_callback(
                like.shape, like.sharding, lambda index: stored[index].read().result()
            )
        if int(_sum_bits(array)) != checksum:
            raise Damaged(f"{path} is damaged ({name} is not as it was saved)")
        return array.astype(like.dtype)

    def read_blocks(self, step: int, name: str, checksum: int, rows: int) -> Iterator[np.ndarray]:
        """One array of the state on the host, `rows` of its first axis at a time."""
        (path, array), total = self._open_array(step, name), 0
        for start in range(0, array.shape[0], rows):
            with _reading(path):
                block = array[start : min(start + rows, array.shape[0])].read().result()
            total += int(block.view(np.uint32).sum(dtype=np.uint32))
            yield block
        if total % 2**32 != checksum:
            raise Damaged(f"{path} is damaged ({name} is not as it was saved)")

    def set_aside(self, place: Place) -> None:
        """So that it is never resumed from, once the run has taken another path."""
        with storage.writing(path := self._file(place)):
            path.replace(path.with_suffix(".damaged"))

    def remove_unfinished(self, step: int) -> None:
        """What a killed run had begun to write. It may be most of a checkpoint's size."""
        if not (self.path / str(step) / "state").exists():
            with storage.writing(self.path):
                (self.path / str(step)).rmtree()

    def _open_array(self, step: int, name: str) -> tuple[epath.Path, Any]:
        path = self.path / str(step) / "state"
        base = str(path) if storage.is_remote(path) else {"driver": "file", "path": f"{path}/"}
        kvstore = {"driver": "ocdbt", "base": base, "path": name.replace("/", ".")}
        with _reading(path):
            opening = tensorstore.open({"driver": "zarr", "kvstore": kvstore}, read=True)
            return path, opening.result()

    def _file(self, place: Place) -> epath.Path:
        return self.path / str(place.step) / f"host-{place.moment}.zip"

    def _finish_state(self, step: int) -> None:
        with self._writing_step(step):
            self._orbax.wait_until_finished()

    def _commit(
        self, state: concurrent.futures.Future[None] | None, place: Place, host: dict[str, Any]
    ) -> None:
        if state:
            state.result()
        with self._writing_step(place.step), storage.replacing(self._file(place)) as file:
            write_snapshot(file, {"format_version": FORMAT_VERSION, **host})
        with storage.writing(self.path):
            self._prune(place.step)

    def _prune(self, latest: int) -> None:
        config = self._config
        places = {step: self.places(step) for step in self.steps() if step <= latest}
        whole = [step for step in places if places[step]]
        kept = whole[: config.keep_checkpoints]
        kept += [step for step in whole if config.keep_every and step % config.keep_every == 0]
        for step, moments in places.items():
            for place in moments[_MOMENTS_KEPT if step in kept else 0 :]:
                self._file(place).unlink()  # first, so that a half-removed step is never whole
            if step not in kept:
                (self.path / str(step)).rmtree()

    @contextlib.contextmanager
    def _writing_step(self, step: int) -> Iterator[None]:
        try:
            with storage.writing(self.path / str(step)):
                yield
        except MarsjaxError as error:
            self._failed = True
            with contextlib.suppress(Exception):
                if jax.process_index() == 0 and not self.places(step):
                    (self.path / str(step)).rmtree()  # a full disk needs the room back
            raise MarsjaxError(f"{error}; earlier checkpoints are as they were") from error


def quieten_orbax() -> None:
    """It narrates every save, and prints a traceback for each array that it could not write."""
    absl.logging.set_verbosity(absl.logging.FATAL)
    logging.getLogger("asyncio").addFilter(lambda record: "orbax" not in record.getMessage())
    report = sys.unraisablehook

    def report_others(event: Any) -> None:
        if str(event.exc_value) != "Event loop is closed":
            report(event)

    sys.unraisablehook = report_others


def shapes_of(state: TrainState) -> dict[str, list[int]]:
    return {name: list(array.shape) for name, array in _named(state).items()}


def checksums_of(state: TrainState) -> Checksums:
    """TensorStore checks its indexes, but not the arrays themselves."""
    # One at a time, since a CPU copies an array to read its bits.
    return {
        name: {"shape": list(array.shape), "sum": int(_sum_bits(array))}
        for name, array in _named(state).items()
    }


@jax.jit
def _sum_bits(array: jax.Array) -> jax.Array:
    """Integers wrap without rounding, so every mesh gives the same sum."""
    return jax.lax.bitcast_convert_type(array, jnp.uint32).sum()


def _chunks(array: jax.Array) -> ocp.SaveArgs:
    """Cut by layer, so that an export or another mesh reads little that it does not need."""
    return ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES, shard_axes=(0,) if array.ndim else ())


def _named(state: TrainState) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


@contextlib.contextmanager
def _reading(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax wraps TensorStore's errors in bare Exceptions
        if _is_the_machines_fault(error):  # a later try may succeed, so nothing is given up
            raise MarsjaxError(f"cannot restore {path}: {first_line(error)}") from error
        raise Damaged(f"{path} is damaged ({first_line(error):.200})") from error


def _is_the_machines_fault(error: BaseException | None) -> bool:
    if error is None:
        return False
    of_the_files = (None, errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EINVAL)
    return (
        isinstance(error, MemoryError | ConnectionError | TimeoutError | jax.errors.JaxRuntimeError)
        or (isinstance(error, OSError) and error.errno not in of_the_files)
        or type(error).__module__.startswith(("gcsfs", "aiohttp", "google.a"))
        or bool(re.search(_PASSING_FAULTS, str(error)))
        or _is_the_machines_fault(error.__cause__)
    )
