"""Sums over neighbours, by gathering from a `ScatterTable` of the edges in each direction."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from silva_jax.solvers.staging.scatter_table import (
    MAX_TABLE_WIDTH,
    ScatterTable,
    Slots,
    build_table,
)


def array_module(*arrays: Any) -> Any:
    """NumPy for concrete arrays, whose indexing work then needs no compiling."""
    return jnp if any(isinstance(x, jax.core.Tracer) for x in arrays) else np


class _NeighbourTable(eqx.Module):
    """The fields of a `ScatterTable`, and the node at the other end of each slot's edge.

    The data fingerprint in a checkpoint covers these arrays in this order, empty slots included.
    """

    filled: Bool[Array, "width columns"]
    neighbours: Int[Array, "width columns"]
    edges: Int[Array, "width columns"]
    owners: Int[Array, " columns"]
    degrees: Int[Array, " nodes"]

    def sum(
        self,
        values: Float[Array, "nodes *heads dim"],
        weights: Float[Array, "width columns *heads"],
    ) -> Array:
        def compute_terms(slots: Slots) -> Array:
            rows = values.at[self.neighbours[slots]]
            unweighted = rows.get(mode="promise_in_bounds", wrap_negative_indices=False)
            return unweighted * weights[slots][..., None]

        table = ScatterTable(self.filled, self.edges, self.owners, self.degrees)
        return table.sum_terms(compute_terms)

    def scaled_sum(self, values: Array, before: Array, after: Array) -> Array:
        """With each edge weighted by a factor from either end."""
        weights = before[self.neighbours] * after.at[self.owners].get(mode="clip")
        return self.sum(values, weights.astype(values.dtype))


def _build_neighbour_table(
    sources: Any, targets: Any, node_count: int, compact: bool
) -> _NeighbourTable:
    xp = array_module(sources, targets)
    width = min(max(len(sources) // node_count, 1), MAX_TABLE_WIDTH)
    table = build_table(xp.asarray(targets), node_count, width, compact)
    own_nodes = xp.minimum(table.owners, node_count - 1)
    neighbours = xp.where(table.filled, xp.pad(sources, (0, 1))[table.edges], own_nodes)
    arrays = table.filled, neighbours.astype("int32"), table.edges, table.owners, table.degrees
    return _NeighbourTable(*map(jnp.asarray, arrays))


class Adjacency(eqx.Module):
    """A graph's edges, arranged for fast aggregation in both directions."""

    incoming: _NeighbourTable
    outgoing: _NeighbourTable

    def __init__(self, edge_index: Int[Any, "2 edges"], nodes: int, compact: bool):
        """`compact` drops spare room, which makes the arrays' shapes depend on the degrees."""
        senders, receivers = edge_index
        self.incoming = _build_neighbour_table(senders, receivers, nodes, compact)
        self.outgoing = _build_neighbour_table(receivers, senders, nodes, compact)

    def aggregate(
        self, values: Float[Array, "nodes dim"], normalization: str, self_loops: bool
    ) -> Float[Array, "nodes dim"]:
        """See `Graph.aggregate`."""
        dtype = jnp.promote_types(jnp.finfo(values.dtype).dtype, jnp.float32)
        received, sent = (
            jnp.maximum(table.degrees + self_loops, 1).astype(dtype)
            for table in (self.incoming, self.outgoing)
        )
        before, after = {
            "sum": (jnp.ones_like(sent), jnp.ones_like(received)),
            "mean": (jnp.ones_like(sent), 1 / received),
            "symmetric": (lax.rsqrt(sent), lax.rsqrt(received)),
        }[normalization]
        # This "solve" is JAX's public way to give a linear map its own transpose, here another
        # gather, that holds under every transformation. The matrix argument is never evaluated.
        total = lax.custom_linear_solve(
            lambda values: values,
            values,
            solve=lambda _, values: self.incoming.scaled_sum(values, before, after),
            transpose_solve=lambda _, values: self.outgoing.scaled_sum(values, after, before),
        )
        if self_loops:
            total += (before * after)[:, None].astype(values.dtype) * values
        return total
