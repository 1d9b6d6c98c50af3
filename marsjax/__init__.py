"""Multi-agent reinforcement learning for language models, in JAX.

The names in `__all__` are the public interface. So is `marsjax.testing`. Every other submodule is
private, and may change.
"""

from marsjax.api import compare, evaluate, export, load, train
from marsjax.core.agents.context import Context
from marsjax.core.agents.declarations import Legend, Score, ToolLoop
from marsjax.core.agents.grammar import AllowedCalls
from marsjax.core.agents.groups import Group
from marsjax.core.agents.reply_format import ReplyFormat
from marsjax.core.agents.stateless import stateless
from marsjax.core.agents.system import System
from marsjax.core.agents.turns import Role, Turn
from marsjax.core.records import Task
from marsjax.data.tasks import load_tasks
from marsjax.errors import CutOff, MarsjaxError, Outage, PromptTooLong
from marsjax.graders.math.grader import grade_boxed, grade_math
from marsjax.graders.qa import grade_exact, grade_f1
from marsjax.options import Trait, option
from marsjax.server.loaded import LoadedSystem
from marsjax.systems.agent import Agent
from marsjax.systems.environment import EnvironmentSystem
from marsjax.systems.prompts import Prompt, Prompts, load_prompts
from marsjax.systems.research import Research
from marsjax.systems.single import Single
from marsjax.systems.svc import SolverVerifierCorrector
from marsjax.tools.python.sandbox import run_python
from marsjax.tools.toolbox import Toolbox

__all__ = [
    "Agent",
    "AllowedCalls",
    "Context",
    "CutOff",
    "EnvironmentSystem",
    "Group",
    "Legend",
    "LoadedSystem",
    "MarsjaxError",
    "Outage",
    "Prompt",
    "PromptTooLong",
    "Prompts",
    "ReplyFormat",
    "Research",
    "Role",
    "Score",
    "Single",
    "SolverVerifierCorrector",
    "System",
    "Task",
    "ToolLoop",
    "Toolbox",
    "Trait",
    "Turn",
    "compare",
    "evaluate",
    "export",
    "grade_boxed",
    "grade_exact",
    "grade_f1",
    "grade_math",
    "load",
    "load_prompts",
    "load_tasks",
    "option",
    "run_python",
    "stateless",
    "train",
]
