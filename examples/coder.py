"""A reward and a tool of your own: code that is checked by unit tests, in the sandbox.

    marsjax train --system=examples/coder.py:Coder --model=... \\
      --train_data=examples/code_tasks.jsonl

A task's answers are its tests, each written `call == literal`. The coder may run its draft once.
"""

import ast
import asyncio
import dataclasses
import re
from collections.abc import Callable

import marsjax

WRITE = "{question}\n\nReply with one Python code block, which may print checks of its own."
REVISE = "Running it gave:\n\n{output}\n\nReply with your final code block."
# The sandbox never sees the expected values, so code can pass only by working them out.
HARNESS = """
import contextlib, io
scope = {{"__name__": "solution"}}
with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
    exec({code!r}, scope)
    value = eval({call!r}, scope)
print(repr(value))
"""


def code_in(text: str) -> str:
    blocks = re.findall(r"```(?:python|py)?\n(.*?)```", text, re.DOTALL)
    return blocks[-1] if blocks else text


def run_draft(text: str) -> str:
    """The tool."""
    return marsjax.run_python(code_in(text), seconds=2)


def is_literal_of(printed: str, expected: object) -> bool:
    """Returns whether the text spells a value that equals `expected`, as 4.0 equals 4."""
    try:
        return ast.literal_eval(printed) == expected
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):  # not a literal
        return False


def share_passed(text: str, tests: tuple[str, ...]) -> float:
    """The reward, which gives part marks."""
    passed = 0
    for test in tests:
        call, _, expected = test.rpartition(" == ")
        printed = marsjax.run_python(HARNESS.format(code=code_in(text), call=call), seconds=2)
        passed += is_literal_of(printed, ast.literal_eval(expected))
    return passed / len(tests)


def all_passed(text: str, tests: tuple[str, ...]) -> bool:
    """The evaluation's grader, which gives none."""
    return share_passed(text, tests) == 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Coder(marsjax.System):
    coder: marsjax.Role = marsjax.Role("coder", max_prompt_tokens=2048, max_tokens=256)
    grader: Callable = marsjax.option(all_passed, "Scores an evaluation.")
    reward: Callable = marsjax.option(share_passed, "Scores training.")
    group_size: int = marsjax.option(8, "Tries at each task.", minimum=2)

    def prepare(self) -> None:
        run_draft("")  # fails here, with the reason, if there is no sandbox

    async def write(self, ctx: marsjax.Context, question: str) -> marsjax.Turn:
        asked = {"role": "user", "content": WRITE.format(question=question)}
        [draft] = await ctx.generate(self.coder, [asked])
        output = await ctx.call(run_draft, draft.text)
        told = {"role": "user", "content": REVISE.format(output=output[-500:])}
        [final] = await ctx.generate(self.coder, [draft, told])
        return final

    async def rollout(self, ctx: marsjax.Context, task: marsjax.Task) -> None:
        tries = (self.write(ctx, task.question) for _ in range(self.group_size))
        turns = await asyncio.gather(*tries)
        rewards = await asyncio.gather(*(ctx.grade(self.reward, turn, task) for turn in turns))
        ctx.emit(marsjax.Group.score(turns, rewards))

    async def answer(self, ctx: marsjax.Context, question: str) -> str:
        final = await self.write(ctx, question)
        return "" if final.truncated else final.text
