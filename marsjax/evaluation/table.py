"""A file's summary as the table that `marsjax evaluate` prints."""

from collections.abc import Mapping
from typing import Any

_FIGURES_PER_LINE = 4


def score_table(name: str, result: Mapping[str, Any]) -> str:
    """Returns the table of one file's entry in `scores.json`."""
    samples = result["samples"]
    skipped = f" ({result['skipped']} more skipped)" if result["skipped"] else ""
    lines = [f"\n{name}: {result['n']} tasks x {samples}{skipped}, with 95% intervals"]
    if not result["n"]:
        return lines[0]
    columns = {"avg": f"avg@{samples}", "pass": f"pass@{samples}", "majority": f"maj@{samples}"}
    titles = "".join(f"{title:22}" for title in columns.values())
    lines.append(f"  {'':12}{titles}tokens a sample")
    for answerer, row in result["answerers"].items():
        cells = "".join(f"{_with_interval(row[key]) if key in row else '-':22}" for key in columns)
        cost = "-" if row["tokens"] is None else f"{row['tokens']:,.0f}"
        lines.append(f"  {answerer:12}{cells}{cost}")
    for answerer, row in result["answerers"].items():
        vote = row.get("equal_cost")
        if vote and vote["voters"] > 1:
            score = _with_interval(vote) if "mean" in vote else f"needs --samples={vote['voters']}"
            lines.append(
                f"  at the system's cost, a vote of {vote['voters']} x {answerer}: {score}"
            )

    means = result["lower_bounds"] | result["means"]
    figures = [f"{key} {value:.3g}" for key, value in means.items() if key != "accuracy"]
    figures += [f"tokens/{role} {count:,.0f}" for role, count in result["tokens"].items()]
    for start in range(0, len(figures), _FIGURES_PER_LINE):
        lines.append("  " + ", ".join(figures[start : start + _FIGURES_PER_LINE]))
    return "\n".join(lines)


def _with_interval(estimate: Mapping[str, float]) -> str:
    return f"{estimate['mean']:.3f} ({estimate['low']:.3f}-{estimate['high']:.3f})"
