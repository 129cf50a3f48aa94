"""Equilibria whose logits are Lipschitz in the Euclidean norm, with a radius certified from that.

Three parameterisations solve `z = layer(rho z + U x)` for a 1-Lipschitz layer, and read out
`Q z + b`, so the bound is `|Q| |U| / (1 - rho)`. LBEN (Revay, Wang and Manchester) solves
`z = relu(W z + U x + b)` with `I - W` strongly monotone. That is no contraction, so its transition
is the Peaceman-Rachford step, whose root `s` gives `z = relu(s)`. All hold for any weights.
"""

import abc
import math
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from silva_jax.arguments import check_choice, check_count, check_counts, require_contraction
from silva_jax.layers.blocks import Rows
from silva_jax.layers.equilibrium import Equilibrium, EquilibriumResult
from silva_jax.nn.bounds import limit_norm, spectral_norm_bound
from silva_jax.nn.dense import flatten_rows
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.result import SolverResult
from silva_jax.solvers.solve import resolve_config

Parameterization = Literal["lben", "orthogonal", "sandwich", "cpl"]

# Allowances for float32 rounding: in the Lipschitz bound, and in a state or a logit.
_BOUND_SLACK, _VALUE_SLACK = 1.001, 1e-5
# LBEN's monotonicity, as a share of the norm of `I - W`. It keeps the splitting fast.
_MONOTONICITY = 0.05


class Context(NamedTuple):
    """Matrices act on rows. `head` is the readout's."""

    stimulus: Rows
    matrices: tuple[Array, ...]
    head: Float[Array, "dim classes"]


class RobustResult(EquilibriumResult):
    """No change of an input by less than `certified_radius`, in the l2 norm, alters its class."""

    lipschitz_bound: Float[Array, ""]
    margin: Float[Array, " batch"]
    certified_radius: Float[Array, " batch"]


class _Core(eqx.Module):
    """One parameterisation. `gain` bounds the logits' Lipschitz constant."""

    injection: Float[Array, "inputs dim"]
    bias: Float[Array, " dim"]
    square: Float[Array, "2 dim dim"]
    head: Float[Array, "dim classes"]
    gain: float = eqx.field(static=True)

    @abc.abstractmethod
    def context(self, x: Rows) -> Context: ...

    @abc.abstractmethod
    def step(self, z: Rows, context: Context) -> Rows: ...

    @abc.abstractmethod
    def error(self, z: Rows, context: Context) -> Float[Array, " batch"]:
        """A bound on the distance from `features(z)` to its value at the root."""

    def features(self, z: Rows) -> Rows:
        return z


class _LBEN(_Core):
    """`I - W = (Q Q' + U' U) / (2 gain) + V' V + S - S' + m I`.

    The paper's diagonal multiplier is left out, as ReLU lets the other weights absorb it.
    """

    def context(self, x: Rows) -> Context:
        U, (V, S), Q = self.injection, self.square, self.head
        operator = (Q @ Q.T + U.T @ U) / (2 * self.gain) + V.T @ V + S - S.T
        size = spectral_norm_bound(operator) + 1e-6
        identity, least = jnp.eye(len(V), dtype=V.dtype), _MONOTONICITY * size
        operator += least * identity
        length = 1 / jnp.sqrt(least * size)
        resolvent = jnp.linalg.inv(identity + length * operator)
        drive = x @ U + self.bias
        stimulus = 2 * length * drive @ resolvent
        return Context(stimulus, (2 * resolvent - identity, operator, drive, least), Q)

    def step(self, z: Rows, context: Context) -> Rows:
        return jnp.abs(z) @ context.matrices[0] + context.stimulus

    def features(self, z: Rows) -> Rows:
        return jax.nn.relu(z)

    def error(self, z: Rows, context: Context) -> Array:
        """`relu(z)` solves the original equation exactly, for a drive that is off by `defect`."""
        _, operator, drive, least = context.matrices
        force = drive - jax.nn.relu(z) @ operator
        defect = jnp.where(z > 0, force, jax.nn.relu(force))
        return jnp.linalg.norm(defect, axis=1) / least


class _Contracting(_Core):
    rate: float = eqx.field(static=True)

    @abc.abstractmethod
    def matrices(self) -> tuple[Array, ...]: ...

    @abc.abstractmethod
    def layer(self, h: Rows, *matrices: Array) -> Rows:
        """1-Lipschitz."""

    def context(self, x: Rows) -> Context:
        head = limit_norm(self.head, self.gain * (1 - self.rate))
        return Context(x @ limit_norm(self.injection, 1), self.matrices(), head)

    def step(self, z: Rows, context: Context) -> Rows:
        return self.layer(self.rate * z + context.stimulus, *context.matrices)

    def error(self, z: Rows, context: Context) -> Array:
        return jnp.linalg.norm(self.step(z, context) - z, axis=1) / (1 - self.rate)

    def generators(self) -> Float[Array, "2 dim dim"]:
        """Kept small enough that a Cayley transform of them stays accurate in float32."""
        most = math.sqrt(2 * len(self.bias))
        return self.square * most / jnp.sqrt(jnp.maximum(jnp.sum(self.square**2), most**2))


class _Orthogonal(_Contracting):
    """`tanh(h C + b)`, where `C` is the Cayley transform of a skew matrix."""

    def matrices(self) -> tuple[Array, ...]:
        (X,), identity = self.generators(), jnp.eye(len(self.bias), dtype=self.bias.dtype)
        return (2 * jnp.linalg.inv(identity + X - X.T) - identity,)

    def layer(self, h: Rows, *matrices: Array) -> Rows:
        return jnp.tanh(h @ matrices[0] + self.bias)


class _Sandwich(_Contracting):
    """`2 relu(h B + b) A` with `A A' + B' B = I` (Wang and Manchester, 2023)."""

    def matrices(self) -> tuple[Array, ...]:
        (X, Y), identity = self.generators(), jnp.eye(len(self.bias), dtype=self.bias.dtype)
        inverse = jnp.linalg.inv(identity + X - X.T + Y.T @ Y)
        return 2 * Y @ inverse, 2 * (2 * inverse - identity).T

    def layer(self, h: Rows, *matrices: Array) -> Rows:
        return jax.nn.relu(h @ matrices[0] + self.bias) @ matrices[1]


class _ConvexPotential(_Contracting):
    """`h - 2 relu(h W + b) W'` with `|W| <= 1` (Meunier et al., 2022)."""

    def matrices(self) -> tuple[Array, ...]:
        return (limit_norm(self.square[0], 1),)

    def layer(self, h: Rows, *matrices: Array) -> Rows:
        return h - 2 * jax.nn.relu(h @ matrices[0] + self.bias) @ matrices[0].T


# Each name's class, and how many square matrices it has.
_CORES: dict[str, tuple[Any, int]] = {
    "lben": (_LBEN, 2),
    "orthogonal": (_Orthogonal, 1),
    "sandwich": (_Sandwich, 2),
    "cpl": (_ConvexPotential, 1),
}


def transition(params: "SILVALipschitzRobustEquilibrium", z: Rows, context: Context) -> Rows:
    return params.core.step(z, context)


class SILVALipschitzRobustEquilibrium(Equilibrium):
    """With `return_result=True`, the result has each example's `certified_radius`.

    Args:
        parameterization: `"lben"`, `"orthogonal"`, `"sandwich"` or `"cpl"`.
        recurrent_bound: `rho`, by default 0.7. LBEN has none.
        lipschitz_bound: That of the logits. It only sets their scale, and so a loss's temperature.
    """

    core: _Core
    output_bias: Float[Array, " classes"]
    config: SolverConfig = eqx.field(static=True)

    def __init__(
        self,
        input_dim: int,
        state_dim: int,
        num_classes: int,
        *,
        parameterization: Parameterization = "lben",
        recurrent_bound: float | None = None,
        lipschitz_bound: float = 1.0,
        config: SolverConfig | None = None,
        key: PRNGKeyArray,
    ):
        check_choice("parameterization", parameterization, Parameterization)
        check_counts(input_dim=input_dim, state_dim=state_dim)
        check_count("num_classes", num_classes, least=2)
        if not 0 < lipschitz_bound < math.inf:
            raise ValueError(f"lipschitz_bound must be positive, got {lipschitz_bound}.")
        (core, squares), keys, rate = _CORES[parameterization], jax.random.split(key, 4), []
        if parameterization != "lben":
            rho = 0.7 if recurrent_bound is None else recurrent_bound
            rate = [require_contraction(rho, "recurrent_bound")]
        elif recurrent_bound is not None:
            raise ValueError("parameterization='lben' would ignore recurrent_bound; leave it out.")
        orthogonal = jax.nn.initializers.orthogonal()
        square = jax.random.normal(keys[1], (squares, state_dim, state_dim)) / state_dim**0.5
        self.core = core(
            orthogonal(keys[0], (input_dim, state_dim)),
            0.01 * jax.random.normal(keys[3], (state_dim,)),
            square * (0.1 if parameterization == "lben" else 0.5),
            orthogonal(keys[2], (state_dim, num_classes)),
            float(lipschitz_bound),
            *rate,
        )
        self.output_bias, self.config = jnp.zeros(num_classes), resolve_config(config)

    def context(self, x: ArrayLike) -> Context:  # type: ignore[override]
        with jax.default_matmul_precision("highest"):
            return self.core.context(flatten_rows(x, len(self.core.injection)))

    def initial_state(self, context: Context) -> Rows:
        return jnp.zeros_like(context.stimulus)

    transition = transition

    def readout(self, z: Rows, context: Context) -> Float[Array, "batch classes"]:
        return jnp.dot(self.core.features(z), context.head, precision="highest") + self.output_bias

    def lipschitz_constant(self) -> float:
        if isinstance(self.core, _Contracting):
            return self.core.rate
        # The worst Cayley transform of an operator with monotonicity `m` and norm `1 + m`.
        m = _MONOTONICITY
        return math.sqrt(1 - 4 * m**0.5 / (1 + 2 * m**0.5 + (1 + m) ** 2 / m))

    def report(self, output: Array, result: SolverResult, context: Context) -> RobustResult:
        """The solver's error comes off the margin first, so the radius holds even if it failed."""
        best, second = jax.lax.top_k(output, 2)[0].T
        z, context = jax.lax.stop_gradient((result.z, context))
        with jax.default_matmul_precision("highest"):
            error = jax.lax.stop_gradient(self.core.error(z, context))
        error += _VALUE_SLACK * jnp.linalg.norm(z, axis=1)
        doubt = spectral_norm_bound(context.head) * error + _VALUE_SLACK * jnp.abs(best)
        radius = ((best - second) / math.sqrt(2) - doubt) / (_BOUND_SLACK * self.core.gain)
        bound = jnp.asarray(self.core.gain, output.dtype)
        return RobustResult(output, result, bound, best - second, jnp.where(radius > 0, radius, 0))
