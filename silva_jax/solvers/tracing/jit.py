"""Replacements for `eqx.filter_jit` on functions whose arguments may hold user code."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp

from silva_jax.solvers.tracing.ownership import intern_library_static
from silva_jax.solvers.tracing.partition import Static, partition
from silva_jax.solvers.tracing.program import trace_program

_MAX_JITTED_FUNCTIONS = 128


def retracing_jit[Function: Callable](function: Function) -> Function:
    """Compile `function`, and retrace it at every call whose arguments hold user code.

    With user code, `function` receives Python floats unchanged; otherwise, as arrays.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return function(*args, **kwargs)
        static, dynamic = partition((args, kwargs), lambda x: eqx.is_array(x) or type(x) is float)
        if (library_static := intern_library_static(static)) is None:
            static, dynamic = partition((args, kwargs))
            return _trace_call(function, static, dynamic)(dynamic)
        arrays = [jnp.asarray(x) if type(x) is float else x for x in dynamic]
        output_static, outputs = _call_library_code(function, library_static, arrays)
        return output_static.combine(outputs)

    return cast(Function, call)


def jit_by_structure(function: Callable) -> Callable:
    """Like `jax.jit` of a new function, but shares executables between equal jaxprs.

    This is for long computations, so float literals are compiled in.
    """
    calls: dict[Any, Callable] = {}

    def call(*args: Any) -> Any:
        static, dynamic = partition((args, {}))
        if (signature := (static, *map(jax.typeof, dynamic))) not in calls:
            calls[signature] = _trace_call(function, static, dynamic, lift_floats=False)
        return calls[signature](dynamic)

    return call


@functools.lru_cache(_MAX_JITTED_FUNCTIONS)
def get_jitted(function: Callable, *static_args: Any) -> Callable:
    """JAX keys its caches weakly on the `partial`, so eviction frees the executables."""
    return jax.jit(functools.partial(function, *static_args))


def _call_flat(function: Callable, static: Static, dynamic: Sequence[Any]) -> tuple[Static, list]:
    args, kwargs = static.combine(dynamic)
    return partition(function(*args, **kwargs))


_call_library_code = eqx.filter_jit(_call_flat)


def _trace_call(
    function: Callable, static: Static, examples: list, lift_floats: bool | None = None
) -> Callable[[list], Any]:
    """Trace `function` now, and return it compiled, as a function of the dynamic leaves."""
    output_statics = []

    def call_flat(*dynamic: Any) -> list:
        output_static, outputs = _call_flat(function, static, dynamic)
        output_statics.append(output_static)
        return outputs

    program, constants, _ = trace_program(call_flat, examples, lift_floats)
    jitted = functools.partial(get_jitted(program), *constants) if program else jax.jit(call_flat)
    return lambda dynamic: output_statics[0].combine(jitted(*dynamic))
