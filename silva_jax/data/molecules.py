"""Molecules and their matrices. Positions are in angstroms, and energies in hartrees."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pooch
import scipy.linalg
from tqdm.auto import tqdm

from silva_jax.data.datasets import Item, ItemDataset
from silva_jax.extras import ase_io, pyscf

MATRICES = ("overlap", "hamiltonian", "guess")


def read_ethanol(folder: Path) -> ItemDataset:
    """Geometries alone. The last 50 of the source's training set validate."""
    train, test = (
        tuple(
            {"numbers": atoms.numbers, "positions": atoms.positions}
            for atoms in ase_io.read(folder / name, ":")
        )
        for name in ("train.xyz", "test_MD.xyz")
    )
    return ItemDataset(train=train[:-50], validation=train[-50:], test=test)


def _hartree_fock(molecule: Item) -> Any:
    real = molecule["numbers"] > 0
    atoms = zip(molecule["numbers"][real].tolist(), molecule["positions"][real], strict=True)
    return pyscf.M(atom=list(atoms), basis="sto-3g", verbose=0).RHF().set(chkfile=None)


def _matrices(molecule: Item) -> Item:
    solver = _hartree_fock(molecule)
    guess = solver.get_fock(dm=solver.get_init_guess())
    if not solver.run().converged:
        raise ValueError(f"Hartree-Fock did not converge at positions {molecule['positions']}.")
    return {"overlap": solver.get_ovlp(), "hamiltonian": solver.get_fock(), "guess": guess}


def stack_molecules(molecules: Sequence[Item]) -> Item:
    """Each array of the molecules, padded with zeros to the largest."""

    def stack(arrays: list[np.ndarray]) -> np.ndarray:
        largest = np.max([x.shape for x in arrays], 0)
        return np.stack([np.pad(x, [(0, n) for n in largest - x.shape]) for x in arrays])

    return {name: stack([np.asarray(item[name]) for item in molecules]) for name in molecules[0]}


def hartree_fock_matrices(molecules: Sequence[Item]) -> Item:
    """The stacked molecules with PySCF's RHF/STO-3G `overlap`, `hamiltonian` and initial `guess`.

    Each molecule has `numbers` and `positions`. The matrices are kept in the user's cache.
    """
    stacked = stack_molecules(molecules)
    digest = hashlib.sha256(repr(stacked["numbers"].tolist()).encode())
    digest.update(np.float64(stacked["positions"]).tobytes())
    path = pooch.os_cache("silva_jax") / "hartree_fock_1" / f"{digest.hexdigest()}.npz"
    if not path.exists():
        matrices = stack_molecules([_matrices(item) for item in tqdm(molecules, "Hartree-Fock")])
        path.parent.mkdir(parents=True, exist_ok=True)
        with pooch.utils.temporary_file(str(path.parent)) as scratch:
            with open(scratch, "wb") as file:
                np.savez(file, **matrices)  # type: ignore[arg-type]
            Path(scratch).replace(path)
    return stacked | dict(np.load(path))


def scf_cycles(molecule: Item, hamiltonian: np.ndarray | None = None) -> int:
    """How many cycles PySCF takes from `hamiltonian`'s density, or else from its own guess."""
    solver, density = _hartree_fock(molecule), None
    if hamiltonian is not None:
        overlap = solver.get_ovlp()
        size = len(overlap)
        energies, orbitals = scipy.linalg.eigh(np.float64(hamiltonian[:size, :size]), overlap)
        density = solver.make_rdm1(orbitals, solver.get_occ(energies, orbitals))
    solver.kernel(density)
    return solver.cycles


def make_molecules(*, seed: int) -> ItemDataset:
    """Shaken water and ammonia, with the extended Hückel matrices of one Gaussian per orbital."""
    random = np.random.default_rng(seed)
    corners = 0.58 * np.array([[0, 0, 0], [1, 1, 1], [1, -1, -1], [-1, 1, -1]])

    def make() -> Item:
        hydrogens = random.integers(2, 4)
        numbers = np.array([10 - hydrogens] + [1] * hydrogens)
        positions = random.normal(corners[: len(numbers)], 0.1)
        centres = positions[[0] * 5 + list(range(1, len(numbers)))]
        widths = np.array([30, 1.4, 1.6, 1.6, 1.6] + [1.0] * hydrogens)
        axes = np.eye(len(widths), 3, -2) * 2 * widths[:, None] ** 0.5
        total, offsets = widths + widths[:, None], centres - centres[:, None]
        along = np.einsum("ax,abx->ab", axes, offsets) * widths / total + ~axes.any(1)[:, None]
        decay = np.outer(widths, widths) / total
        overlap = (4 * decay / total) ** 0.75 * np.exp(-decay * (offsets**2).sum(2))
        overlap *= along * along.T + axes @ axes.T / (2 * total)
        energies = np.array([-2.0, -1.2, -0.5, -0.5, -0.5] + [-4 / numbers[0]] * hydrogens)
        strength = np.where(np.eye(len(widths)), 1, 1.75) * (energies + energies[:, None]) / 2
        matrices = overlap, strength * overlap, np.diag(energies)
        return {"numbers": numbers, "positions": positions} | dict(
            zip(MATRICES, matrices, strict=True)
        )

    train, validation, test = (tuple(make() for _ in range(count)) for count in (128, 16, 16))
    return ItemDataset(train=train, validation=validation, test=test)
