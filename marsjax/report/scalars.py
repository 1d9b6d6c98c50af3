"""A run's logs as TensorBoard's event files."""

import tempfile
import time
from pathlib import Path

from etils import epath

from marsjax import storage
from marsjax.report.page import log_rows

_PREFIXES = {"metrics.jsonl": "", "eval.jsonl": "eval/"}


class Scalars:
    """A new file for each batch of rows, since a bucket cannot append."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._written = dict.fromkeys(_PREFIXES, 0)
        self._files = 0

    def update(self) -> None:
        from tensorboardX import SummaryWriter  # only training needs it

        target = self._folder / "tensorboard"
        rows = {log: log_rows(self._folder / log)[self._written[log] :] for log in _PREFIXES}
        with storage.writing(target), tempfile.TemporaryDirectory() as draft:
            if not self._files:  # they may hold steps that a resumed run takes again
                for old in target.glob("*.marsjax"):
                    old.unlink()
            if not any(rows.values()):
                return
            with SummaryWriter(draft) as writer:
                for log, prefix in _PREFIXES.items():
                    for row in rows[log]:
                        for name, value in row.items():
                            if name != "step" and isinstance(value, int | float):
                                writer.add_scalar(prefix + name, value, row["step"])
            name = f"events.out.tfevents.{int(time.time())}.{self._files:06d}.marsjax"
            with storage.replacing(target / name) as file:
                file.write(next(Path(draft).iterdir()).read_bytes())
        self._files += 1
        self._written = {log: self._written[log] + len(rows[log]) for log in rows}
