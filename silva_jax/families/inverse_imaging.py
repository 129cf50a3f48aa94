"""Inverse imaging (after Gilton, Ongie and Willett): `x = D(x - eta A'(A x - y))`.

The default `D` contracts for any weights, and `eta` trains within the range where the data step
does not expand. So the root is unique for any operator, even one with a null space.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from silva_jax.arguments import check_count
from silva_jax.layers.equilibrium import Equilibrium
from silva_jax.nn.dense import map_examples
from silva_jax.nn.functions import as_pytree
from silva_jax.nn.images import Pictures, as_images, as_intensities
from silva_jax.nn.priors import PACE, RidgePrior, denoise, prior_constant
from silva_jax.nn.sensing import SensingOperator, as_operator
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.solve import resolve_config

# In units of `1 / |A|^2`. Steps up to 2 are stable, which covers an underestimated norm.
_SHORTEST_STEP, _LONGEST_STEP = 0.02, 1.5
_SLOWEST_RATE = 0.995


class InverseContext(NamedTuple):
    operator: SensingOperator
    back_projection: Pictures
    step: Float[Array, ""]
    start: Pictures


def transition(
    params: "SILVAInverseImagingEquilibrium", x: Pictures, context: InverseContext
) -> Pictures:
    misfit = jax.vmap(context.operator.normal)(x) - context.back_projection
    return denoise(params.prior, x - context.step * misfit)


class SILVAInverseImagingEquilibrium(Equilibrium):
    """`model(measurement, operator=None, initial=None)` reconstructs images of any size.

    Args:
        forward_operator: A `SensingOperator`, a lineax operator, or a linear function of one image.
            By default the identity. An `operator` in the call takes its place.
        adjoint_operator: Derived if not given, and checked if given.
        prior: A denoiser of one image. By default a `RidgePrior`.
        step_size: A fixed `eta`. By default it trains, in units of the operator's norm.
    """

    operator: SensingOperator
    prior: Callable[[Array], Array]
    step_logit: Float[Array, ""] | None
    channels: int = eqx.field(static=True)
    step_size: float | None = eqx.field(static=True)
    config: SolverConfig = eqx.field(static=True)

    def __init__(
        self,
        channels: int,
        *,
        forward_operator: Any = None,
        adjoint_operator: Callable | None = None,
        prior: Callable | None = None,
        step_size: float | None = None,
        config: SolverConfig | None = None,
        key: PRNGKeyArray,
    ):
        if step_size is not None and not step_size > 0:
            raise ValueError(f"step_size must be positive, got {step_size}.")
        self.channels = check_count("channels", channels)
        self.operator = as_operator(forward_operator, adjoint_operator)
        self.prior = RidgePrior(channels, key=key) if prior is None else as_pytree(prior)
        self.step_size, self.step_logit = step_size, jnp.zeros(()) if step_size is None else None
        self.config = resolve_config(config)

    def context(  # type: ignore[override]
        self, measurement: ArrayLike, operator: Any = None, *, initial: ArrayLike | None = None
    ) -> InverseContext:
        y, sensing = as_intensities(measurement), self.operator
        sensing = sensing if operator is None else as_operator(operator)
        start = None if initial is None else as_images("initial", initial, self.channels)
        shape = (
            sensing.image_shape(y.shape[1:], self.channels) if start is None else start.shape[1:]
        )
        like = jnp.zeros(shape, y.real.dtype)
        measured = eqx.filter_eval_shape(sensing, like)
        expected = len(y if start is None else start), *measured.shape
        if len(shape) != 3 or shape[0] != self.channels or y.shape != expected:
            raise ValueError(
                f"For images of shape (batch, {self.channels}, height, width), channels first, "
                f"expected measurements of shape {expected}, got {y.shape}."
            )
        if jnp.iscomplexobj(y) and measured.dtype.kind != "c":
            raise TypeError("The measurements are complex, but the operator gives real values.")
        back = sensing.verified(map_examples(lambda y: sensing.adjoint(y, like), y), like)
        gain = jnp.maximum(sensing.squared_norm(like), 1e-30).astype(like.dtype)
        start = back / gain if start is None else start.astype(like.dtype)
        return InverseContext(sensing, back, self._step(sensing, gain), start)

    def _step(self, sensing: SensingOperator, gain: Array) -> Array:
        if self.step_logit is None:
            return jnp.asarray(self.step_size, gain.dtype)
        shortest, growth = _SHORTEST_STEP / gain, prior_constant(self.prior) or 1
        if growth > 1:
            if not sensing.least_gain():
                raise ValueError(
                    "This prior can expand, and the operator may have a null space in which "
                    "nothing makes up for that. Use a convex prior, or choose step_size yourself."
                )
            shortest = jnp.maximum(shortest, (1 - _SLOWEST_RATE / growth) / sensing.least_gain())
        return shortest + (_LONGEST_STEP / gain - shortest) * jax.nn.sigmoid(PACE * self.step_logit)

    def initial_state(self, context: InverseContext) -> Pictures:
        return context.start

    transition = transition

    def lipschitz_constant(self) -> float | None:
        constant = prior_constant(self.prior)
        return constant if constant and constant < 1 and self.step_size is None else None

    def has_real_spectrum(self) -> bool:
        return isinstance(self.prior, RidgePrior) and self.step_size is None
