"""`marsjax train`: check everything, then play and update until `--steps`."""

import contextlib
import dataclasses
import hashlib
import json
import re
import time
from collections.abc import Sequence

import jax
from absl import logging
from tqdm import tqdm

from marsjax.data.order import TaskOrder
from marsjax.data.tasks import load_tasks
from marsjax.errors import require
from marsjax.models.source import open_model
from marsjax.rollout.chat import Chat
from marsjax.rollout.context import Stage
from marsjax.rollout.driver import Driver
from marsjax.rollout.evaluation import evaluate
from marsjax.rollout.pipeline import Pipeline
from marsjax.run import display
from marsjax.run.checkpoints import Checkpoints
from marsjax.run.engine import Blueprint, Engine
from marsjax.run.flags import Flags
from marsjax.run.folder import RunFolder
from marsjax.sampler.sampler import Sampler

_FREE_TO_CHANGE = ("steps", "checkpoint_every", "keep_checkpoints", "patience", "mesh")


def main(arguments: Sequence[str]) -> None:
    flags = Flags(arguments)
    if flags.wants_help:
        print(flags.help())
        return
    logging.set_verbosity(logging.ERROR)  # Orbax narrates every save
    Training(flags, jax.devices()).run()


class Training:
    def __init__(self, flags: Flags, devices: Sequence[jax.Device]) -> None:
        """Finds every fault in the flags, data, model, mesh and folder before any compilation."""
        self.config = config = flags.config()
        run, evaluation = config.run, config.evaluation
        self._flags = flags.as_text() | {"run_dir": run.run_dir or _default_run_dir(flags)}
        self._order = TaskOrder(load_tasks(run.train_data), run.seed)
        held_out = load_tasks(evaluation.eval_data) if evaluation.eval_data else []
        self._held_out = held_out[: evaluation.eval_tasks or None]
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
        self.engine = Engine(config, model, blueprint)

    def run(self) -> None:
        config, engine, run = self.config, self.engine, self.config.run
        checkpoints = Checkpoints(self.folder.path / "checkpoints", run.keep_checkpoints)
        step = checkpoints.latest_step() or 0
        sampler = engine.sampler(self._stage.chat.decode, version=step)
        pipeline = Pipeline(
            config.pipeline, config.system, self._order.task_at, sampler, self._stage
        )
        with contextlib.closing(checkpoints), contextlib.closing(pipeline):
            if step:
                engine.learning.state, host = checkpoints.restore(step, engine.learning.state)
                pipeline.restore(host["pipeline"])
                display.say(f"resuming at step {step} of {run.steps}")
            self.folder.begin(self._flags, step)
            engine.refresh_sampler()
            self._evaluate_if_due(step)

            while step < run.steps:
                self._play_and_update(pipeline, sampler, step)
                step += 1
                sampler.restart(version=step)
                self._stop_if_diverged()
                if step == run.steps or _every(run.checkpoint_every, step):
                    checkpoints.save(step, engine.learning.state, {"pipeline": pipeline.snapshot()})
                self._evaluate_if_due(step)

    def _play_and_update(self, pipeline: Pipeline, sampler: Sampler, step: int) -> None:
        config, started, counts = self.config, time.monotonic(), sampler.counts.copy()
        wanted = None if config.pipeline.synchronous else config.pipeline.groups_per_update
        with tqdm(total=wanted, desc="playing", unit="group", leave=False, disable=None) as bar:
            batch, rollout_metrics = pipeline.next_batch(lambda ready: bar.update(ready - bar.n))
        played = time.monotonic()
        groups = [group.samples for group in batch if group.samples]
        rate = config.optimizer.rate_at(step, config.run.steps)
        row = {
            "step": step + 1,
            **self.engine.update(groups, step, rate),
            "groups": len(groups),
            **rollout_metrics,
            **sampler.counts - counts,
            "seconds/rollout": played - started,
            "seconds/update": time.monotonic() - played,
        }
        self.folder.write_rollouts(step + 1, [group.record for group in batch])
        self.folder.append("metrics.jsonl", row)
        display.say(display.update_line(row, config.run.steps, config.role_names))

    def _evaluate_if_due(self, step: int) -> None:
        """Only between updates, when the cache is empty and so free for another sampler."""
        settings = self.config.evaluation
        due = step in (0, self.config.run.steps) or _every(settings.eval_every, step)
        if not (due and self._held_out) or any(
            r["step"] == step for r in self.folder.rows("eval.jsonl")
        ):
            return
        sampling = {
            "temperature": settings.eval_temperature,
            "top_p": settings.eval_top_p,
            "top_k": 0,
        }
        stage = dataclasses.replace(self._stage, seed=f"{self._stage.seed}/eval", sampling=sampling)
        sampler = self.engine.sampler(stage.chat.decode, step)
        driver = Driver(sampler, stage, self.config.pipeline.deterministic)
        shapes = self.engine.sampling.setup.shapes
        started = time.monotonic()
        scores = evaluate(
            self.config.system,
            self._held_out,
            driver,
            2 * shapes.replicas * shapes.slot_buckets[-1],
        )
        row = {"step": step, **scores, "seconds": time.monotonic() - started}
        self.folder.append("eval.jsonl", row)
        display.say(display.evaluation_line(row))

    def _stop_if_diverged(self) -> None:
        limit = self.config.run.max_nonfinite_updates
        latest = self.folder.rows("metrics.jsonl")[-limit:]
        require(
            sum(bool(row["nonfinite_steps"]) for row in latest) < limit,
            f"{limit} updates in a row had a non-finite gradient and were not applied; "
            "try a lower --learning_rate or --dtype=float32",
        )


def _every(period: int, step: int) -> bool:
    return period > 0 and step % period == 0


def _default_run_dir(flags: Flags) -> str:
    """The same command finds its own folder again, and another command gets another."""
    chosen = {k: v for k, v in flags.as_text(changed_only=True).items() if k not in _FREE_TO_CHANGE}
    digest = hashlib.blake2b(json.dumps(chosen).encode(), digest_size=3).hexdigest()
    system = re.split(r"\W", flags.as_text()["system"])[-1]
    return f"runs/{system}-{digest}"
