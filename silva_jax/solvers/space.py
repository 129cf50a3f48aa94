"""Vector algebra on pytree states, with one scalar per sample."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact, Int, PyTree

type State = PyTree[Inexact[Array, "..."]]
PerSample = Float[Array, "*samples"]
PerLeaf = Float[Array, "leaves *samples"]
Mask = Bool[Array, "*samples"]
LeafMask = Bool[Array, "leaves *samples"]
Count = Int[Array, ""]

# Up to this many entries, one reduction over a stack of states is faster than one for each.
_MAX_STACKED_SIZE = 2**13


def add(a: State, b: State) -> State:
    return jax.tree.map(operator.add, a, b)


def subtract(a: State, b: State) -> State:
    return jax.tree.map(operator.sub, a, b)


def multiply(factor: float, a: State) -> State:
    return jax.tree.map(lambda x: float(factor) * x, a)


def select_samples[Tree](mask: Mask, a: Tree, b: Tree) -> Tree:
    """`jnp.where` for trees of per-sample scalars, whose last axes are the samples."""
    return jax.tree.map(lambda x, y: jnp.where(mask, x, y), a, b)


def make_zeros(like: State, *leading: int) -> State:
    """Zeros shaped like a state, with new leading axes."""
    return jax.tree.map(lambda x: lax.broadcast(jnp.zeros_like(x), leading), like)


def get_row(stack: State, index: Count | int) -> State:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False), stack)


def set_row(stack: State, index: Count | int, value: State) -> State:
    return jax.tree.map(lambda x, v: lax.dynamic_update_index_in_dim(x, v, index, 0), stack, value)


def safe_divide(a: Array | float, b: Array) -> Array:
    """`a / b`, or zero (with a zero derivative) where `b` is zero."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b))


def safe_sqrt(x: Array) -> Array:
    """A square root whose derivative at zero is zero, not NaN."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def get_epsilon(state: State) -> float:
    """The machine epsilon of the least precise leaf."""
    return max(float(jnp.finfo(x.dtype).eps) for x in jax.tree.leaves(state))


def get_scalar_dtype(state: State) -> Any:
    """The real dtype of the state's norms: float32 at least."""
    dtypes = (jnp.finfo(x.dtype).dtype for x in jax.tree.leaves(state))
    return max((jnp.dtype("float32"), *dtypes), key=lambda dtype: dtype.itemsize)


def replicate(x: Array) -> Array:
    """Remove the sharding from an array's type, on a mesh with explicit axes."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return x
    return jax.sharding.reshard(x, sharding.update(spec=jax.P()))


def _promote_to_float32(x: Array) -> Array:
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def _multiply_real(x: Array, y: Array) -> Array:
    return jnp.real(jnp.conj(_promote_to_float32(x)) * _promote_to_float32(y))


class Space(eqx.Module):
    """How a state divides into samples that converge independently, and its inner product.

    Complex entries count as two real ones, so transitions need not be holomorphic. Per-sample
    scalars are replicated over explicit mesh axes.

    Attributes:
        shape: The shape of a per-sample scalar.
        groups: The sample index of each row. Without it, samples are the leading `len(shape)` axes
            of every leaf.
        axes: Named mesh axes over which a single sample is sharded.
        leaf_weights: The factor by which `dot` and `norm` multiply each leaf, if any.
    """

    shape: tuple[int, ...] = eqx.field(static=True, default=())
    groups: Int[Array, " rows"] | None = None
    axes: tuple[Any, ...] = eqx.field(static=True, default=())
    leaf_weights: PerLeaf | None = None

    def sum_leaves(self, tree: PyTree[Array]) -> PerLeaf:
        """The sum of each sample's entries in each leaf."""
        leaves, dtype = jax.tree.leaves(tree), get_scalar_dtype(tree)
        sums = [jnp.sum(x, tuple(range(len(self.shape), x.ndim))) for x in leaves]
        sums = [replicate(x).astype(dtype) for x in sums]
        if self.groups is not None:
            sums = [jax.ops.segment_sum(x, self.groups, self.shape[0]) for x in sums]
        return lax.psum(jnp.stack(sums), self.axes) if self.axes else jnp.stack(sums)

    def dot(self, a: State, b: State) -> PerSample:
        if self.leaf_weights is not None:
            a, b = (self._scale_leaves(self.leaf_weights, x) for x in (a, b))
        return self.sum_leaves(jax.tree.map(_multiply_real, a, b)).sum(0)

    def dot_rows(self, stack: State, b: State) -> Float[Array, "rows *samples"]:
        """The inner product of every stacked state with `b`."""
        return jax.vmap(self.dot, (0, None))(stack, b)

    def compute_scale_factors(self, *states: State) -> PerLeaf:
        """Divisors that keep the squares of the states' entries within the dtype's range."""
        magnitudes = jax.tree.map(
            lambda *xs: sum(jnp.abs(_promote_to_float32(x)) for x in xs), *states
        )
        # The reciprocal of a larger factor would be flushed to zero.
        max_factor = 0.1 / float(jnp.finfo(get_scalar_dtype(states)).tiny)
        return lax.stop_gradient(jnp.minimum(self.sum_leaves(magnitudes), max_factor))

    def compute_leaf_norms(self, a: State, scale_factors: PerLeaf) -> PerLeaf:
        """The unweighted Euclidean norm of each leaf."""
        scaled = self._scale_leaves(safe_divide(1.0, scale_factors), a)
        squares = self.sum_leaves(jax.tree.map(_multiply_real, scaled, scaled))
        return scale_factors * safe_sqrt(squares)

    def compute_stacked_norms(
        self, states: Sequence[State], scale_factors: PerLeaf
    ) -> Sequence[PerLeaf]:
        """`compute_leaf_norms` of several states."""
        sizes = [x.size for x in jax.tree.leaves(states[0])]
        if any(map(jax.export.is_symbolic_dim, sizes)) or sum(sizes) > _MAX_STACKED_SIZE:
            return [self.compute_leaf_norms(state, scale_factors) for state in states]
        stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)
        return jnp.unstack(jax.vmap(self.compute_leaf_norms, (0, None))(stack, scale_factors))

    def combine_leaf_norms(self, leaf_norms: PerLeaf) -> PerSample:
        """The weighted norm of a state, from the norms of its leaves."""
        if self.leaf_weights is not None:
            leaf_norms = leaf_norms * self.leaf_weights
        if len(leaf_norms) == 1:
            return leaf_norms[0]
        largest = lax.stop_gradient(leaf_norms.max(0))
        return largest * safe_sqrt(jnp.sum(safe_divide(leaf_norms, largest[None]) ** 2, 0))

    def norm(self, a: State) -> PerSample:
        return self.combine_leaf_norms(self.compute_leaf_norms(a, self.compute_scale_factors(a)))

    def broadcast_per_sample(self, value: Array, leaf: Array) -> Array:
        """Reshape one value per sample so that it broadcasts against a leaf of the state."""
        if self.groups is not None and value.ndim:
            value = value[self.groups]
        return value.reshape(value.shape + (1,) * (leaf.ndim - value.ndim))

    def scale(self, factor: Array, a: State) -> State:
        return jax.tree.map(lambda x: (self.broadcast_per_sample(factor, x) * x).astype(x.dtype), a)

    def divide_by_scale(self, a: State, scale: PerSample) -> State:
        """`a / scale`, with zero for samples whose `scale` is zero."""
        return self.scale(safe_divide(1.0, scale), a)

    def where(self, mask: Array, a: State, b: State) -> State:
        return jax.tree.map(lambda x, y: jnp.where(self.broadcast_per_sample(mask, x), x, y), a, b)

    def where_leaves(self, mask: LeafMask, a: State, b: State) -> State:
        masks = jax.tree.unflatten(jax.tree.structure(a), mask)
        return jax.tree.map(self.where, masks, a, b)

    def combine_rows(self, weights: Float[Array, "rows *samples"], stack: State) -> State:
        """A weighted sum of stacked states."""
        # XLA fuses the unrolled sum into one pass; a reduction over rows is much slower.
        terms = (self.scale(weight, get_row(stack, i)) for i, weight in enumerate(weights))
        return functools.reduce(add, terms)

    def _scale_leaves(self, factors: PerLeaf, a: State) -> list[Array]:
        leaves = map(_promote_to_float32, jax.tree.leaves(a))
        return [self.scale(factor, x) for factor, x in zip(factors, leaves, strict=True)]
