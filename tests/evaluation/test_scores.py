"""The evaluator on a scripted sampler: what is scored, what is left out, and what is run again."""

import dataclasses
import datetime
import json

import pytest

from marsjax import Outage, Task
from marsjax.systems.single import Single
from tests.support.scripted import evaluate_scripted, first_word

TWO_OF_EIGHT = [Task(f"#{said}#{n}", ("4",)) for n, said in enumerate("44555555")]


def repeat(role, prompt, index):
    return prompt.split("#")[1]


def times_out_when_wrong(text, answers):
    if text not in answers:
        raise TimeoutError("too hard")
    return 1


def none_when_wrong(text, answers):
    return 1 if text in answers else None


@pytest.mark.parametrize(
    ("grader", "cause"), [(times_out_when_wrong, "too hard"), (none_when_wrong, "returned None")]
)
def test_a_grader_that_fails_on_wrong_answers_raises_no_score_unseen(grader, cause, tmp_path):
    scores, _ = evaluate_scripted(Single(grader=grader), TWO_OF_EIGHT, repeat, tmp_path)
    assert scores.counts == {"n": 2, "skipped": 6, "outages": 6} and scores.means["accuracy"] == 1
    assert scores.lower_bounds == {
        "accuracy_lower_bound": 0.25,
        "accuracy_lower_bound/solver": 0.25,
    }
    [warning] = scores.warnings
    assert warning.startswith("6 of 8 samples met an outage") and cause in warning

    mended, requests = evaluate_scripted(Single(grader=first_word), TWO_OF_EIGHT, repeat, tmp_path)
    assert requests == 6 and mended.means["accuracy"] == 0.25
    assert (mended.outages, mended.lower_bounds, mended.warnings) == (0, {}, [])


@dataclasses.dataclass(frozen=True)
class ScoresOutages(Single):
    fallback: float | None = 0.0

    async def evaluate(self, ctx, task):
        score = await ctx.grade(self.grader, await self.answer(ctx, task.question), task)
        return {"score": self.fallback if score is None else score, "tries": 1}


def test_an_outage_that_the_system_scored_itself_counts_and_is_warned_of(tmp_path):
    system = ScoresOutages(grader=times_out_when_wrong)
    scores, _ = evaluate_scripted(system, TWO_OF_EIGHT, repeat, tmp_path)
    assert scores.counts == {"n": 8, "skipped": 0, "outages": 6} and scores.means["score"] == 0.25
    [warning] = scores.warnings
    assert "count as the system scored them" in warning
    assert evaluate_scripted(system, TWO_OF_EIGHT, repeat, tmp_path)[1] == 6


def test_an_outage_under_another_name_than_accuracy_is_warned_of(tmp_path):
    system = ScoresOutages(grader=times_out_when_wrong, fallback=None)
    scores, _ = evaluate_scripted(system, TWO_OF_EIGHT, repeat, tmp_path)
    [warning] = scores.warnings
    assert scores.skipped == 6 and "may flatter" in warning and "lower_bound" not in warning


@dataclasses.dataclass(frozen=True)
class Evasive(Single):
    way: str = ""

    async def evaluate(self, ctx, task):
        if await self.answer(ctx, task.question) in task.answers:
            return {"accuracy": 1, "tries": 1}
        if self.way == "raise":
            raise Outage("down")
        return {"none": {"accuracy": None, "tries": 1}, "empty": {}}[self.way]


@pytest.mark.parametrize(("way", "outages"), [("raise", 6), ("none", 0), ("empty", 0)])
def test_a_system_that_leaves_wrong_answers_unscored_is_warned_of(way, outages, tmp_path):
    scores, _ = evaluate_scripted(Evasive(way=way), TWO_OF_EIGHT, repeat, tmp_path)
    assert (scores.outages, scores.lower_bounds) == (outages, {"accuracy_lower_bound": 0.25})
    [warning] = scores.warnings
    assert warning.startswith("6 of 8 samples")


@dataclasses.dataclass(frozen=True)
class ScoresFromColumn(Single):
    async def evaluate(self, ctx, task):
        return {"accuracy": await self.answer(ctx, task.question) == task.columns["expected"]}


def test_a_changed_column_is_scored_again_and_an_unchanged_one_is_not(tmp_path):
    def accuracy_and_requests(system, expected):
        columns = {"expected": expected, "added": datetime.date(2020, 1, 1)}
        tasks = [Task("#4#", ("4",), columns), Task("#4#", ("4",), columns | {"expected": "4"})]
        scores, requests = evaluate_scripted(system, tasks, repeat, tmp_path)
        return scores.means["accuracy"], requests

    assert accuracy_and_requests(ScoresFromColumn(), "4") == (1, 1)
    assert accuracy_and_requests(ScoresFromColumn(), "5") == (0.5, 1)
    assert accuracy_and_requests(ScoresFromColumn(), "5") == (0.5, 0)
    # A built-in system reads no column, so its stored samples outlast a change to one.
    assert accuracy_and_requests(Single(), "4") == (1, 1)
    assert accuracy_and_requests(Single(), "5") == (1, 0)


def test_samples_that_the_first_release_stored_are_kept_until_a_column_changes(tmp_path):
    def requests(system, expected):
        tasks = [Task("#4#", ("4",), {"expected": expected})]
        return evaluate_scripted(system, tasks, repeat, tmp_path)[1]

    assert requests(Single(), "4") == 1  # stored under the digest that the first release used
    [manifest] = tmp_path.rglob("evaluation.json")
    content = json.loads(manifest.read_text())
    del content["digests_cover_columns"]
    manifest.write_text(json.dumps(content) + "\n")
    assert [requests(ScoresFromColumn(), expected) for expected in "4454"] == [0, 0, 1, 0]
