"""`evaluate --demonstrate`: training rollouts whose rewarded turns become a warm-start file."""

import collections
import json
from collections.abc import Iterator, Sequence
from typing import Any

from marsjax.core.agents.context import Context
from marsjax.core.agents.system import System
from marsjax.core.records import Task
from marsjax.store.evaluation_folder import EvaluationFolder, SampleToRun

_LEAST_SHARE_OF_A_LABEL = 0.2


async def roll_out(system: System, ctx: Context, task: Task) -> dict[str, float | str | None]:
    """Runs a task as training would, so that every role's turns are rewarded and recorded."""
    await system.rollout(ctx, task)
    return {"rolled_out": 1.0}


def rewarded_chats(
    folder: EvaluationFolder, samples: Sequence[SampleToRun]
) -> Iterator[dict[str, Any]]:
    """Yields each distinct rewarded turn of these samples, as a row of a warm-start file.

    The order is fixed, since a warm start resumes only with the same file.
    """
    by_sample = {}
    for key, events in folder.events({sample.key for sample in samples}):
        chats = [each["chat"] for each in events if each["kind"] == "rewarded"]
        by_sample[key] = _longest_chats(chats)
    in_order = (chat for key in sorted(by_sample) for chat in sorted(by_sample[key]))
    yield from map(json.loads, dict.fromkeys(in_order))


def _longest_chats(chats: Sequence[dict[str, Any]]) -> list[str]:
    """Returns the chats as JSON, without those that another one goes on with, and so teaches."""
    texts: list[str] = []
    continued: set[str] = set()
    for chat in sorted(chats, key=lambda chat: -len(chat["messages"])):
        if (text := json.dumps(chat)) not in continued:
            texts.append(text)
            messages = chat["messages"]
            for end in range(1, len(messages)):
                if messages[end - 1]["role"] == "assistant":
                    continued.add(json.dumps(chat | {"messages": messages[:end]}))
    return texts


def label_warnings(chats: Sequence[dict[str, Any]]) -> list[str]:
    """Returns a warning for each judging role whose demonstrations nearly all have one label."""
    counts = collections.Counter((chat["role"], chat["label"]) for chat in chats if "label" in chat)
    warnings = []
    for role in sorted({role for role, _ in counts}):
        true, false = counts[role, True], counts[role, False]
        if min(true, false) < _LEAST_SHARE_OF_A_LABEL * (true + false):
            warnings.append(
                f"the {role}'s demonstrations have {true:,} with a label of true and {false:,} of "
                "false, which may teach it to give one verdict always"
            )
    return warnings
