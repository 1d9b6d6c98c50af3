"""A finished group as plain data: what is logged of it, and what is trained."""

import collections
import dataclasses
import statistics
from collections.abc import Iterable
from typing import Any

from marsjax.agents.chat import Chat
from marsjax.agents.groups import Group
from marsjax.agents.turns import conversation, to_sample, turn_record
from marsjax.records import Sample


@dataclasses.dataclass(frozen=True)
class Finished:
    record: dict[str, Any]
    """A row of the run folder's rollouts."""
    samples: list[Sample]
    """Empty if the group trains nothing."""

    @classmethod
    def of(cls, group: Group, question: str, chat: Chat, trained: bool) -> "Finished":
        members = list(zip(group.turns, group.rewards, group.advantages, strict=True))
        prompts = list(dict.fromkeys(turn._request.prompt for turn in group.turns))
        replies = [
            {
                **turn_record(turn),
                "prompt": prompts.index(turn._request.prompt),
                "earlier": [
                    {"role": each.role, **turn_record(each)} for each in conversation(turn)[:-1]
                ],
                "unparsed": bool(unparsed),
                "reward": reward,
                "advantage": advantage,
                "versions": [conversation(turn)[0]._reply.versions[0], turn._reply.versions[-1]],
            }
            for (turn, reward, advantage), unparsed in zip(members, group.unparsed, strict=True)
        ]
        record = {
            "task": group.turns[0]._request.key[0],
            "role": group.role,
            "question": question,
            "prompts": [chat.decode(prompt) for prompt in prompts],
            "replies": replies,
        }
        if group.flat or not trained:
            return cls(record, [])
        return cls(record, [to_sample(t, r, a) for t, r, a in members if r is not None])

    @property
    def oldest_version(self) -> int:
        return min(reply["versions"][0] for reply in self.record["replies"])

    @property
    def flat_samples(self) -> int:
        """How many scored replies it has if its rewards are all equal, and otherwise 0."""
        replies = self.record["replies"]
        scored = sum(reply["reward"] is not None for reply in replies)
        return 0 if any(reply["advantage"] for reply in replies) else scored


def role_metrics(groups: Iterable[Finished]) -> dict[str, float]:
    """Means by role, over groups that train and groups that do not."""
    values: dict[str, list[float]] = collections.defaultdict(list)
    for group in groups:
        role, replies = group.record["role"], group.record["replies"]
        values[f"flat/{role}"].append(not any(reply["advantage"] for reply in replies))
        for reply in replies:
            if reply["reward"] is not None:
                values[f"reward/{role}"].append(reply["reward"])
            values[f"unscored/{role}"].append(reply["reward"] is None)
            values[f"length/{role}"].append(reply["tokens"])
            values[f"truncated/{role}"].append(reply["truncated"])
            values[f"unparsed/{role}"].append(reply["unparsed"])
    return {name: statistics.fmean(values[name]) for name in sorted(values)}
