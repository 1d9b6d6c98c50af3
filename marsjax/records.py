"""The records that cross between the host side and the device side. No JAX."""

import base64
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import Float, Int, UInt8

RequestKey = tuple[int, int]
"""A task's serial number, then the request's number within it. Lower keys are served first."""


@dataclasses.dataclass(frozen=True)
class Task:
    """A question, its accepted answers, and the other columns of its row."""

    question: str
    answers: tuple[str, ...]
    columns: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)


@dataclasses.dataclass(frozen=True)
class Request:
    """Asks for `n` replies to one prompt."""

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
    routes: list[str] = dataclasses.field(default_factory=list)
    """If they are recorded, the experts that predicted each token, by `encode_routes`."""


def encode_routes(routes: UInt8[np.ndarray, "width"]) -> str:
    return base64.b64encode(routes.tobytes()).decode()


def decode_routes(encoded: Sequence[str]) -> UInt8[np.ndarray, "tokens width"]:
    joined = b"".join(map(base64.b64decode, encoded))
    return np.frombuffer(joined, np.uint8).reshape(len(encoded), -1)


@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """A whole conversation as the learner sees it. Only `tokens[sampled]` carry loss."""

    role: str
    tokens: Int[np.ndarray, "length"]
    sampled: Int[np.ndarray, "sampled"]
    logprobs: Float[np.ndarray, "sampled"]
    versions: Int[np.ndarray, "sampled"]
    temperatures: Float[np.ndarray, "sampled"]
    reward: float
    advantage: float
    routes: tuple[str, ...] = ()
    """For each sampled token, or for none."""

    def to_json(self) -> dict[str, Any]:
        return {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in vars(self).items()}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Sample":
        fields: dict[str, Any] = {
            k: np.array(v) if isinstance(v, list) else v for k, v in saved.items() if k != "routes"
        }
        return cls(**fields, routes=tuple(saved["routes"]))
