"""A sum over incoming edges with a weight per edge and head, as attention needs.

It is a JAX primitive so that its transpose can be another gather, under derivatives of any order
and mode. Differentiating the gathers themselves would scatter, which takes 1.5 times as long.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from silva_jax.graph.structure import Graph
from silva_jax.solvers.loops import vary
from silva_jax.solvers.staging import are_rewrites_enabled

_weighted_sum_p = Primitive("weighted_sum")


def weighted_sum(
    graph: Graph, values: Float[Array, "nodes dim"], weights: Float[Array, "edges heads"]
) -> Float[Array, "nodes dim"]:
    """Head `h` weights the `h`-th of `heads` equal blocks of each sender's values."""
    assert graph.adjacency is not None and graph.edge_index is not None
    weights = weights.astype(values.dtype)
    if not are_rewrites_enabled() or weights.size == 0:
        senders, receivers = graph.edge_index
        messages = values[senders] * jnp.repeat(weights, values.shape[1] // weights.shape[1], 1)
        return jax.ops.segment_sum(messages, receivers, len(values))
    incoming, outgoing = graph.adjacency.incoming, graph.adjacency.outgoing
    return _bind_primitive(values, weights, (incoming, outgoing, *graph.edge_index))


def _bind_primitive(values: Array, weights: Array, edges: tuple) -> Array:
    leaves, structure = jax.tree.flatten(edges)
    return _weighted_sum_p.bind(*vary((values, weights, *leaves)), structure=structure)


def _compute_sum(values: Array, weights: Array, *leaves: Array, structure: Any) -> Array:
    values, weights, table = (
        jnp.asarray(values),
        jnp.asarray(weights),
        structure.unflatten(leaves)[0],
    )
    slot_weights = jnp.where(table.filled[..., None], weights[table.edges], 0)
    return table.sum(values.reshape(len(values), weights.shape[1], -1), slot_weights).reshape(
        values.shape
    )


def _compute_jvp(primals: tuple, tangents: tuple, structure: Any) -> tuple[Array, Array]:
    bind = functools.partial(_bind_primitive, edges=structure.unflatten(primals[2:]))
    pairs = (tangents[0], primals[1]), (primals[0], tangents[1])
    first, *others = (bind(*pair) for pair in pairs if ad.Zero not in map(type, pair))
    return bind(*primals[:2]), sum(others, first)


def _transpose_sum(
    cotangent: Array, values: Any, weights: Any, *leaves: Array, structure: Any
) -> list:
    incoming, outgoing, senders, receivers = structure.unflatten(leaves)
    cotangent, index_cotangents = ad.instantiate_zeros(cotangent), [None] * len(leaves)
    if ad.is_undefined_primal(values):
        return [
            _bind_primitive(cotangent, weights, (outgoing, incoming, receivers, senders)),
            None,
            *index_cotangents,
        ]
    # A product with `head_indicator` sums each head's block, and is faster than a reduction.
    head_count = weights.aval.shape[1]
    identity = jnp.eye(head_count, dtype=values.dtype)
    head_indicator = jnp.repeat(identity, values.shape[1] // head_count, 0)
    products = values[senders] * cotangent[receivers]
    return [None, jnp.dot(products, head_indicator, precision="highest"), *index_cotangents]


def _batch_sum(_: Any, arguments: tuple, axes: tuple, structure: Any) -> tuple[Array, int | None]:
    if all(axis is None for axis in axes):
        return _weighted_sum_p.bind(*arguments, structure=structure), None
    return jax.vmap(functools.partial(_compute_sum, structure=structure), tuple(axes))(
        *arguments
    ), 0


_weighted_sum_p.def_impl(_compute_sum)
_weighted_sum_p.def_abstract_eval(lambda values, *_, structure: values)
mlir.register_lowering(_weighted_sum_p, mlir.lower_fun(_compute_sum, multiple_results=False))
ad.primitive_jvps[_weighted_sum_p] = _compute_jvp
ad.primitive_transposes[_weighted_sum_p] = _transpose_sum
batching.fancy_primitive_batchers[_weighted_sum_p] = _batch_sum
