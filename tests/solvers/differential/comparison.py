"""Solve a batch of maps at default settings and measure the results against the oracle."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import silva_jax as sj
from tests.solvers.differential import oracle

MAX_ERROR_FACTOR = 10


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One entry per map.

    Attributes:
        root_error: Relative to Picard's limit, or, if there is none, to the root nearest `z`.
        error_bound: `MAX_ERROR_FACTOR` times the largest of `tol` and the two error estimates.
        expected_residual: The documented measure at the returned `z`.
        violations: For each requirement, the mask of the maps that violate it.
    """

    result: sj.SolverResult
    probe: sj.BackwardProbe
    gradient: np.ndarray
    root_error: np.ndarray
    gradient_error: np.ndarray
    error_bound: np.ndarray
    expected_residual: np.ndarray
    is_on_kink: np.ndarray
    violations: dict[str, np.ndarray]


@functools.partial(jax.jit, static_argnums=0)
def _solve_with_gradient(transition, params, context, z0, loss_weights):
    def apply_transition(params, z, context):
        return transition(jnp, params | context, *z)

    def compute_loss(params, probe, context, z0, loss_weights):
        config = sj.SolverConfig(on_failure="ignore")
        result = sj.solve_equilibrium(apply_transition, params, z0, context, config, probe=probe)
        loss = sum(jax.tree.map(jnp.vdot, loss_weights, result.z))
        return loss, (result, apply_transition(params, result.z, context))

    def solve_one(params, *arguments):
        compute_gradient = jax.grad(compute_loss, (0, 1), has_aux=True)
        return compute_gradient(params, sj.BackwardProbe(), *arguments)

    return jax.vmap(solve_one)(params, context, z0, loss_weights)


def _solve_batch(batch, dtype):
    """The result, the backward probe, the flattened gradient and `f(z)` in `dtype` arithmetic."""
    names = batch.problem_class.differentiated
    params = {name: batch.parameters[name] for name in names}
    context = {name: value for name, value in batch.parameters.items() if name not in names}
    inputs = jax.tree.map(
        lambda x: x.astype(dtype), (params, context, batch.z0, batch.loss_weights)
    )
    with jax.enable_x64(dtype == "float64"):
        outputs = jax.device_get(_solve_with_gradient(batch.problem_class.transition, *inputs))
    (gradient, probe), (result, value) = outputs
    return result, probe, _concatenate(gradient[name] for name in names), _concatenate(value)


def _concatenate(leaves):
    return np.concatenate([leaf.reshape(len(leaf), -1) for leaf in leaves], -1, dtype=float)


@np.errstate(all="ignore")
def compare_with_reference(batch, reference, dtype):
    result, probe, gradient, value = _solve_batch(batch, dtype)
    z, tol = _concatenate(result.z), oracle.TOLERANCES[dtype]
    forward_converged, backward_converged = result.converged, np.asarray(probe.converged)

    # On a separatrix, rounding selects the limit, so any root is correct and none is guaranteed.
    has_limit = np.isfinite(reference.limit).all(-1) & ~reference.is_on_separatrix
    nearest_root = oracle.refine_root(batch, z)
    root = np.where(has_limit[:, None], reference.limit, nearest_root)
    root_error = oracle.compute_relative_error(batch, z, root)
    is_other_root = oracle.compute_relative_error(batch, nearest_root, root) > 1e-8

    # On a kink, the root is not differentiable at the resolution of `tol`.
    is_on_kink = oracle.detect_kinks(batch, root, tol)
    expected_gradient = oracle.compute_gradient(batch, root)
    gradient_error = np.linalg.norm(gradient - expected_gradient, axis=-1)
    gradient_error /= np.linalg.norm(expected_gradient, axis=-1)
    forward_bound = MAX_ERROR_FACTOR * np.maximum(tol, result.error_estimate)
    error_bound = np.maximum(forward_bound, MAX_ERROR_FACTOR * probe.error_estimate)

    # Two evaluations of the transition in `dtype` can differ by its rounding error.
    expected_residual = oracle.compute_relative_error(batch, z, value)
    rounding_error = oracle.compute_relative_error(batch, value, oracle.apply_transition(batch, z))
    residual_tolerance = 1e-3 * expected_residual + 4 * (rounding_error + np.finfo(dtype).eps)
    residual_matches = np.abs(result.residual - expected_residual) <= residual_tolerance

    converged = forward_converged & backward_converged
    picard_solves = has_limit & np.isfinite(reference.forward_steps[dtype])
    picard_solves_adjoint = picard_solves & np.isfinite(reference.backward_steps[dtype])
    violations = {
        "root_error": converged & ~(root_error <= error_bound),
        "gradient_error": converged & ~is_on_kink & ~(gradient_error <= error_bound),
        "wrong_root": forward_converged & is_other_root,
        "forward_failure": picard_solves & ~forward_converged,
        "backward_failure": picard_solves_adjoint & forward_converged & ~backward_converged,
        "converged_without_root": forward_converged & (not batch.problem_class.has_root),
        "residual_mismatch": np.where(
            np.isfinite(expected_residual), ~residual_matches, forward_converged
        ),
    }
    return Comparison(
        result,
        probe,
        gradient,
        root_error,
        gradient_error,
        error_bound,
        expected_residual,
        is_on_kink,
        violations,
    )
