"""`marsjax ask`: one question, with each role's turn shown as it ends."""

import dataclasses
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from marsjax.engine.inference import PlayConfig, opened, play_flags
from marsjax.errors import MarsjaxError, require
from marsjax.evaluation.evaluator import play_each
from marsjax.options import Options, option

# Model and web text must not move the cursor, retitle the terminal or reorder a line.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclasses.dataclass(frozen=True)
class Question(Options):
    question: str = option("", "The question. It may also follow the flags, in quotes.")
    show_thinking: bool = option(False, "Also show each turn's thinking.")


@dataclasses.dataclass(frozen=True)
class AskConfig(PlayConfig):
    asked: Question


def main(arguments: Sequence[str]) -> None:
    flags = play_flags(arguments, AskConfig, rest="question")
    if flags.wants_help:
        print(flags.help())
        return
    config = AskConfig(**flags.build())
    require(question := config.asked.question.strip(), "ask needs a question, after its flags")
    sources: dict[str, None] = {}

    def show(serial: int, event: Mapping[str, Any]) -> None:
        if event["kind"] == "source":
            sources[" ".join(f"{event['title']} {event['source']}".split())] = None
        elif event["kind"] == "too_long":
            _block(
                f"{event['role']} (skipped)", f"Its prompt of {event['tokens']} tokens is too long."
            )
        elif event["kind"] == "turn":
            cut = ", truncated" if event["truncated"] else ""
            thinking = event["thinking"] if config.asked.show_thinking else ""
            text = f"(thinking) {thinking}\n\n{event['text']}" if thinking else event["text"]
            _block(f"{event['role']} ({event['tokens']} tokens{cut})", text)

    with opened(config) as policy:
        if policy:
            jobs = {0: lambda ctx: config.system.answer(ctx, question)}
            [(_, answer)] = play_each(jobs, policy.driver(show), 1, label=None)
            if isinstance(answer, Exception):
                raise MarsjaxError(f"no answer: {answer}")
            _block("answer", answer or "(none)")
            if sources := dict.fromkeys(filter(None, sources)):
                _block("sources", "\n".join(sources))


def _block(title: str, text: str) -> None:
    """The text is indented, so that it cannot pass for a title."""
    safe = _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))
    lines = "\n".join(f"  {line}".rstrip() for line in safe.splitlines())
    encoding = sys.stdout.encoding or "utf-8"
    print(f"{title}\n{lines}\n".encode(encoding, "backslashreplace").decode(encoding), flush=True)
