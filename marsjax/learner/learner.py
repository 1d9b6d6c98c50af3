"""One update: weigh and pack the groups, send the micro-batches, and sum up what happened."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from tqdm import tqdm

from marsjax import mesh as meshes
from marsjax.grpo import TokenStats
from marsjax.learner.config import LearnerConfig
from marsjax.learner.packing import Batch, Packed, pack, with_routes
from marsjax.learner.programs import Setup
from marsjax.records import Sample


class LearnerCommands(Protocol):
    """What a learner asks of its devices: a `LearnerDevice`, or its proxy for many hosts."""

    @property
    def setup(self) -> Setup: ...
    def score(self, batch: Batch, reference: bool = False, /) -> np.ndarray: ...
    def add_gradient(self, batch: Batch) -> tuple[float, TokenStats]: ...
    def take_step(self, rate: float) -> tuple[float, bool]: ...


class Update:
    """One update's inputs, and its metrics once a `Learner` has run it."""

    def __init__(
        self,
        groups: Sequence[Sequence[Sample]],
        version: int,
        rate: float,
        zero_variance_samples: Mapping[str, float] | None = None,
    ) -> None:
        """`version` is that of the weights to be trained, and `rate` is the learning rate.

        `zero_variance_samples` counts, by role, the samples of groups with equal rewards. They
        cost no compute, but count in the denominator of `--loss_mean=role`.
        """
        self.groups = groups
        self.version = version
        self.rate = rate
        self.zero_variance_samples = zero_variance_samples or {}
        self.metrics: dict[str, Any] = {}


class Learner:
    """The host side of training: it turns groups of samples into the devices' micro-batches."""

    def __init__(
        self, device: LearnerCommands, config: LearnerConfig, row_lengths: Sequence[int]
    ) -> None:
        self._device = device
        self._config = config
        self._row_lengths = row_lengths

    def update(
        self,
        groups: Sequence[Sequence[Sample]],
        version: int,
        rate: float,
        zero_variance_samples: Mapping[str, float] | None = None,
    ) -> dict[str, Any]:
        """Runs a whole `Update` of these arguments, and returns its metrics."""
        update = Update(groups, version, rate, zero_variance_samples)
        for _ in self.micro_batches(update):
            pass
        return update.metrics

    def micro_batches(self, update: Update) -> Iterator[None]:
        """Runs an update, and yields before each micro-batch so that the caller can save or stop.

        It sets `update.metrics` when it is exhausted.
        """
        count = min(self._config.mini_batches, len(update.groups))
        shares = {role: total / count for role, total in update.zero_variance_samples.items()}
        # All are scored before the first step, which would change the old log-probs.
        mini_batches: list[list[Packed]] = [[] for _ in range(count)]
        for index, mini_batch in enumerate(mini_batches):
            for packed in self._pack(update.groups[index::count], shares):
                yield
                mini_batch.append(self._scored(packed, needs_old=index > 0))

        tally, losses, steps = _Tally(update.version), [], []
        total = sum(map(len, mini_batches))
        with tqdm(total=total, desc="update", leave=False, disable=None) as bar:
            for mini_batch in mini_batches:
                losses.append(0.0)
                for packed in mini_batch:
                    yield
                    loss, stats = self._device.add_gradient(self._routed(packed))
                    losses[-1] += loss
                    tally.add(packed, stats)
                    bar.update()
                steps.append(self._device.take_step(update.rate))
        update.metrics = {
            "loss": float(np.mean(losses)),
            "grad_norm": float(np.mean([norm for norm, _ in steps])),
            "nonfinite_steps": sum(not finite for _, finite in steps),
            "learning_rate": update.rate,
            **tally.metrics(),
        }

    def _pack(
        self, groups: Sequence[Sequence[Sample]], zero_variance_samples: Mapping[str, float]
    ) -> Iterator[Packed]:
        samples = [sample for group in groups for sample in group]
        weights = token_weights(samples, self._config.loss_mean, zero_variance_samples)
        rows = meshes.batch_shards(self._device.setup.mesh)
        yield from pack(samples, weights, self._row_lengths, rows)

    def _scored(self, packed: Packed, needs_old: bool) -> Packed:
        batch = packed.batch
        columns: dict[str, Any] = {}
        if needs_old:
            columns["old_logp"] = self._device.score(self._routed(packed))
        if self._device.setup.objective.kl_weight:
            columns["reference_logp"] = self._device.score(batch, True)
        return packed._replace(batch=batch._replace(targets=batch.targets._replace(**columns)))

    def _routed(self, packed: Packed) -> Batch:
        model = self._device.setup.model
        if model.experts and self._config.replay_routing:
            return with_routes(packed, model.layers * model.experts_per_token)
        return packed.batch


def token_weights(
    samples: Sequence[Sample], loss_mean: str, flat: Mapping[str, float] | None = None
) -> list[float]:
    """Each sample's weight for one token, with one denominator for all micro-batches."""
    lengths = [len(sample.sampled) for sample in samples]
    if loss_mean == "token":
        return [1 / sum(lengths)] * len(samples)
    if loss_mean == "sample":
        return [1 / (len(samples) * length) for length in lengths]
    members = collections.Counter(sample.role for sample in samples)
    totals = {role: count + (flat or {}).get(role, 0) for role, count in members.items()}
    return [1 / (totals[sample.role] * len(sample.sampled)) for sample in samples]


class _Tally:
    def __init__(self, version: int) -> None:
        self._version = version
        self._per_token: dict[str, list[np.ndarray]] = collections.defaultdict(list)
        self._trained: collections.Counter[str] = collections.Counter()
        self._used = self._room = 0

    def add(self, packed: Packed, stats: TokenStats) -> None:
        targets, columns = packed.batch.targets, self._per_token
        start_logp = stats.logp if targets.old_logp is None else targets.old_logp
        self._used += packed.used_tokens
        self._room += packed.batch.tokens.size
        for sample, place in packed.places:
            fresh = sample.versions == self._version
            columns["logprob_gap"].append(np.abs(start_logp[place] - sample.logprobs)[fresh])
            columns["clipped"].append(np.asarray(stats.clipped[place]))
            columns["mastered"].append(np.asarray(stats.mastered[place]))
            columns[f"entropy/{sample.role}"].append(np.asarray(stats.entropy[place]))
            columns[f"staleness/{sample.role}"].append(self._version - sample.versions)
            if stats.overruled is not None:
                columns["routing_disagreement"].append(np.asarray(stats.overruled[place]))
            if targets.reference_logp is not None:
                gap = np.asarray(targets.reference_logp[place] - stats.logp[place])
                columns["kl"].append(np.expm1(gap) - gap)
            if sample.advantage:
                self._trained[f"trained_tokens/{sample.role}"] += int(
                    (~stats.mastered[place]).sum()
                )

    def metrics(self) -> dict[str, Any]:
        joined = {name: np.concatenate(parts) for name, parts in self._per_token.items()}
        means = {name: float(x.mean()) if len(x) else None for name, x in joined.items()}
        return {**means, **self._trained, "packing_fill": self._used / self._room}
