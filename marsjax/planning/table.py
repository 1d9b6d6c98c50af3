"""A plan's figures as the text that `marsjax plan` prints."""

from collections.abc import Mapping
from typing import Any


def plan_text(figures: Mapping[str, Any], max_sequence_tokens: int, updates: int) -> str:
    """Returns the table of programs, the cache's size and the estimates."""
    parts = figures["sampling_parts_seconds"]
    executed, useful = figures["executed_attention_flops"], figures["useful_attention_flops"]
    return f"""
GiB on each chip, of {figures["memory_gib"]:.1f}. A peak counts all that is resident at once: the \
learner's state ({figures["state_gib"]:.1f}),
and in sampling the sampler's weights ({figures["sampler_weights_gib"]:.1f}) and the cache \
({figures["cache_gib"]:.1f}).
{_table(figures["programs"])}

The cache holds {figures["full_length_sequences"]:,} sequences of {max_sequence_tokens:,} tokens; \
there are {figures["slots"]:,} slots.

Estimates, for {figures["groups_per_update"]} groups of {figures["group_size"]} whose lengths \
are uniform up to each role's limits,
at peak FLOPs and bandwidth and with no communication:
  attention   {executed:.2e} FLOPs executed for {useful:.2e} useful ({executed / useful:.2f} x)
  update      at least {figures["sampling_seconds"]:,.2f} s of sampling and \
{figures["learning_seconds"]:,.2f} s of learning
  sampling    {parts["decode"]:,.2f} s of decoding, {parts["prefill"]:,.2f} of prefill, \
{parts["prefill_again"]:,.2f} of prefill again
              and {parts["waiting"]:,.2f} waiting for the busiest replica
  evaluation  at least {figures["evaluation_seconds"]:,.2f} s for {figures["evaluation_tasks"]} \
tasks with one reply of each role
  run         at least {figures["run_hours"]:,.1f} hours, or {figures["chip_hours"]:,.1f} \
chip-hours, for {updates} updates
"""


def _table(programs: Mapping[str, Any]) -> str:
    """Returns a line for each program. Only a GPU's have the bytes that they move."""
    columns = {"peak_gib": "peak", "temporaries_gib": "temporaries"}
    if "moved_gib" in programs["decode"]:
        columns |= {"moved_gib": "moved", "least_moved_gib": "least"}
    lines = ["  program " + "".join(f"{title:>13}" for title in columns.values()) + "  kernels"]
    for name, program in programs.items():
        numbers = "".join(f"{program[key]:13.2f}" for key in columns)
        lines.append(f"  {name:8}{numbers}  {', '.join(program['kernels'])}".rstrip())
    if "moved_gib" in columns:
        lines.append("Moved is for one call on a typical input; in decoding, for one token a slot.")
    return "\n".join(lines)
