"""A checkpoint or any model, set up to play a system and not to learn."""

import contextlib
import dataclasses
import re
import typing
from collections.abc import Iterator, Sequence

import jax

from marsjax.agents.chat import Chat
from marsjax.agents.context import Listener, Stage
from marsjax.commands.config import EvalSampling, PolicyConfig, SystemConfig, TrainConfig
from marsjax.engine.compilation import keep_compilations, prepare_xla, tune_compiler
from marsjax.engine.hosts import Hosts, join
from marsjax.engine.kernel_checks import checked_sampler
from marsjax.engine.spec import sampler_alone
from marsjax.errors import require
from marsjax.flags import flagfiles
from marsjax.flags.parser import Flags, peek
from marsjax.models.layer_buffers import split_in_place
from marsjax.models.lora import LoraConfig, trainable
from marsjax.models.source import open_model
from marsjax.options import option
from marsjax.rollout.driver import Driver
from marsjax.rollout.serving import LoadedSystem
from marsjax.sampler.device import SamplerDevice
from marsjax.sampler.sampler import Sampler
from marsjax.services.endpoint import EndpointConfig
from marsjax.storage import digest
from marsjax.store.checkpoints import quieten_orbax
from marsjax.store.saved_run import SavedRun, lora_of

# These suited the run's devices, or saved it time.
_NOT_INHERITED = re.compile(
    r"--(run_dir|model|mesh|cache_tokens|kv_cache_dtype|(paged|experts)_backend|compilation_cache"
    r"|eval_(tasks|solver_only))="
)


@dataclasses.dataclass(frozen=True)
class SourceConfig(PolicyConfig):
    run_dir: str = option("", "A run, whose weights and flags are used; or give --model.")
    step: int | None = option(None, "A checkpoint, or 0 for untrained; else the latest.", minimum=0)


@dataclasses.dataclass(frozen=True)
class PlayConfig(SystemConfig):
    run: SourceConfig
    sampling: EvalSampling
    endpoints: EndpointConfig

    def __post_init__(self) -> None:
        require(self.run.run_dir or self.run.model, "--run_dir or --model is needed")
        require(self.run.run_dir or self.run.step is None, "--step needs --run_dir")
        super().__post_init__()
        self.require_roles("endpoint_roles", self.endpoints.endpoint_roles)


def play_flags(arguments: Sequence[str], config: type[PlayConfig], rest: str = "") -> Flags:
    """Over the flags of any `--run_dir`. A flag file may hold flags that only training has."""
    of_training = _flag_names(TrainConfig) - _flag_names(config)
    given = [
        argument
        for argument in flagfiles.expand(arguments)
        if argument in arguments or _name(argument) not in of_training
    ]
    saved = SavedRun(run_dir).arguments if (run_dir := peek(given, "run_dir")) else []
    inherited = [argument for argument in saved if not _NOT_INHERITED.match(argument)]
    if "eval_data" not in _flag_names(config):  # nothing is graded, so the judge may be down
        inherited = [each for each in inherited if _name(each) not in ("judge_url", "judge_model")]
    return Flags.with_system(given, config, PolicyConfig.system, inherited, rest)


class Policy:
    def __init__(self, config: PlayConfig, hosts: Hosts) -> None:
        source = config.run
        self.run = SavedRun(source.run_dir) if source.run_dir else None
        self.step, self._checksums, lora = None, {}, LoraConfig()
        if self.run:
            step, host = self.run.checkpoint(source.step or None)
            self.step = 0 if source.step == 0 else hosts.start(step)
            if self.step not in (0, step):  # the run is still going, and saved as the hosts looked
                _, host = self.run.checkpoint(self.step)
            self._model = self.run.source_model(host, source.model)
            if self.step:
                lora, self._checksums = lora_of(host), host["checksums"]
        else:
            self._model = open_model(source.model)
        self.source = f"step {self.step} of {source.run_dir}" if self.run else source.model
        tune_compiler(jax.devices())
        setup = sampler_alone(config, self._model, lora, jax.devices())
        hosts.start()  # so that a fault on process 0 reaches the others before they check kernels
        self._device = SamplerDevice(checked_sampler(setup, config))
        self.slots = self._device.setup.shapes.slots
        self.digest = digest([self._model.digest, self._checksums], 8)
        self.template_digest = digest(self._model.tokenizer.chat_template, 8)
        chat = Chat(self._model.tokenizer, self._model.end_tokens)
        players = {} if hosts.index else config.endpoints.players()
        seed, sampling = f"{source.seed}/eval", config.sampling.sampling
        self._stage = Stage(chat, seed, config.longest, sampling, players)
        hosts.mirror(self._device, *SamplerDevice.COMMANDS)
        hosts.mirror(self, "load_weights")

    def driver(self, listener: Listener | None = None) -> Driver:
        """Loads the weights, for this driver alone."""
        self.load_weights()
        stage = dataclasses.replace(self._stage, listener=listener)
        return Driver(Sampler(self._device, stage.chat.decode), stage, deterministic=False)

    def load_weights(self) -> None:
        like, weights = self._device.setup.stacked_weights, {}
        if self.run and self.step:
            for name in trainable(like):
                checksum = self._checksums[key := f"weights/{name}"]["sum"]
                weights[name] = self.run.checkpoints.read_array(
                    self.step, key, checksum, like[name]
                )
        if len(weights) < len(like):
            weights |= self._model.files.load(like)
        split_in_place(weights)
        self._device.load(weights)


@contextlib.contextmanager
def opened(config: PlayConfig) -> Iterator[Policy | None]:
    """None on every host but process 0, once that has finished."""
    quieten_orbax()
    prepare_xla(config.sampler_backends)
    keep_compilations(config.run.compilation_cache)
    with join(config.hosts) as hosts:
        if hosts.index:
            Policy(config, hosts)
            hosts.follow(between=lambda: None)
            yield None
        else:
            config.system.prepare()
            yield Policy(config, hosts)


def load(arguments: Sequence[str]) -> LoadedSystem:
    config = PlayConfig(**play_flags(arguments, PlayConfig).build())
    require(jax.process_count() == 1, "marsjax.load works on one host; evaluate and ask on many")
    keep_compilations(config.run.compilation_cache)
    config.system.prepare()
    return LoadedSystem(config.system, Policy(config, Hosts()).driver())


def _flag_names(config: type) -> set[str]:
    parts = typing.get_type_hints(config).values()
    return {field.name for part in parts for field in dataclasses.fields(part)}


def _name(argument: str) -> str:
    name, has_value, _ = argument.lstrip("-").partition("=")
    return name if has_value else name.removeprefix("no")
