import json
import re

import pytest

from marsjax import MarsjaxError, Task, load_tasks
from marsjax.data.order import TaskOrder


@pytest.mark.parametrize(
    ("name", "count", "first"),
    [
        ("math/gsm8k_train.jsonl", 7473, "72"),
        ("math/math500.jsonl", 500, "\\left( 3, \\frac{\\pi}{2} \\right)"),
        ("math/aime2025.jsonl", 30, "70"),
        ("formats/deepscaler_amc.json", 83, "142"),
    ],
)
def test_public_files(shared_data, name, count, first):
    tasks = load_tasks(shared_data / name)
    assert len(tasks) == count and tasks[0].answers == (first,)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("025", ("025",)),
        (0, ("0",)),
        (140.0, ("140",)),
        (2e-7, ("0.0000002",)),
        ("So.\n#### 1,200", ("1,200",)),
        (["a", 2], ("a", "2")),
    ],
)
def test_answers(tmp_path, answer, expected):
    (path := tmp_path / "tasks.jsonl").write_text(json.dumps({"question": "?", "answer": answer}))
    assert load_tasks(path)[0].answers == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(tmp_path, encoding):
    row = '{"Problem": "caf\u00e9\u2028?", "ANSWER": 1, "level": 5}'
    (path := tmp_path / "tasks.jsonl").write_bytes(f"{row}\r\n\r\n{row}".encode(encoding))
    assert load_tasks(path) == [Task("caf\u00e9\u2028?", ("1",), {"level": 5})] * 2


@pytest.mark.parametrize(
    ("second_line", "cause"),
    [
        (b'{"question": "?"', "line 2: not valid JSON"),
        (b'{"text": "?", "answer": 1}', "line 2: no question or problem field"),
        (b'{"question": " ", "answer": 1}', "line 2: 'question' must be text"),
        (b'{"question": "?", "answer": null}', "line 2: 'answer' must be"),
        (b'{"question": "?", "answer": NaN}', "line 2: 'answer' must be"),
        (b'{"question": "caf\xe9", "answer": 1}', "line 2: not UTF-8"),
    ],
)
def test_errors_name_the_file_the_row_and_the_field(tmp_path, second_line, cause):
    (path := tmp_path / "tasks.jsonl").write_bytes(
        b'{"question": "?", "answer": 1}\n' + second_line
    )
    with pytest.raises(MarsjaxError, match=f"tasks.jsonl, {cause}"):
        load_tasks(path)


def test_generated_sums_are_right_and_held_out_in_both_orders():
    def pairs(name):
        tasks = load_tasks(name)
        operands = [sorted(map(int, re.findall(r"\d+", task.question))) for task in tasks]
        assert [task.answers for task in tasks] == [(str(a + b),) for a, b in operands]
        return set(map(tuple, operands))

    train, test = pairs("arithmetic"), pairs("arithmetic_test")
    assert (len(train), len(test), len(train | test)) == (1020, 255, 1275)


def test_every_epoch_is_a_fresh_shuffle_that_any_place_resumes():
    tasks = [Task(str(n), ("0",)) for n in range(10)]
    order = TaskOrder(tasks, seed=3)
    unbroken = [order.task_at(serial) for serial in range(20)]
    assert set(unbroken[:10]) == set(unbroken[10:]) == set(tasks) and unbroken[:10] != unbroken[10:]
    for serial in (9, 10, 11):
        assert TaskOrder(tasks, seed=3).task_at(serial) == unbroken[serial]
