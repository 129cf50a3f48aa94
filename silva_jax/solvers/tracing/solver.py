"""Compile a solver once per structure of its state map, which alone is retraced."""

import functools
from collections.abc import Callable
from typing import Any, cast

import equinox as eqx
import jax
from jax import lax

from silva_jax.solvers.space import State
from silva_jax.solvers.staging import defer_rewrites
from silva_jax.solvers.tracing.jit import get_jitted
from silva_jax.solvers.tracing.ownership import intern_library_static
from silva_jax.solvers.tracing.partition import Static, partition
from silva_jax.solvers.tracing.program import Program, trace_program


class _TracedStateMap(eqx.Module):
    """Evaluates `program` on `inputs` and the leaves of a state."""

    program: Program = eqx.field(static=True)
    inputs: list[Any]

    def __call__(self, z: State) -> State:
        leaves, structure = jax.tree.flatten(z)
        state_types = self.program.jaxpr.in_avals[len(self.inputs) :]
        leaves = [_cast_to_type(*pair) for pair in zip(leaves, state_types, strict=True)]
        outputs = self.program(*self.inputs, *leaves)
        return jax.tree.unflatten(structure, outputs)


def jit_solver[Function: Callable](solve: Function) -> Function:
    """Compile `solve(state_map, z0, *args)`. A user's `state_map` is retraced, and `solve` is not.

    `solve` must return a pytree of arrays, and call `state_map` only on states with the shapes and
    dtypes of `z0`. The leaves of `args` that are not arrays are static.
    """

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def solve_library_code(static: Static, static_args: Static, dynamic: list, arrays: list) -> Any:
        return solve(static.combine(dynamic), *static_args.combine(arrays))

    def solve_program(program: Program, static_args: Static, inputs: list, arrays: list) -> Any:
        return solve(_TracedStateMap(program, inputs), *static_args.combine(arrays))

    @functools.wraps(solve)
    def call(state_map: Callable[[State], State], z0: State, *args: Any) -> Any:
        static, dynamic = partition(state_map)
        static_args, arrays = partition((z0, *args))
        # Tracing turns Python floats into inputs, whereas each static value would recompile.
        if float not in map(type, static.leaves) and (interned := intern_library_static(static)):
            return solve_library_code(interned, static_args, dynamic, arrays)
        program, constants = _trace_state_map(static, dynamic, z0)
        if program is None:
            uncached = jax.jit(lambda xs, ys: solve(static.combine(xs), *static_args.combine(ys)))
            return uncached(dynamic, arrays)
        return get_jitted(solve_program, program, static_args)([*constants, *dynamic], arrays)

    return cast(Function, call)


def _trace_state_map(static: Static, dynamic: list, z0: State) -> tuple[Program | None, list]:
    leaves, structure = jax.tree.flatten(z0)

    def call_flat(*inputs: Any) -> list:
        z = jax.tree.unflatten(structure, inputs[len(dynamic) :])
        return jax.tree.leaves(static.combine(inputs[: len(dynamic)])(z))

    state_types = list(map(jax.typeof, leaves))
    with defer_rewrites():
        # On a mesh, the iterates can be distributed differently from `z0`.
        for _ in range(len(leaves) + 1):
            program, constants, output_types = trace_program(call_flat, [*dynamic, *state_types])
            state_types, previous_types = _join_types(state_types, output_types), state_types
            if state_types == previous_types:
                return program, constants
    return None, []


def _join_types(input_types: list, output_types: list) -> list:
    """The outputs' shardings, varying over every manual axis that an input or an output does."""
    axes = frozenset().union(*(x.manual_axis_type.varying for x in (*input_types, *output_types)))
    return [
        x.update(
            sharding=y.sharding if any(y.sharding.spec) else x.sharding,
            manual_axis_type=x.manual_axis_type.update(varying=axes),
        )
        for x, y in zip(input_types, output_types, strict=True)
    ]


def _cast_to_type(x: Any, aval: Any) -> Any:
    actual = jax.typeof(x)
    if missing := aval.manual_axis_type.varying - actual.manual_axis_type.varying:
        x = lax.pcast(x, tuple(missing), to="varying")
    if any(aval.sharding.spec) and aval.sharding.spec != actual.sharding.spec:
        x = jax.sharding.reshard(x, aval.sharding)
    return x
