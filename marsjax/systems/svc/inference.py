"""MarsRL's inference loop, and the scores of one run of it."""

import dataclasses
from typing import TYPE_CHECKING

from marsjax import Context, Task, Turn
from marsjax.systems.single import Scores, answer_of, is_right, solver_scores, without_reference

if TYPE_CHECKING:
    from marsjax.systems.svc.system import SolverVerifierCorrector


@dataclasses.dataclass
class Trace:
    """What one run of the loop did."""

    first: Turn
    """The Solver's first try."""
    retried: Turn
    """Its first complete try, or else its last: the solution that the Verifier starts from."""
    chosen: Turn
    verdicts: list[bool | None] = dataclasses.field(default_factory=list)
    corrections: list[Turn] = dataclasses.field(default_factory=list)


async def run_loop(system: "SolverVerifierCorrector", ctx: Context, task: Task) -> Trace:
    """Solves, and then verifies and corrects until a solution is accepted or the checks run out."""
    [first] = await system.solve(ctx, task)
    solution = first
    for _ in range(system.solve_tries - 1):
        if not answer_of(solution):
            [solution] = await system.solve(ctx, task)
    trace = Trace(first, retried=solution, chosen=solution)
    passes, streak = {solution: 0}, 0
    while answer_of(solution) and len(trace.verdicts) < system.max_verifications:
        reports = await system.verify(ctx, task, solution)
        if not reports:
            break
        verdict = system.verdict(reports[0])
        trace.verdicts.append(verdict)
        if verdict is True:
            passes[solution] += 1
            streak += 1
            if streak == system.accept_after:
                trace.chosen = solution
                return trace
        elif verdict is False:
            streak = 0
            corrections = await system.correct(ctx, task, solution, reports[0])
            trace.corrections += corrections
            if corrections and answer_of(corrections[0]):
                solution = corrections[0]
                passes[solution] = 0
    latest_first = reversed(passes)  # so that a tie goes to the latest
    trace.chosen = max(latest_first, key=lambda turn: passes[turn])
    return trace


async def score_loop(system: "SolverVerifierCorrector", ctx: Context, task: Task) -> Scores:
    """Returns the scores of one loop's solutions, its first verdict and its first correction."""
    trace = await run_loop(system, ctx, without_reference(task))
    grades = {}
    for turn in dict.fromkeys([trace.first, trace.retried, trace.chosen, *trace.corrections[:1]]):
        grades[turn] = await system.grade(ctx, turn, task)
    scores = solver_scores(trace.first, grades[trace.first])
    scores["accuracy/solver_retried"] = began_right = is_right(grades[trace.retried])
    scores["accuracy"], scores["grade"] = is_right(grades[trace.chosen]), grades[trace.chosen]
    scores["answer"] = answer_of(trace.chosen)
    if began_right is None:
        return scores
    kind = "right" if began_right else "wrong"
    if trace.verdicts:
        verdict = trace.verdicts[0]
        flagged = verdict is False
        scores[f"verifier_on_{kind}"] = verdict == began_right
        scores["unparsed/verifier"] = verdict is None
        # Precision and recall are of finding errors.
        if flagged:
            scores["precision/verifier"] = not began_right
        if not began_right:
            scores["recall/verifier"] = flagged
    if trace.corrections:
        mended = is_right(grades[trace.corrections[0]])
        scores["corrections_right"] = scores[f"corrector_on_{kind}"] = mended
    return scores
