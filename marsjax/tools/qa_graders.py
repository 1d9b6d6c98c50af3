"""Rule graders for short answers: exact match and F1, each over a reference's aliases."""

import collections
import re
import unicodedata
from collections.abc import Sequence

_WORD = re.compile(r"(?:(?<!\w)-)?\d+(?:\.\d+)*\w*|\w+")
_ALTERNATIVE = re.compile(r"\bor\b|\bmaybe\b|\bperhaps\b", re.IGNORECASE)
_SEPARATOR = re.compile(r"[;|\n]|(?<!\d)[,/]|[,/](?!\d)|\band\b", re.IGNORECASE)


def grade_exact(response: str, reference: str | Sequence[str]) -> bool:
    """Whether the two are the same words, apart from case, accents, punctuation and articles."""
    words = _words(response)
    return bool(words) and any(words == _words(alias) for alias in _aliases(reference))


def grade_f1(response: str, reference: str | Sequence[str]) -> float:
    """The best word F1 over the aliases.

    It is 0 for a reply that lists candidates, or in which under half of the words are the alias's.
    """
    if grade_exact(response, reference):
        return 1.0
    words, best = _words(response), 0.0
    for alias in _aliases(reference):
        wanted = _words(alias)
        common = (collections.Counter(words) & collections.Counter(wanted)).total()
        if common and 2 * common >= len(words) and not lists_candidates(response, alias):
            best = max(best, 2 * common / (len(words) + len(wanted)))
    return best


def lists_candidates(response: str, alias: str, spare_separators: int = 0) -> bool:
    """Whether `response` offers more alternatives, or has more list items, than `alias` does."""

    def extra(pattern: re.Pattern[str]) -> int:
        return len(pattern.findall(response.strip())) - len(pattern.findall(alias))

    return extra(_ALTERNATIVE) > 0 or extra(_SEPARATOR) > spare_separators


def _aliases(reference: str | Sequence[str]) -> Sequence[str]:
    return [reference] if isinstance(reference, str) else reference


def _words(text: str) -> list[str]:
    text = unicodedata.normalize("NFKD", text.casefold().replace("\N{MINUS SIGN}", "-"))
    text = re.sub("[\u0300-\u036f'\u2019]|(?<=\\d),(?=\\d{3}\\b)|(?<=\\b[a-z])\\.", "", text)
    words = _WORD.findall(text)  # a number keeps its sign and its point
    return [word for word in words if word not in ("a", "an", "the")] or words
