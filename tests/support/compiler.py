"""The settings with which XLA compiles the tests' programs."""

import importlib.metadata
import os

# Each of XLA's options, with its default and with the value that compiles most quickly.
_OPTIONS = {"xla_cpu_parallel_codegen_split_count": (32, 1)}
if importlib.metadata.version("jaxlib").startswith("0.10."):  # later ones refuse the option
    # These emitters take each fusion through MLIR, which is most of a tiny program's compilation.
    _OPTIONS["xla_cpu_use_fusion_emitters"] = True, False

DEFAULT_OPTIONS = {name: default for name, (default, _) in _OPTIONS.items()}
_QUICK_FLAGS = [f"--{name}={str(quick).lower()}" for name, (_, quick) in _OPTIONS.items()]


def compiler_settings(optimized):
    """Returns the environment for programs that run quickly, or for ones that compile quickly."""
    others = [flag for flag in os.environ.get("XLA_FLAGS", "").split() if flag not in _QUICK_FLAGS]
    return {
        "JAX_DISABLE_MOST_OPTIMIZATIONS": str(int(not optimized)),
        "XLA_FLAGS": " ".join(others if optimized else others + _QUICK_FLAGS),
    }
