"""The environment variables of the template, which its workers inherit."""

import os
import sys

IS_TEMPLATE = "MARSJAX_LOADS_AN_AGENT"
"""A variable that is set while the agent's modules are imported."""


def for_template() -> dict[str, str]:
    """Returns this process's variables, with those changed that would not suit many workers."""
    variables = {
        "PYTHONHASHSEED": "0",  # so that a deterministic run repeats
        # Workers outnumber the cores, and OpenMP's threads hang after a fork.
        "OMP_NUM_THREADS": "1",
        "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",  # or macOS ends a fork that uses the network
        **os.environ,
        IS_TEMPLATE: "1",
        # The accelerators are the trainer's, and JAX would take most of each one's memory.
        "JAX_PLATFORMS": "cpu",
        "PJRT_DEVICE": "CPU",
        "CUDA_VISIBLE_DEVICES": "",
    }
    # With the huge pages that the trainer asks for, a worker would copy 2 MB for each write.
    if "glibc.malloc.hugetlb" in variables.get("GLIBC_TUNABLES", ""):
        variables["GLIBC_TUNABLES"] = ""
    direct = variables.get("no_proxy") or variables.get("NO_PROXY")
    if direct != "*":
        direct = f"{direct},127.0.0.1" if direct else "127.0.0.1"
    variables["no_proxy"] = variables["NO_PROXY"] = direct
    if _has_turned_tracing_off():
        variables["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
    return variables


def _has_turned_tracing_off() -> bool:
    """Returns whether this process has told the OpenAI Agents SDK to upload no traces.

    A notebook's call of `set_tracing_disabled` does not reach a worker, which would then send them.
    """
    tracing = sys.modules.get("agents.tracing")
    trace = getattr(tracing, "trace", None)
    return trace is not None and type(trace("marsjax")).__name__ == "NoOpTrace"
