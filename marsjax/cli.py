"""`marsjax <command>`. Each script in `launch/` is one of these commands."""

import faulthandler
import importlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import NoReturn

from marsjax.devices import environment
from marsjax.errors import MarsjaxError, Stopped
from marsjax.files import console
from marsjax.store import VERSION

_EXIT_SECONDS = 15
COMMANDS = {
    "train": "train a system by GRPO",
    "evaluate": "score a run or a model on task files",
    "ask": "put one question to a system, and watch its turns",
    "serve": "serve a system and its roles through OpenAI's APIs",
    "report": "write a run's curves and rollouts as one HTML page",
    "compare": "compare runs, with intervals over their seeds",
    "export": "write a checkpoint as a Hugging Face model, or a PEFT adapter",
    "index": "build a search index of a corpus",
    "plan": "check that a run fits TPUs or GPUs, without any",
}


def launch(*command: str) -> NoReturn:
    """Runs `command` with the rest of this process's command line, and exits with its status."""
    arguments = [*command, *sys.argv[1:]]
    if arguments[1:] and "--help" not in arguments:
        environment.restart_with_tuned_malloc()
    faulthandler.enable()  # so that a crash in a user's native code says where it was
    sys.excepthook = _show_traceback
    status = main(arguments)
    console.flush()
    if status:
        # Python waits at exit for every executor's threads, which may hold a tool or a compiler.
        last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [status])
        last_resort.daemon = True
        last_resort.start()
    sys.exit(status)


def main(arguments: Sequence[str]) -> int:
    """Runs a command, and returns its exit status. An expected error is printed as one line."""
    command, *flags = arguments or ["--help"]
    if command in ("-h", "--help"):
        console.say("usage: marsjax <command> [--flagfile=...] [--flag=value ...] [--help]")
        console.say("       marsjax --version\n")
        console.say("\n".join(f"  {name:10}{purpose}" for name, purpose in COMMANDS.items()))
        return 0
    if command == "--version":
        console.say(VERSION)
        return 0
    try:
        if command not in COMMANDS:
            raise MarsjaxError(f"unknown command {command!r}; choose from {', '.join(COMMANDS)}")
        environment.prepare()
        _run(command, flags)
    except MarsjaxError as error:
        console.complain(f"error: {' '.join(str(error).splitlines())}")
        return 1
    except Stopped as stop:
        if stop.signal != signal.SIGPIPE:  # as after `| head`, where other commands say nothing
            console.complain(f"stopped by {signal.Signals(stop.signal).name}: {stop}")
        return 128 + stop.signal
    except BrokenPipeError:
        if not console.has_lost_reader():
            raise
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        console.complain("interrupted; the same command goes on from the last checkpoint")
        return 130
    return 0


def _show_traceback(kind: type[BaseException], error: BaseException, frames: object) -> None:
    """Prints an unexpected error as Python would, but without keys, since logs get shared."""
    console.complain("".join(traceback.format_exception(error)).rstrip())


def _run(command: str, flags: Sequence[str]) -> None:
    """Runs a command. Its module has a `PARSER`, and a `run` that takes the parser's config."""
    module = importlib.import_module(f"marsjax.commands.{command}")
    if {"-h", "--help", "--helpfull"} & set(flags):
        console.say(module.PARSER.help(flags))
        return
    # A command has a `main` if it does more in a process of its own than in a Python call.
    run = getattr(module, "main", module.run)
    run(module.PARSER.config_from_flags(flags))
