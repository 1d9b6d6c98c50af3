"""The base of every multi-agent system."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from marsjax.core.agents.context import Context
from marsjax.core.agents.declarations import Legend, Score, ToolLoop
from marsjax.core.agents.grading import Grader
from marsjax.core.agents.turns import Role
from marsjax.core.records import Task
from marsjax.errors import CutOff, MarsjaxError, require
from marsjax.graders.math.grader import MATHS_GRADERS, grade_math
from marsjax.graders.math.replies import final_answers
from marsjax.options import Options, Trait, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class System(Options, abc.ABC):
    """The base class of every system: a frozen dataclass whose fields become flags.

    A subclass defines `rollout`, and usually `answer`. Its `Role` fields are its roles.
    """

    flag_defaults: ClassVar[Mapping[str, str]] = {}
    """Other defaults for marsjax's own flags, as text by name, where the method needs them."""
    former_defaults: ClassVar[Mapping[str, str]] = {}
    """Values that were once its flags' defaults. Like defaults, they do not name an evaluation."""

    grader: Grader = option(
        grade_math,
        "The function that grades an answer, as module:function or file.py:function. It takes "
        "(text, answers) or (text, task), and a grade of 1 or more means that the answer is right.",
        Trait.GRADING_ONLY,
    )

    def check_settings(self) -> None:
        """Raises `MarsjaxError` if a setting is wrong. The TPU launcher calls it before it rents.

        It must need nothing that only the training machines have.
        """

    def prepare(self) -> None:
        """Runs once before the model loads. Build indexes and check services here."""
        self.check_settings()

    def declare_score_inputs(self) -> Mapping[str, Any]:
        """Returns what its scores depend on besides its flags and its code, as JSON data by name.

        Scores from before and after a change to any of it are not compared.
        """
        return {}

    @abc.abstractmethod
    async def rollout(self, ctx: Context, task: Task) -> None:
        """Rolls out one training task, and emits groups. It may see the reference."""

    async def answer(self, ctx: Context, question: str) -> str:
        """Answers one question, with no reference. An empty string is no answer.

        Training does not need it. `ask` does, and so does an evaluation without `evaluate`.
        """
        raise MarsjaxError(_no_answer(self))

    async def evaluate(self, ctx: Context, task: Task) -> dict[str, float | str | None]:
        """Returns one task's scores. A name is averaged over the tasks that give it a number.

        The text under `answer`, or `answer/<role>`, is what the matching `accuracy` scored.
        `accuracy` and a role's `accuracy/<role>` apply to every task, and count as unsolved where
        they are None or left out.
        """
        answer = await self.answer(ctx, task.question)
        return {"accuracy": await ctx.grade(self.grader, answer, task), "answer": answer}

    async def evaluate_voter(self, ctx: Context, task: Task) -> dict[str, float | str | None]:
        """Returns the scores of one try by a role alone, which `--eval_vote` counts as a vote.

        They are that role's `accuracy/<role>`, `answer/<role>` and `length/<role>`.
        """
        raise MarsjaxError("--eval_vote needs a system that defines evaluate_voter")

    def final_answer(self, text: str) -> str:
        """Returns the part of an answer that counts in a majority vote, or "" to abstain."""
        if self.grader in MATHS_GRADERS or "\\boxed{" in text:
            readings = final_answers(text)
            return readings[0] if readings else ""
        _, opened, tagged = text.rpartition("<answer>")
        return (tagged.partition("</answer>")[0] if opened else text).strip()

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        """Returns an evaluation's row, given the means of `evaluate`'s scores."""
        return means

    def declare_roles(self) -> list[Role]:
        """Returns the system's roles. By default they are its `Role` fields, in their order."""
        values = (getattr(self, field.name) for field in dataclasses.fields(self))
        return [value for value in values if isinstance(value, Role)]

    def declare_legend(self) -> Legend:
        """Returns the roles' titles, and the scores that the tables and the report should show."""
        return Legend()

    def declare_stages(self) -> Sequence[Sequence[Role]] | ToolLoop:
        """Returns the shape of a training task, from which `marsjax plan` estimates times.

        Stages run one after another. Each lists a role for every group of `group_size` replies
        that it samples at once. By default each role samples one group, in a stage of its own.
        """
        return [[role] for role in self.declare_roles()]


def require_answer(system: System) -> None:
    """Raises `MarsjaxError` unless a system can answer a question."""
    require(type(system).answer is not System.answer, _no_answer(system))


def require_scores(system: System) -> None:
    """Raises `MarsjaxError` unless a system can be evaluated."""
    kind = type(system)
    require(
        kind.answer is not System.answer or kind.evaluate is not System.evaluate,
        f"{kind.__name__} cannot be scored on --eval_data, since it defines neither answer nor "
        "evaluate",
    )


def _no_answer(system: System) -> str:
    return (
        f"{type(system).__name__} cannot answer a question, since it defines no answer method; "
        "marsjax serve still offers each of its roles as a model"
    )


async def answer_of_system(system: System, ctx: Context, question: str) -> str:
    """Returns a system's answer. Raises `CutOff` if it has none and its last reply was cut off."""
    answer = await system.answer(ctx, question)
    if answer == "" and (turn := ctx.last_truncated):
        raise CutOff(
            f"the reply of {turn.role} was cut off at its limit of {turn.request.max_tokens} "
            "tokens, before it had an answer; raise that role's max_tokens"
        )
    return answer


def legend_of(system: System) -> Legend:
    """Returns a system's checked legend, with a title for every role in the roles' order."""
    legend, names = system.declare_legend(), [role.name for role in system.declare_roles()]
    require(
        isinstance(legend, Legend) and all(isinstance(each, Score) for each in legend.scores),
        f"declare_legend must return a marsjax.Legend of marsjax.Score, not {legend!r:.100}",
    )
    for name in (*legend.titles, *legend.judges, *(score.role for score in legend.scores)):
        require(
            name is None or name in names,
            f"declare_legend names the role {name!r:.60}, but the roles are {', '.join(names)}",
        )
    titles = {name: legend.titles.get(name, name) for name in names}
    return dataclasses.replace(legend, titles=titles)
