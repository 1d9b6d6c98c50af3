"""The evaluator on a scripted sampler: how lost samples count, and what is run again."""

import collections
import dataclasses
import itertools
import json

import pytest
from etils import epath

from marsjax import Agent, Legend, Outage, Role, Score, Task
from marsjax.evaluation.samples import sample_keys
from marsjax.evaluation.table import score_table
from marsjax.store.evaluation_folder import EvaluationFolder
from marsjax.systems.single import Single
from marsjax.testing import ScriptedSampler, Truncated
from tests.support.agents import chat, in_threads, said
from tests.support.scripted import evaluate_scripted, first_word, summarize_scripted, user

TWO_OF_EIGHT = [Task(f"#{text}#{n}", ("4",)) for n, text in enumerate("44555555")]


def repeat(role, prompt, index):
    return prompt.split("#")[1]


def down_when_wrong(text, answers):
    if text not in answers:
        raise Outage("too hard")
    return 1


def test_a_lost_task_counts_as_unsolved_in_every_figure(tmp_path):
    system = Single(grader=down_when_wrong)
    scores, result, _ = summarize_scripted(system, TWO_OF_EIGHT, repeat, tmp_path, samples=2)
    assert (result["n"], result["lost"], result["outages"]) == (8, 12, 12)
    assert (scores.means["accuracy"], scores.means["accuracy/solver"]) == (0.25, 0.25)
    for row in result["answerers"].values():
        assert [row[name]["mean"] for name in ("avg", "pass", "majority")] == [0.25] * 3
    assert result["withheld"] == ["grade/solver"] and scores.means["length/solver"] == 2
    [warning] = scores.warnings
    assert warning.startswith("12 of 16 samples met an outage") and "too hard" in warning

    mended, requests = evaluate_scripted(Single(grader=first_word), TWO_OF_EIGHT, repeat, tmp_path)
    assert (requests, mended.lost, mended.warnings, mended.means["grade/solver"]) == (
        0,
        0,
        [],
        0.25,
    )


def test_a_grader_that_gives_none_for_seven_of_eight_scores_an_eighth(tmp_path):
    system = Single(grader=lambda text, answers: 1 if text in answers else None)
    tasks = [Task(f"#{text}#{n}", ("4",)) for n, text in enumerate("45555555")]
    scores, result, _ = summarize_scripted(system, tasks, repeat, tmp_path)
    assert (result["n"], result["lost"], scores.means["accuracy"]) == (8, 7, 0.125)


def test_a_grader_that_gives_none_once_is_asked_again(tmp_path):
    grades = iter([None, 1])
    system = Single(grader=lambda text, answers: next(grades))
    scores, _ = evaluate_scripted(system, TWO_OF_EIGHT[:1], repeat, tmp_path)
    assert (scores.lost, scores.means["accuracy"]) == (0, 1)


def test_a_grader_that_raises_on_seven_of_eight_scores_an_eighth(tmp_path):
    system = Single(grader=lambda text, answers: {"4": 1}[text])
    tasks = [Task(f"#{text}#{n}", ("4",)) for n, text in enumerate("45555555")]
    scores, result, _ = summarize_scripted(system, tasks, repeat, tmp_path)
    assert (result["n"], result["failures"], scores.means["accuracy"]) == (8, 7, 0.125)
    heading = score_table("tasks", result, Legend()).splitlines()[1]
    assert "8 tasks x 1 (a grader, tool or agent failed on 7)" in heading


@pytest.mark.parametrize("third", ["no number", Truncated("4")])
def test_a_failed_or_truncated_answer_does_not_raise_a_mean_of_negative_grades(third, tmp_path):
    replies = iter(["3", "9", third])
    system = Single(grader=lambda text, answers: -abs(int(text) - 4))
    scores, _ = evaluate_scripted(system, TWO_OF_EIGHT[:3], lambda *_: next(replies), tmp_path)
    assert scores.means["grade/solver"] == pytest.approx((-1 - 5 - 5) / 3)


@pytest.mark.parametrize(("failures", "lost", "accuracy"), [(2, 0, 1), (3, 1, 0)])
def test_a_sample_has_three_tries(failures, lost, accuracy, tmp_path):
    calls = []

    def flaky(text, answers):
        calls.append(text)
        if len(calls) <= failures:
            raise Outage("down")
        return 1

    scores, _ = evaluate_scripted(Single(grader=flaky), TWO_OF_EIGHT[:1], repeat, tmp_path)
    assert (len(calls), scores.lost, scores.means["accuracy"]) == (3, lost, accuracy)


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_retry_gives_the_model_no_second_chance(is_remote, tmp_path):
    answers = iter("54")

    def endpoint(*request):
        return [{"thinking": "", "text": next(answers), "finish": "end"}]

    sampler = ScriptedSampler(lambda *_: next(answers))
    endpoints = {"solver": endpoint} if is_remote else {}
    sampler.rollout_config = dataclasses.replace(sampler.rollout_config, endpoints=endpoints)
    system = Single(grader=down_when_wrong)
    scores, _ = evaluate_scripted(system, TWO_OF_EIGHT[:1], sampler, tmp_path)
    assert (scores.lost, scores.means["accuracy"]) == (1, 0)


@pytest.mark.parametrize(("replies", "lost", "accuracy"), [("544", 1, 0), ("44", 0, 1)])
@in_threads()
def test_a_retry_whose_prompt_differs_counts_only_with_the_same_reply(
    replies, lost, accuracy, tmp_path
):
    clock, replies = itertools.count(), iter(replies)

    def agent(task, urls):
        time = next(clock)
        reply = said(urls["agent"], [user(f"At {time}: {task.question}")])
        if time == 0:
            raise Outage("the judge is down")
        return reply in task.answers

    system = Agent(agent=agent)
    scores, _ = evaluate_scripted(system, TWO_OF_EIGHT[:1], lambda *_: next(replies), tmp_path)
    assert (scores.lost, scores.means["accuracy"]) == (lost, accuracy)


def test_a_share_in_which_less_may_be_better_is_withheld(tmp_path):
    class Audited(Single):
        async def evaluate(self, ctx, task):
            down_when_wrong(await self.answer(ctx, task.question), task.answers)
            return {"accuracy": 1, "unsafe": 1, "polite": 1}

        def declare_legend(self):
            polite = Score("polite", "Solver, polite", role="solver")
            return Legend(scores=[Score("unsafe", "Unsafe replies"), polite])

    scores, _ = evaluate_scripted(Audited(), TWO_OF_EIGHT, repeat, tmp_path)
    assert (scores.means, scores.withheld) == ({"accuracy": 0.25, "polite": 0.25}, ["unsafe"])


def test_a_task_whose_prompt_is_too_long_is_unsolved(tmp_path):
    tasks = [TWO_OF_EIGHT[0], Task("#4#" + "x" * 2000, ("4",))]
    system = Single(grader=first_word, solver=Role("solver", max_prompt_tokens=1000))
    scores, _ = evaluate_scripted(system, tasks, repeat, tmp_path)
    assert scores.totals == {"n": 2, "lost": 1, "outages": 0} and scores.means["accuracy"] == 0.5


@dataclasses.dataclass(frozen=True)
class Evasive(Single):
    way: str = ""

    async def evaluate(self, ctx, task):
        if await self.answer(ctx, task.question) in task.answers:
            return {"accuracy": 1, "accuracy/solver": 1, "f1": 1, "reward": 5}
        if self.way == "raise":
            raise Outage("down")
        return {
            "none": None,
            "empty": {},
            "null": {"accuracy": None},
            "nan": {"accuracy": float("nan")},
        }[self.way]

    def declare_legend(self):
        return Legend(scores=[Score("f1", "F1"), Score("reward", "Reward", percent=False)])


@pytest.mark.parametrize("way", ["raise", "none", "empty", "null", "nan"])
def test_a_system_gains_nothing_by_leaving_wrong_answers_unscored(way, tmp_path):
    scores, _ = evaluate_scripted(Evasive(way=way), TWO_OF_EIGHT, repeat, tmp_path)
    assert scores.means == {"accuracy": 0.25, "accuracy/solver": 0.25, "f1": 0.25}
    assert scores.lost == 6 and "reward" in scores.withheld
    [warning] = scores.warnings
    assert warning.startswith("6 of 8 samples")


def scores_of(tmp_path, on_right, on_wrong, outage=False):
    """Returns the scores of a system that gives two tasks `on_right` and six `on_wrong`."""

    class Fixed(Single):
        async def evaluate(self, ctx, task):
            if await self.answer(ctx, task.question) in task.answers:
                return on_right
            if outage:
                ctx.record_outage("down")
            return on_wrong

    return evaluate_scripted(Fixed(), TWO_OF_EIGHT, repeat, tmp_path)[0]


@pytest.mark.parametrize(
    ("on_right", "on_wrong", "outage", "means", "counts", "lost"),
    [
        ({"accuracy": 1, "x": 1}, {"x": 1}, False, {"accuracy": 0.25, "x": 1}, {}, 6),
        (
            {"accuracy": 1, "accuracy/solver": 1},
            {"accuracy": 0},
            False,
            {"accuracy": 0.25, "accuracy/solver": 0.25},
            {},
            6,
        ),
        # A conditional score has its count beside it, and is not trusted after an outage.
        ({"accuracy": 1, "x": 1}, {"accuracy": 0}, False, {"accuracy": 0.25, "x": 1}, {"x": 2}, 0),
        ({"accuracy": 1, "x": 1}, {"accuracy": 0}, True, {"accuracy": 0.25}, {}, 6),
        ({"score": 1, "x": 1}, {"score": None, "x": 1}, False, {"x": 1}, {}, 6),
        ({"score": 1}, {"score": 0}, True, {"score": 0.25}, {}, 0),
        ({}, {}, True, {"accuracy": 0}, {}, 8),
    ],
)
def test_a_name_that_is_left_out(on_right, on_wrong, outage, means, counts, lost, tmp_path):
    scores = scores_of(tmp_path, on_right, on_wrong, outage)
    assert (scores.means, scores.counts, scores.lost) == (means, counts, lost)


def test_stored_replies_are_graded_again_and_only_a_change_is_written(tmp_path):
    verdicts = collections.defaultdict(lambda: 1)
    system = Single(grader=lambda text, answers: verdicts[text])

    def accuracy_requests_and_rows():
        scores, requests = evaluate_scripted(system, TWO_OF_EIGHT, repeat, tmp_path)
        rows = sum(len(path.read_text().splitlines()) for path in tmp_path.glob("transcripts/*"))
        return scores.means["accuracy"], requests, rows

    assert [accuracy_requests_and_rows() for _ in range(2)] == [(1, 8, 8), (1, 0, 8)]
    verdicts["4"] = 0
    assert accuracy_requests_and_rows() == (0.75, 0, 10)
    keys = {key for task in TWO_OF_EIGHT for key in sample_keys(system, task, 1)}
    folder = EvaluationFolder(epath.Path(tmp_path), {}, "a script")
    assert len(list(folder.events(keys))) == 8
    folder.close()

    [replies] = tmp_path.glob("replies/*")
    replies.write_bytes(replies.read_bytes()[:-9])
    assert accuracy_requests_and_rows() == (0.75, 8, 10)


@pytest.mark.parametrize("stream", [False, True])
@in_threads()
def test_an_agent_runs_again_on_its_stored_replies(stream, tmp_path):
    wanted = ["4"]

    def agent(task, urls):
        reply = chat(urls["a"], [user(task.question)], stream=stream)
        parts = [c.choices[0].delta for c in reply] if stream else [reply.choices[0].message]
        return "".join(part.content or "" for part in parts) == wanted[0]

    system = Agent(agent=agent, roles=("a", "b"))
    for wanted[0], accuracy, requests in (("4", 0.25, 8), ("5", 0.75, 0)):
        scores, result, asked = summarize_scripted(system, TWO_OF_EIGHT, repeat, tmp_path)
        assert (scores.means["accuracy"], asked) == (accuracy, requests)
        assert "gain" not in str(result)


def test_an_edited_prompt_gets_new_replies(tmp_path):
    prefix = ["#4#"]

    class Prompted(Single):
        async def answer(self, ctx, question):
            return await super().answer(ctx, prefix[0] + question)

        async def evaluate(self, ctx, task):
            return {"accuracy": await self.answer(ctx, task.question) == "4"}

    for prefix[0], accuracy, requests in (("#4#", 1, 8), ("#5#", 0, 8), ("#4#", 1, 0)):
        scores, asked = evaluate_scripted(Prompted(), TWO_OF_EIGHT, repeat, tmp_path)
        assert (scores.means["accuracy"], asked) == (accuracy, requests)


@pytest.mark.parametrize(
    ("system", "stored_accuracy", "requests"),
    [(Single(), 0.0, 0), (Single(), 1.0, 1), (Single(grader=first_word), 0.0, 1)],
)
def test_a_sample_of_an_earlier_release_is_kept_only_if_it_is_known_to_be_right(
    system, stored_accuracy, requests, tmp_path
):
    tasks = TWO_OF_EIGHT[-1:]
    evaluate_scripted(system, tasks, repeat, tmp_path)
    next(tmp_path.glob("replies/*")).unlink()
    (tmp_path / "evaluation.json").write_text('{"format_version": 1, "identity": {}}')
    [transcripts] = tmp_path.glob("transcripts/*")
    row = json.loads(transcripts.read_text())
    row["scores"]["accuracy"] = stored_accuracy
    transcripts.write_text(json.dumps(row))
    scores, asked = evaluate_scripted(system, tasks, repeat, tmp_path)
    assert (scores.means["accuracy"], asked) == (0, requests)
