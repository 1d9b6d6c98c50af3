import collections
import itertools
import types

import pytest

from marsjax import MarsjaxError, Outage, Task, grade_exact, grade_math
from marsjax.data import task_sets
from marsjax.data.order import TaskOrder
from marsjax.data.task_sets import TaskConfig, doubts, held_out_tasks, training_order
from marsjax.flags.parser import Flags


def config(*arguments):
    return Flags(arguments, {"tasks": TaskConfig}).build()["tasks"]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a,b.csv").write_text("question,answer,gold\na,x,1\nb,x,1\nc,x,1")
    (tmp_path / "d.csv").write_text("question,answer\nd,2")


def test_sources_mix_by_weight_or_else_by_size(files):
    def mix(*flags):
        order = training_order(config("--train_data=a,b.csv, d.csv", *flags), seed=0)
        counts = collections.Counter(order.task_at(serial).question for serial in range(12))
        return counts, order.digest()

    plain, weighted = mix(), mix("--train_weights=1,3")
    assert plain[0] == dict.fromkeys("abcd", 3) and weighted[0] == {"a": 1, "b": 1, "c": 1, "d": 9}
    assert plain[1] != weighted[1] and mix("--train_weights=0.1,0.3") == weighted


def test_files_of_different_layouts_each_use_the_first_name_that_they_have(files):
    both = config("--train_data=a,b.csv", "--answer_column=gold,answer")
    assert training_order(both, 0).task_at(0).answers == ("1",)
    assert held_out_tasks(both, "d.csv")[0].answers == ("2",) and held_out_tasks(both, "") == []
    with pytest.raises(MarsjaxError, match=r"d\.csv: no header .*answer_column"):
        held_out_tasks(config("--answer_column=gold"), "d.csv")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "--train_data is needed"),
        (["--train_data=facts", "--train_weights=1,2"], "--train_weights has 2 .* the 1 item"),
        (["--train_data=facts", "--train_weights=0"], "--train_weights must be above 0"),
    ],
)
def test_faulty_flags(flags, cause):
    with pytest.raises(MarsjaxError, match=cause):
        training_order(config(*flags), 0)


def test_overlap_is_found_whatever_the_case_and_spaces():
    order = TaskOrder([Task("What is 1 + 2?", ("3",))], 0)
    held_out = [Task("What is 1 - 2?", ("-1",)), Task("what  IS\n1+2?", ("3",))]
    [line] = doubts(order, held_out, grade_exact)
    assert line.startswith("1 of 2 evaluation questions") and "IS" in line
    assert doubts(order, held_out[:1], grade_exact) == []


def test_a_reference_that_cannot_be_matched_is_named():
    order = TaskOrder([Task("a", ("\\frac{1}{2}",))], 0)
    [line] = doubts(order, [Task("b", ("$",))], grade_math)
    assert "1 of 1 sampled evaluation references" in line and "'b'" in line


def test_the_check_of_references_is_bounded_and_an_outage_is_no_doubt(monkeypatch):
    def down(text, answers):
        raise Outage

    def never(text, answers):
        return 0

    order = TaskOrder([Task(str(n), ("1",)) for n in range(1000)], 0)
    assert doubts(order, [], never) == []  # a user's grader may cost money
    monkeypatch.setattr(task_sets, "_FREE_GRADERS", (down, never))
    assert doubts(order, [], down) == []
    for step, tried in (0, 100), (1, 2):
        clock = types.SimpleNamespace(monotonic=itertools.count(0, step).__next__)
        monkeypatch.setattr(task_sets, "time", clock)
        assert f"rejects {tried} of {tried} " in doubts(order, [], never)[0]
