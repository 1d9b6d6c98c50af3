"""A DSPy program (`pip install dspy`), with a tool and a typed result."""

import os

import dspy
import pydantic

import marsjax

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "true"  # or DSPy would download a table of prices


class Sum(pydantic.BaseModel):
    total: int = pydantic.Field(description="The sum that was asked for.")


class Adding(dspy.Signature):
    """Use add for sums."""

    question: str = dspy.InputField()
    result: Sum = dspy.OutputField()


def add(a: int, b: int) -> int:
    """Adds two whole numbers."""
    return a + b


def solve(question: str, base_url: str) -> Sum:
    """Returns the program's answer to a question."""
    # The cache ignores the URL, so it would give one rollout's replies to all the others.
    model = dspy.LM("openai/gpt-5.2", api_base=base_url, api_key="unused", cache=False)
    with dspy.context(lm=model):
        return dspy.ReAct(Adding, tools=[add], max_iters=2)(question=question).result


def agent(task: marsjax.Task, urls: dict[str, str]) -> float:
    """Rewards the right sum."""
    result = solve(task.question, urls["agent"])
    return float(str(result.total) in task.answers)
