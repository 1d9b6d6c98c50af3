"""The system that plays a user's environment, and makes a group of each role's episodes."""

import asyncio
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from marsjax.core.agents.context import Context
from marsjax.core.agents.declarations import Legend, Score, ToolLoop
from marsjax.core.agents.groups import Group
from marsjax.core.agents.system import System
from marsjax.core.agents.turns import Role
from marsjax.core.records import Task
from marsjax.data.seeds import HELD_OUT_SEEDS, SEED_BOUND, TRAINING_SEEDS, is_only_a_seed, seed_of
from marsjax.errors import MarsjaxError, require
from marsjax.options import OptionError, Trait, option
from marsjax.systems.environment.environment import Environment, without_arguments
from marsjax.systems.environment.episode import Episode
from marsjax.systems.environment.interfaces import require_methods
from marsjax.systems.environment.thread import EnvironmentThread

_DIFFERENT_STARTS = (
    "episodes with the same seed began differently, so luck decides part of their advantages; "
    "have the environment draw its random numbers from the seed that reset gets"
)
_AGAINST_ITSELF = (
    "Earned with the other roles as this evaluation plays them. In a contest it shows progress "
    "only against an opponent that stays the same, as with --frozen_roles."
)


def _rewarded_by_the_environment(text: str, task: Task) -> float:
    """A placeholder for the grader. It takes the task, so tasks need no reference answers."""
    raise MarsjaxError("an environment has no grader: its step gives the rewards")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnvironmentSystem(System):
    """Trains on an environment with Gymnasium's or TextArena's interface, in one role or several.

    Each role has a chat in which observations and its replies take turns. A subclass may add
    `Role` fields, to give a role its own settings.
    """

    flag_defaults: ClassVar[Mapping[str, str]] = {
        "train_data": TRAINING_SEEDS,
        "eval_data": HELD_OUT_SEEDS,
    }

    grader: Callable[..., float] = dataclasses.field(
        default_factory=lambda: _rewarded_by_the_environment, init=False, repr=False
    )
    environment: Callable[..., Any] | None = option(
        None,
        "The environment's class, or a function that returns an environment, as module:name or "
        "file.py:name. It is called for each episode, with the task if it has a parameter named "
        "task.",
    )
    roles: tuple[str, ...] = option(
        (),
        "The roles' names, in the order of a TextArena game's players. By default they are the "
        "class's attribute roles, or else there is one, named player.",
    )
    role: Role = Role("player", max_prompt_tokens=4096)
    """The settings of every role that has no field of its own."""
    instructions: str = option(
        "", "A system message that begins each role's chat, unless the task has its own."
    )
    group_size: int = option(8, "The number of episodes from each seed or task.", minimum=2)
    max_turns: int = option(
        256,
        "The most calls of step in an episode. One that has not ended by then earns every role the "
        "least reward.",
        minimum=1,
    )
    failure_reward: float = option(
        -1.0,
        "What failing earns, on top of the costs so far. A failed episode never earns more than a "
        "finished one of its group. Set it to the environment's worst outcome, or lower.",
    )
    credit: str = option(
        "turn",
        "With turn, each turn is credited with the rewards from then on, and is a sample of its "
        "own. With episode, a role's whole chat is one sample, credited with all its rewards.",
        Trait.CHANGES_NO_SCORE,
        choices=("turn", "episode"),
    )
    discount: float = option(
        1.0,
        "The factor by which a reward counts less for each earlier turn of its role.",
        Trait.CHANGES_NO_SCORE,
        minimum=0,
        maximum=1,
    )
    parallel_environments: bool = option(
        False,
        "Give each episode's environment a thread of its own, for one that waits for a program or "
        "a network. It must then not use the global generators of random or numpy.random.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        names = self._declared_names()
        are_names = isinstance(names, tuple | list) and all(isinstance(n, str) for n in names)
        if not are_names or len(set(names)) < len(names):
            raise OptionError("roles", f"must be a list of different names, not {names!r:.100}")
        if self.credit == "episode" and self.discount != 1:
            raise OptionError("discount", "needs --credit=turn")

    def check_settings(self) -> None:
        """Checks that the environment can be made, and that a class has its two methods."""
        require(self.environment, "--system=environment needs --environment=file.py:Class")
        assert self.environment
        if isinstance(self.environment, type):
            require_methods(self.environment)
        try:
            arguments = {"task": None} if self._task_parameter else {}
            inspect.signature(self.environment).bind(**arguments)
        except TypeError as error:
            raise MarsjaxError(
                f"--environment must need no argument but task: {error}; name a function that "
                "makes it with its settings"
            ) from error

    async def rollout(self, ctx: Context, task: Task) -> None:
        """Plays `group_size` episodes from one seed, and emits a group for each role that acted."""
        episodes = await asyncio.gather(*(self._play(ctx, task) for _ in range(self.group_size)))
        starts = [each.first_observations for each in episodes if each.first_observations]
        if any(start != starts[0] for start in starts):
            ctx.warn(_DIFFERENT_STARTS)
        for episode in episodes:
            ctx.average("episode_turns", sum(map(len, episode.turns.values())))
            ctx.average("episode_failed", bool(episode.failed_roles))
        for role in self._roles_by_name:
            if any(episode.turns[role] for episode in episodes):
                ctx.emit(self._group(episodes, role))

    async def evaluate(self, ctx: Context, task: Task) -> dict[str, float | str | None]:
        """Returns each role's reward in one episode, and as `accuracy` whether they all succeeded.

        If the episode fails, every role's reward counts as the least, so nobody wins by default.
        """
        episode = await self._play(ctx, task)
        outcome, roles = episode.last_outcome, self._roles_by_name
        if outcome is None and not episode.failed_roles:  # an outage
            return {}
        successes = outcome.get("is_success") if outcome else None
        scores: dict[str, float | str | None] = {
            "accuracy": all(successes.values()) if successes else False,
            "has_is_success": bool(successes),
            "failed": outcome is None,
            "turns": sum(map(len, episode.turns.values())),
        }
        for role in roles:
            scores[f"reward/{role}"] = episode.reward(role) if outcome else episode.failure(role)
        if outcome:
            invalid_moves = outcome.get("invalid_moves", {})
            scores |= {f"invalid_move/{role}": made for role, made in invalid_moves.items()}
        return scores

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        """Returns the means, with an accuracy only if some episode ended with an `is_success`.

        They have no rewards if every episode failed, as the least is then unknown.
        """
        hidden = {"has_is_success"}
        if not means.get("has_is_success"):
            hidden.add("accuracy")
        if means.get("failed") == 1:
            hidden.update(name for name in means if name.startswith("reward/"))
        return {name: mean for name, mean in means.items() if name not in hidden}

    def declare_roles(self) -> list[Role]:
        """Returns the environment's roles. A subclass's `Role` field replaces that of its name."""
        own = {role.name: role for role in super().declare_roles() if role is not self.role}
        names = self._declared_names() or list(own) or [self.role.name]
        if unknown := sorted(own.keys() - names):
            raise MarsjaxError(f"the role {unknown[0]} is not one of {', '.join(names)}")
        return [own.get(name) or dataclasses.replace(self.role, name=name) for name in names]

    def declare_legend(self) -> Legend:
        """Returns each role's reward, and the shares of invalid moves and of failed episodes."""
        roles, scores = self._roles_by_name, []
        note = _AGAINST_ITSELF if len(roles) > 1 else ""
        for role in roles:
            title = f"Reward of {role}"
            scores.append(Score(f"reward/{role}", title, role=role, percent=False, note=note))
        scores += [Score(f"invalid_move/{role}", f"Invalid moves of {role}") for role in roles]
        return Legend(scores=[*scores, Score("failed", "Failed episodes")])

    def declare_stages(self) -> ToolLoop:
        """Returns one growing chat, which stands for those of all the roles."""
        return ToolLoop(self.declare_roles()[0], self.max_turns)

    def _declared_names(self) -> Sequence[str]:
        return self.roles or getattr(without_arguments(self.environment), "roles", ())

    @functools.cached_property
    def _roles_by_name(self) -> dict[str, Role]:
        return {role.name: role for role in self.declare_roles()}

    @functools.cached_property
    def _shared_thread(self) -> EnvironmentThread | None:
        return None if self.parallel_environments else EnvironmentThread()

    @functools.cached_property
    def _task_parameter(self) -> inspect.Parameter | None:
        """The environment's parameter `task`. One whose default is not None is its own setting."""
        assert self.environment
        parameter = inspect.signature(self.environment).parameters.get("task")
        return parameter if parameter and parameter.default in (parameter.empty, None) else None

    def _maker(self, task: Task) -> Callable[[], Any]:
        """Returns a function that makes a task's environment, if the two suit each other."""
        require(self.environment, "an EnvironmentSystem needs its class, as environment=...")
        assert self.environment
        parameter = self._task_parameter
        if parameter and not is_only_a_seed(task):
            return functools.partial(self.environment, task=task.copy())
        require(
            parameter is None or parameter.default is None,
            "the environment takes a task, so it needs task files in --train_data and --eval_data",
        )
        require(
            seed_of(task) is not None,
            "the environment would never see its task; give its class or function a parameter "
            "named task, or leave out the task file",
        )
        return self.environment

    async def _play(self, ctx: Context, task: Task) -> Episode:
        if (seed := seed_of(task)) is None:
            seed = ctx.seed("environment") % SEED_BOUND
        roles = self._roles_by_name
        episode = Episode(ctx, roles, task.system or self.instructions, self.failure_reward)
        environment = Environment(self._maker(task), list(roles), self._shared_thread)
        await episode.play(environment, seed, self.max_turns)
        return episode

    def _group(self, episodes: Sequence[Episode], role: str) -> Group:
        turns = [episode.turns[role] for episode in episodes]
        correct = [episode.is_right(role) for episode in episodes]
        if self.credit == "episode":
            totals = [episode.reward(role) for episode in episodes]
            return Group.score_episodes(turns, totals, correct=correct)
        rewards = [episode.turn_rewards(role) for episode in episodes]
        return Group.score_turns(turns, rewards, discount=self.discount, correct=correct)
