"""Describes the public interface of whichever marsjax is imported, through that interface alone.

A release is pinned once, from a checkout of it, and its file is never written again:

    PYTHONPATH=<the checkout> python tests/release/interface.py > tests/release/<commit>.json
"""

import contextlib
import dataclasses
import inspect
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import marsjax
import marsjax.testing
from marsjax import cli

ROOT = Path(marsjax.__file__).resolve().parents[1]
COMMANDS_WITH_A_SYSTEM = "train", "evaluate", "ask", "plan"
OTHER_COMMANDS = "export", "index", "report"
SYSTEMS = "single", "svc", "research"
MADE_ONLY_BY_MARSJAX = "Context", "LoadedSystem", "Turn"


def describe():
    flags = {command: flags_of(command) for command in OTHER_COMMANDS}
    for command in COMMANDS_WITH_A_SYSTEM:
        for system in SYSTEMS:
            flags[f"{command} --system={system}"] = flags_of(command, f"--system={system}")
    return {
        "scripts": sorted(path.name for path in ROOT.glob("launch/*.py")),
        "configs": sorted(path.stem for path in ROOT.glob("configs/*.flags")),
        "tpu_launcher": tpu_launcher_flags(),
        "flags": flags,
        "python": public_names(marsjax) | public_names(marsjax.testing),
    }


def flags_of(*command):
    """Returns each flag's default, type and choices, as `--help` prints them."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert cli.main([*command, "--help"]) == 0
    flags = {}
    without_headings = re.sub(r"^\w+:$", "", printed.getvalue(), flags=re.M)
    for entry in re.split(r"^  --", without_headings, flags=re.M)[1:]:
        switch, name, text = re.match(r"(\[no\])?(\w+): (.*)", " ".join(entry.split())).groups()
        kind = re.search(r"\((an integer|a number)\)$", text)
        default = re.search(r"\(default: '(.*)'\)", text)
        choices = re.search(r"\. \(((?:\w+, )*\w+)\) \(default", text)
        flags[name] = {
            "type": "a switch" if switch else kind[1] if kind else "text",
            "default": default and default[1],
            "choices": choices and choices[1].split(", "),
        }
    return flags


def tpu_launcher_flags():
    command = [sys.executable, ROOT / "launch/tpu.py", "--help"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return sorted(re.findall(r"^  --(\w+)", printed, re.M))


def public_names(module):
    """Returns each public function, class and member, with its parameters if it can be called."""
    names = {}
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if not isinstance(value, type):
            names[path] = function_entry(value)
            continue
        builtin_bases = [base.__name__ for base in value.__mro__ if base.__module__ == "builtins"]
        names[path] = {"kind": f"class({builtin_bases[0]})"}
        if dataclasses.is_dataclass(value) and name not in MADE_ONLY_BY_MARSJAX:
            names[path]["parameters"] = parameters_of(value)
        for member, entry in members_of(value).items():
            names[f"{path}.{member}"] = entry
    return names


def members_of(cls):
    members = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("marsjax"):
            for name in [*inspect.get_annotations(base), *vars(base)]:
                value = getattr(cls, name, None)
                is_method = (
                    inspect.isroutine(value)
                    and callable(value)
                    and name not in inspect.get_annotations(base)
                )
                if not name.startswith("_") or name in ("__enter__", "__exit__"):
                    members[name] = function_entry(value) if is_method else {"kind": "attribute"}
    return members


def function_entry(function):
    kind = "async def" if inspect.iscoroutinefunction(function) else "def"
    return {"kind": kind, "parameters": parameters_of(function)}


def parameters_of(function):
    """Returns each parameter's name, how it may be passed, and its default or None."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        text = None if default is parameter.empty else getattr(default, "__name__", repr(default))
        parameters.append([parameter.name, parameter.kind.description, text])
    return parameters


if __name__ == "__main__":
    # One line for each flag and each name, so that the file can be searched.
    text = json.dumps(describe(), sort_keys=True)
    print(re.sub(r'(\{|\}, )("[^"]+": [\[{])', r"\1\n\2", text).replace(", \n", ",\n"))
