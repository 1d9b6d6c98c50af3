"""Traces for the JAX profiler, of one update and of the rollouts before it."""

import contextlib
import dataclasses
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax
from etils import epath

from marsjax import storage
from marsjax.options import Options, option


@dataclasses.dataclass(frozen=True)
class ProfileConfig(Options):
    profile_step: int = option(0, "Trace this update and its rollouts; 0 is off.", minimum=0)
    profile_seconds: float = option(20.0, "About the longest that each trace lasts.", above=0)


class Profiler:
    def __init__(self, config: ProfileConfig, folder: epath.Path) -> None:
        self._config = config
        self._folder = folder / "profile"
        self._tracing = contextlib.ExitStack()
        self._deadline = 0.0

    @contextlib.contextmanager
    def during(self, phase: str, step: int) -> Iterator[None]:
        with self._tracing:
            if step == self._config.profile_step:
                draft = self._tracing.enter_context(tempfile.TemporaryDirectory())
                self._tracing.callback(self._keep, Path(draft), f"step_{step}_{phase}")
                options = jax.profiler.ProfileOptions()
                options.python_tracer_level = 0  # it would slow the host that it measures
                self._tracing.enter_context(jax.profiler.trace(draft, profiler_options=options))
                self._deadline = time.monotonic() + self._config.profile_seconds
            yield

    def pause(self) -> None:
        """Ends a trace that has lasted long enough: a viewer opens only so many events."""
        if time.monotonic() > self._deadline:
            self._tracing.close()

    def _keep(self, draft: Path, name: str) -> None:
        for trace in draft.glob("plugins/profile/*"):
            storage.upload(trace, self._folder / "plugins/profile" / name, last="")
