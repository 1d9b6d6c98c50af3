"""The layouts of well-known data sets, in invented rows."""

import json

import pyarrow.parquet
import pytest

from marsjax import MarsjaxError, load_tasks
from tests.support.commands import CASES

EXPECTED = json.loads((CASES / "tasks/expected.json").read_text())
METALS = "Which is liquid?\n\nA. iron\nB. tin\nC. mercury"
GOOD = [{"question": f"{n}?", "answer": n} for n in range(400)]


def loaded(folder, *rows, **settings):
    (path := folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return load_tasks(path, **settings)


def table(folder, text):
    (path := folder / "tasks.csv").write_text(text)
    return load_tasks(path)


@pytest.mark.parametrize("name", EXPECTED)
def test_the_cases(name):
    if cause := EXPECTED[name].get("refused_naming"):
        with pytest.raises(MarsjaxError, match=f"{name}.*{cause}"):
            load_tasks(CASES / "tasks" / name)
        return
    tasks = load_tasks(CASES / "tasks" / name)
    for task, expected in zip(tasks, EXPECTED[name]["tasks"], strict=True):
        assert list(task.answers) == expected["answers"]
        assert all(part in task.question for part in expected["question_contains"])


@pytest.mark.parametrize(
    "fields",
    [
        {"choices": ["iron", "tin", "mercury"], "answer": 2},
        {"choices": ["iron", "tin", "mercury"], "answer": "2"},
        {"choices": '["iron", "tin", "mercury"]', "answer": 2.0},
        {"options": ["iron", "tin", "mercury"], "answer": "c", "answer_index": 2},
        {"options": ["A)iron", "B)tin", "C)mercury"], "correct": "C", "rationale": "So."},
        {"options": ["(A) iron", "(B) tin", "(C) mercury"], "answer": "(C)"},
        {"options": "a ) iron , b ) tin , c ) mercury", "correct": "c"},
        {"options": {"A": "iron", "B": "tin", "C": "mercury", "D": None}, "answer": "C"},
        {"choices": {"text": ["iron", "tin", "mercury"], "label": [*"123"]}, "answerKey": "3"},
        {"A": "iron", "B": "tin", "C": "mercury", "D": "", "answer": "C"},
        {"Option A": "iron", "Option B": "tin", "Option C": "mercury", "answer": "C"},
    ],
    ids=range(11),
)
def test_choices_are_lettered_and_so_is_the_answer(tmp_path, fields):
    [task] = loaded(tmp_path, {"question": "Which is liquid?", **fields})
    assert (task.question, task.answers) == (METALS, ("C",))


def test_choices_are_not_repeated_and_a_template_leaves_them_alone(tmp_path):
    row = {"question": METALS, "choices": ["iron", "tin", "mercury"], "answer": "mercury"}
    [task] = loaded(tmp_path, row)
    assert (task.question, task.answers) == (METALS, ("C", "mercury"))
    assert task.columns == {"choices": row["choices"]}
    [task] = loaded(tmp_path, row | {"question": "?"}, question_template="{question}")
    assert (task.question, task.answers) == ("?", ("mercury",))


def test_numbers_as_choices(tmp_path):
    row = {"question": "?", "choices": ["2", "1", "0"]}
    assert loaded(tmp_path, row | {"answer": 0})[0].answers == ("A",)
    assert loaded(tmp_path, row | {"answer": "0"})[0].answers == ("C", "0")
    with pytest.raises(MarsjaxError, match="text or its index"):
        table(tmp_path, "question,option a,option b,answer\n?,2,0,0\n")
    with pytest.raises(MarsjaxError, match="text or its index"):
        loaded(tmp_path, {"question": "?", "choices": [2, 1, 0], "answer": 0})
    assert loaded(tmp_path, {"question": "?", "choices": [7, 8], "answer": 8})[0].answers[0] == "B"
    with pytest.raises(MarsjaxError, match=r"line 401: .*from 1"):
        loaded(tmp_path, *GOOD, row | {"answer": 3})


def test_a_passage_is_shown_only_with_choices(tmp_path, capsys):
    row = {"article": "Once.", "question": "?", "answer": "B"}
    assert loaded(tmp_path, row)[0].question == "?"
    assert "'article' that is not shown" in capsys.readouterr().err
    assert loaded(tmp_path, row | {"options": [*"xy"]})[0].question == "Once.\n\n?\n\nA. x\nB. y"


@pytest.mark.parametrize(
    ("fields", "answers"),
    [
        ({"answer": '["a", "b"]'}, ("a", "b")),
        ({"possible_answers": "['a', 'b']"}, ("a", "b")),
        ({"answer": "[1,4]"}, ("[1,4]",)),
        ({"answer": '["a", '}, ('["a",',)),
        ({"answer": "a", "answer_aliases": ["b", "a"]}, ("a", "b")),
        ({"answer": "a", "answer_aliases": []}, ("a",)),
        ({"answer": {"value": "a", "aliases": ["b"]}}, ("a", "b")),
        ({"answers": {"text": ["a"], "answer_start": [3]}}, ("a",)),
        ({"ref_answer": 5}, ("5",)),
        ({"answer": "proof"}, ("proof",)),
        ({"answer": "So it is. #### Paris"}, ("Paris",)),
        ({"answer": "x = 3\n#### 3"}, ("3",)),
        ({"answer": "def f():\n  #### one\n  return 1"}, ("def f():\n  #### one\n  return 1",)),
        ({"answer": "x = 1  #### the start"}, ("x = 1  #### the start",)),
        ({"solution": "Let it be x.\nx = 3/4\n#### \\frac{3}{4}"}, ("\\frac{3}{4}",)),
        ({"answer": "total = 3+4 = 7 #### 7"}, ("7",)),
        ({"choices": ["40", "42"], "answer": 42}, ("B", "42")),
        ({"choices": ["A) cat", "B) dog"], "answer": "b) Dog"}, ("B", "b) Dog")),
        ({"A": 2, "B": 3, "C": 4, "answer": 10}, ("10",)),
        ({"solution": "#### Step 1\nSo $\\boxed{4}$."}, ("4",)),
    ],
    ids=range(20),
)
def test_answers(tmp_path, fields, answers):
    assert loaded(tmp_path, {"question": "?", **fields})[0].answers == answers


@pytest.mark.parametrize("fields", [{"correct": 1}, {"answer": "['\\frac{1}{2}']"}])
def test_neither_a_flag_nor_a_swallowed_command_is_a_reference(tmp_path, fields):
    with pytest.raises(MarsjaxError, match=r"no answer or|backslash"):
        loaded(tmp_path, {"question": "?", **fields})


def test_what_is_not_shown_is_named(tmp_path, capsys):
    row = {"body": "It is 4.", "question": "?", "answer": 4, "option1": "x", "option2": "y"}
    assert loaded(tmp_path, row, question_column="question")[0].question == "?"
    said = capsys.readouterr().err
    assert "'body' that is not shown" in said and "choices in a form that is not shown" in said
    row = {"question": "It is right at B. Is it 3 or 4?", "choices": ["3", "4"], "answer": "B"}
    assert loaded(tmp_path, row)[0].question.endswith("A. 3\nB. 4")


def test_lists_of_turns_in_each_format(tmp_path):
    rows = json.loads((CASES / "tasks/from_value_pairs.json").read_text())
    expected = load_tasks(CASES / "tasks/from_value_pairs.json")
    columns = pyarrow.Table.from_pylist([{"0": asked, "1": told} for asked, told in rows])
    pyarrow.parquet.write_table(columns, tmp_path / "a.parquet")
    assert load_tasks(tmp_path / "a.parquet") == loaded(tmp_path, *rows) == expected
    [task] = loaded(tmp_path, {"conversations": rows[0][:1], "answer": 12})
    assert task == expected[0]


def test_a_few_faulty_rows_are_counted_and_many_are_refused(tmp_path, capsys):
    faulty = [{"question": "?", "answer": " "}, {"question": "", "answer": 1}, {"text": "?"}, 7]
    assert len(loaded(tmp_path, *GOOD, *faulty * 5)) == 400
    assert "20 skipped as unusable (first at line 401: 'answer' must" in capsys.readouterr().err
    with pytest.raises(MarsjaxError, match=r"line 401: .*\(24 of 424 rows cannot be used"):
        loaded(tmp_path, *GOOD, *faulty * 6)


@pytest.mark.parametrize(
    "latex", [r"\frac12", r"2\times 3", r"\boxed{2}", r"\sqrt2", r"\underline"]
)
def test_one_backslash_in_an_answer_is_named(tmp_path, latex):
    (path := tmp_path / "a.jsonl").write_text(f'{{"question": "?", "answer": "{latex}"}}')
    with pytest.raises(MarsjaxError, match="double each backslash"):
        load_tasks(path)


def test_doubtful_text_is_kept_and_named(tmp_path, capsys):
    assert loaded(tmp_path, {"question": "Is \frac12 small?\tYes.", "answer": 1})
    assert "single backslash" in capsys.readouterr().err
    assert table(tmp_path, "question;answer\n?;1.234\n")[0].answers == ("1.234",)
    assert "thousands separator" in capsys.readouterr().err
