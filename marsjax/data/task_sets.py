"""A run's training and evaluation tasks, and the warnings about them."""

import dataclasses
import glob
import itertools
import os
import time
from collections.abc import Sequence

from marsjax.agents.context import Grader
from marsjax.data.order import TaskOrder
from marsjax.data.tasks import load_tasks
from marsjax.errors import Outage, require
from marsjax.graders.math.grader import grade_math
from marsjax.graders.qa import grade_exact, grade_f1
from marsjax.options import OptionError, Options, option
from marsjax.records import Task

_FREE_GRADERS = grade_math, grade_exact, grade_f1  # another may call a paid service
_SAMPLE, _SECONDS = 100, 3.0


@dataclasses.dataclass(frozen=True)
class Columns(Options):
    question_column: tuple[str, ...] = option(
        (), "The question's field or dotted path, if unusual; list several where files differ."
    )
    answer_column: tuple[str, ...] = option(
        (), "The answer's field or dotted path, if unusual; list several where files differ."
    )


@dataclasses.dataclass(frozen=True)
class TaskConfig(Columns):
    train_data: str = option(
        "", "Task files, globs or hf://datasets/ paths, as a,b; or arithmetic or facts."
    )
    train_weights: tuple[float, ...] = option(
        (), "Each --train_data item's share of training; by default, its size.", above=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        weights, sources = len(self.train_weights), len(source_names(self.train_data))
        if weights and weights != sources:
            problem = f"has {weights} weight(s) for the {sources} item(s) of --train_data"
            raise OptionError("train_weights", problem)


def training_order(config: TaskConfig, seed: int) -> TaskOrder:
    sources = [_load(config, name) for name in source_names(config.train_data)]
    require(sources, "--train_data is needed; try --flagfile=quickstart")
    sizes = [len(tasks) for tasks in sources]
    parts = list(zip(sizes, config.train_weights or sizes, strict=True))
    return TaskOrder(list(itertools.chain(*sources)), seed, parts)


def held_out_tasks(config: Columns, path: str) -> list[Task]:
    """No tasks for an empty `path`."""
    return _load(config, path) if path else []


def doubts(order: TaskOrder, held_out: Sequence[Task], grader: Grader) -> list[str]:
    """Reasons not to trust the run's figures, a line each."""
    found = []
    asked = {_normal(task.question) for task in held_out}
    seen = asked.intersection(_normal(task.question) for task in order.tasks) if asked else set()
    if leaked := [task for task in held_out if _normal(task.question) in seen]:
        found.append(
            f"{len(leaked):,} of {len(held_out):,} evaluation questions are also in the training "
            f"data, such as {leaked[0].question!r:.80}"
        )
    for kind, tasks in (("training", order.tasks), ("evaluation", held_out)):
        if grader in _FREE_GRADERS and (result := _unmatched(tasks, grader))[0]:
            wrong, tried = result
            found.append(
                f"the grader rejects {len(wrong)} of {tried} sampled {kind} references as their "
                f"own answer, such as {wrong[0].answers!r:.80} for {wrong[0].question!r:.80}"
            )
    return found


def _load(config: Columns, name: str) -> list[Task]:
    return load_tasks(
        name, question_column=config.question_column, answer_column=config.answer_column
    )


def source_names(text: str) -> list[str]:
    """Split at commas, but for those inside a local path or glob that exists."""
    pieces, names = text.split(","), []
    while pieces:
        for end in range(len(pieces), 0, -1):
            name = ",".join(pieces[:end]).strip()
            if end == 1 or os.path.exists(path := os.path.expanduser(name)) or glob.glob(path):
                break
        names.append(name)
        del pieces[:end]
    return list(filter(None, names))


def _normal(question: str) -> str:
    return "".join(question.casefold().split())


def _unmatched(tasks: Sequence[Task], grader: Grader) -> tuple[list[Task], int]:
    """Of an evenly spread sample, those that no reference solves, and how many were tried."""
    wrong, tried, deadline = [], 0, 0.0
    for task in tasks[:: -(-len(tasks) // _SAMPLE) or 1]:
        replies = (form % answer for answer in task.answers[:3] for form in ("\\boxed{%s}", "%s"))
        try:
            if not any(grader(reply, task.answers) >= 1 for reply in replies):
                wrong.append(task)
        except Outage:
            break  # the run has its own way with outages, and the next call would wait as long
        tried += 1
        deadline = deadline or time.monotonic() + _SECONDS / 2  # the first call starts a worker
        if time.monotonic() > deadline:
            break
    return wrong, tried
