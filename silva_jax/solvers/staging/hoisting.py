"""Separate the equations that depend on the state from the loop-invariant ones."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from silva_jax.solvers.staging import interpreter, rewrites
from silva_jax.solvers.staging.collectives import is_named_axis_effect

# Cheaper to recompute, fused into their consumers, than to store at full size.
_REMATERIALIZED_PRIMITIVES = ("broadcast_in_dim", "iota")
_ZERO_DERIVATIVE_PRIMITIVES = ("ceil", "floor", "round", "sign", "stop_gradient")


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """The equations to evaluate at every step, and the jaxpr variables that they read and write."""

    constants: list[Any]
    inputs: list[Any]
    equations: list[JaxprEqn]
    outputs: list[Any]

    def evaluate(
        self, constants: Sequence[Any], inputs: Sequence[Any], rule: interpreter.Rule
    ) -> list[Any]:
        variables, values = [*self.constants, *self.inputs], [*constants, *inputs]
        environment = dict(zip(variables, values, strict=True))
        interpreter.evaluate_equations(self.equations, environment, rule)
        return interpreter.read_atoms(environment, self.outputs)


def hoist_invariants(closed: ClosedJaxpr) -> tuple[Program, list[Any]]:
    """Evaluate the loop-invariant equations. Return the other ones, and their constants' values."""
    jaxpr, is_enabled = closed.jaxpr, rewrites.is_selected("hoisting")
    invariants = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    invariant_variables, hoisted, retained = set(invariants), [], []
    for equation in _remove_dead_equations(jaxpr.eqns, jaxpr.outvars):
        is_hoisted = is_enabled and _can_hoist(equation, invariant_variables)
        if is_hoisted:
            hoisted.append(equation)
            invariant_variables.update(equation.outvars)
        if not is_hoisted or equation.primitive.name in _REMATERIALIZED_PRIMITIVES:
            retained.append(equation)

    equations = _remove_dead_equations(retained, jaxpr.outvars)
    computed = {variable for equation in equations for variable in equation.outvars}
    used = _get_variables([*jaxpr.outvars, *(x for e in equations[::-1] for x in e.invars)])
    constants = [x for x in used if x in invariant_variables and x not in computed]
    interpreter.evaluate_equations(
        _remove_dead_equations(hoisted, constants), invariants, rewrites.rewrite_equation
    )

    # A derivative rule returns a zero cotangent for every other constant. A hoisted equation with
    # an infinite derivative would turn that into NaN, as in `z > sqrt(x)` at `x = 0`.
    differentiable = _find_differentiable_variables(equations, jaxpr.outvars)
    values = [_convert_constant(x, invariants[x], x in differentiable) for x in constants]
    return Program(constants, list(jaxpr.invars), equations, list(jaxpr.outvars)), values


def _can_hoist(equation: JaxprEqn, invariant_variables: set[Any]) -> bool:
    return (
        invariant_variables.issuperset(_get_variables(equation.invars))
        and not _has_side_effects(equation)
        and all(isinstance(x.aval, jax.core.ShapedArray) for x in equation.outvars)
    )


def _has_side_effects(equation: JaxprEqn) -> bool:
    return not all(map(is_named_axis_effect, equation.effects))


def _remove_dead_equations(equations: Sequence[JaxprEqn], outputs: Sequence[Any]) -> list[JaxprEqn]:
    live_variables, live_equations = set(_get_variables(outputs)), []
    for equation in reversed(equations):
        if _has_side_effects(equation) or not live_variables.isdisjoint(equation.outvars):
            live_equations.append(equation)
            live_variables.update(_get_variables(equation.invars))
    return live_equations[::-1]


def _find_differentiable_variables(
    equations: Sequence[JaxprEqn], outputs: Sequence[Any]
) -> set[Any]:
    """A superset of the variables with respect to which `outputs` have a nonzero derivative."""
    variables = set(_get_variables(outputs))
    for equation in reversed(equations):
        propagates_tangents = equation.primitive.name not in _ZERO_DERIVATIVE_PRIMITIVES and any(
            x in variables and _has_tangent(x.aval) for x in equation.outvars
        )
        if propagates_tangents or _has_side_effects(equation):
            variables.update(_get_variables(equation.invars))
    return variables


def _has_tangent(aval: Any) -> bool:
    return not isinstance(aval, jax.core.ShapedArray) or jnp.issubdtype(aval.dtype, jnp.inexact)


def _convert_constant(variable: Any, value: Any, is_differentiable: bool) -> Any:
    if not isinstance(variable.aval, jax.core.ShapedArray):
        return value
    with jax.debug_nans(False), jax.debug_infs(False):
        array = jnp.asarray(value)
        return array if is_differentiable else lax.stop_gradient(array)


def _get_variables(atoms: Sequence[Any]) -> dict[Any, None]:
    """An ordered set, so that the program is the same in every process."""
    return dict.fromkeys(atom for atom in atoms if not isinstance(atom, Literal))
