"""The linear solve for a derivative: `I - J` as a lineax operator, and its lineax solver."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array

from silva_jax.solvers import loops
from silva_jax.solvers.failure import FailurePolicy, fill_with_nan
from silva_jax.solvers.iteration import iterate_undifferentiated
from silva_jax.solvers.method import Method
from silva_jax.solvers.problem import KnownProperties, Problem, Tolerance
from silva_jax.solvers.result import SolverResult, Status
from silva_jax.solvers.space import Space, State, subtract
from silva_jax.solvers.staging import StagedTransition, stage


class ResidualJacobian(lx.AbstractLinearOperator):
    """`I - J`, for the Jacobian `J` of a transition at `z`.

    Attributes:
        jacobian: The linear map `v -> J v`, with its loop-invariant work already done.
    """

    jacobian: StagedTransition
    z: State

    def mv(self, vector: State) -> State:
        return subtract(vector, self.jacobian(vector))

    def transpose(self) -> "ResidualJacobian":
        return ResidualJacobian(self.jacobian.jacobian_transpose(self.z), self.z)

    def as_matrix(self) -> Array:
        return lx.FunctionLinearOperator(self.mv, self.in_structure()).as_matrix()

    def in_structure(self) -> Any:
        return jax.eval_shape(lambda: self.z)

    def out_structure(self) -> Any:
        return self.in_structure()


lx.linearise.register(ResidualJacobian, lambda operator: operator)
for _has_structure in (lx.is_symmetric, lx.is_positive_semidefinite, lx.is_negative_semidefinite):
    _has_structure.register(ResidualJacobian, lambda operator: False)


class AdjointSolver(lx.AbstractLinearSolver):
    """Solves `(I - J) u = b` as the fixed-point problem `u = b + J u`, in the one solver loop.

    `options` may hold what the forward solve measured: the `spectrum` and `amplification` of
    `Problem`, and `estimate_root_effect`, which maps the solution and its amplification to the
    error that the root's error causes, and to whether that is too large. `stats["result"]` is the
    `SolverResult`, with each sample's status.
    """

    method: Method = eqx.field(static=True)
    tolerance: Tolerance
    max_iter: int = eqx.field(static=True)
    policy: FailurePolicy = eqx.field(static=True)
    space: Space
    known: KnownProperties = eqx.field(static=True)

    def init(self, operator: ResidualJacobian, options: dict[str, Any]) -> ResidualJacobian:  # type: ignore[override]
        return operator

    @loops.allow_promotion()
    def compute(
        self, state: ResidualJacobian, vector: State, options: dict[str, Any]
    ) -> tuple[State, Any, dict[str, Any]]:
        vector = jax.tree.map(_flush_tiny_entries, vector)
        # A derivative rule can communicate across axes that the transition itself does not.
        axes = tuple(dict.fromkeys((*self.space.axes, *state.jacobian.get_collective_axes())))
        problem = Problem(
            state.jacobian.with_offset(vector),
            vector,
            dataclasses.replace(self.space, axes=axes),
            self.tolerance,
            self.max_iter,
            self.max_iter,
            is_budgeted=self.policy.budgeted,
            known=self.known,
            spectrum=options.get("spectrum"),
            amplification=options.get("amplification"),
        )
        result, _, amplification, _ = iterate_undifferentiated(problem, self.method)
        status, error = self._classify_status(result), result.error_estimate
        if estimate_root_effect := options.get("estimate_root_effect"):
            root_effect, is_excessive = estimate_root_effect(
                result.z, jnp.maximum(amplification, options.get("amplification", 0))
            )
            status = jnp.where(result.converged & is_excessive, Status.STALLED, status)
            error = jnp.maximum(error, root_effect)
        result = dataclasses.replace(result, status=status.astype(jnp.int32), error_estimate=error)
        result = self.policy.enforce(result, self.space.groups)
        if self.policy.action == "ignore":
            # Nothing else would tell the caller that this gradient is wrong.
            result = fill_with_nan(result, self.policy.is_failure(result.status), self.space.groups)
        results = lx.RESULTS
        code = results.where(jnp.all(result.converged), results.successful, results.stagnation)
        return result.z, code, {"result": result}

    def _classify_status(self, result: SolverResult) -> Array:
        """Under a budget, an accurate enough stall is no failure, and an adjoint of zero is."""
        if not self.policy.budgeted:
            return result.status
        is_unconverged = (result.status == Status.MAX_ITER) | (result.status == Status.STALLED)
        is_useless = (result.status == Status.STALLED) & ~(result.error_estimate <= 1e-2)
        # The zero vector has residual 1, and a ratio of two norms has rounding error.
        status = jnp.where(
            is_useless | (result.residual > 1 - 1e-6), Status.STALLED, Status.MAX_ITER
        )
        return jnp.where(is_unconverged, status, result.status).astype(result.status.dtype)

    def transpose(self, state: ResidualJacobian, options: dict[str, Any]) -> tuple[Any, Any]:
        return state.transpose(), options

    def conj(self, state: ResidualJacobian, options: dict[str, Any]) -> tuple[Any, Any]:
        def apply_conjugate(vector: State) -> State:
            return jax.tree.map(jnp.conj, state.jacobian(jax.tree.map(jnp.conj, vector)))

        return ResidualJacobian(*stage(apply_conjugate, state.z)), options

    def assume_full_rank(self) -> bool:
        return True


def _flush_tiny_entries(x: Array) -> Array:
    """Zero the entries, below 1e-31 in float32, whose corrections would underflow.

    A solve for those can never converge, and a very confident classifier produces them.
    """
    limits = jnp.finfo(jnp.promote_types(x.dtype, jnp.float32))
    return jnp.where(jnp.abs(x) < limits.tiny / limits.eps, 0, x)
