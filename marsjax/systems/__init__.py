"""The built-in systems. They use only what a user's own system can use."""

from collections.abc import Mapping

from marsjax.core.agents.system import System
from marsjax.systems.agent import Agent
from marsjax.systems.environment import EnvironmentSystem
from marsjax.systems.research import Research
from marsjax.systems.single import Single
from marsjax.systems.svc import SolverVerifierCorrector

BUILT_IN: dict[str, type[System]] = {
    "single": Single,
    "svc": SolverVerifierCorrector,
    "research": Research,
    "agent": Agent,
    "environment": EnvironmentSystem,
}
"""The systems that `--system` takes by name."""

# Flags by which a subclass is recognised. `svc` extends `single`, and so comes before it.
_OWN_FLAGS = {
    "svc": {"corrector_max_tokens", "picking"},
    "single": {"solver_max_tokens", "prompts"},
    "research": {"system1_max_tokens", "distil"},
}


def built_in_base(flags: Mapping[str, str]) -> type[System] | None:
    """Returns the built-in system that a run's flags show it to be or to extend, if any."""
    extended = [name for name, own in _OWN_FLAGS.items() if own <= flags.keys()]
    for name in (flags.get("system"), *extended):
        if name in BUILT_IN:
            return BUILT_IN[name]
    return None
