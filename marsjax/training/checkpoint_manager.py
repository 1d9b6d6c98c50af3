"""When a run saves, and what it goes on from. Only process 0 has a keeper."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from marsjax.engine.hosts import Hosts
from marsjax.engine.training import Engine
from marsjax.errors import MarsjaxError, Stopped, require
from marsjax.store.checkpoints import CheckpointConfig, Checksums, Damaged, Place, shapes_of
from marsjax.store.run_folder import RunFolder
from marsjax.training import progress as display

Snapshot = dict[str, Any]


class Keeper:
    """It holds the latest moment at which the pipeline was whole, since errors come in between."""

    def __init__(
        self, config: CheckpointConfig, engine: Engine, hosts: Hosts, folder: RunFolder
    ) -> None:
        self._config = config
        self._engine = engine
        self._hosts = hosts
        self._folder = folder
        self._checkpoints = engine.checkpoints
        self._step = 0
        self._unsaved: Snapshot | None = None
        self._steps_taken = engine.learning.steps_taken
        self._saved: Place | None = None
        self._checksums: Checksums = {}
        self._saved_at = time.monotonic()

    def restore(self) -> tuple[int, dict[str, Any] | None]:
        """Loads the latest whole checkpoint's weights. Gives its step, and what else it holds."""
        passed: list[Place] = []
        for step in self._checkpoints.steps():
            if not (places := self._checkpoints.places(step)):
                display.warn(f"{self._checkpoints.path / str(step)} is not whole, and is not used")
                self._checkpoints.remove_unfinished(step)
            for place in places:
                try:
                    host = self._load(place)
                except Damaged as error:
                    display.warn(f"{error}; trying the checkpoint before it")
                    passed.append(place)
                    continue
                for damaged in passed:
                    self._checkpoints.set_aside(damaged)
                self._step, self._saved, self._checksums = step, place, host["checksums"]
                return step, host
        require(
            not passed,
            f"every checkpoint in {self._checkpoints.path} is damaged; to start again, remove "
            "that folder or choose another --run_dir",
        )
        return 0, None

    def hold(self, step: int, snapshot: Snapshot) -> None:
        """From now until the weights change, this is what a save writes."""
        self._step, self._unsaved = step, snapshot
        self._steps_taken = self._engine.learning.steps_taken

    def pause(self, snapshot: Callable[[], Snapshot] | None = None) -> None:
        """Saves if it is time, and raises `Stopped` on a signal. Call it every few seconds.

        `snapshot` gives a later moment than the one that is held.
        """
        self._folder.check_claim()
        signal, minutes = self._hosts.stop_signal(), self._config.checkpoint_minutes
        due = not self._checkpoints.busy and 0 < 60 * minutes <= time.monotonic() - self._saved_at
        if not ((signal or due) and self._weights_are_held):
            return
        if snapshot:
            self.hold(self._step, snapshot())
        self.save()
        if signal:
            self.wait()
            raise Stopped(
                signal, f"saved at step {self._step}; the same command goes on from there"
            )

    def save(self) -> None:
        """Starts to write the held moment. Weights are written once a step."""
        if self._unsaved is None:
            return
        snapshot, self._unsaved = self._unsaved, None
        self._folder.check_claim()
        self.wait()
        if self._saved and self._saved.step == self._step:
            place = Place(self._step, self._saved.moment + 1)
        else:
            place, self._checksums = Place(self._step, 0), self._engine.save_state(self._step)
        host = {"identity": self._folder.identity, "checksums": self._checksums}
        self._checkpoints.save_moment(place, {**host, "pipeline": snapshot})
        self._saved, self._saved_at = place, time.monotonic()

    def wait(self) -> None:
        """For the save under way. Another host can report its own failed write only if asked."""
        while self._checkpoints.busy:
            self._hosts.stop_signal()
            time.sleep(0.01)

    @contextlib.contextmanager
    def saving_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as failure:
            played = self._unsaved and self._unsaved["next_serial"]
            try:
                if self._hosts.agree_after(failure):
                    if played and self._weights_are_held:
                        self.save()
                    self.wait()
            except MarsjaxError as error:  # the first error is the one to report
                display.warn(f"no last checkpoint: {error}")
            raise

    @property
    def _weights_are_held(self) -> bool:
        """Not so from an update's first optimiser step to its end."""
        return self._engine.learning.steps_taken == self._steps_taken

    def _load(self, place: Place) -> dict[str, Any]:
        host = self._checkpoints.read_moment(place)
        self._folder.require_same_run(host["identity"])
        _require_same_shapes(host["checksums"], shapes_of(self._engine.learning.state))
        if problem := self._engine.restore_state(place.step, host["checksums"]):
            raise Damaged(problem)
        return host


def _require_same_shapes(checksums: Checksums, ours: Mapping[str, list[int]]) -> None:
    theirs = {name: saved["shape"] for name, saved in checksums.items()}
    for name in theirs | dict(ours):
        require(
            theirs.get(name) == ours.get(name),
            f"the checkpoint's weights do not fit this --model and --lora_rank: {name} is "
            f"{theirs.get(name, 'absent')} there, and {ours.get(name, 'absent')} here",
        )
