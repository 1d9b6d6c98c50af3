"""`marsjax evaluate`: several samples of each task of several files, and their scores."""

import collections
import contextlib
import functools
from typing import Any

from marsjax.commands.config import EvaluateConfig
from marsjax.commands.load import open_engine, rollout_config
from marsjax.commands.parsing import EVALUATE
from marsjax.core.agents.system import legend_of, require_scores
from marsjax.errors import require
from marsjax.evaluation.demonstrating import label_warnings, rewarded_chats, roll_out
from marsjax.evaluation.evaluation import Evaluation, held_out_files
from marsjax.evaluation.scores import is_unscored
from marsjax.evaluation.summary import passes
from marsjax.evaluation.table import score_table
from marsjax.files import console
from marsjax.startup.weights_source import WeightsSource
from marsjax.store.evaluation_folder import EvaluationFolder, folder_identity
from marsjax.store.identity import EvaluationIdentity
from marsjax.store.run_folder import folder_path

PARSER = EVALUATE


def run(config: EvaluateConfig) -> dict[str, Any]:
    """Evaluates, and returns the figures that `marsjax.evaluate` describes."""
    scoring = config.scoring
    require(
        scoring.selected_passes != range(0),
        f"no count of {scoring.samples} --samples lies between --min_passes and --max_passes",
    )
    files = held_out_files(scoring, scoring, config.needs_references, not config.searches)
    require(files, "evaluate needs --eval_data")
    if not scoring.demonstrate:
        require_scores(config.system)
    with open_engine(config) as engine:
        if engine is None:
            return {}
        settings = rollout_config(config, engine)
        if engine.source.is_latest:  # only loading shows which step that is, and so the folder
            engine.load_weights()
        template = engine.source.model.tokenizer.chat_template
        identity = EvaluationIdentity.of(config.settings, config.system, template)
        with contextlib.closing(_open_folder(config, identity, engine.source)) as folder:
            evaluation = Evaluation(
                system=config.system,
                files=files,
                samples=scoring.samples,
                vote=scoring.eval_vote,
                folder=folder,
                new_sampler=engine.new_sampler,
                slots=engine.slots,
                rollout_config=settings,
            )
            console.say(f"weights: {engine.source.description}")
            left, total = evaluation.progress
            console.say(f"{folder.path}: {left:,} of {total:,} samples are left to answer")
            results = {}
            if scoring.demonstrate:
                _demonstrate(evaluation)
            else:
                for _ in evaluation.steps():
                    pass
                settings.failures.require_successes()
                results = _report_scores(config, evaluation, identity, engine.source)
            return {"output": str(folder.path), "step": engine.source.step, "files": results}


def _open_folder(
    config: EvaluateConfig, identity: EvaluationIdentity, source: WeightsSource
) -> EvaluationFolder:
    """Returns the evaluation's folder. More samples, tasks or files go on in the same one."""
    identity = folder_identity(identity, [source.model.digest, source.checksums])
    if config.scoring.demonstrate:
        identity = identity.with_input("--demonstrate", "true")
    default = f"runs/evaluation-{identity.digest}"
    if source.run:
        default = f"{source.run.path}/evaluations/step_{source.step}-{identity.digest}"
    path = folder_path(config.scoring.output or default)
    return EvaluationFolder(path, identity.inputs, source.description)


def _demonstrate(evaluation: Evaluation) -> None:
    """Rolls out the tasks, and writes their rewarded turns."""
    for _ in evaluation.run(functools.partial(roll_out, evaluation.system), evaluation.wanted):
        pass
    results = [evaluation.folder.results[sample.key] for sample in evaluation.wanted]
    if failed := sum(result.error is not None for result in results):
        console.warn(f"{failed:,} samples met an outage or too long a prompt")
    chats = list(rewarded_chats(evaluation.folder, evaluation.wanted))
    require(
        chats,
        "no turn was rewarded, so there is nothing to demonstrate; the teacher may need more "
        "tokens for its replies, or be too weak for the task",
    )
    path = evaluation.folder.write_demonstrations(chats)
    counts = collections.Counter(chat["role"] for chat in chats)
    by_role = ", ".join(f"{role} {count:,}" for role, count in counts.items())
    console.say(f"{len(chats):,} rewarded turns ({by_role}) are in {path}")
    for warning in label_warnings(chats):
        console.warn(warning)


def _report_scores(
    config: EvaluateConfig,
    evaluation: Evaluation,
    identity: EvaluationIdentity,
    source: WeightsSource,
) -> dict[str, Any]:
    """Prints, stores and returns each file's summary. It also stores the selected tasks."""
    scoring, folder, results, selected = config.scoring, evaluation.folder, {}, []
    has_a_score = False
    for name, tasks in evaluation.files.items():
        scores, result = evaluation.result(name)
        results[name] = result
        console.say(score_table(name, result, legend_of(config.system)))
        for warning in scores.warnings:
            console.warn(warning)
        for task, samples in zip(tasks, scores.tasks, strict=True):
            has_a_score |= not all(map(is_unscored, samples))
            right = passes(samples)
            if right is not None and right in (scoring.selected_passes or ()):
                selected.append((task, right))

    folder.write_scores(source.step, results, identity, config.endpoints.endpoint_url)
    if source.run and not scoring.output:
        console.say(f"marsjax report --run_dir={config.run.run_dir} adds these to the run's page")
    if scoring.selected_passes:
        console.say(f"{len(selected):,} tasks are in {folder.write_selected(selected)}")
    require(has_a_score, "no task could be scored")
    return results
