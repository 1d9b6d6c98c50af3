"""The records that cross between the host side and the device side. No JAX."""

import array
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int

from marsjax.core.masks import FORCED, Mask
from marsjax.core.matcher import Grammar
from marsjax.core.routes import RouteBlock, Routes

RequestKey = tuple[int, int]
"""A task id, and a request id within that task. Lower keys are served first."""

Ints: TypeAlias = "array.array[int]"
"""Token ids, versions or pages, at four bytes each. In a list they would take forty."""


Finish = Literal["end", "stop", "length"]
"""Why a reply ended: an end token, a stop string, or being cut off, as `max_tokens` does."""


def ints(values: Iterable[int] = ()) -> Ints:
    """Returns a new array of these values."""
    return array.array("i", values)


@dataclasses.dataclass(frozen=True)
class Task:
    """A question, its accepted answers, and the other columns of its row."""

    question: str
    answers: tuple[str, ...]
    columns: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    system: str = dataclasses.field(default="", kw_only=True)
    """The row's own system message, if that is kept."""

    def copy(self) -> "Task":
        """Returns a task whose columns can be changed without changing these."""
        columns = {name: _copy_of(value) for name, value in self.columns.items()}
        return dataclasses.replace(self, columns=columns)


def _copy_of(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except TypeError:  # a task made in Python may hold a connection or a lock, which is to share
        return value


class Thinking(NamedTuple):
    """How to tell a reply's thinking, in which no stop string counts, from its text."""

    close_tag: str
    text_after: Callable[[Sequence[int]], str | None]
    """From a reply's tokens to its text so far, or to None while it is still thinking."""


@dataclasses.dataclass(frozen=True)
class Request:
    """A request to the sampler for `n` replies to one prompt."""

    key: RequestKey
    role: str
    prompt: Ints
    n: int
    seed: int
    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop: tuple[str, ...] = ()
    thinking: Thinking | None = dataclasses.field(default=None, compare=False)
    grammar: Grammar | None = dataclasses.field(default=None, compare=False)
    """What each reply must follow, if it is a structured one."""


@dataclasses.dataclass
class Reply:
    """Sampled tokens, each with its log-prob and the version of the weights that drew it.

    While it is being sampled, its other fields may be one chunk behind its tokens.
    """

    tokens: Ints = dataclasses.field(default_factory=ints)
    logprobs: "array.array[float]" = dataclasses.field(default_factory=lambda: array.array("f"))
    versions: Ints = dataclasses.field(default_factory=ints)
    finish: Finish | None = None
    """None while it is still being sampled."""
    routes: Routes = dataclasses.field(default_factory=Routes)
    """Empty unless they are recorded, and again once the reply has gone into a group."""
    masks: list[Mask] = dataclasses.field(default_factory=list)
    """The mask under which each token was drawn. It is empty for a reply with no grammar."""

    @classmethod
    def unsampled(cls, tokens: Iterable[int], finish: Finish | None = None) -> "Reply":
        """Returns a reply that the policy did not draw, with log-probs and versions of 0."""
        tokens = ints(tokens)
        return cls(tokens, array.array("f", [0]) * len(tokens), ints([0]) * len(tokens), finish)

    def copy(self) -> "Reply":
        """Returns a copy that is unaffected when this reply grows or drops its routes."""
        routes = Routes(self.routes.blocks())
        if self.finish:
            return dataclasses.replace(self, routes=routes)
        columns = self.tokens[:], self.logprobs[:], self.versions[:]
        return Reply(*columns, finish=None, routes=routes, masks=self.masks[:])


@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """A whole conversation as the learner sees it. Only `tokens[sampled]` carry loss."""

    role: str
    tokens: Int[np.ndarray, "length"]
    sampled: Int[np.ndarray, "sampled"]
    """The indices in `tokens` of those that were sampled. They serve as the loss mask."""
    logprobs: Float[np.ndarray, "sampled"]
    versions: Int[np.ndarray, "sampled"]
    temperatures: Float[np.ndarray, "sampled"]
    reward: float
    advantage: float
    routes: tuple[RouteBlock, ...] = ()
    """The sampled tokens' experts, in order. Empty if none are known."""
    correct: bool = False
    """Whether its group counts it as right. Only a right sample's mastered tokens are masked."""
    adapter: int = 0
    """The index of the adapter that it trains. The learner sets it from the role."""
    masks: tuple[Mask, ...] = ()
    """The mask under which each sampled token was drawn. Empty if all were free."""

    @functools.cached_property
    def chosen(self) -> Bool[np.ndarray, "sampled"]:
        """Whether each sampled token was the policy's choice. One that was forced has no loss."""
        if not self.masks:
            return np.ones(len(self.sampled), bool)
        return np.array([mask != FORCED for mask in self.masks])
