"""Check that two transitions define the same equilibrium, with the same gradients."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from silva_jax.nn.functions import get_signature
from silva_jax.nn.precision import cast_floats
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.result import BackwardProbe
from silva_jax.solvers.solve import resolve_config, solve_equilibrium
from silva_jax.solvers.space import Space, State
from silva_jax.solvers.tracing import retracing_jit

_QUANTITIES = ("step", "root", "input_gradient", "parameter_gradient")


@dataclasses.dataclass(frozen=True)
class TransitionComparison:
    """The largest absolute difference in each quantity, and what is wrong, if anything."""

    step_error: float
    root_error: float
    input_gradient_error: float
    parameter_gradient_error: float
    primitive_residual: float
    assembled_residual: float
    problems: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return not self.problems


def compare_silva_transitions(
    primitive: Callable,
    assembled: Callable,
    state: State,
    condition: PyTree,
    *,
    primitive_parameters: PyTree = None,
    assembled_parameters: PyTree = None,
    solver_config: SolverConfig | None = None,
    atol: float = 1e-6,
    rtol: float = 1e-5,
    float64: bool = True,
) -> TransitionComparison:
    """Compare one step from `state`, the root, and the gradients through the root.

    Each side is a `transition(params, z, condition)`, or a module or function of
    `(z, condition)` whose own arrays are its parameters. Parameters are paired in order. A quantity
    passes within `atol + rtol` times its largest entry, and every solve has to converge.

    Args:
        float64: Compute in float64, so that the solver's error cannot decide the verdict.
    """
    config = dataclasses.replace(resolve_config(solver_config), on_failure="ignore")
    sides = {"primitive": (primitive, primitive_parameters)}
    sides["assembled"] = assembled, assembled_parameters
    values, residuals, problems = [], [], []
    with jax.enable_x64(float64 or jax.config.jax_enable_x64):  # type: ignore[attr-defined]
        for name, side in sides.items():
            arguments = *_with_parameters(*side), jax.tree.map(jnp.asarray, state), condition
            arguments = cast_floats(arguments, jnp.float64) if float64 else arguments
            measured, forward, backward = jax.device_get(_measure(*arguments, config))
            values.append(measured)
            residuals.append(float(np.max(forward.residual)))
            if np.any(forward.status):
                problems.append(f"The {name} solve did not converge: residual {residuals[-1]:.3g}.")
            elif np.any(backward.outcomes[1:]):
                problems.append(f"The {name} backward solve did not converge.")

    errors = []
    for quantity, *pair in zip(_QUANTITIES, *values, strict=True):
        ours, theirs = map(jax.tree.leaves, pair)
        if (shapes := [x.shape for x in ours]) != (others := [x.shape for x in theirs]):
            raise ValueError(
                f"The sides' parameters must pair up; got shapes {shapes} and {others}."
            )
        errors.append(_largest([a - b for a, b in zip(ours, theirs, strict=True)]))
        if not errors[-1] <= atol + rtol * _largest(ours):
            problems.append(f"The {quantity.replace('_', ' ')} differs by {errors[-1]:.3g}.")
    return TransitionComparison(*errors, *residuals, problems=tuple(problems))  # type: ignore[misc, arg-type]


def probe_loss(output: PyTree[Array]) -> Array:
    """A scalar that depends on every entry, with no symmetry for an error to hide behind."""
    leaves = [x for x in jax.tree.leaves(output) if eqx.is_inexact_array(x)]
    weights = [jnp.cos(jnp.arange(x.size, dtype=x.dtype)).reshape(x.shape) for x in leaves]
    weights = [w * (1 + 1j) if jnp.iscomplexobj(w) else w for w in weights]
    return Space().dot(weights, leaves) + Space().dot(leaves, leaves) / 2


def _largest(leaves: list[np.ndarray]) -> float:
    return float(np.max([np.max(np.abs(x), initial=0) for x in leaves], initial=0))


def _with_parameters(transition: Callable, parameters: PyTree) -> tuple[Callable, PyTree]:
    try:
        get_signature(transition).bind("params", "z", "condition")
    except TypeError:
        if parameters is not None:
            raise TypeError("Parameters need a transition(params, z, condition).") from None
        return _call, transition
    return transition, parameters


def _call(module: Callable, z: State, condition: PyTree) -> State:
    return module(z, condition)


@retracing_jit
def _measure(
    transition: Callable, params: Any, state: State, condition: Any, config: SolverConfig
) -> Any:
    def loss(inputs: tuple) -> tuple[Array, Any]:
        params, condition, probe = inputs
        probe = probe if config.backward_mode == "implicit" else None
        result = solve_equilibrium(transition, params, state, condition, config, probe=probe)
        return probe_loss(result.z), result

    # A Python float would otherwise count as a constant.
    params, condition = jax.tree.map(
        lambda x: jnp.asarray(x) if isinstance(x, float) else x, (params, condition)
    )
    gradients, result = eqx.filter_grad(loss, has_aux=True)((params, condition, BackwardProbe()))
    step = transition(params, state, condition)
    return (step, result.z, gradients[1], gradients[0]), result, gradients[2]
