"""Rollout state after a trip through a checkpoint's file."""

import dataclasses
import io

from marsjax.rollout.snapshot import RolloutSnapshot
from marsjax.store.archive import read_archive, write_archive
from marsjax.store.checkpoint import Checkpoint
from marsjax.store.identity import RunIdentity

NO_ROLLOUTS = RolloutSnapshot(0, {}, [], {}, 0, frozenset())


def stored_and_read(open_tasks=None, queue=()):
    rollouts = dataclasses.replace(NO_ROLLOUTS, open_tasks=open_tasks or {}, queue=list(queue))
    checkpoint = Checkpoint(RunIdentity("single", "model", "data", 0, 0, 32.0), {}, rollouts)
    file = io.BytesIO()
    write_archive(file, checkpoint.to_tree())
    return Checkpoint.from_tree(read_archive(file)).rollouts
