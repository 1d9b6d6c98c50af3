"""The lines that a run prints."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import tqdm

_TROUBLE = ("nonfinite_steps", "outages", "prompts_too_long", "abandoned_tasks")


def say(line: str) -> None:
    with tqdm.external_write_mode():
        print(line, flush=True)


def warn(line: str) -> None:
    with tqdm.external_write_mode():
        print("warning:", line, file=sys.stderr, flush=True)


def resume_line(step: int, snapshot: Mapping[str, Any]) -> str:
    tasks = snapshot["open_tasks"].values()
    pending = [entry["result"] for task in tasks for entry in task["pending"]]
    replies = [reply for result in pending if isinstance(result, list) for reply in result]
    partial = [len(reply.tokens) for reply in replies if reply.tokens and not reply.finish]
    return (
        f"resuming at step {step}, with {len(tasks)} open tasks, {len(snapshot['queue'])} queued "
        f"groups and {len(partial)} partial replies of {sum(partial)} tokens in all"
    )


def update_line(row: Mapping[str, Any], steps: int, roles: Sequence[str]) -> str:
    rewards = [f"{role} {row[name]:.2f}" for role in roles if (name := f"reward/{role}") in row]
    gap = "-" if row["logprob_gap"] is None else f"{row['logprob_gap']:.0e}"
    parts = [
        f"step {row['step']:>{len(str(steps))}}/{steps}",
        f"reward {' '.join(rewards)}",
        f"loss {row['loss']:+.3f} grad {row['grad_norm']:.2f} gap {gap}",
        f"{row['seconds/rollout']:.1f}s rollout + {row['seconds/update']:.1f}s update",
        *(f"{name} {count}" for name, count in row.items() if name.startswith(_TROUBLE) and count),
    ]
    return " | ".join(parts)


def evaluation_line(row: Mapping[str, Any]) -> str:
    scores = [f"{k} {v:.3f}" for k, v in row.items() if k.startswith(("accuracy", "truncated"))]
    skipped = f" ({row['skipped']} more skipped)" if row["skipped"] else ""
    return " | ".join([f"evaluation at step {row['step']}, {row['n']} tasks{skipped}", *scores])
