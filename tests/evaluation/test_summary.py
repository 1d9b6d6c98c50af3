import random

import pytest

from marsjax import grade_exact
from marsjax.evaluation.summary import interval, passes, summary, vote
from marsjax.store.evaluation_folder import SampleResult
from marsjax.systems.single import Single


def test_wilsons_interval_as_published():
    # Newcombe 1998, table I: 81 of 263, and 0 of 20.
    found = interval([1] * 81 + [0] * 182, 263)
    assert (found["low"], found["high"]) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert interval([0] * 20, 160)["high"] == pytest.approx(0.1611, abs=1e-4)


def test_samples_that_always_agree_are_worth_one_trial():
    assert interval([1, 0] * 10, 160) == interval([1, 0] * 10, 20)
    assert interval([0.4, 0.6] * 10, 160)["low"] > interval([1, 0] * 10, 160)["low"] + 0.1


def test_intervals_cover_the_truth_about_95_times_in_100():
    rng, covered = random.Random(0), 0
    for _ in range(1000):
        chances = [rng.betavariate(0.3, 0.7) for _ in range(30)]
        found = interval([sum(rng.random() < p for _ in range(8)) / 8 for p in chances], 240)
        covered += found["low"] <= 0.3 <= found["high"]
    assert 925 <= covered <= 975


@pytest.mark.parametrize(
    ("ballots", "voters", "expected"),
    [
        ([0, 0, 1], 3, 1),
        ([0, 1, 1], 3, 0),
        ([0, 0, 1, 1], 4, 0.5),
        ([0, -1, -1], 3, 1),
        ([-1, -1], 2, 0),
        ([0, 1, 2, 3], 1, 0.25),
        ([0, 0, 1, 2], 3, 2 / 3),
    ],
)
def test_votes_worked_by_hand(ballots, voters, expected):
    assert vote(ballots, [ballot == 0 for ballot in ballots], voters) == pytest.approx(expected)


MEANS = {"length/solver": 10.0}


def sample(answer, right, whole_right=True):
    scores = {"accuracy/solver": float(right), "answer/solver": answer}
    return SampleResult(
        scores | {"accuracy": float(whole_right)}, None, False, {"solver": 15, "v": 15}, {}
    )


def test_equal_answers_vote_together_and_the_solver_gets_the_systems_tokens():
    halves = [sample(text, True) for text in (r"\boxed{\frac12}", "It is 0.5.", r"\boxed{2/4}")]
    tasks = [[*halves, *[sample("7", False)] * 2], [sample("", False, False)] * 5]
    system, solver = summary(Single(), tasks, MEANS)["answerers"].values()
    assert [solver[name]["mean"] for name in ("avg", "pass", "majority")] == [0.3, 0.5, 0.5]
    assert (system["tokens"], solver["tokens"], solver["equal_cost"]["voters"]) == (30, 10, 3)
    assert solver["equal_cost"]["mean"] == pytest.approx(0.7 / 2, abs=0.04)
    assert "majority" not in system and list(map(passes, tasks)) == [5, 0]
    few = summary(Single(), [task[:2] for task in tasks], MEANS)
    assert few["answerers"]["solver"]["equal_cost"] == {"voters": 3}


def test_short_answers_vote_by_their_graders_rule():
    task = [sample("The Nile", True), sample("nile.", True), sample("Amazon", False)]
    assert (
        summary(Single(grader=grade_exact), [task], MEANS)["answerers"]["solver"]["majority"][
            "mean"
        ]
        == 1
    )
