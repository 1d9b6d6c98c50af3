"""The sampler's jitted programs: prefill, page copies, and decoding by chunk or by step."""

import dataclasses
import functools
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, UInt8

from marsjax.core.model.config import Kind, ModelConfig
from marsjax.core.model.decoder import (
    Decoder,
    SplitWeights,
    Weights,
    abstract_weights,
    for_inference,
)
from marsjax.core.model.execution import Execution
from marsjax.core.model.feed_forward import Routing
from marsjax.core.model.layer_buffers import abstract_split, split
from marsjax.core.model.mixers import Mix
from marsjax.core.sampler import mixing
from marsjax.core.sampler.commands import CopyCommand, DecodeCommand, PrefillCommand
from marsjax.core.sampler.config import Shapes, WeightSet
from marsjax.core.sampler.draw import draw
from marsjax.core.sampler.mixing import BY_REPLICA, BY_TENSOR, PAGES, STATES
from marsjax.devices import mesh as meshes
from marsjax.kernels.delta_rule_pooled import States
from marsjax.kernels.experts import XLA_EXPERTS, ExpertsKernel
from marsjax.kernels.matmul import matmul_transposed
from marsjax.kernels.paged_attention import PagedKernel

Pool = Float[Array, "replicas pages page_size 2*kv_heads head_dim"] | States
"""One layer's pages, or its recurrent states with the leading axes [replicas, states]."""

Cache = tuple[Any, ...]
"""A `Pool` for each layer. A page or a state has the same number in all the layers of its kind."""


@dataclasses.dataclass(frozen=True)
class Setup:
    """The static argument of the sampler's programs: all that they are compiled for."""

    model: ModelConfig
    mesh: Mesh
    dtype: Any
    vocab_size: int
    shapes: Shapes
    end_tokens: frozenset[int]
    attention: PagedKernel
    """The kernel of the layers with full attention."""
    cache_dtype: Any
    records_routes: bool = False
    experts: ExpertsKernel = XLA_EXPERTS
    frozen_roles: tuple[str, ...] = ()
    window_attention: PagedKernel | None = None

    @property
    def attention_kernels(self) -> dict[Kind, PagedKernel]:
        """The kernel of each kind of attention that any layer has."""
        return self.model.by_attention_kind(self.attention, self.window_attention)

    @functools.cached_property
    def stacked_weights(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shapes and shardings of the weights as files give them, with the layers stacked."""
        return abstract_weights(self.model, self.mesh, meshes.SAMPLER_LAYOUT, self.dtype)

    @functools.cached_property
    def weights(self) -> SplitWeights:
        """The shapes and shardings of the weights that the programs take."""
        return abstract_split(self.stacked_weights)

    def weights_of(self, role: str) -> tuple[WeightSet, int]:
        """Returns the set of weights that a role samples from, and the index of its adapter."""
        if role in self.frozen_roles:
            return "initial", 0  # at step 0, all adapters act alike
        return "policy", self.model.adapter_of(role)


class Decoded(NamedTuple):
    """The result of one chunk of decoding."""

    tokens: Int[Any, "replicas slots decode_steps"]
    """The sampled tokens; -1 after a reply has ended."""
    logprobs: Float[Any, "replicas slots decode_steps"]
    routes: UInt8[Any, "replicas slots decode_steps layers*experts_per_token"] | None
    """The experts that predicted each token, as in `routes.py`, if they are recorded."""


class Predicted(NamedTuple):
    """What the model predicts for each slot's next token, before one is drawn."""

    logits: Float[Any, "replicas slots vocab"]
    routes: UInt8[Any, "replicas slots layers*experts_per_token"] | None


@functools.partial(jax.jit, static_argnums=0)
def sampling_weights(setup: Setup, weights: Weights) -> SplitWeights:
    """Returns copies of stacked weights in the sampler's type, layout and form."""
    cast = for_inference(weights, setup.dtype)
    gathered = _sharded_like(cast, {name: setup.stacked_weights[name] for name in weights})
    return _sharded_like(split(gathered), {name: setup.weights[name] for name in weights})


def weights_to_convert(setup: Setup, weights: SplitWeights) -> SplitWeights:
    """Returns the weights, or their shapes, that are not yet in the sampler's form."""

    def is_ready(array: Any, wanted: Any) -> bool:
        if isinstance(wanted, tuple):  # only weights of the right type and layout are ever split
            return isinstance(array, tuple)
        same_sharding = array.sharding.is_equivalent_to(wanted.sharding, array.ndim)
        return same_sharding and array.dtype == wanted.dtype

    return {name: w for name, w in weights.items() if not is_ready(w, setup.weights[name])}


def abstract_cache(setup: Setup) -> Cache:
    """Returns the shape, dtype and sharding of each layer's pool."""
    pools = {kind: _abstract_pool(setup, kind) for kind in set(setup.model.pattern)}
    return tuple(pools[kind] for kind in setup.model.pattern)


def _abstract_pool(setup: Setup, kind: Kind) -> Any:
    shapes, net = setup.shapes, setup.model.delta_net

    def array(entry: tuple[int, ...], dtype: Any, spec: Any) -> Any:
        shape = shapes.replicas, shapes.pool_length(kind), *entry
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(setup.mesh, spec))

    if kind == "recurrent" and net:
        memory = net.value_heads, net.key_dim, net.value_dim
        history = net.conv_width - 1, net.key_heads, net.head_channels
        return States(
            array(memory, jnp.float32, STATES.memory), array(history, setup.dtype, STATES.history)
        )
    attention = setup.model.attentions[kind]
    heads = attention.cached_heads(setup.mesh.shape["tensor"])
    return array((shapes.page_size, 2 * heads, attention.head_dim), setup.cache_dtype, PAGES)


def empty_cache(setup: Setup) -> Cache:
    """Returns a cache of zeros."""
    return tuple(empty_pool(setup, kind) for kind in setup.model.pattern)


@functools.partial(jax.jit, static_argnums=(0, 1))
def empty_pool(setup: Setup, kind: Kind) -> Pool:
    """Returns the pool of one layer of a kind, all zeros."""
    like = _abstract_pool(setup, kind)
    return _sharded_like(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like), like)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def prefill(setup: Setup, weights: SplitWeights, cache: Cache, command: PrefillCommand) -> Cache:
    """Returns the cache after the command's tokens. It forms no logits."""
    recurrent = mixing.recurrent_prefill(setup.mesh, command) if setup.model.delta_net else None
    _, cache, _ = _forward(setup, Decoder.bind(setup.model, weights), cache, command, recurrent)
    return cache


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def copy_pages(setup: Setup, cache: Cache, command: CopyCommand) -> Cache:
    """Returns the cache with each source copied to its destination, in all its kind's layers."""
    specs = jax.tree.map(lambda pool: pool.sharding.spec, abstract_cache(setup))

    def copy_all(pools: Any, sources: Array, destinations: Array) -> Any:
        # Pages are copied one by one, since for a gather the TPU compiler copies the whole cache.
        def copy(n: Array, pools: Any) -> Any:
            def within(pool: Array) -> Array:
                page = jax.lax.dynamic_index_in_dim(pool, sources[n], 1)
                return jax.lax.dynamic_update_index_in_dim(pool, page, destinations[n], 1)

            return jax.tree.map(within, pools)

        with jax.named_scope("page_copies"):
            return jax.lax.fori_loop(0, jnp.count_nonzero(destinations), copy, pools)

    @jax.shard_map(mesh=setup.mesh, in_specs=(specs, BY_REPLICA), out_specs=specs)
    def on_device(cache: Cache, command: CopyCommand) -> Cache:
        for index, kind in enumerate(get_args(Kind)):
            if pools := {layer: cache[layer] for layer in setup.model.layers_of(kind)}:
                copies = command.sources[0, index], command.destinations[0, index]
                cache = _with_pools(cache, copy_all(pools, *copies))
        return cache

    return on_device(cache, command)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def decode(
    setup: Setup, weights: SplitWeights, cache: Cache, command: DecodeCommand
) -> tuple[Cache, Decoded]:
    """Returns the new cache, and up to `decode_steps` sampled tokens for each slot.

    It stops early once every reply has ended.
    """
    decoder = Decoder.bind(setup.model, weights)

    def unfinished(state: Any) -> Array:
        step, live = state[:2]
        return (step < setup.shapes.decode_steps) & live.any()

    def one_token(state: Any) -> Any:
        step, live, tokens, cache, out = state
        now = command._replace(tokens=tokens, positions=command.positions + step)
        cache, predicted = _predict(setup, decoder, cache, now, live)
        tokens, logprobs = _draw(setup, now, predicted.logits[..., : setup.vocab_size])
        new = Decoded(jnp.where(live, tokens, -1), logprobs, predicted.routes)
        out = jax.tree.map(lambda whole, column: whole.at[:, :, step].set(column), out, new)
        live &= (step + 1 < command.remaining_tokens) & ~_is_end(setup, tokens)
        return step + 1, live, tokens, cache, out

    shape = *command.tokens.shape, setup.shapes.decode_steps
    width = setup.model.layers * setup.model.experts_per_token
    routes = jnp.zeros((*shape, width), jnp.uint8) if setup.records_routes else None
    out = Decoded(jnp.full(shape, -1, jnp.int32), jnp.zeros(shape, jnp.float32), routes)
    by_slot = _with_slots_states(setup, cache, command)
    start = 0, command.remaining_tokens > 0, command.tokens, by_slot, out
    with jax.named_scope("decode_steps"):
        *_, by_slot, out = jax.lax.while_loop(unfinished, one_token, start)
    cache = _with_states_put_back(setup, cache, by_slot, command)
    return cache, jax.lax.with_sharding_constraint(out, meshes.replicated(setup.mesh))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def predict(
    setup: Setup, weights: SplitWeights, cache: Cache, command: DecodeCommand
) -> tuple[Cache, Predicted]:
    """Returns the new cache and the next token's logits: the first half of a step of `decode`."""
    decoder, live = Decoder.bind(setup.model, weights), command.remaining_tokens > 0
    by_slot = _with_slots_states(setup, cache, command)
    by_slot, predicted = _predict(setup, decoder, by_slot, command, live)
    like = abstract_predicted(setup, command.tokens.shape[1])
    return _with_states_put_back(setup, cache, by_slot, command), _sharded_like(predicted, like)


@functools.partial(jax.jit, static_argnums=0)
def draw_masked(
    setup: Setup,
    command: DecodeCommand,
    predicted: Predicted,
    masks: UInt8[Array, "replicas slots vocab/8"],
) -> tuple[DecodeCommand, Decoded]:
    """Returns the next step's command, and a token for each slot out of those in its mask.

    A token's log-prob is that among the allowed ones.
    """
    allowed = jnp.unpackbits(masks, axis=-1, count=setup.vocab_size, bitorder="little")
    logits = jnp.where(allowed, predicted.logits[..., : setup.vocab_size], -jnp.inf)
    tokens, logprobs = _draw(setup, command, logits)
    live = command.remaining_tokens > 0
    drawn = Decoded(jnp.where(live, tokens, -1), logprobs, predicted.routes)
    drawn = jax.tree.map(lambda column: column[:, :, None], drawn)
    command = command._replace(
        tokens=tokens,
        positions=command.positions + 1,
        remaining_tokens=jnp.where(live & ~_is_end(setup, tokens), command.remaining_tokens - 1, 0),
    )
    return (
        jax.lax.with_sharding_constraint(command, meshes.batch_sharding(setup.mesh)),
        jax.lax.with_sharding_constraint(drawn, meshes.replicated(setup.mesh)),
    )


def abstract_predicted(setup: Setup, slots: int) -> Predicted:
    """Returns the shapes and shardings of what `predict` gives for a bucket of slots."""
    model, shape = setup.model, (setup.shapes.replicas, slots)
    by_drawer = NamedSharding(setup.mesh, _drawn_by(setup, slots))
    logits = jax.ShapeDtypeStruct((*shape, model.vocab_size), jnp.float32, sharding=by_drawer)
    routes = jax.ShapeDtypeStruct(
        (*shape, model.layers * model.experts_per_token),
        jnp.uint8,
        sharding=meshes.batch_sharding(setup.mesh),
    )
    return Predicted(logits, routes if setup.records_routes else None)


def _predict(
    setup: Setup, decoder: Decoder, cache: Cache, command: DecodeCommand, live: Array
) -> tuple[Cache, Predicted]:
    """Runs the model on each live slot's last token. The cache holds its states by slot."""
    replicas, slots = command.tokens.shape
    positions = jnp.where(live, command.positions, 0)
    page_index = positions[..., None] // setup.shapes.page_size

    def pages_in(table: Any) -> tuple[Any, Any]:
        if table is None:
            return None, None
        table = jnp.where(live[..., None], table, 0)
        return jnp.take_along_axis(table, page_index, -1)[..., 0], table

    write_pages, page_table = pages_in(command.page_table)
    window_write_pages, window_table = pages_in(command.window_table)
    feed = PrefillCommand(
        tokens=command.tokens,
        positions=positions,
        adapters=command.adapters,
        write_pages=write_pages,
        kv_lengths=positions + 1,
        query_starts=jnp.tile(jnp.arange(slots + 1), (replicas, 1)),
        page_table=page_table,
        window_write_pages=window_write_pages,
        window_table=window_table,
    )
    # An ended reply's state goes on changing, and is never used again.
    recurrent = mixing.recurrent_decode(setup.mesh)
    hidden, cache, routing = _forward(setup, decoder, cache, feed, recurrent)
    logits = matmul_transposed(hidden, decoder.unembedding(setup.dtype), jnp.float32)
    # Unless the logits are first split by vocabulary, the compiler gathers the output matrix.
    for spec in (BY_TENSOR, _drawn_by(setup, slots)):
        logits = jax.lax.with_sharding_constraint(logits, NamedSharding(setup.mesh, spec))
    if cap := setup.model.soft_cap:
        logits = cap * jnp.tanh(logits / cap)
    routes = None
    if routing is not None and setup.records_routes:
        gaps = jnp.diff(jnp.sort(routing.routes, axis=2), axis=2, prepend=jnp.uint16(0))
        routes = gaps.astype(jnp.uint8).reshape(replicas, -1, slots).swapaxes(1, 2)
    return cache, Predicted(logits, routes)


def _draw(setup: Setup, command: DecodeCommand, logits: Array) -> tuple[Array, Array]:
    """Returns each slot's next token, and its log-prob."""
    uniforms = jax.vmap(jax.vmap(_uniforms))(command.keys, command.positions)
    drawn = draw(logits, uniforms, command.temperature, command.top_p, command.top_k)
    # Unless the tokens are gathered again, the compiler gathers the embedding to look them up.
    return jax.lax.with_sharding_constraint(drawn, NamedSharding(setup.mesh, BY_REPLICA))


def _drawn_by(setup: Setup, slots: int) -> P:
    """Returns the logits' layout: a replica's devices share its slots, if they divide evenly."""
    return BY_REPLICA if slots % setup.mesh.shape["tensor"] else P(meshes.BATCH, "tensor")


def _is_end(setup: Setup, tokens: Array) -> Array:
    return jnp.isin(tokens, jnp.array(sorted(setup.end_tokens)))


def _with_slots_states(setup: Setup, cache: Cache, command: DecodeCommand) -> Cache:
    """Returns the cache with each recurrent layer's pool replaced by the slots' own states."""
    states: Any = command.states
    layers = setup.model.layers_of("recurrent")
    of_slots = {at: mixing.states_of_slots(setup.mesh, cache[at], states) for at in layers}
    return _with_pools(cache, of_slots)


def _with_states_put_back(
    setup: Setup, before: Cache, by_slot: Cache, command: DecodeCommand
) -> Cache:
    """Undoes `_with_slots_states`, given the cache from `before` it."""
    states: Any = command.states
    pools = {
        layer: mixing.with_states_of_slots(setup.mesh, before[layer], states, by_slot[layer])
        for layer in setup.model.layers_of("recurrent")
    }
    return _sharded_like(_with_pools(by_slot, pools), abstract_cache(setup))


def _uniforms(key: Array, position: Array) -> Array:
    """Returns the two random numbers that draw a sequence's token at `position`."""
    key = jax.random.wrap_key_data(key, impl="threefry2x32")
    return jax.random.uniform(jax.random.fold_in(key, position), (2,))


def _forward(
    setup: Setup, decoder: Decoder, cache: Cache, feed: PrefillCommand, recurrent: Mix | None
) -> tuple[Array, Cache, Routing | None]:
    """Runs the model on `feed`, and returns the hidden states, the new cache and any routing."""
    mixers = {
        kind: mixing.attention(setup.mesh, kernel, feed, setup.shapes.pool_length(kind))
        for kind, kernel in setup.attention_kernels.items()
    }
    if recurrent:
        mixers["recurrent"] = recurrent
    execution = Execution(setup.mesh, setup.dtype, setup.experts)
    return decoder.with_cache(feed.tokens, feed.positions, mixers, cache, execution, feed.adapters)


def _with_pools(cache: Cache, pools: dict[int, Any]) -> Cache:
    """Returns the cache with the pools of some layers replaced."""
    return tuple(pools.get(layer, pool) for layer, pool in enumerate(cache))


def _sharded_like(arrays: Any, like: Any) -> Any:
    """Returns `arrays`, constrained to the shardings of the same tree of shapes."""
    return jax.lax.with_sharding_constraint(arrays, jax.tree.map(lambda x: x.sharding, like))
