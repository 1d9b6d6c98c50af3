"""Whether a reply's final answer equals a reference."""

import os
from collections.abc import Sequence

from marsjax.tools.workers import DeadlineMissed, WorkerPool

_POOL = WorkerPool(
    "marsjax.tools.math_worker", size=min(8, os.cpu_count() or 1), deadline_seconds=5
)


def grade_math(response: str, reference: str | Sequence[str]) -> bool:
    """Whether the final answer in `response` equals `reference`, or any one of several.

    Thinking is not graded, and thinking that never ends is no answer. Math-Verify compares the
    two in a worker process; an answer that it cannot settle in 5 seconds is wrong.
    """
    references = [reference] if isinstance(reference, str) else reference
    if not (
        isinstance(response, str)
        and isinstance(references, Sequence)
        and all(isinstance(each, str) for each in references)
    ):
        raise TypeError("grade_math takes a string, and a string or a list of strings")
    answer = response.rpartition("</think>")[2]
    if "<think>" in answer or not answer.strip():
        return False
    return any(_equal(answer, each) for each in references)


def _equal(answer: str, reference: str) -> bool:
    try:
        return _POOL.run(answer, reference)
    except DeadlineMissed:
        return False
