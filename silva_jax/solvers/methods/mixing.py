"""The history and the extrapolation of `StableAnderson`, in few passes over the state.

The same mixing is applied to scalar *test modes* `x <- (1 + growth) x`. They show, without an inner
product, what a step would do to a mode that Picard iteration amplifies.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from silva_jax.solvers import loops
from silva_jax.solvers.methods.secant import Matrix, get_diagonal, solve_gram
from silva_jax.solvers.space import (
    Count,
    Mask,
    PerSample,
    Space,
    State,
    add,
    make_zeros,
    multiply,
    safe_divide,
    safe_sqrt,
    set_row,
    subtract,
)

_TEST_MODE_GROWTHS = (0.01, 0.1, 1.0)

PerMode = Float[Array, "modes *samples"]


class Step(NamedTuple):
    """A step of the state, and of each test mode in units of its own residual."""

    state: State
    modes: PerMode


class MixingHistory(NamedTuple):
    """Ring buffers of the changes in the damped map's value and in the residual.

    Attributes:
        gram: The inner products of the residual changes. A zero diagonal entry marks an empty slot.
        products: Their inner products with the latest residual.
        change_norm: The norm of the latest residual change.
    """

    value_changes: State
    mode_value_changes: Float[Array, "history modes *samples"]
    residual_changes: State
    gram: Matrix
    products: Float[Array, "history *samples"]
    change_norm: PerSample

    @property
    def is_empty(self) -> Mask:
        return ~jnp.any(get_diagonal(self.gram) > 0, 0)


def init_history(z: State, zeros: PerSample, size: int, has_test_modes: bool) -> MixingHistory:
    buffer, modes = make_zeros(z, size), make_zeros(zeros, size, len(_TEST_MODE_GROWTHS))
    gram, products = make_zeros(zeros, size, size), make_zeros(zeros, size)
    return MixingHistory(
        buffer, modes if has_test_modes else modes[:, :0], buffer, gram, products, zeros
    )


def add_secant(
    space: Space,
    history: MixingHistory,
    step_index: Count,
    step: Step,
    residuals: tuple[State, State],
    alpha: float,
    min_change_norm: PerSample,
    is_accepted: Mask,
) -> MixingHistory:
    """Store the `step` between two `residuals` where it `is_accepted`, and clear the others.

    A residual change below `min_change_norm` is rounding error, and leaves its slot empty.
    """
    slot, (previous_residual, residual) = step_index % len(history.gram), residuals
    change = subtract(residual, previous_residual)
    value_changes = set_row(history.value_changes, slot, add(step.state, multiply(alpha, change)))
    residual_changes = set_row(history.residual_changes, slot, change)
    products, square = space.dot_rows(residual_changes, residual), space.dot(change, change)

    # The new row is the change in `products`, which saves a pass over the history.
    is_slot = lax.broadcasted_iota(jnp.int32, products.shape, 0) == slot
    row = jnp.where(is_slot, square, products - history.products)
    row = jnp.where(square > min_change_norm**2, row, 0)
    gram = jnp.where(is_slot[:, None], row, jnp.where(is_slot, row[:, None], history.gram))
    gram = loops.prevent_fusion(jnp.where(is_accepted, gram, 0))

    modes = history.mode_value_changes
    if len(step.modes):
        growths = jnp.stack([jnp.full_like(square, x) for x in _TEST_MODE_GROWTHS])
        modes = jnp.where(is_slot[:, None], step.modes * (1 + alpha * growths), modes)
        modes /= 1 + growths * step.modes
    return MixingHistory(value_changes, modes, residual_changes, gram, products, safe_sqrt(square))


def extrapolate(
    space: Space, history: MixingHistory, residual: State, norm: PerSample, alpha: float
) -> Step:
    """The step to the least-squares mix of the stored values. `norm` is that of `residual`."""
    # A row of `gram` has the rounding error of `products`.
    weights = solve_gram(history.gram, history.products, safe_divide(norm, history.change_norm))
    return Step(
        subtract(multiply(alpha, residual), space.combine_rows(weights, history.value_changes)),
        alpha - jnp.sum(weights[:, None] * history.mode_value_changes, 0),
    )
