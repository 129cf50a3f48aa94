"""An algorithm's runs, as batches of graphs with one shape."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from silva_jax.data.algorithms import Spec
from silva_jax.data.datasets import Item
from silva_jax.data.examples import Batch, Examples
from silva_jax.graph.structure import as_graph

# The target at an edge slot that only pads a node's neighbours.
PADDING = -1


class AlgorithmExamples(Examples):
    """Runs on graphs of one size. Each node gets a self-loop, and more to fill its row."""

    nodes: Array
    edges: Array
    senders: Array

    def __init__(self, items: Sequence[Item], spec: Spec):
        linked = np.stack([item["edges"] for item in items])
        own, slots = np.arange(linked.shape[1])[:, None], np.arange(linked.sum(2).max() + 1)
        degrees = linked.sum(2, keepdims=True)
        senders = np.where(slots < degrees, np.argsort(~linked, 2, "stable")[..., slots], own)

        def gathered(name: str, padding: int) -> np.ndarray:
            values = np.stack([item[name] for item in items]).astype(np.float32)
            if values.ndim == 2:
                return values
            return np.where(slots > degrees, padding, np.take_along_axis(values, senders, 2))

        def inputs(location: str, shape: tuple) -> Array:
            columns = [gathered(name, 0) for name in spec if spec[name][:2] == ("input", location)]
            return jnp.asarray(
                np.moveaxis(np.reshape(columns, (len(columns), *shape)), 0, -1), "float32"
            )

        self.nodes, self.edges = inputs("node", senders.shape[:2]), inputs("edge", senders.shape)
        self.target = {n: jnp.asarray(gathered(n, PADDING)) for n in spec if spec[n][0] != "input"}
        self.senders = jnp.asarray(senders, jnp.int32)
        self.indices = jnp.arange(len(items), dtype=jnp.int32)

    def take(self, rows: Array) -> Batch:
        rows, (_, size, slots) = jnp.where(rows < 0, self.indices[0], rows), self.senders.shape
        count = len(rows) * size
        senders = self.senders[rows] + size * jnp.arange(len(rows))[:, None, None]
        graph = as_graph(
            self.nodes[rows].reshape(count, -1),
            jnp.stack([senders.ravel(), jnp.arange(count).repeat(slots)]),
            self.edges[rows].reshape(count * slots, self.edges.shape[-1]),
            jnp.arange(count) // size,
            len(rows),
            callbacks=False,
        )
        return Batch((graph,), jax.tree.map(lambda x: x[rows], self.target))
