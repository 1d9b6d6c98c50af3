"""MarsRL's training tree, its reward for each role, and its inference loop."""

import asyncio
import dataclasses
import statistics
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from marsjax.agents.context import Context
from marsjax.agents.groups import Group
from marsjax.agents.turns import Role, Turn
from marsjax.errors import PromptTooLong
from marsjax.options import Trait, flag
from marsjax.records import Task
from marsjax.systems.single import Scores, Single
from marsjax.systems.svc.picking import STRATEGIES, pick
from marsjax.systems.svc.prompts import PROMPTS, read_verdict


def verdict_reward(verdict: bool | None, solution_is_right: bool) -> float:
    """Returns the Verifier's reward: 1 if its verdict is true, and 0 if it is false or missing."""
    return 1.0 if verdict == solution_is_right else 0.0


@dataclasses.dataclass
class _Node:
    """A turn in the training tree, and the solution that stands after it."""

    turn: Turn
    reward: float | None
    solution: Turn
    solved: bool
    """Whether that solution is right."""
    unparsed: bool
    children: list["_Node"] = dataclasses.field(default_factory=list)

    def shared_reward(self) -> float | None:
        """Returns the share of the paths through this turn that end on a right solution."""
        if self.reward is None:
            return None
        if self.turn.truncated or self.unparsed:
            return 0.0
        below = [child.shared_reward() for child in self.children]
        scored = [reward for reward in below if reward is not None]
        return statistics.fmean(scored) if scored else float(self.solved)


class _Check(NamedTuple):
    """One verification at inference time."""

    solution: Turn
    verdict: bool | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class SolverVerifierCorrector(Single):
    """A Solver proposes, a Verifier reports, and a Corrector mends what the report flags."""

    flag_defaults: ClassVar[Mapping[str, str]] = {"mask_mastered": "true"}

    verifier: Role = Role("verifier", max_prompt_tokens=3584)
    corrector: Role = Role("corrector", max_prompt_tokens=4608)
    rounds: int = flag(2, "Verify-and-correct rounds in a training tree.", minimum=0)
    picks: int = flag(2, "Outputs of one stage that feed the next.", minimum=1)
    picking: str = flag("adaptive", "How they are chosen.", choices=STRATEGIES)
    shared_reward: bool = flag(False, "Ablation: reward every role by the final solution.")
    solve_tries: int = flag(3, "Inference: tries at a solution that is not truncated.", minimum=1)
    accept_after: int = flag(4, "Inference: passes in a row that accept a solution.", minimum=1)
    max_verifications: int = flag(10, "Inference: most verifications of a problem.", minimum=1)
    eval_solver_only: bool = flag(
        False, "Evaluate the Solver alone.", Trait.FREE_TO_CHANGE | Trait.NOT_INHERITED
    )

    async def rollout(self, ctx: Context, task: Task) -> None:
        """Grows one training tree, a stage at a time. Each group is emitted once it is scored."""
        turns = await self._solve(ctx, task.question, self.group_size)
        solution_groups = [await self._grade_solutions(ctx, task, turns)]
        tree = list(solution_groups)
        for _ in range(self.rounds):
            solutions = [node for group in solution_groups for node in group]
            gradable = [node for node in solutions if node.reward is not None and node.turn.text]
            report_groups = await asyncio.gather(
                *(self._verify(ctx, task, node) for node in self._pick(ctx, gradable))
            )
            reports = [node for group in report_groups for node in group]
            flagged = [node for node in reports if _verdict(node.turn) is False]
            solution_groups = await asyncio.gather(
                *(self._correct(ctx, task, node) for node in self._pick(ctx, flagged))
            )
            tree += report_groups + solution_groups
        if self.shared_reward:
            for group in tree:
                _emit(ctx, group, [node.shared_reward() for node in group])

    async def answer(self, ctx: Context, question: str) -> str:
        """Returns the solution that the inference loop settles on."""
        [first] = await self._solve(ctx, question)
        solution, _ = await self._refine(ctx, question, first)
        return "" if solution.truncated else solution.text

    async def evaluate(self, ctx: Context, task: Task) -> Scores:
        """Returns the scores of the Solver's first try, the whole system and the first verdict."""
        first, scores = await self._score_solver(ctx, task)
        if self.eval_solver_only:
            return scores
        solution, checks = await self._refine(ctx, task.question, first)
        scores["accuracy"] = await ctx.grade(self.grader, solution, task)
        scores["answer"] = "" if solution.truncated else solution.text
        if checks:
            scores |= await self._score_verdict(ctx, task, checks[0])
        return scores

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        """Adds the Verifier's balanced accuracy, by which one constant verdict scores 0.5."""
        if "verifier_on_right" not in means or "verifier_on_wrong" not in means:
            return means
        balanced = (means["verifier_on_right"] + means["verifier_on_wrong"]) / 2
        return {**means, "accuracy/verifier": balanced}

    def _pick(self, ctx: Context, nodes: list[_Node]) -> list[_Node]:
        """Returns the nodes that feed the next stage. Those with a wrong solution are preferred."""
        is_wrong = [not node.solved for node in nodes]
        return [nodes[index] for index in pick(is_wrong, self.picks, self.picking, ctx.rng())]

    async def _grade_solutions(self, ctx: Context, task: Task, turns: list[Turn]) -> list[_Node]:
        """Returns the group of a Solver's or a Corrector's turns, rewarded by the grader."""
        rewards = await asyncio.gather(*(ctx.grade(self.grader, turn, task) for turn in turns))
        nodes = []
        for turn, reward in zip(turns, rewards, strict=True):
            solved = reward is not None and reward >= 1
            unparsed = not (turn.text or turn.truncated)
            nodes.append(_Node(turn, reward, turn, solved, unparsed))
        self._emit_own_rewards(ctx, nodes)
        return nodes

    async def _verify(self, ctx: Context, task: Task, parent: _Node) -> list[_Node]:
        """Returns a group of reports on one solution, each rewarded for a true verdict."""
        for report in await self._reports(ctx, task.question, parent.solution, self.group_size):
            verdict = _verdict(report)
            reward = verdict_reward(verdict, parent.solved)
            unparsed = verdict is None and not report.truncated
            parent.children.append(_Node(report, reward, parent.solution, parent.solved, unparsed))
        self._emit_own_rewards(ctx, parent.children)
        return parent.children

    async def _correct(self, ctx: Context, task: Task, parent: _Node) -> list[_Node]:
        """Returns a group of corrections of the solution that one report flagged."""
        solution, report = parent.solution, parent.turn
        turns = await self._corrections(ctx, task.question, solution, report, self.group_size)
        parent.children = await self._grade_solutions(ctx, task, turns)
        return parent.children

    def _emit_own_rewards(self, ctx: Context, nodes: list[_Node]) -> None:
        """Emits a group now, unless its rewards must wait for the end of the tree."""
        if not self.shared_reward:
            _emit(ctx, nodes, [node.reward for node in nodes])

    async def _refine(
        self, ctx: Context, question: str, solution: Turn
    ) -> tuple[Turn, list[_Check]]:
        """Runs the inference loop, and returns its chosen solution and its verifications."""
        for _ in range(self.solve_tries - 1):
            if _is_complete(solution):
                break
            [solution] = await self._solve(ctx, question)
        passes, streak = {solution: 0}, 0
        checks: list[_Check] = []
        while _is_complete(solution) and len(checks) < self.max_verifications:
            reports = await self._reports(ctx, question, solution)
            if not reports:
                break
            verdict = _verdict(reports[0])
            checks.append(_Check(solution, verdict))
            if verdict is True:
                passes[solution] += 1
                streak += 1
                if streak == self.accept_after:
                    return solution, checks
            elif verdict is False:
                streak = 0
                corrections = await self._corrections(ctx, question, solution, reports[0])
                if corrections and _is_complete(corrections[0]):
                    solution = corrections[0]
                    passes[solution] = 0
        latest_first = reversed(passes)  # so that a tie goes to the latest
        return max(latest_first, key=lambda turn: passes[turn]), checks

    async def _score_verdict(self, ctx: Context, task: Task, check: _Check) -> Scores:
        """Returns the scores of one verdict. Precision and recall are of finding errors."""
        scores: Scores = {}
        reward = await ctx.grade(self.grader, check.solution, task)
        if reward is not None:
            is_right, flagged = reward >= 1, check.verdict is False
            name = "verifier_on_right" if is_right else "verifier_on_wrong"
            scores[name] = verdict_reward(check.verdict, is_right)
            scores["precision/verifier"] = not is_right if flagged else None
            scores["recall/verifier"] = None if is_right else flagged
        scores["unparsed/verifier"] = check.verdict is None
        return scores

    async def _reports(self, ctx: Context, problem: str, solution: Turn, n: int = 1) -> list[Turn]:
        """Returns the Verifier's reports on a solution, or none if its prompt is too long."""
        messages = PROMPTS[self.prompts].verify(problem=problem, solution=solution.text)
        try:
            return await ctx.generate(self.verifier, messages, n=n, parent=solution)
        except PromptTooLong:
            return []  # it has been counted, and the other branches go on

    async def _corrections(
        self, ctx: Context, problem: str, solution: Turn, report: Turn, n: int = 1
    ) -> list[Turn]:
        """Returns the Corrector's new solutions, or none if its prompt is too long."""
        prompt = PROMPTS[self.prompts].correct
        messages = prompt(problem=problem, solution=solution.text, report=report.text)
        try:
            return await ctx.generate(self.corrector, messages, n=n, parent=report)
        except PromptTooLong:
            return []


def _is_complete(turn: Turn) -> bool:
    return bool(turn.text) and not turn.truncated


def _verdict(report: Turn) -> bool | None:
    return None if report.truncated else read_verdict(report.text)


def _emit(ctx: Context, nodes: list[_Node], rewards: list[float | None]) -> None:
    if nodes:
        turns, unparsed = [node.turn for node in nodes], [node.unparsed for node in nodes]
        ctx.emit(Group.score(turns, rewards, unparsed=unparsed))
