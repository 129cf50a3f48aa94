"""A sequence of solves in one `scan`, each warm-started from the previous root."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree

from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.recording import Solve, active_recorder, is_recording
from silva_jax.solvers.result import BackwardProbe, SolverResult
from silva_jax.solvers.solve import StateMap, Transition, solve_equilibrium
from silva_jax.solvers.space import State
from silva_jax.solvers.tracing import retracing_jit


class _VectorizedTransition(eqx.Module):
    """`transition` mapped over the leading axis of the states and contexts."""

    transition: Transition = eqx.field(static=True)

    def __call__(self, params: PyTree, states: State, contexts: PyTree) -> State:
        return jax.vmap(lambda z, context: self.transition(params, z, context))(states, contexts)


def jit_unless_recording(function: Callable) -> Callable:
    """Compile a function that calls `solve_in_sequence`, except inside `record_solves`.

    Solves under `jit` cannot be recorded, but an un-jitted `scan` compiles at every call.
    """
    compiled = retracing_jit(function)
    return lambda *args, **kwargs: (function if is_recording() else compiled)(*args, **kwargs)


def solve_in_sequence(
    transition: Transition,
    params: PyTree,
    z0: State,
    build_context: Callable[[Any, Any], PyTree],
    update_carry: Callable[[Any, Any, State, Any], Any],
    carry: PyTree,
    xs: PyTree,
    config: SolverConfig,
    *,
    get_warm_start: Callable[[Any], State] | None = None,
    probe: BackwardProbe | None = None,
    **solve_options: Any,
) -> tuple[PyTree, PyTree, SolverResult]:
    """For each `x` in `xs`, solve with `context = build_context(carry, x)` for the root `z`.

    The next carry is `update_carry(carry, x, z, context)`. The next solve starts from
    `get_warm_start` of that carry, by default from `z`.

    Returns the final carry, each step's input carry, and the results stacked on a leading axis. To
    save memory, each result keeps only its final residual. `record_solves` records the sequence as
    one solve. `solve_options` are passed to `solve_equilibrium`.
    """
    recorder = active_recorder()
    step_config, probe = recorder.adapt(config, probe)
    # The gradients of these two modes depend on `z0`.
    use_warm_start = config.backward_mode not in ("unrolled", "shine")

    def body_fun(loop_carry: tuple, x: Any) -> tuple[tuple, tuple]:
        carry, z0 = loop_carry
        context = build_context(carry, x)
        result = solve_equilibrium(
            transition, params, z0, context, step_config, probe=probe, **solve_options
        )
        history = result.residual.max()[None]
        mask = jnp.ones_like(history, bool)
        result = dataclasses.replace(result, residual_history=history, residual_mask=mask)
        next_carry = update_carry(carry, x, result.z, context)
        if use_warm_start:
            z0 = result.z if get_warm_start is None else get_warm_start(next_carry)
            z0 = lax.stop_gradient(z0)
        return (next_carry, z0), (carry, result)

    (final_carry, _), (carries, results) = lax.scan(body_fun, (carry, z0), xs)
    contexts = jax.vmap(build_context)(carries, xs)
    state_map = StateMap(_VectorizedTransition(transition), params, contexts)
    recorder.solves.append(Solve(state_map, results, config))
    return final_carry, carries, results
