"""Multi-agent reinforcement learning for language models, in JAX.

The names in `__all__` are the public interface. So is `marsjax.testing`. Every other submodule is
private, and may change.
"""

from marsjax.data.tasks import load_tasks
from marsjax.errors import MarsjaxError, Outage, PromptTooLong
from marsjax.loading import load
from marsjax.options import option
from marsjax.records import Task
from marsjax.rollout.context import Context
from marsjax.rollout.groups import Group
from marsjax.rollout.serving import LoadedSystem
from marsjax.rollout.system import System
from marsjax.rollout.turns import Role, Turn
from marsjax.tools.math_grader import grade_math
from marsjax.tools.qa_graders import grade_exact, grade_f1
from marsjax.tools.sandbox import run_python

__all__ = [
    "Context",
    "Group",
    "LoadedSystem",
    "MarsjaxError",
    "Outage",
    "PromptTooLong",
    "Role",
    "System",
    "Task",
    "Turn",
    "grade_exact",
    "grade_f1",
    "grade_math",
    "load",
    "load_tasks",
    "option",
    "run_python",
]
