"""An agent that plays an environment of the `verifiers` library, and earns its rubric's reward.

    pip install "verifiers[rg]<0.4"
    python examples/agents/verifiers_env.py data/sums
    marsjax train --system=agent --agent=examples/agents/verifiers_env.py:play --model=... \\
      --train_data=data/sums/train.jsonl --eval_data=data/sums/test.jsonl
"""

import json
import sys
from pathlib import Path

import openai
import verifiers as vf
from verifiers.envs.integrations.reasoninggym_env import ReasoningGymEnv
from verifiers.utils.error_utils import error_from_data

import marsjax

SUMS = {"min_terms": 2, "max_terms": 3, "min_digits": 1, "max_digits": 1}
# This one comes with the library. For one that you have installed, use vf.load_environment(name).
ENVIRONMENT = ReasoningGymEnv(
    [{"name": "chain_sum", "weight": 1, "config": SUMS}],
    system_prompt="Reply with the number alone.",
    parser=vf.Parser(),
)
CLIENT = openai.AsyncOpenAI(api_key="unused")


async def play(task: marsjax.Task, urls: dict[str, str]) -> float:
    """Runs one rollout of the environment, on the row of its data that the task holds."""
    client = vf.OpenAIChatCompletionsClient(CLIENT.with_options(base_url=urls["agent"]))
    output = await ENVIRONMENT.run_rollout(task.columns["row"], client, "any", sampling_args={})
    # The library catches its own errors. Raised again, they are shown and counted.
    if output["error"]:
        error = error_from_data(output["error"])
        raise marsjax.Outage(error) if isinstance(error, vf.InfraError) else error
    return output["reward"]


def write_tasks(folder: Path) -> None:
    """Writes the environment's rows as task files, each with its last message as the question."""
    folder.mkdir(parents=True, exist_ok=True)
    splits = {"train": ENVIRONMENT.get_dataset(), "test": ENVIRONMENT.get_eval_dataset()}
    for name, rows in splits.items():
        tasks = [{"question": row["prompt"][-1]["content"], "row": row} for row in rows]
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(task)}\n" for task in tasks))


if __name__ == "__main__":
    write_tasks(Path(sys.argv[1]))
