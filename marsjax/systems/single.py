"""`--system=single`: plain GRPO, with one role and one turn."""

import asyncio
import dataclasses

from marsjax.agents.context import Context
from marsjax.agents.groups import Group
from marsjax.agents.system import System
from marsjax.agents.turns import Role, Turn
from marsjax.options import option
from marsjax.records import Task
from marsjax.systems.prompts import SOLVE

Scores = dict[str, float | str | None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Single(System):
    """One Solver, whose replies to a task form one group."""

    solver: Role = Role("solver")
    group_size: int = option(8, "Replies to each prompt.", minimum=2)
    prompts: str = option(
        "full", "brief suits very small models on arithmetic.", choices=tuple(SOLVE)
    )

    async def rollout(self, ctx: Context, task: Task) -> None:
        """Samples a group of solutions, and rewards each by the grader."""
        turns = await self._solve(ctx, task.question, self.group_size)
        rewards = await asyncio.gather(*(ctx.grade(self.grader, turn, task) for turn in turns))
        ctx.emit(Group.score(turns, rewards))

    async def answer(self, ctx: Context, question: str) -> str:
        """Returns one solution, or "" if it was truncated."""
        [turn] = await self._solve(ctx, question)
        return "" if turn.truncated else turn.text

    async def evaluate(self, ctx: Context, task: Task) -> Scores:
        """Returns the scores of one solution, both as the system's and as the Solver's."""
        _, scores = await self._score_solver(ctx, task)
        return {"accuracy": scores["accuracy/solver"], "answer": scores["answer/solver"], **scores}

    async def _solve(self, ctx: Context, question: str, n: int = 1) -> list[Turn]:
        return await ctx.generate(self.solver, SOLVE[self.prompts](problem=question), n=n)

    async def _score_solver(self, ctx: Context, task: Task) -> tuple[Turn, Scores]:
        """Returns the Solver's first try at a task, and its scores."""
        [turn] = await self._solve(ctx, task.question)
        return turn, {
            "accuracy/solver": await ctx.grade(self.grader, turn, task),
            "answer/solver": "" if turn.truncated else turn.text,
            "truncated/solver": turn.truncated,
            "length/solver": len(turn.tokens),
        }
