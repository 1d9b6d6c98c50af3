"""`marsjax evaluate`: several samples of each task of several files, and their scores."""

import contextlib
from collections.abc import Mapping, Sequence

from marsjax import console
from marsjax.agents.runtime import RolloutConfig
from marsjax.commands import naming
from marsjax.commands.config import EvaluateConfig
from marsjax.commands.load import open_engine, rollout_config
from marsjax.commands.parsing import inference_flags
from marsjax.data import task_sets
from marsjax.engine.inference import InferenceEngine
from marsjax.engine.weights_source import WeightsSource
from marsjax.errors import require
from marsjax.evaluation.evaluator import Evaluator
from marsjax.evaluation.samples import missing_samples, wanted_samples
from marsjax.evaluation.scores import score_file
from marsjax.evaluation.summary import passes, summary
from marsjax.evaluation.table import score_table
from marsjax.flags.command_line import Flags
from marsjax.records import Task
from marsjax.rollout.driver import Driver
from marsjax.storage import digest
from marsjax.store.evaluation_folder import EvaluationFolder
from marsjax.store.run_folder import folder_path

Files = Mapping[str, Sequence[Task]]
"""Each file's tasks, by the name under which it was given."""


def main(arguments: Sequence[str]) -> None:
    """Runs the command."""
    flags = inference_flags(arguments, EvaluateConfig)
    if flags.wants_help:
        print(flags.help())
        return
    config = EvaluateConfig(**flags.build())
    scoring = config.scoring
    require(
        scoring.selected_passes != range(0),
        f"no count of {scoring.samples} --samples lies between --min_passes and --max_passes",
    )
    files = {
        name: task_sets.held_out_tasks(scoring, name, scoring.eval_tasks)
        for name in task_sets.source_names(scoring.eval_data)
    }
    require(files, "evaluate needs --eval_data")
    with open_engine(config) as engine:
        if engine is None:
            return
        settings = rollout_config(config, engine)
        with contextlib.closing(_open_folder(flags, config, engine.source)) as folder:
            _run_missing_samples(config, files, engine, settings, folder)
            _report_scores(config, files, engine.source, folder)


def _open_folder(flags: Flags, config: EvaluateConfig, source: WeightsSource) -> EvaluationFolder:
    """Returns the evaluation's folder. More samples, tasks or files go on in the same one."""
    identity = naming.evaluation_identity(flags, ("sampling", "endpoints"), config, source.model)
    identity["the weights"] = digest([source.model.digest, source.checksums], 8)
    default = f"runs/evaluation-{digest(identity, 4)}"
    if source.run:
        default = f"{source.run.path}/evaluations/step_{source.step}-{digest(identity, 4)}"
    path = folder_path(config.scoring.output or default)
    return EvaluationFolder(path, identity, source.description)


def _run_missing_samples(
    config: EvaluateConfig,
    files: Files,
    engine: InferenceEngine,
    settings: RolloutConfig,
    folder: EvaluationFolder,
) -> None:
    wanted = wanted_samples(config.system, files, config.scoring.samples)
    missing = missing_samples(wanted, folder)
    console.say(f"weights: {engine.source.description}")
    console.say(f"{folder.path}: {len(missing):,} of {len(wanted):,} samples are left")
    if not missing:
        return
    driver = Driver(engine.new_sampler(), settings, deterministic=False)
    evaluator = Evaluator(config.system, missing, driver, engine.slots, folder)
    with contextlib.closing(evaluator):
        while not evaluator.done:
            evaluator.step()


def _report_scores(
    config: EvaluateConfig, files: Files, source: WeightsSource, folder: EvaluationFolder
) -> None:
    """Prints and stores each file's summary, and the tasks that the flags select."""
    scoring, results, selected = config.scoring, {}, []
    for name, tasks in files.items():
        scores = score_file(config.system, tasks, scoring.samples, folder)
        result = {**scores.counts, "samples": scoring.samples, "lower_bounds": scores.lower_bounds}
        if scores.scored:
            result |= summary(config.system, [each for _, each in scores.scored], scores.means)
        results[name] = result
        console.say(score_table(name, result))
        for warning in scores.warnings:
            console.warn(warning)
        if scores.outages:
            console.warn("the same command tries the samples that met an outage again")
        for task, samples in scores.scored:
            if passes(samples) in (scoring.selected_passes or ()):
                selected.append((task, passes(samples)))

    folder.write_scores(source.step, results)
    if source.run and not scoring.output:
        console.say(f"marsjax report --run_dir={config.run.run_dir} adds these to the run's page")
    if scoring.selected_passes:
        console.say(f"{len(selected):,} tasks are in {folder.write_selected(selected)}")
    require(any(result["n"] for result in results.values()), "no task could be scored")
