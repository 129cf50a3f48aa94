"""The error in the adjoint that comes from evaluating the Jacobian at an inexact root.

A root error `dz` changes the adjoint `u` by `(I - J')^-1 dJ' u`. Near a bifurcation, that is up to
`|(I - J)^-1|` times the root's own relative error.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from silva_jax.solvers import loops
from silva_jax.solvers.problem import KnownProperties, Problem
from silva_jax.solvers.result import SolverResult
from silva_jax.solvers.space import Count, Mask, PerSample, Space, State, add, safe_divide, subtract
from silva_jax.solvers.staging import StagedTransition

# The relative displacement over which the Jacobian's change is measured. It is far larger than the
# root's error, so that a kink within that error does not dominate.
_PROBE_DISTANCE = 3e-3
_MAX_PROBE_STEPS = 40
# Below this, the change matters too little to spend evaluations on it.
_MIN_AMPLIFICATION = 5.0


class RootAccuracy(NamedTuple):
    """The forward solve's relative measures. They are zero for a sample that did not converge."""

    residual: PerSample
    error: PerSample
    tolerance: PerSample


def get_root_accuracy(problem: Problem, result: SolverResult) -> RootAccuracy:
    measures = result.residual, result.error_estimate
    if problem.tolerance.is_absolute:
        norm = problem.space.norm(lax.stop_gradient(result.z))
        measures = tuple(safe_divide(x, norm) for x in (*measures, problem.tolerance.atol))  # type: ignore[assignment]
    else:
        measures += (problem.stack_leaf_scalars(problem.tolerance.rtols).max(),)  # type: ignore[assignment]
    return RootAccuracy(*(jnp.where(result.converged, x, 0) for x in measures))


def estimate_root_effect(
    transition: StagedTransition,
    z: State,
    accuracy: RootAccuracy,
    space: Space,
    known: KnownProperties,
    cotangent: State,
    adjoint: State,
    amplification: PerSample,
) -> tuple[PerSample, Mask]:
    """The adjoint's relative error from the root's, and whether that makes the gradient fail."""
    # The cotangent can excite a slow mode that the forward residual did not show.
    root_error = jnp.maximum(accuracy.error, amplification * accuracy.residual)
    if known.is_fast_contraction:
        return root_error, jnp.zeros_like(root_error, bool)
    transition, z, cotangent, adjoint = lax.stop_gradient((transition, z, cotangent, adjoint))
    transition, is_sensitive = transition.with_offset(None), amplification > _MIN_AMPLIFICATION
    # The effect multiplies several pessimistic estimates, so only a relative error of 1 fails.
    # A loose tolerance asks for an inexact root, and raises that limit.
    max_effect = jnp.maximum(1, 1e5 * accuracy.tolerance)

    def displace_leaf(x: jax.Array, u: jax.Array) -> jax.Array:
        """Move along the root too, since a smoothing map hardly sees an oscillating adjoint."""
        length = _PROBE_DISTANCE * safe_divide(space.norm(x), space.norm(u))
        return add((1 + _PROBE_DISTANCE / 2) * x, space.scale(length, jnp.conj(u)))

    def cond_fun(carry: tuple[Count, State, PerSample]) -> jax.Array:
        step, _, effect = carry
        return jnp.any(is_sensitive & (effect > max_effect / 100)) & (step < _MAX_PROBE_STEPS)

    def measure_effect(carry: tuple[Count, State, PerSample]) -> tuple[Count, State, PerSample]:
        """Use `<v, dJ' u>` for the displacement `v`, which a Picard step turns to the slow mode."""
        step, point, previous_effect = carry
        value, pull_back = jax.vjp(transition, point)
        change = subtract(pull_back(adjoint)[0], subtract(adjoint, cotangent))
        change = space.divide_by_scale(change, space.norm(adjoint))
        displacement = jax.tree.map(jnp.conj, subtract(point, z))
        distance = space.norm(displacement)
        overlap = jnp.abs(space.dot(change, space.divide_by_scale(displacement, distance)))
        # The overlap can vanish by accident, and kinks inflate the norm, so take their mean.
        curvature = jnp.sqrt(overlap * space.norm(change)) * safe_divide(space.norm(z), distance)
        effect = amplification * curvature * accuracy.error
        effect = jnp.where(jnp.isfinite(effect), effect, 0)
        return (
            step + 1,
            value,
            jnp.where(previous_effect > max_effect / 100, effect, previous_effect),
        )

    def run_probe(effect: PerSample) -> PerSample:
        carry = jnp.int32(0), jax.tree.map(displace_leaf, z, adjoint), effect + jnp.inf
        return loops.while_loop(cond_fun, measure_effect, carry, _MAX_PROBE_STEPS)[2]

    zeros = loops.vary(jnp.zeros_like(root_error), (z, adjoint))
    effect = loops.update_if_any(jnp.any(is_sensitive), run_probe, zeros)
    effect = jnp.where(is_sensitive, effect, 0)
    # A contraction has no bifurcation, and at its kinks the probe overestimates by far.
    return jnp.maximum(root_error, effect), (effect > max_effect) & (not known.is_contraction)
