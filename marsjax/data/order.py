"""The order in which training meets its tasks."""

import hashlib
from collections.abc import Sequence
from fractions import Fraction
from json.encoder import encode_basestring_ascii as quoted

import numpy as np

from marsjax.records import Task


class TaskOrder:
    """A fresh shuffle each epoch. The place in it is one number, so any place can be resumed.

    `parts` cuts `tasks` into sources, each a size and a weight. They take turns evenly, in
    proportion to their weights, and each goes through epochs of its own.
    """

    def __init__(
        self, tasks: Sequence[Task], seed: int, parts: Sequence[tuple[int, float]] = ()
    ) -> None:
        self.tasks = tasks
        self._seed = seed
        self._sizes = [size for size, _ in parts] or [len(tasks)]
        weights = [Fraction(str(weight)) for _, weight in parts] or [Fraction(1)]
        # Each source's share of the places that the sources before it leave.
        self._shares = [weight / sum(weights[at:]) for at, weight in enumerate(weights)]
        self._shuffles: dict[int, tuple[int, np.ndarray]] = {}

    def task_at(self, serial: int) -> Task:
        source, count = self._turn(serial)
        epoch, place = divmod(count, self._sizes[source])
        if source not in self._shuffles or self._shuffles[source][0] != epoch:
            # RandomState's stream is frozen, so a run resumes in order under a later NumPy.
            rng = np.random.RandomState([self._seed, epoch] + [source] * bool(source))
            self._shuffles[source] = epoch, rng.permutation(self._sizes[source])
        return self.tasks[sum(self._sizes[:source]) + self._shuffles[source][1][place]]

    def digest(self) -> str:
        """Changes with the tasks and their mix, and not with the name or the layout of a file."""
        digest = hashlib.blake2b(digest_size=8)
        for task in self.tasks:  # as json.dumps would write them, in a third of its time
            answers = ", ".join(map(quoted, task.answers))
            digest.update(f"[{quoted(task.question)}, [{answers}]]".encode())
        if len(self._sizes) > 1:
            digest.update(f"{self._sizes} {' '.join(map(str, self._shares))}".encode())
        return digest.hexdigest()

    def _turn(self, serial: int) -> tuple[int, int]:
        """Whose place this is, and how many that source has had before it."""
        for source, share in enumerate(self._shares[:-1]):
            had = round(serial * share)
            if round((serial + 1) * share) > had:
                return source, had
            serial -= had
        return len(self._shares) - 1, serial
