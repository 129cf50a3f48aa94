"""Recover the reaction term that a diffusion equation lacks, from whole trajectories."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes

from silva_jax.data.datasets import ItemDataset
from silva_jax.data.examples import ArrayExamples
from silva_jax.experiments.objectives import REGRESSION
from silva_jax.experiments.protocols import TaskOptions
from silva_jax.experiments.tasks.task import Task, accept_only, require_items
from silva_jax.experiments.training import Splits, evaluate
from silva_jax.families.spatiotemporal import SILVAImplicitSpatiotemporalEquilibrium
from silva_jax.nn.dynamics import Diffusion

_DEGREES = (1, 3, 5, 7)


class _Polynomial(eqx.Module):
    coefficients: np.ndarray

    def __call__(self, u: jax.Array) -> jax.Array:
        return jnp.polyval(jnp.asarray(self.coefficients, u.dtype), u)


def dynamics_task(data: ItemDataset, options: TaskOptions) -> Task:
    accept_only(options)
    require_items(data, "trajectory")
    parts = data.train, data.validation, data.test
    paths = [np.stack([item["trajectory"] for item in items]) for items in parts]
    splits: Any = Splits(*(ArrayExamples(path[:, 0], path) for path in paths))
    coefficient, spacing, dt = data.shared["constants"].tolist()
    known, values, rates = (
        Diffusion(coefficient, spacing),
        data.shared["values"],
        data.shared["rates"],
    )
    sizes = {"known_dynamics": known, "dt": dt, "steps": paths[0].shape[1] - 1}

    def reaction(model: Any) -> np.ndarray:
        return np.asarray(model.learned_dynamics(jnp.asarray(values[None])))[0]

    def reaction_error(model: Any) -> float:
        return float(np.linalg.norm(reaction(model) - rates) / np.linalg.norm(rates))

    @functools.cache
    def baselines() -> dict[str, float]:
        """Regress what diffusion leaves of each observed change on powers of the state."""
        middle = (paths[0][:, 1:] + paths[0][:, :-1]) / 2
        left = np.diff(paths[0], axis=1) / dt - np.asarray(jax.jit(known)(middle))
        fits = [
            np.polyfit(middle.ravel().astype(float), left.ravel(), degree) for degree in _DEGREES
        ]
        terms = [_Polynomial(np.pad(c, (_DEGREES[-1] + 1 - len(c), 0))) for c in fits]
        models = [
            SILVAImplicitSpatiotemporalEquilibrium(**sizes, learned_dynamics=term, theta=0.5)
            for term in terms
        ]
        best = min(models, key=lambda model: evaluate(model, splits.validation)["rmse"])
        name = "polynomial regression"
        return {
            name: evaluate(best, splits.test)["rmse"],
            f"{name}: reaction_error": reaction_error(best),
        }

    def figure(axes: Axes, model: Any, _: Splits) -> None:
        axes.plot(values, rates, "k", label="true")
        axes.plot(values, reaction(model), "--", label="learned")
        axes.set(title="The reaction term, first seed", xlabel="u")
        axes.legend()

    return Task(
        sizes,
        REGRESSION,
        lambda _: splits,
        lambda *_: baselines(),
        figure,
        lambda model, *_: {"metrics": {"reaction_error": reaction_error(model)}},
    )
