"""Familiar models as SILVA layers with branches switched off, and the bare solve."""

from collections.abc import Callable
from typing import Any

from silva_jax.layers.equilibrium import EquilibriumResult
from silva_jax.layers.layer import SILVALayer
from silva_jax.nn.functions import as_pytree
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.solve import solve_equilibrium
from silva_jax.solvers.space import State


def silva_generalized_layer(in_dim: int, hidden_dim: int, **options: Any) -> SILVALayer:
    """The full form, `z = out(S + H + L + G)`, with the layer's own defaults."""
    return SILVALayer(in_dim, hidden_dim, **options)


def silva_deq_reduction_layer(in_dim: int, hidden_dim: int, **options: Any) -> SILVALayer:
    """`z = tanh(W x + b + U z)`."""
    branches: Any = {"local": "none", "global_term": "none", "self_term": "linear"}
    return SILVALayer(in_dim, hidden_dim, **branches, activation="identity", **options)


def silva_message_passing_reduction_layer(
    in_dim: int, hidden_dim: int, **options: Any
) -> SILVALayer:
    """`z = out(S + L)`."""
    return SILVALayer(in_dim, hidden_dim, global_term="none", self_term="none", **options)


def silva_deq(
    transition: Callable[..., State],
    init_state: State,
    *inputs: Any,
    config: SolverConfig | None = None,
    return_result: bool = False,
) -> Any:
    """The root of `z = transition(z, *inputs)`, for any module or function and any pytree state."""
    result = solve_equilibrium(_call, as_pytree(transition), init_state, inputs, config)
    return EquilibriumResult(result.z, result) if return_result else result.z


def _call(module: Callable[..., State], z: State, inputs: tuple) -> State:
    return module(z, *inputs)
