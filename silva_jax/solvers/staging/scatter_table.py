"""A table of the edges that lead to each node, with which a scatter-add becomes a sum of gathers.

A scatter costs several times what a fused gather does. So each node's edges are split into chunks
of equal width, which are summed by gathering, and only the chunks after its first are scattered.
The table has at most `nodes * width + edges + width` slots, whatever the degrees are.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Bool, Int

from silva_jax.solvers import loops

# One row and a range of columns of a table.
type Slots = tuple[int, slice]

# Keeps the number of slots within the range of int32, if the edges outnumber the nodes.
MAX_EDGE_COUNT = 2**29
# Each row of a table is compiled as a separate gather.
MAX_TABLE_WIDTH = 8


class ScatterTable(eqx.Module):
    """Each column is a chunk of one node's edges. Column `i < node_count` is node `i`'s first.

    Attributes:
        filled: Whether each slot holds an edge.
        edges: The index of each slot's edge. That of an empty slot is arbitrary.
        owners: The node of each column, or `node_count` if the column belongs to none.
        degrees: The number of edges that lead to each node.
    """

    filled: Bool[Array, "width columns"]
    edges: Int[Array, "width columns"]
    owners: Int[Array, " columns"]
    degrees: Int[Array, " nodes"]

    def sum_terms(self, compute_terms: Callable[[Slots], Array]) -> Array:
        """Sum over each node's edges, given a function with a row for each of `edges[slots]`."""
        node_count = len(self.degrees)

        def mask_terms(slots: Slots) -> Array:
            # A product with the mask would turn an infinite term in an empty slot into NaN.
            terms = compute_terms(slots)
            return jnp.where(lax.expand_dims(self.filled[slots], range(1, terms.ndim)), terms, 0)

        def sum_chunks(columns: slice) -> Array:
            terms = (mask_terms((row, columns)) for row in range(len(self.edges)))
            return functools.reduce(operator.add, terms)

        total = sum_chunks(slice(node_count))
        if len(self.owners) == node_count:
            return total
        overflow = sum_chunks(slice(node_count, None))
        owners = self.owners[node_count:]
        return total.at[owners].add(overflow, mode="drop", wrap_negative_indices=False)


def build_table(
    targets: Int[Any, " edges"], node_count: int, width: int, compact: bool = False
) -> ScatterTable:
    """Group the edges by `targets`, from 0 to `node_count`. The latter excludes an edge.

    A NumPy array gives a table of NumPy arrays, with no compilation. For one of those, `compact`
    omits the unused columns, which makes the shapes depend on the degrees.
    """
    if isinstance(targets, np.ndarray):
        return _build_by_sorting(targets, node_count, width, np, compact)
    return _build_on_device(targets, node_count, width)


@functools.partial(jax.jit, static_argnums=(1, 2))
@loops.allow_promotion()
def _build_on_device(targets: Array, node_count: int, width: int) -> ScatterTable:
    def build_by_sorting(targets: Array) -> ScatterTable:
        return loops.vary(_build_by_sorting(targets, node_count, width, jnp), targets)

    mesh = jax.typeof(targets).sharding.mesh
    may_be_partitioned = mesh.size > 1 and not mesh.are_all_axes_manual
    # Each iteration of the loop over the edges would communicate, or would run in Python.
    if may_be_partitioned or jax.config.jax_disable_jit or not len(targets):  # type: ignore[attr-defined]
        return build_by_sorting(targets)
    return lax.platform_dependent(
        # The barrier keeps XLA from folding constant `targets`, which its interpreter does slowly.
        lax.optimization_barrier(targets.astype("int32")),
        cpu=sequential_vmap(lambda targets: _build_by_appending(targets, node_count, width)),
        default=build_by_sorting,
    )


def _build_by_sorting(
    targets: Any, node_count: int, width: int, xp: Any, compact: bool = False
) -> ScatterTable:
    order = xp.argsort(targets, stable=True)
    starts = xp.searchsorted(targets[order], xp.arange(node_count + 1))
    degrees = xp.diff(starts)

    chunk_counts = xp.maximum(degrees - 1, 0) // width
    ends = xp.cumsum(chunk_counts)
    columns = xp.arange(int(ends[-1]) if compact else math.ceil(len(targets) / width))
    owners = xp.searchsorted(ends, columns, side="right")
    offsets = (columns - xp.pad(ends, (1, 0))[owners] + 1) * width
    owners = xp.concatenate([xp.arange(node_count), owners])
    ranks = xp.pad(offsets, (node_count, 0)) + xp.arange(width)[:, None]

    filled = ranks < xp.pad(degrees, (0, 1))[owners]
    edges = xp.pad(order, (0, 1))[xp.minimum(starts[owners] + ranks, len(targets))]
    return ScatterTable(filled, *(x.astype("int32") for x in (edges, owners, degrees)))


def _build_by_appending(targets: Array, node_count: int, width: int) -> ScatterTable:
    """One pass over the edges, which XLA compiles to one CPU kernel, far faster than its sort."""
    column_count = node_count + math.ceil(len(targets) / width)

    def read(x: Array, index: Array) -> Array:
        return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)

    def write(x: Array, index: Array, value: Array) -> Array:
        return lax.dynamic_update_index_in_dim(x, value, index, 0, allow_negative_indices=False)

    def append_edge(edge: Array, carry: tuple) -> tuple:
        edges, owners, nodes, next_column = carry
        node = read(targets, edge)
        # Without the barrier, XLA fuses this read into each write, and copies `nodes` for them.
        degree, column = lax.optimization_barrier(read(nodes, node))
        row = lax.rem(degree, np.int32(width))
        is_full = (row == 0) & (degree > 0)
        column = lax.select(is_full, next_column, column)
        return (
            write(edges, row * column_count + column, edge.astype("int32")),
            write(owners, column, node),
            write(nodes, node, jnp.stack([degree + 1, column])),
            next_column + is_full.astype("int32"),
        )

    owners = jnp.minimum(jnp.arange(column_count, dtype="int32"), node_count)
    # The excluded edges belong to an extra node, whose first chunk starts out full.
    columns = jnp.arange(node_count + 1, dtype="int32")
    nodes = jnp.stack([columns // node_count * width, columns], 1)
    carry = jnp.full(width * column_count, -1, "int32"), owners, nodes, np.int32(node_count)
    edges, owners, nodes, _ = lax.fori_loop(
        0, len(targets), append_edge, loops.vary(carry, targets)
    )
    edges = edges.reshape(width, -1)
    return ScatterTable(edges >= 0, jnp.maximum(edges, 0), owners, nodes[:-1, 0])
