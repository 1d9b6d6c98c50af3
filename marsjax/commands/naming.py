"""What tells one experiment from another, and so names the folders of runs and evaluations."""

import re

from marsjax.commands.config import SystemConfig
from marsjax.flags.command_line import Flags
from marsjax.flags.imports import own_code
from marsjax.models.source import Model
from marsjax.options import Trait
from marsjax.storage import digest
from marsjax.store.run_folder import folder_path, stored_flags

_NO_PART_OF_A_RUN = Trait.FREE_TO_CHANGE | Trait.PER_HOST
_PREFIXES_OF_THE_FIRST_RELEASE = "checkpoint_", "eval_", "profile_", "report_"


def default_run_dir(flags: Flags) -> str:
    """Returns a folder that the same command finds again, and that another command does not."""
    system = re.split(r"\W", flags.as_text()["system"])[-1]
    changed = flags.as_text(changed_only=True, without=_NO_PART_OF_A_RUN)
    # The first release left a system's flags out of the digest if they began as its own did. A
    # run that it began in such a folder goes on there.
    omitted = {name for name in changed if name.startswith(_PREFIXES_OF_THE_FIRST_RELEASE)}
    if omitted:
        others = {name: text for name, text in changed.items() if name not in omitted}
        old_run_dir = f"runs/{system}-{digest(others, 4)}"
        if _holds_run_with(old_run_dir, {name: changed[name] for name in omitted}):
            return old_run_dir
    return f"runs/{system}-{digest(changed, 4)}"


def evaluation_identity(
    flags: Flags, parts: tuple[str, ...], config: SystemConfig, model: Model
) -> dict[str, str]:
    """Returns all that an evaluation's samples depend on, except for the weights and the tasks.

    `parts` are the command's own parts that can change a score.
    """
    parts = "system", "sampler", *parts
    changed = flags.as_text(*parts, changed_only=True, without=Trait.CHANGES_NO_SCORE)
    return {
        **{f"--{name}": text for name, text in changed.items()},
        "--system": config.run.system_name,
        "--seed": str(config.run.seed),
        "--dtype": config.devices.dtype,
        "the chat template": digest(model.tokenizer.chat_template, 8),
        "the system's code": digest(own_code(config.system)),
    }


def _holds_run_with(run_dir: str, values: dict[str, str]) -> bool:
    path = folder_path(run_dir)
    return (path / "flags.txt").exists() and values.items() <= stored_flags(path).items()
