"""Hashable descriptions that are equal only for jaxprs that compute the same function."""

import hashlib
import itertools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

# The params that hold derivative rules: lazy thunks that are new objects in every trace.
_RULE_PARAMS = frozenset({"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"})
_CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")
_MAX_DERIVATIVE_ORDER = 6
_MAX_OPERANDS_TO_FREEZE = 6

_jit_fingerprints: weakref.WeakKeyDictionary[Jaxpr, Hashable] = weakref.WeakKeyDictionary()


def fingerprint_jaxpr(jaxpr: Jaxpr, custom_calls: list[JaxprEqn] | None) -> Hashable:
    """Describe `jaxpr` up to variable names. Callbacks and other opaque params compare by `==`.

    Args:
        custom_calls: Receives the equations with custom derivative rules, which the result then
            omits, for `fingerprint_rules`. With `None`, rules compare by `id`, and the result is
            valid only while `jaxpr` is alive.
    """
    indices = {variable: i for i, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def describe_atom(atom: Any) -> Hashable:
        return (atom.aval, _hash_array(atom.val)) if isinstance(atom, Literal) else indices[atom]

    description: list[Hashable] = [tuple(variable.aval for variable in indices)]
    for equation in jaxpr.eqns:
        operands = tuple(map(describe_atom, equation.invars))
        params = _fingerprint_params(equation, custom_calls)
        description.append((equation.primitive, equation.ctx, operands, params))
        indices.update({variable: i for i, variable in enumerate(equation.outvars, len(indices))})
    return *description, *map(describe_atom, jaxpr.outvars), tuple(map(_hash_array, jaxpr.consts))


def _fingerprint_params(equation: JaxprEqn, custom_calls: list[JaxprEqn] | None) -> Hashable:
    params = equation.params
    if equation.primitive.name in _CUSTOM_CALLS:
        rule_names = _RULE_PARAMS & params.keys()
        if custom_calls is None:
            params = params | {name: id(params[name]) for name in rule_names}
        else:
            custom_calls.append(equation)
            params = params | dict.fromkeys(rule_names)

    def describe_param(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(describe_param, value))
        if not isinstance(value, Jaxpr):
            return type(value), value
        if equation.primitive.name != "jit":
            return fingerprint_jaxpr(value, custom_calls)
        # JAX caches the body of a `jit`, so its rules are the same objects in the next trace.
        if value not in _jit_fingerprints:
            _jit_fingerprints[value] = fingerprint_jaxpr(value, None)
        return _jit_fingerprints[value]

    return tuple((name, describe_param(params[name])) for name in sorted(params))


def fingerprint_rules(custom_calls: Sequence[JaxprEqn], ancestors: tuple = ()) -> Hashable:
    """Trace and describe the derivative of each call, with the values that its rule reads now.

    A rule may contain custom calls, usually of its own function. They are followed until a
    derivative equals one of its `ancestors`.
    """
    if len(ancestors) > _MAX_DERIVATIVE_ORDER:
        raise RecursionError(f"Derivative rules nest deeper than {_MAX_DERIVATIVE_ORDER} levels.")
    description = []
    for equation in custom_calls:
        nested_calls: list[JaxprEqn] = []
        derivative = fingerprint_jaxpr(
            _trace_derivative(equation, _get_differentiable_indices(equation)), nested_calls
        )
        description.append(derivative)
        if nested_calls and derivative not in ancestors:
            description.append(fingerprint_rules(nested_calls, (*ancestors, derivative)))
    return tuple(description)


def freeze_rules(custom_calls: Sequence[JaxprEqn]) -> None:
    """Trace now the rules that JAX would trace later, once per set of differentiated operands.

    JAX memoizes these traces, so a later change to a rule's closure cannot reach them.
    """
    for equation in custom_calls:
        if equation.primitive.name == "custom_vjp_call" or equation.params["symbolic_zeros"]:
            indices = _get_differentiable_indices(equation)
            if len(indices) > _MAX_OPERANDS_TO_FREEZE:
                raise ValueError(f"Cannot freeze a rule with {len(indices)} operands.")
            for count in range(1, len(indices)):
                for subset in itertools.combinations(indices, count):
                    _trace_derivative(equation, subset)


def _get_differentiable_indices(equation: JaxprEqn) -> list[int]:
    indices = range(equation.params["num_consts"], len(equation.invars))
    return [i for i in indices if _is_inexact(equation.invars[i].aval)]


def _trace_derivative(equation: JaxprEqn, indices: Sequence[int]) -> Jaxpr:
    """The JVP, or for a `custom_vjp` the VJP, with respect to the operands at `indices`."""
    primitive, params = equation.primitive, equation.params
    avals = [atom.aval for atom in equation.invars]
    is_forward = primitive.name == "custom_jvp_call"

    def differentiate(operands: list, tangents: list) -> Any:
        def call(*primals: Any) -> list:
            inputs = dict(enumerate(operands)) | dict(zip(indices, primals, strict=True))
            outputs = primitive.bind(*inputs.values(), **primitive.get_bind_params(params))
            return [x for x in outputs if _is_inexact(jax.typeof(x))]

        primals = [operands[i] for i in indices]
        if is_forward:
            return jax.jvp(call, primals, tangents)
        outputs, pullback = jax.vjp(call, *primals)
        return outputs, pullback(tangents)

    seeds = [avals[i] for i in indices] if is_forward else [x.aval for x in equation.outvars]
    with equation.ctx.manager:
        return jax.make_jaxpr(differentiate)(avals, list(filter(_is_inexact, seeds)))


def _is_inexact(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.inexact)


def _hash_array(value: Any) -> bytes:
    """Raises `TypeError` for a tracer."""
    if jnp.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return hashlib.blake2b(np.asarray(value).tobytes()).digest()
