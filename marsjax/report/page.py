"""One HTML file that needs no other, and no network."""

import base64
import dataclasses
import hashlib
import importlib.resources
import json
import string
from typing import Any

from etils import epath

from marsjax import storage
from marsjax.errors import require
from marsjax.options import Options, Trait, flag
from marsjax.report.rollouts import Rollouts

_SCRIPTS = "elements.js", "charts.js", "overview.js", "tree.js", "browser.js"


@dataclasses.dataclass(frozen=True)
class ReportConfig(Options):
    report_megabytes: float = flag(
        24.0,
        "Most compressed rollouts in the report.",
        Trait.FREE_TO_CHANGE,
        minimum=0,
        maximum=400,
    )


class Page:
    def __init__(self, folder: epath.Path, config: ReportConfig) -> None:
        self._folder = folder
        self._rollouts = Rollouts(folder / "rollouts", config.report_megabytes * 1e6)

    def html(self) -> str:
        """Of the folder as it is now."""
        metrics, evaluations = (log_rows(self._folder / f"{n}.jsonl") for n in ("metrics", "eval"))
        self._rollouts.read_up_to(max((row["step"] for row in metrics), default=0))
        flags = self._folder / "flags.txt"
        run = {
            "name": self._folder.name,
            "flags": flags.read_bytes().decode(errors="replace") if flags.exists() else "",
            "metrics": metrics,
            "evaluations": evaluations,
            "scores": [
                scores | {"folder": path.parent.name}
                for path in sorted(self._folder.glob("evaluations/*/scores.json"))
                for scores in storage.read_rows(path)
            ],
            "groups": self._rollouts.groups,
            "loggedGroups": self._rollouts.logged_groups,
        }
        script = '"use strict";\n' + "\n".join(map(_asset, _SCRIPTS))
        return string.Template(_asset("page.html")).substitute(
            style=_asset("page.css"),
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            # With no "<", nothing in it can end its element.
            run=json.dumps(run, separators=(",", ":")).replace("<", "\\u003c"),
        )


def log_rows(path: epath.Path) -> list[dict[str, Any]]:
    rows = storage.read_rows(path)
    require(all(type(row.get("step")) is int for row in rows), f"{path} has a row with no step")
    return rows


def _asset(name: str) -> str:
    return (importlib.resources.files(__package__) / name).read_text("utf-8")
