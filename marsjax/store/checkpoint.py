"""What a checkpoint holds, and the names under which it is stored.

A checkpoint is the training state, saved once a step, and a rollout snapshot taken under it:

    checkpoints/<step>/state/         the weights and Adam's state, in Orbax's format
    checkpoints/<step>/host-<n>.zip   a `Checkpoint`; `n` counts the snapshots of that step

A warm start's steps are negative, and the folder of step -7 is `minus_7`.

Every stored name is spelt out here, in `rollout_log.py` or in `identity.py`, so renaming a field
elsewhere changes no format.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np

from marsjax.learner.programs import TrainState
from marsjax.models.lora import LoraConfig
from marsjax.records import Reply, Sample, route_array
from marsjax.rollout.scored_group import ScoredGroup
from marsjax.rollout.snapshot import JournalEntry, RolloutSnapshot, TaskSnapshot
from marsjax.store.identity import RunIdentity
from marsjax.store.rollout_log import group_from_row, group_row

FORMAT_VERSION = 1


class Checksum(TypedDict):
    """An array's shape, and the sum of its bits as 32-bit integers."""

    shape: list[int]
    sum: int


Checksums = dict[str, Checksum]
"""By the array's path in the stored state, such as `weights/embedding`."""


class CheckpointId(NamedTuple):
    """Which checkpoint of a run: its step, and which of that step's rollout snapshots."""

    step: int
    snapshot: int


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """All of a checkpoint but the training state's arrays, which it describes by checksums."""

    identity: RunIdentity
    checksums: Checksums
    rollouts: RolloutSnapshot

    @property
    def lora(self) -> LoraConfig:
        """The adapters' settings when this checkpoint was saved."""
        return LoraConfig(self.identity.lora_rank, self.identity.lora_alpha)

    def to_tree(self) -> dict[str, Any]:
        """Returns the stored form, as plain data and arrays."""
        return {
            "format_version": FORMAT_VERSION,
            "identity": self.identity.to_json(),
            "checksums": self.checksums,
            "pipeline": _rollouts_tree(self.rollouts),
        }

    @classmethod
    def from_tree(cls, tree: Mapping[str, Any]) -> "Checkpoint":
        """Returns the checkpoint that `to_tree` stored."""
        return cls(
            identity=RunIdentity.from_json(tree["identity"]),
            checksums=tree["checksums"],
            rollouts=_rollouts_from_tree(tree["pipeline"]),
        )


def state_tree(state: TrainState) -> dict[str, Any]:
    """Returns the training state's arrays under their stored names."""
    return {
        "weights": state.weights,
        "adam_mean": state.adam_mean,
        "adam_variance": state.adam_variance,
        "adam_count": state.adam_count,
    }


def state_from_tree(tree: Mapping[str, Any]) -> TrainState:
    """Returns the training state that `state_tree` stored."""
    return TrainState(
        weights=tree["weights"],
        adam_mean=tree["adam_mean"],
        adam_variance=tree["adam_variance"],
        adam_count=tree["adam_count"],
    )


def weight_path(name: str) -> str:
    """Returns where one of the model's weights lies in the stored state."""
    return f"weights/{name}"


def _rollouts_tree(rollouts: RolloutSnapshot) -> dict[str, Any]:
    open_tasks = {
        str(task_id): {
            "journal": [_entry_tree(entry) for entry in task.journal],
            "pending": [_entry_tree(entry) for entry in task.pending],
        }
        for task_id, task in rollouts.open_tasks.items()
    }
    return {
        "next_serial": rollouts.next_task_id,
        "barren_tasks": rollouts.zero_variance_streak,
        "fruitful": sorted(rollouts.productive_tasks),
        "counts": rollouts.counts,
        "queue": [_group_tree(group) for group in rollouts.queue],
        "open_tasks": open_tasks,
    }


def _rollouts_from_tree(tree: Mapping[str, Any]) -> RolloutSnapshot:
    open_tasks = {
        int(task_id): TaskSnapshot(
            journal=[_entry_from_tree(entry) for entry in task["journal"]],
            pending=[_entry_from_tree(entry) for entry in task["pending"]],
        )
        for task_id, task in tree["open_tasks"].items()
    }
    return RolloutSnapshot(
        next_task_id=tree["next_serial"],
        open_tasks=open_tasks,
        queue=[_group_from_tree(group) for group in tree["queue"]],
        counts=tree["counts"],
        zero_variance_streak=tree["barren_tasks"],
        productive_tasks=frozenset(tree["fruitful"]),
    )


def _group_tree(group: ScoredGroup) -> dict[str, Any]:
    samples = [{"$sample": _sample_tree(sample)} for sample in group.samples]
    return {"record": group_row(group), "samples": samples}


def _group_from_tree(tree: Mapping[str, Any]) -> ScoredGroup:
    samples = [_sample_from_tree(sample["$sample"]) for sample in tree["samples"]]
    return group_from_row(tree["record"], samples)


def _entry_tree(entry: JournalEntry) -> dict[str, Any]:
    result: Any = entry.result
    if isinstance(result, list):
        result = [{"$reply": _reply_tree(reply)} for reply in result]
    return {"number": entry.request_id, "request": entry.fingerprint, "result": result}


def _entry_from_tree(tree: Mapping[str, Any]) -> JournalEntry:
    result = tree["result"]
    if isinstance(result, list):
        result = [_reply_from_tree(reply["$reply"]) for reply in result]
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
        "routes": route_array(sample.routes),
        "correct": sample.correct,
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
        routes=tuple(_routes_from_array(tree["routes"])),
        correct=tree.get("correct"),
    )


def _reply_tree(reply: Reply) -> dict[str, Any]:
    return {
        "tokens": np.array(reply.tokens, "<i4"),
        "logprobs": np.array(reply.logprobs, "<f4"),
        "versions": np.array(reply.versions, "<i4"),
        "finish": reply.finish,
        "routes": route_array(reply.routes),
    }


def _reply_from_tree(tree: Mapping[str, Any]) -> Reply:
    return Reply(
        tokens=tree["tokens"].tolist(),
        logprobs=tree["logprobs"].tolist(),
        versions=tree["versions"].tolist(),
        finish=tree["finish"],
        routes=_routes_from_array(tree["routes"]),
    )


def _routes_from_array(routes: Sequence[np.ndarray]) -> list[bytes]:
    return [bytes(token_routes) for token_routes in routes]
