"""Gymnasium's and TextArena's interfaces, as one. Neither library is imported."""

import inspect
import json
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

import numpy as np

from marsjax.core.agents.groups import Group
from marsjax.errors import MarsjaxError, require
from marsjax.systems.environment.wrappers import attribute_of


class Outcome(TypedDict):
    """What `reset` or `step` led to, as plain data that a journal can hold."""

    observations: dict[str, str]
    """The text for each role that acts next. It is empty once the episode is over."""
    rewards: dict[str, float]
    schemas: NotRequired[dict[str, Any]]
    """The JSON schema of each acting role's action, or None if that is free text."""
    is_success: NotRequired[dict[str, bool]]
    """Whether each role succeeded, for those of which the environment says so."""
    invalid_moves: NotRequired[dict[str, bool]]
    """Whether each role ended a game by an invalid move, if the game says so."""


class Gymnasium:
    """An environment whose `step` returns (observation, reward, terminated, truncated, info).

    With several roles, observations and actions are dicts by role, and a reward may be one.
    """

    def __init__(self, environment: Any, roles: Sequence[str]) -> None:
        self._environment = environment
        self._roles = roles
        own = attribute_of(environment, "roles")
        if own and isinstance(own, tuple | list) and all(isinstance(each, str) for each in own):
            require(
                set(own) == set(roles),
                f"the environment's roles are {', '.join(own)}, but the system's are "
                f"{', '.join(roles)}; give --roles={','.join(own)}",
            )

    def reset(self, seed: int) -> Outcome:
        """Starts an episode."""
        reset = self._environment.reset
        result = reset(seed=seed) if _takes_seed(reset) else reset()
        observation, _ = _parts(result, "reset", ("observation", "info"))
        return Outcome(observations=self._observations(observation), rewards={})

    def step(self, actions: Mapping[str, Any]) -> Outcome:
        """Takes the acting roles' actions."""
        result = self._environment.step(actions if len(self._roles) > 1 else _only(actions))
        names = "observation", "reward", "terminated", "truncated", "info"
        observation, reward, terminated, truncated, info = _parts(result, "step", names)
        is_over = _as_bool(terminated, "terminated") | _as_bool(truncated, "truncated")
        by_role = self._by_role(reward, "rewards")
        outcome = Outcome(
            observations={} if is_over else self._observations(observation),
            rewards={role: _as_reward(value) for role, value in by_role.items()},
        )
        if is_over and isinstance(info, Mapping) and "is_success" in info:
            successes = self._by_role(info["is_success"], "has an is_success for")
            outcome["is_success"] = {role: bool(each) for role, each in successes.items()}
        return outcome

    def close(self) -> None:
        """Closes the environment, if it can be closed."""
        if hasattr(self._environment, "close"):
            self._environment.close()

    def _observations(self, observation: Any) -> dict[str, str]:
        if len(self._roles) == 1:
            return {self._roles[0]: _as_text(observation)}
        require(
            isinstance(observation, Mapping) and observation,
            "with several roles, an observation must be a dict with an entry for each role that "
            f"acts next, not {observation!r:.100}",
        )
        self._require_roles(observation, "has an observation for")
        return {role: _as_text(observation[role]) for role in self._roles if role in observation}

    def _by_role(self, value: Any, verb: str) -> Mapping[str, Any]:
        """Returns a dict by role as it is, and any other value as that of every role."""
        by_role = value if isinstance(value, Mapping) else dict.fromkeys(self._roles, value)
        self._require_roles(by_role, verb)
        return by_role

    def _require_roles(self, by_role: Mapping[Any, Any], verb: str) -> None:
        for role in by_role:
            require(
                role in self._roles,
                f"the environment {verb} {role!r:.60}, but the roles are {', '.join(self._roles)}; "
                "name them in its class's attribute roles, or in --roles",
            )


class TextArena:
    """An environment whose `reset` takes `num_players`, and whose `close` gives their rewards."""

    def __init__(self, environment: Any, roles: Sequence[str]) -> None:
        self._environment = environment
        self._roles = roles
        self._shown: dict[int, str] = {}
        self._is_open = False

    def reset(self, seed: int) -> Outcome:
        """Starts a game with a player for each role."""
        try:
            self._environment.reset(num_players=len(self._roles), seed=seed)
        except AssertionError as error:  # as its games refuse a number of players
            raise MarsjaxError(
                f"the game cannot start with {len(self._roles)} player(s): {error}; --roles must "
                "have a name for each of its players"
            ) from error
        self._is_open = True
        return self._next_players_outcome()

    def step(self, actions: Mapping[str, Any]) -> Outcome:
        """Takes the action of the player whose turn it is."""
        done, _ = _parts(self._environment.step(_only(actions)), "step", ("done", "info"))
        if not _as_bool(done, "done"):
            return self._next_players_outcome()
        self._is_open = False
        result = self._environment.close()
        rewards, details = result if isinstance(result, tuple) else (result, {})
        if not isinstance(rewards, Mapping):
            raise ValueError("the game ended, and its close() gave no rewards")
        return Outcome(
            observations={},
            rewards={self._role(player): _as_reward(each) for player, each in rewards.items()},
            invalid_moves={
                role: bool(details[player].get("invalid_move"))
                for player, role in enumerate(self._roles)
                if player in details
            },
        )

    def close(self) -> None:
        """Closes a game that has begun and has not ended."""
        if self._is_open:
            self._environment.close()

    def _next_players_outcome(self) -> Outcome:
        result = self._environment.get_observation()
        player, observation = _parts(result, "get_observation", ("player", "observation"))
        return Outcome(
            observations={self._role(player): self._news(player, observation)}, rewards={}
        )

    def _news(self, player: int, observation: Any) -> str:
        """Returns what a player's chat does not hold yet."""
        if not isinstance(observation, str):  # with no wrapper: (sender, text, kind) for each
            return "\n".join(
                f"[Player {sender}] {text}" if sender >= 0 else text
                for sender, text, kind in observation
                if sender != player or kind.name != "PLAYER_ACTION"
            )
        # The default wrapper repeats the whole game so far, and adds lines to it.
        shown, self._shown[player] = self._shown.get(player, ""), observation
        if shown and observation.startswith(f"{shown}\n"):
            observation = observation.removeprefix(shown)
        return observation.strip("\n")

    def _role(self, player: Any) -> str:
        require(
            player in range(len(self._roles)),
            f"the game has a player {player!r:.60}, but --roles has {len(self._roles)} name(s)",
        )
        return self._roles[player]


def interface_of(environment: Any, roles: Sequence[str]) -> Gymnasium | TextArena:
    """Returns an environment behind the interface that its `reset` shows it to have."""
    if "num_players" in inspect.signature(environment.reset).parameters:
        return TextArena(environment, roles)
    return Gymnasium(environment, roles)


def require_methods(environment: Any) -> None:
    """Raises `MarsjaxError` unless an environment, or its class, has a plain `reset` and `step`."""
    for name in ("reset", "step"):
        method = getattr(environment, name, None)
        require(
            callable(method) and not inspect.iscoroutinefunction(method),
            f"--environment gives {environment!r:.100}, which needs a method {name} that is "
            "not async",
        )


def _takes_seed(reset: Any) -> bool:
    parameters = inspect.signature(reset).parameters.values()
    return any(each.name == "seed" or each.kind is each.VAR_KEYWORD for each in parameters)


def _only(actions: Mapping[str, Any]) -> Any:
    [action] = actions.values()
    return action


def _parts(result: Any, method: str, names: Sequence[str]) -> Sequence[Any]:
    require(
        isinstance(result, tuple | list) and len(result) == len(names),
        f"the environment's {method} must return ({', '.join(names)}), not {result!r:.100}",
    )
    return tuple(result)


def _as_bool(value: Any, name: str) -> bool:
    require(
        value is None or isinstance(value, numbers.Integral | np.bool),
        f"the environment's {name} must be True or False, not {value!r:.100}",
    )
    return bool(value)


def _as_reward(value: Any) -> float:
    if Group.is_failure(value):  # a journal would hold it as a plain number
        raise ValueError("the reward was Group.failure()")
    require(
        isinstance(value, numbers.Real | np.bool) and math.isfinite(value),
        f"the environment's reward must be a finite number, not {value!r:.100}",
    )
    return float(value)


def _as_text(observation: Any) -> str:
    """Returns an observation as it is if it is text, and otherwise as JSON."""
    if isinstance(observation, str):
        return observation
    return json.dumps(observation, default=_as_plain_data, ensure_ascii=False)


def _as_plain_data(value: Any) -> Any:
    require(
        isinstance(value, np.generic | np.ndarray),
        f"an observation must be text or JSON data, and cannot hold a {type(value).__name__}",
    )
    return value.tolist()
