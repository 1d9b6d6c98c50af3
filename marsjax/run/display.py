"""The lines that a run prints."""

from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import tqdm

_TROUBLE = ("nonfinite_steps", "outages", "prompts_too_long", "abandoned_tasks")


def say(line: str) -> None:
    with tqdm.external_write_mode():
        print(line, flush=True)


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
