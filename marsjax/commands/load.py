"""`marsjax.load`, and the start-up that `evaluate` and `ask` share with it."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import jax

from marsjax.agents.runtime import RolloutConfig
from marsjax.commands.config import LoadConfig
from marsjax.commands.parsing import inference_flags
from marsjax.engine.cluster import join
from marsjax.engine.compilation import keep_compilations, prepare_xla
from marsjax.engine.hosts import Hosts
from marsjax.engine.inference import InferenceEngine
from marsjax.engine.weights_source import WeightsSource
from marsjax.errors import require
from marsjax.rollout.driver import Driver
from marsjax.rollout.serving import LoadedSystem
from marsjax.services.endpoint import sampling_fields
from marsjax.store.checkpoint_folder import quieten_orbax


def load(arguments: Sequence[str]) -> LoadedSystem:
    """Returns the system that these flags describe, ready to answer questions."""
    config = LoadConfig(**inference_flags(arguments, LoadConfig).build())
    require(jax.process_count() == 1, "marsjax.load works on one host; evaluate and ask on many")
    keep_compilations(config.devices.compilation_cache)
    config.system.prepare()
    engine = _engine(config, Hosts())
    settings = dataclasses.replace(rollout_config(config, engine), record_events=False)
    return LoadedSystem(config.system, Driver(engine.new_sampler(), settings, deterministic=False))


@contextlib.contextmanager
def open_engine(config: LoadConfig) -> Iterator[InferenceEngine | None]:
    """Yields the engine on process 0. Other hosts follow that one to its end, and then get None."""
    quieten_orbax()
    prepare_xla(config.engine.backends)
    keep_compilations(config.devices.compilation_cache)
    with join(config.hosts) as hosts:
        if hosts.index == 0:
            config.system.prepare()
            yield _engine(config, hosts)
        else:
            hosts.follow(_engine(config, hosts).worker)
            yield None


def rollout_config(config: LoadConfig, engine: InferenceEngine) -> RolloutConfig:
    """Returns the settings of the command's tasks, once every endpoint has answered a request."""
    seed, max_tokens = config.run.seed, config.max_sequence_tokens
    settings = config.sampling.rollout_config(engine.chat, seed, max_tokens)
    temperature, top_p = config.sampling.eval_temperature, config.sampling.eval_top_p
    sampling = {
        role.name: sampling_fields(role.max_tokens, temperature, top_p, role.thinking)
        for role in config.roles
    }
    return dataclasses.replace(settings, endpoints=config.endpoints.connect(sampling))


def _engine(config: LoadConfig, hosts: Hosts) -> InferenceEngine:
    run = config.run
    if run.run_dir:
        source = WeightsSource.of_run(run.run_dir, run.step, run.model, run.chat_template, hosts)
    else:
        source = WeightsSource.of_model(run.model, run.chat_template)
    return InferenceEngine(config.engine, source, hosts)
