"""Tasks that need no data file: sums, and invented facts that only a search can find."""

import functools
import itertools
import re
from collections.abc import Iterator

import numpy as np

from marsjax.core.records import Task
from marsjax.data.puzzles import puzzle_tasks
from marsjax.data.seeds import seed_tasks
from marsjax.errors import require

_NAME = re.compile(r"arithmetic(?P<test>_test)?(?::(?P<bound>.*))?")
_HELD_OUT_SHARE = 5  # one pair in this many
_FACTS = {
    "colour": "red blue green yellow purple orange black white pink brown grey gold".split(),
    "animal": "fox wolf bear horse tiger lion eagle rabbit deer goat shark owl".split(),
    "fruit": "apple pear plum cherry lemon mango grape peach melon fig lime banana".split(),
    "sport": "tennis golf rugby cricket hockey boxing rowing sailing chess judo polo darts".split(),
}
_ISLANDS = 600
_HELD_OUT_ISLANDS = 256


def generated_tasks(name: str) -> list[Task] | None:
    """Returns the tasks that `name` stands for, or None if it is no such name.

    "arithmetic" is "What is a + b?" for a and b under 50, and "arithmetic:N" under N.
    "arithmetic_test" is a fifth of the pairs, which "arithmetic" has in neither order.
    "facts" and "facts_test" ask about the corpus "facts".
    "puzzles" and "puzzles_test" ask which three of six numbers make a target.
    "seeds" and "seeds_test" are seeds for an environment.
    """
    if name in ("facts", "facts_test"):
        return _fact_tasks(held_out=name == "facts_test")
    if (puzzles := puzzle_tasks(name)) is not None:
        return puzzles
    if (seeds := seed_tasks(name)) is not None:
        return seeds
    if not (match := _NAME.fullmatch(name)):
        return None
    bound = "50" if match["bound"] is None else match["bound"]
    require(
        re.fullmatch(r"[0-9]{1,4}", bound) and 3 <= int(bound) <= 1000,
        f"{name}: the bound after the colon must be from 3 to 1000",
    )
    pairs = [(a, b) for a in range(int(bound)) for b in range(a + 1)]
    # RandomState's stream is frozen, so the split is the same under every NumPy.
    shuffled = [pairs[index] for index in np.random.RandomState(0).permutation(len(pairs))]
    cut = len(pairs) // _HELD_OUT_SHARE
    chosen = []
    if match["test"]:
        for index, (a, b) in enumerate(shuffled[:cut]):
            chosen.append((b, a) if index % 2 else (a, b))  # or the larger would always be first
    else:
        for a, b in shuffled[cut:]:
            chosen.append((a, b))
            if a != b:
                chosen.append((b, a))
    return [Task(f"What is {a} + {b}?", (str(a + b),)) for a, b in chosen]


@functools.cache
def _islands() -> list[tuple[str, dict[str, str]]]:
    """Returns each island's name, and its value of each kind of fact."""
    rng = np.random.RandomState(0)  # a frozen stream: the same world under every NumPy
    parts = "Bar Dor Fen Gal Kor Lun Mor Nor Pel Sar Tor Val".split(), "aeiou", "bdgkmnptvx"
    names = ["".join(name) for name in itertools.product(*parts)]
    islands = []
    for index in rng.permutation(len(names))[:_ISLANDS]:
        facts = {kind: values[rng.randint(len(values))] for kind, values in _FACTS.items()}
        islands.append((names[index], facts))
    return islands


def fact_sentences() -> Iterator[str]:
    """Yields the corpus "facts", a sentence for each fact."""
    for name, facts in _islands():
        for kind, value in facts.items():
            yield f"The {kind} of {name} is {value}."


def _fact_tasks(held_out: bool) -> list[Task]:
    """Returns the training questions, or one question about each held-out island."""
    if held_out:
        asked = list(zip(_islands()[:_HELD_OUT_ISLANDS], itertools.cycle(_FACTS)))
    else:
        asked = list(itertools.product(_islands()[_HELD_OUT_ISLANDS:], _FACTS))
    return [Task(f"What is the {kind} of {name}?", (facts[kind],)) for (name, facts), kind in asked]
