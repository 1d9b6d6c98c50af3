"""`marsjax export`: a checkpoint of any mesh as a Hugging Face folder. It uses no accelerator."""

import dataclasses
import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from marsjax import storage
from marsjax.errors import require
from marsjax.flags.parser import Flags
from marsjax.models.decoder import weight_shapes
from marsjax.models.lora import merged
from marsjax.models.names import hub_names
from marsjax.models.source import Model
from marsjax.models.writing import Tensor, copy_settings, hub_tensors, write_shards
from marsjax.options import Options, option
from marsjax.store.checkpoints import quieten_orbax
from marsjax.store.run_folder import folder_path
from marsjax.store.saved_run import SavedRun, lora_of


@dataclasses.dataclass(frozen=True)
class ExportConfig(Options):
    run_dir: str = option("", "The run folder.")
    output: str = option("", "The model's folder, which must be new or empty.")
    step: int | None = option(None, "The checkpoint; by default, the latest.", minimum=0)
    dtype: str = option(
        "float32",
        "float32 is exact. bfloat16 is half the size, and rounds small updates away.",
        choices=("float32", "bfloat16"),
    )
    shard_gib: float = option(4.0, "Most GiB in a file, but for a larger tensor.", above=0)
    model: str = option("", "Where the run's --model is now, if it has moved.")


def main(arguments: Sequence[str]) -> None:
    flags = Flags(arguments, {"export": ExportConfig})
    if flags.wants_help:
        print(flags.help())
        return
    config = flags.build()["export"]
    require(config.run_dir and config.output, "export needs --run_dir and --output")
    jax.config.update("jax_platforms", "cpu")  # a run may be holding the accelerator
    quieten_orbax()
    run, output = SavedRun(config.run_dir), folder_path(config.output)
    taken = output.exists() and (not output.is_dir() or any(output.iterdir()))
    require(not taken, f"{output} already exists; choose another --output")
    step, host = run.checkpoint(config.step)
    model = run.source_model(host, config.model)
    remote = storage.is_remote(output)
    with storage.writing(output):
        if not remote:
            output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=None if remote else output.parent) as at:
            (draft := Path(at) / "model").mkdir()
            tensors = _tensors(run, step, host, model, config)
            write_shards(draft, tensors, config.shard_gib * 2**30)
            copy_settings(model.folder, model.small_files(), draft, config.dtype)
            if remote:
                storage.upload(draft, output, last="config.json")
            else:
                draft.replace(output)
    print(f"step {step} is in {output}")


def _tensors(
    run: SavedRun, step: int, host: dict[str, Any], model: Model, config: ExportConfig
) -> Iterator[Tensor]:
    shapes, scale = weight_shapes(model.config), lora_of(host).adapt(model.config).lora_scale

    def blocks_of(name: str, rows: int) -> Iterator[np.ndarray]:
        """From the checkpoint if it trained, and otherwise from the source, with any adapter."""
        if saved := host["checksums"].get(f"weights/{name}"):
            return run.checkpoints.read_blocks(step, f"weights/{name}", saved["sum"], rows)
        layers, *rest = shapes[name]
        cuts = (slice(at, min(at + rows, layers)) for at in range(0, layers, rows))
        base = (model.files.read(name, (cut, *(slice(size) for size in rest))) for cut in cuts)
        if not name.endswith(".weight"):
            return base
        a, b = (blocks_of(name.removesuffix("weight") + f"lora_{x}", rows) for x in "ab")
        return (merged(*parts, scale) for parts in zip(base, a, b, strict=True))

    names = hub_names(model.config).items()
    for name, stored in tqdm(names, "exporting", leave=False, disable=None):
        rows, *rest = shapes[name]
        if stored.names.ndim:
            rows = max(1, int(config.shard_gib * 2**30 / (4 * math.prod(rest))))
        for number, block in enumerate(blocks_of(name, rows)):
            rounded = np.asarray(block, jnp.dtype(config.dtype))
            yield from hub_tensors(stored, rounded, number * rows)
