"""A request for replies, whichever API it came by, and the error that refuses one."""

import dataclasses
from collections.abc import Sequence
from typing import Any

ChatMessage = dict[str, Any]
"""A message in the form that `plain_message` gives."""


class Refusal(Exception):
    """An error for the client, in the form of OpenAI's."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatRequest:
    """A checked request. A setting that was left out is None."""

    model: str
    messages: list[ChatMessage]
    guidance: str
    """What to add to the system message about the form of the reply, or ""."""
    schema: dict[str, Any] | None
    """The JSON schema of the reply's text."""
    tools: list[dict[str, Any]]
    """The tools that the prompt describes, in the form of chat completions."""
    callable_tools: list[dict[str, Any]]
    """The tools that a reply may call. Only these have their `strict` flags."""
    must_call: bool
    parallel_calls: bool
    n: int = 1
    stop: tuple[str, ...] = ()
    max_tokens: int | None
    sampling: dict[str, Any]
    """Those of `temperature`, `top_p` and `top_k` that the client gave."""
    seed: int | None
    thinking: bool | None
    logprobs: bool
    stream: bool

    # The rest is for errors, which name a field as the client does.
    settings: list[str]
    """The fields that say how a role is to reply, and are not at their defaults."""
    messages_field: str
    schema_field: str

    @property
    def callable_names(self) -> list[str]:
        """The names of the tools that a reply may call."""
        return [tool["function"]["name"] for tool in self.callable_tools]


def bad_field(param: str, problem: str, code: str | None = None) -> Refusal:
    """Returns the refusal of a request for one of its fields."""
    return Refusal(400, f"{param} {problem}", param, code)


def unknown_model(name: str, names: Sequence[str]) -> Refusal:
    """Returns the refusal of a name that is none of several models'."""
    message = (
        f"there is no model {name!r:.60}; choose from {', '.join(names)}, or end the base URL "
        f"with one, as in /{names[-1]}/v1, which answers to any name"
    )
    return Refusal(404, message, "model", "model_not_found")
