"""The sequences that the scheduler runs, and the work that it plans for a replica."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping
from typing import NamedTuple

from marsjax.core.matcher import Matcher
from marsjax.core.model.config import Kind
from marsjax.core.records import Ints, Reply, Request, RequestKey, ints
from marsjax.core.sampler.config import WeightSet
from marsjax.core.sampler.pages import prefix_hashes
from marsjax.core.sampler.stops import StopFinder


@dataclasses.dataclass(eq=False)
class Sequence:
    """One reply of a request, and the pages that it holds while it runs."""

    request: Request
    sample_index: int
    """Which of the request's `n` replies this is."""
    reply: Reply
    weight_set: WeightSet = "policy"
    adapter: int = 0
    pages: Ints = dataclasses.field(default_factory=ints)
    window_pages: dict[int, int] = dataclasses.field(default_factory=dict)
    """Its pages in the windowed layers, from its window on, by their place in the sequence."""
    state: int = 0
    """Its own state in the recurrent layers."""
    prompt_states: list[int] = dataclasses.field(default_factory=list)
    """Any kept state of its prompt, which it holds for a next turn or a preemption."""
    stop_finder: StopFinder | None = None
    _matcher: Matcher | None = None
    _page_hashes: list[bytes] = dataclasses.field(default_factory=list)  # of whole pages only

    @functools.cached_property
    def priority(self) -> tuple[RequestKey, int]:
        """The key that orders sequences: the lowest starts first, and is preempted last."""
        return self.request.key, self.sample_index

    @functools.cached_property
    def random_key(self) -> bytes:
        """Its PRNG key, from its seed and sample index alone, so that no batch changes a reply."""
        name = f"{self.request.seed}/{self.sample_index}".encode()
        return hashlib.blake2b(name, digest_size=8).digest()

    @property
    def tokens(self) -> Ints:
        """The prompt and the reply so far."""
        return self.request.prompt + self.reply.tokens

    @property
    def length(self) -> int:
        """How many tokens the prompt and the reply so far have."""
        return len(self.request.prompt) + len(self.reply.tokens)

    @property
    def remaining_tokens(self) -> int:
        """How many more tokens the reply may sample."""
        return self.request.max_tokens - len(self.reply.tokens)

    def caught_up_matcher(self) -> Matcher:
        """Returns the matcher of its request's grammar, once that has taken the reply so far."""
        assert self.request.grammar
        # It is ahead of the reply if a chunk was lost.
        if self._matcher is None or self._matcher.length > len(self.reply.tokens):
            self._matcher = Matcher(self.request.grammar)
        for token in self.reply.tokens[self._matcher.length :]:
            self._matcher.take(token)
        return self._matcher

    @property
    def grammar_failure(self) -> str:
        """Why its grammar could not go on, and has ended it unfinished, or "" if that is not so."""
        return self._matcher.failure if self._matcher else ""

    def cached_hashes(self, page_size: int) -> list[bytes]:
        """Returns the `prefix_hashes` of the tokens that the cache holds: all but the last."""
        known = self._page_hashes
        tokens = self.tokens[len(known) * page_size : -1]
        # Other weights give the same tokens other keys and values, so they are hashed in first.
        before = known[-1] if known else f"{self.weight_set}/{self.adapter}/".encode()
        hashes = known + prefix_hashes(tokens, page_size, before)
        self._page_hashes = hashes[: (self.length - 1) // page_size]
        return hashes


class Prefill(NamedTuple):
    """The tokens `start:end` of a sequence, whose keys, values and states must be computed."""

    sequence: Sequence
    start: int
    end: int
    window_pages: Mapping[int, int] = {}
    """The windowed layers' pages, by place. Those that are missing are needed only for a while."""
    first_state: int = 0
    """The recurrent state that it starts from; 0 is all zeros."""
    last_state: int = 0


class Copy(NamedTuple):
    """A page or a recurrent state to copy, in all the layers of one kind."""

    kind: Kind
    source: int
    destination: int


class Plan(NamedTuple):
    """One replica's work, in the order in which it must run."""

    prefills: list[Prefill]
    copies: list[Copy]
    decodes: list[Sequence]
    """Each slot's sequence. A request's are adjacent, so a kernel can read their prompt once."""
