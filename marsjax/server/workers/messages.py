"""What the trainer, the template and the workers send each other."""

from typing import Any, NamedTuple

from marsjax.core.agents.failures import ErrorReport


class Load(NamedTuple):
    """The trainer's first message: the agent, and what its code expects of the interpreter."""

    agent: bytes
    argv: list[str]
    files: dict[str, str]
    """The files of the user's modules by name, since not all can be found on the path."""
    sources: dict[str, Any]
    """The entries of `linecache` that have no file, such as a notebook's cells."""
    libraries: list[str] | None = None
    """If given, the template imports only these, and each worker loads the agent itself."""


class Loaded(NamedTuple):
    """The template's first message."""

    error: ErrorReport | None = None
    unforkable: str = ""
    """What loading the agent did that a fork cannot share, such as "starts a thread"."""
    libraries: list[str] | None = None


class Run(NamedTuple):
    """Asks for one rollout."""

    key: str
    task: bytes
    urls: dict[str, str]
    seed: int


class Cancel(NamedTuple):
    """Asks to end a rollout's worker, unless the rollout is over."""

    key: str


class FirstCall(NamedTuple):
    """Says that the first rollout has called the model, and so has imported its client."""


class Began(NamedTuple):
    """Says that a worker is about to call the agent."""

    key: str
    pid: int


class Finished(NamedTuple):
    """Says that a rollout is over."""

    key: str
    ended: bytes
    """A pickle of an `Ended`, which only the trainer opens."""
    is_last: bool = False
    """Whether the worker now exits, since the rollout has left something running."""


class Ended(NamedTuple):
    """An agent has returned a result, or has failed with an error."""

    result: Any = None
    error: BaseException | None = None
    is_outage: bool = False
    """Whether the error is the failure of a service."""
