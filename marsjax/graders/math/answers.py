"""Whether two answers are equal, by their shape: lists, sets, tuples, intervals, equations."""

import re
from collections.abc import Sequence

from marsjax.graders.math.notation import bracketed, normalise, split, squash, without_thousands
from marsjax.graders.math.numbers import is_arithmetic, is_word, number, same_expression, same_value

_LONGEST_LIST = 100
_INTEGER = re.compile(r"-?[0-9]{1,100}")
_SEPARATOR = r"[,;] *(?:(?:and|or)\b)?|\b(?:and|or)\b"
_LETTER = r"(?:[a-zA-Z]|\\(?!pi|infty)[a-z]+)(?:_\{\w+\})?"
_NAME = re.compile(
    rf"(?:m? ?\\angle )?(?:{_LETTER}|[A-Z]+|[a-zA-Z ]{{4,}})(?:\^\{{-1\}}|')?(?:\([^()]*\))?"
    rf"|\((?:{_LETTER}, ?)+{_LETTER}\)"
)
_UNKNOWN = re.compile(r"(?<![a-zA-Z\\])[a-df-zA-Z]|\\(?:alpha|beta|theta|lambda)")
_ORDER = r"(<|>|\\[lgn]e(?![a-z]))"
_FLIPPED = {">": "<", r"\ge": r"\le"}
_CHOICE = re.compile(r"(?i:(?:option|choice) +)?(?:\( *([A-Ja-j]) *\)|([A-J]) *(?:[:.)]|$))(.*)")


def same_answer(reference: str, given: str) -> bool:
    if _INTEGER.fullmatch(reference) and _INTEGER.fullmatch(given):  # most answers, at once
        return int(reference) == int(given)
    reference, given = normalise(reference), normalise(given)
    return bool(reference and given) and _same(reference, given)


def _same(reference: str, given: str) -> bool:
    if reference == given:
        return True
    (variable, region), (given_variable, given_region) = _region(reference), _region(given)
    if variable or given_variable:
        clash = variable and given_variable and variable != given_variable
        return not clash and _paired(region, given_region)
    if len(region) > 1:
        return _paired(region, given_region)
    expected, found = _members(without_thousands(reference)), _members(without_thousands(given))
    if len(expected) > 1 and len(found) == 1:
        found = _members(given)  # "120,240" may be a list after all
    if not expected or not 0 < len(found) <= _LONGEST_LIST:
        return False
    brackets, parts = _tuple(_sides(expected[0])[1])
    if len(expected) == 1 and brackets == "()" and len(found) > 1 and not _tuple(found[0])[0]:
        unordered = given.startswith(r"\{") or " or " in given
        return not unordered and _in_order(parts, _by_name(found) or found)
    if len(expected) == 1:
        return all(_same_item(expected[0], each) for each in found)
    if ordered := _by_name(expected):
        return _in_order(ordered, _by_name(found) or _tuple(_sides(given)[1])[1] or found)
    return _paired(expected, found)


def _in_order(expected: Sequence[str], found: Sequence[str]) -> bool:
    return len(expected) == len(found) and all(map(_same, expected, found))


def _paired(expected: Sequence[str], found: Sequence[str]) -> bool:
    """Whether they are equal in some order."""
    if len(expected) != len(found):
        return False
    left = list(found)
    for each in expected:
        partner = next((other for other in left if _same_item(each, other)), None)
        if partner is None:
            return False
        left.remove(partner)
    return True


def _members(text: str) -> list[str]:
    """The items of a list or a set, with each ± written out."""
    brackets, inside = bracketed(_sides(text)[1] if text.endswith(r"\}") else text)
    items = split(inside if brackets in (r"\{\}", "{}") else text, _SEPARATOR)
    if brackets == r"\{\}":
        items = list(dict.fromkeys(items))
    signs = [("+", "-"), ("-", "+")]
    return [
        re.sub(r"\\pm ?", plus, re.sub(r"\\mp ?", minus, item))
        for item in filter(None, items)
        for plus, minus in signs[: 2 if re.search(r"\\(?:pm|mp)", item) else 1]
    ]


def _by_name(items: list[str]) -> list[str]:
    """In the order of their unknowns, if each has its own, as in "y = 2, x = 1"."""
    names = {_sides(item)[0] for item in items}
    several = len({name.partition("_")[0] for name in names}) > 1
    named = several and "" not in names and len(names) == len(items)
    return sorted(items, key=lambda item: item.lstrip("\\")) if named else []


def _tuple(text: str) -> tuple[str, list[str]]:
    """The brackets and entries of a tuple or an interval."""
    brackets, inside = bracketed(re.sub(r"^[A-Z] ?(?=\(.*,)", "", text))  # the point P(3, 5)
    parts = split(without_thousands(inside) if ", " in inside else inside, "[,;]")
    if brackets and len(parts) == 1 and r"\{" not in brackets and (inner := _tuple(inside))[0]:
        return inner
    return (brackets, parts) if brackets and len(parts) > 1 else ("", [])


def _region(text: str) -> tuple[str, list[str]]:
    """The parts of a union, with inequalities in one unknown as intervals; and that unknown."""
    text = re.sub(r"^\\\{ ?[a-z] ?(?:\\in[^|:]*?)?(?:\||:|\\mid)(.*)\\\}$", r"\1", text).strip()
    if match := re.fullmatch(r"\(-\\infty,\\infty\) ?(?:\\setminus|-) ?\\\{([^,]*)\\\}", text):
        return "", [rf"(-\infty, {match[1]})", rf"({match[1]}, \infty)"]
    if match := re.fullmatch(rf"({_LETTER}) ?\\in(?![a-z]) ?+((?!\\\{{).*)", text):
        return match[1], split(match[2], r"\\cup")
    if match := re.fullmatch(rf"({_LETTER}) ?\\ne ([^,]*)", text):
        return match[1], [rf"(-\infty, {match[2]})", rf"({match[2]}, \infty)"]
    variables, intervals = zip(*map(_interval, split(text, r",? \bor\b")), strict=True)
    if all(variables):
        return " ".join(sorted(set(variables))), list(intervals)
    return "", split(text, r"\\cup")


def _interval(text: str) -> tuple[str, str]:
    """The unknown and its range in "x > 1", "1 < x < 2" or "x > 1 and x < 2". Else blanks."""
    chains = [_ascending(part) for part in split(text, r"\band\b")]
    chain, *rest = sorted(chains, key=lambda each: bool(re.fullmatch(_LETTER, each[0])))
    for upper in rest:
        chain = chain + upper[1:] if chain[-1] == upper[0] else [text]
    if len(chain) == 3 and not _UNKNOWN.search(chain[0]):
        chain = [*chain, "<", r"\infty"]
    elif len(chain) == 3 and not _UNKNOWN.search(chain[2]):
        chain = [r"-\infty", "<", *chain]
    if len(chain) != 5 or r"\ne" in chain or not re.fullmatch(_LETTER, chain[2]):
        return "", ""
    low, above, variable, below, high = chain
    return variable, f"{'(' if above == '<' else '['}{low}, {high}{')' if below == '<' else ']'}"


def _ascending(text: str) -> list[str]:
    """An inequality's sides and signs in turn, from the least."""
    chain = split(text, _ORDER)
    if all(sign in _FLIPPED for sign in chain[1::2]):
        return [_FLIPPED.get(each, each) for each in reversed(chain)]
    return [text] if _FLIPPED.keys() & chain else chain


def _sides(text: str) -> tuple[str, str]:
    """The name that a value is given, if any, and the value, without the working that led to it."""
    exact, *rounded = split(text, r"\\approx")
    if len(rounded) > 1 or len(split(text, _SEPARATOR)) > 1:
        return "", text
    if rounded and (not exact or _NAME.fullmatch(exact)):
        exact = f"{exact}={rounded[0]}"
    sides = split(exact, r"=|\\in(?![a-z])")
    if len(sides) == 1:
        return "", exact
    if _NAME.fullmatch(sides[-1]) and number(sides[0]) is not None:
        sides.reverse()
    name = sides.pop(0) if _NAME.fullmatch(sides[0]) or not sides[0] else ""
    plain = [side for side in sides if number(side) is not None]
    if len(set(map(number, plain))) > 1 or (not name and _UNKNOWN.search(sides[0])):
        return "", text
    return squash(name), plain[-1] if plain and is_arithmetic(sides[-1]) else sides[-1]


def _same_item(reference: str, given: str) -> bool:
    if squash(reference) == squash(given) and "," not in reference:
        return True
    if (choice := _CHOICE.fullmatch(reference)) and (choice[1] or choice[2]).isupper():
        picked = _CHOICE.fullmatch(given.upper() if len(given) == 1 else _sides(given)[1])
        if not picked or re.search(r"\b[A-J]\b|\bnot\b", picked[3]):
            return False
        return (picked[1] or picked[2]).upper() == (choice[1] or choice[2])
    (name, value), (given_name, given_value) = _sides(reference), _sides(given)
    if "=" in value + given_value or (name and given_name and name != given_name):
        # For "x = 5", "2x = 10" is the question and not the answer.
        return number(value) is None and _same_relation(reference, given)
    if re.search(_ORDER, value + given_value):
        return _same_relation(reference, given)
    (brackets, parts), (given_brackets, given_parts) = _tuple(value), _tuple(given_value)
    if not name and len(order := re.findall("[a-z]+", given_name)) == len(given_parts):
        given_parts = [part for _, part in sorted(zip(order, given_parts, strict=True))]
    if brackets == r"\{\}":
        return brackets == given_brackets and _paired(parts, given_parts)
    if brackets or given_brackets:
        return brackets == given_brackets and _in_order(parts, given_parts)
    worded = value.lower() == "no" or all(map(is_word, value.split()[-1:]))
    if worded and squash(value).isalpha() and number(value) is None:
        return _words(value) == _words(given_value)
    return same_value(value, given_value)


def _words(text: str) -> str:
    return squash(re.sub(r"^(?:an?|the) ", "", text.casefold()))


def _same_relation(reference: str, given: str) -> bool:
    """Whether one equation or inequality is a multiple of the other."""
    expected, found = (
        split(text, "(=)") if "=" in text else _ascending(text) for text in (reference, given)
    )
    if not (len(expected) == len(found) == 3 and expected[1] == found[1]):
        return False
    differences = (f"{left}-({right})" for left, _, right in (expected, found))
    return same_expression("equation" if found[1] in ("=", r"\ne") else "inequality", *differences)
