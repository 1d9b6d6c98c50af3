"""The sampler's jitted programs: prefill, page copies and multi-step decode."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, UInt8

from marsjax import mesh as meshes
from marsjax.kernels.paged_attention import PagedKernel, paged_attention
from marsjax.kernels.products import with_matrix
from marsjax.models.config import ModelConfig
from marsjax.models.decoder import Decoder, Routing, Weights, abstract_weights, for_inference
from marsjax.sampler.commands import CopyCommand, DecodeCommand, PrefillCommand
from marsjax.sampler.config import Shapes
from marsjax.sampler.draw import draw

Cache = Float[Array, "replicas layers*pages page_size 2*kv_heads head_dim"]
"""One pool for all layers, so that a scanned layer updates its own pages in place."""

_BY_REPLICA = P(meshes.BATCH)
_CACHE = P(meshes.BATCH, None, None, "tensor")
_BY_TENSOR = P(meshes.BATCH, None, "tensor")


@dataclasses.dataclass(frozen=True)
class Setup:
    """All that the programs are compiled for."""

    model: ModelConfig
    mesh: Mesh
    dtype: Any
    vocab_size: int
    shapes: Shapes
    end_tokens: frozenset[int]
    attention: PagedKernel
    records_routes: bool = False

    @functools.cached_property
    def weights(self) -> dict[str, jax.ShapeDtypeStruct]:
        return abstract_weights(self.model, self.mesh, meshes.SAMPLER_LAYOUT, self.dtype)


class Decoded(NamedTuple):
    tokens: Int[Any, "replicas slots decode_steps"]
    """-1 after a reply has ended."""
    logprobs: Float[Any, "replicas slots decode_steps"]
    routes: UInt8[Any, "replicas slots decode_steps layers*experts_per_token"] | None
    """Of the position that predicted each token."""


@functools.partial(jax.jit, static_argnums=0)
def sampling_weights(setup: Setup, weights: Weights) -> Weights:
    shardings = {name: setup.weights[name].sharding for name in weights}
    return jax.lax.with_sharding_constraint(for_inference(weights, setup.dtype), shardings)


def abstract_cache(setup: Setup) -> jax.ShapeDtypeStruct:
    model, shapes = setup.model, setup.shapes
    page = shapes.page_size, 2 * model.kv_heads, model.head_dim
    shape = shapes.replicas, model.layers * (shapes.pages + 1), *page
    return jax.ShapeDtypeStruct(shape, setup.dtype, sharding=NamedSharding(setup.mesh, _CACHE))


@functools.partial(jax.jit, static_argnums=0)
def empty_cache(setup: Setup) -> Cache:
    like = abstract_cache(setup)
    return jax.lax.with_sharding_constraint(jnp.zeros(like.shape, like.dtype), like.sharding)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def prefill(setup: Setup, weights: Weights, cache: Cache, command: PrefillCommand) -> Cache:
    return _forward(setup, Decoder.bind(setup.model, weights), cache, command)[1]


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def copy_pages(setup: Setup, cache: Cache, command: CopyCommand) -> Cache:
    @jax.shard_map(mesh=setup.mesh, in_specs=(_CACHE, _BY_REPLICA), out_specs=_CACHE)
    def on_device(cache: Array, command: CopyCommand) -> Array:
        # A slice at a time: for a gather of whole pages, the TPU compiler copies the whole cache.
        def copy(n: Array, layers: Array) -> Array:
            page = jax.lax.dynamic_index_in_dim(layers, command.sources[0, n], 1)
            return jax.lax.dynamic_update_index_in_dim(layers, page, command.destinations[0, n], 1)

        layers = cache.reshape(setup.model.layers, -1, *cache.shape[2:])
        copies = jnp.count_nonzero(command.destinations)
        return jax.lax.fori_loop(0, copies, copy, layers).reshape(cache.shape)

    return on_device(cache, command)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def decode(
    setup: Setup, weights: Weights, cache: Cache, command: DecodeCommand
) -> tuple[Cache, Decoded]:
    """Up to `decode_steps` tokens for each slot. It stops early once every reply has ended."""
    decoder = Decoder.bind(setup.model, weights)
    replicas, slots = command.tokens.shape
    end_tokens = jnp.array(sorted(setup.end_tokens))

    def unfinished(state: Any) -> Array:
        step, live = state[:2]
        return (step < setup.shapes.decode_steps) & live.any()

    def one_token(state: Any) -> Any:
        step, live, tokens, cache, out = state
        positions = jnp.where(live, command.positions + step, 0)
        page_table = jnp.where(live[..., None], command.page_table, 0)
        page_index = positions[..., None] // setup.shapes.page_size
        feed = PrefillCommand(
            tokens=tokens,
            positions=positions,
            write_pages=jnp.take_along_axis(page_table, page_index, -1)[..., 0],
            kv_lengths=positions + 1,
            query_starts=jnp.tile(jnp.arange(slots + 1), (replicas, 1)),
            page_table=page_table,
        )
        hidden, cache, routing = _forward(setup, decoder, cache, feed)
        logits = with_matrix(hidden, decoder.unembedding(setup.dtype), jnp.float32)
        # Split first and then gathered, or the compiler gathers the output matrix instead.
        for spec in (_BY_TENSOR, _BY_REPLICA):
            logits = jax.lax.with_sharding_constraint(logits, NamedSharding(setup.mesh, spec))
        tokens, logprobs = draw(
            logits[..., : setup.vocab_size],
            jax.vmap(jax.vmap(_uniforms))(command.keys, positions),
            command.temperature,
            command.top_p,
            command.top_k,
        )
        routes = None
        if routing is not None and setup.records_routes:
            routes = routing.routes.reshape(replicas, -1, slots).swapaxes(1, 2)
        new = Decoded(jnp.where(live, tokens, -1), logprobs, routes)
        out = jax.tree.map(lambda whole, column: whole.at[:, :, step].set(column), out, new)
        live &= (step + 1 < command.budgets) & ~jnp.isin(tokens, end_tokens)
        return step + 1, live, tokens, cache, out

    shape = replicas, slots, setup.shapes.decode_steps
    width = setup.model.layers * setup.model.experts_per_token
    routes = jnp.zeros((*shape, width), jnp.uint8) if setup.records_routes else None
    out = Decoded(jnp.full(shape, -1, jnp.int32), jnp.zeros(shape, jnp.float32), routes)
    start = 0, command.budgets > 0, command.tokens, cache, out
    *_, cache, out = jax.lax.while_loop(unfinished, one_token, start)
    return cache, jax.lax.with_sharding_constraint(out, meshes.replicated(setup.mesh))


def _uniforms(key: Array, position: Array) -> Array:
    key = jax.random.wrap_key_data(key, impl="threefry2x32")
    return jax.random.uniform(jax.random.fold_in(key, position), (2,))


def _forward(
    setup: Setup, decoder: Decoder, cache: Cache, feed: PrefillCommand
) -> tuple[Array, Cache, Routing | None]:
    shapes = setup.shapes

    @jax.shard_map(
        mesh=setup.mesh,
        in_specs=(_BY_REPLICA, _CACHE, P(), _BY_TENSOR, _BY_TENSOR, _BY_TENSOR),
        out_specs=(_CACHE, _BY_TENSOR),
        check_vma=False,
    )
    def attend(feed: Any, cache: Array, layer: Array, q: Array, k: Array, v: Array) -> Any:
        feed = PrefillCommand(*(column[0] for column in feed))
        first = layer * (shapes.pages + 1)
        kv = jnp.stack([k[0], v[0]], 2).reshape(len(feed.tokens), -1, k.shape[-1])
        cache = cache.at[0, first + feed.write_pages, feed.positions % shapes.page_size].set(kv)
        where = feed.kv_lengths, first + feed.page_table, feed.query_starts
        out = paged_attention(q[0], cache[0], *where, setup.attention)
        return cache, out[None]

    return decoder(
        feed.tokens,
        feed.positions,
        functools.partial(attend, feed),
        cache,
        mesh=setup.mesh,
        dtype=setup.dtype,
    )
