"""Predict molecules' Hamiltonians, beside the usual initial guess."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from matplotlib.axes import Axes

from silva_jax.data.datasets import ItemDataset
from silva_jax.data.examples import ArrayExamples
from silva_jax.data.molecules import hartree_fock_matrices, scf_cycles, stack_molecules
from silva_jax.experiments.objectives import Metric, Objective
from silva_jax.experiments.protocols import TaskOptions
from silva_jax.experiments.tasks.task import Task, accept_only, held_out_outputs, require_items
from silva_jax.experiments.training import Splits
from silva_jax.nn.orbitals import HEAVIEST, Basis, orbital_energies

_INPUTS = ("numbers", "positions", "overlap")


def matrix_error(output: Any, target: Any) -> Array:
    """The mean absolute error of the entries that are not padding."""
    return jnp.abs(output - target).sum((1, 2)) / jnp.any(target != 0, 2).sum(1) ** 2


def matrix_loss(output: Array, target: Array) -> Array:
    return matrix_error(output, target) + jnp.sqrt(jnp.mean((output - target) ** 2, (1, 2)) + 1e-12)


def hamiltonian_task(data: ItemDataset, options: TaskOptions) -> Task:
    """Molecules that come without matrices get them from PySCF, and `assessed` are run again."""
    require_items(data, "numbers", "positions")
    from_pyscf = "hamiltonian" not in data.train[0]
    accept_only(options, *["assessed"] * from_pyscf)
    stack = hartree_fock_matrices if from_pyscf else stack_molecules
    train, _, test = parts = [stack(items) for items in (data.train, data.validation, data.test)]
    splits = Splits(*(ArrayExamples(*map(part.get, (*_INPUTS, "hamiltonian"))) for part in parts))

    def scores(matrices: Any, is_guess: bool) -> dict[str, float]:
        energies, truth = (
            orbital_energies(x, test["overlap"]) for x in (matrices, test["hamiltonian"])
        )
        errors = {"energy_error": float(jnp.abs(energies - truth).mean(where=jnp.isfinite(truth)))}
        if from_pyscf:
            pairs = zip(data.test[: options.assessed], np.asarray(matrices), strict=False)
            cycles = [scf_cycles(item, None if is_guess else start) for item, start in pairs]
            errors["scf_cycles"] = float(np.mean(cycles))
        return errors

    def baselines(seed: int, model: Any) -> dict[str, float]:
        first = {"initial guess": float(matrix_error(test["guess"], test["hamiltonian"]).mean())}
        return first | {f"initial guess: {k}": v for k, v in scores(test["guess"], True).items()}

    return Task(
        {"onsite": _mean_onsite(train)},
        Objective(matrix_loss, (Metric("matrix_error", matrix_error),)),
        lambda _: splits,
        baselines,
        _draw_errors,
        lambda model, *_: {"metrics": scores(model(*map(test.get, _INPUTS)), False)},
    )


def _mean_onsite(molecules: dict) -> np.ndarray:
    numbers, diagonals = molecules["numbers"], np.diagonal(molecules["hamiltonian"], 0, 1, 2)
    shells = jax.vmap(lambda x: Basis.of(x, diagonals.shape[1], jnp.dtype("float32")).shells)(
        numbers
    )
    kinds = np.einsum("mais,mie->maes", shells, np.eye(HEAVIEST + 1)[numbers])
    return np.tensordot(diagonals, kinds, 2) / np.maximum(kinds.sum((0, 1)), 1)


def _draw_errors(axes: Axes, model: Any, splits: Splits) -> None:
    truth, output = held_out_outputs(model, splits)
    axes.figure.colorbar(axes.imshow(np.abs(output - truth).mean(0), "Blues"), label="hartree")
    axes.set(title="Mean error of each entry, first seed", xlabel="orbital", ylabel="orbital")
