"""Turn a jaxpr's constants and float literals into inputs, in nested jaxprs too."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

# The lifted form of each `jit` body, or `None` if it has no constants.
_lifted_jit_bodies: weakref.WeakKeyDictionary[Jaxpr, Any] = weakref.WeakKeyDictionary()


def lift_constants(jaxpr: Jaxpr, lift_floats: bool) -> tuple[Jaxpr, list[Any]]:
    """Return a jaxpr with extra leading inputs, and the values that make it equal `jaxpr`.

    Literals stay in the bodies of `jit` and of primitives that `_lift_nested` does not handle.
    """
    inputs = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))

    def add_input(value: Any, aval: Any) -> Var:
        inputs[variable := Var(aval)] = value
        return variable

    def lift_atom(atom: Any) -> Any:
        is_float = isinstance(atom, Literal) and jnp.issubdtype(atom.aval.dtype, jnp.inexact)  # type: ignore[attr-defined]
        return add_input(atom.val, atom.aval) if lift_floats and is_float else atom

    equations = []
    for equation in jaxpr.eqns:
        operands = list(map(lift_atom, equation.invars))
        params, insertions = _lift_nested(equation, lift_floats)
        for index, body, values in insertions:
            operands[index:index] = [
                add_input(x, body.invars[i].aval) for i, x in enumerate(values)
            ]
        equations.append(equation.replace(invars=operands, params=equation.params | params))
    outputs = list(map(lift_atom, jaxpr.outvars))
    if not inputs:
        return jaxpr, []
    lifted = jaxpr.jaxpr.replace(
        constvars=[], invars=[*inputs, *jaxpr.invars], eqns=equations, outvars=outputs
    )
    return ClosedJaxpr(lifted, ()), list(inputs.values())


def _lift_nested(
    equation: JaxprEqn, lift_floats: bool
) -> tuple[dict[str, Any], Sequence[tuple[int, Jaxpr, list[Any]]]]:
    """The changed params, and for each lifted body `(operand index, body, values to insert)`."""
    params = equation.params
    match equation.primitive.name:
        case "jit":
            body, values = _lift_jit_body(params["jaxpr"])
            changed = {name: x * len(values) + params[name] for name, x in _get_jit_defaults()}
        case "scan":
            body, values = lift_constants(params["jaxpr"], lift_floats)
            changed = _get_scan_params(equation, len(values)) if values else {}
        case "remat2" if isinstance(params["prevent_cse"], bool):
            (body, values), changed = lift_constants(params["jaxpr"], lift_floats), {}
        case "while":
            changed, insertions = {}, []
            for name, index in (("body", params["cond_nconsts"]), ("cond", 0)):
                body, values = lift_constants(params[f"{name}_jaxpr"], lift_floats)
                changed[f"{name}_jaxpr"] = body
                changed[f"{name}_nconsts"] = params[f"{name}_nconsts"] + len(values)
                insertions.append((index, body, values))
            return changed, insertions
        case "cond":
            lifted = [lift_constants(branch, lift_floats) for branch in params["branches"]]
            values = [value for _, branch_values in lifted for value in branch_values]
            branches = tuple(_add_unused_inputs(lifted, index) for index in range(len(lifted)))
            return {"branches": branches}, [(1, branches[0], values)]
        case _:
            return {}, []
    return changed | {"jaxpr": body}, [(0, body, values)]


def _lift_jit_body(body: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    if body not in _lifted_jit_bodies:
        lifted, values = lift_constants(body, lift_floats=False)
        _lifted_jit_bodies[body] = (lifted, values) if values else None
    return _lifted_jit_bodies[body] or (body, [])


def _add_unused_inputs(branches: list[tuple[Jaxpr, list[Any]]], index: int) -> Jaxpr:
    """Give branch `index` the lifted inputs of all branches, which `cond` passes to each."""
    branch, values = branches[index]
    inputs = [
        variable if other_index == index else Var(variable.aval)
        for other_index, (other, other_values) in enumerate(branches)
        for variable in other.invars[: len(other_values)]
    ]
    return ClosedJaxpr(branch.jaxpr.replace(invars=[*inputs, *branch.invars[len(values) :]]), ())


# The params that describe operands have private types, so they are read from example equations.


@functools.cache
def _get_jit_defaults() -> list[tuple[str, tuple]]:
    """The params of `jit` that have an entry per operand, for one operand."""
    params = jax.make_jaxpr(jax.jit(lambda x: -x))(0.0).eqns[-1].params
    return [(name, params[name]) for name in ("in_shardings", "in_layouts", "donated_invars")]


def _get_scan_params(equation: JaxprEqn, added_count: int) -> dict[str, Any]:
    def count_scanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        ranks = ([getattr(x.aval, "ndim", 0) for x in atoms] for atoms in (outer, inner))
        return sum(a != b for a, b in zip(*ranks, strict=True))

    body = equation.params["jaxpr"]
    x_count = count_scanned(equation.invars, body.invars)
    y_count = count_scanned(equation.outvars, body.outvars)
    carry_count = len(body.outvars) - y_count
    constant_count = len(body.invars) - carry_count - x_count + added_count
    return _trace_scan_params(constant_count, carry_count, x_count, y_count)


@functools.cache
def _trace_scan_params(constants: int, carries: int, xs: int, ys: int) -> dict[str, Any]:
    """The params of a `scan` that depend only on these operand and result counts."""

    def run_scan(constant_values: list, init: list, scanned: list) -> Any:
        def body_fun(carry: list, x: list) -> tuple[list, list]:
            total = functools.reduce(lax.add, [*constant_values, *carry, *x])
            return [lax.neg(total) for _ in carry], [lax.neg(total) for _ in range(ys)]

        return lax.scan(body_fun, init, scanned, length=2)

    scalar, vector = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((), (2,)))
    example = jax.make_jaxpr(run_scan)([scalar] * constants, [scalar] * carries, [vector] * xs)
    params = example.eqns[-1].params
    return {name: params[name] for name in params.keys() - {"jaxpr", "length", "reverse", "unroll"}}
