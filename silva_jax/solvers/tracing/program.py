"""Trace a function to a canonical program, shared by all functions of the same structure."""

import contextvars
import dataclasses
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend import core

from silva_jax.solvers.tracing.fingerprint import fingerprint_jaxpr, fingerprint_rules, freeze_rules
from silva_jax.solvers.tracing.lifting import lift_constants

_MAX_PROGRAMS = 128

_lift_floats: contextvars.ContextVar[bool | None] = contextvars.ContextVar("lift", default=None)


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A jaxpr whose leading inputs are its constants. It is hashed by identity."""

    jaxpr: core.Jaxpr
    custom_calls: list[core.JaxprEqn]

    def __call__(self, *inputs: Any) -> list[Any]:
        return core.jaxpr_as_fun(self.jaxpr)(*inputs)


# Ordered from the least to the most recently used.
_programs: dict[Hashable, Program] = {}
_programs_lock = threading.Lock()


def trace_program(
    function: Callable[..., list[Any]], examples: Sequence[Any], lift_floats: bool | None = None
) -> tuple[Program | None, list[Any], list[Any]]:
    """Trace `function(*examples)`, and return its program, constants and output types.

    The program is `None` if it cannot be cached.

    Args:
        lift_floats: Whether float literals become constants. By default, as in the enclosing trace.
    """
    if lift_floats is None:
        lift_floats = _lift_floats.get()
    if lift_floats is None:
        # The caller's `jit` compiles anyway, and XLA optimizes literals better than inputs.
        lift_floats = not core.unsafe_am_i_under_a_jit_DO_NOT_USE()  # type: ignore[attr-defined]
    token = _lift_floats.set(lift_floats)
    try:
        # A new function object, or `make_jaxpr` would return its cached trace.
        traced = jax.make_jaxpr(lambda *inputs: function(*inputs))(*examples)
    finally:
        _lift_floats.reset(token)
    jaxpr, constants = lift_constants(traced, lift_floats)
    return _intern_program(jaxpr), constants, traced.out_avals


def _intern_program(jaxpr: core.Jaxpr) -> Program | None:
    program = Program(jaxpr, [])
    try:
        structure = fingerprint_jaxpr(jaxpr, program.custom_calls)
        key = structure, (rules := fingerprint_rules(program.custom_calls))
        if (cached := _programs.get(key)) is not None and _has_rules(cached, rules):
            program = cached
        else:
            freeze_rules(program.custom_calls)
    except Exception:
        # A rule closes over a tracer, raises or cannot be frozen, or a param is unhashable.
        return None
    with _programs_lock:
        _programs.pop(key, None)
        _programs[key] = program
        if len(_programs) > _MAX_PROGRAMS:
            del _programs[next(iter(_programs))]
    return program


def _has_rules(cached: Program, rules: Hashable) -> bool:
    """JAX never memoizes the `bwd` of a `custom_vjp`, whose closure may since have changed."""
    has_bwd = any("bwd" in equation.params for equation in cached.custom_calls)
    return not has_bwd or fingerprint_rules(cached.custom_calls) == rules
