"""An evaluation's figures as tables for the terminal, and as a row of `eval.jsonl`."""

from collections.abc import Mapping
from typing import Any

from marsjax.core.agents.declarations import Legend, Score, is_accuracy

_FIGURES_PER_LINE = 4
_VOTES = {"equal_cost": "vote", "equal_cost_with_prompts": "vote_with_prompts"}
_COSTS = {"equal_cost": "cost", "equal_cost_with_prompts": "cost with prompts"}
_AT_K = {"pass": "pass_at_k", "majority": "maj_at_k"}
_COUNTS = {
    "lost": "Lost samples, counted as unsolved",
    "failures": "Samples where a grader, tool or agent failed",
}

Row = Mapping[str, Any]


def score_table(name: str, result: Row, legend: Legend) -> str:
    """Returns the table of one file's entry in `scores.json`."""
    samples = result["samples"]
    lines = [f"\n{name}: {result['n']} tasks x {samples}{_counts(result)}, with 95% intervals"]
    columns = {"avg": f"avg@{samples}", "pass": f"pass@{samples}", "majority": f"maj@{samples}"}
    titles = "".join(f"{title:22}" for title in columns.values())
    lines.append(f"  {'':16}{titles}tokens a sample (with prompts)")
    for answerer, row in result["answerers"].items():
        cells = "".join(f"{_with_interval(row[key]) if key in row else '-':22}" for key in columns)
        cost = "-" if row["tokens"] is None else f"{row['tokens']:,.0f}"
        if "tokens_with_prompts" in row:
            cost += f" ({row['tokens_with_prompts']:,.0f})"
        lines.append(f"  {answerer:16}{cells}{cost}")
    for answerer, row in result["answerers"].items():
        lines += _comparison_lines(answerer, row)

    figures, counts = [], result["counts"]
    shown = {score.name for score in legend.shown_scores(result["means"])}
    for key, value in result["means"].items():
        # A role has one score, so its plain accuracy gives way to the one that the legend names.
        if key in shown or not is_accuracy(key):
            figures.append(f"{key} {value:.3g}" + (f" (of {counts[key]})" if key in counts else ""))
    figures += [f"tokens/{role} {count:,.0f}" for role, count in result["tokens"].items()]
    for start in range(0, len(figures), _FIGURES_PER_LINE):
        lines.append("  " + ", ".join(figures[start : start + _FIGURES_PER_LINE]))
    if result["withheld"]:
        lines.append(
            f"  withheld, as lost samples could change them: {', '.join(result['withheld'])}"
        )
    return "\n".join(lines)


def evaluation_line(row: Row, legend: Legend, name: str = "") -> str:
    """Returns the console's line for a row of `eval.jsonl`. `name` is its file's, or empty."""
    times = f" x {row['samples']}" if "samples" in row else ""
    of_file = f" of {name}" if name else ""
    parts = [f"evaluation at step {row['step']}, {row['n']} tasks{times}{of_file}{_counts(row)}"]
    shown = [score.name for score in legend.shown_scores(row) if score.percent or score.role]
    truncated = [key for key in row if key.startswith("truncated")]
    keys = [key for key in ("accuracy", *shown, *truncated) if key in row]
    figures = [f"{key} {row[key]:.3f}" for key in keys]
    if keys and (ends := row.get("intervals", {}).get(keys[0])):
        figures[0] += f" ({ends[0]:.3f}-{ends[1]:.3f})"
    return " | ".join(parts + figures)


def samples_row(result: Row) -> dict[str, float]:
    """Returns k, pass@k and maj@k under the flat names of `eval.jsonl`, or nothing if k is 1."""
    if result["samples"] == 1:
        return {}
    row = {"samples": result["samples"]}
    for answerer, figures in result["answerers"].items():
        suffix = "" if answerer == "system" else f"/{answerer}"
        for key, name in _AT_K.items():
            if key in figures:
                row[name + suffix] = figures[key]["mean"]
    return row


def comparison_row(result: Row) -> dict[str, float]:
    """Returns a summary's costs, gains and votes under the flat names of `eval.jsonl`."""
    row: dict[str, float] = {}
    for answerer, figures in result.get("answerers", {}).items():
        if answerer == "system":
            row |= {
                key: figures[key] for key in ("tokens", "tokens_with_prompts") if key in figures
            }
        if "gain" in figures:
            row |= _flat_gain(answerer, figures["gain"])
            row[f"wrong_to_right/{answerer}"] = figures["wrong_to_right"]
            row[f"right_to_wrong/{answerer}"] = figures["right_to_wrong"]
        for key, name in _VOTES.items():
            vote = figures.get(key, {})
            if "gain" in vote and vote["voters"] > 1:
                row |= {f"accuracy/{name}": vote["mean"], f"voters/{name}": vote["voters"]}
                row |= _flat_gain(name, vote["gain"])
                if "lost" in vote:
                    row[f"lost/{name}"] = vote["lost"]
    return row


def progress_table(first: Row, last: Row, legend: Legend, name: str = "") -> str:
    """Returns two rows of `eval.jsonl` side by side: the system's scores, and then its gains.

    A share has its 95% interval in brackets.
    """
    heading = f"Scores on {last['n']} held-out tasks" + (f" of {name}" if name else "")
    lines: list[tuple[str, ...]] = [(heading, _column_title(first), _column_title(last))]
    for score in (*legend.shown_scores(last), Score("accuracy", "System")):
        if score.name in last:
            lines.append((f"  {score.title}", _cell(first, score), _cell(last, score)))
    for key, title in _COUNTS.items():
        if first.get(key) or last.get(key):
            lines.append((f"  {title}", str(first.get(key, 0)), str(last.get(key, 0))))
    rivals = [key.removeprefix("gain/") for key in last if key.startswith("gain/")]
    if rivals:
        lines.append(("The system's gain in points, with 95% intervals", "", ""))
    for rival in rivals:
        title = legend.score(f"accuracy/{rival}").title
        lines.append((f"  over {title}", _points(first, rival), _points(last, rival)))
    width = max(47, len(heading))
    return "\n" + "\n".join(f"{title:{width}} {a:23} {b}".rstrip() for title, a, b in lines)


def _column_title(row: Row) -> str:
    return f"step {row['step']}" + (f", avg@{row['samples']}" if "samples" in row else "")


def _comparison_lines(answerer: str, row: Row) -> list[str]:
    """Returns what the system gains over a role, and over votes of that role's tries."""
    lines = []
    if "gain" in row:
        lines.append(
            f"  system over {answerer}: {_signed(row['gain'])}, with {row['wrong_to_right']} "
            f"samples wrong to right and {row['right_to_wrong']} right to wrong"
        )
    for key, cost in _COSTS.items():
        vote = row.get(key)
        if not vote or vote["voters"] == 1:
            continue
        score = f"needs --samples={vote['voters']} or --eval_vote"
        if "mean" in vote:
            score = _with_interval(vote)
        if "lost" in vote:
            score += f" with {vote['lost']} tries lost"
        if "gain" in vote:
            score += f"; system over it: {_signed(vote['gain'])}"
        lines.append(f"  at the system's {cost}, a vote of {vote['voters']} x {answerer}: {score}")
    return lines


def _counts(row: Row) -> str:
    """Returns the counts that stand beside a figure, in brackets, or "" if they are 0."""
    counts = [f"{row['lost']} lost, counted as unsolved"] if row["lost"] else []
    if row.get("failures"):
        counts.append(f"a grader, tool or agent failed on {row['failures']}")
    return f" ({'; '.join(counts)})" if counts else ""


def _flat_gain(name: str, gain: Row) -> dict[str, float]:
    keys = {"mean": "gain", "low": "gain_low", "high": "gain_high"}
    return {f"{flat}/{name}": gain[key] for key, flat in keys.items()}


def _cell(row: Row, score: Score) -> str:
    value = row.get(score.name)
    if value is None:
        return "-"
    text = f"{value:.1%}" if score.percent else f"{value:,.4g}"
    vote = score.name.removeprefix("accuracy/")
    if voters := row.get(f"voters/{vote}"):
        lost = row.get(f"lost/{vote}")
        text += f" ({voters} voters, {lost} lost)" if lost else f" ({voters} voters)"
    elif score.percent and (ends := row.get("intervals", {}).get(score.name)):
        text += f" ({100 * ends[0]:.1f}-{100 * ends[1]:.1f})"
    return text


def _points(row: Row, name: str) -> str:
    if f"gain/{name}" not in row:
        return "-"
    mean, low, high = (100 * row[f"{key}/{name}"] for key in ("gain", "gain_low", "gain_high"))
    return f"{mean:+.1f} ({low:+.1f} to {high:+.1f})"


def _with_interval(estimate: Row) -> str:
    return f"{estimate['mean']:.3f} ({estimate['low']:.3f}-{estimate['high']:.3f})"


def _signed(gain: Row) -> str:
    return f"{gain['mean']:+.3f} ({gain['low']:+.3f} to {gain['high']:+.3f})"
