"""What a solve reports."""

import enum

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from silva_jax.solvers.space import State


class Status(enum.IntEnum):
    """How a solve ended. Compare with `result.status`; larger is worse."""

    CONVERGED = 0
    MAX_ITER = 1
    STALLED = 2
    NONFINITE = 3


class SolverResult(eqx.Module):
    """A root and how it was reached. Only `z` and `states` carry gradients.

    `*samples` is empty unless the solve was per sample.

    Attributes:
        z: The root, shaped like `z0`.
        status: A `Status` code.
        residual: The size of `f(z) - z` at the returned `z`, in the measure that `tol` bounds.
        error_estimate: The estimated distance from `z` to the root, in the same measure.
        residual_history: Entry `k` is the worst sample's residual after `k` steps.
        residual_mask: Which of those entries were measured: none past the last step, and none
            between the checks of `"auto"`.
        iterations: The steps taken.
        evaluations: Calls of the transition and products with its Jacobian.
        states: The iterates asked for by `SolverConfig.indexing`, in that order.
        solver: The name of the method.
    """

    z: State
    status: Int[Array, "*samples"]
    residual: Float[Array, "*samples"]
    error_estimate: Float[Array, "*samples"]
    residual_history: Float[Array, " max_iter+1"]
    residual_mask: Bool[Array, " max_iter+1"]
    iterations: Int[Array, "*samples"]
    evaluations: Int[Array, ""]
    states: tuple[State, ...]
    solver: str = eqx.field(static=True)

    @property
    def converged(self) -> Bool[Array, "*samples"]:
        return self.status == Status.CONVERGED

    @property
    def residuals(self) -> Float[Array, " max_iter+1"]:
        """`residual_history`, with NaN where `residual_mask` is false."""
        with jax.debug_nans(False):
            return jnp.where(self.residual_mask, self.residual_history, jnp.nan)


class BackwardProbe(eqx.Module):
    """Reads out backward solves, which run after the forward pass has returned.

    Pass `BackwardProbe()` as `probe=` and differentiate with respect to it too: its "gradient" is
    a probe that holds the report. Reports add up over all the solves that were given the probe.

    Attributes:
        outcomes: The number of solves that ended with each `Status`, going by their worst sample.
        iterations: Steps taken.
        evaluations: Products with the transposed Jacobian.
        total_residual: The sum over solves of the worst sample's residual.
        total_error_estimate: The same sum for the estimated relative error of the adjoint.
    """

    outcomes: Float[Array, "4"] = eqx.field(default_factory=lambda: jnp.zeros(len(Status)))
    iterations: Float[Array, ""] = eqx.field(default_factory=lambda: jnp.zeros(()))
    evaluations: Float[Array, ""] = eqx.field(default_factory=lambda: jnp.zeros(()))
    total_residual: Float[Array, ""] = eqx.field(default_factory=lambda: jnp.zeros(()))
    total_error_estimate: Float[Array, ""] = eqx.field(default_factory=lambda: jnp.zeros(()))

    @property
    def error_estimate(self) -> Float[Array, ""]:
        """The mean over solves."""
        return self.total_error_estimate / jnp.maximum(self.outcomes.sum(-1), 1)

    @property
    def residual(self) -> Float[Array, ""]:
        """The mean over solves."""
        return self.total_residual / jnp.maximum(self.outcomes.sum(-1), 1)

    @property
    def status(self) -> Int[Array, ""]:
        """The worst over solves."""
        return jnp.max(jnp.where(self.outcomes > 0, jnp.arange(len(Status)), 0), -1)

    @property
    def converged(self) -> Bool[Array, ""]:
        return self.status == Status.CONVERGED

    def report(self, result: SolverResult) -> "BackwardProbe":
        """A probe of this one's dtype that describes `result`."""
        outcomes = jnp.arange(len(Status)) == result.status.max()
        counts = outcomes, result.iterations.max(), result.evaluations
        values = *counts, result.residual.max(), result.error_estimate.max()
        return BackwardProbe(*(value.astype(self.outcomes.dtype) for value in values))
