"""Grades an answer to reasoning-gym's Countdown, by that library's own scorer."""

import re

import reasoning_gym

import marsjax

_score = reasoning_gym.get_score_answer_fn("countdown")
# The scorer evaluates its text as Python, so only plain arithmetic may reach it.
_ARITHMETIC = re.compile(r"(?:[0-9+\-/() ]|\*(?!\s*\*)){1,200}")


def grade(text: str, task: marsjax.Task) -> bool:
    answers = re.findall(r"<answer>\s*([^<]*?)\s*</answer>", text)
    if not answers or not _ARITHMETIC.fullmatch(answers[-1]):
        return False
    return _score(answers[-1], task.columns) == 1
