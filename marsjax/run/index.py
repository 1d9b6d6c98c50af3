"""`marsjax index`: build a search index of a corpus."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from marsjax.data.corpus import Corpus
from marsjax.errors import require
from marsjax.options import Options, option
from marsjax.run.flags import Flags
from marsjax.tools.index import build_index, report_problems


@dataclasses.dataclass(frozen=True)
class IndexConfig(Options):
    corpus: str = option("", "JSON Lines, JSON, parquet, text, Markdown, HTML or PDF, or a folder.")
    output: str = option("", "The index's folder, which must not exist yet.")


def main(arguments: Sequence[str]) -> None:
    flags = Flags(arguments, {"index": IndexConfig})
    if flags.wants_help:
        print(flags.help())
        return
    config = flags.build()["index"]
    require(config.corpus and config.output, "index needs --corpus and --output")
    output = Path(os.path.abspath(os.path.expanduser(config.output)))
    index = build_index(Corpus(config.corpus), output)
    report_problems(index)
    print(f"{index.manifest['passages']:,} passages; train with --corpus={config.output}")
