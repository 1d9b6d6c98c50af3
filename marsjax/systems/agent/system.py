"""The system that runs a user's agent function, and makes groups of the rewards that it returns."""

import asyncio
import dataclasses
import functools
import inspect
import math
import numbers
import statistics
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from marsjax.core.agents.context import Context
from marsjax.core.agents.groups import Group
from marsjax.core.agents.system import System
from marsjax.core.agents.turns import Role
from marsjax.core.records import Task
from marsjax.errors import MarsjaxError, Outage, require
from marsjax.options import OptionError, option
from marsjax.server.sessions import Hung, agent_host
from marsjax.server.workers.pool import AgentPool
from marsjax.systems.agent.rollout import AgentRollout

_RUNS_WITHOUT_A_CALL = 64
_CHECK_THE_URL = "Give its client the base URL from its second argument, as urls[role]"
_CATCH_THE_ERROR = (
    "If the model's replies are to blame, give the model a warm start, or catch the error and "
    "return partial credit"
)
_REWARDED = "is_rewarded"  # a score that only `summarize` reads

# By the system's id. They are not kept on the system, which may be copied or sent with its agent.
_pools: dict[int, AgentPool] = {}


def _no_grader(text: str, task: Task) -> float:
    """A placeholder, since an agent returns its own reward.

    Because it takes the task, the tasks need no reference answers.
    """
    raise MarsjaxError("an agent has no grader: its own function returns the reward")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Agent(System):
    """Trains a function that takes a task and a base URL for each role, and returns the reward.

    The function calls the model through any OpenAI client. A subclass may add `Role` fields, to
    give a role its own settings.
    """

    grader: Callable[..., float] = dataclasses.field(
        default_factory=lambda: _no_grader, init=False, repr=False
    )
    agent: Callable[..., Any] | None = option(
        None,
        "The agent, as module:function or file.py:function. It takes (task, urls), and returns a "
        "reward or a dict with one for each role.",
    )
    roles: tuple[str, ...] = option(
        (), "The roles' names, which are the keys of urls. By default there is one, named agent."
    )
    role: Role = Role("agent", max_prompt_tokens=4096)
    """The settings of every role that has no field of its own."""
    group_size: int = option(8, "The number of rollouts of each task.", minimum=2)
    agent_seconds: float = option(
        600.0,
        "The most seconds that an agent may run without waiting for the model. One that runs "
        "longer earns the least reward.",
        above=0,
    )
    max_calls: int = option(
        64,
        "The most calls of the model in one rollout. One more gets error 400 with the code "
        "max_calls, and an agent that then keeps trying is ended.",
        minimum=1,
    )
    join_calls: bool = option(
        True, "When a call's messages go on from an earlier reply, continue that reply's tokens."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(set(self.roles)) < len(self.roles):
            raise OptionError("roles", "names a role twice")

    def prepare(self) -> None:
        """Checks the function, and starts the server and the process that workers come from."""
        require(self.agent, "--system=agent needs --agent=file.py:function")
        assert self.agent
        try:
            inspect.signature(self.agent).bind(None, None)
        except TypeError as error:
            raise MarsjaxError(f"--agent must take (task, urls): {error}") from error
        _close_pool(id(self))  # a notebook may have changed a variable since the last run
        self._pool()

    async def rollout(self, ctx: Context, task: Task) -> None:
        """Runs the agent `group_size` times, and emits a group for each role that it called."""
        runs = (self._scored_run(ctx, task, index) for index in range(self.group_size))
        scored = await asyncio.gather(*runs)
        for role in self._roles_by_name:
            callers = [(each, rewards) for each, rewards in scored if each.last_turns(role)]
            if callers:
                turns = [each.last_turns(role) for each, _ in callers]
                group = Group.score_episodes(turns, [rewards.get(role) for _, rewards in callers])
                ctx.emit(group)
                for reward in group.baseline:
                    ctx.average(f"rollout_reward/{role}", reward)

    async def answer(self, ctx: Context, question: str) -> str:
        """Returns the text that the agent returns or, failing that, the model's last reply."""
        rollout = await self._run(ctx, Task(question, ()))
        if rollout.outage:
            raise Outage(rollout.outage) from rollout.error
        if rollout.error is not None and ctx.last_truncated:
            return ""  # the cut is the likely cause, and the caller reports it
        if (error := rollout.error) is not None:
            raise MarsjaxError(f"the agent {error}") from error
        return rollout.result if isinstance(rollout.result, str) else rollout.last_reply

    async def evaluate(self, ctx: Context, task: Task) -> dict[str, float | str | None]:
        """Returns one rollout's rewards, and as accuracies whether each is 1 or more.

        The whole agent is right if every role that it rewards is, and earns their mean reward.
        """
        rollout, rewards = await self._scored_run(ctx, task)
        if not rewards:
            return {}
        has_failed = any(map(Group.is_failure, rewards.values()))
        scores: dict[str, float | str | None] = {
            "accuracy": all(map(Group.is_right, rewards.values())),
            "reward": Group.failure() if has_failed else statistics.fmean(rewards.values()),
            "answer": rollout.last_reply,
            "failed": has_failed,
        }
        for role in self._roles_by_name:
            reward = rewards.get(role)
            scores[f"accuracy/{role}"] = Group.is_right(reward)
            scores[f"{_REWARDED}/{role}"] = not (reward is None or Group.is_failure(reward))
            if reward is not None:
                scores[f"reward/{role}"] = reward
        return scores

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        """Returns the means, without those of a role that the agent never rewards."""
        hidden = set()
        for role in self._roles_by_name:
            hidden.add(f"{_REWARDED}/{role}")
            if means.get(f"{_REWARDED}/{role}") == 0 and len(self._roles_by_name) > 1:
                hidden |= {f"accuracy/{role}", f"reward/{role}"}
        return {name: mean for name, mean in means.items() if name not in hidden}

    def declare_roles(self) -> list[Role]:
        """Returns the roles that `roles` names, and any `Role` fields of a subclass."""
        own = {role.name: role for role in super().declare_roles() if role is not self.role}
        names = dict.fromkeys([*self.roles, *own]) or [self.role.name]
        return [own.get(name) or dataclasses.replace(self.role, name=name) for name in names]

    @functools.cached_property
    def _roles_by_name(self) -> dict[str, Role]:
        return {role.name: role for role in self.declare_roles()}

    def _pool(self) -> AgentPool:
        """Returns the system's workers, which the first call starts. They end when it does."""
        if id(self) not in _pools:
            require(self.agent, "an Agent needs its function, as agent=...")
            assert self.agent
            agent_host()  # first, since it raises the limit on open files that workers inherit
            _pools[id(self)] = AgentPool(self.agent)
            weakref.finalize(self, _close_pool, id(self))
        return _pools[id(self)]

    async def _run(self, ctx: Context, task: Task, index: int = 0) -> AgentRollout:
        rollout = AgentRollout(
            ctx,
            index,
            self._roles_by_name,
            seconds=self.agent_seconds,
            max_calls=self.max_calls,
            join_calls=self.join_calls,
        )
        await rollout.run(self._pool(), task)
        return rollout

    async def _scored_run(
        self, ctx: Context, task: Task, index: int = 0
    ) -> tuple[AgentRollout, dict[str, float]]:
        """Runs the agent, and returns its rollout with the roles' rewards: none after an outage.

        It stops the run if the agent never calls the model, or never comes to a reward.
        """
        with (
            ctx.attempt("the agent", _CHECK_THE_URL, _RUNS_WITHOUT_A_CALL) as calling,
            ctx.attempt("the agent", _CATCH_THE_ERROR) as finishing,
        ):
            rollout = await self._run(ctx, task, index)
            attempt = finishing if rollout.has_called else calling
            rewards: dict[str, float] = dict.fromkeys(self._roles_by_name, Group.failure())
            if isinstance(rollout.error, Hung):
                problem = str(rollout.error)
            elif rollout.error is not None:
                problem = attempt.describe(rollout.error)
            elif rollout.outage:
                problem = f"met an outage: {rollout.outage}"
            else:
                rewards = self._rewards(ctx, rollout) or rewards
                has_failed = any(map(Group.is_failure, rewards.values()))
                problem = f"returned {rollout.result!r:.100}" if has_failed else ""
            if not rollout.has_called:
                instead = problem or "returned a reward"
                calling.fail(f"never called its URL, and {instead}", may_be_the_models=False)
            elif problem:
                calling.succeed()
                finishing.fail(problem)
            else:
                calling.succeed()
                finishing.succeed()
        if problem and not rollout.outage:
            ctx.record_failure(f"the agent {problem}")
        return rollout, {} if rollout.outage else rewards

    def _rewards(self, ctx: Context, rollout: AgentRollout) -> dict[str, float]:
        """Returns the rewards in an agent's result, by role. None for a role it called fails."""
        result, roles = rollout.result, list(self._roles_by_name)
        if result is None:
            return {}
        given = dict(result) if isinstance(result, Mapping) else dict.fromkeys(roles, result)
        rewards = {}
        for role, reward in given.items():
            require(
                role in roles,
                f"the agent rewards {role!r:.60}, which is not among --roles: {', '.join(roles)}",
            )
            is_number = isinstance(reward, numbers.Real) and math.isfinite(reward)
            require(
                is_number or reward is None,
                f"the agent must return a finite number, or one by role, not {result!r:.100}",
            )
            if reward is not None:
                rewards[role] = reward if Group.is_failure(reward) else float(reward)
            elif rollout.last_turns(role):
                rewards[role] = Group.failure()
        for role in roles:
            if rewards and role not in rewards and rollout.last_turns(role):
                ctx.warn(f"the agent calls {role} and gives it no reward, so it does not train")
        return rewards


def _close_pool(system_id: int) -> None:
    if pool := _pools.pop(system_id, None):
        pool.close()
