"""Global branches: each node hears from its whole graph."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from silva_jax.arguments import check_count
from silva_jax.graph.branch import ROWS, Bound, BoundedBranch, ChoosingBranch, Nodes
from silva_jax.graph.search import best_partners, mix
from silva_jax.graph.structure import Graph
from silva_jax.nn.bounds import spectral_norm_bound
from silva_jax.nn.dense import apply_linear, square_linears


class MeanFieldGlobal(BoundedBranch):
    """`W g + b`, where `g` is the mean state of the node's own graph."""

    linear: eqx.nn.Linear

    def __init__(self, dim: int, *, key: PRNGKeyArray):
        self.linear = eqx.nn.Linear(dim, dim, key=key)

    def __call__(self, y: Nodes, *, graph: Graph) -> Nodes:
        return graph.broadcast(apply_linear(self.linear, graph.pool(y)))

    def lipschitz_bound(self) -> Bound:
        return spectral_norm_bound(self.linear.weight)


class _QueryKeyValue(ChoosingBranch):
    query: eqx.nn.Linear
    key: eqx.nn.Linear
    value: eqx.nn.Linear
    dynamic: bool = eqx.field(static=True)

    def __init__(self, dim: int, dynamic: bool = False, *, key: PRNGKeyArray):
        self.query, self.key, self.value = square_linears(dim, 3, key)
        self.dynamic = dynamic

    def queries_and_keys(self, rows: Nodes) -> tuple[Nodes, Nodes]:
        return apply_linear(self.query, rows) / rows.shape[1] ** 0.5, apply_linear(self.key, rows)

    def lipschitz_bound(self) -> Bound:
        return spectral_norm_bound(self.value.weight)


class GatedMeanFieldGlobal(_QueryKeyValue):
    """`sigmoid(Q g . K g / sqrt(dim)) V g`, where `g` is the mean over the node's own graph."""

    def __call__(self, y: Nodes, *, graph: Graph, stimulus: Nodes | None = None) -> Nodes:
        query, key = self.queries_and_keys(graph.pool(self.guide(y, stimulus)))
        gate = jax.nn.sigmoid(jnp.sum(query * key, 1, keepdims=True))
        return graph.broadcast(gate * apply_linear(self.value, graph.pool(y)))


class TopKGlobalAttention(_QueryKeyValue):
    """Scaled dot-product attention over the `k` best scores in the node's graph, self included."""

    k: int = eqx.field(static=True)

    def __init__(self, dim: int, k: int = 16, dynamic: bool = False, *, key: PRNGKeyArray):
        super().__init__(dim, dynamic, key=key)
        self.k = check_count("k", k)

    def __call__(self, y: Nodes, *, graph: Graph, stimulus: Nodes | None = None) -> Nodes:
        queries, keys = self.queries_and_keys(self.guide(y, stimulus))
        partners, exists = best_partners(queries, keys, graph, self.k, include_self=True)
        weights = jax.nn.softmax(jnp.einsum("nd,nkd->nk", queries, keys[partners]), where=exists)
        return mix(apply_linear(self.value, y), partners, weights)

    def norms(self) -> frozenset[str]:
        return super().norms() & ROWS
