"""A run folder that is opened for reading, and the recovery of steps whose zips are lost."""

import functools

from marsjax.core.rollout.snapshot import RolloutSnapshot
from marsjax.errors import MarsjaxError, require
from marsjax.files import console
from marsjax.files.json_lines import read_rows
from marsjax.options import Step
from marsjax.store.arrays import StoredArrays
from marsjax.store.best import best_step
from marsjax.store.checkpoint import Checkpoint, Metadata
from marsjax.store.checkpoint_folder import CheckpointConfig, CheckpointFolder
from marsjax.store.damage import Damaged
from marsjax.store.run_flags import stored_flags
from marsjax.store.run_folder import EVAL_LOG, METRICS_LOG, existing_run, stored_identity


class SavedRun:
    """A run's flags and checkpoints. It takes no lock, so the run may still be going."""

    def __init__(self, run_dir: str) -> None:
        self.path = existing_run(run_dir)
        self.flags = stored_flags(self.path)
        """The text of each of the run's flags, by name."""
        self._passed_over: set[int] = set()

    @functools.cached_property
    def checkpoints(self) -> CheckpointFolder:
        """The run's checkpoints. Orbax looks for devices, so the hosts must have joined."""
        return CheckpointFolder(self.path, CheckpointConfig())

    def step_number(self, step: Step | None) -> int | None:
        """Returns the number of the step that `--step` names."""
        if step != "best":
            return step
        best = best_step(read_rows(self.path / EVAL_LOG, console.warn))
        require(
            best is not None,
            f"--step=best: {self.path} has no evaluation with an accuracy or a reward",
        )
        return best

    def checkpoint(self, step: int | None) -> tuple[int, Metadata]:
        """Returns the latest readable checkpoint's metadata, of `step` if given, and its step.

        With no warm start, step 0 is the model that the run began from. It need not have been
        saved, and its metadata then has no checksums.
        """
        checkpoints = self.checkpoints
        whole = checkpoints.whole_steps()
        only_state = [each for each in checkpoints.steps() if checkpoints.has_only_state(each)]
        saved = whole + only_state
        if step is None and not (saved or read_rows(self.path / METRICS_LOG, console.warn)):
            step = 0  # never in place of updates that were logged and not saved
        if step == 0 and 0 not in saved:
            identity = stored_identity(self.path)
            if not identity.warm_start:
                return 0, Metadata(identity, checksums={})
        require(saved, f"{self.path} has no checkpoint yet")
        require(step is None or step in saved, f"--step={step}: {self.path} has {sorted(saved)}")
        candidates = [each for each in saved if each not in self._passed_over]
        for candidate in candidates if step is None else [step]:
            for checkpoint_id in checkpoints.ids(candidate):
                try:
                    return candidate, checkpoints.metadata(checkpoint_id)
                except Damaged as error:
                    console.warn(str(error))
            if candidate in only_state:
                try:
                    return candidate, recovered_checkpoint(checkpoints, candidate)
                except Damaged as error:
                    console.warn(str(error))
        raise MarsjaxError(f"{self.path} has no checkpoint that can be used")

    def arrays(self, step: int) -> StoredArrays:
        """Returns the arrays of a step."""
        return StoredArrays(self.checkpoints.state_path(step))

    def pass_over(self, step: int, problem: str, was_named: bool) -> None:
        """Warns that a step's arrays cannot be read, and leaves it out of later choices.

        No other step can replace one that the user named, so its problem is an error.
        """
        if not self.checkpoints.ids(step) and not self.checkpoints.has_only_state(step):
            problem = f"{self.checkpoints.step_path(step)} was pruned while it was being read"
        require(not was_named, problem)
        console.warn(f"{problem}; trying another checkpoint")
        self._passed_over.add(step)


def recovered_checkpoint(checkpoints: CheckpointFolder, step: int) -> Checkpoint:
    """Returns a checkpoint with the step's arrays, its position in the data, and no open task."""
    run_dir = checkpoints.path.parent
    console.warn(
        f"{checkpoints.step_path(step)} has no host-*.zip, so its weights are taken without "
        "their checksums"
    )
    rows = read_rows(run_dir / METRICS_LOG, console.warn)
    position = max((row["tasks"] for row in rows if row["step"] <= step), default=0)
    rollouts = RolloutSnapshot.at_position(position)
    checksums = StoredArrays(checkpoints.state_path(step)).checksums()
    return Checkpoint(stored_identity(run_dir), checksums, rollouts)
