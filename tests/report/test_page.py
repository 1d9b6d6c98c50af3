"""The report in headless Chromium."""

import random
import re
import shutil
import time

import pytest
from etils import epath

from marsjax import Group, Role, cli
from marsjax.report.page import Page, ReportConfig
from marsjax.systems.research import Research
from tests.support.reports import HOSTILE, outline, records, svc_tree, texts, write_rows, write_run
from tests.support.scripted import user

pytestmark = pytest.mark.browser


def test_a_problem_is_drawn_as_its_tree_beside_curves_scores_and_time(visit, tmp_path):
    solver, *rest = svc_tree(0)
    page = visit(write_run(tmp_path, [[solver], rest]))
    assert ", ".join(outline(page)) == (
        "0 Solver, 0 Solver, 1 Verifier, 1 Verifier, 2 Corrector, 2 Corrector"
    )
    first = " ".join(page.locator("#tree summary").first.inner_text().split())
    assert first == "Solver reward 1 advantage +1.00 step 1, weights 0, 3 tokens 4"
    reward, _, entropy, _ = page.locator("#curves .card").all()
    assert reward.locator("polyline").count() == 3 and "Verifier: 0.2" in reward.inner_text()
    assert "Nothing yet" in entropy.inner_text()
    results = " ".join(page.inner_text("#results").split())
    assert "Whole system: 0.25" in results and "update 6 s, 67%" in results


def test_research_is_drawn_from_system_2_through_its_searches_to_its_readers(visit, tmp_path):
    def script(role, prompt, sample_index):
        if role == "system1":
            return "a note"
        return "<answer>4</answer>" if "a note" in prompt else "<search>sums</search>"

    def search(query, count):
        return [{"text": "x" * 40}, {"text": "y" * 40}]

    system = Research(search_tool=search, group_size=4, bin_tokens=50)
    page = visit(write_run(tmp_path, [records(system, script, 0)]))
    drawn = outline(page)
    assert [drawn.count(row) for row in ("0 system2", "1 system2", "2 system1")] == [4, 8, 8]
    assert page.locator("summary", has_text="turn 1").filter(has_text="<search>sums").count() == 4


def test_a_revision_whose_parent_reviews_its_own_draft_is_drawn(visit, tmp_path):
    class Revise:
        async def rollout(self, ctx, task):
            [draft] = await ctx.generate(Role("writer"), [user("?")])
            [review] = await ctx.generate(Role("critic"), [user("?")], parent=draft)
            [final] = await ctx.generate(Role("writer"), [draft, user("!")], parent=review)
            for turn in (review, final):
                ctx.emit(Group.score([turn], [1]))

    folder = write_run(tmp_path, [records(Revise(), lambda *_: "a", 0)])
    (folder / "eval.jsonl").write_text('{"step": 0, "accuracy": NaN}')
    assert outline(visit(folder)) == ["0 writer", "1 writer", "2 critic", "1 writer"]


def test_a_chat_with_a_reward_for_each_turn_shows_its_turns_side_by_side(visit, tmp_path):
    class Chat:
        async def rollout(self, ctx, task):
            turns = []
            for _ in range(3):
                turns += await ctx.generate(Role("player"), [*turns[-1:], user("?")])
            ctx.emit(Group.score_turns([turns], [[1, 0, 2]]))

    page = visit(write_run(tmp_path, [records(Chat(), lambda *_: "a", 0)]))
    assert outline(page) == ["0 player", "1 player", "1 player"]
    assert texts(page, "#tree .reward") == ["reward 1 of 3", "reward 0 of 3", "reward 2 of 3"]


def test_model_and_web_text_stays_text(visit, tmp_path):
    page = visit(write_run(tmp_path, [svc_tree(0, HOSTILE + "\u2028", HOSTILE + "\ud800")]))
    page.click("#tree summary")
    assert HOSTILE in page.locator("#tree details dd").nth(1).inner_text()
    assert HOSTILE in page.inner_text("#summary") and HOSTILE in page.inner_text("#problems")
    assert page.evaluate("[window.ran, document.images.length, document.scripts.length]") == [
        None,
        0,
        2,
    ]


def test_filters_by_role_step_and_reward(visit, tmp_path):
    trees = [svc_tree(task_id) for task_id in range(3)]
    for reply in trees[1][2]["replies"]:
        reply["reward"] = 0.0
    page = visit(write_run(tmp_path, [trees[0], trees[1], trees[2][:1]]))

    def listed():
        return page.eval_on_selector_all("#problems button", "all => all.map(b => +b.value)")

    assert listed() == [2, 1, 0]
    page.select_option("[name=role]", "corrector")
    assert listed() == [1, 0]
    page.fill("[name=firstStep]", "2")
    assert listed() == [1]
    page.fill("[name=leastReward]", "1")
    page.wait_for_selector("text=0 of 3 problems")
    page.fill("[name=firstStep]", "")
    page.wait_for_selector("text=Problem 0")
    assert page.locator(".turn:not(.unmatched)").count() == 1
    page.reload()
    page.wait_for_selector("#tree > *")
    assert listed() == [0]


def test_a_run_with_no_update_yet_has_a_page(visit, tmp_path):
    page = visit(write_run(tmp_path, []))
    assert "0 of 0 problems" in page.inner_text("#count")
    assert page.inner_text("#tree") == "The run has logged no rollouts yet."


def test_a_page_that_lacks_rollouts_says_why(visit, tmp_path):
    folder = write_run(tmp_path, [svc_tree(0), svc_tree(1)])
    assert visit(folder, flags=["--report_megabytes=0"]).inner_text("#tree") == (
        "None of the run's 6 groups fits in --report_megabytes=0; they are in its rollouts/ folder."
    )
    (folder / "rollouts/step_000001.jsonl").unlink()
    reason = "The log of 1 of the 2 updates is missing from the run's rollouts/ folder."
    page = visit(folder, "problem=0")
    assert page.inner_text("#tree") == f"Problem 0 is not in this page. {reason}"
    assert page.inner_text("#count") == f"1 of 1 problems. {reason}"
    shutil.rmtree(folder / "rollouts")
    assert "The log of every update is missing" in visit(folder).inner_text("#tree")


def test_the_time_card_counts_the_warm_start_and_a_resumed_rollout_whole(visit, tmp_path):
    folder = write_run(tmp_path, [svc_tree(0)])
    write_rows(folder / "warm_start.jsonl", [{"step": n, "seconds": 5} for n in (-1, 0)])
    phases = {"rollout": 5, "prefill": 1, "decode": 3, "tools": 2, "update": 2}
    times = {f"seconds/{name}": seconds for name, seconds in phases.items()}
    write_rows(folder / "metrics.jsonl", [{"step": 1, **times}])
    assert ", ".join(texts(visit(folder), ".share")) == (
        "warm start 10 s, 50%, prefill 1 s, 5%, decode 3 s, 15%, tools 1 s, 5%, "
        "update 2 s, 10%, other 0 s, 0%, evaluation 3 s, 15%"
    )


def test_keys_and_a_finger_read_a_curve(visit, browser, tmp_path):
    page = visit(write_run(tmp_path, [svc_tree(n)[:1] for n in range(5)]))
    page.keyboard.press("Tab")
    for key, step in (("ArrowLeft", 4), ("Home", 1), ("ArrowLeft", 1), ("ArrowRight", 2)):
        page.keyboard.press(key)
        assert texts(page, ".legend")[0] == f"step {step} Solver: 0.{step}"
    assert page.get_attribute("svg", "aria-valuetext") == "step 2; Solver: 0.2"
    with browser.new_context(has_touch=True, offline=True) as phone:
        touched = phone.new_page()
        touched.goto(page.url)
        touched.tap("svg", position={"x": 30, "y": 50})
        assert texts(touched, ".legend")[0] == "step 1 Solver: 0.1"


@pytest.mark.slow
def test_32_000_problems_are_searched_in_blocks_and_listed_a_page_at_a_time(visit, tmp_path):
    [solver, *_] = svc_tree(0)
    groups = [solver | {"task": n, "question": f"Question q{n}x"} for n in range(32_000)]
    page = visit(write_run(tmp_path, [groups]), "problem=5")
    page.wait_for_selector("text=32,000 of 32,000 problems")
    assert page.locator("#problems button").count() == 101
    page.evaluate("""() => {
        const [parse, Stream] = [JSON.parse, DecompressionStream];
        window.work = { parsed: 0, unpacked: 0 };
        JSON.parse = (text) => (work.parsed++, parse(text));
        DecompressionStream = function (format) { work.unpacked++; return new Stream(format); };
    }""")
    page.fill("[name=words]", "q77x")
    page.wait_for_selector("text=Problem 77")
    work = page.evaluate("work")
    assert work["parsed"] == 2 and work["unpacked"] < 100
    page.fill("[name=words]", "question")
    page.wait_for_selector("text=32,000 of 32,000 problems")


@pytest.mark.slow
def test_a_run_of_100_000_samples_stays_small_and_keeps_whole_trees(visit, tmp_path):
    rng, tree = random.Random(0), svc_tree(0)

    def grown(group, task):
        replies = [
            reply | {"id": f"{reply['id']}{n or ''}", "text": rng.randbytes(300).hex()}
            for n in range(4)
            for reply in group["replies"]
        ]
        return group | {"task": task, "replies": replies}

    steps = [[grown(g, 42 * step + n) for n in range(42) for g in tree] for step in range(100)]
    assert sum(len(group["replies"]) for groups in steps for group in groups) > 100_000
    page = visit(write_run(tmp_path, steps))
    started = time.monotonic()
    page.reload()
    page.wait_for_selector("#tree > *")
    size = (tmp_path / "report.html").stat().st_size
    print(f"{size / 1e6:.1f} MB, opened in {time.monotonic() - started:.2f} s")
    assert 15e6 < size < 25e6 and "of the run's 12,600 groups" in page.inner_text("#count")
    assert page.evaluate("[...problems.values()].every(({groups}) => groups.length === 3)")
    assert page.locator("#problems button").count() == 101
    started = time.monotonic()
    page.fill("[name=words]", "no such word")
    page.wait_for_selector("#count:text-matches('^0 of')", timeout=120_000)
    print(f"searched in {time.monotonic() - started:.2f} s")


def test_a_page_that_is_kept_current_equals_one_written_afresh(tmp_path):
    folder = write_run(tmp_path, [svc_tree(n, "x" * 7000 if n == 4 else "") for n in range(9)])
    rows, config = (folder / "metrics.jsonl").read_text().splitlines(), ReportConfig(0.012)
    page = Page(epath.Path(folder), config)
    for count in range(10):
        (folder / "metrics.jsonl").write_text("\n".join(rows[:count]))
        latest = page.html()
    assert latest == Page(epath.Path(folder), config).html()
    assert 0 < int(re.search(r'"keptGroups":(\d+)', latest)[1]) < 25


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("run.json", '{"format_version": 99}', "upgrade it"),
        ("metrics.jsonl", '{"loss": 1}', "a row with no step"),
        ("eval.jsonl", "[1, 2\n{}", "line 1 is no JSON row"),
        ("rollouts/step_000001.jsonl", '{"task": 0, "role"', "step_000001.jsonl"),
    ],
)
def test_a_damaged_file_is_named(name, content, cause, tmp_path, capsys):
    (write_run(tmp_path, [svc_tree(0)]) / name).write_text(content)
    assert cli.main(["report", f"--run_dir={tmp_path}"]) == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "report.html").exists()


def test_a_diagnosis_opens_the_page_and_movement_has_a_curve(visit, tmp_path):
    folder = write_run(tmp_path, [svc_tree(0)])
    (folder / "flags.txt").write_text("--system=svc\n--learning_rate=0.009\n")
    row = {"step": 1, "learning_rate": 0.009, "grad_norm": 1, "update_kl": 2.7}
    write_rows(folder / "metrics.jsonl", [row])
    page = visit(folder)
    [warning] = texts(page, "#outcome p.bad")
    assert warning.startswith("The learning rate is too high") and warning.endswith("=3e-4.")
    assert "KL in 1,000 tokens: 2" in page.locator("#curves .card").last.inner_text()
