"""`--system=research`: MARS's System 1 and System 2 (arXiv 2510.04935)."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from marsjax import (
    Context,
    Group,
    Outage,
    PromptTooLong,
    Role,
    System,
    Task,
    Turn,
    grade_exact,
    grade_f1,
    option,
)
from marsjax.errors import require
from marsjax.systems.research import prompts as script
from marsjax.systems.research.bins import SEPARATOR, pack_bins
from marsjax.systems.research.toolbox import Toolbox

_LEAST_BIN_TOKENS = 8


@dataclasses.dataclass
class _Trajectory:
    last: Turn | None = None
    readers: list[Turn] = dataclasses.field(default_factory=list)
    answer: str = ""
    calls: int = 0
    outage: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Research(Toolbox, System):
    flag_defaults: ClassVar[Mapping[str, str]] = {"loss_mean": "role"}

    grader: Callable[[str, tuple[str, ...]], float] = option(
        grade_exact, "module:function, from (text, answers) to a reward."
    )
    system2: Role = Role("system2", max_prompt_tokens=6144, max_tokens=2048, top_p=0.95)
    system1: Role = Role("system1", max_prompt_tokens=6144, max_tokens=1024, top_p=0.95)
    group_size: int = option(16, "Trajectories for each question.", minimum=2)
    max_turns: int = option(10, "System 2's turns, its answer included.", minimum=1)
    bin_tokens: int = option(
        0, "Most tokens of results for a reader; 0 fills its prompt.", minimum=0
    )
    balance: str = option(
        "uniform",
        "How System 1's samples are drawn to --group_size.",
        choices=("uniform", "advantage"),
    )
    distil: bool = option(True, "Ablation, when off: System 2 reads the raw results itself.")
    prompts: str = option(
        "full",
        "brief gives a very small model examples and opening tags.",
        choices=("full", "brief"),
    )

    def prepare(self) -> None:
        require(
            self.prompts == "full" or "search" in self.tools, "brief prompts need the search tool"
        )
        require(
            not 0 < self.bin_tokens < _LEAST_BIN_TOKENS,
            f"--bin_tokens must be {_LEAST_BIN_TOKENS} or more",
        )
        _ = self.functions

    async def rollout(self, ctx: Context, task: Task) -> None:
        paths = await asyncio.gather(
            *(self._research(ctx, task.question) for _ in range(self.group_size))
        )
        rewards = await asyncio.gather(*(self._reward(ctx, task, path) for path in paths))
        finals = [path.last for path in paths if path.last]
        unparsed = [
            not (p.answer or p.outage or t.truncated) for p, t in zip(paths, finals, strict=True)
        ]
        ctx.emit(Group.score(finals, rewards, unparsed=unparsed))

        scored = [(p, r) for p, r in zip(paths, rewards, strict=True) if r is not None]
        if readers := [(turn, reward) for path, reward in scored for turn in path.readers]:
            group = Group.score(*zip(*readers, strict=True))  # over all M, before the draw
            ctx.emit(group.select(self._balanced(group, ctx.rng())))

    async def answer(self, ctx: Context, question: str) -> str:
        path = await self._research(ctx, question)
        if path.outage:
            raise Outage("a tool was down")
        return path.answer

    async def evaluate(self, ctx: Context, task: Task) -> dict[str, float | str | None]:
        path = await self._research(ctx, task.question)
        if (reward := await self._reward(ctx, task, path)) is None:
            return {}
        return {
            "accuracy": reward >= 1,
            "answer": path.answer,
            "f1": grade_f1(path.answer, task.answers),
            "answered": bool(path.answer),
            "tool_calls": path.calls,
            "bins": len(path.readers),
        }

    def _balanced(self, group: Group, rng: np.random.Generator) -> list[int]:
        """Exactly `group_size` indices: a draw from too many, or all of too few and duplicates."""
        count, size = len(group.turns), self.group_size
        weights = np.abs(group.advantages) if self.balance == "advantage" else np.zeros(count)
        weights = weights + 1e-12  # a sample with no advantage is the last resort
        chances = weights / weights.sum()
        if count > size:
            return sorted(rng.choice(count, size, replace=False, p=chances).tolist())
        return [*range(count), *rng.choice(count, size - count, p=chances).tolist()]

    async def _reward(self, ctx: Context, task: Task, path: _Trajectory) -> float | None:
        if path.outage:
            return None
        if not (path.answer and (judge := self.functions.get("judge"))):
            return await ctx.grade(self.grader, path.answer, task)
        with contextlib.suppress(Outage):
            return float(await ctx.call(judge, task.question, path.answer, task.answers))
        return None

    async def _research(self, ctx: Context, question: str) -> _Trajectory:
        brief, path = self.prompts == "brief", _Trajectory()
        native = not brief and ctx.tool_format(self.system2) == "qwen"
        messages: list[Any] = script.opening_messages(question, self.tools, native, brief)
        schemas = script.tool_schemas(self.tools) if native else []
        stops = () if native else tuple(f"</{tag}>" for tag in ("answer", *self.tools))
        role = dataclasses.replace(self.system2, stop=self.system2.stop + stops)
        for turns_left in reversed(range(self.max_turns)):
            opening = (
                ""
                if not brief or (path.last and turns_left)
                else "<search>"
                if turns_left
                else "<answer>"
            )
            try:
                [path.last] = await ctx.generate(role, messages, opening=opening, tools=schemas)
            except PromptTooLong:
                if path.last is None:
                    raise
                break  # out of context, so it ends with no answer
            if path.last.truncated:
                break
            move = script.read_move(path.last.text, self.tools, native)
            if isinstance(move, script.Answer):
                path.answer = move.text
                break
            if not turns_left:
                break
            try:
                observation = await self._observe(ctx, move, path)
            except Outage:
                path.outage = True
                break
            if turns_left == 1 and not brief:
                observation += "\n\nThat was your last tool call. Give your answer now."
            messages = [path.last, {"role": "tool" if native else "user", "content": observation}]
        return path

    async def _observe(
        self, ctx: Context, move: script.ToolCall | script.Mistake, path: _Trajectory
    ) -> str:
        if isinstance(move, script.Mistake):
            ctx.count("malformed_calls")
            return move.observation
        ctx.count(f"tool_calls/{move.tool}")
        path.calls += 1
        if move.tool == "python":
            return str(await ctx.call(self.functions["python"], move.argument))
        found = await ctx.call(self.functions[move.tool], move.argument, self.search_results)
        if not (results := _texts(found)):
            return "No results."
        for result in found:
            ctx.cite(result.get("title") or result["text"][:80], result.get("source") or "")

        def prompt(text: str) -> Any:
            return script.READ[self.prompts](results=text, purpose=move.purpose)

        template = ctx.count_tokens(prompt(""))
        budget = min(self.system1.max_prompt_tokens - template, self.bin_tokens or 2**31)
        if budget < _LEAST_BIN_TOKENS:
            ctx.count("purposes_too_long")
            return "Error: the purpose is too long."

        def size(text: str) -> int:  # inside the prompt, so that no join takes it over the limit
            return ctx.count_tokens(prompt(text)) - template

        if not self.distil:  # as much of the best as one reader would have had, in half the room
            assert path.last
            used = ctx.count_tokens([path.last, {"role": "user", "content": ""}])
            room = max(_LEAST_BIN_TOKENS, (self.system2.max_prompt_tokens - used) // 2)
            return pack_bins([SEPARATOR.join(results)], size, min(budget, room))[0]
        bins = pack_bins(results, size, budget)
        ctx.count("bins", len(bins))
        asks = (ctx.generate(self.system1, prompt(text), parent=path.last) for text in bins)
        notes = [turn for [turn] in await asyncio.gather(*asks)]
        path.readers += notes
        return "\n".join(turn.text for turn in notes if turn.text) or "The readers found nothing."


def _texts(found: Any) -> list[str]:
    require(
        isinstance(found, list)
        and all(isinstance(r, dict) and isinstance(r.get("text"), str) for r in found),
        f"a search tool must return a list of dicts that have a 'text', not {found!r:.100}",
    )
    texts = (f"{result.get('title') or ''}\n{result['text']}".strip() for result in found)
    return list(filter(None, texts))
