"""Estimate the floating-point operations of a transition, without lowering or compiling it."""

import math
from collections.abc import Iterable
from typing import Any

from jax.extend.core import JaxprEqn, jaxprs_in_params

from silva_jax.solvers.staging import interpreter
from silva_jax.solvers.staging.transition import StagedTransition

_TRANSCENDENTAL_PRIMITIVES = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh", "sin", "sinh"),
    *("cbrt", "digamma", "erf", "erf_inv", "erfc", "exp", "exp2", "expm1", "lgamma", "log"),
    *("log1p", "logistic", "pow", "tan", "tanh"),
)
# The cost of one element, in additions. The default is 1.
_ELEMENT_COSTS = {
    **dict.fromkeys(("broadcast_in_dim", "iota", "reshape", "squeeze", "stop_gradient"), 0),
    **dict.fromkeys(_TRANSCENDENTAL_PRIMITIVES, 10),
    **dict.fromkeys(("gather", "sort", "top_k"), 10),
}
_SCATTER_ELEMENT_COST = 20


def estimate_flops(transition: StagedTransition) -> int | None:
    """The operations of one evaluation of the program, or `None` if a shape is symbolic.

    A multiply-add counts as 2, a `cond` as its most expensive branch, and a `while` as one step.
    """
    try:
        return _count_total_flops(transition.program.equations)
    except _SymbolicShapeError:
        return None


class _SymbolicShapeError(Exception):
    pass


def _count_total_flops(equations: Iterable[JaxprEqn]) -> int:
    return sum(map(_count_flops, equations))


def _count_flops(equation: JaxprEqn) -> int:
    name, params = equation.primitive.name, equation.params
    shapes: list[Any] = [getattr(aval, "shape", ()) for aval in interpreter.get_avals(equation)]
    sizes = [math.prod(shape) for shape in shapes]
    step_count = params["length"] if name == "scan" else 1
    if not all(isinstance(size, int) for size in (*sizes, step_count)):
        raise _SymbolicShapeError
    if name == "dot_general":
        (contracted_axes, _), _ = params["dimension_numbers"]
        return 2 * sizes[-1] * math.prod(shapes[0][axis] for axis in contracted_axes)
    if name == "conv_general_dilated":
        filter_count = max(shapes[1][params["dimension_numbers"].rhs_spec[0]], 1)
        return 2 * sizes[-1] * sizes[1] // (filter_count * math.prod(params["lhs_dilation"]))
    if name == "fft":
        # A real transform stores half of the spectrum, and takes half of the operations.
        return round(5 * min(sizes) * math.log2(max(math.prod(params["fft_lengths"]), 1)))
    if name.startswith("scatter"):
        return _SCATTER_ELEMENT_COST * sizes[2] + sizes[-1]
    if name.startswith("reduce_window"):
        return sizes[-1] * math.prod(params["window_dimensions"])
    if name.startswith(("reduce", "argm", "top_k")):
        return _ELEMENT_COSTS.get(name, 1) * sizes[0]
    if body_flops := [_count_total_flops(body.eqns) for body in jaxprs_in_params(params)]:
        return max(body_flops) if name == "cond" else step_count * sum(body_flops)
    return _ELEMENT_COSTS.get(name, 1) * sum(sizes[len(equation.invars) :])
