"""Finding the final answer in a reply: in boxes, after a marker, or as the last number.

A reply may be hostile and long, so a pattern is either linear or run on a short stretch.
"""

import itertools
import re

from marsjax.graders.math.notation import LONGEST
from marsjax.graders.math.numbers import QUALIFIER

_NEAR = 120  # characters either side of an answer in which a hedge counts

_BOX_OR_BRACE = re.compile(
    r"(?P<box>\\(?:boxed|fbox|framebox)(?![a-z])\s*+)"
    r"(?:\{|(?P<bare>[-\d\\A-E](?:[^\s${}]|\{[^\s{}]*+\})*+))?|\\[\\{}]|[{}]"
)
_MARKER = re.compile(
    r"^[ \t]*+A:|(?<!#)####(?!#| *+[*a-z]{3}| *+\d++\. [a-z*])|<answer>"
    r"|\b(?:answer|(?:correct|right) (?:option|choice))"
    r"[*_ ]*+(?:is\b|[:=]|(?:must|should|would) be\b|$)",
    re.IGNORECASE | re.MULTILINE,
)
_SENTENCE_END = re.compile(r"\n|(?<=[.?])(?<!\b[A-E]\.)(?<!\.\.)\s|</answer>|$")
_PROSE = re.compile(
    r"(?P<maths>\$\$[^$]++\$\$|\$(?![\d.,]++ +[a-z]{2})[^$]++\$(?!\d)|\\[(\[].{1,400}?\\[)\]]"
    r"|\\(?:text\w*+|math\w++|mbox|begin|end)\{[^{}]*+\}|\\[a-zA-Z]++"
    r"|\b(?:minus|negative|plus|times)(?= \d)"
    r"|\b(?:sqrt|pi|sin|cos|tan|log|ln)\b|(?<=\d)(?: \d{3}(?!\d))++| \d++/\d)"
    r"|[a-zA-Z]{2,}+(?:['\u2019][a-z]++)?|\b(?:I|a(?= [a-z]{2}))\b|: |>>|[?;\"\u2014\u4e00-\u9fff]"
    r"|(?<=\d) ++(?=\d)| (?=\((?:[a-z]{2}|i\.e))|,(?= \d++ [a-z]{2})"
)
_VALUE = re.compile(r"[\d\u00bc-\u00be\u2150-\u215e\u03c0\u221e]|\\[a-z(\[]|\$.+\$")
_JOINER = re.compile(r",? *+(?:and|or) *+")
_QUALIFIERS = re.compile(rf"(?: ?(?:{QUALIFIER})\b(?:\^\d|/[a-z]++|[\u00b2\u00b3])?)*+", re.I)

_FILLER = (
    r"(?:[\s$*:,(\[\\]|\b(?:the|final|correct|answer|result|is|it|it's|be|equals?|to|exactly|else"
    r"|think|believe|sure|that|whether|if|also|even|maybe|perhaps|possibly"
    r"|could|might|may|can|should|would|say)\b)*+"
)
_MAYBE = r"\b(?:or|maybe|perhaps|possibly|alternatively|might|(?:could|may|can)(?= be| also))\b"
_BOUND = r"\b(?:at (?:least|most)|than|up to|over|under|above|below|between|either|exceeds)"
_NOT = (
    r"\b(?:not|never|cannot|nor|doubt|unlikely|unsure|except|(?:any|every)thing but"
    r"|rul(?:e[sd]?|ing) out|(?:reject|exclud|eliminat)\w+|(?:wrong|incorrect|false) (?:to|that))"
)
_DENIED = re.compile(rf"(?:{_NOT}|n['\u2019]t|\\neq?|\u2260){_FILLER}$", re.IGNORECASE)
_DOUBTED = re.compile(
    rf"(?:{_MAYBE}|{_BOUND}|\bbetween \S+ and|\d to){_FILLER}$"
    r"|(?:\d[^.\n\d]{0,20}\b(?:or|others say)|\b(?:maybe|perhaps|possibly|might|doubt|not sure))\b"
    r"(?:(?!\b(?:so|thus|hence|therefore)\b)[^.?!\n])*+$",
    re.IGNORECASE,
)
_RIVAL_BEFORE = re.compile(rf"(?<![\w.])(-?[\d./]*\d|\b[A-E])[\s$,]+(?:or|OR)\b{_FILLER}$")
_ANY_MARKER = r"(?:####|A:|(?:the |final )*+answer(?: is:?|:))"
_LISTED_BEFORE = re.compile(  # "1 2 3 [4]", or a line for each; but "118 000" is one number
    rf"(?:^|\n|{_ANY_MARKER}|\d (?!\d{{3}}(?!\d)))[ *$]*+(-?\d[\d./]*+)[*$.]*+\s++"
    rf"(?:{_ANY_MARKER}[ *$]*+)?$",
    re.I,
)
_CLOSERS = r"(?:[\s$*]|\\[)\]])*+"
_RIVAL_AFTER = re.compile(
    rf"{_CLOSERS}(?P<unit>(?!or\b)[a-z]++)?[\s,.;(]*+(?:but |(?:al)?though )?(?:it )?{_MAYBE}"
    rf"{_FILLER}(?P<rival>-?\d[\d./]*+\\?%?|(?-i:[A-E])\b|(?:more|less|fewer)\b)"
    r"\$?(?: (?P<other_unit>[a-z]++))?",
    re.IGNORECASE,
)
_SECOND_THOUGHT = re.compile(
    rf"\b(?:wait|actually|no|sorry|rather)\b\W*+(?:it|I mean|make that){_FILLER}(-?\d[\d./]*+)",
    re.I,
)
_CONDITION = re.compile(
    r"[^.\n]*?\b(?:if|unless|otherwise|or|maybe|perhaps)\b[^.\n]*?(-?\d[\d./]*+)"
)
_WITHDRAWN = re.compile(
    rf"^{_CLOSERS}(?:is(?: not|n't) (?:the|right|correct)|(?:is|was) (?:wrong|incorrect))"
    r"|\b(?:that|this|which|it)(?:'s| is| was) (?:wrong|incorrect|not (?:right|correct))"
    r"|\b(?:cannot|can't|not sure|don't know)(?: tell| decide| say)? which",
    re.IGNORECASE,
)
_CORRECTION = re.compile(r"\b(?:wait|actually|no|wrong|mistake|correct\w*|instead|final)\b", re.I)
_ONLY_JOINS = re.compile(r"(?![\s$]*=)(?:\\(?:q?quad|text)|\W|\band\b|\b\w(?:_\w)?\b)*+")
_CHOICE = re.compile(
    r"(?:[Oo]ption |[Cc]hoice )?(?!A (?!or|and|is|because|since)[a-z])"
    r"(\(?[A-E]\)?)(?=[:.,)*]| [^-+=]|$)"
)


def final_answers(reply: str) -> list[str]:
    """The readings of the answer, of which any may match. Rival answers come as one list."""
    boxes = _boxes(reply)
    if boxes is None:
        return []
    answers = _boxed(reply, boxes) if boxes else [_unboxed(reply)]
    return [answer for answer in dict.fromkeys(answers) if answer]


def _boxes(reply: str) -> list[tuple[int, int, str]] | None:
    """The start, end and content of each outermost box. None if the last is cut off or blank."""
    boxes, depth, start, inside, seen = [], 0, 0, 0, False
    for token in _BOX_OR_BRACE.finditer(reply):
        opens = token[0].endswith("{") and token[0] != "\\{"
        if depth:
            depth += opens - (token[0] == "}")
            if not depth and (content := reply[inside : token.start()].strip()):
                boxes.append((start, token.end(), content))
        elif token["bare"]:
            boxes.append((*token.span(), token["bare"]))
        elif token["box"] and opens:
            depth, (start, inside), seen = 1, token.span(), True
    if depth or (seen and not boxes and not _MARKER.search(reply, inside)):
        return None
    return boxes


def _boxed(reply: str, boxes: list[tuple[int, int, str]]) -> list[str]:
    first, end, last = boxes[-1]
    answers = [last]
    for start, stop, content in reversed(boxes[:-1]):
        gap = reply[stop:first]
        offered = re.search(_MAYBE, gap, re.IGNORECASE) and not _CORRECTION.search(gap)
        joined = _ONLY_JOINS.fullmatch(gap) or re.match(r"\W*+or\b(?!,? rather)", gap)
        if len(gap) > _NEAR or not (offered or joined):
            break
        first = start
        answers.append(content)
    before, after = reply[max(0, first - _NEAR) : first], reply[end:]
    if _DENIED.search(before) or _WITHDRAWN.search(after[:_NEAR]):
        return []
    rivals = _rivals(before, after[:_NEAR])
    if _CORRECTION.search(after) and _MARKER.search(after):
        rivals += filter(_VALUE.search, [_unboxed(after)])
    # The parts of a list may be boxed far apart. For one value, all boxes would have to agree.
    readings = answers[::-1], [content for _, _, content in boxes]
    return [" or ".join([", ".join(dict.fromkeys(each)), *rivals]) for each in readings]


def _rivals(before: str, after: str) -> list[str]:
    """The other answers on offer in "12 or [15], or maybe 16"."""
    rivals = [earlier[1]] if (earlier := _RIVAL_BEFORE.search(before)) else []
    if later := _RIVAL_AFTER.match(after):
        units = later["unit"], later["other_unit"]
        if not all(units) or units[0] == units[1]:  # "90 minutes, or 1.5 hours" is no hedge
            rivals.append(later["rival"])
    return rivals + _SECOND_THOUGHT.findall(after)


def _unboxed(reply: str) -> str:
    """What follows the last marker; failing that, the last value, with its sum or its list."""
    for marker in list(_MARKER.finditer(reply))[-1:]:
        start = len(reply) - len(reply[marker.end() :].lstrip(" \t\r\n:*"))
        sentence = reply[start : next(_SENTENCE_END.finditer(reply, start)).start()]
        if len(sentence) > LONGEST:
            return ""
        if choice := _CHOICE.match(sentence):
            spans = [choice.span(1)]
        elif spans := _values(sentence):
            spans = spans[:1] if len(sentence[: spans[0][0]].split()) < 2 else spans[-1:]
        elif 0 < len(sentence.split()) < 5:
            spans = [(0, len(sentence))]
        for left, right in spans:
            return _unless_hedged(reply, start + left, start + right)
    ends = [0, *(end.start() for end in _SENTENCE_END.finditer(reply))]
    for start, stop in reversed(list(itertools.pairwise(ends))):
        if stop - start > LONGEST:
            return ""
        spans = _values(reply[start:stop])
        bold = [span for span in spans if reply.endswith("**", 0, start + span[0])]
        for left, right in (bold if len(bold) == 1 else spans)[-1:]:
            answer = _unless_hedged(reply, start + left, start + right)
            # In running text, whatever stands before "= 42" is working.
            return re.sub(r"^(?![a-z] ?=)[^,]*[^<>!]=(?=[ $]*-?[\d.,]+\$?$)", "", answer).strip()
    return reply.strip()


def _values(sentence: str) -> list[tuple[int, int]]:
    """The stretches of maths between words, with their units. "3 or 4" is one stretch."""
    cuts = [cut for word in _PROSE.finditer(sentence) if not word["maths"] for cut in word.span()]
    edges = [0, *cuts, len(sentence)]
    spans: list[tuple[int, int]] = []
    for left, right in zip(edges[::2], edges[1::2], strict=True):
        piece = sentence[left:right]
        if not _VALUE.search(piece):
            continue
        left = right - len(re.sub(r"^(?:[\s,:=*!+)]|\.(?!\d)|- )+", "", piece))
        right -= len(piece) - len(piece.rstrip(" \r.,:=*+("))
        if spans and (left < spans[-1][1] or _JOINER.fullmatch(sentence, spans[-1][1], left)):
            left = spans.pop()[0]
        spans.append((left, next(_QUALIFIERS.finditer(sentence, right)).end()))
    return spans


def _unless_hedged(reply: str, start: int, stop: int) -> str:
    before, after = reply[max(0, start - _NEAR) : start], reply[stop : stop + _NEAR]
    if _DENIED.search(before) or _DOUBTED.search(before) or _WITHDRAWN.search(after):
        return ""
    if re.match(rf"{_CLOSERS}[a-z ]*+\?", after) and re.search(r"[a-z][^.\n]*$", before):
        return ""
    answer = reply[start:stop].removesuffix("!")  # in prose that is no factorial
    if answer.count(")") + answer.count("]") > answer.count("(") + answer.count("["):
        answer = answer.removesuffix(")")
    rivals = _rivals("", after)
    if listed := _LISTED_BEFORE.search(before):
        rivals.append(listed[1].rstrip("."))
    if not rivals and (condition := _CONDITION.match(after)):
        rivals = [condition[1]]
    return " or ".join([answer, *rivals])
