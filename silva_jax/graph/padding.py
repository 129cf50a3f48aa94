"""Pad a batch of graphs to one of a few sizes, so that few programs are compiled."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import jraph
import numpy as np

from silva_jax.graph.structure import Graph, as_graph


def pad_graphs(graphs: Sequence[jraph.GraphsTuple], num_graphs: int | None = None) -> Graph:
    """Pack graphs into one whose node and edge counts are powers of two.

    A model's first rows of output are those of `graphs`; the rest belong to padding.

    Args:
        num_graphs: The usual batch size, so that a short last batch takes the same shape.
    """
    packed = jraph.batch_np(graphs)
    nodes, edges, count = len(packed.nodes), len(packed.senders), len(packed.n_node)  # type: ignore[arg-type]
    if num_graphs is not None and num_graphs < count:
        raise ValueError(f"There are {count} graphs, more than num_graphs={num_graphs}.")
    as_graph(packed)  # Refuses an edge that padding would bring into range.
    room = 1 << nodes.bit_length(), 1 << edges.bit_length(), (num_graphs or count) + 1
    graph = as_graph(jraph.pad_with_graphs(packed, *room))
    return dataclasses.replace(graph, padding=jnp.asarray(np.arange(room[0]) >= nodes))
