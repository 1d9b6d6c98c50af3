"""What every trainer is given, and how its steps are timed. It needs no other package."""

import dataclasses
import itertools
import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

PROMPTS, SAMPLES, RATE = 4, 8, 1e-6


@dataclasses.dataclass
class Work:
    """The model, the prompts and the lengths that every trainer is given, and its own settings."""

    model: str
    """A folder whose end and padding tokens are ones that the model never says."""
    prompt_tokens: int
    new_tokens: int
    steps: int
    instructions: list[str]
    """A system message for each prompt of each step."""
    prompts: list[str]
    """The same, through the chat template: `prompt_tokens` long."""
    settings: dict[str, Any]

    @classmethod
    def from_command_line(cls) -> "Work":
        """Returns the work in the JSON file that the first argument names."""
        return cls(**json.loads(Path(sys.argv[1]).read_text()))


def rewards(count: int) -> list[float]:
    """Returns rewards that alternate between 0 and 1, so that no group has zero variance."""
    return [float(index % 2) for index in range(count)]


class Clock:
    """Times a trainer's steps, from its own creation on."""

    def __init__(self) -> None:
        self._marks = [time.perf_counter()]

    def end_step(self) -> None:
        """Prints the figures so far, so that what follows the last step is never counted."""
        self._marks.append(time.perf_counter())
        seconds = [b - a for a, b in itertools.pairwise(self._marks)]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print("\nRESULT", json.dumps({"seconds": seconds, "peak_gib": peak}), flush=True)
