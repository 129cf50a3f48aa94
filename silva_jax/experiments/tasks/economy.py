"""Solve the growth model, and compare the policy with time iteration on a grid."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray
from matplotlib.axes import Axes
from scipy.interpolate import CubicSpline, RectBivariateSpline
from scipy.optimize import minimize_scalar

from silva_jax.data.datasets import StateDataset
from silva_jax.data.examples import ArrayExamples
from silva_jax.experiments.objectives import EULER
from silva_jax.experiments.protocols import TaskOptions
from silva_jax.experiments.tasks.task import Task, accept_only, held_out_arrays
from silva_jax.experiments.training import Splits

_PERIODS = 100
# The mean Euler error, and the gap to time iteration, within which a policy counts as a solution.
_SOLVED, _AGREED = 1e-3, 1e-2


def economy_task(data: StateDataset, options: TaskOptions) -> Task:
    accept_only(options)
    splits = Splits(
        *map(ArrayExamples(data.x, data.y).subset, (data.train, data.validation, data.test))
    )

    def baselines(seed: int, model: Any) -> dict[str, float]:
        def error(logit: float, rows: np.ndarray) -> float:
            policy = jax.tree_util.Partial(_constant, jnp.array([0, logit]))
            constant = eqx.tree_at(lambda model: model.policy, model, policy)
            states = _visited(constant, data.x[rows], jax.random.key(seed))
            return float(np.abs(constant(states).euler_residual).mean())

        best = minimize_scalar(lambda logit: error(logit, data.validation), bounds=(-3, 4)).x
        return {"the best constant savings rate": error(best, data.test)}

    return Task({}, EULER, lambda seed: splits, baselines, _draw_errors, _assess)


def _constant(logits: Any, state: Any) -> Any:
    return logits


def _visited(model: Any, starts: np.ndarray, key: PRNGKeyArray) -> np.ndarray:
    return np.asarray(model.simulate(starts, _PERIODS, key=key)).reshape(-1, starts.shape[1])


def _assess(model: Any, splits: Splits, key: PRNGKeyArray) -> dict:
    """On fresh paths. There is no root, so the Euler error stands in for the residual."""
    states = _visited(model, held_out_arrays(splits)[0], key)
    result = jax.device_get(model(states))
    errors, exact = np.abs(result.euler_residual), time_iteration(model)(*states.T)
    metrics = {
        "euler_error": errors.mean(),
        "worst_euler_error": errors.max(),
        "worst_consumption_gap": np.abs(result.consumption / exact - 1).max(),
    }
    if model.depreciation == 1 == model.utility.risk_aversion:
        savings = result.next_capital / (result.next_capital + result.consumption)
        closed_form = model.discount * model.production.capital_share
        metrics["worst_savings_error"] = np.abs(savings - closed_form).max()
    solved = bool(errors.mean() <= _SOLVED)
    checks = {"residual": solved, "reference": bool(metrics["worst_consumption_gap"] <= _AGREED)}
    return {"metrics": metrics, "residual": errors.mean(), "converged": solved, "checks": checks}


def time_iteration(model: Any) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Consumption by capital and productivity, for a model with the default parts."""
    parameters = model.discount, model.depreciation, model.production.capital_share
    shocks = model.shocks.persistence, model.shocks.deviation
    return _endogenous_grid(*parameters, model.utility.risk_aversion, *shocks)


@functools.cache
def _endogenous_grid(
    discount: float,
    depreciation: float,
    share: float,
    aversion: float,
    persistence: float,
    deviation: float,
) -> Callable:
    """Carroll's (2006) method, in float64 NumPy."""
    steady = (share / (1 / discount - 1 + depreciation)) ** (1 / (1 - share))
    k = steady * np.geomspace(0.2, 4, 60)[:, None]
    z = np.linspace(-1, 1, 21) * max(8 * deviation / np.sqrt(1 - persistence**2), 0.3)
    nodes, weights = np.polynomial.hermite.hermgauss(9)
    later = persistence * z[:, None] + np.sqrt(2) * deviation * nodes
    returns = share * np.exp(later) * k[..., None] ** (share - 1) + 1 - depreciation
    resources = np.exp(z) * k**share + (1 - depreciation) * k
    c, change = resources / 2, 1.0
    while change > 1e-9:
        following = CubicSpline(z, c, axis=1)(later)
        now = (discount * (following**-aversion * returns) @ weights / np.sqrt(np.pi)) ** (
            -1 / aversion
        )
        columns = zip((now + k).T, now.T, resources.T, strict=True)
        new = np.stack([CubicSpline(known, values)(wanted) for known, values, wanted in columns], 1)
        c, change = new, np.abs(new / c - 1).max()
    return RectBivariateSpline(k[:, 0], z, c).ev


def _draw_errors(axes: Axes, model: Any, splits: Splits) -> None:
    states = _visited(model, held_out_arrays(splits)[0][:30], jax.random.key(0))
    axes.semilogy(states[:, 0], np.abs(model(states).euler_residual), ".", ms=2)
    axes.set(title="Euler error on fresh paths, first seed", xlabel="capital")
