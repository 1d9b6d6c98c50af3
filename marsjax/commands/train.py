"""`marsjax train`: check everything, then play and update until `--steps`."""

import collections
import contextlib
import dataclasses
import math
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
from etils import epath
from tqdm import tqdm

from marsjax.agents.chat import Chat
from marsjax.agents.context import Stage
from marsjax.agents.system import System
from marsjax.commands.config import TrainConfig, training_flags
from marsjax.data import task_sets
from marsjax.engine.compilation import keep_compilations, prepare_xla, tune_compiler
from marsjax.engine.hosts import HostConfig, Hosts, join
from marsjax.engine.kernel_checks import checked_blueprint
from marsjax.engine.signals import stop_requests
from marsjax.engine.spec import Blueprint
from marsjax.engine.training import Engine
from marsjax.errors import Changed, MarsjaxError, require
from marsjax.evaluation.evaluator import evaluate
from marsjax.flags.parser import Flags
from marsjax.models.source import Model, open_model
from marsjax.report.reporter import Reporter
from marsjax.rollout.driver import Driver, Pause, no_pause
from marsjax.rollout.pipeline import Pipeline
from marsjax.sampler.sampler import Sampler
from marsjax.storage import digest
from marsjax.store.checkpoints import quieten_orbax
from marsjax.store.run_folder import KEEP_WEIGHTS, RunFolder
from marsjax.training import progress as display
from marsjax.training.checkpoint_manager import Keeper, Snapshot
from marsjax.training.profiling import Profiler

_OF_THE_HOSTS = {field.name for field in dataclasses.fields(HostConfig)}
_LAST_REPORT_SECONDS = 10  # after a signal or an error
_PHASES = "seconds/prefill", "seconds/decode", "seconds/tools"
_FREE_TO_CHANGE = re.compile(
    r"steps|mesh|patience|compilation_cache|keep_(checkpoints|every|weights)"
    r"|(checkpoint|eval|profile|report)_.*"
)


def train_flags(arguments: Sequence[str]) -> Flags:
    return training_flags(arguments, TrainConfig)


def main(arguments: Sequence[str]) -> None:
    flags = train_flags(arguments)
    if flags.wants_help:
        print(flags.help())
        return
    quieten_orbax()
    config = TrainConfig(**flags.build())
    backends = config.learner.attention_backend, *config.sampler_backends
    prepare_xla(backends, config.pipeline.deterministic)
    keep_compilations(config.run.compilation_cache)
    with join(config.hosts) as hosts:
        if hosts.index == 0:
            Training(flags, jax.devices(), hosts).run()
        else:
            _follow(config, _settings(flags), hosts)


def _follow(config: TrainConfig, settings: dict[str, str], hosts: Hosts) -> None:
    model = open_model(config.run.model)
    tune_compiler(jax.devices())
    blueprint = Blueprint.of(config, model, jax.devices())
    folder, theirs = hosts.start()
    ours = _agreement(settings, model, blueprint)
    differing = sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))
    require(not differing, f"this host differs from process 0 in {', '.join(differing)}")
    require(
        (epath.Path(folder) / "claim.json").exists(),
        f"this host cannot see {folder}; on many hosts --run_dir must be a bucket or a shared disk",
    )
    blueprint = checked_blueprint(blueprint, config)
    engine = Engine(config, model, blueprint, epath.Path(folder), hosts)
    with stop_requests(hosts.request_stop):
        hosts.follow(between=lambda: engine.checkpoints.busy)  # which raises a failed write


class Training:
    """What process 0 does."""

    def __init__(
        self, flags: Flags, devices: Sequence[jax.Device], hosts: Hosts | None = None
    ) -> None:
        """Finds every fault in the flags, data, model, mesh and folder before any compilation."""
        self.config = config = TrainConfig(**flags.build())
        self._hosts = hosts or Hosts()
        run, evaluation = config.run, config.evaluation
        self._flags = _settings(flags) | {"run_dir": run.run_dir or _default_run_dir(flags)}
        self._order = task_sets.training_order(config.tasks, run.seed)
        held_out = task_sets.held_out_tasks(config.tasks, evaluation.eval_data)
        self._held_out = held_out[: evaluation.eval_tasks or None]
        self._eval_settings = digest(flags.as_text("system", "evaluation", changed_only=True), 4)
        config.system.prepare()
        model = open_model(run.model)
        self._revision = model.revision
        self._stage = Stage(Chat(model.tokenizer, model.end_tokens), str(run.seed), config.longest)
        blueprint = Blueprint.of(config, model, devices)
        self._pipeline_config = config.pipeline.for_replicas(blueprint.sampler.shapes.replicas)
        for doubt in task_sets.doubts(self._order, self._held_out, config.system.grader):
            display.warn(doubt)
        if config.sampler.kv_cache_dtype == "float8" and not config.objective.importance_cap:
            display.warn(
                "an 8-bit cache samples from a slightly different policy, and --importance_cap=0 "
                "leaves the gradient uncorrected for that; try --importance_cap=2"
            )
        identity = {
            "system": run.system.rpartition(":")[2],
            "model": model.digest,
            "train_data": self._order.digest(),
            "seed": run.seed,
            **vars(config.lora),
        }
        with contextlib.ExitStack() as stack:
            self.folder = RunFolder(
                self._flags["run_dir"], identity, config.checkpoints.keep_weights
            )
            stack.callback(self.folder.close)
            agreement = _agreement(_settings(flags), model, blueprint)
            self._hosts.start((str(self.folder.path), agreement))
            tune_compiler(devices)
            blueprint = checked_blueprint(blueprint, config)
            display.say(f"{self.folder.path}: {blueprint.describe()}")
            self.engine = Engine(config, model, blueprint, self.folder.path, self._hosts)
            if self._hosts.count == 1:  # after a fault, a write on many hosts may never end
                stack.callback(self.engine.checkpoints.close)
            self._keeper = Keeper(config.checkpoints, self.engine, self._hosts, self.folder)
            self._profiler = Profiler(config.profile, self.folder.path)
            self._open = stack.pop_all()

    def close(self) -> None:
        """Waits for the last save, and frees the folder. `run` does it by itself."""
        self._open.close()

    def run(self) -> None:
        keeper, steps, saving = self._keeper, self.config.run.steps, self.config.checkpoints
        with stop_requests(self._hosts.request_stop), self._open, keeper.saving_on_error():
            step, sampler, pipeline = self._resume()
            reporter = Reporter(self.folder.path, self.config.report, display.warn)
            self._open.callback(reporter.close, _LAST_REPORT_SECONDS)
            while True:
                keeper.pause()
                self._stop_if_diverged()
                self._evaluate_if_due(step)
                reporter.refresh()
                if step >= steps:
                    reporter.close()
                    return keeper.wait()
                with self._profiler.during("rollout", step + 1):
                    seconds = self._play(pipeline)
                keeper.hold(step, pipeline.snapshot())  # a stop in the update keeps its groups
                with self._profiler.during("update", step + 1):
                    self._update(step, pipeline, seconds)
                step += 1
                sampler.restart(version=step)
                keeper.hold(step, pipeline.snapshot())
                if step == steps or _every(step, saving.checkpoint_every, saving.keep_every):
                    keeper.save()

    def load_latest_weights(self) -> int:
        """For `score` without `run`. Gives their step."""
        step, _ = self._keeper.restore()
        self.engine.refresh_sampler()
        return step

    def _resume(self) -> tuple[int, Sampler, Pipeline]:
        config = self.config
        step, saved = self._keeper.restore()
        sampler = self.engine.sampler(self._stage.chat.decode, version=step)
        pipeline = Pipeline(
            self._pipeline_config, config.system, self._order.task_at, sampler, self._stage
        )
        self._open.callback(pipeline.close)
        if saved is None:
            self._keeper.hold(step, pipeline.snapshot())
        elif step < config.run.steps:
            self._take_up(step, saved, pipeline)
        if finished := step > 0 and step >= config.run.steps:
            display.say(
                f"step {step} is saved, so nothing is left to train; raise --steps for more"
            )
        if aside := self.folder.begin(None if finished else self._flags, step, self._revision):
            display.say(
                f"no checkpoint holds the updates after step {step}; their logs are in {aside}"
            )
        self._first_step = step
        self.engine.refresh_sampler()
        return step, sampler, pipeline

    def _take_up(self, step: int, saved: dict[str, Any], pipeline: Pipeline) -> None:
        try:
            if saved["identity"] != self.folder.identity:
                raise Changed("the model, system, data or seed has changed")
            pipeline.restore(saved["pipeline"])
            display.say(display.resume_line(step, saved["pipeline"]))
        except Changed as change:
            if not self.config.checkpoints.keep_weights:
                raise MarsjaxError(f"{change}; undo that, or {KEEP_WEIGHTS}") from change
            pipeline.restart(saved["pipeline"])
            self._keeper.hold(step, pipeline.snapshot())
            display.say(f"resuming at step {step}, with its open tasks afresh: {change}")

    def _play(self, pipeline: Pipeline) -> float:
        settings, started = self._pipeline_config, time.monotonic()
        wanted = None if settings.synchronous else settings.groups_per_update
        with tqdm(total=wanted, desc="playing", unit="group", leave=False, disable=None) as bar:

            def pause() -> None:
                bar.update(pipeline.ready - bar.n)
                self._pause(pipeline.snapshot)

            pipeline.play(pause)
        return time.monotonic() - started

    def _pause(self, snapshot: Callable[[], Snapshot] | None = None) -> None:
        self._profiler.pause()
        self._keeper.pause(snapshot)

    def _update(self, step: int, pipeline: Pipeline, rollout_seconds: float) -> None:
        config, started = self.config, time.monotonic()
        batch, played = pipeline.take_batch()
        groups = [group.samples for group in batch if group.samples]
        flat = collections.Counter[str]()
        for group in batch:
            flat[group.record["role"]] += group.flat_samples
        rate = config.optimizer.rate_at(step, config.run.steps)
        row = {
            "step": step + 1,
            **self.engine.update(groups, flat, step, rate, self._pause),
            "groups": len(groups),
            **played,
            **{name: played.get(name, 0.0) for name in _PHASES},
            "seconds/rollout": rollout_seconds,
            "seconds/update": time.monotonic() - started,
        }
        row |= _rates(row, self.engine.sampling.setup.shapes.slots)
        self.folder.write_rollouts(step + 1, [group.record for group in batch])
        self.folder.append("metrics.jsonl", row)
        display.say(display.update_line(row, config.run.steps, config.role_names))

    def _evaluate_if_due(self, step: int) -> None:
        """Only between updates, when the cache is empty and so free for another sampler."""
        config, settings = self.config, self.config.evaluation
        due = step == 0 or step >= config.run.steps or _every(step, settings.eval_every)
        label = {"step": step, "data": settings.eval_data, "settings": self._eval_settings}
        done = any(label.items() <= row.items() for row in self.folder.rows("eval.jsonl"))
        if done or not (due and self._held_out):
            return
        started = time.monotonic()
        scores = self.score(config.system, step, self._keeper.pause)
        row = {**label, **scores, "seconds": time.monotonic() - started}
        self.folder.append("eval.jsonl", row)
        display.say(display.evaluation_line(row))

    def score(self, system: System, step: int, pause: Pause = no_pause) -> dict[str, Any]:
        """Evaluates `system` on the held-out tasks, under the sampler's present weights."""
        config, sampling = self.config, self.config.evaluation.sampling
        stage = dataclasses.replace(self._stage, seed=f"{self._stage.seed}/eval", sampling=sampling)
        sampler = self.engine.sampler(stage.chat.decode, step)
        driver = Driver(sampler, stage, config.pipeline.deterministic)
        slots = self.engine.sampling.setup.shapes.slots
        return evaluate(system, self._held_out, driver, 2 * slots, pause)

    def _stop_if_diverged(self) -> None:
        limit = self.config.run.max_nonfinite_updates
        latest = self.folder.rows("metrics.jsonl")[self._first_step :][-limit:]
        require(
            sum(bool(row["nonfinite_steps"]) for row in latest) < limit,
            f"{limit} updates in a row had a non-finite gradient and were not applied; "
            "try a lower --learning_rate or --dtype=float32",
        )


def _rates(row: dict[str, Any], slots: int) -> dict[str, float]:
    decoded, steps = row.get("decoded_tokens", 0), row.get("decode_steps", 0)
    return {
        "tokens_per_second": decoded / (row["seconds/rollout"] + row["seconds/update"]),
        "slot_occupancy": decoded / (slots * steps) if steps else math.nan,
    }


def _settings(flags: Flags, changed_only: bool = False) -> dict[str, str]:
    """The flags, less those that only say how this process finds the others."""
    text = flags.as_text(changed_only=changed_only)
    return {name: text[name] for name in text if name not in _OF_THE_HOSTS}


def _agreement(settings: dict[str, str], model: Model, blueprint: Blueprint) -> dict[str, str]:
    """Hosts that differ in any of these would run different programs, or different weights."""
    flags = {f"--{name}": text for name, text in settings.items() if name != "model"}
    return {**flags, "the model": model.digest, "the layout": blueprint.describe()}


def _every(step: int, *periods: int) -> bool:
    return any(period > 0 and step % period == 0 for period in periods)


def _default_run_dir(flags: Flags) -> str:
    """The same command finds its own folder again, and another command gets another."""
    changed = _settings(flags, changed_only=True)
    chosen = {name: changed[name] for name in changed if not _FREE_TO_CHANGE.fullmatch(name)}
    system = re.split(r"\W", flags.as_text()["system"])[-1]
    return f"runs/{system}-{digest(chosen, 4)}"
