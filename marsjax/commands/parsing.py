"""The parsers of the commands that run a system. The chosen system adds its own flags to theirs."""

import collections
import dataclasses
import typing
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from etils import epath

from marsjax.commands.config import AskConfig, EvaluateConfig, LoadConfig, PlanConfig, ServeConfig
from marsjax.core.agents.system import System
from marsjax.data.seeds import names_seeds
from marsjax.data.task_sets import source_names
from marsjax.errors import require
from marsjax.files import console
from marsjax.flags.fields import Flag, build, flags_of
from marsjax.flags.given_keys import keep_keys, with_keys
from marsjax.flags.imports import Definition, find_system
from marsjax.flags.parser import Given, Parser
from marsjax.options import Trait
from marsjax.store.fingerprints import is_fingerprint
from marsjax.store.identity import Settings, system_name
from marsjax.store.run_flags import flags_to_run_with, stored_flags_if_any, text_of
from marsjax.store.run_folder import existing_run, folder_path, is_run, stored_defaults
from marsjax.training.config import PolicyFlags, SystemConfig, TrainConfig

Config = TypeVar("Config", bound=SystemConfig)

_CAP = 2.0  # the default of --importance_cap with an 8-bit cache

# The functions and classes that this process has given to each run folder. A run's stored flags
# cannot lead back to a lambda, and yet `evaluate(run_dir)` must use the grader that `train` got.
_passed_to_run: dict[epath.Path, dict[str, Definition]] = collections.defaultdict(dict)


class SystemParser(Parser[Config]):
    """Makes a config that has several parts, of which one is the system."""

    def flags(self, system: str = PolicyFlags.system) -> list[Flag]:
        """Returns the command's flags, with those of a system and with its `flag_defaults`."""
        return self._flags_with(find_system(Definition.of(system)))

    def _system_name(self, given: Given) -> Any:
        return given.peek("system", PolicyFlags.system)

    def _flags_with(self, system: type[System]) -> list[Flag]:
        # Training alone could accept a field that is named like another command's flag, but then
        # the run could not be used.
        ours = _flag_names(self._config_class)
        others = _flag_names(EvaluateConfig, AskConfig, PlanConfig) - _flag_names(TrainConfig)
        for flag in flags_of(system):
            message = f"the system's field {flag.name!r} is already a flag"
            require(flag.name not in others, f"{message} of another command; rename the field")
            require(flag.name not in ours, f"{message}; rename the field")
            ours.add(flag.name)
        parts = _parts(self._config_class) | {"system": system}
        flags = [flag for part, owner in parts.items() for flag in flags_of(owner, part)]
        return _with_defaults(flags, system.flag_defaults)

    def _build(self, flags: Sequence[Flag], values: Mapping[str, Any], run_dir: str) -> Config:
        values = {name: _recalled(value, run_dir) for name, value in values.items()}
        values = with_keys(flags, values, run_dir)
        settings = _settings(flags, values)  # first, so that no error of a part can show a key
        owners = {flag.part: flag.owner for flag in flags}
        parts = {
            part: build(owner, [flag for flag in flags if flag.part == part], values)
            for part, owner in owners.items()
        }
        return self._config_class(**parts, settings=settings)


class TrainingParser(SystemParser[Config]):
    """Makes the config of a command that takes all of training's flags."""

    def __init__(self, config_class: type[Config], resumes: bool) -> None:
        """If the command `resumes`, its config has a run folder and that run's former defaults."""
        super().__init__(config_class)
        self._resumes = resumes

    def _config(self, given: Given) -> Config:
        run_dir = str(given.peek("run_dir"))
        chosen = _recalled(Definition.of(self._system_name(given)), run_dir)
        system = find_system(chosen)
        flags = self._flags_with(system)
        names = {flag.name for flag in flags}
        for name in system.flag_defaults:
            require(name in names, f"flag_defaults names the unknown flag {name!r}")
        values = given.values(flags) | {"system": chosen.name}
        flags = _without_unsuited_seeds(flags, values, system)
        if self._resumes:
            run_dir = run_dir or _default_run_dir(
                _with_importance_cap(flags, values, system), values
            )
            values["run_dir"] = run_dir
            values |= _kept_defaults(flags, values, run_dir)
        config = self._build(_with_importance_cap(flags, values, system), values, run_dir)
        if self._resumes:
            _remember([chosen, *values.values()], run_dir)
            keep_keys([flag for flag in flags if flag.name in given.keywords], values, run_dir)
        return config


class InferenceParser(SystemParser[Config]):
    """Makes the config of a command that does not train, over the flags of any `--run_dir`."""

    def __init__(self, config_class: type[Config], grades: bool = False, rest: str = "") -> None:
        """A command that `grades` also inherits the flags that only grading needs."""
        super().__init__(config_class, rest)
        self._grades = grades

    def _system_name(self, given: Given) -> Any:
        return given.peek("system", _flags_of_run(given).get("system", PolicyFlags.system))

    def _config(self, given: Given) -> Config:
        run_dir, stored = str(given.peek("run_dir")), _flags_of_run(given)
        chosen = _recalled(Definition.of(self._system_name(given)), run_dir)
        flags = self._flags_with(find_system(chosen))
        inherited = {
            flag.name: flag.parse(stored[flag.name])
            for flag in flags
            if flag.name in stored and self._inherits(flag, stored[flag.name])
        }
        # One flag file serves every command, so it may hold flags that only training has.
        values = given.values(flags, self._rest, ignored_in_files=_flag_names(TrainConfig))
        return self._build(flags, inherited | values | {"system": chosen.name}, run_dir)

    def _inherits(self, flag: Flag, text: str) -> bool:
        if Trait.NOT_INHERITED in flag.traits:
            return False
        if Trait.GRADING_ONLY in flag.traits and not self._grades:
            # A judge may be down by now, and a notebook's function may be out of reach.
            return flag.is_function and not is_fingerprint(text)
        return True


TRAIN = TrainingParser(TrainConfig, resumes=True)
PLAN = TrainingParser(PlanConfig, resumes=False)
EVALUATE = InferenceParser(EvaluateConfig, grades=True)
ASK = InferenceParser(AskConfig, rest="question")
SERVE = InferenceParser(ServeConfig)
LOAD = InferenceParser(LoadConfig)


def engine_flags(config_class: type) -> list[Flag]:
    """Returns a command's flags, except for those of the system."""
    parts = {part: owner for part, owner in _parts(config_class).items() if part != "system"}
    return [flag for part, owner in parts.items() for flag in flags_of(owner, part)]


def _parts(config_class: type) -> dict[str, type]:
    hints = typing.get_type_hints(config_class)
    return {part: owner for part, owner in hints.items() if owner is not Settings}


def _flag_names(*config_classes: type) -> set[str]:
    return {flag.name for each in config_classes for flag in engine_flags(each)}


def _settings(flags: Sequence[Flag], values: Mapping[str, Any]) -> Settings:
    pairs = [(flag, values.get(flag.name, flag.default)) for flag in flags]
    for flag, value in pairs:
        flag.public_text(value)  # an earlier flag may repeat a key that only a later one marks
    return Settings(tuple(flag.setting(value) for flag, value in pairs))


def _default_run_dir(flags: Sequence[Flag], values: Mapping[str, Any]) -> str:
    """Returns the folder of a run that names none. Earlier releases named it by its keys too."""
    as_typed = [
        dataclasses.replace(flag, traits=flag.traits & ~Trait.SECRET | Trait.NOT_SECRET)
        for flag in flags
    ]
    former = _settings(as_typed, values).default_run_dir()
    return former if is_run(former) else _settings(flags, values).default_run_dir()


def _with_defaults(flags: Sequence[Flag], defaults: Mapping[str, Any]) -> list[Flag]:
    return [f.with_default(defaults[f.name]) if f.name in defaults else f for f in flags]


def _without_unsuited_seeds(
    flags: list[Flag], values: Mapping[str, Any], system: type[System]
) -> list[Flag]:
    """Returns the flags, with no held-out seeds by default if a run trains on task files."""
    has_files = not all(map(names_seeds, source_names(values.get("train_data", ""))))
    if has_files and names_seeds(system.flag_defaults.get("eval_data", "")):
        return _with_defaults(flags, {"eval_data": ""})
    return flags


def _with_importance_cap(
    flags: Sequence[Flag], values: Mapping[str, Any], system: type[System]
) -> Sequence[Flag]:
    """Returns the flags, with truncated importance sampling on by default if the cache is 8-bit.

    The sampler's policy then differs a little from the learner's, and this corrects the gradient.
    """
    values = {flag.name: values.get(flag.name, flag.default) for flag in flags}
    if values["kv_cache_dtype"] != "float8" or values["importance_mask"]:
        return flags
    return _with_defaults(
        flags, {"importance_cap": system.flag_defaults.get("importance_cap", _CAP)}
    )


def _kept_defaults(flags: Sequence[Flag], given: Mapping[str, Any], run_dir: str) -> dict[str, Any]:
    """Returns the values that a resumed run keeps, because their defaults have changed since.

    A run's open tasks can only be replayed under the values that it has trained with. It also
    keeps a key that is not given, and so is asked for one that it has not stored.
    """
    folder = folder_path(run_dir)
    stored = stored_flags_if_any(folder) or {}
    if system_name(stored.get("system", "")) != system_name(given["system"]):
        return {}
    defaults, kept, shown = stored_defaults(folder), {}, {}
    if stored.get("kv_cache_dtype") == "float8" and defaults.get("importance_cap") == str(_CAP):
        del defaults["importance_cap"]  # it came with the 8-bit cache, and goes with it
    for flag in flags:
        if flag.name in defaults and flag.name not in given:
            value = flag.parse(defaults[flag.name])
            setting = flag.setting(value)
            if setting.names_the_experiment and not setting.is_default:
                kept[flag.name], shown[flag.name] = value, setting.text or ""
    if kept:
        as_typed = " ".join(text_of(shown).splitlines())
        console.say(f"{run_dir} keeps {as_typed}; give such a flag to change it")
    for flag in flags:
        if flag.is_key and not flag.default and flag.name in stored and flag.name not in given:
            kept[flag.name] = flag.parse(flags_to_run_with(folder)[flag.name])
    return kept


def _flags_of_run(given: Given) -> dict[str, str]:
    run_dir = str(given.peek("run_dir"))
    return flags_to_run_with(existing_run(run_dir)) if run_dir else {}


def _remember(values: Sequence[Any], run_dir: str) -> None:
    """Keeps the functions and classes among a run's parsed values."""
    for value in values:
        if isinstance(value, tuple):
            _remember(value, run_dir)
        elif isinstance(value, Definition) and value.value is not None:
            _passed_to_run[folder_path(run_dir)][value.name] = value


def _recalled(value: Any, run_dir: str) -> Any:
    """Returns a parsed value, with the run's own objects for the fingerprints that it holds."""
    if isinstance(value, tuple):
        return tuple(_recalled(item, run_dir) for item in value)
    if isinstance(value, Definition) and value.value is None and is_fingerprint(value.name):
        return _passed_to_run[folder_path(run_dir)].get(value.name, value)
    return value
