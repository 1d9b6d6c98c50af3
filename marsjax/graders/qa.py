"""Rule graders for short answers: exact match and F1, each over a reference's aliases."""

import collections
import re
import unicodedata
from collections.abc import Sequence

# A number keeps its sign and its point, and a word its vowel signs and a closing + or #.
_LETTER = r"[\w\u0900-\u0963\u0966-\u0eff]"
_WORD = re.compile(rf"(?:(?<!\w)-)?(?:(?<![\w.])\.)?\d+(?:\.\d+)*\w*|{_LETTER}+(?:[+#]+(?!\w))?")
# A word that offers another answer.
_ALTERNATIVE = re.compile(r"\bor\b(?=\s*\w)|\bmaybe\b|\bperhaps\b", re.IGNORECASE)
# What separates the items of a list. The marks in "1,000" and "1/2" do not.
_SEPARATOR = re.compile(r"[;|\n]|(?<!\d)[,/]|[,/](?!\d)|\band\b", re.IGNORECASE)


def grade_exact(response: str, reference: str | Sequence[str]) -> bool:
    """Returns whether `response` has the same words as `reference`, or as any one of several.

    Case, accents, punctuation and articles are ignored.
    """
    words = _words(response)
    return bool(words) and any(words == _words(alias) for alias in _aliases(reference))


def grade_f1(response: str, reference: str | Sequence[str]) -> float:
    """Returns the best word F1 of `response` over the aliases in `reference`.

    It is 0 for a reply that lists candidates, or unless most of its words are the alias's, since
    otherwise "yes no" would earn more than a guess.
    """
    if grade_exact(response, reference):
        return 1.0
    words, best = _words(response), 0.0
    for alias in _aliases(reference):
        wanted = _words(alias)
        common = (collections.Counter(words) & collections.Counter(wanted)).total()
        if 2 * common > len(words) and not extra_candidates(response, alias):
            best = max(best, 2 * common / (len(words) + len(wanted)))
    return best


def extra_candidates(response: str, alias: str) -> int:
    """Returns how many more alternatives and list items `response` has than `alias`."""
    extra = 0
    for pattern in (_ALTERNATIVE, _SEPARATOR):
        extra += max(0, len(pattern.findall(response.strip())) - len(pattern.findall(alias)))
    return extra


def _aliases(reference: str | Sequence[str]) -> Sequence[str]:
    """Returns the accepted answers as a sequence, even if there is only one."""
    return [reference] if isinstance(reference, str) else reference


def _words(text: str) -> list[str]:
    """Returns the words of `text`, without case, accents, punctuation or articles."""
    text = unicodedata.normalize("NFKD", text.casefold().replace("\N{MINUS SIGN}", "-"))
    text = re.sub(r"(?<=\b[a-z])\.\s?(?=[a-z]\b)", "", text)  # initials are one word
    # Drops accents, apostrophes and thousands separators.
    text = re.sub("[\u0300-\u036f'\u2019]|(?<=\\d),(?=\\d{3}\\b)", "", text)
    words = _WORD.findall(text) or text.split()
    # A last "a" is a name, as in "hepatitis A".
    return [word for word in words[:-1] if word not in ("a", "an", "the")] + words[-1:]
