"""The host's side of generation: it takes requests and returns replies, by continuous batching.

For each chunk of decoding, the scheduler plans which sequences run and on which pages of the KV
cache, `commands.py` lays that plan out as arrays, and the worker runs `programs.py` on them.
"""

import collections
import concurrent.futures
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from marsjax.core.records import Ints, Reply, Request, RequestKey, ints
from marsjax.core.sampler import commands
from marsjax.core.sampler.config import WeightSet
from marsjax.core.sampler.masked import MaskedDecode, MaskingWorker
from marsjax.core.sampler.plans import Plan, Sequence
from marsjax.core.sampler.programs import Decoded
from marsjax.core.sampler.scheduler import Scheduler
from marsjax.core.sampler.stops import StopFinder
from marsjax.errors import is_out_of_memory
from marsjax.files import console

_FETCHER = concurrent.futures.ThreadPoolExecutor(1, "marsjax-fetch")


class SamplingWorker(MaskingWorker, Protocol):
    """The part of `engine/worker.py` that a sampler uses."""

    def prefill(self, command: commands.PrefillCommand, weight_set: WeightSet) -> None: ...
    def copy_pages(self, command: commands.CopyCommand) -> None: ...
    def decode(self, command: commands.DecodeCommand, weight_set: WeightSet) -> Decoded: ...
    def prepare_for_masks(self) -> bool: ...
    def wait(self) -> None: ...
    def make_room(self) -> bool: ...


class Chunk(NamedTuple):
    """A decode call in flight: up to `--decode_steps` tokens for each running sequence."""

    plans: list[Plan]
    started: float
    result: concurrent.futures.Future[tuple[Decoded, float]]
    """The tokens on the host, and the time at which the devices finished."""
    masked: MaskedDecode | None = None
    """What takes its steps, if any of its replies follows a grammar."""


class Sampler:
    """Takes requests, and returns their replies as they finish.

    Nothing else may use the worker's cache, from construction or `restart` onwards.
    """

    def __init__(
        self, worker: SamplingWorker, detokenize: Callable[[list[int]], str], version: int = 0
    ) -> None:
        """`version` numbers the worker's present weights. Each sampled token records it."""
        setup = worker.sampler_setup
        self.version = version
        self.counts: Any = collections.Counter()  # of tokens and steps, and of seconds
        self._worker = worker
        self._detokenize = detokenize
        self._end_tokens = setup.end_tokens
        self._scheduler = Scheduler(setup.shapes, setup.attention.shares_reads)
        self._groups: dict[RequestKey, list[Sequence]] = {}
        self._needs_masks = self._is_ready_for_masks = False
        self._roles_warned_of: set[str] = set()
        self._last_chunk: Any = None
        self._unrecorded: list[tuple[Reply, int, int]] = []  # each with its replica and slot

    def submit(self, request: Request, partial: list[Reply] | None = None) -> None:
        """Queues a request for its `n` replies.

        To resume a partial rollout, pass as `partial` what `unfinished` gave for this request.
        Those tokens are kept.
        """
        replies = partial or [Reply() for _ in range(request.n)]
        group = [
            self._sequence(request, sample_index, reply)
            for sample_index, reply in enumerate(replies)
        ]
        for sequence in group:
            if request.stop:
                sequence.stop_finder = StopFinder(request, self._detokenize)
            if sequence.reply.finish is None:
                self._scheduler.add(sequence)
        self._groups[request.key] = group
        self._needs_masks |= request.grammar is not None

    def cancel(self, key: RequestKey) -> None:
        """Drops a request and releases its pages. An unknown key is ignored."""
        self._scheduler.remove(set(self._groups.pop(key, ())))

    def restart(self, version: int) -> None:
        """Continues with an empty cache under the worker's present weights, numbered `version`.

        Unfinished replies keep their tokens, and are prefilled again.
        """
        self._record_last_chunk()
        self.version = version
        self._scheduler.forget_cache()

    @property
    def idle(self) -> bool:
        """Whether every submitted request has been returned or cancelled."""
        return not self._groups

    def begun(self) -> dict[RequestKey, int]:
        """Returns the unfinished requests that have tokens, each with its oldest version."""
        oldest_versions = {}
        for key, group in self._groups.items():
            replies = [sequence.reply for sequence in group if sequence.reply.tokens]
            # A reply with no versions yet has only the tokens of the last chunk.
            versions = [reply.versions[0] if reply.versions else self.version for reply in replies]
            if versions:
                oldest_versions[key] = min(versions)
        return oldest_versions

    def unfinished(self) -> dict[RequestKey, list[Reply]]:
        """Returns copies of the replies of every request that has not been returned."""
        self._record_last_chunk()
        return {
            key: [sequence.reply.copy() for sequence in group]
            for key, group in self._groups.items()
        }

    def dispatch(self, start_new: bool = True) -> Chunk | None:
        """Prefills what needs it, and starts to decode a chunk. Returns None if nothing can run.

        Without `start_new`, only requests that have tokens go on. Requests may be submitted and
        cancelled before the chunk is collected.
        """
        while True:
            try:
                return self._dispatch(start_new)
            except Exception as error:
                if not self._recovers_from(error):
                    raise

    def _dispatch(self, start_new: bool) -> Chunk | None:
        if self._needs_masks and not self._is_ready_for_masks:
            if self._worker.prepare_for_masks():
                self._scheduler.forget_cache()
            self._is_ready_for_masks = True
        scheduler, shapes = self._scheduler, self._worker.sampler_setup.shapes
        if scheduler.shapes != shapes:  # the cache has shrunk
            scheduler.forget_cache(shapes)
        evictions = scheduler.evictions
        plans = scheduler.plan(None if start_new else self.begun())
        self.counts["evictions"] += scheduler.evictions - evictions
        if not any(plan.decodes for plan in plans):
            return None
        prefill_started = time.monotonic()
        has_prefilled = self._prefill(plans)
        command = commands.decode_command(plans, shapes)
        if has_prefilled:
            self._worker.wait()  # otherwise the prefill's time would count as decoding
            self.counts["seconds/prefill"] += time.monotonic() - prefill_started
        started = time.monotonic()
        if self._needs_masks and any(s.request.grammar for plan in plans for s in plan.decodes):
            masked = MaskedDecode(self._worker, plans, command, scheduler.weight_set)
            chunk = Chunk(plans, started, masked.result, masked)
        else:
            decoded = self._worker.decode(command, scheduler.weight_set)
            chunk = Chunk(plans, started, _FETCHER.submit(_fetch, decoded))
        self._record_last_chunk()
        return chunk

    def is_ready(self, chunk: Chunk) -> bool:
        """Returns whether the devices have finished a chunk, and now wait for the host.

        A chunk with masks needs the host at every step, so asking also takes its next one.
        """
        if chunk.masked and not chunk.result.done():
            chunk.masked.step()
        return chunk.result.done()

    def collect(self, chunk: Chunk | None) -> dict[RequestKey, list[Reply]]:
        """Waits for a chunk, and returns the replies of the requests that ended in it."""
        if chunk is None:
            return {}
        while chunk.masked and not chunk.result.done():
            chunk.masked.step()
        if (error := chunk.result.exception()) and self._recovers_from(error):
            return {}  # the chunk's replies are prefilled again, and draw the same tokens
        decoded, finished = chunk.result.result()
        lengths = np.count_nonzero(decoded.tokens >= 0, axis=-1)
        steps = int(lengths.max())
        self.counts.update({"decode_steps": steps, "seconds/decode": finished - chunk.started})

        # The devices are idle now, so an unfinished reply gets only its tokens. Its log-probs are
        # recorded once the next chunk has started.
        self._last_chunk = decoded
        tokens = ints()
        tokens.frombytes(decoded.tokens.tobytes())
        _, slots, width = decoded.tokens.shape
        ended, decoded_tokens = set(), 0
        for replica, plan in enumerate(chunk.plans):
            for slot, length in enumerate(lengths[replica, : len(plan.decodes)].tolist()):
                sequence, start = plan.decodes[slot], (replica * slots + slot) * width
                if sequence.request.key not in self._groups:
                    continue
                taken = self._add_tokens(sequence, tokens[start : start + length])
                decoded_tokens += taken
                if chunk.masked and sequence.request.grammar:
                    sequence.reply.masks += chunk.masked.masks[sequence][:taken]
                if sequence.reply.finish:
                    self._record(sequence.reply, replica, slot)
                    ended.add(sequence)
                else:
                    self._unrecorded.append((sequence.reply, replica, slot))
        self.counts["decoded_tokens"] += decoded_tokens
        self._scheduler.remove(ended)
        keys = sorted({sequence.request.key for sequence in ended})
        finished_requests = {}
        for key in keys:
            replies = [sequence.reply for sequence in self._groups[key]]
            if all(reply.finish for reply in replies):
                finished_requests[key] = replies
                del self._groups[key]
        return finished_requests

    def _recovers_from(self, error: BaseException) -> bool:
        """Shrinks the cache if memory has run out, and returns whether sampling can continue."""
        return is_out_of_memory(error) and self._worker.make_room()

    def _sequence(self, request: Request, sample_index: int, reply: Reply) -> Sequence:
        """Returns the sequence of one reply. A benchmark overrides this to set its length."""
        weight_set, adapter = self._worker.sampler_setup.weights_of(request.role)
        return Sequence(request, sample_index, reply, weight_set, adapter)

    def _prefill(self, plans: list[Plan]) -> bool:
        """Starts the plans' prefills and page copies, and returns whether there was a prefill."""
        shapes, tokens = self._scheduler.shapes, 0
        for command, weight_set in commands.prefill_commands(plans, shapes):
            self._worker.prefill(command, weight_set)
            tokens += int(command.query_starts[:, -1].sum())
        if any(plan.copies for plan in plans):
            self._worker.copy_pages(commands.copy_command(plans, shapes))
        if tokens:
            self.counts["prefilled_tokens"] += tokens
        prefills = (prefill for plan in plans for prefill in plan.prefills)
        self.counts["reprefilled_tokens"] += sum(
            each.end - each.start for each in prefills if each.sequence.reply.tokens
        )
        return tokens > 0

    def _add_tokens(self, sequence: Sequence, tokens: Ints) -> int:
        """Appends a chunk's tokens to a reply, notes why it ended, and returns how many it took.

        The devices stop at an end token. Whatever they sampled after a stop string is left out.
        """
        reply = sequence.reply
        if tokens[-1] in self._end_tokens:
            reply.finish = "end"
            if failure := sequence.grammar_failure:
                reply.finish = "length"
                self._warn_of_grammar(sequence.request.role, failure)
        elif len(tokens) == sequence.remaining_tokens:
            reply.finish = "length"
        if sequence.stop_finder:
            written = tokens[:-1] if reply.finish == "end" else tokens
            if stopped_at := sequence.stop_finder.length_at_stop(reply.tokens, written):
                reply.finish, tokens = "stop", tokens[:stopped_at]
        reply.tokens += tokens
        return len(tokens)

    def _warn_of_grammar(self, role: str, failure: str) -> None:
        """Warns once for each role, since such a reply would seem to have run out of tokens."""
        if role not in self._roles_warned_of:
            self._roles_warned_of.add(role)
            console.warn(f"a reply of {role} is cut off, since its schema fails: {failure!r:.200}")

    def _record_last_chunk(self) -> None:
        """Gives unfinished replies the log-probs, versions and routes of the last chunk."""
        for reply, replica, slot in self._unrecorded:
            self._record(reply, replica, slot)
        self._unrecorded.clear()

    def _record(self, reply: Reply, replica: int, slot: int) -> None:
        """Appends the log-probs, versions and any routes of the tokens that a reply has gained."""
        decoded, length = self._last_chunk, len(reply.tokens) - len(reply.logprobs)
        reply.logprobs.frombytes(decoded.logprobs[replica, slot, :length].tobytes())
        reply.versions += ints([self.version]) * length
        if decoded.routes is not None:
            reply.routes.extend(decoded.routes[replica, slot, :length])


def _fetch(decoded: Decoded) -> tuple[Decoded, float]:
    """Returns a chunk's arrays on the host, and the time at which the devices finished.

    It runs in a thread of its own, so that the time is right however long the host was busy.
    """
    return jax.device_get(decoded), time.monotonic()
