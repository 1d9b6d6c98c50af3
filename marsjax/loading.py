"""`marsjax.load`, which loads a trained system for use from Python."""

import atexit
import importlib
import json
import os
from typing import Any

from marsjax import environment
from marsjax.rollout.serving import LoadedSystem


def load(run_dir: str | os.PathLike[str] | None = None, **flags: Any) -> LoadedSystem:
    """Returns a run's system, with its latest weights. `flags` are those of `marsjax ask`."""
    environment.prepare()
    arguments = []
    for name, value in {"run_dir": run_dir, **flags}.items():
        if isinstance(value, list | tuple):
            arguments.append(f"--{name}={json.dumps(value)}")
        elif value is not None:
            arguments.append(f"--{name}={value}")
    # By name, so that importing marsjax never imports JAX.
    loaded: LoadedSystem = importlib.import_module("marsjax.commands.load").load(arguments)
    atexit.register(loaded.close)  # or Python could end while a thread is in a device call
    return loaded
