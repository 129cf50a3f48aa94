"""A stochastic growth model solved by a policy network (Azinovic, Gaegauf and Scheidegger).

    c + k+ = F(k, z) + (1 - delta) k,    u'(c) = beta E[u'(c+) (F_k(k+, z+) + 1 - delta)]

There is no hidden root. The policy divides resources, so the budget holds exactly, and training
drives the Euler error to zero. The expectation is taken before the error is squared.
"""

import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from silva_jax.arguments import check_counts, require_contraction
from silva_jax.nn.functions import as_pytree
from silva_jax.solvers.tracing import retracing_jit

Scalar = Float[Array, ""]
States = Float[Array, "batch state"]


class CRRAUtility(eqx.Module):
    risk_aversion: float = eqx.field(static=True)

    def __call__(self, c: Scalar) -> Scalar:
        power = 1 - self.risk_aversion
        return c**power / power if power else jnp.log(c)


class CobbDouglas(eqx.Module):
    """`exp(z) k^capital_share`."""

    capital_share: float = eqx.field(static=True)

    def __call__(self, k: Scalar, z: Float[Array, " shocks"]) -> Scalar:
        return jnp.exp(z.sum()) * k**self.capital_share


class GaussianShocks(eqx.Module):
    """`z+ = persistence z + deviation e` for a standard normal `e`, on Gauss-Hermite nodes."""

    persistence: float = eqx.field(static=True, default=0.9)
    deviation: float = eqx.field(static=True, default=0.02)
    nodes: int = eqx.field(static=True, default=7)

    def __call__(self, z: Float[Array, " shocks"]) -> tuple[Array, Array]:
        points, weights = np.polynomial.hermite_e.hermegauss(self.nodes if z.size else 1)
        following = self.persistence * z + self.deviation * jnp.asarray(points[:, None], z.dtype)
        return following, jnp.asarray(weights / weights.sum(), z.dtype)


class EconomicResult(NamedTuple):
    """`euler_residual` is the relative error in consumption that the Euler equation implies."""

    consumption: Float[Array, " batch"]
    next_capital: Float[Array, " batch"]
    resource_residual: Float[Array, " batch"]
    euler_residual: Float[Array, " batch"]


class _Policy(eqx.Module):
    """A correction to the steady state's savings rate, from inputs scaled to about 1."""

    network: eqx.nn.MLP
    capital: float = eqx.field(static=True)
    savings_logit: float = eqx.field(static=True)

    def __call__(self, state: Array) -> Float[Array, "2"]:
        features = jnp.append(2 * jnp.log(state[0] / self.capital), 5 * state[1:])
        return jnp.append(0, self.savings_logit + 0.1 * self.network(features))


class SILVADynamicEconomicEquilibrium(eqx.Module):
    """A state is capital followed by the shocks, which by default are one log productivity.

    Args:
        policy: From one state to the logits of the shares consumed and saved.
        utility: Of consumption, in place of `risk_aversion` (2).
        production: Of capital and the shocks, in place of `capital_share` (0.36).
        shocks: From the shocks to their next values, `(points, shocks)`, and their probabilities.
    """

    policy: Callable[[Array], Array]
    utility: Callable[[Scalar], Scalar]
    production: Callable[[Scalar, Array], Scalar]
    shocks: Callable[[Array], tuple[Array, Array]]
    state_dim: int = eqx.field(static=True)
    discount: float = eqx.field(static=True)
    depreciation: float = eqx.field(static=True)
    has_root: ClassVar[bool] = False

    def __init__(
        self,
        state_dim: int = 2,
        hidden_dim: int = 64,
        *,
        discount: float = 0.96,
        capital_share: float | None = None,
        depreciation: float = 0.08,
        risk_aversion: float | None = None,
        policy: Callable | None = None,
        utility: Callable | None = None,
        production: Callable | None = None,
        shocks: Callable | None = None,
        key: PRNGKeyArray,
    ):
        check_counts(state_dim=state_dim, hidden_dim=hidden_dim)
        if None not in (utility, risk_aversion) or None not in (production, capital_share):
            raise ValueError("utility replaces risk_aversion, and production capital_share.")
        aversion = 2.0 if risk_aversion is None else risk_aversion
        if not (0 <= depreciation <= 1 and aversion > 0):
            raise ValueError(
                "Expected 0 <= depreciation <= 1 and risk_aversion > 0; "
                f"got {depreciation} and {aversion}."
            )
        if state_dim > 2 and shocks is None:
            raise ValueError("More than one shock needs shocks= of your own.")
        share = require_contraction(
            0.36 if capital_share is None else capital_share, "capital_share"
        )
        self.utility = as_pytree(utility or CRRAUtility(float(aversion)))
        self.production = as_pytree(production or CobbDouglas(share))
        self.shocks, self.state_dim = as_pytree(shocks or GaussianShocks()), state_dim
        self.discount, self.depreciation = require_contraction(discount, "discount"), depreciation
        if policy is None:
            with jax.ensure_compile_time_eval():
                capital = self.steady_capital()
                consumed = float(self.resources(jnp.zeros(state_dim).at[0].set(capital))) - capital
            network = eqx.nn.MLP(
                state_dim,
                "scalar",
                hidden_dim,
                2,
                as_pytree("tanh"),
                as_pytree("identity"),
                key=key,
            )
            policy = _Policy(network, capital, math.log(capital / consumed))
        self.policy = as_pytree(policy)

    def resources(self, state: Array) -> Scalar:
        return self.production(state[0], state[1:]) + (1 - self.depreciation) * state[0]

    def steady_capital(self) -> float:
        """Where capital stays when the shocks stay at zero."""
        from scipy.optimize import brentq

        def excess_return(log_capital: float) -> float:
            state = jnp.zeros(self.state_dim).at[0].set(math.exp(log_capital))
            return self.discount * float(jax.grad(self.resources)(state)[0]) - 1

        if not excess_return(-20) > 0 > excess_return(20):
            raise ValueError("This production has no steady state; give a policy of your own.")
        return math.exp(brentq(excess_return, -20, 20, xtol=1e-6))

    def allocate(self, state: Array) -> Float[Array, "2"]:
        """One state's consumption and next capital."""
        logits = self.policy(state)
        if logits.shape != (2,):
            raise ValueError(f"The policy must return shape (2,), got {logits.shape}.")
        return self.resources(state) * jax.nn.softmax(logits)

    @retracing_jit
    def __call__(
        self, states: ArrayLike, next_productivity: ArrayLike | None = None
    ) -> EconomicResult:
        """`next_productivity`, `(batch,)` or `(batch, draws)`, replaces the quadrature."""
        states = self._checked(states)
        if next_productivity is None:
            return jax.vmap(lambda state: self._errors(state, *self.shocks(state[1:])))(states)
        points = jnp.asarray(next_productivity)
        if self.state_dim != 2 or points.ndim > 2 or points.shape[:1] != states.shape[:1]:
            raise ValueError(
                f"next_productivity needs state_dim=2 and shape ({len(states)},) or "
                f"({len(states)}, draws); got {points.shape}."
            )
        points = points.reshape(len(states), -1, 1)
        return jax.vmap(self._errors, (0, 0, None))(states, points, 1 / points.shape[1])

    @retracing_jit
    def simulate(
        self, states: ArrayLike, periods: int, *, key: PRNGKeyArray
    ) -> Float[Array, "batch periods state"]:
        """Paths under the present policy, beginning with `states`. They carry no gradient."""
        states = self._checked(states)

        def advance(state: Array, chance: Scalar) -> tuple[Array, Array]:
            points, weights = self.shocks(state[1:])
            drawn = jnp.sum(jnp.cumsum(weights)[:-1] < chance)
            return jnp.append(self.allocate(state)[1], points[drawn]), state

        chances = jax.random.uniform(key, (len(states), periods))
        return lax.stop_gradient(
            jax.vmap(lambda *path: lax.scan(advance, *path)[1])(states, chances)
        )

    def _checked(self, states: ArrayLike) -> States:
        states = jnp.asarray(states, float)
        if states.ndim != 2 or states.shape[1] != self.state_dim:
            raise ValueError(
                f"Expected states of shape (batch, {self.state_dim}), got {states.shape}."
            )
        return states

    def _errors(self, state: Array, points: Array, weights: Array | float) -> EconomicResult:
        (c, k), marginal = self.allocate(state), jax.grad(self.utility)

        def payoff(z: Array) -> Scalar:
            following = jnp.append(k, z)
            return marginal(self.allocate(following)[0]) * jax.grad(self.resources)(following)[0]

        ratio = self.discount * jnp.sum(weights * jax.vmap(payoff)(points)) / marginal(c)
        # Inverts marginal utility through its local elasticity, which is exact for CRRA.
        aversion = -c * jax.grad(marginal)(c) / marginal(c)
        error = jnp.expm1(-jnp.log(ratio) / aversion)
        return EconomicResult(c, k, c + k - self.resources(state), error)
