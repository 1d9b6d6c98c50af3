"""Checks a training command before machines are rented, and finds the local files that it needs."""

import glob
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from marsjax.commands.parsing import TrainingParser
from marsjax.commands.worker_needs import Needs, needs_of, searches_with
from marsjax.data import thinking_puzzles
from marsjax.data.corpus import GENERATED
from marsjax.data.demonstrations import load_demonstrations
from marsjax.data.sources import local_files
from marsjax.data.task_sets import held_out_tasks, source_names
from marsjax.errors import require
from marsjax.files import locations
from marsjax.flags import flagfiles
from marsjax.flags.fields import flags_of
from marsjax.keys import HIDDEN
from marsjax.options import Trait
from marsjax.store.fingerprints import own_files
from marsjax.tools.toolbox import Toolbox
from marsjax.training.config import TrainConfig

_PARSER = TrainingParser(TrainConfig, resumes=False)  # only the workers may see the run folder
_OUTSIDE = Path(".sent")  # where files from outside the checkout go, under their whole paths
_MOST_BYTES = 2 * 2**30


class Shipment(NamedTuple):
    """What a worker needs beside the checkout."""

    arguments: list[str]
    """The command's, with flag files expanded and paths as they are on a worker."""
    files: dict[Path, Path]
    """Each local file, by its path in a worker's checkout."""
    needs: Needs
    key_flags: set[str]
    """The names of the flags that hold a key, and so must stay off every command line."""


def prepare(arguments: Sequence[str], is_dry_run: bool = False) -> Shipment:
    """Returns what to send for a command that is run from the checkout, or raises its error.

    A dry run may leave out the model, the data and the keys.
    """
    stand_ins = ["--model=tiny", "--train_data=arithmetic"] if is_dry_run else []
    modules_before = set(sys.modules)
    config = _PARSER.config_from_flags([*stand_ins, *arguments])
    imported = {name: module for name, module in sys.modules.items() if name not in modules_before}
    _check_inputs(config)
    if isinstance(config.system, Toolbox):
        if searches_with(config.system) == "local" and config.system.corpus not in ("", GENERATED):
            _require_path("corpus", config.system.corpus)
        _ = config.system.typed_tools  # the first use checks them

    own_code = [file for file in own_files(config.system) if not locations.is_installed(file)]
    files = own_code.copy()
    code_files: list[Path] = []
    function_lists = {f.name for f in flags_of(type(config.system)) if f.is_function and f.is_tuple}
    sent_arguments = list(flagfiles.expand(arguments))
    for flag in config.settings.flags:
        name, text = flag.name, flag.text
        if text is None or HIDDEN in text:  # it may still name a file, such as one of keys
            text = getattr(getattr(config, flag.part), name, None)
        if not isinstance(text, str):
            continue
        path = Path(os.path.expanduser(text))
        if Trait.PATH_LIST in flag.traits:
            sources = source_names(text)
            local = [source for source in sources if _is_local(source)]
            files += [file for source in local for file in local_files(source).values()]
            sent = ",".join(_on_worker(each) if each in local else each for each in sources)
        elif (Trait.PATH in flag.traits and _is_local(text)) or (
            flag.part == "system" and os.path.isfile(path)
        ):
            files += _files_at(path)
            sent = _on_worker(text)
        elif name in function_lists:
            functions = json.loads(text)
            code_files += filter(None, map(_code_file, functions))
            sent = json.dumps([_code_on_worker(function) for function in functions])
        elif code_file := _code_file(text):
            code_files.append(code_file)
            sent = _code_on_worker(text)
        else:
            is_missing = Trait.PATH in flag.traits and text.startswith(("/", "~", "."))
            require(not is_missing, f"--{name}={text}: no such file or folder")
            continue
        if sent != text:
            sent_arguments.append(f"--{name}={sent}")

    by_place = {Path(_on_worker(str(file))): file.resolve() for file in files + code_files}
    code_folders = [Path.cwd(), *(file.resolve().parent for file in code_files)]
    by_place |= _module_files(imported, code_folders)
    size = sum(file.stat().st_size for file in by_place.values())
    require(size <= _MOST_BYTES, f"the flags name {size / 2**30:.1f} GiB here; put it in a bucket")
    needs = needs_of(config, own_code, checks_keys=not is_dry_run)
    key_flags = {
        flag.name
        for flag in config.settings.flags
        if Trait.SECRET in flag.traits or HIDDEN in (flag.text or "")
    }
    return Shipment(sent_arguments, by_place, needs, key_flags)


def _check_inputs(config: TrainConfig) -> None:
    """Reads the tasks, chats and prompts that are on this machine, as training would."""
    require(config.tasks.train_data, "--train_data is needed")
    for name in source_names(config.tasks.train_data) + source_names(config.evaluation.eval_data):
        if not locations.is_remote(name):
            held_out_tasks(config.tasks, name, require_answers=config.needs_references)
    for name in source_names(config.warm_start.warm_start):
        # Those generated chats take most of a minute to make, and no flag can spoil them.
        if not locations.is_remote(name) and name != thinking_puzzles.NAME:
            load_demonstrations(name)
    config.system.check_settings()
    if template := config.run.chat_template:
        _require_path("chat_template", template)


def _require_path(flag: str, name: str) -> None:
    require(
        locations.is_remote(name) or _is_local(name), f"--{flag}={name}: no such file or folder"
    )


def _code_file(name: str) -> Path | None:
    """Returns the file of a `file.py:name` that is on this machine, or None for any other text."""
    source = name.rpartition(":")[0]
    return Path(source).expanduser() if source.endswith(".py") and _is_local(source) else None


def _code_on_worker(name: str) -> str:
    """Returns a `file.py:name` or a `module:name` as a worker must be given it."""
    source, _, attribute = name.rpartition(":")
    return f"{_on_worker(source)}:{attribute}" if _code_file(name) else name


def _files_at(path: Path) -> list[Path]:
    """Returns a file, or all of a folder's. It follows links, as the reader of a corpus does."""
    found, seen = [path], set()
    for folder, folders, names in os.walk(path, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # a link has led back up
            folders.clear()
        else:
            seen.add(real)
            found += [Path(folder, name) for name in names]
    return [file for file in found if file.is_file()]


def _module_files(modules: Mapping[str, object], code_folders: Sequence[Path]) -> dict[Path, Path]:
    """Returns the files of the user's own modules, each by a place where a worker will find it.

    A worker imports from `code_folders` as this machine does. A module from anywhere else, as by
    PYTHONPATH, goes to the top of the checkout.
    """
    files = {}
    for name, module in modules.items():
        # `getattr` would make a lazy module import its parts.
        found = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if (
            not found
            or not os.path.isfile(found)
            or locations.is_installed(file := Path(found).resolve())
        ):
            continue
        if any(file.is_relative_to(folder) for folder in code_folders):
            files[Path(_on_worker(str(file)))] = file
        else:
            parts = name.split(".")
            packages = parts if file.stem == "__init__" else parts[:-1]
            files[Path(*packages, file.name)] = file
    return files


def _is_local(name: str) -> bool:
    """Returns whether a name is a path or a glob that something on this machine answers to."""
    path = os.path.expanduser(name)
    return os.path.exists(path) or bool(glob.glob(path, recursive=True))


def _on_worker(name: str) -> str:
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if path.is_relative_to(Path.cwd()):
        return str(path.relative_to(Path.cwd()))
    return str(_OUTSIDE / path.relative_to(path.anchor))
