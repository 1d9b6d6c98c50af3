"""A run's settings, gathered from the parts that they configure."""

import dataclasses
import inspect
from collections.abc import Iterable, Sequence

from marsjax.agents.system import System, roles_of
from marsjax.data.task_sets import TaskConfig
from marsjax.engine.hosts import HostConfig
from marsjax.errors import MarsjaxError, require
from marsjax.flags import flagfiles
from marsjax.flags.parser import Flags, peek
from marsjax.grpo import Objective
from marsjax.kernels import experts
from marsjax.learner.config import LearnerConfig, OptimizerConfig
from marsjax.models.lora import LoraConfig
from marsjax.options import Options, option
from marsjax.report.page import ReportConfig
from marsjax.rollout.pipeline import PipelineConfig
from marsjax.sampler.config import SamplerConfig
from marsjax.store.checkpoints import CheckpointConfig
from marsjax.training.profiling import ProfileConfig


@dataclasses.dataclass(frozen=True)
class PolicyConfig(Options):
    """What training and every use of a trained model have in common."""

    system: str = option("svc", "single, svc, research, module:Class or file.py:Class.")
    model: str = option("", "A Hugging Face name or folder, or tiny for a built-in random model.")
    seed: int = option(0, "Seeds the data order and all sampling.", minimum=0, maximum=2**32 - 1)
    mesh: str = option("auto", "auto, or sizes of data, fsdp, expert and tensor: fsdp=4,tensor=2.")
    dtype: str = option(
        "auto",
        "For compute; auto is float32 on a CPU and bfloat16 elsewhere. Weights stay float32.",
        choices=("auto", "float32", "bfloat16"),
    )
    experts_backend: str = option(
        "auto", "The back end of a mixture of experts' products.", choices=experts.BACKENDS
    )
    compilation_cache: str = option(
        "", "A folder or bucket for compiled programs, or none; by default under ~/.cache/marsjax."
    )


@dataclasses.dataclass(frozen=True)
class RunConfig(PolicyConfig):
    run_dir: str = option("", "The run folder; by default under runs/, named after the flags.")
    steps: int = option(100, "Updates in all; 0 only evaluates.", minimum=0)
    max_nonfinite_updates: int = option(3, "Stop after this many in a row.", minimum=1)


@dataclasses.dataclass(frozen=True)
class EvalSampling(Options):
    eval_temperature: float = option(0.6, "Every role's temperature in evaluation.", minimum=0)
    eval_top_p: float = option(0.95, "Every role's top-p in evaluation.", above=0, maximum=1)

    @property
    def sampling(self) -> dict[str, float]:
        return {"temperature": self.eval_temperature, "top_p": self.eval_top_p, "top_k": 0}


@dataclasses.dataclass(frozen=True)
class EvalConfig(EvalSampling):
    eval_data: str = option(
        "", "A task file, arithmetic_test or facts_test; with none, no evaluation."
    )
    eval_every: int = option(0, "Updates between evaluations; 0 is first and last only.", minimum=0)
    eval_tasks: int = option(0, "Use only the first tasks of --eval_data; 0 uses all.", minimum=0)


@dataclasses.dataclass(frozen=True)
class SystemConfig:
    """Each part's fields are flags, under their own names."""

    run: PolicyConfig
    system: System
    sampler: SamplerConfig
    hosts: HostConfig

    def __post_init__(self) -> None:
        try:
            inspect.signature(self.system.grader).bind("", ())
        except TypeError as error:
            raise MarsjaxError(f"--grader must take a text and its answers: {error}") from error
        except ValueError:
            pass  # a built-in need not tell its signature
        require(self.role_names, f"--system={self.run.system} has no Role among its fields")

    def require_roles(self, flag: str, names: Iterable[str]) -> None:
        roles = self.role_names
        for name in names:
            require(name in roles, f"--{flag}: {name!r} is not one of {', '.join(roles)}")

    @property
    def role_names(self) -> list[str]:
        return [role.name for role in roles_of(self.system)]

    @property
    def sampler_backends(self) -> tuple[str, str]:
        return self.sampler.paged_backend, self.run.experts_backend

    @property
    def longest(self) -> int:
        """The most tokens that a prompt and its reply can come to."""
        return max(role.max_prompt_tokens + role.max_tokens for role in roles_of(self.system))


@dataclasses.dataclass(frozen=True)
class TrainConfig(SystemConfig):
    run: RunConfig
    tasks: TaskConfig
    pipeline: PipelineConfig
    objective: Objective
    learner: LearnerConfig
    optimizer: OptimizerConfig
    lora: LoraConfig
    evaluation: EvalConfig
    checkpoints: CheckpointConfig
    profile: ProfileConfig
    report: ReportConfig

    def __post_init__(self) -> None:
        require(self.run.model, "--model is needed; try --flagfile=quickstart")
        super().__post_init__()
        self.require_roles("train_roles", self.pipeline.train_roles)


def training_flags(arguments: Sequence[str], config: type[TrainConfig]) -> Flags:
    """Returns the parsed flags of a command that takes all of training's."""
    arguments = list(flagfiles.expand(arguments))
    # With 8-bit keys and values the sampler's policy is not quite the learner's, and truncated
    # importance weights correct the gradient for that.
    quantised = peek(arguments, "kv_cache_dtype") == "float8"
    defaults = {"importance_cap": "2"} if quantised else {}
    return Flags.with_system(arguments, config, RunConfig.system, defaults=defaults)
