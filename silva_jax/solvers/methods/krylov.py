"""GMRES (Saad and Schultz, 1986), tested for convergence at every step."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from silva_jax.solvers.loop_state import EvaluatedIterate, StepProposal
from silva_jax.solvers.method import Method
from silva_jax.solvers.problem import Problem
from silva_jax.solvers.space import (
    Count,
    Mask,
    PerLeaf,
    PerSample,
    Space,
    State,
    add,
    get_epsilon,
    get_row,
    make_zeros,
    safe_divide,
    safe_sqrt,
    set_row,
    subtract,
)

_MAX_BASIS_ENTRIES = 2**21
_MIN_RESTART_LENGTH, _MAX_RESTART_LENGTH = 10, 100


class _ArnoldiState(NamedTuple):
    """An orthonormal basis, and the QR factors of the operator's Hessenberg matrix in it."""

    basis: State
    rotations: Float[Array, "*samples restart+1 restart+1"]
    triangle: Float[Array, "*samples restart restart"]
    coordinates: Float[Array, "*samples restart"]
    residual_norm: PerSample
    is_active: Mask
    size: Count


def choose_restart_length(problem: Problem) -> int:
    """A long basis converges on harder systems; large states get a shorter one to save memory."""

    def count_entries(shape: tuple) -> int:
        # A symbolic axis, under `jax.export`, counts as a batch of 100.
        return math.prod(100 if jax.export.is_symbolic_dim(size) else size for size in shape)

    leaves = jax.tree.leaves(problem.z0)
    entry_count = sum(count_entries(x.shape) * (2 if jnp.iscomplexobj(x) else 1) for x in leaves)
    sample_count = count_entries(problem.space.shape) if problem.space.groups is None else 1
    length = max(_MAX_BASIS_ENTRIES // max(entry_count, 1), _MIN_RESTART_LENGTH)
    return max(min(length, _MAX_RESTART_LENGTH, entry_count // max(sample_count, 1)), 1)


def _apply_rotation(
    state: _ArnoldiState, column: Array, length: PerSample, norm: PerSample, eps: float
) -> _ArnoldiState:
    """Make a new Hessenberg column triangular by one Givens rotation."""
    k, index = state.size, jnp.arange(column.shape[-1])
    column = jnp.sum(state.rotations * column[..., None, :], -1)
    pivot = lax.dynamic_index_in_dim(column, k, -1, keepdims=False)
    radius = safe_sqrt(pivot**2 + length**2)
    # A vanishing radius is a breakdown: the operator is singular on this basis.
    is_active = state.is_active & (radius > 4 * eps * jnp.max(jnp.abs(column), -1))
    cos, sin = safe_divide(pivot, radius)[..., None], safe_divide(length, radius)[..., None]
    upper, lower = lax.dynamic_index_in_dim(state.rotations, k, -2, keepdims=False), index == k + 1
    upper, lower = cos * upper + sin * lower, cos * lower - sin * upper
    column = jnp.where(index == k, radius[..., None], jnp.where(index < k, column, 0))
    column = jnp.where(is_active[..., None], column, index == k)[..., :-1]
    coordinate = jnp.where(is_active, upper[..., 0] * norm, 0)
    return _ArnoldiState(
        state.basis,
        lax.dynamic_update_slice_in_dim(state.rotations, jnp.stack([upper, lower], -2), k, -2),
        lax.dynamic_update_index_in_dim(state.triangle, column, k, -1),
        lax.dynamic_update_index_in_dim(state.coordinates, coordinate, k, -1),
        jnp.where(is_active, jnp.abs(lower[..., 0]) * norm, state.residual_norm),
        is_active,
        k + 1,
    )


def run_gmres_cycle(
    problem: Problem,
    space: Space,
    operator: Callable[[State], State],
    vector: State,
    norm: PerSample,
    target_norm: PerSample,
    restart: int,
    max_steps: Count | int,
) -> tuple[State, Count, PerSample]:
    """Solve `operator(x) = vector` to a residual of `target_norm`, in one basis of unit vectors.

    Samples whose `norm` is given as zero are skipped. Returns `x`, the number of products (at most
    `restart` and `max_steps`) and the norm of the remaining residual.
    """
    index, zeros = jnp.arange(restart + 1), make_zeros(vector)

    def cond_fun(state: _ArnoldiState) -> Array:
        return jnp.any(state.is_active) & (state.size < jnp.minimum(restart, max_steps))

    def extend_basis(state: _ArnoldiState) -> _ArnoldiState:
        def orthogonalize(carry: tuple[Count, State, Array]) -> tuple[Count, State, Array]:
            j, image, column = carry
            direction = get_row(state.basis, j)
            overlap = space.dot(direction, image)
            column = jnp.where(index == j, overlap[..., None], column)
            return j + 1, subtract(image, space.scale(overlap, direction)), column

        k = state.size
        image = space.where(state.is_active, operator(get_row(state.basis, k)), zeros)
        carry = jnp.int32(0), image, jnp.zeros_like(state.rotations[..., 0])
        _, image, column = problem.run_inner_loop(
            lambda carry: carry[0] <= k, orthogonalize, carry, restart
        )
        length = safe_sqrt(space.dot(image, image))
        state = _apply_rotation(state, column, length, norm, get_epsilon(vector))
        return state._replace(
            basis=set_row(state.basis, k + 1, space.divide_by_scale(image, length)),
            is_active=state.is_active & (state.residual_norm > target_norm),
        )

    def make_identity(size: int) -> Array:
        return jnp.broadcast_to(jnp.eye(size, dtype=norm.dtype), (*norm.shape, size, size))

    first_vector = space.where(norm > 0, space.divide_by_scale(vector, norm), zeros)
    state = _ArnoldiState(
        set_row(make_zeros(vector, restart + 1), 0, first_vector),
        make_identity(restart + 1),
        make_identity(restart),
        jnp.zeros((*norm.shape, restart), norm.dtype),
        norm,
        norm > target_norm,
        jnp.int32(0),
    )
    state = problem.run_inner_loop(cond_fun, extend_basis, state, restart)
    with jax.default_matmul_precision("highest"):
        weights = solve_triangular(state.triangle, state.coordinates[..., None])[..., 0]

    def add_term(carry: tuple[Count, State]) -> tuple[Count, State]:
        j, total = carry
        weight = lax.dynamic_index_in_dim(weights, j, -1, keepdims=False)
        return j + 1, add(total, space.scale(weight, get_row(state.basis, j)))

    _, x = problem.run_inner_loop(
        lambda carry: carry[0] < state.size, add_term, (jnp.int32(0), zeros), restart
    )
    return x, state.size, state.residual_norm


class RestartedGMRES(Method):
    """GMRES on the linear problem `z = offset + J z`, restarted from the true residual."""

    name = "gmres"

    def init_state(self, problem: Problem) -> PerLeaf:
        return problem.fill_leaves(0.0)

    def propose_step(
        self, problem: Problem, iterate: EvaluatedIterate, previous_norms: PerLeaf
    ) -> StepProposal:
        space, jacobian = iterate.space, problem.transition.with_offset(None)
        # In exact arithmetic the residual never grows, so this is stagnation or rounding error.
        previous_norm = space.combine_leaf_norms(previous_norms)
        is_aborted = ~(iterate.norm < 0.999 * jnp.where(previous_norm > 0, previous_norm, jnp.inf))
        correction, product_count, _ = run_gmres_cycle(
            problem,
            space,
            lambda v: subtract(v, jacobian(v)),
            iterate.residual,
            jnp.where(iterate.is_active & ~is_aborted, iterate.norm, 0),
            jnp.minimum(0.9 * iterate.target_norm, 0.4 * iterate.norm),
            choose_restart_length(problem),
            iterate.max_steps_until_check,
        )
        z, num_steps = add(iterate.z, correction), jnp.maximum(product_count, 1)
        return StepProposal(z, iterate.leaf_norms, is_aborted, num_steps, product_count)


class GMRESThenPicard(RestartedGMRES):
    """The fallback of `Auto` for linear problems.

    Restarted GMRES can stagnate on a non-normal Jacobian for which Picard iteration converges, so
    a sample that stagnates outside the tolerance continues with Picard steps.
    """

    def init_state(self, problem: Problem) -> tuple[PerLeaf, Mask]:  # type: ignore[override]
        return super().init_state(problem), problem.fill_samples(False)

    def propose_step(  # type: ignore[override]
        self, problem: Problem, iterate: EvaluatedIterate, state: tuple[PerLeaf, Mask]
    ) -> StepProposal:
        previous_norms, uses_picard = state
        gmres_iterate = iterate._replace(is_active=iterate.is_active & ~uses_picard)
        proposal = super().propose_step(problem, gmres_iterate, previous_norms)
        uses_picard |= proposal.is_aborted & ~iterate.is_within_tolerance
        return proposal._replace(
            z=iterate.space.where(uses_picard, iterate.value, proposal.z),
            state=(proposal.state, uses_picard),
            is_aborted=jnp.where(
                uses_picard, iterate.is_diverged | iterate.is_stagnated, proposal.is_aborted
            ),
        )
