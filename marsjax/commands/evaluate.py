"""`marsjax evaluate`: several samples of each task of several files, and their scores."""

import collections
import contextlib
import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from marsjax.data import task_sets
from marsjax.engine.inference import PlayConfig, Policy, opened, play_flags
from marsjax.errors import require
from marsjax.evaluation import scores
from marsjax.evaluation.evaluator import is_scored, play_each, scoring
from marsjax.flags.imports import own_code
from marsjax.flags.parser import Flags
from marsjax.options import option
from marsjax.records import Task
from marsjax.storage import digest, read_rows
from marsjax.store.evaluation_folder import FORMAT_VERSION, Key, Transcripts
from marsjax.store.run_folder import folder_path
from marsjax.training import progress as display

# A sample that meets an outage is played again. Not --request_seconds: a slow page is left out.
_CHANGES_NO_SCORE = {
    *("endpoint_url", "endpoint_seconds", "endpoint_concurrency"),
    *("request_concurrency", "outage_seconds", "cache_dir"),
}


@dataclasses.dataclass(frozen=True)
class ScoringConfig(task_sets.Columns):
    eval_data: str = option("", "Task files, globs or hf://datasets/ paths, as a,b.")
    eval_tasks: int = option(0, "Use only the first tasks of each; 0 uses all.", minimum=0)
    samples: int = option(1, "Tries at each task: the k of avg@k.", minimum=1, maximum=2**16)
    output: str = option("", "The folder; by default in the run's, or under runs/.")
    min_passes: int | None = option(None, "Select tasks with at least this many right.", minimum=0)
    max_passes: int | None = option(None, "Select tasks with at most this many right.", minimum=0)

    @property
    def selected_passes(self) -> range | None:
        if self.min_passes is None and self.max_passes is None:
            return None
        most = self.samples if self.max_passes is None else min(self.max_passes, self.samples)
        return range(self.min_passes or 0, most + 1)


@dataclasses.dataclass(frozen=True)
class EvaluateConfig(PlayConfig):
    scoring: ScoringConfig


def main(arguments: Sequence[str]) -> None:
    flags = play_flags(arguments, EvaluateConfig)
    if flags.wants_help:
        print(flags.help())
        return
    config = EvaluateConfig(**flags.build())
    settings = config.scoring
    require(
        settings.selected_passes != range(0),
        f"no count of {settings.samples} --samples lies between --min_passes and --max_passes",
    )
    files = {
        name: task_sets.held_out_tasks(settings, name)[: settings.eval_tasks or None]
        for name in task_sets.source_names(settings.eval_data)
    }
    require(files, "evaluate needs --eval_data")
    with opened(config) as policy:
        if policy:
            with contextlib.closing(_folder(flags, config, policy)) as folder:
                _play(config, files, policy, folder)
                _conclude(config, files, policy, folder)


def _folder(flags: Flags, config: EvaluateConfig, policy: Policy) -> Transcripts:
    """More samples, tasks or files go on in the same folder. Anything else needs another."""
    changed = flags.as_text("system", "sampling", "endpoints", changed_only=True)
    identity = {f"--{k}": text for k, text in changed.items() if k not in _CHANGES_NO_SCORE}
    identity |= {
        "--system": config.run.system.rpartition(":")[2],
        "--seed": str(config.run.seed),
        "--dtype": config.run.dtype,
        "the weights": policy.digest,
        "the chat template": policy.template_digest,
        "the system's code": digest(own_code(config.system)),
    }
    if config.sampler.kv_cache_dtype != "auto":
        identity["--kv_cache_dtype"] = config.sampler.kv_cache_dtype
    default = f"runs/evaluation-{digest(identity, 4)}"
    if policy.run:
        default = f"{policy.run.path}/evaluations/step_{policy.step}-{digest(identity, 4)}"
    return Transcripts(folder_path(config.scoring.output or default), identity, policy.source)


def _keys(task: Task, samples: int) -> list[Key]:
    name = digest([task.question, task.answers], 8)
    return [(name, sample) for sample in range(samples)]


def _play(
    config: EvaluateConfig, files: Mapping[str, list[Task]], policy: Policy, folder: Transcripts
) -> None:
    # A sample's serial number seeds it, so it comes from the task and not from its place in line.
    wanted = {
        int(key[0], 16) << 16 | key[1]: (name, index, task, key)
        for name, tasks in files.items()
        for index, task in enumerate(tasks)
        for key in _keys(task, config.scoring.samples)
    }
    waiting = {
        serial: job
        for serial, job in sorted(wanted.items())
        if not is_scored(folder.known.get(job[-1], {}).get("scores"))
    }
    display.say(f"weights: {policy.source}")
    display.say(f"{folder.path}: {len(waiting):,} of {len(wanted):,} samples are left to play")
    if not waiting:
        return
    events: dict[int, list[dict[str, Any]]] = collections.defaultdict(list)
    driver = policy.driver(lambda serial, event: events[serial].append(event))
    jobs = {serial: scoring(config.system, task) for serial, (_, _, task, _) in waiting.items()}
    for serial, result in play_each(jobs, driver, 2 * policy.slots, folder.flush):
        (name, index, task, key), played = waiting[serial], events.pop(serial, [])
        place = {"data": name, "task": index, "task_digest": key[0], "sample": key[1]}
        asked = {"question": task.question, "answers": task.answers}
        folder.add(place | asked | _outcome(result, played))
    folder.flush(now=True)


def _outcome(result: Any, events: list[dict[str, Any]]) -> dict[str, Any]:
    """A sample that met an outage has no scores, whatever its system made of that."""
    tokens, too_long = collections.Counter[str](), collections.Counter[str]()
    error = str(result) if isinstance(result, Exception) else None
    for event in events:
        if event["kind"] == "turn":
            tokens[event["role"]] += event["tokens"]
        elif event["kind"] == "too_long":
            too_long[event["role"]] += 1
        elif event["kind"] == "outage":
            error = event["error"]
    counts = {"tokens": tokens, "prompts_too_long": too_long}
    return {"scores": result if error is None else {}, "error": error, **counts, "events": events}


def _conclude(
    config: EvaluateConfig, files: Mapping[str, list[Task]], policy: Policy, folder: Transcripts
) -> None:
    settings, results, selected = config.scoring, {}, []
    for name, tasks in files.items():
        played = [[folder.known[key] for key in _keys(task, settings.samples)] for task in tasks]
        whole = [
            (task, rows)
            for task, rows in zip(tasks, played, strict=True)
            if all(is_scored(row["scores"]) for row in rows)
        ]
        results[name] = {
            "n": len(whole),
            "samples": settings.samples,
            "skipped": len(tasks) - len(whole),
        }
        if whole:
            results[name] |= scores.summary(config.system, [rows for _, rows in whole])
        display.say(display.score_table(name, results[name]))
        if errors := [row["error"] for rows in played for row in rows if row["error"]]:
            display.warn(f"{len(errors)} samples failed, and a rerun tries them again: {errors[0]}")
        unheard = (role for _, rows in whole for row in rows for role in row["prompts_too_long"])
        for role, samples in collections.Counter(unheard).items():
            display.warn(
                f"{samples} samples went on without a {role} turn, as its prompt was too long"
            )
        for task, rows in whole:
            if (count := scores.passes(rows)) in (settings.selected_passes or ()):
                selected.append(_selected_row(task, count))
    earlier = next(iter(read_rows(folder.path / "scores.json")), {}).get("files", {})
    saved = {"format_version": FORMAT_VERSION, "step": policy.step, "settings": folder.settings}
    folder.write("scores.json", json.dumps(saved | {"files": earlier | results}) + "\n")
    if policy.run and not settings.output:
        display.say(f"marsjax report --run_dir={config.run.run_dir} adds these to the run's page")
    if settings.selected_passes:
        folder.write("selected.jsonl", "".join(selected))
        display.say(f"{len(selected):,} tasks are in {folder.path / 'selected.jsonl'}")
    require(any(result["n"] for result in results.values()), "no task could be scored")


def _selected_row(task: Task, passes: int) -> str:
    # `load_tasks` prefers these two names to any other column's.
    own = {"question": task.question, "answer": task.answers, "passes": passes}
    others = {name: task.columns[name] for name in task.columns if name.lower() not in own}
    return json.dumps(own | others, default=str) + "\n"
