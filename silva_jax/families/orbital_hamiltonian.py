"""Equivariant Hamiltonians (after Wang et al.), over s and p orbitals:

    H = H0(Z, R, S) + sym(diag(V) S),    V = G tanh(q(H, S) - q0)

`q` is each shell's share of `H` weighted by the overlap, and `G` passes it to neighbouring shells
as a potential. The norm of `G` is at most `contraction`, so the root is unique for any weights.
"""

import itertools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from silva_jax.arguments import check_counts, require_contraction
from silva_jax.layers.equilibrium import Equilibrium
from silva_jax.nn.dense import apply_linear
from silva_jax.nn.orbitals import (
    COUPLINGS,
    HEAVIEST,
    SHELLS,
    Basis,
    Matrix,
    bond_geometry,
    orbital_counts,
    symmetric,
)
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.solve import resolve_config
from silva_jax.solvers.space import safe_divide, safe_sqrt

_RADIAL_FUNCTIONS = 32


class OrbitalContext(NamedTuple):
    """`probes` is the overlap, with each shell's rows scaled to unit norm."""

    source: Matrix
    probes: Matrix
    shells: Float[Array, "batch orbitals shells"]
    reference: Float[Array, "batch shells"]
    coupling: Float[Array, "batch shells shells"]


def transition(_: "SILVAOrbitalHamiltonian", H: Matrix, context: OrbitalContext) -> Matrix:
    source, probes, shells, reference, coupling = context
    charges = jnp.tanh(jnp.vecmat((probes * H).sum(2), shells) - reference)
    return source + symmetric(jnp.matvec(shells, jnp.matvec(coupling, charges))[..., None] * probes)


class OrbitalInteraction(eqx.Module):
    """`H0`, from products of learned Slater-Koster matrices and the overlap.

    Each factor turns with the molecule as `H` must, and so do their products. Each product adds
    one more atom to the paths that an entry sees.
    """

    embedding: Float[Array, "species hidden"]
    layers: tuple[eqx.nn.Linear, ...]
    mixing: Float[Array, "depth channels channels"]
    cutoff: float = eqx.field(static=True)

    def __init__(
        self, hidden_dim: int, channels: int, depth: int, cutoff: float, *, key: PRNGKeyArray
    ):
        keys = (jax.random.fold_in(key, index) for index in itertools.count())
        self.embedding = jax.random.normal(next(keys), (HEAVIEST + 1, hidden_dim))
        outputs = ((1 + 2 * depth) * channels + 2) * COUPLINGS
        sizes = [
            (_RADIAL_FUNCTIONS, 1),
            (hidden_dim, 2),
            (hidden_dim, 1),
            (hidden_dim, 2),
            (hidden_dim, 1),
        ]
        layers = [eqx.nn.Linear(a, b * hidden_dim, key=next(keys)) for a, b in sizes]
        self.layers = (*layers, eqx.nn.Linear(hidden_dim, outputs, key=next(keys)))
        self.mixing, self.cutoff = jnp.tile(jnp.eye(channels), (depth, 1, 1)), cutoff

    def __call__(
        self, numbers: Array, positions: Array, overlap: Matrix, basis: Basis
    ) -> tuple[Matrix, Float[Array, "atoms atoms 10"]]:
        """`H0`, and each pair's share of `G`."""
        radial, species, first, nodes, second, output = self.layers
        (distances, bonds), real = bond_geometry(positions), numbers > 0
        reach = jnp.minimum(distances / self.cutoff, 1)
        envelope = (1 - reach**2) ** 2 * (real & real[:, None])[..., None]
        centres = jnp.linspace(0, 1, _RADIAL_FUNCTIONS, dtype=reach.dtype)
        bumps = jnp.exp(-(((reach - centres) * _RADIAL_FUNCTIONS / 1.5) ** 2))

        def from_ends(layer: eqx.nn.Linear, atoms: Array) -> Array:
            start, end = jnp.split(apply_linear(layer, atoms), 2, 1)
            return start[:, None] + end

        pairs = 3 * apply_linear(radial, bumps) + from_ends(species, self.embedding[numbers])
        pairs += apply_linear(first, jax.nn.silu(pairs))
        pairs += from_ends(nodes, jnp.sum(envelope * jax.nn.silu(pairs), 1) / 4)
        pairs += apply_linear(second, jax.nn.silu(pairs))
        values = envelope * apply_linear(output, jax.nn.silu(pairs))
        values = values.reshape(*values.shape[:2], -1, COUPLINGS)

        depth, channels, _ = self.mixing.shape
        factors, gates, feedback = jnp.split(
            values, [(1 + depth) * channels, values.shape[2] - 1], 2
        )
        factors = basis.assemble(factors, bonds).reshape(-1, channels, *overlap.shape)
        gates = basis.spread(gates[..., :-1].reshape(*gates.shape[:3], SHELLS, SHELLS))
        paths, *steps = factors.at[:, 0].add(overlap)
        for mixing, step, gate in zip(self.mixing, steps, jnp.split(gates[1:], depth), strict=True):
            paths += gate * (jnp.tensordot(mixing, paths, 1) @ step)
        return symmetric(0.1 * paths.mean(0) + gates[0] * overlap), feedback[:, :, 0]


class SILVAOrbitalHamiltonian(Equilibrium):
    """`model(numbers, positions, overlap)` gives the Hamiltonian over s and p orbitals.

    `silva_jax.nn.orbitals` sets out their order. Positions are in the units of `cutoff`.

    Args:
        onsite: Where the energies of the 1s, 2s and 2p shells start, in a row for each atomic
            number from 0 to 10. Give the training set's means. By default zero.
        depth: How many matrix products the interaction takes.
    """

    interaction: OrbitalInteraction
    onsite: Float[Array, "11 3"]
    contraction: float = eqx.field(static=True)
    config: SolverConfig = eqx.field(static=True)

    def __init__(
        self,
        hidden_dim: int = 64,
        channels: int = 8,
        depth: int = 2,
        *,
        cutoff: float = 6.0,
        onsite: ArrayLike | None = None,
        contraction: float = 0.4,
        config: SolverConfig | None = None,
        key: PRNGKeyArray,
    ):
        check_counts(hidden_dim=hidden_dim, channels=channels, depth=depth)
        shape = HEAVIEST + 1, SHELLS
        self.onsite = jnp.zeros(shape) if onsite is None else jnp.asarray(onsite, float)
        if self.onsite.shape != shape or not cutoff > 0:
            raise ValueError(f"Expected onsite of shape {shape}, and a positive cutoff.")
        self.interaction = OrbitalInteraction(hidden_dim, channels, depth, cutoff, key=key)
        self.contraction, self.config = require_contraction(contraction), resolve_config(config)

    def context(  # type: ignore[override]
        self, numbers: Int[ArrayLike, "batch atoms"], positions: ArrayLike, overlap: ArrayLike
    ) -> OrbitalContext:
        numbers, positions, overlap = map(jnp.asarray, (numbers, positions, overlap))
        found, orbitals = (positions.shape, overlap.shape), overlap.shape[-1]
        expected = (*numbers.shape, 3), (len(numbers), orbitals, orbitals)
        if numbers.ndim != 2 or found != expected:
            raise ValueError(
                f"For numbers of shape (batch, atoms), here {numbers.shape}, expected positions "
                f"and overlaps of shapes {expected}, got {found}."
            )
        given = jnp.sum(jnp.diagonal(overlap, 0, 1, 2) > 0, 1)
        numbers = eqx.error_if(
            numbers,
            jnp.any((numbers < 0) | (numbers > HEAVIEST))
            | jnp.any(given != orbital_counts(numbers).sum(1)),
            "Expected atomic numbers from 0 to 10, and an overlap with one orbital for each "
            "hydrogen or helium and five for each other atom.",
        )
        with jax.default_matmul_precision("highest"):
            return jax.vmap(self._molecule)(jnp.asarray(numbers), positions * 1.0, overlap)

    def _molecule(self, numbers: Array, positions: Array, overlap: Matrix) -> OrbitalContext:
        basis = Basis.of(numbers, len(overlap), overlap.dtype)
        shells = basis.shells.reshape(len(overlap), -1)
        learned, feedback = self.interaction(numbers, positions, overlap, basis)
        energies, eye = shells @ self.onsite[numbers].ravel(), jnp.eye(len(overlap))
        # Extended Hückel theory, with a constant of 1, takes care of the huge core energies.
        huckel = overlap * jnp.where(eye, energies, jnp.minimum(energies, energies[:, None]))
        probes = safe_divide(
            overlap, safe_sqrt(shells @ (jnp.sum(overlap**2, 1) @ shells))[:, None]
        )

        present = shells.max(0)
        coupling = feedback[..., :-1].reshape(len(numbers), -1, SHELLS, SHELLS).swapaxes(1, 2)
        coupling = coupling.reshape(len(present), -1) * present * present[:, None]
        # Schur's test, with each row and column scaled by its own sum, so that `G` stays local.
        rows, columns = (
            1 + jnp.sum(jnp.sqrt(coupling**2 + 1e-12), a, keepdims=True) for a in (1, 0)
        )
        coupling *= self.contraction * jax.lax.rsqrt(rows * columns)
        reference = jnp.sum(probes * huckel, 1) @ shells
        return OrbitalContext(huckel + learned, probes, shells, reference, coupling)

    def initial_state(self, context: OrbitalContext) -> Matrix:
        return context.source

    transition = transition

    def lipschitz_constant(self) -> float:
        return self.contraction
