"""Anderson acceleration and Broyden's method, which model the Jacobian by recent secants."""

import abc
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from silva_jax.solvers.loop_state import EvaluatedIterate
from silva_jax.solvers.methods.picard import DampedMethod
from silva_jax.solvers.methods.safeguard import AcceptedIterate, SafeguardedMethod
from silva_jax.solvers.problem import Problem
from silva_jax.solvers.space import (
    Count,
    Mask,
    PerLeaf,
    PerSample,
    Space,
    State,
    add,
    get_row,
    make_zeros,
    multiply,
    safe_divide,
    safe_sqrt,
    set_row,
    subtract,
)

Matrix = Float[Array, "rows columns *samples"]


class SecantHistory(NamedTuple):
    """Ring buffers of the recent changes in the damped map's value and in the residual.

    Attributes:
        gram: The inner products of the residual changes. A zero diagonal entry marks an empty slot.
        write_steps: The step at which each slot was written.
        leaf_weights: Those of the inner product in `gram`.
    """

    value_changes: State
    residual_changes: State
    gram: Matrix
    write_steps: Int[Array, "history *samples"]
    leaf_weights: PerLeaf | None


def invert_matrix(matrix: Matrix) -> tuple[Matrix, Float[Array, "rows *samples"]]:
    """The inverse and the pivots, by in-place Gauss-Jordan elimination without pivoting.

    It is elementwise over the samples, which is much faster than a batched LAPACK call.
    """

    def eliminate_column(matrix: Matrix, index: Count) -> tuple[Matrix, Array]:
        row, column = (lax.dynamic_index_in_dim(matrix, index, axis) for axis in (0, 1))
        pivot = lax.dynamic_index_in_dim(row, index, 1)
        is_pivot_row, is_pivot_column = (
            lax.broadcasted_iota(jnp.int32, matrix.shape, axis) == index for axis in (0, 1)
        )
        row = safe_divide(jnp.where(is_pivot_column, 1, row), pivot)
        eliminated = jnp.where(is_pivot_column, 0, matrix) - column * row
        return jnp.where(is_pivot_row, row, eliminated), pivot[0, 0]

    return lax.scan(eliminate_column, matrix, jnp.arange(len(matrix), dtype=jnp.int32))


def solve_gram(gram: Matrix, products: Array, noise: PerSample | float = 0.0) -> Array:
    """The least-squares weights of the residual changes, from their inner products.

    Columns are scaled to unit length, so that the ridge does not swamp small steps. The ridge is
    the rounding error of `gram`, which `noise` increases.
    """
    eps = float(jnp.finfo(gram.dtype).eps)
    scales = safe_divide(1.0, safe_sqrt(get_diagonal(gram)))
    ridge = 4 * len(gram) * eps * (1 + noise)
    system = gram * scales[:, None] * scales[None] + ridge * make_identity(gram)
    # With an explicit inverse the result is linear in `products`, so SHINE can transpose it.
    return scales * jnp.sum(invert_matrix(system)[0] * (scales * products)[None], 1)


def get_diagonal(matrix: Matrix) -> Float[Array, "rows *samples"]:
    return jnp.sum(matrix * make_identity(matrix), 1)


def make_identity(like: Matrix) -> Matrix:
    return jnp.eye(len(like), dtype=like.dtype).reshape(like.shape[:2] + (1,) * (like.ndim - 2))


def set_row_and_column(matrix: Matrix, index: Count, row: Array, column: Array) -> Matrix:
    matrix = lax.dynamic_update_index_in_dim(matrix, row, index, 0)
    return lax.dynamic_update_index_in_dim(matrix, column, index, 1)


class LimitedMemoryMethod(DampedMethod):
    """A method that keeps the secants of its last `history` steps."""

    history: int = 5

    def __check_init__(self) -> None:
        if not isinstance(self.history, int) or self.history < 1:
            raise ValueError(f"history must be a positive integer, got {self.history!r}.")

    def init_history(self, problem: Problem) -> SecantHistory:
        buffer, size = make_zeros(problem.z0, self.history), self.history
        weights = problem.fill_leaves(0.0) if len(problem.tolerance.rtols) > 1 else None
        gram, write_steps = problem.fill_samples(0.0, size, size), problem.fill_samples(0, size)
        return SecantHistory(buffer, buffer, gram, write_steps, weights)

    def update_history(
        self,
        history: SecantHistory,
        iterate: EvaluatedIterate,
        previous: AcceptedIterate,
        update_mask: Mask,
    ) -> SecantHistory:
        """Store the secant from `previous` to `iterate`, for the samples in `update_mask`."""
        space, slot = iterate.space, iterate.num_steps % self.history
        residual_change = subtract(iterate.residual, previous.residual)
        value_change = add(subtract(iterate.z, previous.z), multiply(self.alpha, residual_change))

        def store_change(buffer: State, change: State) -> State:
            change = space.divide_by_scale(change, iterate.norm + previous.norm)
            return set_row(buffer, slot, space.where(update_mask, change, get_row(buffer, slot)))

        residual_changes = store_change(history.residual_changes, residual_change)
        products = space.dot_rows(residual_changes, get_row(residual_changes, slot))
        gram = history.gram
        if space.leaf_weights is not None:
            gram = jnp.where(jnp.all(space.leaf_weights == history.leaf_weights, 0), gram, 0)
        gram = jnp.where(update_mask, set_row_and_column(gram, slot, products, products), gram)
        write_steps = set_row(
            history.write_steps, slot, jnp.broadcast_to(iterate.num_steps, space.shape)
        )
        return SecantHistory(
            store_change(history.value_changes, value_change),
            residual_changes,
            gram,
            jnp.where(update_mask, write_steps, history.write_steps),
            space.leaf_weights,
        )

    def apply_inverse(
        self, space: Space, history: SecantHistory, vector: State, gram_mask: Array | bool = True
    ) -> State:
        """Apply the secant estimate of `(I - J)^-1`, using the `gram_mask` entries of `gram`."""
        eps = float(jnp.finfo(history.gram.dtype).eps)
        is_resolved = get_diagonal(history.gram) > (4 * eps) ** 2
        gram = jnp.where(gram_mask & is_resolved[:, None] & is_resolved[None], history.gram, 0)
        weights = solve_gram(gram, space.dot_rows(history.residual_changes, vector))
        correction = space.combine_rows(weights, history.value_changes)
        return subtract(multiply(self.alpha, vector), correction)


class _SecantMethod(SafeguardedMethod, LimitedMemoryMethod):
    """Expands the residual in its recent changes, and reverses the steps that made them."""

    @abc.abstractmethod
    def get_gram_mask(self, history: SecantHistory) -> Bool[Array, "rows rows *samples"] | bool:
        """The entries of the Gram matrix that the expansion uses."""

    def init_jacobian_approximation(self, problem: Problem) -> SecantHistory:
        return self.init_history(problem)

    def extrapolate(
        self,
        problem: Problem,
        iterate: EvaluatedIterate,
        previous: AcceptedIterate,
        update_mask: Mask,
        history: SecantHistory,
    ) -> tuple[State, SecantHistory, int]:
        history = self.update_history(history, iterate, previous, update_mask)
        gram_mask = self.get_gram_mask(history)
        step = self.apply_inverse(iterate.space, history, iterate.residual, gram_mask)
        return add(iterate.z, step), history, 0


class Anderson(_SecantMethod):
    """Anderson acceleration (Walker and Ni, 2011): the least-squares mix of recent steps."""

    name = "anderson"

    def get_gram_mask(self, history: SecantHistory) -> bool:
        return True


class Broyden(_SecantMethod):
    """Broyden's second method (1965), rebuilt at each step from the last `history` updates.

    Its rank-one updates remove one change after another from the residual, the newest first,
    which is Anderson's system restricted to a triangle.
    """

    history: int = 10
    name = "broyden"

    def get_gram_mask(self, history: SecantHistory) -> Array:
        return history.write_steps[None] >= history.write_steps[:, None]
