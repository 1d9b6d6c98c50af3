"""A LangGraph agent (`pip install langchain langchain-openai`), with a typed result."""

import langsmith
import pydantic
from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from langchain.messages import HumanMessage

import marsjax

langsmith.configure(enabled=False)  # whatever the environment says, no trace goes to LangSmith


class Sum(pydantic.BaseModel):
    total: int = pydantic.Field(description="The sum that was asked for.")


def add(a: int, b: int) -> int:
    """Adds two whole numbers."""
    return a + b


def solve(question: str, base_url: str) -> Sum:
    """Returns the agent's answer to a question."""
    model = init_chat_model("openai:gpt-5.2", base_url=base_url, api_key="unused")
    graph = create_agent(model, [add], system_prompt="Use add for sums.", response_format=Sum)
    state = graph.invoke({"messages": [HumanMessage(question)]}, {"recursion_limit": 6})
    return state["structured_response"]


def agent(task: marsjax.Task, urls: dict[str, str]) -> float:
    """Rewards the right sum."""
    result = solve(task.question, urls["agent"])
    return float(str(result.total) in task.answers)
