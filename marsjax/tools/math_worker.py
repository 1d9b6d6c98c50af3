"""The process that compares answers with Math-Verify. The pool, not the library, keeps time."""

import logging
from typing import Any

import math_verify
import sympy

from marsjax.tools.workers import serve


def equal(response: str, reference: str) -> bool:
    wrapped = reference if "\\boxed" in reference else f"\\boxed{{{reference.strip().strip('$')}}}"
    expected = math_verify.parse(wrapped, parsing_timeout=None)
    given = math_verify.parse(response, parsing_timeout=None)
    if expected and given and _plain_number(expected[0]) and _sum_left_undone(given[0]):
        return False
    return bool(math_verify.verify(expected, given, timeout_seconds=None))


def _sum_left_undone(answer: Any) -> bool:
    """Math-Verify takes "12 + 30" for 42, so a policy could earn its reward by echoing."""
    if isinstance(answer, sympy.Equality):
        return _sum_left_undone(answer.rhs)
    return (
        isinstance(answer, sympy.Add | sympy.Mul)
        and not _plain_number(answer)
        and all(_plain_number(part) or _sum_left_undone(part) for part in answer.args)
    )


def _plain_number(value: Any) -> bool:
    if isinstance(value, sympy.Mul) and len(value.args) == 2 and value.args[0] == -1:
        return _plain_number(value.args[1])
    return isinstance(value, sympy.Integer | sympy.Float)


if __name__ == "__main__":
    logging.getLogger("math_verify").setLevel(logging.CRITICAL)
    equal("\\boxed{\\frac{1}{2}}", "0.5")  # the parser's slow first call is part of starting
    serve(equal)
