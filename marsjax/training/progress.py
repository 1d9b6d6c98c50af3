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


def score_table(name: str, result: Mapping[str, Any]) -> str:
    samples = result["samples"]
    skipped = f" ({result['skipped']} more skipped)" if result["skipped"] else ""
    lines = [f"\n{name}: {result['n']} tasks x {samples}{skipped}, with 95% intervals"]
    if not result["n"]:
        return lines[0]
    columns = {"avg": f"avg@{samples}", "pass": f"pass@{samples}", "majority": f"maj@{samples}"}
    lines.append(f"  {'':12}{''.join(f'{title:22}' for title in columns.values())}tokens a sample")
    for who, row in result["answerers"].items():
        cells = "".join(f"{_share(row[key]) if key in row else '-':22}" for key in columns)
        cost = "-" if row["tokens"] is None else f"{row['tokens']:,.0f}"
        lines.append(f"  {who:12}{cells}{cost}")
    for who, row in result["answerers"].items():
        if (vote := row.get("equal_cost", {"voters": 1}))["voters"] > 1:
            score = _share(vote) if "mean" in vote else f"needs --samples={vote['voters']}"
            lines.append(f"  at the system's cost, a vote of {vote['voters']} x {who}: {score}")
    rest = [f"{key} {value:.3g}" for key, value in result["means"].items() if key != "accuracy"]
    rest += [f"tokens/{role} {count:,.0f}" for role, count in result["tokens"].items()]
    return "\n".join([*lines, *(f"  {', '.join(rest[n : n + 4])}" for n in range(0, len(rest), 4))])


def _share(estimate: Mapping[str, float]) -> str:
    return f"{estimate['mean']:.3f} ({estimate['low']:.3f}-{estimate['high']:.3f})"
