"""An agent with a tool, written with the OpenAI Agents SDK (`pip install openai-agents`)."""

import agents
import openai

import marsjax

agents.set_tracing_disabled(True)  # or the SDK would send each run's trace to OpenAI
CLIENT = openai.AsyncOpenAI(api_key="unused")


@agents.function_tool(strict_mode=False)  # so the form of a call is learnt, and not enforced
def add(a: int, b: int) -> int:
    """Adds two whole numbers."""
    return a + b


async def calculate(task: marsjax.Task, urls: dict[str, str]) -> float:
    """Rewards the right answer."""
    client = CLIENT.with_options(base_url=urls["agent"])
    calculator = agents.Agent(
        name="Calculator",
        instructions="Call add, and then give the sum.",
        tools=[add],
        model=agents.OpenAIResponsesModel("any", client),
    )
    # Taking too many turns raises an error, and so earns the least reward.
    result = await agents.Runner.run(calculator, task.question, max_turns=3)
    return marsjax.grade_math(result.final_output, task.answers)
