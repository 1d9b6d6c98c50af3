"""The study: its tasks and control systems on scripted replies, its jobs and its verdicts."""

import itertools
import json
import re
from pathlib import Path

import pytest

import marsjax
from benchmarks.study import claims, controls, design, programs, tables, two_hop
from benchmarks.study.jobs import Study
from benchmarks.study.results import Results
from marsjax import MarsjaxError, Task, grade_exact, load_tasks
from marsjax.models.source import open_model
from marsjax.testing import play

PUZZLE = Task("Numbers 1 2 3 4 Target 7", ("Pick 1 2 4",))


def test_the_perfect_judge_agrees_with_the_puzzles_references():
    for task in load_tasks("puzzles_test")[:50]:
        numbers = task.question.split()[1:-2]
        for pick in itertools.product([*numbers, "0"], repeat=3):
            solution = " ".join(["Pick", *pick])
            assert controls.solves(task.question, solution) == (solution in task.answers)


@pytest.mark.parametrize(("judge", "accuracy"), [("model", False), ("perfect", True)])
@pytest.mark.parametrize("swap", [False, True])
def test_a_control_replaces_the_verdict_or_the_report(judge, accuracy, swap):
    said = {"solver": "Pick 1 2 3", "verifier": "Sum 3 6 Correct", "corrector": "Pick 1 2 4"}
    system = controls.Controlled(
        judge=judge, swap_reports=swap, prompts="thinking_puzzles", grader=grade_exact
    )
    played = play(system.evaluate, PUZZLE, lambda role, prompt, index: said[role])
    assert played.result["accuracy"] == accuracy
    shown = ["Sum 3 6" in prompt for prompt in played.prompts.get("corrector", ())]
    assert shown == [not swap] * accuracy


def results_on_examples(text, question):
    """Returns each example's expected result, and what the program gives, by Python's own eval."""
    examples = [map(int, each) for each in re.findall(r"(\d+) (\d+) is (\d+)", question)[:2]]
    return [(result, eval(text, {"x": x, "y": y})) for x, y, result in examples]


def test_the_parts_of_the_programs_share_no_problem_and_each_has_one_solution():
    parts = [programs.problems(part) for part in ("train", "test", "demonstrations")]
    calls = [{frozenset(each[:2] for each in problem.examples) for problem in p} for p in parts]
    assert all(a.isdisjoint(b) for a, b in itertools.combinations(calls, 2))
    assert len(parts[1]) >= design.HELD_OUT_TASKS
    for problem in parts[1][:100]:
        fitting = [
            program
            for program in programs.PROGRAMS
            if all(a == b for a, b in results_on_examples(program.text, problem.question))
        ]
        assert fitting == [problem.program]


def test_every_demonstrated_verdict_and_finding_on_a_program_is_true():
    verdicts = set()
    for prompt, (thinking, text) in programs.demonstrations(300):
        program = prompt.split()[-2] if prompt.endswith("Check") else text
        fits = all(a == b for a, b in results_on_examples(program, prompt))
        if prompt.endswith("Check"):
            assert text.endswith("Correct" if fits else "Incorrect")
            verdicts.add(fits)
        else:
            assert thinking.endswith("yes") == fits
    assert verdicts == {False, True}


def test_a_program_is_graded_by_what_it_returns_in_the_sandbox(tmp_path, sandbox):
    programs.write_tasks(tmp_path / "tasks.jsonl", "test", 1)
    [task], [problem, *_] = load_tasks(tmp_path / "tasks.jsonl"), programs.problems("test")
    right = problem.program
    assert programs.passes_tests(right.text, task.answers)
    assert programs.passes_tests(f"{right.constant} + ({right.expression})", task.answers)
    for wrong in (f"{right.text}+1", "x+", "1/0", "", task.answers[0]):
        assert not programs.passes_tests(wrong, task.answers)


def test_the_hidden_tests_tell_all_the_programs_apart():
    results = {tuple(each(x, y) for x, y in programs.TESTED_INPUTS) for each in programs.PROGRAMS}
    assert len(results) == len(programs.PROGRAMS)


@pytest.mark.parametrize(("balanced", "notes"), [(True, 2), (False, 12)])
def test_careful_readers_answer_a_two_hop_question(balanced, notes, tmp_path):
    two_hop.write_tasks(tmp_path / "tasks.jsonl", 1, held_out=True)
    [task] = load_tasks(tmp_path / "tasks.jsonl")
    _, *world, thing, first, second = task.question.split()

    def script(role, prompt, index):
        if role == "system1":
            assert prompt.count("Target") == two_hop.FACTS_IN_A_BIN
            fact = re.search(rf"Target {re.search('Check ([0-9]+)', prompt)[1]} \d+", prompt)
            return fact[0] if fact else "Missing"
        found = re.findall(r"Target \d+ (\d+)", prompt)
        if len(found) == 2:
            return f"Pick {found[1]}"
        return " ".join(["Check", *world, *([found[0], second] if found else [thing, first])])

    system = two_hop.TwoHop(group_size=2, balanced=balanced)
    tokenizer = open_model("random:layers=1").tokenizer
    answers, read = play(system.rollout, task, script, tokenizer=tokenizer).groups
    assert answers.rewards == (1, 1) and len(read.turns) == notes


def results_of(**accuracies):
    return Results(
        {"job": job, "seed": seed, "scores": {"accuracy": value}}
        for job, values in accuracies.items()
        for seed, value in enumerate(values)
    )


@pytest.mark.parametrize(
    ("gains", "rule", "verdict"),
    [
        ([1, 2, 3, 2, 2], claims.Rule.BETTER, "Yes"),
        ([-1, -2, -3, -2, -2], claims.Rule.BETTER, "No"),
        ([-3, 5, 4, 1, 3], claims.Rule.BETTER, "Unclear"),
        ([-1, -1, -0.5, -1.5, -1], claims.Rule.NO_WORSE, "Yes"),
        ([-1, -2, -3, -2, -2], claims.Rule.NO_WORSE, "Unclear"),
        ([-4, -5, -6, -5, -5], claims.Rule.NO_WORSE, "No"),
        ([-1, -2, -3, -2, -2], claims.Rule.TIMES_AS_MUCH, "No"),
    ],
)
def test_a_claim_is_judged_on_pairs_of_the_same_seed(gains, rule, verdict):
    base = [0.3, 0.4, 0.5, 0.6, 0.7]  # a spread that would drown every gain, were they not paired
    changed = [value + gain / 100 for value, gain in zip(base, gains, strict=True)]
    claim = claims.Claim("", "", "changed", "base", rule)
    assert claim.verdict(results_of(base=base, changed=changed)) == verdict


def test_the_vote_is_taken_at_each_seeds_best_temperature():
    votes = {f"vote_{each}": [0.1] * 5 for each in design.VOTE_TEMPERATURES}
    votes["vote_0.3"][0], votes["vote_1.0"][4] = 0.5, 0.7
    assert results_of(**votes).values("best_vote") == [0.5, 0.1, 0.1, 0.1, 0.7]


def test_the_pages_tables_are_those_of_the_committed_figures():
    docs = Path(__file__).resolve().parents[1] / "docs"
    page = (docs / "evidence.md").read_text("utf-8")
    emptied = re.sub(r"(<!-- table: .*? -->\n).*?(<!-- end -->)", r"\1\2", page, flags=re.DOTALL)
    assert tables.filled_in(emptied, Results.read(docs / "evidence/results.jsonl")) == page
    for section in claims.SECTIONS.values():
        assert all(f"| {claim.statement} | {claim.paper} |" in page for claim in section)


def test_a_job_needs_only_jobs_of_earlier_stages():
    done = {None}
    for stage in design.stages():
        for job in stage:
            assert {getattr(job, name, None) for name in ("start", "solver", "rival")} <= done
        done |= {job.name for job in stage}
    assert done == {None, *design.JOBS}


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_the_corrector_does_worse_with_another_puzzles_report(tmp_path):
    flags = {"flagfile": "puzzles", "eval_tasks": 256, "eval_vote": False}
    scores = []
    for swap in (False, True):
        system = {"system": controls.Controlled, "swap_reports": swap}
        [file] = marsjax.evaluate(output=tmp_path / str(swap), **flags, **system)["files"].values()
        scores.append(file["means"]["corrector_on_wrong"])
    assert scores[1] < scores[0] - 0.1


@pytest.mark.slow
def test_the_base_model_of_the_programs_is_made_and_scored_on_them(tmp_path, monkeypatch, sandbox):
    programs.write_base_model(tmp_path / "coder", steps=8)
    programs.write_tasks(tmp_path / "code_train.jsonl", "train", 8)
    programs.write_tasks(tmp_path / "code_test.jsonl", "test", 4)
    job = design.JOBS["code_start"]
    monkeypatch.setattr(design, "HELD_OUT_TASKS", 4)
    assert Study(tmp_path).run(job, 0)["scores"]["length/solver"] > 0


@pytest.mark.slow
def test_a_job_that_was_stopped_goes_on_and_counts_all_its_time(tmp_path, monkeypatch):
    flags = {"flagfile": "smoke", "eval_data": "arithmetic_test:5", "steps": 2}
    job = design.Training("tiny", "", None, flags)
    monkeypatch.setattr(design, "JOBS", {"tiny": job})
    monkeypatch.setattr("benchmarks.study.jobs._MODEL", "tiny")
    study = Study(tmp_path)
    with pytest.raises(MarsjaxError, match="tasks of tiny were scored"):
        study.run(job, 0)
    assert study.figures("tiny", 0) is None

    monkeypatch.setattr(design, "HELD_OUT_TASKS", len(load_tasks("arithmetic_test:5")))
    figures = study.run(job, 0)
    assert study.figures("tiny", 0) == figures and len(figures["curves"]["correct/solver"]) == 2
    assert (tmp_path / "seed_0/tiny.log").read_text().count("step 2/2") == 1
    first, second = map(float, (tmp_path / "seed_0/tiny.seconds").read_text().split())
    assert figures["seconds"] == pytest.approx(first + second, abs=0.1)


@pytest.mark.slow
def test_two_solvers_behind_one_verifier_are_each_sampled(tmp_path, monkeypatch):
    tasks, chats = tmp_path / "tasks.jsonl", tmp_path / "chats.jsonl"
    tasks.write_text(json.dumps({"question": PUZZLE.question, "answer": "Pick 1 2 4"}))
    said = {"user": PUZZLE.question, "assistant": "Pick 1 2 4"}
    chats.write_text(json.dumps({"messages": [{"role": r, "content": said[r]} for r in said]}))
    flags = {"flagfile": "puzzles", "train_data": "puzzles:4of12", "eval_data": tasks, "steps": 0}
    flags |= {"warm_start": chats, "warm_start_steps": 1, "eval_vote": False, "row_lengths": [80]}
    jobs = {
        name: design.Training(name, "", None, flags | {"model": f"random:layers=1,seed={seed}"})
        for seed, name in enumerate(("first", "second"))
    }
    monkeypatch.setattr(design, "JOBS", jobs)
    monkeypatch.setattr(design, "HELD_OUT_TASKS", 1)
    study = Study(tmp_path)
    solutions = []
    for name, job in jobs.items():
        study.run(job, 0)
        study.run(design.Transfer(f"behind_{name}", "", "first", name), 0)
        [transcript] = (tmp_path / f"seed_0/behind_{name}/transcripts").iterdir()
        solutions.append(json.loads(transcript.read_text())["events"][0]["text"])
    assert solutions[0] != solutions[1]
