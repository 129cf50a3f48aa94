"""Invariant Hamiltonians (after Wang et al.), with one s orbital per atom:

    H = sym(Phi(X, R) + gamma tanh(H))

`|gamma|` is at most `contraction`, so the root is unique for any weights.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from silva_jax.arguments import check_count, require_contraction
from silva_jax.layers.equilibrium import Equilibrium
from silva_jax.nn.dense import apply_linear, apply_part
from silva_jax.nn.functions import as_pytree
from silva_jax.nn.orbitals import Matrix, bond_geometry, symmetric
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.solve import resolve_config


class PairContext(NamedTuple):
    source: Matrix
    real: Matrix


def transition(params: "SILVAHamiltonianEquilibrium", H: Matrix, context: PairContext) -> Matrix:
    gain = params.contraction * jnp.tanh(params.state_gain)
    return context.real * symmetric(context.source + gain * jnp.tanh(H))


class RadialInteraction(eqx.Module):
    """A matrix entry from two atoms' features and their distance."""

    atom: eqx.nn.Linear
    distance: eqx.nn.Linear
    output: eqx.nn.Linear

    def __init__(self, feature_dim: int, hidden_dim: int = 32, *, key: PRNGKeyArray):
        sizes = (feature_dim, hidden_dim), (2, hidden_dim), (hidden_dim, 1)
        pairs = zip(sizes, jax.random.split(key, 3), strict=True)
        self.atom, self.distance, self.output = (eqx.nn.Linear(*s, key=key) for s, key in pairs)

    def __call__(self, features: Array, positions: Array) -> Matrix:
        atoms, (distances, _) = apply_linear(self.atom, features), bond_geometry(positions)
        radial = apply_linear(self.distance, jnp.concatenate([distances, jnp.exp(-distances)], -1))
        return apply_linear(self.output, jax.nn.silu(atoms + atoms[:, None] + radial))[..., 0]


class SILVAHamiltonianEquilibrium(Equilibrium):
    """`model(features, positions, mask=None)` gives a symmetric matrix that rotations leave alone.

    Atoms whose `mask` is false are padding, and get zeros.

    Args:
        interaction: `Phi`, from one molecule's features and positions to an atoms x atoms matrix.
    """

    interaction: Callable[[Array, Array], Array]
    state_gain: Float[Array, ""]
    feature_dim: int = eqx.field(static=True)
    contraction: float = eqx.field(static=True)
    config: SolverConfig = eqx.field(static=True)

    def __init__(
        self,
        feature_dim: int,
        *,
        interaction: Callable | None = None,
        contraction: float = 0.4,
        config: SolverConfig | None = None,
        key: PRNGKeyArray,
    ):
        self.feature_dim = check_count("feature_dim", feature_dim)
        self.interaction = as_pytree(interaction or RadialInteraction(feature_dim, key=key))
        self.state_gain, self.contraction = jnp.zeros(()), require_contraction(contraction)
        self.config = resolve_config(config)

    def context(  # type: ignore[override]
        self, features: ArrayLike, positions: ArrayLike, mask: ArrayLike | None = None
    ) -> PairContext:
        features, positions = jnp.asarray(features) * 1.0, jnp.asarray(positions) * 1.0
        real = jnp.ones(features.shape[:2], bool) if mask is None else jnp.asarray(mask, bool)
        found = features.shape, positions.shape, real.shape
        expected = tuple((*features.shape[:2], *last) for last in ([self.feature_dim], [3], []))
        if found != expected:
            raise ValueError(
                f"Expected features, positions and mask of shapes {expected}, got {found}."
            )
        atoms, molecules = features.shape[1], (features, positions)
        source = apply_part(
            "interaction", lambda x: self.interaction(*x), molecules, (atoms, atoms)
        )
        return PairContext(source, real[:, None] & real[..., None])

    def initial_state(self, context: PairContext) -> Matrix:
        return context.real * symmetric(context.source)

    transition = transition

    def lipschitz_constant(self) -> float:
        return self.contraction
