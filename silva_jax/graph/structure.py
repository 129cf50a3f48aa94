"""One checked form for a graph or a batch of graphs, however it was given."""

import dataclasses
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import jraph
import numpy as np
from jax.experimental.sparse import BCOO
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from silva_jax.arguments import check_choice
from silva_jax.graph.adjacency import Adjacency, array_module

Normalization = Literal["mean", "symmetric", "sum"]
Pooling = Literal["mean", "sum", "max"]


class Graph(eqx.Module):
    """Node features and their structure. Build one with `make_graph`.

    Attributes:
        batch: The graph that each node belongs to; `None` for a single graph.
        padding: The nodes that `jraph.pad_with_graphs` added, where they need masking.
    """

    x: Float[Array, "nodes features"] | BCOO
    edge_index: Int[Array, "2 edges"] | None
    edge_attr: Float[Array, "edges ..."] | None
    batch: Int[Array, " nodes"] | None
    padding: Bool[Array, " nodes"] | None
    adjacency: Adjacency | None
    num_graphs: int = eqx.field(static=True)

    def with_features(self, x: Float[Array, "nodes features"] | BCOO) -> "Graph":
        """The same structure with other node features."""
        if x.ndim != 2 or len(x) != len(self.x):
            raise ValueError(f"Expected features of shape ({len(self.x)}, any), got {x.shape}.")
        return dataclasses.replace(self, x=x)

    def groups(self) -> tuple[Int[Array, " nodes"], int] | None:
        """`solve_equilibrium`'s `groups` and `num_groups`, unless there is just one graph."""
        return None if self.batch is None else (self.batch, self.num_graphs)

    def aggregate(
        self,
        values: Float[Array, "nodes dim"],
        normalization: Normalization = "mean",
        self_loops: bool = False,
    ) -> Float[Array, "nodes dim"]:
        """Combine `values` over each node's incoming edges; a node with none gets zero.

        `"symmetric"` weights an edge by `1 / sqrt(out-degree of sender x in-degree of receiver)`.
        `self_loops` adds an edge from each node to itself. Without `edge_index`, each node is its
        own neighbourhood.
        """
        check_choice("normalization", normalization, Normalization)
        if self.adjacency is None:
            return values
        if values.ndim != 2 or len(values) != len(self.x):
            raise ValueError(f"Expected values of shape ({len(self.x)}, any), got {values.shape}.")
        return self.adjacency.aggregate(values, normalization, self_loops)

    def pool(self, values: Float[Array, "nodes dim"], pooling: Pooling = "mean") -> Array:
        """One row per graph, in ascending order of id. An empty graph gets zero."""
        check_choice("pooling", pooling, Pooling)
        if self.batch is None:
            return getattr(jnp, pooling)(values, axis=0, keepdims=True)
        sizes = jnp.bincount(self.batch, length=self.num_graphs)[:, None]
        if pooling == "max":
            return jnp.where(sizes > 0, jraph.segment_max(values, self.batch, self.num_graphs), 0)
        total = jraph.segment_sum(values, self.batch, self.num_graphs)
        return total if pooling == "sum" else total / jnp.maximum(sizes, 1).astype(values.dtype)

    def broadcast(self, values: Float[Array, "graphs dim"]) -> Float[Array, "nodes dim"]:
        """Give each node its graph's row."""
        if self.batch is None:
            return jnp.broadcast_to(values, (len(self.x), *values.shape[1:]))
        return values[self.batch]


type GraphLike = ArrayLike | BCOO | jraph.GraphsTuple | Graph


def make_graph(
    x: GraphLike,
    edge_index: ArrayLike | None = None,
    edge_attr: ArrayLike | None = None,
    batch: ArrayLike | None = None,
    num_graphs: int | None = None,
) -> Graph:
    """Check a graph and sort its edges, once, for a model that will see it many times.

    Args:
        x: Node features, dense or `BCOO`, or a `jraph.GraphsTuple`, padded or not.
        edge_index: Senders in the first row and receivers in the second.
        edge_attr: One row per edge.
        batch: The graph that each node belongs to, in any order.
        num_graphs: Needed with `batch` under `jit`.
    """
    return as_graph(x, edge_index, edge_attr, batch, num_graphs, compact=True)


def as_graph(
    x: GraphLike,
    edge_index: Any = None,
    edge_attr: Any = None,
    batch: Any = None,
    num_graphs: int | None = None,
    *,
    compact: bool = False,
    callbacks: bool = True,
) -> Graph:
    """`make_graph`. Without `callbacks`, a bad traced index makes the features NaN."""
    padding = None
    if isinstance(x, Graph | jraph.GraphsTuple):
        if any(value is not None for value in (edge_index, edge_attr, batch, num_graphs)):
            raise ValueError(f"A {type(x).__name__} carries its own structure; pass it alone.")
        if isinstance(x, Graph):
            return x
        x, edge_index, edge_attr, batch, num_graphs, padding = _unpack(x)

    x = _features(x)
    nodes = len(x)
    valid: list[tuple[Array, str]] = []
    if edge_index is not None:
        edge_index = _integers("edge_index", edge_index)
        if edge_index.ndim != 2 or len(edge_index) != 2:
            raise ValueError(f"edge_index must have shape (2, edges), got {edge_index.shape}.")
        edge_index = _in_range("edge_index", edge_index, nodes, "nodes", valid)
    if edge_attr is not None:
        edge_attr, edges = jnp.asarray(edge_attr), 0 if edge_index is None else edge_index.shape[1]
        if edge_attr.shape[:1] != (edges,):
            raise ValueError(
                f"edge_attr must have {edges} rows, one per edge; got {edge_attr.shape}."
            )
    if batch is not None:
        batch = _integers("batch", batch)
        if batch.shape != (nodes,):
            raise ValueError(
                f"batch must have shape ({nodes},), one id per node; got {batch.shape}."
            )
        if num_graphs is None and array_module(batch) is jnp:
            raise ValueError("Under jit or vmap, pass num_graphs= with batch, as a Python int.")
        num_graphs = int(batch.max()) + 1 if num_graphs is None else num_graphs
        batch = jnp.asarray(_in_range("batch", batch, num_graphs, "graphs", valid))
    elif num_graphs not in (None, 1):
        raise ValueError(f"num_graphs={num_graphs} needs batch, the graph of each node.")

    for is_valid, message in valid:
        x = _refuse_when_run(x, is_valid, message, callbacks)
    adjacency = None if edge_index is None else Adjacency(edge_index, nodes, compact)
    edge_index = None if edge_index is None else jnp.asarray(edge_index)
    return Graph(x, edge_index, edge_attr, batch, padding, adjacency, int(num_graphs or 1))


def _features(x: Any) -> Any:
    x = x if isinstance(x, BCOO) else jnp.asarray(x)
    if x.ndim != 2 or not x.shape[0]:
        raise ValueError(
            f"x must have shape (nodes, features), with a node or more; got {x.shape}."
        )
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(float)


def _integers(name: str, ids: Any) -> Any:
    ids = array_module(*jax.tree.leaves(ids)).asarray(ids)
    if ids.size and not np.issubdtype(ids.dtype, np.integer):
        raise TypeError(f"{name} must hold integers, got {ids.dtype}.")
    return ids


def _in_range(name: str, ids: Any, count: int, things: str, valid: list) -> Any:
    """Refuse concrete ids that are out of range; for traced ones, add the test to `valid`."""
    outside = (ids < 0) | (ids >= count)
    rule = f"{name} is out of range: there are {count} {things}, numbered 0 to {count - 1}"
    if array_module(ids) is jnp:
        valid.append((~outside.any(), f"{rule}."))
        return jnp.where(outside, 0, ids).astype("int32")
    if outside.any():
        raise ValueError(f"{rule}, but it holds {ids[outside][0]}.")
    return ids.astype("int32")


def _refuse_when_run(x: Any, valid: Array, message: str, callbacks: bool) -> Any:
    if callbacks:
        valid = eqx.error_if(valid, ~valid, message)
    return x * jnp.where(valid, 1, jnp.nan).astype(x.dtype)


def _unpack(graphs: jraph.GraphsTuple) -> tuple[Any, ...]:
    if not hasattr(graphs.nodes, "shape"):
        raise TypeError(f"GraphsTuple.nodes must be one array, got {type(graphs.nodes).__name__}.")
    nodes: Any = graphs.nodes
    xp, count = array_module(*jax.tree.leaves(graphs)), len(graphs.n_node)
    ends = xp.cumsum(xp.asarray(graphs.n_node))
    if xp is np and ends[-1] != len(nodes):
        raise ValueError(f"n_node adds up to {ends[-1]}, but there are {len(nodes)} nodes.")
    batch = xp.searchsorted(ends, xp.arange(len(nodes)), side="right") if count > 1 else None
    if graphs.senders is None:
        return nodes, None, None, batch, count, None
    edge_index = xp.stack([xp.asarray(graphs.senders), xp.asarray(graphs.receivers)])
    padding = None
    if batch is not None and not isinstance(nodes, BCOO):
        padding = jnp.asarray(_padding(xp, xp.asarray(nodes), edge_index, batch))
    return nodes, edge_index, graphs.edges, batch, count, padding


def _padding(xp: Any, nodes: Any, edge_index: Any, batch: Any) -> Any:
    """Find the graph that `pad_with_graphs` appends, as a `GraphsTuple` does not record it.

    Its features are zero and all of its edges loop on its first node. Only repeated loops mark it
    for certain, and only they can upset a solve; otherwise it is solved like any other graph.
    """
    last = batch == batch[-1]
    first_node = xp.argmax(last)
    inside, loops = edge_index[1] >= first_node, (edge_index == first_node).all(0)
    blank = ~(last & (nodes != 0).reshape(len(nodes), -1).any(1)).any()
    return last & blank & (inside == loops).all() & (loops.sum() > 1)
