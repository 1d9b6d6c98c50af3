"""An agent of the OpenAI Agents SDK (`pip install openai-agents`), with a typed result."""

import agents
import openai
import pydantic

import marsjax

agents.set_tracing_disabled(True)  # or the SDK would send each run's trace to OpenAI
CLIENT = openai.AsyncOpenAI(api_key="unused")


class Sum(pydantic.BaseModel):
    total: int = pydantic.Field(description="The sum that was asked for.")


@agents.function_tool
def add(a: int, b: int) -> int:
    """Adds two whole numbers."""
    return a + b


ADDER = agents.Agent(name="Adder", instructions="Use add for sums.", tools=[add], output_type=Sum)


async def solve(question: str, base_url: str) -> Sum:
    """Returns the agent's answer to a question."""
    provider = agents.OpenAIProvider(openai_client=CLIENT.with_options(base_url=base_url))
    config = agents.RunConfig(model_provider=provider)
    result = await agents.Runner.run(ADDER, question, run_config=config, max_turns=3)
    return result.final_output_as(Sum)


async def agent(task: marsjax.Task, urls: dict[str, str]) -> float:
    """Rewards the right sum."""
    result = await solve(task.question, urls["agent"])
    return float(str(result.total) in task.answers)
