"""A rollout snapshot as a tree of plain data, arrays and bytes, under its stored names."""

import array
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from marsjax.core.masks import Mask
from marsjax.core.records import Reply, Sample
from marsjax.core.rollout.scored_group import ScoredGroup
from marsjax.core.rollout.snapshot import JournalEntry, RolloutSnapshot, TaskSnapshot
from marsjax.core.routes import RouteBlock, Routes
from marsjax.keys import hide_in_data
from marsjax.store import migrate
from marsjax.store.blocks import ShortLived, StoredTree


def snapshot_tree(rollouts: RolloutSnapshot) -> dict[str, Any]:
    """Returns a snapshot's stored form, which shares its arrays."""
    open_tasks = {
        str(task_id): {
            "journal": [_entry_tree(entry) for entry in task.journal],
            "pending": [_entry_tree(entry) for entry in task.pending],
            "first_number": task.first_request_id,
        }
        for task_id, task in rollouts.open_tasks.items()
    }
    return {
        "next_serial": rollouts.next_task_id,
        "barren_tasks": rollouts.flat_streak,
        "fruitful": sorted(rollouts.productive_tasks),
        "counts": {hide_in_data(name): count for name, count in rollouts.counts.items()},
        "repeats": {str(task_id): roles for task_id, roles in rollouts.repeats.items()},
        "queue": [_group_tree(group) for group in rollouts.queue],
        "open_tasks": open_tasks,
    }


def snapshot_from_tree(
    stored: StoredTree, unfinished: Collection[int] = ()
) -> tuple[RolloutSnapshot, frozenset[int]]:
    """Returns the snapshot that `snapshot_tree` stored, and the tasks that damage has cost.

    Those are open and at their start, with nothing queued. `unfinished` has the ids of all the
    tasks that were open or queued.
    """
    tree = migrate.upgraded_rollouts(stored.tree)
    open_tasks = {
        int(task_id): _task_from_tree(task)
        for task_id, task in tree["open_tasks"].items()
        if stored.is_whole(task)
    }
    queue = [_group_from_tree(group) for group in tree["queue"] if stored.is_whole(group)]
    lost = set(map(int, tree["open_tasks"])).difference(open_tasks)
    lost |= {group["task"] for group in tree["queue"] if not stored.is_whole(group)} - {None}
    # The queued groups of earlier releases name their tasks only in their blocks.
    lost |= set(unfinished).difference(open_tasks, (group.task_id for group in queue))
    snapshot = RolloutSnapshot(
        next_task_id=tree["next_serial"],
        open_tasks=open_tasks | {task_id: TaskSnapshot.at_start() for task_id in lost},
        queue=[group for group in queue if group.task_id not in lost],
        counts=tree["counts"],
        flat_streak=tree["barren_tasks"],
        productive_tasks=frozenset(tree["fruitful"]),
        repeats={int(task_id): roles for task_id, roles in tree["repeats"].items()},
    )
    return snapshot, frozenset(lost)


def _task_from_tree(tree: Mapping[str, Any]) -> TaskSnapshot:
    return TaskSnapshot(
        journal=[_entry_from_tree(entry) for entry in tree["journal"]],
        pending=[_entry_from_tree(entry) for entry in tree["pending"]],
        first_request_id=tree["first_number"],
    )


def _group_tree(group: ScoredGroup) -> dict[str, Any]:
    samples = [_sample_tree(sample) for sample in group.samples]
    return {"task": group.task_id, "record": _json_bytes(group.row()), "samples": samples}


def _group_from_tree(tree: Mapping[str, Any]) -> ScoredGroup:
    samples = [_sample_from_tree(sample) for sample in tree["samples"]]
    return ScoredGroup.from_row(json.loads(tree["record"]), samples)


def _entry_tree(entry: JournalEntry) -> dict[str, Any]:
    result: Any = entry.result
    if isinstance(result, list):
        result = [_reply_tree(reply) for reply in result]
    else:
        result = _json_bytes(result)
    return {"number": entry.request_id, "request": entry.fingerprint, "result": result}


def _entry_from_tree(tree: Mapping[str, Any]) -> JournalEntry:
    result = tree["result"]
    if isinstance(result, list):
        result = [_reply_from_tree(reply) for reply in result]
    else:
        result = json.loads(result)
    return JournalEntry(request_id=tree["number"], fingerprint=tree["request"], result=result)


def _sample_tree(sample: Sample) -> dict[str, Any]:
    return {
        "role": sample.role,
        "tokens": sample.tokens,
        "sampled": sample.sampled,
        "logprobs": sample.logprobs,
        "versions": sample.versions,
        "temperatures": sample.temperatures,
        "reward": sample.reward,
        "advantage": sample.advantage,
        "routes": _routes_tree(sample.routes),
        "correct": sample.correct,
        **_masks_tree(sample.masks),
    }


def _sample_from_tree(tree: Mapping[str, Any]) -> Sample:
    return Sample(
        role=tree["role"],
        tokens=tree["tokens"],
        sampled=tree["sampled"],
        logprobs=tree["logprobs"],
        versions=tree["versions"],
        temperatures=tree["temperatures"],
        reward=tree["reward"],
        advantage=tree["advantage"],
        routes=_routes_from_tree(tree["routes"]),
        correct=tree["correct"],
        masks=tuple(_masks_from_tree(tree)),
    )


def _reply_tree(reply: Reply) -> dict[str, Any]:
    return {
        "tokens": np.asarray(reply.tokens),
        "logprobs": np.asarray(reply.logprobs),
        "versions": np.asarray(reply.versions),
        "finish": reply.finish,
        "routes": _routes_tree(reply.routes.blocks()),
        **_masks_tree(reply.masks),
    }


def _reply_from_tree(tree: Mapping[str, Any]) -> Reply:
    return Reply(
        tokens=array.array("i", tree["tokens"].tobytes()),
        logprobs=array.array("f", tree["logprobs"].tobytes()),
        versions=array.array("i", tree["versions"].tobytes()),
        finish=tree["finish"],
        routes=Routes(_routes_from_tree(tree["routes"])),
        masks=_masks_from_tree(tree),
    )


def _routes_tree(blocks: Sequence[RouteBlock]) -> list[Any]:
    return [[ShortLived(block.data), block.tokens, block.width] for block in blocks]


def _routes_from_tree(tree: Sequence[Any]) -> tuple[RouteBlock, ...]:
    return tuple(RouteBlock(data, tokens, width) for data, tokens, width in tree)


def _masks_tree(masks: Sequence[Mask]) -> dict[str, Any]:
    """Returns the distinct masks, and each token's index among them, or nothing if it has none."""
    numbers = {mask: number for number, mask in enumerate(dict.fromkeys(masks))}
    indices = np.array([numbers[mask] for mask in masks], np.int32)
    return {"masks": list(numbers), "mask_indices": indices} if masks else {}


def _masks_from_tree(tree: Mapping[str, Any]) -> list[Mask]:
    distinct = [bytes(mask) for mask in tree.get("masks", ())]
    return [distinct[index] for index in tree.get("mask_indices", ())]


def _json_bytes(plain: Any) -> bytes:
    """Returns JSON as bytes, which are stored apart from the tree, and so only once."""
    return hide_in_data(json.dumps(plain)).encode()
