"""Whether a trained research system's answers come from its readers' notes.

    python benchmarks/shuffled_notes.py --flagfile=<run folder>/flags.txt

It evaluates the run's latest checkpoint twice: as it is, and with each question given the notes
that were written for another. The other differs only in its last word, so that the notes are of
the right kind and a guess from them does as well as chance. The last line is JSON.
"""

import dataclasses
import itertools
import json
import random
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from marsjax import environment

environment.prepare()

import jax

from marsjax import Context, Task
from marsjax.commands.train import Training, train_flags
from marsjax.systems.research import Research

QUESTIONS: dict[Context, str] = {}
WRITTEN: dict[str, str] = {}
SWAPPED: dict[str, str] = {}


class Swapping(Research):
    async def evaluate(self, ctx: Context, task: Task) -> dict[str, float | str | None]:
        QUESTIONS[ctx] = task.question
        return await super().evaluate(ctx, task)

    async def _observe(self, ctx: Context, move: Any, path: Any) -> str:
        if SWAPPED:
            return SWAPPED.get(QUESTIONS[ctx], "No results.")
        notes = WRITTEN[QUESTIONS[ctx]] = await super()._observe(ctx, move, path)
        return notes


def main() -> None:
    training = Training(train_flags(sys.argv[1:]), jax.devices())
    step, trained = training.load_latest_weights(), training.config.system
    system = Swapping(**{f.name: getattr(trained, f.name) for f in dataclasses.fields(trained)})
    own = training.score(system, step)
    for _, alike in itertools.groupby(sorted(WRITTEN), lambda question: question.split()[:-1]):
        order = list(alike)
        random.Random(0).shuffle(order)
        assert len(order) > 1, "this needs generated questions, such as facts_test"
        SWAPPED.update({question: WRITTEN[order[at - 1]] for at, question in enumerate(order)})
    training.engine.refresh_sampler()
    print(json.dumps({"step": step, "own": own, "shuffled": training.score(system, step)}))


if __name__ == "__main__":
    main()
