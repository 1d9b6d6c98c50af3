"""Checks a training command before machines are rented, and finds the local files that it needs."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from marsjax import storage
from marsjax.commands.config import TrainConfig
from marsjax.commands.parsing import training_flags
from marsjax.data.sources import local_files
from marsjax.data.task_sets import held_out_tasks, source_names
from marsjax.errors import require
from marsjax.flags import flagfiles
from marsjax.flags.imports import own_files

_SOURCE_FLAGS = "train_data", "eval_data", "warm_start"  # each a list of paths and globs
_PATH_FLAGS = "corpus", "prompts", "model", "chat_template"
_OUTSIDE = Path(".sent")  # where files from outside the checkout go, under their whole paths
_MOST_BYTES = 2 * 2**30


class Shipment(NamedTuple):
    """What a worker needs beside the checkout."""

    arguments: list[str]
    """The command's, with flag files expanded and paths as they are on a worker."""
    files: dict[Path, Path]
    """Each local file, by its path in a worker's checkout."""


def prepare(arguments: Sequence[str], is_dry_run: bool = False) -> Shipment:
    """Returns what to send for a command that is run from the checkout, or raises its error.

    A dry run may leave out the model and the data.
    """
    stand_ins = ["--model=tiny", "--train_data=arithmetic"] if is_dry_run else []
    flags = training_flags([*stand_ins, *arguments])
    config = TrainConfig(**flags.build())
    require(config.tasks.train_data, "--train_data is needed")
    for name in source_names(config.tasks.train_data) + source_names(config.evaluation.eval_data):
        if not storage.is_remote(name):
            held_out_tasks(config.tasks, name, require_answers=config.needs_references)

    files = [file for file in own_files(config.system) if "site-packages" not in file.parts]
    sent_arguments = list(flagfiles.expand(arguments))
    for name, text in flags.as_text().items():
        if name in _SOURCE_FLAGS:
            sources = source_names(text)
            local = [source for source in sources if _is_local(source)]
            files += [file for source in local for file in local_files(source).values()]
            sent = ",".join(_on_worker(each) if each in local else each for each in sources)
        elif name in _PATH_FLAGS and _is_local(text):
            path = Path(text).expanduser()
            files += [file for file in [path, *path.rglob("*")] if file.is_file()]
            sent = _on_worker(text)
        elif (code := text.rpartition(":"))[0].endswith(".py") and _is_local(code[0]):
            files.append(Path(code[0]).expanduser())
            sent = f"{_on_worker(code[0])}:{code[2]}"
        else:
            is_missing = name in (*_PATH_FLAGS, *_SOURCE_FLAGS) and text.startswith(("/", "~", "."))
            require(not is_missing, f"--{name}={text}: no such file or folder")
            continue
        if sent != text:
            sent_arguments.append(f"--{name}={sent}")

    by_place = {Path(_on_worker(str(file))): file.resolve() for file in files}
    size = sum(file.stat().st_size for file in by_place.values())
    require(size <= _MOST_BYTES, f"the flags name {size / 2**30:.1f} GiB here; put it in a bucket")
    return Shipment(sent_arguments, by_place)


def _is_local(name: str) -> bool:
    """Returns whether a name is a path or a glob that something on this machine answers to."""
    path = os.path.expanduser(name)
    return os.path.exists(path) or bool(glob.glob(path, recursive=True))


def _on_worker(name: str) -> str:
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if path.is_relative_to(Path.cwd()):
        return str(path.relative_to(Path.cwd()))
    return str(_OUTSIDE / path.relative_to(path.anchor))
