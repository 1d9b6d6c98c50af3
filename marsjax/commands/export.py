"""`marsjax export`: a checkpoint of any mesh as a Hugging Face folder. It uses no accelerator."""

import dataclasses
from collections.abc import Sequence

import jax

from marsjax.errors import require
from marsjax.flags.command_line import Flags
from marsjax.options import Options, Step, option
from marsjax.store.checkpoint_folder import quieten_orbax
from marsjax.store.damage import Damaged
from marsjax.store.export import Exporter
from marsjax.store.run_folder import folder_path
from marsjax.store.saved_run import SavedRun


@dataclasses.dataclass(frozen=True)
class ExportConfig(Options):
    """The flags of `marsjax export`."""

    run_dir: str = option("", "The run folder.")
    output: str = option("", "The model's folder, which must be new or empty.")
    step: Step | None = option(None, "The checkpoint, or best; by default, the latest.", minimum=0)
    dtype: str = option(
        "float32",
        "float32 is exact. bfloat16 is half the size, and rounds small updates away.",
        choices=("float32", "bfloat16"),
    )
    shard_gib: float = option(4.0, "Most GiB in a file, but for a larger tensor.", above=0)
    model: str = option("", "Where the run's --model is now, if it has moved.")


def main(arguments: Sequence[str]) -> None:
    """Runs the command."""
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
    while True:  # until a step is written, or `checkpoint` finds none left
        step, checkpoint = run.checkpoint(run.step_number(config.step))
        model = run.source_model(checkpoint, config.model)
        exporter = Exporter(run.arrays(step), checkpoint, model)
        try:
            exporter.write(output, config.dtype, config.shard_gib * 2**30)
        except Damaged as error:
            run.pass_over(step, str(error), was_named=config.step is not None)
        else:
            print(f"step {step} is in {output}")
            return
