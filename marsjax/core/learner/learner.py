"""The host's side of an update: it turns groups of samples into micro-batches, and sums metrics.

`token_weights` gives each token its share of the loss, `packing.py` lays the samples out in rows,
and the worker runs `programs.py` on each micro-batch, with the loss in `objective.py`.
"""

import collections
import concurrent.futures
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from tqdm import tqdm

from marsjax.core.learner.config import LearnerConfig
from marsjax.core.learner.movement import mean_kl, probes
from marsjax.core.learner.packing import (
    Batch,
    Layout,
    Packed,
    layouts,
    pack,
    with_masks,
    with_routes,
)
from marsjax.core.learner.programs import Losses, Setup
from marsjax.core.objective import TokenStats
from marsjax.core.records import Sample
from marsjax.devices import mesh as meshes

_QUEUED_TOKENS = 2048
"""How many tokens of short rows a device is given at once, so that it never waits for one."""


class LearningWorker(Protocol):
    """The part of `engine/worker.py` that a learner uses."""

    learner_setup: Setup

    def score(self, batch: Batch, reference: bool = False) -> np.ndarray: ...
    def add_gradient(self, batch: Batch, supervised: bool = False) -> Losses: ...
    def take_step(self, rate: float) -> tuple[float, bool]: ...


class Update:
    """One update's inputs, and its metrics once a `Learner` has run it."""

    def __init__(
        self,
        groups: Sequence[Sequence[Sample]],
        version: int,
        rate: float,
        flat_samples: Mapping[str, float] | None = None,
    ) -> None:
        """`version` is that of the weights to be trained, and `rate` is the learning rate.

        `flat_samples` counts, by role, the samples of groups that teach nothing. They
        cost no compute, but count in the denominators of `--loss_mean=role` and `constant`.
        """
        self.groups = groups
        self.version = version
        self.rate = rate
        self.flat_samples = flat_samples or {}
        self.metrics: dict[str, Any] = {}


@dataclasses.dataclass
class SupervisedStep:
    """One step on some samples' cross-entropy, and its metrics once a `Learner` has run it."""

    micro_batches: list[Packed]
    rate: float
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)


class Learner:
    """Runs updates and supervised steps on a worker."""

    def __init__(
        self, worker: LearningWorker, config: LearnerConfig, row_lengths: Sequence[int]
    ) -> None:
        self._worker = worker
        self._setup = worker.learner_setup
        self._config = config
        self._row_lengths = row_lengths

    @property
    def longest_row(self) -> int:
        """The most tokens that a sample may have."""
        return max(self._row_lengths)

    def update(
        self,
        groups: Sequence[Sequence[Sample]],
        version: int,
        rate: float,
        flat_samples: Mapping[str, float] | None = None,
    ) -> dict[str, Any]:
        """Runs a whole `Update` of these arguments, and returns its metrics."""
        update = Update(groups, version, rate, flat_samples)
        for _ in self.micro_batches(update):
            pass
        return update.metrics

    def micro_batches(self, update: Update) -> Iterator[None]:
        """Runs an update, and yields before each micro-batch so that the caller can save or stop.

        It sets `update.metrics` when it is exhausted.
        """
        count = min(self._config.mini_batches, len(update.groups))
        shares = {role: total / count for role, total in update.flat_samples.items()}
        mini_batches = [
            self._layouts(update.groups[index::count], shares) for index in range(count)
        ]
        # All are scored before the first step, which would change the old log-probs.
        scores: dict[Layout, dict[str, Any]] = {}
        for index, mini_batch in enumerate(mini_batches):
            if index > 0 or self._setup.objective.kl_weight:
                for layout, packed in self._prefetched(mini_batch):
                    yield
                    scores[layout] = self._logprobs(packed.batch, needs_old=index > 0)

        token_metrics = _TokenMetrics(update.version)
        losses, steps = [], []
        all_layouts = list(itertools.chain(*mini_batches))
        probed = probes(all_layouts, update.version)
        start_logps: dict[Layout, Any] = {}
        with tqdm(total=len(all_layouts), desc="update", leave=False, disable=None) as bar:
            for mini_batch in mini_batches:
                losses.append(0.0)
                for layout, packed in self._prefetched(mini_batch):
                    yield
                    targets = packed.batch.targets._replace(**scores.pop(layout, {}))
                    packed = packed._replace(batch=packed.batch._replace(targets=targets))
                    loss, stats = jax.device_get(self._worker.add_gradient(packed.batch))
                    losses[-1] += float(loss)
                    token_metrics.add(packed, stats)
                    if layout in probed:
                        start_logps[layout] = _start_logp(packed, stats)
                    bar.update()
                steps.append(self._worker.take_step(update.rate))
        update.metrics = {
            "loss": float(np.mean(losses)),
            "grad_norm": float(np.mean([norm for norm, _ in steps])),
            "nonfinite_steps": sum(not finite for _, finite in steps),
            "learning_rate": update.rate,
            **token_metrics.metrics(),
        }
        if start_logps:
            update.metrics["update_kl"] = self._kl_since(start_logps)

    def supervised_step(self, samples: Sequence[Sample], rate: float) -> SupervisedStep:
        """Packs samples whose advantages are 1. It uses no device, so any thread may call it."""
        rows = meshes.batch_shards(self._setup.mesh)
        weights = token_weights(samples, LearnerConfig(loss_mean="token"))
        micro_batches = pack(samples, weights, self._row_lengths, rows, self._setup.chunk_size)
        return SupervisedStep(micro_batches, rate)

    def supervised_micro_batches(self, step: SupervisedStep) -> Iterator[None]:
        """Runs a supervised step, and yields wherever the caller can save or stop.

        At the first yield the devices have work, and the host is about to wait for them.
        """
        loss, count = 0.0, max(1, _QUEUED_TOKENS // self.longest_row)
        for start in range(0, len(step.micro_batches), count):
            batches = list(
                map(self._with_replayed_routes, step.micro_batches[start : start + count])
            )
            started = [self._worker.add_gradient(batch, supervised=True) for batch in batches]
            yield
            for batch, (_, stats) in zip(batches, started, strict=True):
                loss -= float((batch.targets.weight * np.asarray(stats.logp)).sum())
            yield
        norm, finite = self._worker.take_step(step.rate)
        step.metrics = {"loss": loss, "grad_norm": norm, "nonfinite_steps": int(not finite)}

    def _layouts(
        self, groups: Sequence[Sequence[Sample]], flat_samples: Mapping[str, float]
    ) -> list[Layout]:
        """Returns the layouts of one mini-batch's groups, with their loss weights."""
        adapter_of = self._setup.model.adapter_of
        samples = [
            dataclasses.replace(sample, adapter=adapter_of(sample.role))
            for group in groups
            for sample in group
        ]
        weights = token_weights(samples, self._config, flat_samples)
        rows = meshes.batch_shards(self._setup.mesh)
        return layouts(samples, weights, self._row_lengths, rows, self._setup.chunk_size)

    def _prefetched(self, mini_batch: Sequence[Layout]) -> Iterator[tuple[Layout, Packed]]:
        """Yields each layout with its micro-batch, made while the devices work on the last one."""

        def lay_out(layout: Layout) -> Packed:
            packed = layout.lay_out()
            packed = packed._replace(batch=with_masks(packed, self._setup.vocab_size))
            return packed._replace(batch=self._with_replayed_routes(packed))

        with concurrent.futures.ThreadPoolExecutor(1, "marsjax-pack") as packer:
            coming = packer.submit(lay_out, mini_batch[0])
            for index, layout in enumerate(mini_batch):
                packed = coming.result()
                if index + 1 < len(mini_batch):
                    coming = packer.submit(lay_out, mini_batch[index + 1])
                yield layout, packed

    def _logprobs(self, batch: Batch, needs_old: bool) -> dict[str, np.ndarray]:
        """Returns the old and reference log-probs that a micro-batch's loss needs, by column.

        The first mini-batch needs no old ones, since the weights have not changed yet.
        """
        columns = {}
        if needs_old:
            columns["old_logp"] = self._worker.score(batch)
        if self._setup.objective.kl_weight:
            without_routes = batch._replace(routes=None)
            columns["reference_logp"] = self._worker.score(without_routes, reference=True)
        return columns

    def _kl_since(self, start_logps: Mapping[Layout, np.ndarray]) -> float:
        """Returns the KL divergence between micro-batches' old log-probs and the present ones."""
        before, after = [], []
        for layout, packed in self._prefetched(list(start_logps)):
            is_target = packed.batch.targets.weight != 0
            before.append(start_logps[layout][is_target])
            after.append(self._worker.score(packed.batch)[is_target])
        return mean_kl(np.concatenate(before), np.concatenate(after))

    def _with_replayed_routes(self, packed: Packed) -> Batch:
        """Returns the batch, with the sampler's choice of experts if routing is replayed."""
        model = self._setup.model
        if model.experts and self._config.replay_routing:
            return with_routes(packed, model.layers * model.experts_per_token)
        return packed.batch


def token_weights(
    samples: Sequence[Sample],
    config: LearnerConfig,
    flat_samples: Mapping[str, float] | None = None,
) -> list[float]:
    """Returns, for each sample, the loss weight of one of its tokens.

    The denominators are over all of `samples`, so the micro-batches' losses simply add up.
    """
    lengths = [int(sample.chosen.sum()) for sample in samples]
    samples_by_role = collections.Counter(sample.role for sample in samples)
    untrained = flat_samples or {}
    totals = {role: count + untrained.get(role, 0) for role, count in samples_by_role.items()}
    denominators: list[float]
    if config.loss_mean == "token":
        denominators = [sum(lengths)] * len(samples)
    elif config.loss_mean == "sample":
        denominators = [len(samples) * length for length in lengths]
    elif config.loss_mean == "role":
        denominators = [totals[each.role] * n for each, n in zip(samples, lengths, strict=True)]
    else:
        all_samples = len(samples) + sum(untrained.values())
        denominators = [all_samples * config.loss_length] * len(samples)
    return [
        config.weight_of_role.get(sample.role, 1) / denominator
        for sample, denominator in zip(samples, denominators, strict=True)
    ]


def _start_logp(packed: Packed, stats: TokenStats) -> Any:
    """Returns the targets' log-probs under the weights with which the update began."""
    old_logp = packed.batch.targets.old_logp
    return stats.logp if old_logp is None else old_logp


class _TokenMetrics:
    """Collects the statistics of an update's trained tokens, to average them."""

    def __init__(self, version: int) -> None:
        """`version` is that of the weights being trained."""
        self._version = version
        self._sums: dict[str, float] = collections.defaultdict(float)
        self._counts: collections.Counter[str] = collections.Counter()
        self._trained: collections.Counter[str] = collections.Counter()
        self._used_tokens = self._capacity = 0

    def add(self, packed: Packed, stats: TokenStats) -> None:
        """Records the statistics of one micro-batch's targets."""
        targets = packed.batch.targets
        start_logp = _start_logp(packed, stats)
        self._used_tokens += packed.used_tokens
        self._capacity += packed.batch.tokens.size
        for sample, (row, places) in packed.target_spans:
            span = row, places.start + np.flatnonzero(sample.chosen)
            versions = sample.versions[sample.chosen]
            gaps = np.abs(start_logp[span] - sample.logprobs[sample.chosen])
            self._add("logprob_gap", gaps[versions == self._version])
            self._add("clipped", stats.clipped[span])
            self._add("mastered", stats.mastered[span])
            self._add(f"entropy/{sample.role}", stats.entropy[span])
            self._add(f"staleness/{sample.role}", self._version - versions)
            if stats.routing_disagreement is not None:
                self._add("routing_disagreement", stats.routing_disagreement[span])
            if stats.importance_masked is not None:
                self._add("importance_masked", stats.importance_masked[span])
            if targets.reference_logp is not None:
                gap = np.asarray(targets.reference_logp[span] - stats.logp[span])
                self._add("kl", np.expm1(gap) - gap)
            if sample.advantage:
                trained_tokens = int((~stats.mastered[span]).sum())
                self._trained[f"trained_tokens/{sample.role}"] += trained_tokens

    def metrics(self) -> dict[str, Any]:
        """Returns the means (None over no tokens), the trained tokens and how full rows were."""
        means = {name: self._sums[name] / n if n else None for name, n in self._counts.items()}
        return {**means, **self._trained, "packing_fill": self._used_tokens / self._capacity}

    def _add(self, name: str, values: Any) -> None:
        self._sums[name] += float(values.sum(dtype=np.float64))
        self._counts[name] += len(values)
