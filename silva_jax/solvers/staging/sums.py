"""Expand many sums of a few terms each, for which XLA's CPU reductions are ten times slower."""

import functools
import math
import operator
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxtyping import Array

from silva_jax.solvers.staging import interpreter

_MIN_SUM_COUNT = 256
_MAX_TERMS = 16
# An unrolled sum is fused into its consumers, and recomputed for each element of a broadcast.
_MAX_UNROLLED_TERMS = 4


def is_short_sum(equation: JaxprEqn) -> bool:
    # Any other parameter that is set fixes the output's sharding or the order of the additions.
    if equation.primitive.name != "reduce_sum" or any(
        value is not None for name, value in equation.params.items() if name != "axes"
    ):
        return False
    operand, output = interpreter.get_avals(equation)
    if not interpreter.can_rearrange(operand, output):
        return False
    # A product with ones would drop a weak type, and so change later type promotions.
    allows_product = jnp.issubdtype(operand.dtype, jnp.floating) and not output.weak_type
    max_terms = _MAX_TERMS if allows_product else _MAX_UNROLLED_TERMS
    return output.size >= _MIN_SUM_COUNT and operand.size <= max_terms * output.size


def expand_sum(equation: JaxprEqn, inputs: list[Any]) -> list[Array]:
    axes = sorted(equation.params["axes"], reverse=True)
    return [functools.reduce(_sum_along_axis, axes, jnp.asarray(inputs[0]))]


def _sum_along_axis(x: Array, axis: int) -> Array:
    leading, term_count, trailing = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if term_count <= _MAX_UNROLLED_TERMS:
        terms = (lax.index_in_dim(x, index, axis, keepdims=False) for index in range(term_count))
        return functools.reduce(operator.add, terms)
    if math.prod(trailing) == 1:
        ones = jnp.ones(term_count, x.dtype)
        total = jnp.dot(x.reshape(-1, term_count), ones, precision="highest")
    else:
        ones = jnp.ones((math.prod(leading), 1, term_count), x.dtype)
        total = jnp.matmul(ones, x.reshape(len(ones), term_count, -1), precision="highest")
    return total.reshape(leading + trailing)
