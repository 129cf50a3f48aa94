"""Matrices over s and p orbitals, in a minimal basis such as STO-3G, for hydrogen to neon.

Orbitals run atom by atom, as in PySCF: 1s for hydrogen and helium, and 1s, 2s, 2px, 2py and 2pz for
the rest. In a batch, atomic number 0 pads the atoms, and zeros pad the matrices.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from silva_jax.solvers.space import safe_divide, safe_sqrt

HEAVIEST = 10
SHELLS = 3
# A coefficient for each pair of shells, and one more for the part of p-p that has no direction.
COUPLINGS = SHELLS**2 + 1

Matrix = Float[Array, "*batch orbitals orbitals"]


def symmetric(matrix: Matrix) -> Matrix:
    return (matrix + matrix.mT) / 2


def bond_geometry(positions: Float[Array, "atoms 3"]) -> tuple[Array, Array]:
    """Each pair's distance, and its direction, which is zero from an atom to itself."""
    offsets = positions - positions[:, None]
    distances = safe_sqrt(jnp.sum(offsets**2, -1, keepdims=True))
    return distances, safe_divide(offsets, distances)


def orbital_counts(numbers: Int[Array, "*batch atoms"]) -> Int[Array, "*batch atoms"]:
    return jnp.where(numbers > 2, 5, numbers > 0)


class Basis(NamedTuple):
    """One molecule's orbitals. A padding orbital has zeros throughout.

    Attributes:
        shells: Marks each orbital's atom and shell.
        axes: The direction of a p orbital, and zero for an s orbital.
    """

    shells: Float[Array, "orbitals atoms 3"]
    axes: Float[Array, "orbitals 3"]

    @classmethod
    def of(cls, numbers: Int[Array, " atoms"], orbitals: int, dtype: jnp.dtype) -> "Basis":
        counts = orbital_counts(numbers)
        place = jnp.arange(orbitals)[:, None] - (jnp.cumsum(counts) - counts)
        place = jnp.where(place < counts, place, -1)
        shells = jax.nn.one_hot(jnp.minimum(place, 2), SHELLS, dtype=dtype)
        return cls(shells, jax.nn.one_hot(place - 2, 3, dtype=dtype).sum(1))

    def spread(self, values: Float[Array, "atoms atoms channels 3 3"]) -> Matrix:
        """Give each pair of orbitals the value of its pair of shells."""
        return jnp.einsum("ais,ijcst,bjt->cab", self.shells, values, self.shells)

    def assemble(
        self,
        couplings: Float[Array, "atoms atoms channels 10"],
        bonds: Float[Array, "atoms atoms 3"],
    ) -> Matrix:
        """Slater-Koster blocks: `ss = a`, `sp = b n` and `pp = c n n' + d I`, for bonds `n`."""
        atoms, is_s = self.shells.sum(2), self.shells[..., :2].sum((1, 2))
        along = jnp.einsum("ax,ai,ijx,bj->ab", self.axes, atoms, bonds, atoms) + is_s[:, None]
        directed = self.spread(couplings[..., :-1].reshape(*couplings.shape[:3], SHELLS, SHELLS))
        isotropic = jnp.einsum("ai,ijc,bj->cab", atoms, couplings[..., -1], atoms)
        return directed * along * along.T + isotropic * (self.axes @ self.axes.T)


def orbital_rotation(numbers: ArrayLike, rotation: ArrayLike) -> Matrix:
    """`D`, such that rotating one molecule's positions by `rotation` turns `H` into `D H D'`."""
    numbers, rotation = jnp.asarray(numbers), jnp.asarray(rotation)
    shells, axes = Basis.of(numbers, int(orbital_counts(numbers).sum()), rotation.dtype)
    same_shell = jnp.einsum("ais,bis->ab", shells, shells)
    return same_shell * (axes @ rotation @ axes.T) + jnp.diag(1 - axes.sum(1))


@jax.jit
def orbital_energies(hamiltonian: Matrix, overlap: Matrix) -> Float[Array, "*batch orbitals"]:
    """The `e` of `H C = S C e`, ascending, and then infinity for each padding orbital."""
    with jax.default_matmul_precision("highest"):
        spare = jnp.diagonal(overlap, 0, -2, -1) == 0
        filler = spare[..., None] * jnp.eye(spare.shape[-1], dtype=overlap.dtype)
        inverse = jnp.linalg.inv(jnp.linalg.cholesky(overlap + filler))
        reduced = inverse @ hamiltonian @ inverse.mT
        above = 1 + jax.lax.stop_gradient(jnp.linalg.norm(reduced, axis=(-2, -1), keepdims=True))
        return jnp.where(spare, jnp.inf, jnp.linalg.eigvalsh(reduced + above * filler))
