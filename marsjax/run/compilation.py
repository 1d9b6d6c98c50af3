"""Keeps compiled programs between runs."""

import contextlib
import os

import jax

from marsjax import storage

_MOST_BYTES = 8 * 2**30
_LEAST_SECONDS = 0.2  # quicker programs are compiled again


def keep_compilations(folder: str) -> None:
    """Before anything is compiled. "none" is off, and "" leaves JAX's own setting if it has one."""
    if folder == "none":
        jax.config.update("jax_enable_compilation_cache", False)
    elif folder or not jax.config.values["jax_compilation_cache_dir"]:
        folder = os.path.expanduser(folder or storage.cache_root() / "compiled")
        with contextlib.suppress(OSError):  # a home that cannot be written only costs time
            if not storage.is_remote(folder):
                os.makedirs(folder, exist_ok=True)
                jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
            jax.config.update("jax_compilation_cache_dir", folder)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", _LEAST_SECONDS)
