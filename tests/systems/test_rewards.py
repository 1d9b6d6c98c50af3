"""Correctness apart from reward, in the built-in systems."""

import dataclasses

import pytest

from marsjax import MarsjaxError, Research, Single, SolverVerifierCorrector, Task, grade_f1
from marsjax.core.agents.samples import to_sample
from marsjax.core.learner.packing import pack
from marsjax.core.rollout.scored_group import ScoredGroup
from marsjax.testing import ScriptedSampler, Truncated, play
from tests.support.scripted import TASK, first_word, summarize_scripted

PASS, FAIL = "Verdict: Correct", "Verdict: Incorrect"


def shorter_is_better(grade, turn, task):
    return grade - 0.125 * len(turn.text)


def group_of(replies, kind=Single, task=TASK, **settings):
    system = kind(**{"grader": first_word, "group_size": len(replies)} | settings)
    return play(system.rollout, task, lambda role, prompt, index: replies[index]).groups[0]


def rewards_of(replies, task=TASK, **settings):
    return group_of(replies, task=task, **settings).rewards


def test_a_shaped_reward_leaves_the_verdicts_true(capsys):
    replies = {"solver": ["4", "5"], "verifier": [PASS, FAIL], "corrector": ["4 x", "5"]}
    system = SolverVerifierCorrector(
        grader=first_word, reward=shorter_is_better, truncated_reward=-1, group_size=2, rounds=1
    )
    groups = play(system.rollout, TASK, lambda role, _, index: replies[role][index]).groups
    assert (groups[0].rewards, groups[0].correct) == ((0.875, -0.125), (True, False))
    assert {g.label: g.rewards for g in groups[1:3]} == {True: (1, 0), False: (0, 1)}
    assert groups[3].rewards == (0.625, -0.125) and not capsys.readouterr().err

    right = to_sample(groups[0].turns[0], 0.875, 1.0, groups[0].correct[0])
    [packed] = pack([right], [1.0], [256], rows=1)
    assert packed.batch.targets.correct[0, :2].all()  # so its tokens can be mastered


@pytest.mark.parametrize(
    ("grader", "warned"),
    [
        (lambda text, answers: (text in answers) - 0.001 * len(text), True),
        (lambda text, answers: 0.95 * (text in answers), True),
        (lambda text, answers: (text in answers) + 0.1, True),
        (lambda text, answers: 1 if text in answers else 0.75, False),
        (lambda text, answers: 0.05, False),
        (lambda text, answers: 1 if text in answers else -1, False),
        (grade_f1, False),
    ],
)
def test_a_grader_that_looks_shaped_is_warned_of_once(grader, warned, capsys):
    rewards_of(["4", "5"] * 8, grader=grader)
    assert capsys.readouterr().err.count("values look shaped") == warned


def test_a_truncated_or_empty_answer_never_earns_more_than_a_wrong_one(capsys):
    def signed(text, answers):
        return 1 if text in answers else -1

    replies = ["4", "5", Truncated("4"), ""]
    assert rewards_of(replies) == (1, 0, 0, 0)
    assert rewards_of(replies, grader=signed) == (1, -1, -1, -1)
    assert rewards_of(replies, grader=signed, truncated_reward=-3) == (1, -1, -3, -3)
    assert not capsys.readouterr().err


def trained(group):
    """The advantage of each of a group's samples."""
    samples = ScoredGroup.of(group, "?", ScriptedSampler(None).rollout_config.chat, True).samples
    return [sample.advantage for sample in samples]


def test_a_masked_reply_stays_in_the_mean_and_the_deviation():
    group = group_of(["4", "5", "", Truncated("4"), Truncated("4")], mask_truncated=True)
    assert group.rewards == (1, 0, 0, 0, 0)  # a mean of 0.2, and a deviation of 0.4
    assert trained(group) == pytest.approx([2, -0.5, -0.5])


@pytest.mark.parametrize("shared_reward", [False, True])
def test_a_truncated_report_is_masked_too(shared_reward):
    replies = {"solver": "44", "verifier": [PASS, Truncated(PASS)]}
    system = SolverVerifierCorrector(
        grader=first_word, mask_truncated=True, group_size=2, shared_reward=shared_reward
    )
    groups = play(system.rollout, TASK, lambda role, _, index: replies[role][index]).groups
    assert [trained(group) for group in groups if group.role == "verifier"] == [[1], [1]]


def test_a_truncated_trajectory_and_its_notes_are_masked_too():
    def script(role, prompt, index):
        if role == "system1":
            return "a note"
        return next(endings) if "a note" in prompt else "<search>sum | why</search>"

    endings = iter(["<answer>4</answer>", Truncated("Well")])
    system = Research(search_tool=lambda *_: [{"text": "4"}], group_size=2, mask_truncated=True)
    groups = play(system.rollout, TASK, script).groups
    assert [trained(group) for group in groups] == [[1], [1, 1]]  # its one note is drawn twice


@pytest.mark.parametrize("kind", [Single, SolverVerifierCorrector])
@pytest.mark.parametrize(
    ("replies", "settings", "expected"),
    [
        (["4", "4 x"], {}, []),
        (["5", "5 x"], {}, []),
        (["4 x", "5"], {}, [1, -1]),
        (["4", "4 x"], {"flat_by": "reward"}, [1, -1]),
        (["5", "6"], {"grader": lambda text, answers: int(text) / 8}, [-1, 1]),
        (["5", "6"], {"grader": lambda text, answers: int(text)}, [-1, 1]),
        (["5", Truncated("5")], {}, [1, -1]),
    ],
    ids=["both right", "both wrong", "one right", "by reward", "partial", "dense", "a failure"],
)
def test_shaping_alone_trains_nothing(kind, replies, settings, expected):
    group = group_of(replies, kind, reward=shorter_is_better, **settings)
    assert trained(group) == pytest.approx(expected)


@pytest.mark.parametrize(
    "grader",
    [
        lambda text, task: int(text) == task.columns["target"],
        lambda text, answers, task: int(text) == task.columns["target"] and answers == (),
        lambda text, *, task: int(text) == task.columns["target"],
    ],
)
def test_a_grader_with_a_parameter_named_task_gets_the_row(grader):
    assert rewards_of(["7", "8"], Task("?", (), {"target": 8}), grader=grader) == (0, 1)


@pytest.mark.parametrize(
    ("reward", "cause"),
    [(lambda text: 1, "must take \\(grade, turn, task\\)"), (lambda g, t, k: "1", "finite number")],
)
def test_a_faulty_reward_is_named(reward, cause):
    with pytest.raises(MarsjaxError, match=cause):
        rewards_of(["4", "5"], reward=reward)


def test_a_rows_system_message_reaches_the_roles_that_answer():
    system = SolverVerifierCorrector(grader=first_word, max_verifications=1)
    task = Task("?", ("4",), system="Answer in French.")
    for method in (system.rollout, system.evaluate):
        prompts = play(method, task, lambda role, *_: FAIL if role == "verifier" else "5").prompts
        seen = {role: "Answer in French." in prompts[role][0] for role in prompts}
        assert seen == {"solver": True, "verifier": False, "corrector": True}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ByScore(SolverVerifierCorrector):
    def verdict(self, report):
        return int(report.text) > 5

    def verdict_reward(self, report, solution_is_right):
        return 2 * super().verdict_reward(report, solution_is_right) - 1

    async def verify(self, ctx, task, solution, n=1):
        assert n > 1 or not (task.answers or task.columns)  # no reference outside training
        return await super().verify(ctx, task, solution, n)


def test_a_subclass_changes_one_rule_and_keeps_the_rest():
    replies = {"solver": "54", "verifier": "19", "corrector": "45"}
    system = ByScore(grader=first_word, group_size=2, rounds=1, max_verifications=1)

    def script(role, prompt, index):
        return replies[role][index]

    groups = play(system.rollout, TASK, script).groups
    assert {g.label: g.rewards for g in groups[1:3]} == {True: (-1, 1), False: (1, -1)}
    assert play(system.evaluate, Task("?", ("4",), {"a": 1}), script).result["accuracy"] == 1


def test_a_graders_own_setting_named_task_is_left_alone():
    def grader(text, answers, task="math"):
        return task == "math" and text in answers

    assert rewards_of(["4", "5"], grader=grader) == (1, 0)


def test_partial_credit_is_no_part_of_an_accuracy():
    system = SolverVerifierCorrector(grader=lambda text, answers: 0.5, accept_after=1)
    scores = play(system.evaluate, TASK, lambda *_: PASS).result
    assert [scores[name] for name in ("accuracy", "accuracy/solver", "grade")] == [0, 0, 0.5]


@pytest.mark.parametrize(
    ("ending", "pattern", "majority", "warned"),
    [
        ("<answer>%s</answer>", "", 1, False),
        ("So: %s", r"So: (\d)", 1, False),
        ("%s", "", 0.6, True),
    ],
)
def test_a_vote_compares_final_answers_or_warns(ending, pattern, majority, warned, tmp_path):
    tries = enumerate("4445454549")

    def script(role, prompt, index):
        count, digit = next(tries)
        return "hm " * (30 + count) + ending % digit

    system = Single(grader=lambda text, answers: "4" in text, answer_pattern=pattern)
    scores, result, _ = summarize_scripted(system, [TASK], script, tmp_path, samples=10)
    assert result["answerers"]["system"]["majority"]["mean"] == pytest.approx(majority)
    assert ("--answer_pattern" in "".join(scores.warnings)) == warned
