"""The whole config of a training run, and the parts of it that every command with a system has.

A whole config has one field for each part, and a part is a dataclass whose own fields are flags.
A part lies beside the code that it configures, so a new flag is one more field there.
"""

import dataclasses
import inspect
from collections.abc import Iterable

from marsjax.core.agents.grading import grader_arguments, reads_task
from marsjax.core.agents.system import System, require_scores
from marsjax.core.agents.turns import Role
from marsjax.core.learner.config import LearnerConfig, OptimizerConfig
from marsjax.core.model.lora import LoraConfig
from marsjax.core.objective import Objective
from marsjax.core.records import Task
from marsjax.core.rollout.config import PipelineConfig, role_trains
from marsjax.core.sampler.config import SamplerConfig
from marsjax.data.task_sets import TaskConfig
from marsjax.errors import MarsjaxError, require
from marsjax.evaluation.config import EvalSampling
from marsjax.options import Options, Trait, option
from marsjax.report.page import ReportConfig
from marsjax.report.trackers.feed import TrackerConfig
from marsjax.services.endpoint import Endpoint, EndpointConfig, sampling_fields
from marsjax.startup.cluster import HostConfig
from marsjax.startup.config import DeviceConfig, EngineConfig
from marsjax.store.checkpoint_folder import CheckpointConfig
from marsjax.store.identity import Settings
from marsjax.tools.toolbox import Toolbox
from marsjax.training.monitor import ProfileConfig
from marsjax.training.validation import ValidationConfig
from marsjax.training.warm_start import WarmStartConfig


@dataclasses.dataclass(frozen=True)
class PolicyFlags(Options):
    """Which system runs, on which model."""

    system: str = option(
        "svc",
        "The multi-agent system: single, svc, research, agent, environment, or your own class as "
        "module:Class or file.py:Class.",
    )
    model: str = option(
        "",
        "The model: a Hugging Face name or folder; a run folder, as RUN or RUN@step; the built-in "
        "puzzler; or random weights, as tiny or random:layers=4,hidden=96. When a command uses a "
        "trained run, this says where that run's model is now, if it has moved.",
        Trait.NOT_INHERITED | Trait.PATH,
    )
    chat_template: str = option(
        "",
        "A Jinja file that replaces the model's chat template.",
        Trait.NOT_INHERITED | Trait.PATH,
    )
    seed: int = option(
        0, "The seed of the data order and of all sampling.", minimum=0, maximum=2**32 - 1
    )


@dataclasses.dataclass(frozen=True)
class RunFlags(PolicyFlags):
    """Where a training run is kept, and how long it lasts."""

    run_dir: str = option(
        "", "The run folder. By default it is under runs/, and is named after the other flags."
    )
    steps: int = option(
        100,
        "The total number of updates. With 0, the command only evaluates the latest checkpoint, "
        "or the model if there is none.",
        Trait.FREE_TO_CHANGE | Trait.COMPARED,
        minimum=0,
    )
    max_nonfinite_updates: int = option(
        3,
        "The run stops after this many updates in a row whose gradient is not finite. Such an "
        "update is never applied.",
        minimum=1,
    )


@dataclasses.dataclass(frozen=True)
class SystemConfig:
    """The parts that every command which runs a system has."""

    run: PolicyFlags
    devices: DeviceConfig
    system: System
    sampler: SamplerConfig
    endpoints: EndpointConfig
    hosts: HostConfig
    settings: Settings = dataclasses.field(kw_only=True, compare=False, repr=False)
    """The same flags as text, for `flags.txt` and for identity."""

    def __post_init__(self) -> None:
        try:
            args, kwargs = grader_arguments(self.system.grader, "", Task("", ()))
            inspect.signature(self.system.grader).bind(*args, **kwargs)
        except TypeError as error:
            expected = "a text and its answers, or a text and a parameter named task"
            raise MarsjaxError(f"--grader must take {expected}: {error}") from error
        except ValueError:
            pass  # a built-in need not tell its signature
        require(self.role_names, f"--system={self.run.system} has no Role among its fields")
        self._require_roles("frozen_roles", self.sampler.frozen_roles)
        self._require_roles("endpoint_roles", self.endpoints.endpoint_roles)

    @property
    def roles(self) -> list[Role]:
        """The system's roles, in the order of its fields."""
        return list(self.system.declare_roles())

    @property
    def role_names(self) -> list[str]:
        """The names of the system's roles, in the order of its fields."""
        return [role.name for role in self.roles]

    @property
    def needs_references(self) -> bool:
        """Whether each task needs an answer. It does not if the grader reads the task itself."""
        return not reads_task(self.system.grader)

    @property
    def searches(self) -> bool:
        """Whether the system has a search tool, with which it should find a task's passage."""
        return isinstance(self.system, Toolbox) and bool(
            {"search", "scholar"} & {*self.system.tools}
        )

    @property
    def max_sequence_tokens(self) -> int:
        """The most tokens that any role's prompt and reply can come to."""
        return max(role.max_prompt_tokens + role.max_tokens for role in self.system.declare_roles())

    def connect_endpoints(self, sampling: EvalSampling) -> dict[str, Endpoint]:
        """Returns the remote models by role, once each has answered a request."""
        temperature, top_p = sampling.eval_temperature, sampling.eval_top_p
        fields = {
            role.name: sampling_fields(role.max_tokens, temperature, top_p, role.thinking)
            for role in self.roles
        }
        return self.endpoints.connect(fields)

    def _require_roles(self, flag_name: str, names: Iterable[str]) -> None:
        roles = self.role_names
        for name in names:
            require(
                name in roles,
                f"--{flag_name}: {name!r} is not one of {', '.join(roles)}; if the flag comes from "
                f"a run or a file, --{flag_name}= clears it",
            )


@dataclasses.dataclass(frozen=True)
class TrainConfig(SystemConfig):
    """The config of `marsjax train`."""

    run: RunFlags
    tasks: TaskConfig
    warm_start: WarmStartConfig
    pipeline: PipelineConfig
    objective: Objective
    learner: LearnerConfig
    optimizer: OptimizerConfig
    lora: LoraConfig
    evaluation: ValidationConfig
    checkpoints: CheckpointConfig
    profile: ProfileConfig
    report: ReportConfig
    tracking: TrackerConfig

    def __post_init__(self) -> None:
        require(self.run.model, "--model is needed; try --flagfile=puzzles")
        super().__post_init__()
        if self.evaluation.eval_data:
            require_scores(self.system)
        self._require_roles("train_roles", self.pipeline.train_roles)
        self._require_roles("role_weights", self.learner.weight_of_role)
        for role in self.pipeline.train_roles:
            require(
                role not in self.fixed_roles,
                f"--train_roles names {role}, which --frozen_roles or --endpoint_roles has too",
            )
        require(
            self.trained_roles or not self.run.steps,
            "--frozen_roles and --endpoint_roles leave no role to train",
        )

    @property
    def fixed_roles(self) -> frozenset[str]:
        """The roles that the starting weights or another model play."""
        return frozenset(self.sampler.frozen_roles + self.endpoints.endpoint_roles)

    @property
    def trained_roles(self) -> list[str]:
        """The roles whose groups give a gradient."""
        chosen = self.pipeline.train_roles
        return [role for role in self.role_names if role_trains(role, chosen, self.fixed_roles)]

    @property
    def engine(self) -> EngineConfig:
        """The engine's share of the config."""
        return EngineConfig(
            devices=self.devices,
            sampler=self.sampler,
            max_sequence_tokens=self.max_sequence_tokens,
            objective=self.objective,
            learner=self.learner,
            optimizer=self.optimizer,
            lora=self.lora,
            roles=tuple(self.role_names),
            deterministic=self.pipeline.deterministic,
        )
