"""Data held on the device, from which compiled code draws batches of one fixed shape."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray, PyTree

from silva_jax.graph.adjacency import Adjacency
from silva_jax.graph.structure import Graph, as_graph, make_graph
from silva_jax.solvers.tracing import retracing_jit

_SAMPLE_EDGES = 6


class Batch(NamedTuple):
    """`model(*inputs)` is to be compared with `target`.

    Attributes:
        rows: The rows of the output that the targets belong to, if not simply all.
        progress: In training, the share of the run that is done, for penalties that ramp up.
    """

    inputs: tuple
    target: PyTree[Array]
    rows: Int[Array, " batch"] | None = None
    progress: Array | float = 1.0

    def judged(self, output: PyTree[Array]) -> PyTree[Array]:
        """The part of the model's output that `target` belongs to."""
        return output if self.rows is None else _rows(output, self.rows)


class Examples(eqx.Module):
    """A set of examples. A subclass says how to gather some of them into a `Batch`.

    Attributes:
        indices: The stored examples that belong to the set. Entries of -1 are blanks, which let
            sets of different sizes share one compiled program.
    """

    indices: Int[Array, " examples"]
    target: PyTree[Array]

    @abc.abstractmethod
    def take(self, rows: Int[Array, " batch"]) -> Batch:
        """The stored examples `rows`. What stands in for a -1 is arbitrary, but harmless."""

    def draw(self, rows: Int[Array, " batch"], key: PRNGKeyArray) -> Batch:
        """As `take`, for training, where a simulated set may give fresh examples."""
        return self.take(rows)

    def sample(self) -> tuple:
        """Inputs small enough for a dense check of a model."""
        return self.take(self.indices[:2]).inputs

    def subset(self, indices: ArrayLike, size: int = 0) -> Self:
        """Just the stored examples `indices` (or a mask of them), padded with blanks to `size`."""
        stored, rows = len(jax.tree.leaves(self.target)[0]), np.asarray(indices)
        if rows.dtype == bool and rows.shape == (stored,):
            rows = np.flatnonzero(rows)
        if rows.ndim != 1 or rows.dtype.kind not in "iu" or not rows.size:
            raise ValueError(f"Expected one or more row numbers, or a mask of {stored} entries.")
        if rows.min() < 0 or rows.max() >= stored:
            raise ValueError(f"Rows run from 0 to {stored - 1}; got {rows.min()} to {rows.max()}.")
        rows = np.pad(rows.astype(np.int32), (0, max(size - len(rows), 0)), constant_values=-1)
        return eqx.tree_at(lambda examples: examples.indices, self, jnp.asarray(rows))

    def plan(self, batch_size: int | None, key: PRNGKeyArray | None = None) -> Array:
        """An epoch's row numbers, one line per batch, shuffled if there is a key."""
        count = len(self.indices)
        size = min(batch_size or count, count)
        rows = self.indices
        if key is not None and size < count:
            rows = jax.random.permutation(key, rows)
        return jnp.pad(rows, (0, -count % size), constant_values=-1).reshape(-1, size)


def _with_rows(name: str, tree: PyTree, count: int | None = None) -> PyTree[Array]:
    tree = jax.tree.map(jnp.asarray, tree, is_leaf=lambda x: isinstance(x, list))
    lengths = [x.shape[:1] for x in jax.tree.leaves(tree)]
    if len(set(lengths)) != 1 or lengths[0] in ((), (0,)) or count not in (None, *lengths[0]):
        shapes = [x.shape for x in jax.tree.leaves(tree)]
        raise ValueError(f"{name} must have {count or 'the same number of'} rows; got {shapes}.")
    return tree


def _rows(tree: PyTree[Array], rows: Array) -> PyTree[Array]:
    return jax.tree.map(lambda x: x[rows], tree)


class ArrayExamples(Examples):
    """`ArrayExamples(*inputs, target)`: arrays with one row per example."""

    inputs: tuple

    def __init__(self, *arrays: Any):
        if len(arrays) < 2:
            raise ValueError(f"Expected one or more inputs and then the target; got {len(arrays)}.")
        *inputs, self.target = _with_rows("The inputs and the target", arrays)
        self.inputs = tuple(inputs)
        self.indices = jnp.arange(len(jax.tree.leaves(self.target)[0]), dtype=jnp.int32)

    def take(self, rows: Array) -> Batch:
        return Batch(*_rows((self.inputs, self.target), jnp.where(rows < 0, self.indices[0], rows)))


class SimulatedExamples(Examples):
    """`count` examples from `simulate(sources, key) -> (inputs, target)`, such as noisy crops.

    Training draws fresh ones at every step; evaluation always sees those that `seed` fixes.

    Args:
        shared: Further inputs, which are the same for a whole batch.
    """

    sources: PyTree[Array]
    shared: tuple
    seed: Int[Array, ""]
    simulate: Callable[[Any, PRNGKeyArray], tuple[tuple, Any]] = eqx.field(static=True)

    def __init__(
        self, simulate: Callable, sources: PyTree, count: int, seed: int = 0, shared: tuple = ()
    ):
        self.sources, self.shared = jax.tree.map(jnp.asarray, (sources, shared))
        self.simulate, self.seed = simulate, jnp.asarray(seed)
        self.indices, self.target = jnp.arange(count, dtype=jnp.int32), jnp.zeros(count)

    @retracing_jit
    def take(self, rows: Array) -> Batch:
        return self.draw(rows, jax.random.key(self.seed))

    def draw(self, rows: Array, key: PRNGKeyArray) -> Batch:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.maximum(rows, 0))
        inputs, target = jax.vmap(self.simulate, (None, 0))(self.sources, keys)
        return Batch((*inputs, *self.shared), target)


class NodeExamples(Examples):
    """The nodes of one graph. The model sees all of it, and is judged on the nodes in the set."""

    graph: Graph

    def __init__(self, graph: Graph, target: Any):
        self.graph = as_graph(graph, compact=True)
        self.target = _with_rows("target", target, len(self.graph.x))
        self.indices = jnp.arange(len(self.graph.x), dtype=jnp.int32)

    def take(self, rows: Array) -> Batch:
        rows = jnp.where(rows < 0, self.indices[0], rows)
        return Batch((self.graph,), _rows(self.target, rows), rows)

    def sample(self) -> tuple:
        return (_first_edges(self.graph),)


class GraphExamples(Examples):
    """Graphs of any sizes, packed as one `Graph` with a `batch` vector, and a target for each.

    A batch has room for the largest graphs that it could hold, so one compilation serves all.
    The spare nodes form a last graph, which is masked.
    """

    graph: Graph
    node_order: Int[Array, " nodes"]
    node_bounds: Int[Array, " graphs+1"]
    node_place: Int[Array, " nodes"]
    edge_order: Int[Array, " edges"]
    edge_bounds: Int[Array, " graphs+1"]
    # Entry `n` is the nodes and the edges of the `n + 1` largest graphs.
    room: tuple[tuple[int, int], ...] = eqx.field(static=True)

    def __init__(self, graph: Graph, target: Any):
        graph = as_graph(graph)
        if graph.batch is None or graph.edge_index is None or isinstance(graph.x, BCOO):
            raise ValueError("GraphExamples needs dense features, edge_index and batch.")
        batch, count = np.asarray(graph.batch), graph.num_graphs
        senders, owners = batch[np.asarray(graph.edge_index)]
        if not owners.size or np.any(senders != owners):
            raise ValueError("There must be an edge or more, each joining two nodes of one graph.")
        self.graph = dataclasses.replace(graph, adjacency=None)
        self.target = _with_rows("target", target, count)
        self.indices = jnp.arange(count, dtype=jnp.int32)
        sizes = np.stack([np.bincount(ids, minlength=count) for ids in (batch, owners)], 1)
        self.node_bounds, self.edge_bounds = jnp.asarray(
            np.pad(sizes.cumsum(0), [(1, 0), (0, 0)]).T
        )
        self.node_order, self.edge_order = (jnp.argsort(ids) for ids in (batch, owners))
        self.node_place = jnp.argsort(self.node_order) - self.node_bounds[batch]
        capacities = np.sort(sizes, 0)[::-1].cumsum(0).tolist()
        self.room = tuple((node_count, edge_count) for node_count, edge_count in capacities)

    def take(self, rows: Array) -> Batch:
        graph, count = self.graph, len(rows)
        node_room, edge_room = self.room[min(count, len(self.room)) - 1]
        nodes, batch, starts = _pack(self.node_bounds, rows, node_room + 1)
        edges, owners, _ = _pack(self.edge_bounds, rows, max(edge_room, 1))
        edges, padding = self.edge_order[edges], batch == count
        edge_index = self.node_place[graph.edge_index[:, edges]] + starts[owners]  # type: ignore[index]
        edge_index = jnp.where(owners == count, node_room, edge_index).astype(jnp.int32)
        packed = Graph(
            x=jnp.where(padding[:, None], 0, graph.x[self.node_order[nodes]]),
            edge_index=edge_index,
            edge_attr=_rows(graph.edge_attr, edges),
            batch=batch,
            padding=padding,
            adjacency=Adjacency(edge_index, len(nodes), compact=False),
            num_graphs=count + 1,
        )
        target = _rows(self.target, jnp.where(rows < 0, self.indices[0], rows))
        return Batch((packed,), target, jnp.arange(count))

    def sample(self) -> tuple:
        return (_first_edges(self.graph),)


def _pack(bounds: Array, rows: Array, room: int) -> tuple[Array, Array, Array]:
    """Lay the ranges `rows` end to end: each slot's source, its range, and the ranges' starts."""
    sizes = jnp.where(rows < 0, 0, bounds[rows + 1] - bounds[rows])
    starts, slots = jnp.cumulative_sum(sizes, include_initial=True), jnp.arange(room)
    owners = jnp.searchsorted(starts[1:], slots, side="right").astype(jnp.int32)
    sources = jnp.append(bounds[rows], 0)[owners] + slots - starts[owners]
    return jnp.where(owners == len(rows), 0, sources), owners, starts


def _first_edges(graph: Graph) -> Graph:
    """A small part of a graph."""
    if graph.edge_index is None:
        return make_graph(graph.x[:_SAMPLE_EDGES])
    edges = np.asarray(graph.edge_index[:, :_SAMPLE_EDGES])
    nodes, edges = np.unique(edges, return_inverse=True)
    x = graph.x[nodes].todense() if isinstance(graph.x, BCOO) else graph.x[nodes]
    edge_attr = None if graph.edge_attr is None else graph.edge_attr[:_SAMPLE_EDGES]
    return make_graph(x, edges.reshape(2, -1), edge_attr)


def as_examples(data: Examples | tuple) -> Examples:
    if not isinstance(data, Examples | tuple):
        raise TypeError(
            "Expected a tuple of arrays with the target last, or ArrayExamples, NodeExamples or "
            f"GraphExamples; got {type(data).__name__}."
        )
    return data if isinstance(data, Examples) else ArrayExamples(*data)
