"""Why a solve converges or does not, in words."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex

from silva_jax.diagnostics.jacobian import Map, flatten, hutchinson_jacobian_norm
from silva_jax.diagnostics.spectrum import damped_spectral_radius, outer_eigenvalues
from silva_jax.solvers.problem import get_default_tolerance
from silva_jax.solvers.space import Space, State, safe_divide
from silva_jax.solvers.tracing import retracing_jit

_DAMPINGS = np.geomspace(1e-4, 1, 400)
_TRIAL_STEPS = 200
_SLOW = 0.95


@dataclasses.dataclass(frozen=True)
class StabilityReport:
    """The transition near one state. Printing it gives `explanation`.

    Attributes:
        residual: `|f(z) - z| / |f(z)|`.
        damped_radius: The rate per step at the damping `alpha`.
        jacobian_norm: An estimate of the Frobenius norm.
        best_alpha: The damping, at most 1, with the best rate; `None` if none converges.
    """

    residual: float
    spectral_radius: float
    alpha: float
    damped_radius: float
    jacobian_norm: float
    eigenvalues: Complex[np.ndarray, " count"] = dataclasses.field(repr=False)
    best_alpha: float | None
    explanation: str

    def __str__(self) -> str:
        return self.explanation


def stability_report(f: Map, z: State, alpha: float = 1.0) -> StabilityReport:
    """Examine `f` at `z`, such as a failed solve's last iterate. Call it outside `jit`."""
    if not 0 < alpha < 2:
        raise ValueError(f"alpha must lie between 0 and 2, exclusive; got {alpha}.")
    eigenvalues = np.asarray(outer_eigenvalues(f, z))
    rate_at = functools.cache(lambda alpha: float(damped_spectral_radius(f, z, alpha)))
    radius, rate = rate_at(1.0), rate_at(float(alpha))
    rates = np.abs(1 - _DAMPINGS[:, None] * (1 - eigenvalues)).max(1)
    best = float(f"{_DAMPINGS[np.argmin(rates)]:.2g}")
    best_rate = rate_at(best)
    residual, later, norm = map(float, _measure(f, z, jnp.float32(alpha)))
    settles = later <= max(residual / 10, get_default_tolerance(jax.tree.map(jnp.asarray, z)))

    remedy = f"alpha={best:g} would bring the rate to {best_rate:.4g}."
    if not np.isfinite(residual + radius):
        words = (
            "The transition or its Jacobian is not finite at this state. If the solve diverged, "
            "examine its start instead; otherwise look for NaN in the inputs and weights."
        )
    elif rate >= 1 and best_rate < 1:
        words = f"The steps overshoot and oscillate, growing {rate:.4g} times a step. {remedy}"
    elif rate >= 1:
        words = (
            f"The state is pushed away, {rate:.4g} times a step: an eigenvalue has a real part of "
            "about 1 or more, so no damping helps. There may be no root nearby. Bound the weights, "
            "or try solver='newton'."
        )
    elif rate > _SLOW:
        steps = np.log(1e-5) / np.log(rate)
        words = (
            f"It contracts slowly, at {rate:.4g} a step, and needs about {steps:.0f} plain steps. "
        )
        words += (
            remedy
            if 1 - best_rate > 1.5 * (1 - rate)
            else "Damping will not help; solver='auto' may."
        )
    elif not settles:
        words = (
            f"It contracts here, at {rate:.4g} a step, yet {_TRIAL_STEPS} more steps do not settle "
            f"(residual {later:.3g}). The map is unstable elsewhere, or it jumps, as neighbours "
            "that follow the state do. Lower alpha, or choose them by the stimulus."
        )
    else:
        words = f"It is stable: errors shrink to {rate:.4g} of their size at each step."
    return StabilityReport(
        residual, radius, alpha, rate, norm, eigenvalues, best if best_rate < 1 else None, words
    )


@retracing_jit
def _measure(f: Map, z: State, alpha: Array) -> tuple[Array, Array, Array]:
    flat, start = flatten(f, z)
    later = jax.lax.fori_loop(
        0, _TRIAL_STEPS, lambda _, x: x + alpha.astype(x.dtype) * (flat(x) - x), start
    )
    norm = Space().norm
    scale = jnp.maximum(norm(flat(later)), norm(flat(start)))
    squared = hutchinson_jacobian_norm(f, z, key=jax.random.key(0))
    now = safe_divide(norm(flat(start) - start), norm(flat(start)))
    return now, safe_divide(norm(flat(later) - later), scale), squared**0.5
