"""The learner's jitted programs: score a micro-batch, add its gradient, take a step."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from marsjax.core.learner.config import OptimizerConfig
from marsjax.core.learner.packing import Batch
from marsjax.core.model.config import Kind, ModelConfig
from marsjax.core.model.decoder import (
    Decoder,
    Weights,
    abstract_weights,
    for_inference,
    works_in_float32,
)
from marsjax.core.model.execution import Execution
from marsjax.core.model.lora import first_adapter_for_all, trainable
from marsjax.core.objective import Objective, TokenStats, grpo_loss
from marsjax.devices import mesh as meshes
from marsjax.kernels.delta_rule_tree import tree_delta_rule
from marsjax.kernels.experts import XLA_EXPERTS, ExpertsKernel
from marsjax.kernels.logprobs import LossKernel, token_logprobs
from marsjax.kernels.tree_attention import TreeKernel, tree_attention

Losses = tuple[Any, TokenStats]
"""A micro-batch's loss, which is a scalar array, and its token statistics."""


@dataclasses.dataclass(frozen=True)
class Setup:
    """The static argument of the learner's programs: all that they are compiled for."""

    model: ModelConfig
    mesh: Mesh
    dtype: Any
    vocab_size: int
    kernel: LossKernel
    objective: Objective
    optimizer: OptimizerConfig
    remat: bool
    attention: TreeKernel
    """The kernel of the layers with full attention."""
    experts: ExpertsKernel = XLA_EXPERTS
    keeps_attention: bool = False
    """Whether `remat` saves attention's output, and so does not compute it again."""
    window_attention: TreeKernel | None = None
    chunk_size: int = 1
    """The tokens in a chunk of the recurrent layers; 1 for a model with none."""

    @functools.cached_property
    def weights(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shapes, dtypes and shardings of the weights that the programs take."""
        return held_weights(self.model, self.mesh, self.dtype)

    @functools.cached_property
    def supervised(self) -> "Setup":
        """The setup whose gradient is the log-likelihood's alone, given advantages of 1."""
        plain = dataclasses.replace(
            self.objective,
            policy_loss="ppo",
            kl_weight=0,
            entropy_bonus=0,
            importance_cap=0,
            importance_mask=(),
        )
        return dataclasses.replace(self, objective=plain)


def held_weights(model: ModelConfig, mesh: Mesh, dtype: Any) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the shapes, dtypes and shardings in which the learner holds the weights.

    Trainable weights are float32. Frozen ones have the sampler's layout, so that both share them.
    """
    frozen = abstract_weights(model, mesh, meshes.SAMPLER_LAYOUT, dtype)
    return frozen | trainable(abstract_weights(model, mesh, meshes.LEARNER_LAYOUT))


class TrainState(NamedTuple):
    """The weights that train, and Adam's state for them. All but the count are float32.

    Checkpoints use these field names.
    """

    weights: Weights
    adam_mean: Weights
    adam_variance: Weights
    adam_count: Int[Array, ""]


@functools.partial(jax.jit, static_argnums=0)
def zeros_like(setup: Setup, weights: Weights) -> Weights:
    """Returns zeros with the shapes and shardings of `weights`."""
    return _sharded(setup, jax.tree.map(jnp.zeros_like, weights))


zeroed = jax.jit(zeros_like, static_argnums=0, donate_argnums=1, keep_unused=True)
"""`zeros_like`, but in the memory of the weights that it is given."""


@functools.partial(jax.jit, static_argnums=0)
def frozen_copy(setup: Setup, weights: Weights) -> Weights:
    """Returns a copy of the weights in the compute dtype, as the KL term's reference."""
    return _sharded(setup, for_inference(weights, setup.dtype))


@functools.partial(jax.jit, static_argnums=0)
def copy_first_adapter(setup: Setup, adapters: Weights) -> Weights:
    """Returns the adapters with every role's replaced by a copy of the first."""
    return _sharded(setup, first_adapter_for_all(adapters, setup.model))


@functools.partial(jax.jit, static_argnums=0)
def score(setup: Setup, weights: Weights, batch: Batch) -> Float[Array, "rows targets"]:
    """Returns each target's log-prob, with no gradient."""
    return _replicated(setup, _logprobs(setup, weights, batch)[0])


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def add_gradient(
    setup: Setup, weights: Weights, total: Weights, batch: Batch
) -> tuple[Weights, Losses]:
    """Returns `total` plus the micro-batch's gradient, and its loss and token statistics."""

    def loss(trained: Weights) -> tuple[Array, TokenStats]:
        logp, entropy, routing_disagreement = _logprobs(setup, weights | trained, batch)
        total, stats = grpo_loss(logp, entropy, batch.targets, setup.objective)
        return total, stats._replace(routing_disagreement=routing_disagreement)

    # Each layer adds to the total in place, so that no second gradient is ever whole.
    value, backward, stats = jax.vjp(loss, trainable(weights), has_aux=True)
    sums = jax.tree.map(jax.new_ref, total)
    backward.with_refs(sums)(jnp.ones_like(value))  # type: ignore[attr-defined]  # JAX says Callable
    return _sharded(setup, jax.tree.map(jax.freeze, sums)), _replicated(setup, (value, stats))


@functools.cache
def step_program(setup: Setup) -> Any:
    """Returns `_take_step`, jitted so that the state keeps its shardings and its memory.

    The GPU compiler would drop sharding constraints inside its branches, and replicate the state.
    """
    weights = {name: w.sharding for name, w in trainable(setup.weights).items()}
    scalar = meshes.replicated(setup.mesh)
    shardings = TrainState(weights, weights, weights, scalar), scalar, scalar  # type: ignore[arg-type]
    return jax.jit(_take_step, static_argnums=0, donate_argnums=1, out_shardings=shardings)


def _take_step(
    setup: Setup, state: TrainState, gradient: Weights, rate: Float[Array, ""]
) -> tuple[TrainState, Float[Array, ""], Bool[Array, ""]]:
    """Returns the state after a clipped AdamW step, the gradient's norm, and whether it is finite.

    A gradient that is not finite leaves the state unchanged.
    """
    config = setup.optimizer
    norm = optax.tree.norm(gradient)
    finite = jnp.isfinite(norm)
    optimizer = optax.adamw(
        rate,
        config.adam_beta1,
        config.adam_beta2,
        config.adam_epsilon,
        weight_decay=config.weight_decay,
        mask={name: not (works_in_float32(name) or name.endswith(".bias")) for name in gradient},
    )

    def stepped(state: TrainState) -> TrainState:
        # Scaling fuses with the rest; optax's clipping would write the gradient out again.
        clipped = optax.tree.scale(jnp.minimum(1, config.max_grad_norm / norm), gradient)
        moments = {"count": state.adam_count, "mu": state.adam_mean, "nu": state.adam_variance}
        before = optax.tree.set(optimizer.init(state.weights), **moments)
        updates, after = optimizer.update(clipped, before, state.weights)
        return TrainState(
            optax.apply_updates(state.weights, updates),
            optax.tree.get(after, "mu"),
            optax.tree.get(after, "nu"),
            optax.tree.get(after, "count"),
        )

    # This is a branch because a CPU would copy the moments to select between two states.
    return jax.lax.cond(finite, stepped, lambda state: state, state), norm, finite


def _logprobs(setup: Setup, weights: Weights, batch: Batch) -> tuple[Array, Array, Array | None]:
    """Returns each target's log-prob, its entropy and, with replay, its routing disagreement."""
    decoder, (rows, length) = Decoder.bind(setup.model, weights), batch.tokens.shape
    replay = batch.routes
    if replay is not None:  # the host writes a token at a time, and the layers read a layer
        gaps = replay.swapaxes(1, 2).reshape(rows, setup.model.layers, -1, length)
        replay = jnp.cumsum(gaps, axis=2, dtype=jnp.uint16)
    hidden, routing = decoder(
        batch.tokens,
        batch.positions,
        _mixers(setup, batch),
        Execution(setup.mesh, setup.dtype, setup.experts, setup.remat, setup.keeps_attention),
        replay,
        batch.adapters,
    )

    def at_targets(values: Array) -> Array:
        return jax.vmap(lambda row, at: row[at])(values, batch.logit_index)

    logp, entropy = token_logprobs(
        at_targets(hidden),
        decoder.unembedding(setup.dtype),
        batch.labels,
        batch.temperature,
        batch.targets.weight != 0,
        setup.vocab_size,
        setup.kernel,
        setup.model.soft_cap,
        batch.masks,
    )
    if routing is None or replay is None:
        return logp, entropy, None
    return logp, entropy, at_targets(routing.disagrees.mean(1))


def _mixers(setup: Setup, batch: Batch) -> dict[Kind, Callable[..., Array]]:
    """Returns the function with which each kind of layer mixes tokens along the batch's trees."""
    mixers: dict[Kind, Callable[..., Array]] = {}
    if "full" in setup.model.pattern:
        mixers["full"] = tree_attention(batch.subtree_end, setup.attention)
    if kernel := setup.window_attention:
        mixers["window"] = tree_attention(batch.subtree_end, kernel, batch.positions)
    if delta_net := setup.model.delta_net:
        sizes = setup.chunk_size, delta_net.key_dim
        mixers["recurrent"] = tree_delta_rule(batch.positions, setup.mesh, *sizes)
    return mixers


def _sharded(setup: Setup, weights: Any) -> Weights:
    """Returns `weights`, constrained to the learner's shardings."""
    shardings = {name: setup.weights[name].sharding for name in weights}
    return jax.lax.with_sharding_constraint(weights, shardings)


def _replicated(setup: Setup, tree: Any) -> Any:
    """Returns `tree`, constrained to be whole on every device so that any host can read it."""
    return jax.lax.with_sharding_constraint(tree, meshes.replicated(setup.mesh))
