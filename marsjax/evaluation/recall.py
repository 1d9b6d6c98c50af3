"""Answers a request that a sample has made before with the reply that it got then.

A reply depends only on the weights and the request, so it never goes stale. A retry needs the same
reply too: if a grader fails on wrong answers, new replies would give the model several tries.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from marsjax.core.records import Reply, Request, RequestKey
from marsjax.core.rollout.driver import ReplySource
from marsjax.files.digest import digest
from marsjax.store.reply_files import Replies


class RecallingSampler:
    """A `ReplySource` that passes on only the requests to which a task has no reply yet."""

    def __init__(self, sampler: ReplySource) -> None:
        self.version = sampler.version
        self.counts = sampler.counts
        self.known: dict[int, Replies] = {}
        """Each open task's replies, by its id. The caller sets them, and new ones are added."""
        self._sampler = sampler
        self._sampling: dict[RequestKey, str] = {}  # each request's digest
        self._recalled: dict[RequestKey, list[Reply]] = {}

    @property
    def idle(self) -> bool:
        return self._sampler.idle and not self._recalled

    def submit(self, request: Request, partial: list[Reply] | None = None) -> None:
        name = _request_digest(request)
        if replies := self.known[request.key[0]].get(name):
            self._recalled[request.key] = [reply.copy() for reply in replies]
        else:
            self._sampling[request.key] = name
            self._sampler.submit(request, partial)

    def cancel(self, key: RequestKey) -> None:
        self._recalled.pop(key, None)
        self._sampling.pop(key, None)
        self._sampler.cancel(key)

    def dispatch(self, start_new: bool = True) -> Any:
        return self._sampler.dispatch(start_new)

    def is_ready(self, chunk: Any) -> bool:
        return self._sampler.is_ready(chunk)

    def collect(self, chunk: Any) -> dict[RequestKey, list[Reply]]:
        sampled = self._sampler.collect(chunk)
        for key, replies in sampled.items():
            self.known[key[0]][self._sampling.pop(key)] = replies
        recalled, self._recalled = self._recalled, {}
        return recalled | sampled

    def begun(self) -> dict[RequestKey, int]:
        return self._sampler.begun()

    def unfinished(self) -> dict[RequestKey, list[Reply]]:
        return self._sampler.unfinished() | self._recalled


class RecallingEndpoint:
    """An endpoint that is asked each request once.

    Its replies are never stored, since another model may answer under the same name next time.
    """

    def __init__(self, endpoint: Callable[..., Any]) -> None:
        self.func = endpoint  # by which an outage's message names it
        self._replies: dict[str, Any] = {}

    def __call__(self, *request: Any) -> Any:
        name = digest(request)
        if name not in self._replies:
            self._replies[name] = self.func(*request)
        return self._replies[name]


def _request_digest(request: Request) -> str:
    names = [field.name for field in dataclasses.fields(request) if field.compare]
    fields = {name: getattr(request, name) for name in names}
    if request.grammar:
        fields["grammar"] = request.grammar.text
    return digest(fields | {"key": None, "prompt": request.prompt.tolist()})
