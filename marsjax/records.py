"""The records that cross between the host side and the device side. No JAX."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import Float, Int, UInt8

RequestKey = tuple[int, int]
"""A task id, and a request id within that task. Lower keys are served first."""


@dataclasses.dataclass(frozen=True)
class Task:
    """A question, its accepted answers, and the other columns of its row."""

    question: str
    answers: tuple[str, ...]
    columns: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    system: str = dataclasses.field(default="", kw_only=True)
    """The row's own system message, if that is kept."""


@dataclasses.dataclass(frozen=True)
class Request:
    """A request to the sampler for `n` replies to one prompt."""

    key: RequestKey
    role: str
    prompt: tuple[int, ...]
    n: int
    seed: int
    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop: tuple[str, ...] = ()


@dataclasses.dataclass
class Reply:
    """Sampled tokens, each with its log-prob and the version of the weights that drew it."""

    tokens: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    versions: list[int] = dataclasses.field(default_factory=list)
    finish: Literal["end", "stop", "length"] | None = None
    """Why it ended: an end token, a stop string or `max_tokens`. None while it goes on."""
    routes: list[bytes] = dataclasses.field(default_factory=list)
    """The experts that predicted each token, if they are recorded."""


def route_array(routes: Sequence[bytes]) -> UInt8[np.ndarray, "tokens width"]:
    """Returns the tokens' recorded routes as an array, with a row for each token."""
    return np.frombuffer(b"".join(routes), np.uint8).reshape(len(routes), -1 if routes else 0)


@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """A whole conversation as the learner sees it. Only `tokens[sampled]` carry loss."""

    role: str
    tokens: Int[np.ndarray, "length"]
    sampled: Int[np.ndarray, "sampled"]
    """The indices in `tokens` of those that the policy sampled. They serve as the loss mask."""
    logprobs: Float[np.ndarray, "sampled"]
    versions: Int[np.ndarray, "sampled"]
    temperatures: Float[np.ndarray, "sampled"]
    reward: float
    advantage: float
    routes: tuple[bytes, ...] = ()
    """The recorded experts of each sampled token; empty if none were recorded."""
    correct: bool | None = None
    """Whether its answer was right. With None, that is whether its reward is 1."""
