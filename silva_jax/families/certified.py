"""An equilibrium with interval bounds on its output for a box of inputs (Wei and Kolter, 2022).

With `|W|_inf <= rho < 1` and a monotone 1-Lipschitz activation, interval arithmetic through the
transition is itself a `rho`-contraction in the infinity norm. Its root encloses the root of every
input in the box. The bounds are widened by the solver's error, so they hold even if it stops early.
"""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from silva_jax.arguments import require_contraction
from silva_jax.layers.blocks import DenseContext, DenseEquilibrium, Rows
from silva_jax.nn.dense import apply_linear, flatten_rows
from silva_jax.nn.functions import Activation, require_nonexpansive
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.result import SolverResult
from silva_jax.solvers.solve import StateMap, solve_equilibrium
from silva_jax.solvers.tracing import retracing_jit

Interval = tuple[Rows, Rows]

# An allowance for float32 rounding and for a call's own tolerance, relative to the state.
_ROUNDING = 1e-5


class IntervalBounds(NamedTuple):
    state_lower: Rows
    state_upper: Rows
    output_lower: Rows
    output_upper: Rows
    solver_result: SolverResult


class IntervalCertificate(NamedTuple):
    """`margins` bound from below how far the label's logit leads each; `margin` is the least."""

    certified: Bool[Array, " batch"]
    margin: Float[Array, " batch"]
    margins: Float[Array, "batch classes"]
    bounds: IntervalBounds


def interval_transition(
    params: Any, z: Interval, context: tuple[DenseContext, DenseContext]
) -> Interval:
    (lower, upper), (centres, radii) = z, context
    centre = (upper + lower) / 2 @ centres.recurrent + centres.stimulus
    radius = (upper - lower) / 2 @ radii.recurrent + radii.stimulus
    return params.activation(centre - radius), params.activation(centre + radius)


class SILVACertifiedEquilibrium(DenseEquilibrium):
    """`z = relu(W z + U x + b)` with a linear readout. Its bounds are differentiable."""

    def __init__(
        self,
        input_dim: int,
        state_dim: int,
        output_dim: int,
        *,
        activation: Activation = "relu",
        contraction: float = 0.8,
        config: SolverConfig | None = None,
        key: PRNGKeyArray,
    ):
        activation = require_nonexpansive(activation)
        options: Any = {"norm": "infinity", "activation": activation, "config": config, "key": key}
        rate = require_contraction(contraction)
        super().__init__(input_dim, state_dim, output_dim, contraction=rate, **options)

    def interval_bounds(self, input_lower: ArrayLike, input_upper: ArrayLike) -> IntervalBounds:
        """Bounds on the state and the output for every input between the two."""
        context = _interval_context(self, input_lower, input_upper)
        start = jnp.zeros_like(context[0].stimulus)
        config = dataclasses.replace(self.config, anderson_batch_dims=1)
        result = solve_equilibrium(
            interval_transition, self, (start, start), context, config, contraction=self.contraction
        )
        return _widen(self, context, result)

    def certify(
        self,
        x: ArrayLike,
        radius: ArrayLike,
        labels: ArrayLike,
        domain: tuple[float, float] | None = None,
    ) -> IntervalCertificate:
        """Whether every input within `radius`, in the infinity norm, is classed as its label.

        Args:
            radius: One for all examples, or one each.
            domain: The range that inputs cannot leave, such as `(0, 1)` for pixels.
        """
        x, labels = flatten_rows(x, self.input_dim), jnp.asarray(labels)
        if labels.shape != x.shape[:1]:
            raise ValueError(f"Expected labels of shape {x.shape[:1]}, got {labels.shape}.")
        radius = jnp.asarray(radius)[..., None]
        box = [jnp.clip(x + side * radius, *(domain or ())) for side in (-1, 1)]
        return _judge(self, self.interval_bounds(*box), labels)


@retracing_jit
@jax.default_matmul_precision("highest")
def _interval_context(model: Any, lower: Array, upper: Array) -> tuple[DenseContext, DenseContext]:
    lower, upper = (flatten_rows(x, model.input_dim) for x in (lower, upper))
    upper = eqx.error_if(upper, lower > upper, "The box is empty: a lower bound exceeds its upper.")
    centres = model.context((upper + lower) / 2)
    radius = (upper - lower) / 2 @ jnp.abs(model.injection.weight).T
    return centres, DenseContext(radius, jnp.abs(centres.recurrent))


@retracing_jit
@jax.default_matmul_precision("highest")
def _widen(model: Any, context: tuple, result: SolverResult) -> IntervalBounds:
    z, image = jnp.hstack(result.z), StateMap(interval_transition, model, context)(result.z)
    slack = jnp.abs(jnp.hstack(image) - z).max(1) + _ROUNDING * jnp.linalg.norm(z, axis=1)
    slack += _ROUNDING * jnp.abs(context[0].stimulus).max(1)
    slack = jax.lax.stop_gradient(slack[:, None]) / (1 - model.contraction)
    lower, upper = result.z[0] - slack, result.z[1] + slack
    centre = apply_linear(model.head, (upper + lower) / 2)
    radius = (upper - lower) / 2 @ jnp.abs(model.head.weight).T + _ROUNDING * jnp.abs(centre)
    return IntervalBounds(lower, upper, centre - radius, centre + radius, result)


@retracing_jit
@jax.default_matmul_precision("highest")
def _judge(model: Any, bounds: IntervalBounds, labels: Array) -> IntervalCertificate:
    """Bounding each difference of logits directly is tighter than subtracting their bounds."""
    lower, upper, weight = bounds.state_lower, bounds.state_upper, model.head.weight
    own = labels[:, None] == jnp.arange(len(weight))
    logits = apply_linear(model.head, (upper + lower) / 2)
    spans = jnp.abs(weight[labels, None] - weight)
    margins = jnp.sum(logits * own, 1, keepdims=True) - logits
    margins -= jnp.sum(spans * (upper - lower)[:, None] / 2, 2)
    margin = jnp.where(own, jnp.inf, margins).min(1)
    return IntervalCertificate(own.any(1) & (margin > 0), margin, margins, bounds)
