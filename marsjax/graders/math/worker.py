"""The process that compares expressions: read by Math-Verify's parser, and proved equal by SymPy.

Math-Verify's own comparison is not used, since it rounds.
"""

import contextlib
import re
import resource
import signal
import sys
from pathlib import Path
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy

from marsjax.services.workers import serve

_PROCESSOR_SECONDS = 5
_MEMORY_BYTES = 2**30
_MOST_BITS = 100_000
_MOST_SYMBOLS = 400
_FAST_GROWING = (sympy.factorial, sympy.binomial, sympy.gamma, sympy.exp, sympy.sinh, sympy.cosh)
_FUNCTION = r"\\(?:log|ln|sinh?|cosh?|tanh?|cot|sec|csc)"
_COMMANDS = set(
    "frac sqrt cdot div pi infty binom choose log ln exp lfloor rfloor lceil rceil "
    "sin cos tan cot sec csc arcsin arccos arctan sinh cosh tanh "
    "alpha beta delta epsilon theta lambda mu rho sigma tau phi varphi psi omega".split()
)


def equal(relation: str, reference: str, given: str) -> bool:
    """Returns whether two expressions are provably equal, or give the same relation.

    For "value" they are the two values. For "equation" and "inequality" each is the difference
    of a relation's sides, and one must be a multiple of the other: a positive one for the latter.
    """
    signal.setitimer(signal.ITIMER_PROF, _PROCESSOR_SECONDS)  # its signal ends the process
    try:
        expected, found = _read(reference), _read(given)
        if relation == "value":
            return expected == found or _is_zero(expected - found)
        ratio = sympy.simplify(expected / found)
        ratio_allowed = ratio.is_nonzero if relation == "equation" else ratio.is_positive
        return bool(expected.free_symbols and ratio.is_number and ratio_allowed)
    except Exception:  # the parser raises plain Exception; MemoryError comes here too
        return False
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _read(text: str) -> Any:
    """Returns LaTeX as a SymPy expression. Raises for what the grader does not accept."""
    if len(re.sub(r"\\[a-z]+|\d+| ", "x", text)) > _MOST_SYMBOLS or "!!" in text:
        raise ValueError("too long, or a double factorial, which the parser would misread")
    if not _COMMANDS.issuperset(re.findall(r"\\([a-zA-Z]+)", text)):
        raise ValueError("sums, integrals and the like are work left undone")
    # The parser rounds decimals, reads 2(3) as the mixed number 5, and works out any binomial of
    # two numbers at once. Zeta, which is later set to 0, holds it back.
    text = re.sub(r"(\d*)\.(\d+)", lambda m: rf"(\frac{{{m[1]}{m[2]}}}{{{10 ** len(m[2])}}})", text)
    text = re.sub(r"(?<![\d.])0+(?=\d)", "", text)  # leading zeros
    text = re.sub(r"\\binom ?\{([^{}]*)\} ?\{([^{}]*)\}", r"\\binom{\1+\\zeta}{\2+\\zeta}", text)
    text = re.sub(  # writes out implied products, except after a function's base or power
        rf"({_FUNCTION}(?: ?[_^]\{{[^{{}}]*\}})+ ?.)"
        r"|(?<=[\d)}!]) ?(?=[(\[]|\\frac|\\binom)|(?<=[)}]) ?(?=\d)",
        lambda match: match[1] or r" \cdot ",
        text,
    )
    config = ConversionConfig(lowercase_symbols=False)
    tree = latex2sympy(text, normalization_config=None, conversion_config=config)
    value = _evaluate(tree, {"i": sympy.I, "e": sympy.E, "zeta": sympy.S.Zero})
    if value.has(sympy.nan, sympy.zoo):
        raise ValueError("undefined")
    return value


def _evaluate(node: Any, known: dict[str, Any]) -> Any:
    """Returns a parse tree worked out from the leaves up, with `known` symbols replaced.

    What is too big to work out becomes an unknown, equal only to itself.
    """
    if node.is_Symbol:
        return known.get(node.name, sympy.Symbol(node.name, real=True))
    if not node.args:
        return node
    args = [_evaluate(arg, known) for arg in node.args]
    if _is_too_big(node, args):
        return sympy.Symbol(f"{node.func.__name__}{args}")
    if node.is_Pow and args[0].is_negative and args[1].is_Rational and args[1].q % 2:
        # An odd root of a negative number means the real one.
        return sympy.real_root(args[0], args[1].q) ** args[1].p
    return node.func(*args)


def _is_too_big(node: Any, args: list[Any]) -> bool:
    """Returns whether `node`, with these arguments, would take too many bits to work out."""
    if isinstance(node, _FAST_GROWING):
        return any(arg.is_number and abs(arg) > _MOST_BITS // 10 for arg in args)
    if not node.is_Pow:
        return False
    base, exponent = args
    if base in (0, 1, -1, sympy.I):
        return False
    base_bits = sum(max(abs(each.p), each.q).bit_length() for each in base.atoms(sympy.Rational))
    if base.has(sympy.Add):  # a sum has to be expanded
        base_bits += 200
    power = exponent if exponent.is_number else exponent.as_coeff_Add()[0]
    return bool(abs(power) * max(base_bits, 1) > _MOST_BITS)


def _is_zero(difference: Any) -> bool:
    """Returns whether `difference` is provably zero.

    Digits can show quickly that it is not zero. Only algebra shows that it is.
    """
    unknowns = sorted(difference.free_symbols, key=str)
    point = {each.name: sympy.Rational(17 + 6 * i, 13) for i, each in enumerate(unknowns)}
    with contextlib.suppress(sympy.PrecisionExhausted):
        sample = _evaluate(difference, point).evalf(20, strict=True)
        if sample.is_finite and abs(sample) > 1e-15:
            return False
    if sympy.expand(difference) == 0 or sympy.simplify(difference) == 0:
        return True
    return not unknowns and sympy.minimal_polynomial(difference).is_Symbol


def _cap_memory() -> None:
    """Limits this process to `_MEMORY_BYTES` more than is mapped, which grows with the cores."""
    mapped = 0
    with contextlib.suppress(OSError):
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    with contextlib.suppress(ValueError, OSError):  # macOS refuses; the other limits still hold
        resource.setrlimit(resource.RLIMIT_AS, (mapped + _MEMORY_BYTES,) * 2)


def main() -> None:
    """Checks the parser, limits memory, and answers comparisons until the parent ends."""
    sys.set_int_max_str_digits(0)
    # The slow first call is part of starting, and a broken parser must not pass for wrong answers.
    if not _is_zero(_read(r"\frac{1}{1+\sqrt{2}}") - _read(r"\sqrt{2}-1")):
        sys.exit("the LaTeX parser does not work")
    _cap_memory()
    serve(equal)


if __name__ == "__main__":
    main()
