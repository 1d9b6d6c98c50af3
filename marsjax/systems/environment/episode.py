"""Plays one episode: each role's growing chat, its rewards, and who is to blame for a failure."""

import collections
import math
from collections.abc import Collection, Mapping
from typing import Any

from marsjax.core.agents.context import Context
from marsjax.core.agents.groups import Group
from marsjax.core.agents.turns import Role, Turn
from marsjax.errors import Outage, PromptTooLong
from marsjax.systems.environment.environment import Environment
from marsjax.systems.environment.interfaces import Outcome


class Episode:
    """One play of an environment, from its `reset` to its end or to a failure."""

    def __init__(
        self, ctx: Context, roles: Mapping[str, Role], instructions: str, failure_reward: float
    ) -> None:
        self._ctx = ctx
        self._roles = roles
        self._instructions = instructions
        self._failure_reward = failure_reward
        self.turns: dict[str, list[Turn]] = {name: [] for name in roles}
        self.first_observations: dict[str, str] | None = None
        self.last_outcome: Outcome | None = None
        """The outcome of the step that ended it. It is None after a failure or an outage."""
        self.failed_roles: Collection[str] = ()
        # By role and by the index of its turn.
        self._rewards = {name: collections.defaultdict[int, float](float) for name in roles}

    async def play(self, environment: Environment, seed: int, max_turns: int) -> None:
        """Plays to the end, and has the environment closed however this ends."""
        try:
            await self._play(environment, seed, max_turns)
        except Outage:
            pass  # it has been counted, and the episode has no rewards
        except PromptTooLong:
            if not any(self.turns.values()):
                raise  # nothing that the model wrote is in it
            # Any role's replies may have filled the chat, and a losing one would gain by that.
            self.failed_roles = list(self._roles)
        finally:
            environment.close()

    def turn_rewards(self, role: str) -> list[float | None]:
        """Returns what a role earned from each of its turns until its next one."""
        count = len(self.turns[role])
        if self.reward(role) is None:
            return [None] * count
        rewards: list[float | None] = [self._rewards[role][index] for index in range(count)]
        if rewards and role in self.failed_roles:
            last_cost = min(0.0, self._rewards[role][count - 1])
            rewards[-1] = Group.failure(self._failure_reward + last_cost)
        return rewards

    def reward(self, role: str) -> float | None:
        """Returns a role's total, or a failure. It is None if something else cut the game short.

        A total below 0 stands when another role fails, or that would be a way out of a loss.
        """
        if role in self.failed_roles:
            return self.failure(role)
        total = math.fsum(self._rewards[role].values())
        return total if self.last_outcome or (self.failed_roles and total < 0) else None

    def failure(self, role: str) -> float:
        """Returns what failing earns a role: the failure's reward plus its turns' costs so far."""
        costs = math.fsum(min(0.0, each) for each in self._rewards[role].values())
        return Group.failure(self._failure_reward + costs)

    def is_right(self, role: str) -> bool | None:
        """Returns whether a role succeeded: as the environment says, or else by its total."""
        if self.last_outcome is None:
            return False if role in self.failed_roles else None
        return self.last_outcome.get("is_success", {}).get(role, Group.is_right(self.reward(role)))

    async def _play(self, environment: Environment, seed: int, max_turns: int) -> None:
        outcome: Outcome = await self._ctx.call(environment.named(environment.reset), seed)
        self.first_observations = outcome["observations"]
        for _ in range(max_turns):
            replies = {}
            for role, observation in outcome["observations"].items():
                turn = await self._reply(role, observation, outcome["schemas"][role])
                if turn.truncated or not turn.text:
                    self.failed_roles = [role]
                    return
                replies[role] = turn.text
            outcome, failure = await self._ctx.try_call(
                environment.named(environment.step), replies
            )
            if failure:
                self.failed_roles = list(replies)
                return
            for role, reward in outcome["rewards"].items():
                # A reward from before a role's first turn counts with that turn.
                self._rewards[role][max(0, len(self.turns[role]) - 1)] += reward
            if not outcome["observations"]:
                self.last_outcome = outcome
                return
        self.failed_roles = list(self._roles)
        self._ctx.warn(
            f"an episode had not ended after --max_turns={max_turns}; such episodes earn the "
            "least reward"
        )

    async def _reply(self, role: str, observation: str, schema: Any) -> Turn:
        turns = self.turns[role]
        messages: list[Any] = [*turns[-1:], {"role": "user", "content": observation}]
        if self._instructions and not turns:
            messages.insert(0, {"role": "system", "content": self._instructions})
        [turn] = await self._ctx.generate(self._roles[role], messages, schema=schema)
        turns.append(turn)
        return turn
