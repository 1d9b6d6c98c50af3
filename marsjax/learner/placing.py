"""Which samples share a row: the least room in all, padding and repeated prompts counted alike."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from marsjax.records import Sample

_TOLERANCE = 1.005


class Row(NamedTuple):
    members: list[int]
    """Indices of samples."""
    size: int
    """At most this many tokens, and this many trained ones."""


def assign_rows(samples: Sequence[Sample], row_lengths: Sequence[int], shards: int) -> list[Row]:
    """The largest first. A prompt's samples part only where that takes less room than padding."""
    families, longest = _Families(samples), max(row_lengths)
    if (size := max(len(inputs_of(sample)) for sample in samples)) > longest:
        raise ValueError(f"a sample of {size} tokens fits no row of {longest}")
    # Bisect on each shard's room, from that of no waste at all to that of a row for each sample.
    too_little = -(-families.least_room // shards) - 1
    enough = room = -(-len(samples) // shards) * longest
    best: list[Row] = []
    while not best or enough > max(too_little + 1, too_little * _TOLERANCE):
        lengths = _as_rows(sum(_as_rows(room, row_lengths)), row_lengths)
        if rows := families.fit(np.repeat(lengths, shards)):
            best, enough = rows, room
        else:
            too_little = room
        room = max(too_little + 1, math.isqrt(too_little * enough))
    return sorted(best, key=lambda row: -row.size)


def inputs_of(sample: Sample) -> Int[np.ndarray, "inputs"]:
    """The last trained token predicts nothing, so it is never computed."""
    return sample.tokens[: sample.sampled[-1]]


def sort_key(tokens: Int[np.ndarray, "length"]) -> bytes:
    return tokens.astype(">u4").tobytes()


def common_prefix(a: Int[np.ndarray, "a"], b: Int[np.ndarray, "b"]) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def _as_rows(room: int, row_lengths: Sequence[int]) -> list[int]:
    rows: list[int] = []
    for length in sorted(row_lengths, reverse=True):
        count, room = divmod(room, length)
        rows += [length] * count
    return rows + [min(row_lengths)] * (room > 0)


class _Families:
    """Samples in the order of their prompts and then their tokens, and what neighbours share."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        prompts = [sample.tokens[: sample.sampled[0]] for sample in samples]
        keys = [(sort_key(prompts[i]), sort_key(inputs_of(s))) for i, s in enumerate(samples)]
        self._samples = order = sorted(range(len(samples)), key=keys.__getitem__)
        inputs = [inputs_of(samples[index]) for index in order]
        self._lengths = [len(tokens) for tokens in inputs]
        self._slots = [len(samples[index].sampled) for index in order]
        self._shared = [common_prefix(*pair) for pair in itertools.pairwise(inputs)]
        by_prompt = itertools.groupby(range(len(order)), lambda at: keys[order[at]][0])
        self._families = [list(members) for _, members in by_prompt]
        firsts = [prompts[order[members[0]]] for members in self._families]
        self._prompts = [len(prompt) for prompt in firsts]
        self._openings = np.array([common_prefix(*p) for p in itertools.pairwise(firsts)], int)
        tokens = sum(self._need(members)[0] for members in self._families) - self._openings.sum()
        self.least_room = max(int(tokens), sum(self._slots))

    def fit(self, lengths: np.ndarray) -> list[Row]:
        """Or none. Short prompts come last, since they are the cheapest to repeat in the gaps."""
        free = np.stack([lengths, lengths], 1)  # tokens and slots
        residents: list[list[int]] = [[] for _ in lengths]
        placed, count = np.zeros((2, len(self._samples)), int), 0  # families, and their rows
        for family in sorted(range(len(self._families)), key=self._priority, reverse=True):
            waiting = self._families[family]
            saving = self._savings(family, placed[:, :count], len(lengths))
            while waiting:
                left = (room := free + saving) - self._need(waiting)
                if (holds := left.min(1) >= 0).any():
                    row, taken = int(np.where(holds, left[:, 0], np.inf).argmin()), waiting
                else:
                    row = int(room.min(1).argmax())
                    if not (taken := self._most_of(waiting, room[row])):
                        return []
                free[row] = room[row] - self._need(taken)
                saving[row, 0] = self._prompts[family]
                placed[:, count], count = (family, row), count + 1
                residents[row] += [self._samples[at] for at in taken]
                waiting = [at for at in waiting if at not in taken]
        sizes = (lengths - free.min(1)).tolist()
        return [Row(*row) for row in zip(residents, sizes, strict=True) if row[0]]

    def _priority(self, family: int) -> int:
        return self._prompts[family] + max(self._lengths[at] for at in self._families[family])

    def _savings(self, family: int, placed: np.ndarray, rows: int) -> np.ndarray:
        # The prompts are sorted, so two of them share the least that any neighbours between do.
        before = np.minimum.accumulate(self._openings[:family][::-1])[::-1]
        shared = np.concatenate([before, [0], np.minimum.accumulate(self._openings[family:])])
        savings, (others, homes) = np.zeros((rows, 2), int), placed
        np.maximum.at(savings[:, 0], homes, shared[others])
        return savings

    def _need(self, members: list[int]) -> tuple[int, int]:
        """The tokens and slots of some of one family, in order."""
        shared = sum(min(self._shared[a:b]) for a, b in itertools.pairwise(members))
        tokens = sum(self._lengths[at] for at in members) - shared
        return tokens, sum(self._slots[at] for at in members)

    def _most_of(self, members: list[int], room: np.ndarray) -> list[int]:
        taken: list[int] = []
        for at in sorted(members, key=lambda at: -self._lengths[at]):
            if (room >= self._need(more := sorted([*taken, at]))).all():
                taken = more
        return taken
