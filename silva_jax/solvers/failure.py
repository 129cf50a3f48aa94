"""Raise or warn when a solve fails, with the likely cause and what to try."""

import dataclasses
import functools
import warnings
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array

from silva_jax.solvers import loops
from silva_jax.solvers.result import SolverResult, Status
from silva_jax.solvers.space import Space, replicate


class ConvergenceError(RuntimeError):
    """A solve failed. From compiled code, JAX raises its own error type with the same message."""


class ConvergenceWarning(RuntimeWarning):
    """A solve failed or exhausted its budget, and an unconverged iterate was used."""


@dataclasses.dataclass(frozen=True)
class FailurePolicy:
    """What to do about a failed solve.

    Attributes:
        action: `"raise"`, `"warn"`, `"ignore"`, or `None` for the default, which is to raise.
        budgeted: Whether the user set the step limit. By default, reaching it only warns.
        backward: Whether this is the linear solve for a derivative.
    """

    action: str | None
    budgeted: bool
    backward: bool

    def is_failure(self, status: Any) -> Any:
        """Whether `status`, which may be traced, is neither convergence nor an exhausted budget."""
        if not self.budgeted:
            return status != Status.CONVERGED
        return status >= (Status.STALLED if self.backward else Status.NONFINITE)

    def raises(self, status: Any) -> Any:
        """Whether a solve that ends with `status` raises. It may be traced."""
        if self.action is None:
            return self.is_failure(status)
        return (status != Status.CONVERGED) & (self.action == "raise")

    def enforce(self, result: SolverResult, groups: Array | None = None) -> SolverResult:
        """Report a failure now if `result` is concrete, and otherwise when the program runs."""
        if self.action == "ignore":
            return result
        if isinstance(result.status, jax.core.Tracer):
            return _attach_check(self, result, groups)
        if np.any(np.asarray(result.status)):
            self.report_failure(result.solver, *_get_diagnostics(result), is_compiled=False)
        return result

    def report_failure(self, solver: str, *diagnostics: Any, is_compiled: bool) -> None:
        status, residual, error, history, mask = map(np.asarray, diagnostics)
        prefix = "backward_" if self.backward else ""
        subject = f"The {'backward' if self.backward else 'forward'} solve ({solver})"
        if self.action is None and not self.raises(status.max()):
            # The text is constant, so Python shows it once and not at every training step.
            message = (
                f"{subject} did not converge within its budget, and an unconverged iterate was "
                f"used. Increase or remove {prefix}max_iter, or set on_failure='ignore'."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
            return
        index = np.unravel_index(status.argmax(), status.shape)
        batch_index = index[: history.ndim - 1]
        residuals = history[batch_index][mask[batch_index]]
        count = f" in {np.count_nonzero(status)} of {status.size} samples" * (status.size > 1)
        diagnosis = _diagnose_failure(status[index], residuals, error[index], prefix)
        message = (
            f"{subject} did not converge{count}: residual {residual[index]:.3g}, estimated error "
            f"{error[index]:.3g}. {diagnosis}"
        )
        if is_compiled:
            message += (
                " If this solve is in a branch of lax.cond under vmap, which runs both branches, "
                "set on_failure='ignore' and read result.status."
            )
        if self.action != "warn":
            raise ConvergenceError(message)
        warnings.warn(message, ConvergenceWarning, stacklevel=2)


def _diagnose_failure(status: int, residuals: np.ndarray, error: float, prefix: str) -> str:
    residuals = residuals[np.isfinite(residuals)]
    if status == Status.NONFINITE and not residuals.size:
        source = "the cotangent or the Jacobian" if prefix else "the inputs, params or z0"
        return f"It was non-finite from the first evaluation. Look for NaN or infinity in {source}."
    if status == Status.NONFINITE:
        return (
            "The iteration diverged, or became non-finite outside the transition's domain, so the "
            f"map may have no fixed point. Bound the weights, lower alpha, or try {prefix}solver="
            "'newton'."
        )
    early, late = np.array_split(residuals, 2)
    is_decreasing = late.size and np.median(late) < 0.9 * early.min()
    if status == Status.MAX_ITER and is_decreasing and (prefix or error < 0.5 or late[-1] > 1e-2):
        return f"It was still decreasing. Increase {prefix}max_iter, or try another {prefix}solver."
    if error < 1e-2:
        return (
            "The residual stagnated, probably at the transition's rounding error. Increase "
            f"{prefix}tol, or use float64."
        )
    if prefix:
        return (
            "I - J is singular at the root, or too ill-conditioned for this dtype. If the roots "
            "are not isolated, as under a conservation law, the root depends on z0: use "
            "backward_mode='unrolled'. Otherwise bound the weights, or use float64."
        )
    if residuals.min() < 1e-4:
        return (
            "The residual is small, but does not determine a root: either the map has no fixed "
            "point and the state is drifting, or I - J is too ill-conditioned for this dtype's "
            "precision. Use float64, or reformulate the map."
        )
    return (
        "The map may have no fixed point, or may not contract. Bound the weights, lower alpha, "
        "or try solver='newton'."
    )


def _get_diagnostics(result: SolverResult) -> tuple[Array, ...]:
    per_sample = result.status, result.residual, result.error_estimate
    return *per_sample, result.residual_history, result.residual_mask


def fill_with_nan(result: SolverResult, is_invalid: Array, groups: Array | None) -> SolverResult:
    """Multiply the invalid samples of `z` and `states` by NaN, which their cotangents get too."""
    space = Space(result.status.shape, None if groups is None else replicate(groups))
    with loops.allow_promotion():
        z, states = space.scale(jnp.where(is_invalid, jnp.nan, 1.0), (result.z, result.states))
    return dataclasses.replace(result, z=z, states=states)


@eqx.filter_jit
@loops.allow_promotion()
def _attach_check(policy: FailurePolicy, result: SolverResult, groups: Array | None) -> Any:
    """Make the result depend on the check, so that the compiler cannot remove it.

    Where no error can be raised, a failed sample gets NaN and keeps its status.
    """
    diagnostics = loops.vary(lax.stop_gradient(_get_diagnostics(result)))
    is_reported = _report_p.bind(*diagnostics, policy=policy, solver=result.solver)
    is_invalid = policy.is_failure(result.status) | policy.raises(result.status)
    result = fill_with_nan(result, ~is_reported & is_invalid, groups)
    # These fields are non-negative, so they keep their values.
    lower_bound = jnp.where(is_reported, 0, -1)
    names = "status", "residual", "error_estimate", "iterations", "evaluations", "residual_history"
    fields: Any = {name: jnp.maximum(getattr(result, name), lower_bound) for name in names}
    return dataclasses.replace(result, **fields)


# Calls `report_failure` on the host if any sample failed, and returns whether that call, if any,
# completed. It is a primitive so that `vmap` keeps one conditional for the whole batch, and so that
# `jax.export`, which cannot hold a callback, can omit it.
_report_p = Primitive("report_solver_failure")


def _report_if_failed(*diagnostics: Array, policy: FailurePolicy, solver: str) -> Array:
    def report_on_host(*diagnostics: Any) -> np.ndarray:
        policy.report_failure(solver, *diagnostics, is_compiled=True)
        return np.array(True)

    # A pure callback, unlike a debugging one, keeps jit's fast dispatch.
    def call_host() -> Array:
        output = jax.ShapeDtypeStruct((), bool)
        return loops.vary(jax.pure_callback(report_on_host, output, *diagnostics), diagnostics)

    has_failure = jnp.any(diagnostics[0] != Status.CONVERGED)
    return lax.cond(has_failure, call_host, lambda: loops.vary(jnp.array(True), diagnostics))


def _lower_report(context: Any, *diagnostics: Any, **params: Any) -> Any:
    if context.module_context.lowering_parameters.for_export:
        return [mlir.ir_constant(np.array(False))]
    lower = mlir.lower_fun(functools.partial(_report_if_failed, **params), multiple_results=False)
    return lower(context, *diagnostics)


def _batch_report(axis_data: Any, diagnostics: tuple, axes: tuple, **params: Any) -> tuple:
    if any(axis is not None for axis in axes):
        diagnostics = jax.vmap(lambda *xs: xs, tuple(axes))(*map(replicate, diagnostics))
    return _report_p.bind(*diagnostics, **params), None


_report_p.def_impl(eqx.filter_jit(_report_if_failed))
_report_p.def_abstract_eval(
    lambda status, *_, **__: status.update(
        shape=(), dtype=np.dtype(bool), sharding=status.sharding.update(spec=jax.P())
    )
)
mlir.register_lowering(_report_p, _lower_report, cacheable=False)
batching.fancy_primitive_batchers[_report_p] = _batch_report
