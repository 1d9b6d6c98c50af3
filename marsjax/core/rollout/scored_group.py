"""A group with its rewards, as it waits in the queue for an update."""

import collections
import dataclasses
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from marsjax.core.agents.chat import Chat
from marsjax.core.agents.groups import Group
from marsjax.core.agents.samples import to_sample, with_loss_on
from marsjax.core.agents.turns import Turn, TurnRecord, own_turns
from marsjax.core.records import Ints, Sample


@dataclasses.dataclass(frozen=True)
class ScoredGroup:
    """An emitted group as plain data, which no longer refers to the task's coroutines."""

    task_id: int
    role: str
    question: str
    prompts: tuple[str, ...]
    replies: tuple[TurnRecord, ...]
    samples: tuple[Sample, ...]
    """What the learner trains on. It is empty for a flat group or an untrained role."""
    label: bool | None = None
    baseline: tuple[float, ...] = ()
    """The rewards that were compared, each once. Only `--advantage=batch` keeps them."""
    answers: tuple[str, ...] | None = None
    """The task's references, if they are known."""
    left_out: tuple[TurnRecord, ...] = ()
    """The turns that the system scored and did not select, with their rewards."""
    deviation: float | None = None
    """The deviation of what was compared, where that is not `baseline` but the turns' returns."""

    @classmethod
    def of(
        cls,
        group: Group,
        question: str,
        chat: Chat,
        trained: bool,
        answers: tuple[str, ...] | None = None,
    ) -> "ScoredGroup":
        """Returns an emitted group as plain data. `trained` says whether its role trains."""
        prompts: list[Ints] = []
        replies, samples, right = [], [], group.right
        members = set(group.turns)
        for index, turn in enumerate(group.turns):
            reward, advantage = group.rewards[index], group.advantages[index]
            conversation = turn.conversation
            follows, earlier, prompt = _since_last_member(turn, members)
            if prompt not in prompts:
                prompts.append(prompt)
            record = turn.record() | {
                "prompt": prompts.index(prompt),
                "earlier": [each.record() for each in earlier],
                "unparsed": bool(group.unparsed[index]),
                "reward": reward,
                "advantage": advantage,
                "versions": [conversation[0].reply.versions[0], turn.reply.versions[-1]],
            }
            if follows:
                record["follows"] = follows.id
            if group.episodes:
                record["episode"] = group.episodes[index]
            if group.turn_rewards:
                record["turn_reward"] = group.turn_rewards[index]
            if group.correct and group.correct[index] is not None:
                record["correct"] = right[index]
            turns = group.trained_turns[index] if group.trained_turns else own_turns(turn)
            is_masked = not turns or bool(group.masked and group.masked[index])
            if is_masked:
                record["masked"] = True
            replies.append(record)
            if trained and not (group.flat or is_masked) and reward is not None:
                sample = to_sample(turn, reward, advantage, right[index], turns)
                if sample.chosen.any():  # a grammar may have forced every token
                    samples.append(sample)
        return cls(
            task_id=group.task_id,
            role=group.role,
            question=question,
            prompts=tuple(chat.decode(prompt) for prompt in prompts),
            replies=tuple(replies),
            samples=tuple(samples),
            label=group.label,
            baseline=group.baseline,
            deviation=group.deviation if group.baseline else None,
            answers=answers,
            left_out=tuple(turn.record() | {"reward": reward} for turn, reward in group.left_out),
        )

    @classmethod
    def from_row(cls, row: Mapping[str, Any], samples: Sequence[Sample]) -> "ScoredGroup":
        """Returns the group whose `row` this is, given its training samples."""
        return cls(
            task_id=row["task"],
            role=row["role"],
            question=row["question"],
            prompts=tuple(row["prompts"]),
            replies=tuple(row["replies"]),
            samples=tuple(samples),
            label=row.get("label"),
            baseline=tuple(row.get("baseline", ())),
            deviation=row.get("deviation"),
            answers=tuple(row["answers"]) if "answers" in row else None,
            left_out=tuple(row.get("left_out", ())),
        )

    def row(self) -> dict[str, Any]:
        """Returns all but the samples as JSON data, as rollout logs and checkpoints store it."""
        row = {
            "task": self.task_id,
            "role": self.role,
            "question": self.question,
            "answers": None if self.answers is None else list(self.answers),
            "prompts": list(self.prompts),
            "replies": list(self.replies),
            "label": self.label,
            "baseline": list(self.baseline) or None,
            "deviation": self.deviation,
            "left_out": list(self.left_out) or None,
        }
        return {name: value for name, value in row.items() if value is not None}

    @property
    def oldest_version(self) -> int:
        """The policy version of its oldest trained token or, if it trains none, of any token."""
        if self.samples:
            return min(int(sample.versions[0]) for sample in self.samples)
        return min(reply["versions"][0] for reply in self.replies)

    @property
    def flat(self) -> bool:
        """Whether no reply did better than another, so that it gives no gradient."""
        return not any(reply["advantage"] for reply in self.replies)

    def without_stale_tokens(self, oldest_allowed: int) -> tuple["ScoredGroup", int]:
        """Returns the group with no loss on tokens older than a version, and their number."""
        samples, stale_tokens = [], 0
        for sample in self.samples:
            stale = int((sample.versions < oldest_allowed).sum())
            stale_tokens += stale
            if stale == 0:
                samples.append(sample)
            elif sample.chosen[sample.versions >= oldest_allowed].any():
                samples.append(with_loss_on(sample, sample.versions >= oldest_allowed))
        return dataclasses.replace(self, samples=tuple(samples)), stale_tokens


def _since_last_member(
    turn: Turn, members: Collection[Turn]
) -> tuple[Turn | None, list[Turn], Ints]:
    """Returns the last member that a turn continues, and the turns and the prompt since then.

    If each turn logged its whole chat, a group's log would grow with the square of its turns.
    """
    earlier = turn.conversation[:-1]
    for index, member in reversed(list(enumerate(earlier))):
        if member in members:
            start = member.prompt_tokens + len(member.reply.tokens)
            return member, earlier[index + 1 :], turn.request.prompt[start:]
    return None, earlier, turn.request.prompt


def role_metrics(groups: Iterable[ScoredGroup]) -> dict[str, float]:
    """Returns each role's mean reward, length and so on, over trained and untrained groups.

    An episode's outcome counts once, however many turns it has.
    """
    values: dict[str, list[float]] = collections.defaultdict(list)
    for group in groups:
        role = group.role
        values[f"flat/{role}"].append(group.flat)
        outcomes = {each.get("episode", index): each for index, each in enumerate(group.replies)}
        for reply in outcomes.values():
            if reply["reward"] is not None:
                values[f"reward/{role}"].append(reply["reward"])
            if "correct" in reply:
                values[f"correct/{role}"].append(reply["correct"])
            values[f"unscored/{role}"].append(reply["reward"] is None)
        for reply in group.replies:
            values[f"length/{role}"].append(reply["tokens"])
            values[f"truncated/{role}"].append(reply["truncated"])
            values[f"unparsed/{role}"].append(reply["unparsed"])
    return {name: statistics.fmean(values[name]) for name in sorted(values)}
