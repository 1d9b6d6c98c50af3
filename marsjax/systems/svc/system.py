"""`--system=svc`: MarsRL's Solver, Verifier and Corrector (arXiv 2511.11373)."""

import asyncio
import contextlib
import dataclasses
import statistics
from collections.abc import Mapping
from typing import ClassVar

from marsjax.agents.context import Context
from marsjax.agents.groups import Group
from marsjax.agents.turns import Role, Turn
from marsjax.errors import PromptTooLong
from marsjax.options import Trait, flag, option
from marsjax.records import Task
from marsjax.systems.prompts import PROMPTS, read_verdict
from marsjax.systems.single import Scores, Single
from marsjax.systems.svc.picking import STRATEGIES, pick


@dataclasses.dataclass
class _Node:
    """A turn in the training tree, and the solution that stands after it."""

    turn: Turn
    reward: float | None
    solution: Turn
    solved: bool
    unparsed: bool
    children: list["_Node"] = dataclasses.field(default_factory=list)

    def outcome(self) -> float | None:
        """The share of the paths through this turn that end on a right solution."""
        if self.reward is None:
            return None
        if self.turn.truncated or self.unparsed:
            return 0.0
        below = [value for child in self.children if (value := child.outcome()) is not None]
        return statistics.fmean(below) if below else float(self.solved)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SolverVerifierCorrector(Single):
    flag_defaults: ClassVar[Mapping[str, str]] = {"mask_mastered": "true"}

    verifier: Role = Role("verifier", max_prompt_tokens=3584)
    corrector: Role = Role("corrector", max_prompt_tokens=4608)
    rounds: int = option(2, "Verify-and-correct rounds in a training tree.", minimum=0)
    picks: int = option(2, "Outputs of one stage that feed the next.", minimum=1)
    picking: str = option("adaptive", "How they are chosen.", choices=STRATEGIES)
    shared_reward: bool = option(False, "Ablation: reward every role by the final solution.")
    solve_tries: int = option(3, "Inference: tries at a solution that is not truncated.", minimum=1)
    accept_after: int = option(4, "Inference: passes in a row that accept a solution.", minimum=1)
    max_verifications: int = option(10, "Inference: most verifications of a problem.", minimum=1)
    eval_solver_only: bool = flag(
        False, "Evaluate the Solver alone.", Trait.FREE_TO_CHANGE | Trait.NOT_INHERITED
    )

    async def rollout(self, ctx: Context, task: Task) -> None:
        turns = await self._solve(ctx, task.question, self.group_size)
        stage = [await self._graded(ctx, task, turns)]
        tree = list(stage)
        for _ in range(self.rounds):
            solutions = [
                n for group in stage for n in group if n.reward is not None and n.turn.text
            ]
            picked = self._pick(ctx, solutions, [not node.solved for node in solutions])
            tree += (stage := await asyncio.gather(*(self._verify(ctx, task, n) for n in picked)))
            flags = [node for group in stage for node in group if _verdict(node.turn) is False]
            picked = self._pick(ctx, flags, [not node.solved for node in flags])
            tree += (stage := await asyncio.gather(*(self._correct(ctx, task, n) for n in picked)))
        if self.shared_reward:
            for group in filter(None, tree):
                _emit(ctx, group, [node.outcome() for node in group])

    async def answer(self, ctx: Context, question: str) -> str:
        [first] = await self._solve(ctx, question)
        solution, _ = await self._refine(ctx, question, first)
        return "" if solution.truncated else solution.text

    async def evaluate(self, ctx: Context, task: Task) -> Scores:
        first, scores = await self._score_solver(ctx, task)
        if self.eval_solver_only:
            return scores
        solution, checks = await self._refine(ctx, task.question, first)
        scores["accuracy"] = await ctx.grade(self.grader, solution, task)
        scores["answer"] = "" if solution.truncated else solution.text
        if checks:
            checked, verdict = checks[0]
            if (reward := await ctx.grade(self.grader, checked, task)) is not None:
                kind = "right" if reward >= 1 else "wrong"
                scores[f"verifier_on_{kind}"] = verdict == (reward >= 1)
                scores["precision/verifier"] = reward < 1 if verdict is False else None
                scores["recall/verifier"] = verdict is False if reward < 1 else None
            scores["unparsed/verifier"] = verdict is None
        return scores

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        """The Verifier's accuracy is balanced, so that always giving one verdict scores 0.5."""
        recalls = [means[k] for k in ("verifier_on_right", "verifier_on_wrong") if k in means]
        return {**means, "accuracy/verifier": sum(recalls) / 2} if len(recalls) == 2 else means

    def _pick(self, ctx: Context, nodes: list[_Node], preferred: list[bool]) -> list[_Node]:
        return [nodes[index] for index in pick(preferred, self.picks, self.picking, ctx.rng())]

    async def _graded(self, ctx: Context, task: Task, turns: list[Turn]) -> list[_Node]:
        rewards = await asyncio.gather(*(ctx.grade(self.grader, turn, task) for turn in turns))
        nodes = [
            _Node(turn, reward, turn, (reward or 0) >= 1, not (turn.text or turn.truncated))
            for turn, reward in zip(turns, rewards, strict=True)
        ]
        return self._finished(ctx, nodes)

    async def _verify(self, ctx: Context, task: Task, node: _Node) -> list[_Node]:
        for report in await self._reports(ctx, task.question, node.solution, self.group_size):
            verdict = _verdict(report)
            unparsed = verdict is None and not report.truncated
            reward = float(verdict == node.solved)
            node.children.append(_Node(report, reward, node.solution, node.solved, unparsed))
        return self._finished(ctx, node.children)

    async def _correct(self, ctx: Context, task: Task, node: _Node) -> list[_Node]:
        turns = await self._fixes(ctx, task.question, node.solution, node.turn, self.group_size)
        node.children = await self._graded(ctx, task, turns)
        return node.children

    def _finished(self, ctx: Context, nodes: list[_Node]) -> list[_Node]:
        if nodes and not self.shared_reward:
            _emit(ctx, nodes, [node.reward for node in nodes])
        return nodes

    async def _refine(
        self, ctx: Context, question: str, solution: Turn
    ) -> tuple[Turn, list[tuple[Turn, bool | None]]]:
        """The inference loop: its chosen solution, and each one checked with its verdict."""
        for _ in range(self.solve_tries - 1):
            if _whole(solution):
                break
            [solution] = await self._solve(ctx, question)
        passes, streak = {solution: 0}, 0
        checks: list[tuple[Turn, bool | None]] = []
        while _whole(solution) and len(checks) < self.max_verifications:
            if not (reports := await self._reports(ctx, question, solution)):
                break
            checks.append((solution, verdict := _verdict(reports[0])))
            if verdict:
                passes[solution] += 1
                if (streak := streak + 1) == self.accept_after:
                    return solution, checks
            elif verdict is False:
                streak = 0
                for fix in filter(_whole, await self._fixes(ctx, question, solution, reports[0])):
                    solution, passes[fix] = fix, 0
        return max(reversed(passes), key=passes.__getitem__), checks  # a tie goes to the latest

    async def _reports(self, ctx: Context, problem: str, solution: Turn, n: int = 1) -> list[Turn]:
        messages = PROMPTS[self.prompts].verify(problem=problem, solution=solution.text)
        with contextlib.suppress(PromptTooLong):  # counted; the other branches go on
            return await ctx.generate(self.verifier, messages, n=n, parent=solution)
        return []

    async def _fixes(
        self, ctx: Context, problem: str, solution: Turn, report: Turn, n: int = 1
    ) -> list[Turn]:
        fields = {"problem": problem, "solution": solution.text, "report": report.text}
        messages = PROMPTS[self.prompts].correct(**fields)
        with contextlib.suppress(PromptTooLong):
            return await ctx.generate(self.corrector, messages, n=n, parent=report)
        return []


def _whole(turn: Turn) -> bool:
    return bool(turn.text) and not turn.truncated


def _verdict(report: Turn) -> bool | None:
    return None if report.truncated else read_verdict(report.text)


def _emit(ctx: Context, nodes: list[_Node], rewards: list[float | None]) -> None:
    turns, unparsed = [node.turn for node in nodes], [node.unparsed for node in nodes]
    ctx.emit(Group.score(turns, rewards, unparsed=unparsed))
