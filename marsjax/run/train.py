"""`marsjax train`: check everything, then play and update until `--steps`."""

import collections
import contextlib
import dataclasses
import hashlib
import json
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from absl import logging
from etils import epath
from tqdm import tqdm

from marsjax.data.order import TaskOrder
from marsjax.data.tasks import load_tasks
from marsjax.errors import require
from marsjax.models.source import Model, open_model
from marsjax.rollout.chat import Chat
from marsjax.rollout.context import Stage
from marsjax.rollout.driver import Driver
from marsjax.rollout.evaluation import evaluate
from marsjax.rollout.ledger import Finished
from marsjax.rollout.pipeline import Pipeline
from marsjax.rollout.system import System
from marsjax.run import display
from marsjax.run.blueprint import Blueprint
from marsjax.run.config import RunConfig, TrainConfig
from marsjax.run.engine import Engine
from marsjax.run.flags import Flags
from marsjax.run.folder import RunFolder
from marsjax.run.hosts import HostConfig, Hosts, join
from marsjax.sampler.sampler import Sampler

_OF_THE_HOSTS = {field.name for field in dataclasses.fields(HostConfig)}
_FREE_TO_CHANGE = re.compile(r"steps|mesh|patience|checkpoint_every|keep_checkpoints|eval_.*")


def train_flags(arguments: Sequence[str]) -> Flags:
    return Flags.with_system(arguments, TrainConfig, RunConfig.system)


def main(arguments: Sequence[str]) -> None:
    flags = train_flags(arguments)
    if flags.wants_help:
        print(flags.help())
        return
    logging.set_verbosity(logging.ERROR)  # Orbax narrates every save
    config = TrainConfig(**flags.build())
    with join(config.hosts) as hosts:
        if hosts.index == 0:
            Training(flags, jax.devices(), hosts).run()
        else:
            _follow(config, _settings(flags), hosts)


def _follow(config: TrainConfig, settings: dict[str, str], hosts: Hosts) -> None:
    model = open_model(config.run.model)
    blueprint = Blueprint.of(config, model, jax.devices())
    folder, theirs = hosts.start()
    ours = _agreement(settings, model, blueprint)
    differing = sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))
    require(not differing, f"this host differs from process 0 in {', '.join(differing)}")
    require(
        (epath.Path(folder) / "run.json").exists(),
        f"this host cannot see {folder}; on many hosts --run_dir must be a bucket or a shared disk",
    )
    engine = Engine(config, model, blueprint, epath.Path(folder), hosts)
    with contextlib.closing(engine.checkpoints):
        hosts.follow()


class Training:
    """What process 0 does."""

    def __init__(
        self, flags: Flags, devices: Sequence[jax.Device], hosts: Hosts | None = None
    ) -> None:
        """Finds every fault in the flags, data, model, mesh and folder before any compilation."""
        self.config = config = TrainConfig(**flags.build())
        self._hosts = hosts or Hosts()
        run, evaluation = config.run, config.evaluation
        require(run.train_data, "--train_data is needed; try --flagfile=quickstart")
        self._flags = _settings(flags) | {"run_dir": run.run_dir or _default_run_dir(flags)}
        self._order = TaskOrder(load_tasks(run.train_data), run.seed)
        held_out = load_tasks(evaluation.eval_data) if evaluation.eval_data else []
        self._held_out = held_out[: evaluation.eval_tasks or None]
        self._eval_settings = _digest(flags.as_text("system", "evaluation", changed_only=True))
        config.system.prepare()
        model = open_model(run.model)
        self._stage = Stage(Chat(model.tokenizer, model.end_tokens), str(run.seed), config.longest)
        blueprint = Blueprint.of(config, model, devices)
        identity = {
            "system": run.system.rpartition(":")[2],
            "model": model.files.digest(),
            "train_data": self._order.digest(),
            "seed": run.seed,
        }
        self.folder = RunFolder(self._flags["run_dir"], identity)
        display.say(f"{self.folder.path}: {blueprint.describe()}")
        self._hosts.start((str(self.folder.path), _agreement(_settings(flags), model, blueprint)))
        self.engine = Engine(config, model, blueprint, self.folder.path, self._hosts)
        self._checkpoints = self.engine.checkpoints

    def run(self) -> None:
        config, engine, run = self.config, self.engine, self.config.run
        step = self._checkpoints.latest_step() or 0
        sampler = engine.sampler(self._stage.chat.decode, version=step)
        pipeline = Pipeline(
            config.pipeline, config.system, self._order.task_at, sampler, self._stage
        )
        with contextlib.closing(self._checkpoints), contextlib.closing(pipeline):
            self._resume(step, pipeline)
            engine.refresh_sampler()
            while True:
                with self._checkpoint(step, pipeline):
                    self._stop_if_diverged()
                    self._evaluate_if_due(step)
                    if step >= run.steps:
                        return
                    batch, row = self._play(pipeline, sampler)
                self._update(step, batch, row)
                step += 1
                sampler.restart(version=step)

    def load_latest_weights(self) -> int:
        """For `score` without `run`. Gives their step, and writes nothing."""
        if step := self._checkpoints.latest_step() or 0:
            self.engine.restore(step)
        self.engine.refresh_sampler()
        return step

    def _resume(self, step: int, pipeline: Pipeline) -> None:
        self._first_step = step
        if step:
            pipeline.restore(self.engine.restore(step)["pipeline"])
            display.say(f"resuming at step {step}")
        if aside := self.folder.begin(self._flags, step):
            display.say(
                f"no checkpoint holds the updates after step {step}; their logs are in {aside}"
            )

    @contextlib.contextmanager
    def _checkpoint(self, step: int, pipeline: Pipeline) -> Iterator[None]:
        """Saves this moment now if a save is due, and otherwise if what follows it fails."""
        run, host = self.config.run, {"pipeline": pipeline.snapshot()}

        def save() -> None:
            if step > (self._checkpoints.latest_step() or 0) and self._hosts.in_step:
                self.engine.save(step, host)

        if step == run.steps or _every(run.checkpoint_every, step):
            save()
        try:
            yield
        except BaseException:
            save()
            raise

    def _play(self, pipeline: Pipeline, sampler: Sampler) -> tuple[list[Finished], dict[str, Any]]:
        settings, started, counts = self.config.pipeline, time.monotonic(), sampler.counts.copy()
        wanted = None if settings.synchronous else settings.groups_per_update
        with tqdm(total=wanted, desc="playing", unit="group", leave=False, disable=None) as bar:
            batch, metrics = pipeline.next_batch(lambda ready: bar.update(ready - bar.n))
        seconds = time.monotonic() - started
        return batch, {**metrics, **sampler.counts - counts, "seconds/rollout": seconds}

    def _update(self, step: int, batch: list[Finished], played: dict[str, Any]) -> None:
        config, started = self.config, time.monotonic()
        groups = [group.samples for group in batch if group.samples]
        flat = collections.Counter[str]()
        for group in batch:
            flat[group.record["role"]] += group.flat_samples
        rate = config.optimizer.rate_at(step, config.run.steps)
        row = {
            "step": step + 1,
            **self.engine.update(groups, flat, step, rate),
            "groups": len(groups),
            **played,
            "seconds/update": time.monotonic() - started,
        }
        self.folder.write_rollouts(step + 1, [group.record for group in batch])
        self.folder.append("metrics.jsonl", row)
        display.say(display.update_line(row, config.run.steps, config.role_names))

    def _evaluate_if_due(self, step: int) -> None:
        """Only between updates, when the cache is empty and so free for another sampler."""
        config, settings = self.config, self.config.evaluation
        due = step == 0 or step >= config.run.steps or _every(settings.eval_every, step)
        label = {"step": step, "data": settings.eval_data, "settings": self._eval_settings}
        done = any(label.items() <= row.items() for row in self.folder.rows("eval.jsonl"))
        if done or not (due and self._held_out):
            return
        started = time.monotonic()
        row = {**label, **self.score(config.system, step), "seconds": time.monotonic() - started}
        self.folder.append("eval.jsonl", row)
        display.say(display.evaluation_line(row))

    def score(self, system: System, step: int) -> dict[str, Any]:
        """Evaluates `system` on the held-out tasks, under the sampler's present weights."""
        config, settings = self.config, self.config.evaluation
        sampling = {
            "temperature": settings.eval_temperature,
            "top_p": settings.eval_top_p,
            "top_k": 0,
        }
        stage = dataclasses.replace(self._stage, seed=f"{self._stage.seed}/eval", sampling=sampling)
        sampler = self.engine.sampler(stage.chat.decode, step)
        driver = Driver(sampler, stage, config.pipeline.deterministic)
        slots = self.engine.sampling.setup.shapes.replicas * config.sampler.slots
        return evaluate(system, self._held_out, driver, max_open_tasks=2 * slots)

    def _stop_if_diverged(self) -> None:
        limit = self.config.run.max_nonfinite_updates
        latest = self.folder.rows("metrics.jsonl")[self._first_step :][-limit:]
        require(
            sum(bool(row["nonfinite_steps"]) for row in latest) < limit,
            f"{limit} updates in a row had a non-finite gradient and were not applied; "
            "try a lower --learning_rate or --dtype=float32",
        )


def _settings(flags: Flags, changed_only: bool = False) -> dict[str, str]:
    """The flags, less those that only say how this process finds the others."""
    text = flags.as_text(changed_only=changed_only)
    return {name: text[name] for name in text if name not in _OF_THE_HOSTS}


def _agreement(settings: dict[str, str], model: Model, blueprint: Blueprint) -> dict[str, str]:
    """Hosts that differ in any of these would run different programs, or different weights."""
    flags = {f"--{name}": text for name, text in settings.items() if name != "model"}
    return {**flags, "the model": model.files.digest(), "the layout": blueprint.describe()}


def _every(period: int, step: int) -> bool:
    return period > 0 and step % period == 0


def _default_run_dir(flags: Flags) -> str:
    """The same command finds its own folder again, and another command gets another."""
    changed = _settings(flags, changed_only=True)
    chosen = {name: changed[name] for name in changed if not _FREE_TO_CHANGE.fullmatch(name)}
    system = re.split(r"\W", flags.as_text()["system"])[-1]
    return f"runs/{system}-{_digest(chosen)}"


def _digest(flags: dict[str, str]) -> str:
    return hashlib.blake2b(json.dumps(flags).encode(), digest_size=4).hexdigest()
