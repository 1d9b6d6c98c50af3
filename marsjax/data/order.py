"""The order in which training meets its tasks."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np

from marsjax.records import Task


class TaskOrder:
    """A fresh shuffle each epoch. The place in it is one number, so any place can be resumed."""

    def __init__(self, tasks: Sequence[Task], seed: int) -> None:
        self._tasks = tasks
        self._seed = seed
        self._epoch = -1

    def task_at(self, serial: int) -> Task:
        epoch, place = divmod(serial, len(self._tasks))
        if epoch != self._epoch:
            # RandomState's stream is frozen, so a run resumes in order under a later NumPy.
            self._order = np.random.RandomState([self._seed, epoch]).permutation(len(self._tasks))
            self._epoch = epoch
        return self._tasks[self._order[place]]

    def digest(self) -> str:
        """Changes with the tasks, and not with the name or the layout of their file."""
        digest = hashlib.blake2b(digest_size=8)
        for task in self._tasks:
            digest.update(json.dumps([task.question, task.answers]).encode())
        return digest.hexdigest()
