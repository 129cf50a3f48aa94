"""Lipschitz multiscale equilibria (after Sato and Iiduka): `z = tanh(S(x) + W z)` over all scales.

`W` is scaled so that its infinity norm is at most `contraction`. The map then contracts in that
norm for any weights.
"""

import abc
import itertools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from silva_jax.arguments import check_count
from silva_jax.layers.blocks import DenseEquilibrium, Rows
from silva_jax.layers.equilibrium import Equilibrium
from silva_jax.solvers.solve import StateMap
from silva_jax.solvers.space import State, subtract
from silva_jax.solvers.tracing import retracing_jit


class Banach(Equilibrium):
    """A contraction that can bound its own error."""

    @abc.abstractmethod
    def lipschitz_bound(self) -> Float[Array, ""]:
        """The bound on `W` for the present weights."""

    @abc.abstractmethod
    def state_norm(self, z: State) -> Float[Array, " batch"]:
        """The norm in which the bound holds."""

    @retracing_jit
    def error_bound(self, x: ArrayLike, z: State = None, steps: int = 0) -> Float[Array, " batch"]:
        """How far from the root each sample can be, `steps` plain steps after `z` or the start."""
        if self.lipschitz_constant() is None:
            raise ValueError("The bound needs a contraction and a 1-Lipschitz activation.")
        context, rate = self.context(x), self.lipschitz_bound()
        z = self.initial_state(context) if z is None else z
        first_step = subtract(StateMap(type(self).transition, self, context)(z), z)
        return rate**steps / (1 - rate) * self.state_norm(first_step)


class SILVALipschitzMultiscaleEquilibrium(DenseEquilibrium, Banach):
    """The scales are vectors, side by side in one state.

    Args:
        options: `contraction` (0.8), `injection`, `readout`, `activation`, `config` and `key`.
    """

    scale_dims: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, input_dim: int, scale_dims: Sequence[int], output_dim: int, **options: Any):
        self.scale_dims = tuple(check_count("Each of scale_dims", dim) for dim in scale_dims)
        super().__init__(input_dim, sum(scale_dims), output_dim, norm="infinity", **options)

    def split_state(self, z: Rows) -> tuple[Rows, ...]:
        return tuple(jnp.split(z, list(itertools.accumulate(self.scale_dims[:-1])), -1))

    def lipschitz_bound(self) -> Float[Array, ""]:
        return jnp.abs(self.recurrent_weight()).sum(1).max()

    def state_norm(self, z: Rows) -> Float[Array, " batch"]:
        return jnp.abs(z).max(1)
