"""Branches that mix the channels of each row by itself, through a `(dim, dim)` matrix per row."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from silva_jax.arguments import check_count
from silva_jax.graph.branch import Bound, BoundedBranch, ChoosingBranch, Nodes
from silva_jax.nn.bounds import spectral_norm_bound
from silva_jax.nn.dense import apply_linear, square_linears

Matrices = Float[Array, "nodes dim dim"]


class _ChannelMixing(ChoosingBranch):
    @abc.abstractmethod
    def stochastic_matrices(self, rows: Nodes) -> Matrices:
        """Non-negative, with each row of each matrix summing to one."""

    def matrices(self, y: Nodes, stimulus: Nodes | None) -> Matrices:
        """Unless dynamic, scaled to a spectral norm of at most 1."""
        matrices = self.stochastic_matrices(self.guide(y, stimulus))
        return (
            matrices if self.dynamic else matrices / jnp.sqrt(matrices.sum(1).max(1))[:, None, None]
        )

    def lipschitz_bound(self) -> Bound:
        return jnp.ones(())


class DynamicChannelLocal(_ChannelMixing):
    """Each channel gets the mean of `W y + b` over those near it in value.

    Two channels are near if either is among the other's `k` nearest.
    """

    linear: eqx.nn.Linear
    k: int = eqx.field(static=True)
    dynamic: bool = eqx.field(static=True)

    def __init__(self, dim: int, k: int = 4, dynamic: bool = False, *, key: PRNGKeyArray):
        self.linear = eqx.nn.Linear(dim, dim, key=key)
        self.k, self.dynamic = min(check_count("k", k), max(dim - 1, 1)), dynamic

    def __call__(self, y: Nodes, *, stimulus: Nodes | None = None) -> Nodes:
        return jnp.einsum("nij,nj->ni", self.matrices(y, stimulus), apply_linear(self.linear, y))

    def stochastic_matrices(self, rows: Nodes) -> Matrices:
        rows, channels = jax.lax.stop_gradient(rows), jnp.arange(rows.shape[1])
        gaps = jnp.abs(rows[:, :, None] - rows[:, None])
        nearest = jax.lax.top_k(-jnp.where(channels[:, None] == channels, jnp.inf, gaps), self.k)[1]
        near = jnp.any(nearest[..., None] == channels, 2)
        near = (near | near.mT).astype(rows.dtype)
        return near / near.sum(2, keepdims=True)

    def lipschitz_bound(self) -> Bound:
        return spectral_norm_bound(self.linear.weight)


class _ChannelAttention(_ChannelMixing):
    @abc.abstractmethod
    def queries_and_keys(self, rows: Nodes) -> tuple[Nodes, Nodes]: ...

    def __call__(self, y: Nodes, *, stimulus: Nodes | None = None) -> Nodes:
        return jnp.einsum("ni,nij->nj", y, self.matrices(y, stimulus))

    def stochastic_matrices(self, rows: Nodes) -> Matrices:
        queries, keys = self.queries_and_keys(rows)
        return jax.nn.softmax(queries[:, :, None] * keys[:, None] / rows.shape[1] ** 0.5)


class ChannelSelfAttentionGlobal(_ChannelAttention):
    """`y softmax(q k' / sqrt(dim))`, with `q` and `k` affine in the row."""

    query: eqx.nn.Linear
    key: eqx.nn.Linear
    dynamic: bool = eqx.field(static=True)

    def __init__(self, dim: int, dynamic: bool = False, *, key: PRNGKeyArray):
        self.query, self.key = square_linears(dim, 2, key)
        self.dynamic = dynamic

    def queries_and_keys(self, rows: Nodes) -> tuple[Nodes, Nodes]:
        return apply_linear(self.query, rows), apply_linear(self.key, rows)


class MultiHeadChannelAttentionGlobal(_ChannelAttention):
    """`y softmax(m m' / sqrt(dim))`, where `m` comes from attention among the row's heads."""

    query: eqx.nn.Linear
    key: eqx.nn.Linear
    value: eqx.nn.Linear
    output: eqx.nn.Linear
    heads: int = eqx.field(static=True)
    dynamic: bool = eqx.field(static=True)

    def __init__(self, dim: int, heads: int = 4, dynamic: bool = False, *, key: PRNGKeyArray):
        if dim % check_count("heads", heads):
            raise ValueError(f"{heads} heads must divide the width, {dim}.")
        self.query, self.key, self.value, self.output = square_linears(dim, 4, key)
        self.heads, self.dynamic = heads, dynamic

    def queries_and_keys(self, rows: Nodes) -> tuple[Nodes, Nodes]:
        queries, keys, values = (
            apply_linear(linear, rows).reshape(len(rows), self.heads, -1)
            for linear in (self.query, self.key, self.value)
        )
        attended = jax.nn.softmax(queries @ keys.mT / keys.shape[2] ** 0.5) @ values
        mixed = apply_linear(self.output, attended.reshape(rows.shape))
        return mixed, mixed


class StaticChannelGlobal(BoundedBranch):
    """`M y`, with one learned matrix for all rows."""

    matrix: Float[Array, "dim dim"]

    def __init__(self, dim: int, *, key: PRNGKeyArray):
        self.matrix = jax.random.uniform(key, (dim, dim), minval=-0.1, maxval=0.1)

    def __call__(self, y: Nodes) -> Nodes:
        return y @ self.matrix.T

    def lipschitz_bound(self) -> Bound:
        return spectral_norm_bound(self.matrix)
