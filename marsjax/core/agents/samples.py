"""Makes the learner's samples out of turns."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from marsjax.core.agents.turns import Turn, own_turns
from marsjax.core.masks import FREE, Mask
from marsjax.core.records import Reply, Sample
from marsjax.core.routes import RouteBlock, Routes


def to_sample(
    turn: Turn,
    reward: float,
    advantage: float,
    correct: bool = False,
    trained: Sequence[Turn] | None = None,
) -> Sample:
    """Returns the whole conversation as a sample, with loss on `trained` or else on `own_turns`."""
    turns = own_turns(turn) if trained is None else trained
    replies = [each.reply for each in turns]
    positions, temperatures = [], []
    for each in turns:
        start, length = each.prompt_tokens, len(each.reply.tokens)
        positions.append(np.arange(start, start + length, dtype=np.int32))
        temperatures.append(np.full(length, each.request.temperature, np.float32))
    return Sample(
        role=turn.role,
        tokens=np.concatenate([turn.request.prompt, turn.reply.tokens]),
        sampled=np.concatenate(positions),
        logprobs=np.concatenate([reply.logprobs for reply in replies]),
        versions=np.concatenate([reply.versions for reply in replies]),
        temperatures=np.concatenate(temperatures),
        reward=reward,
        advantage=advantage,
        routes=_joined_routes(replies),
        correct=correct,
        masks=_joined_masks(replies),
    )


def drop_routes(turn: Turn) -> None:
    """Frees the routes of `own_turns(turn)`, which would stay as long as the task is open."""
    for each in own_turns(turn):
        each.reply.routes = Routes()


def _joined_masks(replies: Sequence[Reply]) -> tuple[Mask, ...]:
    if not any(reply.masks for reply in replies):
        return ()
    return tuple(mask for reply in replies for mask in reply.masks or [FREE] * len(reply.tokens))


def _joined_routes(replies: Sequence[Reply]) -> tuple[RouteBlock, ...]:
    """Returns the replies' routes in order, with zeros for a reply that lacks any of its own.

    Such a reply has been trained before, or spans a change of `--replay_routing`.
    """
    recorded = [reply.routes.blocks() for reply in replies]
    widths = [blocks[0].width for blocks in recorded if blocks]
    if not widths:
        return ()
    joined: list[RouteBlock] = []
    for reply, blocks in zip(replies, recorded, strict=True):
        if sum(block.tokens for block in blocks) == len(reply.tokens):
            joined += blocks
        else:
            joined.append(RouteBlock.of(np.zeros((len(reply.tokens), widths[0]), np.uint8)))
    return tuple(joined)


def with_loss_on(sample: Sample, keep: Bool[np.ndarray, "sampled"]) -> Sample:
    """Returns a sample with loss on only some of its sampled tokens."""
    routes = sample.routes
    if routes:
        routes = (RouteBlock.of(np.concatenate([block.rows() for block in routes])[keep]),)
    return dataclasses.replace(
        sample,
        sampled=sample.sampled[keep],
        logprobs=sample.logprobs[keep],
        versions=sample.versions[keep],
        temperatures=sample.temperatures[keep],
        routes=routes,
        masks=tuple(itertools.compress(sample.masks, keep)),
    )
