"""Whether two single values are equal: their units, then exact numbers, then the worker."""

import os
import re
import string
from decimal import Decimal
from fractions import Fraction

from marsjax.graders.math.notation import GROUP, UNIT_LETTERS, bracketed, squash
from marsjax.services.workers import WorkerPool

# The worker stops itself by processor time, which load does not change. This is the backstop.
POOL = WorkerPool("marsjax.graders.math.worker", min(8, os.cpu_count() or 1), deadline_seconds=60)

_SCALES = {"dozen": 12, "hundred": 100, "thousand": 1000}
_SCALES |= {"million": 10**6, "billion": 10**9, "trillion": 10**12}
_NUMERALS = "zero one two three four five six seven eight nine ten eleven twelve".split()
_UNITS = {
    name: names.split("/")[0]
    for names in (
        "mm/millimeter/millimetre cm/centimeter/centimetre m/meter/metre km/kilometer/kilometre "
        "in/inch/inches ft/foot/feet yd/yard mi/mile mg/milligram g/gram kg/kilogram lb/pound "
        "oz/ounce ml/milliliter/millilitre l/liter/litre s/sec/second min/minute h/hr/hour day "
        "week month yr/year °/deg/degree rad/radian ¤/dollar/usd cent/¢ €/euro £ ¥ mph kph am pm "
        "hz pa kw kj c/celsius f/fahrenheit per sq/square/squared cu/cubic/cubed"
    ).split()
    for name in names.split("/")
}
# Words after a number that change its value, or take it back.
_NO_UNIT = (
    "or|not|maybe|perhaps|possibly|least|most|than|plus|minus|negative|below|squared|cubed|root"
    "|factorial|half|halves|thirds?|quarter|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)ths?"
    f"|wrong|incorrect|(?:[a-z]+illion|{'|'.join([*_NUMERALS, *_SCALES])})s?"
)
QUALIFIER = "|".join(
    [*_SCALES, "percent|squared|cubed|factorial|and a half|at (?:least|most)|thirds|[a-z]+illion"]
    + [f"{name}s?" for name in _UNITS if len(name) > 1 and name != "in"]
)
"""The words of running text that belong to the number before them."""

_UNIT = re.compile(r"(?:(?<![a-zA-Z\\])[a-zA-Z]++\.?|[°%¢€¤])(?:[a-zA-Z °/.'-]|\^\{-?\d\})*+$")
_DECIMAL = r"(?:\d++\.?\d*+|\.\d++)"


def same_value(reference: str, given: str) -> bool:
    (reference, unit), (given, given_unit) = _measure(reference), _measure(given)
    if unit and given_unit and unit != given_unit:
        return False
    if {unit, given_unit} == {"°", ""} and r"\pi" in reference:
        return False  # a bare multiple of π is in radians
    if unit != given_unit and "%" in (unit, given_unit):
        percent, other = (reference, given) if unit else (given, reference)
        share, plain = number(percent), number(other)
        if share is None or plain is None:
            return _same_amount(other, rf"\frac{{{percent}}}{{100}}")
        # "What percentage?" may be answered 35, but 0.35 is never 0.35%.
        return share == 100 * plain or (share == plain and abs(plain) >= 1)
    return _same_amount(reference, given)


def _same_amount(reference: str, given: str) -> bool:
    if squash(reference) == squash(given):
        return True
    if based := re.fullmatch(r"0*([\dA-F]+) ?(_\{\d+\})", reference):
        return squash(given).lstrip("0").upper() in (based[1], based[1] + based[2])
    expected, found = number(reference), number(given)
    if expected is not None and found is not None:
        return expected == found
    if expected is not None and is_arithmetic(given):
        return False  # or echoing the question would earn the reward
    return same_expression("value", _exact(reference, expected), _exact(given, found))


def same_expression(relation: str, reference: str, given: str) -> bool:
    """Asks the worker, unless either is something that its parser would misread."""
    for text in (reference, given):
        bare = re.sub(r"\\[a-zA-Z]+", "+", text)
        if not text or re.search(r"[a-zA-Z]{4}|\d_|\d +[\d.]|\.\d*\.|[^-+/^_!|.\w (){}\[\]]", bare):
            return False
    return POOL.run(relation, reference, given)


def _exact(text: str, value: Fraction | None) -> str:
    """Mixed numbers and the like are spelt out. Decimal has no limit on digits, as str has."""
    if value is None:
        return text
    return rf"\frac{{{Decimal(value.numerator)}}}{{{Decimal(value.denominator)}}}"


def is_arithmetic(text: str) -> bool:
    """Whether it has plain numbers and the four operations alone."""
    return bool(re.fullmatch(r"(?:[-+/\d. (){}\[\]]|\\(?:cdot|div|frac))++", text))


def is_word(text: str) -> bool:
    """As against a product of letters, such as "xy" or "abc"."""
    sayable = len(text) > 2 and not set(text.lower()).isdisjoint("aeiouy")
    return text.isalpha() and sayable and text.lower() not in string.ascii_lowercase


def _measure(text: str) -> tuple[str, str]:
    """The amount, and its unit in a standard spelling."""
    text, _, currency = re.sub(r"^(-?) ?([¤€£¥]) ?(.*)", r"\1\3\n\2", text).partition("\n")
    match = _UNIT.search(text)
    if not match or not (amount := text[: match.start()].strip()) or amount[-1] in "+-/^_":
        return text, currency
    tail = re.sub(r"\b([ap])\.m\b", r"\1m", match[0].lower()).replace("/", " per ")
    tail = re.sub(r"(\w+) ?(?:\^\{2\}|squared)", r"sq \1", tail).replace("mph", "mi per h")
    tail = re.sub(r"(\w+) ?(?:\^\{3\}|cubed)", r"cu \1", tail)
    words = re.findall(r"[a-z]+|[^\s.]", tail)
    while words and words[0] in _SCALES and (value := number(amount)) is not None:
        amount = _exact(amount, value * _SCALES[words.pop(0)])
    first, spaced = re.findall(r"[a-zA-Z]+|.", match[0])[0], text[match.start() - 1] == " "
    if first in UNIT_LETTERS:
        is_unit = spaced and number(amount) is not None
    else:
        known = len(first) > 1 and not _UNITS.keys().isdisjoint([first.lower(), first.rstrip("s")])
        is_unit = known or not first.isalpha() or (spaced and is_word(first))
    if not is_unit or any(re.fullmatch(_NO_UNIT, word) for word in words):
        return text, currency
    if first == "%":
        return amount, first
    stems = [word if word in _UNITS else word.removesuffix("s") for word in words]
    return amount, currency or " ".join(_UNITS.get(stem, stem) for stem in stems)


def number(text: str) -> Fraction | None:
    """The value of an integer, decimal, fraction, mixed number or scientific notation."""
    if re.fullmatch(_DECIMAL, text := text.strip()):
        return Fraction(Decimal(text))
    brackets, inside = bracketed(text)
    if brackets in ("()", "{}"):
        return number(inside)
    if text.lower() in _NUMERALS:
        return Fraction(_NUMERALS.index(text.lower()))
    if match := re.fullmatch(r"([-+]) ?([^-+ ].*)", text):
        value = number(match[2])
        return value and (-value if match[1] == "-" else value)
    if match := re.fullmatch(r"(\d++) ?(\\frac ?\{\d+\} ?\{\d+\}|(?<= )\d+/\d+)", text):
        part = number(match[2])
        return Fraction(Decimal(match[1])) + part if part and part < 1 else None
    text = squash(text)
    if match := re.fullmatch(rf"\\frac({GROUP})({GROUP})|([\d.]+)/(-?[\d.]+)", text):
        top, bottom = number(match[1] or match[3]), number(match[2] or match[4])
        return top / bottom if top is not None and bottom else None
    if match := re.fullmatch(rf"({_DECIMAL})(?:[eE]|\\cdot10\^\{{)([-+]?\d{{1,4}})\}}?", text):
        return Fraction(Decimal(f"{match[1]}e{match[2]}"))
    if len(text) < 40:  # 0.333... or 0.1818...
        text = re.sub(r"(\.\d*?)(?:(\d)\2{2,}|(\d{2,}?)\3+)\.\.\.$", r"\1(\2\3)", text)
    repeating = r"\\(?:overline|bar)\{?(\d+)\}?|\((\d+)\)|\\dot\{?(\d)\}?(?:(\d*)\\dot\{?(\d)\}?)?"
    if match := re.fullmatch(rf"(\d*+\.(\d*+))(?:{repeating})", text):
        cycle = "".join(filter(None, match.groups()[2:]))
        rest = Fraction(Decimal(cycle)) / (10 ** len(cycle) - 1) / 10 ** len(match[2])
        return Fraction(Decimal(f"0{match[1]}")) + rest
    return None
