import collections
import random

import pytest

from marsjax import SolverVerifierCorrector, Task, grade_exact
from marsjax.core.agents.system import legend_of
from marsjax.evaluation.summary import interval, paired_gain, passes, summary
from marsjax.evaluation.table import comparison_row, evaluation_line, score_table
from marsjax.evaluation.votes import vote
from marsjax.store.evaluation_folder import SampleResult
from marsjax.systems.single import Single
from marsjax.testing import Truncated
from tests.support.scripted import first_word, summarize_scripted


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


MEANS = {"length/solver": 10.0, "accuracy/solver": 0.3, "accuracy": 0.5}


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


@pytest.mark.parametrize(
    ("dropped", "kept"), [("accuracy", "solver"), ("accuracy/solver", "system")]
)
def test_an_accuracy_that_the_means_leave_out_has_no_row(dropped, kept):
    means = {name: mean for name, mean in MEANS.items() if name != dropped}
    assert list(summary(Single(), [[sample("7", True)]], means)["answerers"]) == [kept]


def test_short_answers_vote_by_their_graders_rule():
    task = [sample("The Nile", True), sample("nile.", True), sample("Amazon", False)]
    assert (
        summary(Single(grader=grade_exact), [task], MEANS)["answerers"]["solver"]["majority"][
            "mean"
        ]
        == 1
    )


def test_the_paired_interval_as_published():
    # Agresti and Min 2005: 1,600 voters asked twice, of whom 86 and 150 changed their minds.
    after, before = [1] * 86 + [0] * 150 + [1] * 1364, [0] * 86 + [1] * 150 + [1] * 1364
    gain = paired_gain(after, before)
    assert list(gain.values()) == pytest.approx([-0.04, -0.059, -0.021], abs=5e-4)
    assert paired_gain([1] * 20, [1] * 20)["high"] > 0.05


def test_a_verifier_that_passes_everything_gains_nothing_over_the_retried_solver(tmp_path):
    tries = collections.Counter()

    def script(role, prompt, index):
        tries[prompt] += 1
        if role == "verifier":
            return "Verdict: Correct"
        return Truncated("x") if "#slow" in prompt and tries[prompt] == 1 else "4"

    tasks = [Task(f"#{kind} {n}", ("4",)) for n, kind in enumerate(["slow", *["quick"] * 3])]
    system = SolverVerifierCorrector(grader=first_word)
    row = comparison_row(summarize_scripted(system, tasks, script, tmp_path)[1])
    assert (row["gain/solver"], row["gain/solver_retried"]) == (0.25, 0)
    assert (row["wrong_to_right/solver_retried"], row["right_to_wrong/solver_retried"]) == (0, 0)


def mending_and_spoiling(role, prompt, index):
    """The Solver says a task's first digit, and the Corrector its second. All else passes."""
    solved, corrected = prompt.split("@")[1]
    if role == "verifier":
        return (
            "Verdict: Correct" if f"## Solution\n\n{corrected}" in prompt else "Verdict: Incorrect"
        )
    return solved if role == "solver" else corrected


def test_turnarounds_the_corrector_and_costs_with_prompts(tmp_path):
    tasks = [Task(f"@{said}@ {n}", ("4",)) for n, said in enumerate(["54", "54", "45", "44", "56"])]
    system = SolverVerifierCorrector(grader=first_word, accept_after=1)
    scores, result, _ = summarize_scripted(system, tasks, mending_and_spoiling, tmp_path)
    solver = result["answerers"]["solver"]
    assert (solver["wrong_to_right"], solver["right_to_wrong"]) == (2, 1)
    assert solver["gain"]["mean"] == pytest.approx(0.2) and solver["gain"]["low"] < 0
    corrector = [scores.means[f"corrector_on_{kind}"] for kind in ("wrong", "right")]
    assert corrector == pytest.approx([2 / 3, 0])
    whole = result["answerers"]["system"]
    prompts = sum(result["prompt_tokens"].values())
    assert prompts > 1000 and whole["tokens_with_prompts"] == pytest.approx(
        whole["tokens"] + prompts
    )
    assert solver["tokens_with_prompts"] == 2 + result["prompt_tokens"]["solver"]
    table = score_table("tasks", result, legend_of(system))
    assert "--eval_vote" in table and "corrector_on_wrong 0.667 (of 3)" in table
    line = evaluation_line({"step": 0, **scores.totals, **scores.means}, legend_of(system))
    assert "corrector_on_wrong 0.667" in line and "accuracy/corrector" not in line + table


def test_a_lone_solver_has_no_gain_over_itself(tmp_path):
    tasks = [Task(f"@{said}@", ("4",)) for said in ("44", "55")]
    system = Single(grader=first_word)
    _, result, _ = summarize_scripted(system, tasks, mending_and_spoiling, tmp_path, samples=2)
    assert "gain" not in str(result) and result["answerers"]["solver"]["avg"]["mean"] == 0.5
    assert "over" not in score_table("tasks", result, legend_of(system))


@pytest.mark.parametrize(
    ("right", "at_worst", "at_best"),
    [
        ([True, None, None], 0, 1),  # the lost two may have agreed on a wrong answer
        ([False, None, None], 0, 1),
        ([True, True, None], 1, 1),
        ([False, False, None], 0, 0),
    ],
)
def test_lost_ballots_decide_no_vote(right, at_worst, at_best):
    assert (vote([0] * 3, right, 3), vote([0] * 3, right, 3, undecided=1)) == (at_worst, at_best)


def test_losing_a_baselines_tries_does_not_raise_the_gain_over_it():
    lost = SampleResult({}, "down", True, {}, {})
    tasks = [[sample("4", True)], [sample("5", False)]]
    tries = [[lost, lost], [sample("5", False), lost]]
    found = summary(Single(), tasks, MEANS, tries)["answerers"]["solver"]["equal_cost"]
    assert (found["voters"], found["lost"], found["mean"], found["gain"]["mean"]) == (3, 3, 0, 0.5)


def test_the_vote_samples_the_solver_alone_until_it_costs_as_much(tmp_path):
    tasks = [Task(f"@{said}@ {n}", ("4",)) for n, said in enumerate(["54", "54", "44", "56"])]
    system = SolverVerifierCorrector(grader=first_word, accept_after=1)

    def evaluate(vote):
        return summarize_scripted(system, tasks, mending_and_spoiling, tmp_path, vote=vote)[1:]

    without, _ = evaluate(vote=False)
    result, requests = evaluate(vote=True)
    assert result["tokens"] == without["tokens"] and result["means"] == without["means"]
    solver, cost = result["answerers"]["solver"], result["answerers"]["system"]["tokens"]
    voters = [solver[name]["voters"] for name in ("equal_cost", "equal_cost_with_prompts")]
    assert voters[0] == round(cost / 2) and requests == 4 * (max(voters) - 1)
    row = comparison_row(result)
    assert (row["accuracy/vote"], row["gain/vote"]) == (0.25, 0.5)
    assert evaluate(vote=True)[1] == 0
