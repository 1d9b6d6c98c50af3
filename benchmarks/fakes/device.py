"""Devices that compute nothing, and take the time that `marsjax plan` gives as their floor."""

import types
from typing import Any

import jax.numpy as jnp
import numpy as np

from benchmarks.fakes.clock import Clock
from marsjax.core.learner.packing import Batch
from marsjax.core.learner.programs import TrainState
from marsjax.core.model.config import ModelConfig
from marsjax.core.objective import Objective, TokenStats
from marsjax.core.routes import gaps_of
from marsjax.core.sampler.commands import CopyCommand, DecodeCommand, PrefillCommand
from marsjax.core.sampler.config import Shapes, WeightSet
from marsjax.core.sampler.programs import Decoded
from marsjax.planning.simulation import Costs
from marsjax.store.checkpoint_folder import CheckpointFolder
from marsjax.training.worker import CheckpointedWorker

# The learner's work in forward passes, as `planning/estimates.py` counts it.
_MATMUL_PASSES, _ATTENTION_PASSES = 4, 5.5
_ROUTE_ROWS = 2**15  # so many that a block seldom has one twice


class Timeline:
    """The devices' queue: how long they have worked, and how long they have waited for the host."""

    def __init__(self, clock: Clock) -> None:
        self.busy = 0.0
        self.idle = {"sampling": 0.0, "learning": 0.0}
        self.free_at = clock.now()
        self._clock = clock
        self._phase = "sampling"

    def start(self, phase: str) -> None:
        """Notes that a command has arrived. A gap next to a learner's command counts as its own."""
        now = self._clock.now()
        owner = "learning" if "learning" in (phase, self._phase) else "sampling"
        self.idle[owner] += max(0.0, now - self.free_at)
        self.free_at, self._phase = max(now, self.free_at), phase

    def work(self, seconds: float) -> None:
        """Adds that command's time."""
        self.busy += seconds
        self.free_at += seconds

    def wait(self) -> None:
        """Returns once all commands so far have ended."""
        self._clock.sleep_until(self.free_at)


class _Computing:
    """An array that `jax.device_get` has to wait for."""

    def __init__(self, array: np.ndarray, timeline: Timeline) -> None:
        self._array, self._timeline = array, timeline

    def __array__(self) -> np.ndarray:
        self._timeline.wait()
        return self._array


class FakeWorker(CheckpointedWorker):
    """A worker whose replies have lengths that are uniform up to `max_tokens`.

    Its training state is a few numbers, which the real code saves.
    """

    sampler_setup: Any
    learner_setup: Any

    def __init__(
        self,
        shapes: Shapes,
        model: ModelConfig,
        chunk_size: int,
        costs: Costs,
        timeline: Timeline,
        checkpoints: CheckpointFolder,
        thoughts: np.ndarray,
        endings: np.ndarray,
        max_tokens: int,
    ) -> None:
        self.sampler_setup = types.SimpleNamespace(
            shapes=shapes,
            attention=types.SimpleNamespace(shares_reads=costs.shares_reads),
            end_tokens=frozenset([int(endings[0, -1])]),
            weights_of=lambda role: ("policy", 0),
        )
        mesh = types.SimpleNamespace(shape={"data": shapes.replicas, "fsdp": 1, "expert": 1})
        self.learner_setup = types.SimpleNamespace(
            mesh=mesh,
            model=model,
            vocab_size=model.vocab_size,
            objective=Objective(),
            chunk_size=chunk_size,
        )
        weights = {"embedding": jnp.zeros(8)}
        self.state = TrainState(weights, weights, weights, jnp.int32(0))
        self.optimizer_steps = 0
        self.checkpoints = checkpoints
        self._costs, self._timeline = costs, timeline
        self._thoughts, self._endings, self._max_tokens = thoughts, endings, max_tokens
        self._rng = np.random.default_rng(0)
        self._routes = _random_routes(model, self._rng) if model.experts else None

    def prefill(self, command: PrefillCommand, weight_set: WeightSet) -> None:
        self._timeline.start("sampling")
        is_token = command.write_pages > 0
        seconds = is_token.sum(1) * self._costs.prefill_token
        self._timeline.work((seconds + self._attention_seconds(command.positions * is_token)).max())

    def _attention_seconds(self, positions: np.ndarray) -> np.ndarray:
        """Returns each row's time in a forward pass of attention, for queries at these places."""
        in_windows = positions.clip(max=self.sampler_setup.shapes.window).sum(1)
        costs = self._costs
        return positions.sum(1) * costs.prefill_pair + in_windows * costs.prefill_window_pair

    def copy_pages(self, command: CopyCommand) -> None:
        self._timeline.start("sampling")

    def wait(self) -> None:
        self._timeline.wait()

    def decode(self, command: DecodeCommand, weight_set: WeightSet) -> Decoded:
        self._timeline.start("sampling")
        length_key, text_key = np.moveaxis(command.keys.astype(np.int64), -1, 0)[..., None]
        said = self._endings.shape[1]
        length = said + length_key % (self._max_tokens - said)
        steps = np.arange(self.sampler_setup.shapes.decode_steps)
        index = self._max_tokens - command.remaining_tokens[..., None] + steps
        in_ending = index - (length - said)
        thought = self._thoughts[(text_key + index) % len(self._thoughts)]
        ending = self._endings[text_key % len(self._endings), in_ending % said]
        is_live = index < length
        tokens = np.where(is_live, np.where(in_ending < 0, thought, ending), -1).astype(np.int32)
        logprobs = -self._rng.random(tokens.shape, np.float32)
        routes = None
        if self._routes is not None:
            routes = self._routes[self._rng.integers(len(self._routes), size=tokens.shape)]

        reads = self._read_seconds(command, is_live).max(0).sum()
        weights = self._costs.read_weights(is_live[..., 0].sum(1).mean())
        states = command.tokens.shape[1] * self._costs.update_state
        self._timeline.work(reads + (weights + states) * is_live.any((0, 1)).sum())
        return Decoded(_Computing(tokens, self._timeline), logprobs, routes)

    def _read_seconds(self, command: DecodeCommand, is_live: np.ndarray) -> np.ndarray:
        """Returns the time in which each replica reads its keys and values, at each step."""
        lengths = command.positions.astype(np.int64)
        if self._costs.shares_reads:
            table = command.page_table
            shared_pages = ((table[:, 1:] == table[:, :-1]) & (table[:, 1:] > 0)).sum(-1)
            lengths[:, 1:] -= shared_pages * self.sampler_setup.shapes.page_size
        in_windows = command.positions.clip(max=self.sampler_setup.shapes.window)
        seconds = lengths * self._costs.read_token + in_windows * self._costs.read_window_token
        return (seconds[..., None] * is_live).sum(1)

    def score(self, batch: Batch, reference: bool = False) -> np.ndarray:
        self._timeline.start("learning")
        matmuls = batch.tokens.shape[1] * self._costs.prefill_token
        self._timeline.work(matmuls + self._attention_seconds(batch.positions).max())
        self._timeline.wait()
        return batch.temperature

    def add_gradient(self, batch: Batch, supervised: bool = False) -> tuple[float, TokenStats]:
        self._timeline.start("learning")
        matmuls = batch.tokens.shape[1] * self._costs.prefill_token
        attention = self._attention_seconds(batch.positions).max()
        self._timeline.work(_MATMUL_PASSES * matmuls + _ATTENTION_PASSES * attention)
        self._timeline.wait()
        numbers, marks = batch.temperature, batch.targets.correct
        disagreement = None if batch.routes is None else numbers
        return 0.0, TokenStats(numbers, numbers, marks, marks, disagreement)

    def take_step(self, rate: float) -> tuple[float, bool]:
        self._timeline.start("learning")
        self.optimizer_steps += 1
        return 1.0, True

    def refresh_sampler(self) -> None:
        pass

    def free_sampler(self) -> None:
        pass


def _random_routes(model: ModelConfig, rng: np.random.Generator) -> np.ndarray:
    """Returns rows to draw from. All experts are as likely, which is the hardest to compress."""
    scores = rng.random((_ROUTE_ROWS, model.experts), np.float32)
    experts = np.argsort(scores)[:, : model.experts_per_token] + 1  # which may not fit in a byte
    gaps = gaps_of(experts).astype(np.uint8)
    return gaps[rng.integers(_ROUTE_ROWS, size=(_ROUTE_ROWS, model.layers))].reshape(
        _ROUTE_ROWS, -1
    )
