"""Turns that are compared with each other, and their advantages."""

import collections
import dataclasses
import math
from collections.abc import Sequence

from marsjax.core.agents.baselines import (
    Failure,
    as_numbers,
    episode_reward,
    standardised,
    turn_advantages,
)
from marsjax.core.agents.turns import Turn, own_turns


@dataclasses.dataclass(frozen=True, kw_only=True)
class Group:
    """Turns of one role whose rewards are compared with each other, as GRPO does.

    Make one with `score`, `score_episodes` or `score_turns`. A turn's advantage also goes to its
    role's earlier turns in the same conversation, back to the last one that is in a group.
    """

    turns: tuple[Turn, ...]
    rewards: tuple[float | None, ...]
    advantages: tuple[float, ...]
    unparsed: tuple[bool, ...]
    correct: tuple[bool | None, ...] = ()
    label: bool | None = None
    masked: tuple[bool, ...] = ()
    """Whether each turn is left out of the loss, although it counts in the statistics."""
    baseline: tuple[float, ...] = dataclasses.field(default=(), repr=False, compare=False)
    """The rewards that were compared with each other, each once, which `select` leaves unchanged.

    It is empty if a system computed the advantages itself, and `--advantage` then has no effect.
    """
    left_out: tuple[tuple[Turn, float | None], ...] = dataclasses.field(
        default=(), repr=False, compare=False
    )
    """The turns that `select` did not take, with their rewards, for the logs."""
    trained_turns: tuple[tuple[Turn, ...], ...] = dataclasses.field(
        default=(), repr=False, compare=False
    )
    """The turns of each one's conversation that get its advantage. Emitting sets this."""
    episodes: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    """The index of each turn's episode, if it has one. Its `rewards` are then its episode's."""
    turn_rewards: tuple[float | None, ...] = dataclasses.field(default=(), repr=False)
    """What each turn earned by itself, in a group from `score_turns`."""
    deviation: float | None = dataclasses.field(default=None, repr=False, compare=False)
    """What the advantages were divided by, where that is not the deviation of `baseline`."""

    @classmethod
    def score(
        cls,
        turns: Sequence[Turn],
        rewards: Sequence[float | None],
        *,
        unparsed: Sequence[bool] | None = None,
        correct: Sequence[bool | None] | None = None,
        label: bool | None = None,
        grades: Sequence[float | None] | None = None,
    ) -> "Group":
        """Returns a group with advantages of (reward - mean) / population standard deviation.

        A reward of None, as after an outage, leaves its turn out of the statistics and the loss.
        A reward of `Group.failure()` becomes the group's least.
        `unparsed` marks turns for the logs only; by default, those that ended with no text.
        `correct` says which turns are right, where that is not the same as a reward of 1 or more.
        `label` is the truth that a judging role was asked for. In each update, that role's groups
        labelled True weigh as much as those labelled False, however few they are.
        `grades` are the turns' scores before any bonus or penalty. If they are all equal and no
        turn failed, the group trains nothing. By default that holds if all turns are `correct`.
        """
        if unparsed is None:
            unparsed = list(map(_is_empty, turns))
        if not turns or not len(turns) == len(rewards) == len(unparsed):
            raise ValueError(
                f"a group needs a reward for each turn: {len(rewards)} for {len(turns)}"
            )
        correct = [] if correct is None else list(correct)
        if correct and len(correct) != len(turns):
            raise ValueError(
                f"correct needs a value for each turn: {len(correct)} for {len(turns)}"
            )
        if grades is not None and len(grades) != len(turns):
            raise ValueError(f"grades needs a value for each turn: {len(grades)} for {len(turns)}")
        _require_one_role(turns)
        values = as_numbers(rewards)
        differ_only_in_shaping = _have_one_outcome(rewards, correct, grades)
        return cls(
            turns=tuple(turns),
            rewards=values,
            advantages=(0.0,) * len(turns) if differ_only_in_shaping else standardised(values),
            unparsed=tuple(unparsed),
            correct=tuple(None if each is None else bool(each) for each in correct),
            label=None if label is None else bool(label),
            masked=tuple(isinstance(each, Failure) and each.masked for each in rewards),
            baseline=tuple(value for value in values if value is not None),
        )

    @classmethod
    def score_episodes(
        cls,
        episodes: Sequence[Sequence[Turn]],
        rewards: Sequence[float | None],
        *,
        correct: Sequence[bool | None] | None = None,
    ) -> "Group":
        """Returns a group that compares whole episodes, each of which has one reward.

        An episode lists one role's turns, from any number of conversations, and they all get its
        advantage. It counts once however many they are, and not at all if there are none. Of a
        conversation, the last turn is enough. `rewards` and `correct` are as in `score`.
        """
        return cls._of_episodes(list(map(_conversation_ends, episodes)), rewards, correct)

    @classmethod
    def score_turns(
        cls,
        episodes: Sequence[Sequence[Turn]],
        rewards: Sequence[Sequence[float | None]],
        *,
        discount: float = 1.0,
        correct: Sequence[bool | None] | None = None,
    ) -> "Group":
        """Returns a group of episodes in which each turn has its own reward and advantage.

        An episode lists one role's turns in order. A turn's return is its reward plus `discount`
        times the next turn's return, and is compared with the returns at the same place in the
        other episodes. A `failure` makes every turn of its episode fail, with the negative rewards
        from that turn on added to it. Otherwise a None leaves its episode out. `correct` says
        which episodes are right, for the logs.
        """
        lengths, given = list(map(len, episodes)), list(map(len, rewards))
        if lengths != given:
            raise ValueError(f"each turn needs a reward: episodes of {lengths} turns have {given}")
        if not 0 <= discount <= 1:
            raise ValueError(f"discount must be from 0 to 1, not {discount}")
        group = cls._of_episodes(episodes, list(map(episode_reward, rewards)), correct)
        advantages, deviation = turn_advantages([own for own in rewards if len(own)], discount)
        return dataclasses.replace(
            group,
            advantages=tuple(each for own in advantages for each in own),
            turn_rewards=tuple(None if r is None else float(r) for own in rewards for r in own),
            deviation=deviation,
        )

    def with_advantages(self, advantages: Sequence[float]) -> "Group":
        """Returns the group with your own advantage for each of its `turns`.

        They are trained as they are, whatever `--advantage` says. The rewards then serve only the
        logs, except that a turn whose reward is None stays untrained.
        """
        values = [float(each) for each in advantages]
        if len(values) != len(self.turns) or not all(map(math.isfinite, values)):
            raise ValueError(f"{len(self.turns)} turns need as many finite advantages: {values}")
        pairs = zip(values, self.rewards, strict=True)
        own = tuple(0.0 if reward is None else value for value, reward in pairs)
        return dataclasses.replace(self, advantages=own, baseline=(), deviation=None)

    def select(self, indices: Sequence[int]) -> "Group":
        """Returns a group of the turns at `indices`, repeats allowed.

        They keep the advantages that they had in the whole group. The others are only logged.
        """
        if not len(indices):
            raise ValueError("a group needs at least one member")
        others = sorted(set(range(len(self.turns))) - {i % len(self.turns) for i in indices})
        return Group(
            turns=tuple(self.turns[i] for i in indices),
            rewards=tuple(self.rewards[i] for i in indices),
            advantages=tuple(self.advantages[i] for i in indices),
            unparsed=tuple(self.unparsed[i] for i in indices),
            correct=tuple(self.correct[i] for i in indices if self.correct),
            label=self.label,
            masked=tuple(self.masked[i] for i in indices if self.masked),
            baseline=self.baseline,
            left_out=(*self.left_out, *((self.turns[i], self.rewards[i]) for i in others)),
            episodes=tuple(self.episodes[i] for i in indices if self.episodes),
            turn_rewards=tuple(self.turn_rewards[i] for i in indices if self.turn_rewards),
            deviation=self.deviation,
        )

    @staticmethod
    def failure(at_most: float = 0.0, *, masked: bool = False) -> float:
        """Returns the reward of a turn that failed through the model's own fault.

        It equals `at_most`, and `score` lowers it where needed, so that on any scale a failure
        earns no more than a turn that finished. A `masked` one carries no loss.
        """
        failure = Failure(at_most)
        failure.masked = masked
        return failure

    @staticmethod
    def is_failure(reward: float | None) -> bool:
        """Returns whether a grade or a reward came from `failure`."""
        return isinstance(reward, Failure)

    @staticmethod
    def is_right(reward: float | None) -> bool:
        """Returns whether a grade or a reward counts as right, which it does at 1 or more."""
        return reward is not None and reward >= 1

    @property
    def right(self) -> tuple[bool, ...]:
        """Whether each turn is right: as `correct` says or, where it does not, by the reward."""
        correct = self.correct or [None] * len(self.turns)
        return tuple(
            self.is_right(reward) if given is None else given
            for reward, given in zip(self.rewards, correct, strict=True)
        )

    @property
    def task_id(self) -> int:
        """The id of the task that sampled these turns."""
        task_id, _ = self.turns[0].request.key
        return task_id

    @property
    def role(self) -> str:
        """The name of the role that wrote these turns."""
        return self.turns[0].role

    @property
    def flat(self) -> bool:
        """Whether no turn did better than another, so that the group trains nothing."""
        return not any(self.advantages)

    @classmethod
    def _of_episodes(
        cls,
        episodes: Sequence[Sequence[Turn]],
        rewards: Sequence[float | None],
        correct: Sequence[bool | None] | None,
    ) -> "Group":
        """Returns a group of all these turns, each with its episode's reward and advantage."""
        for name, values in (("rewards", rewards), ("correct", correct)):
            if values is not None and len(values) != len(episodes):
                raise ValueError(
                    f"{name} needs a value for each episode: {len(values)} for {len(episodes)}"
                )
        turns = tuple(turn for episode in episodes for turn in episode)
        if not turns:
            raise ValueError("a group needs an episode with at least one turn")
        _require_one_role(turns)
        played = [index for index, episode in enumerate(episodes) if episode]
        own_rewards = [rewards[index] for index in played]
        scored = cls.score(
            [episodes[index][0] for index in played],
            own_rewards,
            correct=None if correct is None else [correct[index] for index in played],
            grades=own_rewards,  # so that right episodes with different rewards still train
        )
        places = [place for place, index in enumerate(played) for _ in episodes[index]]
        return dataclasses.replace(
            scored.select(places),
            turns=turns,
            unparsed=tuple(map(_is_empty, turns)),
            episodes=tuple(played[place] for place in places),
        )


def _is_empty(turn: Turn) -> bool:
    return not turn.truncated and not turn.text


def _require_one_role(turns: Sequence[Turn]) -> None:
    roles = {turn.role for turn in turns}
    if len(roles) > 1:
        raise ValueError(f"a group's turns must have one role, not {sorted(roles)}")


def _conversation_ends(episode: Sequence[Turn]) -> list[Turn]:
    """Returns an episode's turns, without those that will be trained as part of the next one.

    A turn that two others continue stays, or each of them would train it.
    """
    turns = list(dict.fromkeys(episode))
    continuations = collections.Counter(each for turn in turns for each in own_turns(turn)[-2:-1])
    return [turn for turn in turns if continuations[turn] != 1]


def _have_one_outcome(
    rewards: Sequence[float | None],
    correct: Sequence[bool | None],
    grades: Sequence[float | None] | None,
) -> bool:
    """Returns whether the scored turns are known to have done equally well, shaping aside.

    Without grades, wrong turns may differ in partial credit, so only right ones are known to.
    """
    scored = [index for index, reward in enumerate(rewards) if reward is not None]
    if any(map(Group.is_failure, rewards)):
        return False
    if grades is not None:
        known = [grades[index] for index in scored]
        return None not in known and len(set(known)) == 1
    return bool(correct) and all(correct[index] for index in scored)
