"""Local branches: each node hears from its neighbours."""

import itertools
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from silva_jax.arguments import check_choice, check_count
from silva_jax.graph.branch import FROBENIUS, ROWS, Bound, BoundedBranch, ChoosingBranch, Nodes
from silva_jax.graph.search import best_partners, mix, order_by_graph
from silva_jax.graph.structure import Graph
from silva_jax.graph.weighted import weighted_sum
from silva_jax.nn.bounds import spectral_norm_bound
from silva_jax.nn.dense import apply_linear

BoundedNormalization = Literal["mean", "symmetric"]

_LEAK = 0.2


class GraphLocal(BoundedBranch):
    """`W` times the mean, or the symmetrically normalised sum, over each node's incoming edges.

    Args:
        normalization: `"mean"` or `"symmetric"`.
        self_loops: Count each node among its neighbours. By default, only if symmetric.
        learned: If false there is no `W`, and the branch only diffuses.
    """

    linear: eqx.nn.Linear | None
    normalization: BoundedNormalization = eqx.field(static=True)
    self_loops: bool = eqx.field(static=True)

    def __init__(
        self,
        dim: int,
        normalization: BoundedNormalization = "mean",
        self_loops: bool | None = None,
        learned: bool = True,
        *,
        key: PRNGKeyArray,
    ):
        check_choice("normalization", normalization, BoundedNormalization)
        self.linear = eqx.nn.Linear(dim, dim, use_bias=False, key=key) if learned else None
        self.normalization = normalization
        self.self_loops = normalization == "symmetric" if self_loops is None else self_loops

    def __call__(self, y: Nodes, *, graph: Graph) -> Nodes:
        messages = y if self.linear is None else apply_linear(self.linear, y)
        return graph.aggregate(messages, self.normalization, self.self_loops)

    def lipschitz_bound(self) -> Bound:
        return jnp.ones(()) if self.linear is None else spectral_norm_bound(self.linear.weight)

    def norms(self) -> frozenset[str]:
        return ROWS if self.normalization == "mean" else FROBENIUS


class GraphAttentionLocal(ChoosingBranch):
    """Multi-head attention over incoming edges (Velickovic et al., 2018), heads side by side.

    A node with no incoming edge gets zero.

    Args:
        edge_dim: The width of `edge_attr`, if it is to shape the attention.
    """

    sender: Float[Array, "heads width"]
    receiver: Float[Array, "heads width"]
    edge: Float[Array, "heads edge_dim"] | None
    linear: eqx.nn.Linear
    dynamic: bool = eqx.field(static=True)

    def __init__(
        self,
        dim: int,
        heads: int = 4,
        edge_dim: int | None = None,
        dynamic: bool = False,
        *,
        key: PRNGKeyArray,
    ):
        if dim % check_count("heads", heads):
            raise ValueError(f"{heads} heads must divide the width, {dim}.")
        keys, glorot = jax.random.split(key, 4), jax.nn.initializers.glorot_uniform()
        self.sender, self.receiver = (glorot(key, (heads, dim // heads)) for key in keys[:2])
        self.edge = None if edge_dim is None else glorot(keys[2], (heads, edge_dim))
        linear = eqx.nn.Linear(dim, dim, use_bias=False, key=keys[3])
        self.linear = eqx.tree_at(lambda linear: linear.weight, linear, glorot(keys[3], (dim, dim)))
        self.dynamic = dynamic

    def __call__(self, y: Nodes, *, graph: Graph, stimulus: Nodes | None = None) -> Nodes:
        if graph.edge_index is None or not graph.edge_index.size:
            return jnp.zeros_like(y)
        senders, receivers = graph.edge_index
        heads = self.linear.weight.reshape(*self.sender.shape, -1)
        sent, received = (
            self.guide(y, stimulus) @ jnp.einsum("hw,hwd->dh", vector, heads)
            for vector in (self.sender, self.receiver)
        )
        logits = jax.nn.leaky_relu(
            sent[senders] + received[receivers] + self._edge_term(graph), _LEAK
        )
        peaks = jax.ops.segment_max(jax.lax.stop_gradient(logits), receivers, len(y))
        weights = jnp.exp(logits - peaks[receivers])
        weights /= jax.ops.segment_sum(weights, receivers, len(y))[receivers]
        return weighted_sum(graph, apply_linear(self.linear, y), weights)

    def _edge_term(self, graph: Graph) -> Array | float:
        if self.edge is None:
            return 0.0
        width, given = self.edge.shape[1], graph.edge_attr
        if given is None or given.size != len(given) * width:
            found = None if given is None else given.shape
            raise ValueError(f"Expected edge_attr of shape (edges, {width}), got {found}.")
        return given.reshape(-1, width).astype(self.edge.dtype) @ self.edge.T

    def lipschitz_bound(self) -> Bound:
        """Each head may favour a different neighbour, so their bounds add in squares."""
        heads = jax.vmap(spectral_norm_bound)(self.linear.weight.reshape(*self.sender.shape, -1))
        return jnp.sqrt(jnp.sum(heads**2) + 1e-30)

    def norms(self) -> frozenset[str]:
        return super().norms() & ROWS


class TopKLocal(ChoosingBranch):
    """`W` times the mean over the `k` nearest other nodes of the same graph. Edges play no part.

    A node that is alone in its graph hears itself.
    """

    linear: eqx.nn.Linear
    k: int = eqx.field(static=True)
    dynamic: bool = eqx.field(static=True)

    def __init__(self, dim: int, k: int = 4, dynamic: bool = False, *, key: PRNGKeyArray):
        self.linear = eqx.nn.Linear(dim, dim, use_bias=False, key=key)
        self.k, self.dynamic = check_count("k", k), dynamic

    def __call__(self, y: Nodes, *, graph: Graph, stimulus: Nodes | None = None) -> Nodes:
        # Centred, so that a large common offset does not round the distances away.
        points = self.guide(y, stimulus)
        points -= graph.broadcast(graph.pool(points))
        queries = jnp.hstack([points, jnp.ones_like(points[:, :1])])
        keys = jnp.hstack([points, -jnp.sum(points**2, 1, keepdims=True) / 2])
        partners, exists = best_partners(queries, keys, graph, self.k, include_self=False)
        exists = exists.at[:, 0].set(True)
        return apply_linear(self.linear, mix(y, partners, exists / exists.sum(1, keepdims=True)))

    def lipschitz_bound(self) -> Bound:
        return spectral_norm_bound(self.linear.weight)

    def norms(self) -> frozenset[str]:
        return super().norms() & ROWS


class GridLocal(BoundedBranch):
    """A 3 x 3 convolution. Each graph is an image whose nodes are its pixels, row after row."""

    linear: eqx.nn.Linear
    width: int = eqx.field(static=True)

    def __init__(self, dim: int, width: int, *, key: PRNGKeyArray):
        self.linear = eqx.nn.Linear(9 * dim, dim, use_bias=False, key=key)
        self.width = check_count("width", width)

    def __call__(self, y: Nodes, *, graph: Graph) -> Nodes:
        nodes, positions, first, end = order_by_graph(graph)
        first, end = first[positions], end[positions]
        column, taps = (positions - first) % self.width, []
        for down, right in itertools.product((-1, 0, 1), repeat=2):
            there = positions + down * self.width + right
            inside = (there >= first) & (there < end) & (column + right >= 0)
            inside &= column + right < self.width
            taps.append(
                jnp.where(inside[:, None], y[nodes[jnp.where(inside, there, positions)]], 0)
            )
        return apply_linear(self.linear, jnp.hstack(taps))

    def lipschitz_bound(self) -> Bound:
        return 3 * spectral_norm_bound(self.linear.weight)


class Repeated(eqx.Module):
    """One branch applied `times` times with the same weights, and tanh between."""

    branch: BoundedBranch
    times: int = eqx.field(static=True)

    def __call__(self, y: Nodes, *, graph: Graph) -> Nodes:
        for index in range(self.times):
            y = self.branch(jnp.tanh(y) if index else y, graph=graph)  # type: ignore[operator]
        return y
