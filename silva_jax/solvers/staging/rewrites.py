"""The list of rewrites, their selection by platform, and the option that disables them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params, primitives

from silva_jax.solvers.staging import convolution, interpreter, platforms, sums
from silva_jax.solvers.staging.platforms import Platform

RewriteName = Literal[
    "hoisting", "concatenation", "convolution", "sums", "scatter", "layout", "mixed_precision"
]


class Rewrite(NamedTuple):
    """A transformation of a jaxpr that preserves values and derivatives, up to rounding.

    Attributes:
        is_profitable: Whether to apply the rewrite on a platform.
        matches: For a rewrite of single equations, whether it applies to an equation.
        replace: For a rewrite of single equations, the rule that evaluates a matching one.
    """

    is_profitable: Callable[[Platform], bool]
    matches: Callable[[JaxprEqn], bool] = lambda equation: False
    replace: interpreter.Rule = interpreter.bind_equation


def _is_cpu(platform: Platform) -> bool:
    return platform.name == "cpu"


# Each key is the name of the module that implements the rewrite.
REWRITES: dict[RewriteName, Rewrite] = {
    "hoisting": Rewrite(lambda platform: True),
    "concatenation": Rewrite(lambda platform: True),
    "convolution": Rewrite(_is_cpu, convolution.can_expand, convolution.expand_convolution),
    "sums": Rewrite(_is_cpu, sums.is_short_sum, sums.expand_sum),
    "scatter": Rewrite(_is_cpu),
    "layout": Rewrite(_is_cpu),
    "mixed_precision": Rewrite(lambda platform: platform.has_bfloat16),
}

# The primitives whose jaxprs can be retraced in the caller's context. That of `shard_map`, for
# example, cannot: it refers to axis names that the caller does not bind.
_RETRACEABLE_PRIMITIVES = frozenset(
    {
        primitives.closed_call_p,
        primitives.cond_p,
        primitives.custom_jvp_call_p,
        primitives.custom_vjp_call_p,
        primitives.jit_p,
        primitives.remat_p,
        primitives.scan_p,
        primitives.while_p,
    }
)

_rewrites_enabled = jax.make_user_context(True)


def disable_rewrites() -> AbstractContextManager[None]:
    """A context manager in which transitions run as written.

    It disables the hoisting of loop-invariant work, every jaxpr rewrite, bfloat16 steps and graph
    attention's gather-based sum. Results differ by rounding only, so use it to measure the gain
    or to isolate a fault. The setting is thread-local and part of `jax.jit`'s cache key: a jitted
    function that is called in the context is traced again.

    Example:
        >>> import silva_jax as sj
        >>> with sj.disable_rewrites():
        ...     result = sj.solve_equilibrium(lambda a, z, x: a * z + x, 0.5, 0.0, 1.0)
        >>> print(f"{result.z:.3f}")
        2.000
    """
    return _rewrites_enabled(False)


def are_rewrites_enabled() -> bool:
    """Whether the caller is outside `disable_rewrites`."""
    return _rewrites_enabled.value


def is_selected(name: RewriteName) -> bool:
    return are_rewrites_enabled() and REWRITES[name].is_profitable(platforms.detect_platform())


def needs_rewrite(equation: JaxprEqn) -> bool:
    """Whether `rewrite_equation` changes `equation`, or an equation nested in it."""
    if _find_rewrite(equation) is not None:
        return True
    return (
        equation.primitive in _RETRACEABLE_PRIMITIVES
        and all(isinstance(atom.aval, jax.core.ShapedArray) for atom in equation.invars)
        and any(needs_rewrite(e) for body in jaxprs_in_params(equation.params) for e in body.eqns)
    )


def rewrite_equation(equation: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
    """Evaluate `equation` with the selected rewrites of single equations, at any nesting depth."""
    if (rewrite := _find_rewrite(equation)) is not None:
        return rewrite.replace(equation, inputs)
    if needs_rewrite(equation):
        params = {name: _rewrite_parameter(value) for name, value in equation.params.items()}
        equation = equation.replace(params=params)
    return interpreter.bind_equation(equation, inputs)


def _find_rewrite(equation: JaxprEqn) -> Rewrite | None:
    matching = (name for name, rewrite in REWRITES.items() if rewrite.matches(equation))
    return next((REWRITES[name] for name in matching if is_selected(name)), None)


def _rewrite_parameter(value: Any) -> Any:
    if isinstance(value, ClosedJaxpr):
        return interpreter.retrace_jaxpr(value, rewrite_equation)
    if isinstance(value, Jaxpr):
        return _rewrite_parameter(ClosedJaxpr(value, ())).jaxpr
    if type(value) is tuple:
        return tuple(map(_rewrite_parameter, value))
    return value
