"""Equilibrium algorithmic reasoners (after Georgiev et al.), with messages along edges `u -> v`.

    "mean":  h_v = tanh(E x_v + rho mean_u M(h_u, h_v, e_uv))
    "max":   h_v = max(relu(E x_v), max_u gate(e_uv) h_u - cost(e_uv))

The default `M` is 1-Lipschitz in the infinity norm, so the mean form contracts. The max form does
not, so news can cross any distance. Its costs are positive and its gates at most 1, so no cycle
sustains itself: for any weights the root is unique, and plain steps reach it one hop at a time.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jraph
from jaxtyping import Array, Float, PRNGKeyArray

from silva_jax.arguments import check_choice, check_counts, require_contraction
from silva_jax.graph.structure import Graph, GraphLike, as_graph
from silva_jax.layers.equilibrium import Equilibrium
from silva_jax.nn.bounds import limit_norm
from silva_jax.nn.dense import StimulusEncoder, apply_linear, apply_part, part_or_linear
from silva_jax.nn.functions import as_pytree
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.solve import resolve_config

Aggregation = Literal["mean", "max"]
Nodes = Float[Array, "nodes dim"]
Edges = Float[Array, "edges features"]

_LEAST_COST = 0.01
_HOPS = SolverConfig(solver="picard", backward_solver="picard")


class ReasonerContext(NamedTuple):
    graph: Graph
    stimulus: Nodes
    senders: Array
    receivers: Array
    edges: Edges


def transition(params: "SILVAAlgorithmicReasoner", h: Nodes, context: ReasonerContext) -> Nodes:
    messages, nodes = params.messages(h, context), len(h)
    if params.aggregation == "max":
        best = jraph.segment_max(messages, context.receivers, nodes)
        seeds = jax.nn.relu(context.stimulus)
        return jnp.where(best > seeds, best, seeds)
    mean = jraph.segment_mean(messages, context.receivers, nodes).astype(h.dtype)
    if isinstance(params.processor, BoundedMessages):
        mean = params.processor.finish(mean)
    return jnp.tanh(context.stimulus + params.contraction * mean)


class BoundedMessages(eqx.Module):
    """A two-layer network. Each layer is applied to nodes, where there are fewer of them."""

    ends: Float[Array, "hidden 2*dim"]
    edge: eqx.nn.Linear
    output: Float[Array, "dim hidden"]

    def __init__(self, dim: int, edge_dim: int, *, key: PRNGKeyArray):
        keys = jax.random.split(key, 3)
        self.ends, self.output = (
            jax.random.normal(key, (rows, 2 * dim)) / (2 * dim)
            for key, rows in zip(keys, (2 * dim, dim), strict=False)
        )
        self.edge = eqx.nn.Linear(edge_dim + 1, 2 * dim, use_bias=False, key=keys[2])

    def __call__(self, h: Nodes, context: ReasonerContext) -> Edges:
        sent, received = (h @ w.T for w in jnp.split(limit_norm(self.ends, 1.0, "infinity"), 2, 1))
        own = apply_linear(self.edge, jnp.pad(context.edges, [(0, 0), (0, 1)], constant_values=1))
        return jax.nn.relu(sent[context.senders] + received[context.receivers] + own)

    def finish(self, mean: Array) -> Nodes:
        return mean @ limit_norm(self.output, 1.0, "infinity").T


class GatedMessages(eqx.Module):
    """`gate(e) h_u - cost(e)`. Each channel is a shortest-path problem with lengths of its own."""

    gates: Float[Array, "features+1 dim"]
    costs: Float[Array, "features+1 dim"]

    def __init__(self, dim: int, edge_dim: int, *, key: PRNGKeyArray):
        self.gates = jnp.zeros((edge_dim + 1, dim)).at[-1].set(jnp.linspace(2, 10, dim))
        self.costs = 0.5 * jax.random.uniform(key, (edge_dim + 1, dim)) ** 2

    def __call__(self, h: Nodes, context: ReasonerContext) -> Edges:
        gate, cost = (context.edges @ w[:-1] + w[-1] for w in (self.gates, self.costs))
        return jax.nn.sigmoid(gate) * h[context.senders] - jnp.abs(cost) - _LEAST_COST


class SILVAAlgorithmicReasoner(Equilibrium):
    """`model(x, edge_index, edge_attr, batch)`, or `model(graph)`, gives a row for each node.

    Args:
        edge_dim: The width of `edge_attr`.
        contraction: `rho`, for the mean form. By default 0.5.
        processor: From `concatenate([h_u, h_v, e_uv])` to one message. Nothing then assures a root.
        readout: A function of one node's state. By default linear.
    """

    encoder: StimulusEncoder
    processor: Callable
    head: Callable[[Array], Array]
    output_dim: int = eqx.field(static=True)
    edge_dim: int = eqx.field(static=True)
    aggregation: Aggregation = eqx.field(static=True)
    contraction: float = eqx.field(static=True)
    config: SolverConfig = eqx.field(static=True)

    def __init__(
        self,
        input_dim: int,
        state_dim: int,
        output_dim: int,
        *,
        aggregation: Aggregation = "mean",
        edge_dim: int = 0,
        contraction: float | None = None,
        processor: Callable | None = None,
        readout: Callable | None = None,
        config: SolverConfig | None = None,
        key: PRNGKeyArray,
    ):
        check_counts(input_dim=input_dim, state_dim=state_dim, output_dim=output_dim)
        check_choice("aggregation", aggregation, Aggregation)
        keys, is_max = jax.random.split(key, 3), aggregation == "max"
        if is_max and contraction is not None:
            raise ValueError("aggregation='max' would ignore contraction.")
        self.encoder = StimulusEncoder(input_dim, state_dim, key=keys[0])
        if is_max:  # A channel that no input seeds would stay at zero, and never learn.
            seeds = 2 + 2 * jnp.abs(self.encoder.linear.weight), jnp.full(state_dim, -0.1, float)
            self.encoder = eqx.tree_at(
                lambda e: (e.linear.weight, e.linear.bias), self.encoder, seeds
            )
        default = (GatedMessages if is_max else BoundedMessages)(state_dim, edge_dim, key=keys[1])
        self.processor = as_pytree(processor or default)
        self.head = part_or_linear(readout, state_dim, output_dim, keys[2])
        self.output_dim, self.edge_dim, self.aggregation = output_dim, edge_dim, aggregation
        self.contraction = require_contraction(0.5 if contraction is None else contraction)
        self.config = resolve_config(config or (_HOPS if is_max and not processor else None))

    @property
    def batch_dims(self) -> int:
        return 0

    def __call__(  # type: ignore[override]
        self,
        x: GraphLike,
        edge_index: Any = None,
        edge_attr: Any = None,
        batch: Any = None,
        *,
        num_graphs: int | None = None,
        **options: Any,
    ) -> Any:
        return super().__call__(as_graph(x, edge_index, edge_attr, batch, num_graphs), **options)

    def context(self, graph: Graph) -> ReasonerContext:  # type: ignore[override]
        if graph.edge_index is None:
            raise ValueError("A reasoner needs edge_index.")
        stimulus, count = self.encoder(graph.x), graph.edge_index.shape[1]
        edges = jnp.zeros((count, 0)) if graph.edge_attr is None else graph.edge_attr
        edges = edges[:, None] if edges.ndim == 1 else edges
        if edges.shape != (count, self.edge_dim):
            raise ValueError(
                f"For edge_dim={self.edge_dim}, expected edge_attr of shape "
                f"{(count, self.edge_dim)}, got {edges.shape}."
            )
        senders, receivers = graph.edge_index
        return ReasonerContext(graph, stimulus, senders, receivers, edges.astype(stimulus.dtype))

    def messages(self, h: Nodes, context: ReasonerContext) -> Edges:
        if isinstance(self.processor, BoundedMessages | GatedMessages):
            return self.processor(h, context)
        seen = jnp.concatenate([h[context.senders], h[context.receivers], context.edges], 1)
        return apply_part("processor", self.processor, seen, h.shape[1:])

    def initial_state(self, context: ReasonerContext) -> Nodes:
        return jnp.zeros_like(context.stimulus)

    transition = transition

    def readout(self, h: Nodes, context: ReasonerContext) -> Any:
        return apply_part("readout", self.head, h, (self.output_dim,))

    def groups(self, context: ReasonerContext) -> tuple[Array, int] | None:
        return context.graph.groups()

    def lipschitz_constant(self) -> float | None:
        return self.contraction if isinstance(self.processor, BoundedMessages) else None
