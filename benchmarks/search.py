"""The local index: memory and speed on generated passages, or recall on HotpotQA.

    python benchmarks/search.py scale [--passages 1000000]
    python benchmarks/search.py recall questions.json corpus.json [more corpus files]

The last line is JSON.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from marsjax import load_tasks
from marsjax.tools.search.index import Index, open_corpus

VOCABULARY, PASSAGE_WORDS, QUERY_WORDS, QUERIES = 200_000, 100, 8, 1000


def scale(passages: int, folder: Path) -> dict[str, float]:
    """Returns the time and memory of indexing generated passages, and the time of a query.

    Words follow Zipf's law, and none is a stop word, so queries meet very long posting lists.
    """
    rng, queries = np.random.default_rng(0), []
    words = np.array([f"w{rank}" for rank in range(VOCABULARY)], object)
    chances = 1 / np.arange(1, VOCABULARY + 1)
    with (folder / "corpus.jsonl").open("w") as file:
        for start in range(0, passages, 10_000):
            shape = min(10_000, passages - start), PASSAGE_WORDS
            rows = words[rng.choice(VOCABULARY, shape, p=chances / chances.sum())].tolist()
            file.writelines(f'{{"text": "{" ".join(row)}"}}\n' for row in rows)
            queries += [" ".join(row[:QUERY_WORDS]) for row in rows[:: max(1, passages // QUERIES)]]

    started = time.monotonic()
    flags = f"--corpus={folder}/corpus.jsonl", f"--output={folder}/index"
    subprocess.run([sys.executable, ROOT / "launch/index.py", *flags], check=True)
    seconds = time.monotonic() - started
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    index, times = Index(folder / "index"), []
    for query in queries:
        started = time.monotonic()
        index.search(query, 10)
        times.append(1000 * (time.monotonic() - started))
    return {
        "passages": index.manifest["passages"],
        "index_seconds": seconds,
        "peak_gb": peak * (1 if sys.platform == "darwin" else 1024) / 1e9,
        "median_query_ms": statistics.median(times),
        "p99_query_ms": float(np.percentile(times, 99)),
    }


def recall(questions: Path, corpora: list[Path], folder: Path) -> dict[str, float]:
    """Returns the mean share of a question's supporting titles among its first 10 passages."""
    (folder / "corpus").mkdir()
    for path in corpora:
        (folder / "corpus" / path.name).symlink_to(path.resolve())
    index, shares = open_corpus(str(folder / "corpus"), folder), []
    for task in load_tasks(questions):
        wanted = {title for title, _ in task.columns["supporting_facts"]}
        found = {hit["title"] for hit in index.search(task.question, 10)}
        shares.append(len(wanted & found) / len(wanted))
    return {
        "passages": index.manifest["passages"],
        "recall_at_10": statistics.fmean(shares),
        "all_found": statistics.fmean(share == 1 for share in shares),
    }


def main() -> None:
    """Prints the chosen measurement as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("scale").add_argument("--passages", type=int, default=1_000_000)
    commands.add_parser("recall").add_argument("files", type=Path, nargs="+")
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if chosen.command == "scale":
            print(json.dumps(scale(chosen.passages, Path(folder))))
        else:
            print(json.dumps(recall(chosen.files[0], chosen.files[1:], Path(folder))))


if __name__ == "__main__":
    main()
