"""Each node's best partners within its own graph, found block by block."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from silva_jax.graph.structure import Graph

_ROWS, _COLUMNS = 128, 512


class Ordering(NamedTuple):
    """The nodes sorted by graph, each graph keeping its own order.

    Attributes:
        nodes: The node at each position; `positions` is the inverse.
        first: For each position, where its graph begins; `end` is where the next does.
    """

    nodes: Int[Array, " nodes"]
    positions: Int[Array, " nodes"]
    first: Int[Array, " nodes"]
    end: Int[Array, " nodes"]


def order_by_graph(graph: Graph) -> Ordering:
    count = len(graph.x)
    if graph.batch is None:
        nodes = jnp.arange(count)
        return Ordering(nodes, nodes, jnp.zeros_like(nodes), jnp.full_like(nodes, count))
    nodes, sizes = jnp.argsort(graph.batch), jnp.bincount(graph.batch, length=graph.num_graphs)
    ends, ids = jnp.cumsum(sizes), graph.batch[nodes]
    return Ordering(nodes, jnp.argsort(nodes), (ends - sizes)[ids], ends[ids])


def best_partners(
    queries: Float[Array, "nodes dim"],
    keys: Float[Array, "nodes dim"],
    graph: Graph,
    k: int,
    include_self: bool,
) -> tuple[Int[Array, "nodes k"], Bool[Array, "nodes k"]]:
    """For each query, the `k` keys with the largest inner products, and which of them exist.

    A slot that a small graph cannot fill names the node itself. Memory is linear in the nodes, and
    a block of rows visits only the columns of its own graphs.
    """
    order, count = order_by_graph(graph), len(queries)
    k, rows, columns = min(k, count), min(_ROWS, count), min(_COLUMNS, count)
    dtype = jnp.promote_types(queries.dtype, jnp.float32)
    queries, keys = (lax.stop_gradient(x)[order.nodes].astype(dtype) for x in (queries, keys))
    keys = jnp.pad(keys, [(0, columns), (0, 0)])

    def search(here: Array) -> tuple[Array, Array]:
        first, end = order.first[here, None], order.end[here, None]

        def merge(block: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            start = first[0, 0] + block * columns
            there = start + jnp.arange(columns, dtype=start.dtype)
            scores = queries[here] @ lax.dynamic_slice_in_dim(keys, start, columns).T
            allowed = (there >= first) & (there < end) & (include_self | (there != here[:, None]))
            scores = jnp.hstack([best[0], jnp.where(allowed, scores, -jnp.inf)])
            scores, picked = lax.top_k(scores, k)
            kept = jnp.take_along_axis(best[1], jnp.minimum(picked, k - 1), 1)
            return scores, jnp.where(picked < k, kept, start + picked - k).astype(kept.dtype)

        nothing = jnp.full_like(queries, -jnp.inf, shape=(rows, k))
        best = nothing, jnp.zeros_like(nothing, here.dtype)
        return lax.fori_loop(0, (end[-1, 0] - first[0, 0] - 1) // columns + 1, merge, best)

    blocks = jnp.minimum(jnp.arange(count + -count % rows), count - 1).reshape(-1, rows)
    scores, partners = (x.reshape(-1, k)[order.positions] for x in lax.map(search, blocks))
    exists = scores != -jnp.inf
    return jnp.where(exists, order.nodes[partners], jnp.arange(count)[:, None]), exists


def mix(values: Float[Array, "nodes dim"], partners: Array, weights: Array) -> Array:
    """Each node's weighted sum of its partners' values."""
    # Term by term, which XLA fuses into one pass with no `(nodes, k, dim)` array.
    terms = zip(partners.T, weights.T.astype(values.dtype), strict=True)
    return sum((values[index] * weight[:, None] for index, weight in terms), jnp.zeros_like(values))
