"""An agent of smolagents (`pip install "smolagents[openai]"`), with a typed result.

It acts by writing Python, which the library's own interpreter runs. That is no sandbox.
"""

import pydantic
from smolagents import CodeAgent, LogLevel, OpenAIModel, tool

import marsjax


class Sum(pydantic.BaseModel):
    total: int


@tool
def add(a: int, b: int) -> int:
    """Adds two whole numbers.

    Args:
        a: One number.
        b: The other.
    """
    return a + b


def solve(question: str, base_url: str) -> Sum:
    """Returns the agent's answer to a question."""
    model = OpenAIModel("gpt-4o", api_base=base_url, api_key="unused")
    adder = CodeAgent(
        tools=[add],
        model=model,
        instructions='Use add for sums. The final answer is a dict such as {"total": 7}.',
        max_steps=2,
        verbosity_level=LogLevel.OFF,
    )
    return Sum.model_validate(adder.run(question))


def agent(task: marsjax.Task, urls: dict[str, str]) -> float:
    """Rewards the right sum."""
    result = solve(task.question, urls["agent"])
    return float(str(result.total) in task.answers)
