"""Magnetic particle imaging (after Gungor et al.): ADMM on the state `(x, z_d, z_p, d_d, d_p)`.

    z_d = C(A x - d_d, y),    z_p = R(x - d_p)
    x   = (I + rho A'A)^-1 (rho A'(z_d + d_d) + z_p + d_p)
    d_d = d_d + z_d - A x,    d_p = d_p + z_p - x

The default `C` and `R` are firmly nonexpansive contractions for any weights. ADMM is then
Douglas-Rachford splitting of a strongly monotone problem, and converges to its one solution.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from silva_jax.arguments import check_counts
from silva_jax.layers.equilibrium import Equilibrium
from silva_jax.nn.bounds import limit_norm
from silva_jax.nn.dense import apply_part
from silva_jax.nn.functions import as_pytree
from silva_jax.nn.sensing import SensingOperator, as_operator
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.solve import resolve_config
from silva_jax.solvers.space import get_epsilon, safe_divide, safe_sqrt

Rows = Float[Array, "batch width"]

# The Lipschitz constant of `2 R - I`. ADMM then converges at the rate `(1 + _REFLECTION) / 2`.
_REFLECTION = 0.98


class ADMMState(NamedTuple):
    """Complex measurements are held as their real parts followed by their imaginary parts."""

    image: Rows
    data_split: Rows
    prior_split: Rows
    data_dual: Rows
    prior_dual: Rows


class _DenseSystem(eqx.Module):
    matrix: Float[Array, "measurements voxels"]
    gain: Float[Array, "measurements voxels"]

    def __init__(self, matrix: Array, rho: float):
        # QR, since forming A'A would square a condition number that is often 1e4 or more.
        stacked = jnp.concatenate([rho**0.5 * matrix, jnp.eye(matrix.shape[1], dtype=matrix.dtype)])
        top, bottom = jnp.split(jnp.linalg.qr(stacked)[0], [len(matrix)])
        self.matrix, self.gain = matrix, rho**0.5 * jnp.dot(top, bottom.T, precision="highest")

    def measure(self, x: Rows) -> Rows:
        return x @ self.matrix.T

    def fit(self, data: Rows, guess: Rows) -> Rows:
        # As a correction to the guess, so that no large terms cancel.
        return guess + (data - self.measure(guess)) @ self.gain


class _MatrixFreeSystem(eqx.Module):
    operator: SensingOperator
    rho: float = eqx.field(static=True)

    def measure(self, x: Rows) -> Rows:
        return _real(jax.vmap(self.operator)(x).reshape(len(x), -1))

    def fit(self, data: Rows, guess: Rows) -> Rows:
        def one(data: Array, guess: Array) -> Array:
            measured, adjoint = jax.vjp(lambda x: self.measure(x[None])[0], guess)
            change, _ = jax.scipy.sparse.linalg.cg(
                lambda x: x + self.rho * self.operator.normal(x),
                self.rho * adjoint(data - measured)[0],
                tol=10 * get_epsilon(guess),
            )
            return guess + change

        return jax.vmap(one)(data, guess)


class ParticleContext(NamedTuple):
    measurement: Rows
    system: _DenseSystem | _MatrixFreeSystem


def transition(
    params: "SILVAMagneticParticleEquilibrium", state: ADMMState, context: ParticleContext
) -> ADMMState:
    (y, system), (x, _, _, data_dual, prior_dual) = context, state
    data = y + params.deviation(system.measure(x) - data_dual, y)
    prior = apply_part("regularizer", params.regularizer, x - prior_dual, x.shape[1:])
    x = system.fit(data + data_dual, prior + prior_dual)
    new = ADMMState(x, data, prior, data_dual + data - system.measure(x), prior_dual + prior - x)
    return jax.tree.map(lambda old, new: old + params.mixing * (new - old), state, new)


class ConcentrationPrior(eqx.Module):
    """`R = (I + 0.98 |N|) / 2`, with `N` a chain of 1-Lipschitz layers (Meunier et al., 2022).

    It starts near `N = I`, where `R` all but projects onto nonnegative images.
    """

    weights: Float[Array, "depth hidden voxels"]
    biases: Float[Array, "depth hidden"]
    shift: Float[Array, " voxels"]

    def __init__(self, image_dim: int, hidden_dim: int = 128, depth: int = 2, *, key: PRNGKeyArray):
        check_counts(image_dim=image_dim, hidden_dim=hidden_dim, depth=depth)
        noise = jax.random.normal(key, (depth, hidden_dim, image_dim))
        self.weights = 0.2 * noise / (math.sqrt(hidden_dim) + math.sqrt(image_dim))
        self.biases, self.shift = jnp.zeros((depth, hidden_dim)), jnp.zeros(image_dim)

    def __call__(self, image: Float[Array, " voxels"]) -> Array:
        x, weights = image, jax.vmap(lambda weight: limit_norm(weight, 1.0))(self.weights)
        for weight, bias in zip(weights, self.biases, strict=True):
            x -= jax.nn.relu(weight @ x + bias) @ (2 * weight)
        return (image + _REFLECTION * jnp.abs(x + self.shift)) / 2


class SILVAMagneticParticleEquilibrium(Equilibrium):
    """`model(measurement, system)` gives the concentrations, which are never negative.

    `system` is a real or complex matrix, factorised once per solve. Or it is a sensing operator or
    a linear function of one flat image, which is inverted by conjugate gradients.

    Args:
        regularizer: `R`, a function of one flat image. By default a `ConcentrationPrior`.
        learned_consistency: A function from `concatenate([A x - d_d, y])` to `z_d - y`. By default
            `z_d` goes a learned share of the way to `y`, for each measurement.
        noise_radius: Keep `z_d` within this distance of `y`. Without a `learned_consistency` that
            is the classical projection. There is no root if no image fits so well.
        rho: The weight of the data split against the prior's.
        mixing: The share of each update that is taken.
    """

    regularizer: Callable[[Array], Array]
    consistency: Callable[[Array], Array] | None
    doubt_logits: Float[Array, " measurements"] | None
    image_dim: int = eqx.field(static=True)
    measurement_dim: int = eqx.field(static=True)
    noise_radius: float | None = eqx.field(static=True)
    rho: float = eqx.field(static=True)
    mixing: float = eqx.field(static=True)
    config: SolverConfig = eqx.field(static=True)

    def __init__(
        self,
        image_dim: int,
        measurement_dim: int,
        *,
        regularizer: Callable | None = None,
        learned_consistency: Callable | None = None,
        noise_radius: float | None = None,
        rho: float = 1.0,
        mixing: float = 1.0,
        config: SolverConfig | None = None,
        key: PRNGKeyArray,
    ):
        check_counts(image_dim=image_dim, measurement_dim=measurement_dim)
        if not (rho > 0 and 0 < mixing <= 1 and (noise_radius is None or noise_radius > 0)):
            raise ValueError("rho and noise_radius must be positive, and 0 < mixing <= 1.")
        self.regularizer = as_pytree(regularizer or ConcentrationPrior(image_dim, key=key))
        self.consistency = None if learned_consistency is None else as_pytree(learned_consistency)
        is_default = learned_consistency is None and noise_radius is None
        self.doubt_logits = jnp.zeros(measurement_dim) if is_default else None
        self.image_dim, self.measurement_dim = image_dim, measurement_dim
        self.noise_radius, self.rho, self.mixing = noise_radius, rho, mixing
        self.config = resolve_config(config)

    def deviation(self, proposal: Rows, y: Rows) -> Rows:
        """`C(proposal, y) - y`."""
        offset = proposal - y
        if self.doubt_logits is not None:
            doubt = 0.05 + 0.9 * jax.nn.sigmoid(self.doubt_logits)
            offset *= jnp.tile(doubt, y.shape[1] // len(doubt))
        if self.consistency is not None:
            both = jnp.concatenate([proposal, y], 1)
            offset = apply_part("learned_consistency", self.consistency, both, y.shape[1:])
        if self.noise_radius is not None:
            size = safe_sqrt(jnp.sum(offset**2, 1, keepdims=True))
            offset *= safe_divide(jnp.minimum(size, self.noise_radius), size)
        return offset

    def context(self, measurement: ArrayLike, system: Any) -> ParticleContext:  # type: ignore[override]
        y, shape = jnp.asarray(measurement) * 1.0, (self.measurement_dim, self.image_dim)
        if y.shape[1:] != shape[:1]:
            raise ValueError(f"Expected measurements of shape (batch, {shape[0]}), got {y.shape}.")
        like = jnp.zeros(self.image_dim, y.real.dtype)
        if eqx.is_array(system) and system.shape != shape:
            raise ValueError(f"Expected a system matrix of shape {shape}, got {system.shape}.")
        operator = None if eqx.is_array(system) else as_operator(system)
        measured = system[:, 0] if operator is None else eqx.filter_eval_shape(operator, like)
        if measured.size != shape[0] or (measured.dtype.kind == "c") != jnp.iscomplexobj(y):
            raise ValueError(
                f"The system gives {measured.size} values of type {measured.dtype}, and each "
                f"measurement has {shape[0]} of type {y.dtype}."
            )
        if operator is not None:
            y = operator.verified(_real(y), like)
            return ParticleContext(y, _MatrixFreeSystem(operator, self.rho))
        return ParticleContext(
            _real(y), _DenseSystem(_real(system.T).T.astype(like.dtype), self.rho)
        )

    def initial_state(self, context: ParticleContext) -> ADMMState:
        y, system = context
        zero = jnp.zeros_like(y, shape=(len(y), self.image_dim))
        x = system.fit(y, zero)
        return ADMMState(x, y, x, jnp.zeros_like(y), zero)

    transition = transition

    def readout(self, state: ADMMState, context: ParticleContext) -> Rows:
        return jax.nn.relu(state.image)

    def lipschitz_constant(self) -> float | None:
        """Of the Douglas-Rachford map, to which these steps are equivalent."""
        is_default = (
            isinstance(self.regularizer, ConcentrationPrior) and self.doubt_logits is not None
        )
        return 1 - self.mixing * (1 - _REFLECTION) / 2 if is_default else None


def _real(rows: Array) -> Array:
    return jnp.concatenate([rows.real, rows.imag], -1) if jnp.iscomplexobj(rows) else rows
