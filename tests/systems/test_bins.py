import random

import pytest

from marsjax.systems.research.bins import SEPARATOR, pack_bins


def test_first_fit_decreasing_worked_by_hand():
    results = ["a" * 2, "b" * 5, "c" * 4, "d" * 7, "e" * 13, "f" * 3]
    bins = pack_bins(results, lambda text: len(text.replace(SEPARATOR, "")), budget=10)
    assert [b.split(SEPARATOR) for b in bins] == [
        ["aa"],
        ["b" * 5, "c" * 4],
        ["d" * 7, "f" * 3],
        ["e" * 10],
    ]


@pytest.mark.parametrize("seed", range(30))
def test_no_bin_is_over_budget_and_no_result_is_lost(seed):
    rng = random.Random(seed)
    budget = rng.randint(8, 300)
    results = [f"{n:02}" + "é" * rng.randint(0, 200) for n in range(rng.randint(1, 40))]
    bins = pack_bins(results, lambda text: len(text.encode()), budget)
    assert max(len(b.encode()) for b in bins) <= budget
    parts = sorted((part, b) for b in bins for part in b.split(SEPARATOR))
    for result, (part, its_bin) in zip(results, parts, strict=True):
        if len(result.encode()) <= budget:
            assert part == result
        else:
            assert (
                part == its_bin
                and result.startswith(part)
                and len(part.encode()) >= 0.98 * budget - 2
            )
