"""An agent of pydantic-ai (`pip install "pydantic-ai-slim[openai]"`), with a typed result."""

import openai
import pydantic
import pydantic_ai
from pydantic_ai.models import infer_model
from pydantic_ai.providers.openai import OpenAIProvider

import marsjax

pydantic_ai.BANNER_ENABLED = False  # the banner looks up the library's latest version
CLIENT = openai.AsyncOpenAI(api_key="unused")


class Sum(pydantic.BaseModel):
    total: int = pydantic.Field(description="The sum that was asked for.")


def add(a: int, b: int) -> int:
    """Adds two whole numbers."""
    return a + b


ADDER = pydantic_ai.Agent(instructions="Use add for sums.", tools=[add], output_type=Sum)


async def solve(question: str, base_url: str) -> Sum:
    """Returns the agent's answer to a question."""
    provider = OpenAIProvider(openai_client=CLIENT.with_options(base_url=base_url))
    model = infer_model("openai:gpt-5.2", lambda _: provider)
    limits = pydantic_ai.UsageLimits(request_limit=3)
    result = await ADDER.run(question, model=model, usage_limits=limits)
    return result.output


async def agent(task: marsjax.Task, urls: dict[str, str]) -> float:
    """Rewards the right sum."""
    result = await solve(task.question, urls["agent"])
    return float(str(result.total) in task.answers)
