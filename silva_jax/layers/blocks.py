"""The classical dense equilibrium, `z = tanh(W z + S(x))`, on which several families stand.

`W` is scaled in every call so that its operator norm is at most `contraction`. With a 1-Lipschitz
activation the map is then a contraction in that norm for any weights.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from silva_jax.arguments import check_choice, check_contraction, check_count, check_counts
from silva_jax.layers.equilibrium import Equilibrium
from silva_jax.nn.bounds import Norm, limit_norm
from silva_jax.nn.dense import apply_part, flatten_rows, part_or_linear
from silva_jax.nn.functions import Activation, as_pytree, is_nonexpansive
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.solve import resolve_config

Rows = Float[Array, "*batch dim"]


class DenseContext(NamedTuple):
    """`recurrent` is `W'`, which acts on rows."""

    stimulus: Rows
    recurrent: Float[Array, "... dim dim"]


def transition(params: Any, z: Rows, context: DenseContext) -> Rows:
    return params.activation(z @ context.recurrent + context.stimulus)


class DenseEquilibrium(Equilibrium):
    """Maps `(batch, ...)` inputs to `(batch, output_dim)`, or with no `output_dim` to the state.

    Args:
        contraction: The bound on `W`, below 1. `None` leaves it free.
        norm: The norm of that bound: `"spectral"` or `"infinity"`.
        injection: `S`, a function of one example. By default linear in the flattened input.
        readout: A function of one state. By default linear.
    """

    injection: Callable[[Array], Array]
    recurrent: Float[Array, "dim dim"]
    head: Callable[[Array], Array] | None
    activation: Callable[[Array], Array]
    input_dim: int = eqx.field(static=True)
    output_dim: int | None = eqx.field(static=True)
    contraction: float | None = eqx.field(static=True)
    norm: Norm = eqx.field(static=True)
    config: SolverConfig = eqx.field(static=True)

    def __init__(
        self,
        input_dim: int,
        state_dim: int,
        output_dim: int | None = None,
        *,
        contraction: float | None = 0.8,
        norm: Norm = "spectral",
        activation: Activation = "tanh",
        injection: Callable | None = None,
        readout: Callable | None = None,
        config: SolverConfig | None = None,
        key: PRNGKeyArray,
    ):
        check_counts(input_dim=input_dim, state_dim=state_dim)
        check_choice("norm", norm, Norm)
        if output_dim is None and readout is not None:
            raise ValueError("A readout needs output_dim.")
        keys = jax.random.split(key, 3)
        self.injection = part_or_linear(injection, input_dim, state_dim, keys[0])
        self.recurrent = eqx.nn.Linear(state_dim, state_dim, key=keys[1]).weight
        self.head = None
        if output_dim is not None:
            outputs = check_count("output_dim", output_dim)
            self.head = part_or_linear(readout, state_dim, outputs, keys[2])
        self.activation, self.input_dim, self.output_dim = (
            as_pytree(activation),
            input_dim,
            output_dim,
        )
        self.contraction, self.norm = check_contraction("contraction", contraction), norm
        self.config = resolve_config(config)

    def recurrent_weight(self) -> Float[Array, "dim dim"]:
        """`W`, as bounded."""
        if self.contraction is None:
            return self.recurrent
        return limit_norm(self.recurrent, self.contraction, self.norm)

    def stimulus(self, x: ArrayLike) -> Rows:
        if isinstance(self.injection, eqx.nn.Linear):
            x = flatten_rows(x, self.input_dim)
        return apply_part("injection", self.injection, x, self.recurrent.shape[:1])

    def context(self, x: ArrayLike) -> DenseContext:  # type: ignore[override]
        return DenseContext(self.stimulus(x), self.recurrent_weight().T)

    def initial_state(self, context: DenseContext) -> Rows:
        return jnp.zeros_like(context.stimulus)

    transition = transition

    def readout(self, z: Rows, context: DenseContext) -> Array:
        if self.head is None or self.output_dim is None:
            return z
        return apply_part("readout", self.head, z, (self.output_dim,))

    def lipschitz_constant(self) -> float | None:
        return self.contraction if is_nonexpansive(self.activation) else None


class SILVAFixedPointBlock(DenseEquilibrium):
    """Returns its state. `spectral_scale` bounds `W`, and `None` leaves it free."""

    def __init__(
        self,
        in_dim: int,
        state_dim: int,
        *,
        spectral_scale: float | None = 0.85,
        config: SolverConfig | None = None,
        key: PRNGKeyArray,
    ):
        contraction = check_contraction("spectral_scale", spectral_scale)
        super().__init__(in_dim, state_dim, contraction=contraction, config=config, key=key)


class SILVAMultiscaleDEQBlock(SILVAFixedPointBlock):
    """Two coupled scales side by side: `l = tanh(A x + W l + W h)`, and likewise `h`.

    The four couplings are the blocks of one matrix, so they cost one product and share one bound.
    """

    low_dim: int = eqx.field(static=True)

    def __init__(self, in_dim: int, low_dim: int, high_dim: int, **options: Any):
        self.low_dim = check_count("low_dim", low_dim)
        super().__init__(in_dim, low_dim + check_count("high_dim", high_dim), **options)

    def split_state(self, z: Rows) -> tuple[Rows, Rows]:
        return z[..., : self.low_dim], z[..., self.low_dim :]
