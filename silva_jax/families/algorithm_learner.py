"""A reasoner whose encoders and decoders follow from an algorithm's specification."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from silva_jax.families.reasoner import (
    Aggregation,
    Nodes,
    ReasonerContext,
    SILVAAlgorithmicReasoner,
)
from silva_jax.nn.dense import Head

# Rival paths differ by little, so their logits have to be far apart.
_SHARPNESS = 10


class AlgorithmLearner(SILVAAlgorithmicReasoner):
    """A reasoner with a decoder for each hint and output of an `Algorithm`'s `spec`.

    It gives a dictionary: a value per node for what is at nodes, and one per edge for pointers and
    for what is at edges. A node points to the sender of its incoming edge with the highest logit.
    """

    edge_head: Head
    node_names: tuple[str, ...] = eqx.field(static=True)
    edge_names: tuple[str, ...] = eqx.field(static=True)

    def __init__(
        self,
        spec: dict[str, tuple[str, str, str]],
        state_dim: int = 16,
        *,
        aggregation: Aggregation = "max",
        key: PRNGKeyArray,
        **options: Any,
    ):
        keys, inputs = jax.random.split(key), [p[1] for p in spec.values() if p[0] == "input"]
        decoded = {name: probe[1:] for name, probe in spec.items() if probe[0] != "input"}
        self.edge_names = tuple(n for n, probe in decoded.items() if {"edge", "pointer"} & {*probe})
        self.node_names = tuple(name for name in decoded if name not in self.edge_names)
        sizes = inputs.count("node"), state_dim, max(len(self.node_names), 1)
        options |= {"aggregation": aggregation, "edge_dim": inputs.count("edge")}
        super().__init__(*sizes, **options, key=keys[0])
        width = 2 * state_dim + sizes[0] + self.edge_dim + 1
        self.edge_head = Head([width, 4 * state_dim, max(len(self.edge_names), 1)], key=keys[1])

    def readout(self, h: Nodes, context: ReasonerContext) -> dict[str, Array]:
        graph, _, senders, receivers, edges = context
        # In the max form this is zero on just the edges that set a node's value.
        offered = self.messages(h, context) if self.aggregation == "max" else 0
        seen = [offered - h[receivers], h[senders] - h[receivers], graph.x[receivers], edges]
        seen.append((senders == receivers)[:, None])
        at_nodes, at_edges = super().readout(h, context), self.edge_head(jnp.concatenate(seen, 1))
        decoded = dict(zip(self.node_names, at_nodes.T, strict=False))
        return decoded | dict(zip(self.edge_names, _SHARPNESS * at_edges.T, strict=False))
