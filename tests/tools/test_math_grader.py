import concurrent.futures
import json
import time

import pytest

from marsjax import Outage, grade_math
from marsjax.tools.workers import DeadlineMissed, WorkerPool

TOWER = "\\boxed{9^{9^{9^{9}}}}"


@pytest.mark.parametrize(
    ("response", "reference", "expected"),
    [
        ("12 + 30 = 42.", "42", True),
        ("So $\\boxed{0.375}$.", "\\frac{3}{8}", True),
        ("\\boxed{25}", "025", True),
        ("It costs 1200", "1,200", True),
        ("\\boxed{-5}", "-5", True),
        ("\\boxed{3.2\\times10^{3}}", "3200", True),
        ("\\boxed{7}", ["6", "7"], True),
        ("<think>\\boxed{6}</think>\\boxed{7}", "7", True),
        ("<think>\\boxed{6}</think>I cannot say.", "6", False),
        ("<think>\\boxed{6}", "6", False),
        ("\\boxed{-5}", "5", False),
        ("\\boxed{5}", "-5", False),
        ("", "0", False),
        ("What is 12 + 30?", "42", False),
        ("41 = 12 + 30", "42", False),
        ("\\boxed{x = 50 - 8}", "42", False),
        ("\\boxed{6 \\times 7}", "42", False),
    ],
)
def test_verdicts(response, reference, expected):
    assert grade_math(response, reference) is expected


def test_a_reference_that_is_no_string_is_refused():
    with pytest.raises(TypeError, match="string"):
        grade_math("4", 4)


@pytest.mark.slow
def test_power_towers_from_more_threads_than_workers_meet_the_deadline():
    pool = WorkerPool("marsjax.tools.math_worker", size=2, deadline_seconds=1)

    def attempt(response):
        try:
            return pool.run(response, "81")
        except DeadlineMissed:
            return "missed"

    started = time.monotonic()
    with concurrent.futures.ThreadPoolExecutor(5) as threads:
        verdicts = list(threads.map(attempt, [TOWER] * 3 + ["\\boxed{81}"] * 2))
    pool.close()
    assert verdicts == ["missed"] * 3 + [True] * 2
    assert time.monotonic() - started < 120
    assert not grade_math(TOWER, "81") and grade_math("81", "81")


def test_a_worker_that_cannot_start_is_an_outage_and_not_a_wrong_answer():
    with pytest.raises(Outage, match="did not start"):
        WorkerPool("marsjax.no_such_module", size=1, deadline_seconds=1).run()


@pytest.mark.slow
def test_agreement_with_gsm8ks_labels(shared_data):
    lines = (shared_data / "grader/gsm8k_example_model_solutions.jsonl").read_text().splitlines()
    for row in map(json.loads, lines[::10]):
        reference = row["ground_truth"].rpartition("A: ")[2]
        for attempt in (value for value in row.values() if isinstance(value, dict)):
            assert grade_math(attempt["solution"], reference) == attempt["is_correct"], attempt
