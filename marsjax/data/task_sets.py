"""The flags that name a run's task files, the tasks that they give, and their order."""

import dataclasses
import glob
import hashlib
import itertools
import os
from collections.abc import Sequence
from fractions import Fraction
from json.encoder import encode_basestring_ascii as quoted

import numpy as np

from marsjax.core.records import Task
from marsjax.data.choice_answers import READINGS
from marsjax.data.tasks import load_tasks
from marsjax.errors import require
from marsjax.files.digest import digest
from marsjax.options import OptionError, Options, Trait, option


class TaskOrder:
    """An endless sequence of tasks, shuffled afresh each epoch.

    The task depends only on its id, which is counted from 0, so a run can resume anywhere.
    `parts` cuts `tasks` into sources, each a size and a weight. They take turns evenly, in
    proportion to their weights, and each goes through epochs of its own.
    """

    def __init__(
        self, tasks: Sequence[Task], seed: int, parts: Sequence[tuple[int, float]] = ()
    ) -> None:
        self.tasks = tasks
        self._seed = seed
        self._sizes = [size for size, _ in parts] or [len(tasks)]
        weights = [Fraction(str(weight)) for _, weight in parts] or [Fraction(1)]
        # Each source's share of the task ids that the sources before it leave.
        self._shares = [weight / sum(weights[at:]) for at, weight in enumerate(weights)]
        self._shuffles: dict[int, tuple[int, np.ndarray]] = {}  # by source: epoch, permutation

    def task_at(self, task_id: int) -> Task:
        """Returns the task that has this id."""
        source, count = self._source_of(task_id)
        epoch, position = divmod(count, self._sizes[source])
        offset = sum(self._sizes[:source])
        return self.tasks[offset + self._permutation(source, epoch)[position]]

    def digest(self, with_columns: bool = False) -> str:
        """Returns a hash of the tasks and their mix, whatever their files' names or layouts."""
        hashed = hashlib.blake2b(digest_size=8)
        for task in self.tasks:  # as json.dumps would write them, in a third of its time
            answers = ", ".join(map(quoted, task.answers))
            hashed.update(f"[{quoted(task.question)}, [{answers}]]".encode())
            if task.system:
                hashed.update(quoted(task.system).encode())
            if with_columns:
                hashed.update(ascii(sorted(task.columns.items(), key=str)).encode())
        if len(self._sizes) > 1:
            hashed.update(f"{self._sizes} {' '.join(map(str, self._shares))}".encode())
        return hashed.hexdigest()

    def _source_of(self, task_id: int) -> tuple[int, int]:
        """Returns a task id's source, and how many earlier ids that source has."""
        position = task_id  # among the ids that the sources so far have left
        for source, share in enumerate(self._shares[:-1]):
            taken = round(position * share)
            if round((position + 1) * share) > taken:
                return source, taken
            position -= taken
        return len(self._shares) - 1, position

    def _permutation(self, source: int, epoch: int) -> np.ndarray:
        if source not in self._shuffles or self._shuffles[source][0] != epoch:
            # The first source is shuffled as it would be alone. Stored runs rely on these seeds.
            seed = [self._seed, epoch, source] if source else [self._seed, epoch]
            # RandomState's stream is frozen, so a run resumes in order under a later NumPy.
            rng = np.random.RandomState(seed)
            self._shuffles[source] = epoch, rng.permutation(self._sizes[source])
        return self._shuffles[source][1]


@dataclasses.dataclass(frozen=True)
class Columns(Options):
    """The flags that say which fields of a row are its question and its answer."""

    question_column: tuple[str, ...] = option(
        (),
        "The field or dotted path that holds a row's question, if it is not a usual one. List "
        "several if the files differ. It applies to training and evaluation data.",
    )
    answer_column: tuple[str, ...] = option(
        (),
        "The field or dotted path that holds a row's answer, if it is not a usual one. List "
        "several if the files differ. It applies to training and evaluation data.",
    )
    question_template: str = option(
        "",
        "A template that builds each question from a row's fields, as in 'Make {target} from "
        "{game.numbers}.' A list is written as JSON. It replaces --question_column.",
    )
    choice_answers: str | None = option(
        None,
        "How an answer stands for one of its row's choices, in a file whose own answers do not "
        "show that: as its text, its label, its number from 0 or from 1, or by marks of 0 and 1.",
        choices=tuple(READINGS),
    )
    keep_system_message: bool | None = option(
        None,
        "Whether the roles that answer get a row's system message. By default they get it without "
        "other trainers' stock phrases.",
    )


@dataclasses.dataclass(frozen=True)
class TaskConfig(Columns):
    """The flags that name the training data and its mix."""

    train_data: str = option(
        "",
        "The training tasks: files, globs, URLs or hf://datasets/ paths, separated by commas, or "
        "one of the generated sets arithmetic, facts, puzzles and seeds.",
        Trait.PATH_LIST,
    )
    train_weights: tuple[float, ...] = option(
        (),
        "The sampling weight of each item of --train_data. By default it is the item's number of "
        "tasks.",
        above=0,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        weights, sources = len(self.train_weights), len(source_names(self.train_data))
        if weights and weights != sources:
            problem = f"has {weights} weight(s) for the {sources} item(s) of --train_data"
            raise OptionError("train_weights", problem)


def training_order(
    config: TaskConfig, seed: int, require_answers: bool = True, show_passages: bool = True
) -> TaskOrder:
    """Returns the training tasks, loaded and in the order that `seed` gives them."""
    names = source_names(config.train_data)
    sources = [_load(config, name, require_answers, show_passages) for name in names]
    require(sources, "--train_data is needed; try --flagfile=puzzles")
    sizes = [len(tasks) for tasks in sources]
    parts = list(zip(sizes, config.train_weights or sizes, strict=True))
    return TaskOrder(list(itertools.chain(*sources)), seed, parts)


def held_out_tasks(
    config: Columns, name: str, require_answers: bool = True, show_passages: bool = True
) -> list[Task]:
    """Returns all the tasks of a file. An empty name gives none."""
    return _load(config, name, require_answers, show_passages) if name else []


def first_tasks(tasks: Sequence[Task], limit: int, shuffle: bool) -> Sequence[Task]:
    """Returns the first `limit` tasks, or all of them for 0.

    With `shuffle` they are a random sample, which depends only on the tasks' own texts.
    """
    if shuffle and 0 < limit < len(tasks):
        tasks = sorted(tasks, key=lambda task: digest([task.question, task.answers], 8))
    return tasks[:limit] if limit else tasks


def _load(config: Columns, name: str, require_answers: bool, show_passages: bool) -> list[Task]:
    return load_tasks(
        name,
        question_column=config.question_column,
        answer_column=config.answer_column,
        question_template=config.question_template,
        choice_answers=config.choice_answers or "",
        keep_system_message=config.keep_system_message,
        show_passages=show_passages,
        require_answers=require_answers,
    )


def source_names(text: str) -> list[str]:
    """Returns `text` split at commas, but for those inside a local path or glob that exists."""
    pieces, names = text.split(","), []
    while pieces:
        for end in range(len(pieces), 0, -1):  # the longest name that exists wins
            name = ",".join(pieces[:end]).strip()
            if end == 1 or os.path.exists(path := os.path.expanduser(name)) or glob.glob(path):
                break
        names.append(name)
        del pieces[:end]
    return [name for name in names if name]
