"""Evaluate a jaxpr equation by equation, through a rule that may replace some of them."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

Environment = dict[Any, Any]
Rule = Callable[[JaxprEqn, list[Any]], Sequence[Any]]


def read_atoms(environment: Environment, atoms: Iterable[Any]) -> list[Any]:
    return [atom.val if isinstance(atom, Literal) else environment[atom] for atom in atoms]


def evaluate_equations(equations: Iterable[JaxprEqn], environment: Environment, rule: Rule) -> None:
    """Evaluate `equations` through `rule`, and add their outputs to `environment`."""
    name_stack = source_info_util.current_name_stack()
    # As in a compiled loop, an intermediate value may be non-finite, such as a masked logarithm.
    with jax.debug_nans(False), jax.debug_infs(False):
        for equation in equations:
            source = equation.source_info
            location = source_info_util.user_context(
                source.traceback, name_stack=name_stack + source.name_stack
            )
            with location, equation.ctx.manager:
                outputs = rule(equation, read_atoms(environment, equation.invars))
            environment.update(zip(equation.outvars, outputs, strict=True))


def evaluate_jaxpr(closed: ClosedJaxpr, arguments: Sequence[Any], rule: Rule) -> list[Any]:
    jaxpr = closed.jaxpr
    variables, values = [*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments]
    environment = dict(zip(variables, values, strict=True))
    evaluate_equations(jaxpr.eqns, environment, rule)
    return read_atoms(environment, jaxpr.outvars)


def retrace_jaxpr(closed: ClosedJaxpr, rule: Rule) -> ClosedJaxpr:
    return jax.make_jaxpr(lambda *xs: evaluate_jaxpr(closed, xs, rule))(*closed.in_avals)


def bind_equation(equation: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
    """The rule that replaces nothing."""
    primitive = equation.primitive
    outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return outputs if primitive.multiple_results else [outputs]


def inline_jit(equation: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
    if can_inline(equation):
        return evaluate_jaxpr(equation.params["jaxpr"], inputs, inline_jit)
    return bind_equation(equation, inputs)


def can_inline(equation: JaxprEqn) -> bool:
    """Whether `equation` is a `jit` call that specifies no sharding, which inlining would drop."""
    if equation.primitive.name != "jit":
        return False
    shardings = (*equation.params["in_shardings"], *equation.params["out_shardings"])
    return not any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)


def get_avals(equation: JaxprEqn) -> list[Any]:
    """The abstract values of the inputs, followed by those of the outputs."""
    return [atom.aval for atom in (*equation.invars, *equation.outvars)]


def can_rearrange(*avals: Any) -> bool:
    """Whether all `avals` can be sliced, transposed and reshaped along any axis.

    That excludes references, random keys, empty arrays, symbolic shapes and explicit sharding.
    """
    return all(
        isinstance(aval, jax.core.ShapedArray)
        and not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
        and all(isinstance(size, int) and size > 0 for size in aval.shape)
        and not any(
            kind.unreduced or kind.reduced for kind in (aval.sharding.spec, aval.manual_axis_type)
        )
        and all(axes is None for axes in aval.sharding.spec)
        for aval in avals
    )


def is_reshape(equation: JaxprEqn) -> bool:
    """Whether the output consists of the input's elements, in the same order."""
    name, params = equation.primitive.name, equation.params
    # The transpose of adding an axis is a `reduce_sum` over it.
    if name not in ("reshape", "squeeze", "broadcast_in_dim", "reduce_sum"):
        return False
    avals = get_avals(equation)
    axis_order = list(params.get("dimensions") or ()) if name == "reshape" else []
    axis_order += params.get("broadcast_dimensions", ())
    return (
        can_rearrange(*avals)
        and axis_order == sorted(axis_order)
        and len({math.prod(aval.shape) for aval in avals}) == 1
    )


def squeeze_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
