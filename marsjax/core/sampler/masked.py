"""Decodes a chunk in which some replies follow a grammar, with a mask of tokens for each step.

A mask depends on the token before it, so the host takes part in every step. The devices do not
wait for it: the model's forward pass needs no mask, and runs while the host works the next one out.
"""

import concurrent.futures
import time
from typing import Protocol

import jax
import numpy as np

from marsjax.core.masks import FREE, Mask, all_allowed, mask_of
from marsjax.core.matcher import Matcher
from marsjax.core.sampler.commands import DecodeCommand
from marsjax.core.sampler.config import WeightSet
from marsjax.core.sampler.plans import Plan, Sequence
from marsjax.core.sampler.programs import Decoded, Setup


class MaskingWorker(Protocol):
    """The part of `engine/worker.py` that decodes under masks."""

    sampler_setup: Setup

    def start_masked_decode(self, command: DecodeCommand, weight_set: WeightSet) -> None: ...
    def draw_masked(self, masks: np.ndarray, goes_on: bool) -> Decoded: ...


class MaskedDecode:
    """One chunk in flight. It advances only while `step` is called."""

    def __init__(
        self,
        worker: MaskingWorker,
        plans: list[Plan],
        command: DecodeCommand,
        weight_set: WeightSet,
    ) -> None:
        worker.start_masked_decode(command, weight_set)
        self.result = concurrent.futures.Future[tuple[Decoded, float]]()
        """The chunk's tokens and the time at which they were finished, or else its error."""
        self.masks: dict[Sequence, list[Mask]] = {}
        """The mask of each step so far, for the sequences that have a grammar."""
        self._worker = worker
        self._setup = worker.sampler_setup
        self._remaining = command.remaining_tokens.copy()
        self._steps: list[Decoded] = []
        self._matchers: dict[tuple[int, int], tuple[Sequence, Matcher]] = {}  # by replica and slot
        for replica, plan in enumerate(plans):
            for slot, sequence in enumerate(plan.decodes):
                if sequence.request.grammar:
                    self._matchers[replica, slot] = sequence, sequence.caught_up_matcher()
                    self.masks[sequence] = []

    def step(self) -> None:
        """Draws one more token for each unfinished reply, and sets `result` after the last."""
        try:
            if not self._draw():
                decoded = jax.tree.map(lambda *each: np.concatenate(each, axis=2), *self._steps)
                self.result.set_result((decoded, time.monotonic()))
        except Exception as error:  # the sampler can recover from a lack of memory
            self.result.set_exception(error)

    def _draw(self) -> bool:
        """Takes a step, and returns whether the chunk has another."""
        bits = all_allowed(self._remaining.shape, self._setup.vocab_size)
        goes_on = self._remaining > 1
        for place, (sequence, matcher) in self._matchers.items():
            allowed = matcher.allowed()
            if allowed is not None:
                bits[place] = np.frombuffer(allowed, np.uint8, count=bits.shape[-1])
            self.masks[sequence].append(FREE if allowed is None else mask_of(allowed))
            goes_on[place] &= not matcher.must_end
        has_next = len(self._steps) + 1 < self._setup.shapes.decode_steps and bool(goes_on.any())

        drawn = jax.device_get(self._worker.draw_masked(bits, has_next))
        self._steps.append(drawn)
        tokens = drawn.tokens[..., 0]
        goes_on &= ~np.isin(tokens, list(self._setup.end_tokens))
        self._remaining = np.where(goes_on, self._remaining - 1, 0)
        self._matchers = {place: each for place, each in self._matchers.items() if goes_on[place]}
        for place, (_, matcher) in self._matchers.items():
            matcher.take(int(tokens[place]))
        return has_next and bool(goes_on.any())
