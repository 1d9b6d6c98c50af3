"""What the OpenAI-compatible endpoint adds to an update.

    python benchmarks/endpoint.py [--model=...]

A two-role agent on the real client trains beside a system that makes the same requests through
`ctx`. They have the same seeds and a learning rate of 0, so they sample and train the same tokens.
Then many agents call a scripted sampler, which shows what their worker processes cost.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import io
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import openai
import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import marsjax
from marsjax.devices import environment
from marsjax.testing import play

ROLES, TASKS, GROUP_SIZE = ("solver", "verifier"), 2, 8
REPLY_TOKENS = 16
MANY_AGENTS = 256
CLIENT = openai.OpenAI(api_key="unused")


def ask(base_url: str, prompt: str) -> str:
    """Returns the model's reply to one prompt."""
    completions = CLIENT.with_options(base_url=base_url).chat.completions
    reply = completions.create(model="any", messages=[{"role": "user", "content": prompt}])
    return reply.choices[0].message.content or ""


def check_prompt(task: marsjax.Task, solution: str) -> str:
    """Returns the Verifier's prompt."""
    return f"{task.question}\n{solution}\nIs that right?"


def reward(reply: str) -> int:
    """Returns a reward that differs within nearly every group, so that all of them train."""
    return sum(reply.encode()) % 5


def agent(task: marsjax.Task, urls: dict[str, str]) -> dict[str, int]:
    """Solves and checks, through the endpoint."""
    solution = ask(urls["solver"], task.question)
    report = ask(urls["verifier"], check_prompt(task, solution))
    return {"solver": reward(solution), "verifier": reward(report)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Direct(marsjax.Agent):
    """The same rollouts, with no client and no server."""

    def prepare(self) -> None:
        """Starts no workers."""

    async def rollout(self, ctx: marsjax.Context, task: marsjax.Task) -> None:
        """Emits the groups that the agent would."""
        pairs = await asyncio.gather(*(self._pair(ctx, task, i) for i in range(self.group_size)))
        for turns in zip(*pairs, strict=True):
            ctx.emit(marsjax.Group.score(turns, [reward(turn.text) for turn in turns]))

    async def _pair(self, ctx: marsjax.Context, task: marsjax.Task, index: int) -> list[Any]:
        turns, prompt = [], task.question
        for call, role in enumerate(self.declare_roles(), 1):
            messages = [{"role": "user", "content": prompt}]
            seed = ctx.seed(f"rollout {index}/{call}")
            turns += await ctx.generate(role, messages, n=1, opening="", tools=(), seed=seed)
            prompt = check_prompt(task, turns[-1].text)
        return turns


def updates(system: type[marsjax.Agent], model: str, steps: int) -> list[dict[str, Any]]:
    """Returns the rows of metrics of a run, after a first update in which the workers start."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        result = marsjax.train(
            folder,
            system=system(agent=agent, roles=ROLES, group_size=GROUP_SIZE),
            model=model,
            train_data="arithmetic",
            steps=steps + 1,
            learning_rate=0,
            role_max_prompt_tokens=256,
            role_max_tokens=REPLY_TOKENS,
            synchronous=True,
            max_open_tasks=TASKS,
            slots=TASKS * GROUP_SIZE,
            decode_steps=8,
            row_lengths=[512],
            remat=False,
        )
    return list(result["metrics"])[1:]


def seconds(rows: list[dict[str, Any]]) -> float:
    """Returns the mean time of an update with its rollouts."""
    return statistics.fmean(row["seconds/rollout"] + row["seconds/update"] for row in rows)


def idle_seconds(rows: list[dict[str, Any]]) -> float:
    """Returns the mean time of an update's rollouts in which the devices had nothing to do."""
    return statistics.fmean(
        row["seconds/rollout"] - row["seconds/prefill"] - row["seconds/decode"] for row in rows
    )


def measure_workers() -> None:
    """Prints how long many workers take to start, their calls a second, and their memory."""
    before = set(psutil.Process().children(recursive=True))
    system = marsjax.Agent(agent=agent, roles=ROLES, group_size=MANY_AGENTS)
    times = []
    for _ in range(6):
        started = time.monotonic()
        play(system.rollout, marsjax.Task("1+1", ()), lambda role, prompt, index: "2")
        times.append(time.monotonic() - started)
    usual = statistics.median(times[1:])
    workers = set(psutil.Process().children(recursive=True)) - before
    memory = [worker.memory_full_info() for worker in workers]
    own = statistics.median(each.uss for each in memory) / 1e6
    whole = statistics.median(each.rss for each in memory) / 1e6
    print(
        f"{MANY_AGENTS} workers start in {times[0] - usual:.1f} s, and make "
        f"{MANY_AGENTS * len(ROLES) / usual:.0f} calls a second. "
        f"Each has {own:.0f} MB of its own, and shares {whole - own:.0f} MB."
    )


def main() -> None:
    """Prints each round's times, and the medians of their differences."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=1, help="Updates in each run.")
    parser.add_argument("--rounds", type=int, default=10, help="Timed runs of each kind.")
    arguments = parser.parse_args()
    environment.restart_with_tuned_malloc()

    systems, rounds = [Direct, marsjax.Agent], []
    updates(marsjax.Agent, arguments.model, arguments.steps)  # which compiles
    for _ in range(arguments.rounds):
        systems.reverse()  # so that neither always runs second
        rows = {system: updates(system, arguments.model, arguments.steps) for system in systems}
        rounds.append((rows[Direct], rows[marsjax.Agent]))
        for name, each in zip(("direct", "endpoint"), rounds[-1], strict=True):
            tokens = sum(row["decoded_tokens"] for row in each)
            print(f"{name} {seconds(each):.2f} s, {tokens} tokens", end="   ")
        print(flush=True)
    whole = statistics.median(seconds(direct) for direct, _ in rounds)
    print(f"An update makes {TASKS * GROUP_SIZE * len(ROLES)} calls, and takes {whole:.2f} s.")
    for name, measure in (("its time", seconds), ("the devices' idle time", idle_seconds)):
        extras = [measure(served) - measure(direct) for direct, served in rounds]
        extra, spread = statistics.median(extras), f"{min(extras):+.2f} to {max(extras):+.2f}"
        print(f"The endpoint adds {extra:.2f} s to {name} ({spread}): {extra / whole:.1%}")
    measure_workers()
    print(f"logprob_gap {max(row['logprob_gap'] for _, rows in rounds for row in rows):.0e}")


if __name__ == "__main__":
    main()
