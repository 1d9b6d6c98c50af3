"""Turns configuration dataclasses into absl flags. Nothing else reads flags."""

import collections.abc
import dataclasses
import difflib
import json
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from absl import flags

from marsjax.agents.turns import Role
from marsjax.errors import MarsjaxError, require
from marsjax.flags import flagfiles, imports
from marsjax.options import OptionError

_PARSERS = {int: flags.IntegerParser(), float: flags.FloatParser(), str: flags.ArgumentParser()}


class Flags:
    """A command line, parsed into named parts, each a dataclass whose fields are its flags."""

    def __init__(
        self,
        arguments: Sequence[str],
        parts: Mapping[str, type],
        defaults: Mapping[str, str] | None = None,
        inherited: Sequence[str] = (),
        rest: str = "",
    ) -> None:
        """`inherited` come first, and may be unknown. `rest` is the flag that takes bare words."""
        self._parts = parts
        self._values = flags.FlagValues()
        self._functions: set[str] = set()
        for part, owner in parts.items():
            self._define(part, owner, prefix="")
        for name, text in (defaults or {}).items():
            if name in self._values:
                self._values.set_default(name, text)
            else:  # only training has every flag
                require("learner" not in parts, f"flag_defaults names the unknown flag {name!r}")
        arguments = list(flagfiles.expand(arguments))
        self.wants_help = bool({"-h", "--help", "--helpfull"} & set(arguments))
        if self.wants_help:
            return
        _parse(self._values, inherited, known_only=True)
        if words := _parse(self._values, arguments, known_only=False):
            require(
                rest and not self._values[rest].present,
                f"unexpected argument {words[0]!r}; flags are written --name=value",
            )
            self._values[rest].value = " ".join(words)

    @classmethod
    def with_system(
        cls,
        arguments: Sequence[str],
        config: type,
        default: str,
        inherited: Sequence[str] = (),
        rest: str = "",
        defaults: Mapping[str, str] | None = None,
    ) -> "Flags":
        """For the parts of `config`, where `--system` decides which flags its `system` part has."""
        arguments = list(flagfiles.expand(arguments))
        system = imports.find_system(peek([*inherited, *arguments], "system", default))
        parts = typing.get_type_hints(config) | {"system": system}
        return cls(arguments, parts, {**(defaults or {}), **system.flag_defaults}, inherited, rest)

    def build(self) -> dict[str, Any]:
        return {part: self._build(owner, "") for part, owner in self._parts.items()}

    def help(self) -> str:
        return self._values.get_help(include_special_flags=False).strip()

    def as_text(self, *parts: str, changed_only: bool = False) -> dict[str, str]:
        """Each flag's value as it would be typed, for some parts or for all.

        A default function is left out: its name may hold only where its file lies now.
        """
        by_part = self._values.flags_by_module_dict()
        chosen = (flag for part in parts or self._parts for flag in by_part[part])
        return {
            flag.name: _text(flag.value)
            for flag in sorted(chosen, key=lambda flag: flag.name)
            if flag.value is not None
            and (flag.value != flag.default or not (changed_only or flag.name in self._functions))
        }

    def _define(self, part: str, owner: Any, prefix: str) -> None:
        for field, kind, default in _fields(owner):
            name = prefix + field.name
            if kind is Role:
                require(
                    isinstance(default, Role), f"the field {name!r} needs a Role as its default"
                )
                self._define(part, default, f"{name}_")
                continue
            require(name not in self._values, f"the system's field {name!r} is already a flag")
            bounds = field.metadata.get("choices")
            help = field.metadata.get("help", name) + (f" ({', '.join(bounds)})" if bounds else "")
            where: dict[str, Any] = {"flag_values": self._values, "module_name": part}
            if kind is bool:
                flags.DEFINE_boolean(name, default, help, **where)
            else:
                typed = imports.name_of(default) if callable(default) else default
                self._functions.update([name] * _is_function(kind))
                flags.DEFINE(
                    _parser(name, kind), name, typed, help, serializer=_Serializer(), **where
                )

    def _build(self, owner: Any, prefix: str) -> Any:
        values = {}
        for field, kind, default in _fields(owner):
            name = prefix + field.name
            if kind is Role:
                values[field.name] = self._build(default, f"{name}_")
            elif not _is_function(kind):
                values[field.name] = self._values[name].value
            elif (flag := self._values[name]).value != flag.default:
                values[field.name] = imports.find_object(str(flag.value))
                require(callable(values[field.name]), f"--{name}={flag.value} is not a function")
        try:
            return (
                owner(**values) if isinstance(owner, type) else dataclasses.replace(owner, **values)
            )
        except OptionError as error:
            raise MarsjaxError(f"--{prefix}{error.name} {error.problem}") from error


def peek(arguments: Sequence[str], name: str, default: str = "") -> str:
    """One flag's value, before the others are known."""
    values = flags.FlagValues()
    flags.DEFINE_string(name, default, "", flag_values=values)
    _parse(values, arguments, known_only=True)
    return str(values[name].value)


def _fields(owner: Any) -> list[tuple[dataclasses.Field[Any], Any, Any]]:
    """Each field of a class, or each setting of a role, with its type and default."""
    if isinstance(owner, Role):
        kinds = typing.get_type_hints(Role)
        settings = [field for field in dataclasses.fields(owner) if field.kw_only]
        return [(field, kinds[field.name], getattr(owner, field.name)) for field in settings]
    kinds, found = typing.get_type_hints(owner), []
    for field in filter(lambda field: field.init, dataclasses.fields(owner)):
        factory, kind = field.default_factory, kinds[field.name]
        default = field.default if factory is dataclasses.MISSING else factory()
        require(default is not dataclasses.MISSING, f"the field {field.name!r} needs a default")
        if typing.get_origin(kind) in (types.UnionType, typing.Union):
            others = [arm for arm in typing.get_args(kind) if arm is not types.NoneType]
            kind = others[0] if len(others) == 1 else kind
        found.append((field, kind, default))
    return found


def _is_function(kind: Any) -> bool:
    return (typing.get_origin(kind) or kind) is collections.abc.Callable


def _parser(name: str, kind: Any) -> Any:
    if _is_function(kind):
        return _PARSERS[str]
    if typing.get_origin(kind) is tuple and (item := typing.get_args(kind)[0]) in _PARSERS:
        return _TupleParser(_PARSERS[item])
    require(
        kind in _PARSERS,
        f"the field {name!r} cannot be a flag: it must be a bool, int, float, str, "
        "tuple of those, Callable or Role",
    )
    return _PARSERS[kind]


class _TupleParser(flags.ArgumentParser):
    """`a,b`, or a JSON list for items that hold commas, spaces or newlines."""

    def __init__(self, item: Any) -> None:
        self._item = item

    def parse(self, argument: Any) -> Any:
        if isinstance(argument, str) and argument.startswith("["):
            argument = json.loads(argument)
        elif isinstance(argument, str):
            argument = [item.strip() for item in argument.split(",")]
        return tuple(self._item.parse(item) for item in argument if item != "")


class _Serializer(flags.ArgumentSerializer):
    def serialize(self, value: Any) -> str:
        return _text(value)


def _text(value: Any) -> str:
    return json.dumps(value) if isinstance(value, tuple | bool) else str(value)


def _parse(values: flags.FlagValues, arguments: Sequence[str], known_only: bool) -> list[str]:
    """Gives what is left over."""
    try:
        return values(["marsjax", *arguments], known_only=known_only)[1:]
    except flags.UnrecognizedFlagError as error:
        close = difflib.get_close_matches(error.flagname, list(values), n=1)
        hint = f"did you mean --{close[0]}?" if close else "--help lists them"
        raise MarsjaxError(f"unknown flag --{error.flagname}; {hint}") from error
    except flags.Error as error:
        raise MarsjaxError(str(error)) from error
