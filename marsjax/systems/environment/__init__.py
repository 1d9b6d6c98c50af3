"""`--system=environment`: trains on a class with `reset` and `step`."""

from marsjax.systems.environment.system import EnvironmentSystem

__all__ = ["EnvironmentSystem"]
