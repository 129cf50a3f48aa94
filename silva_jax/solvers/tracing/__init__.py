"""Compile calls of user code without reusing a stale trace.

`jax.jit` keys its cache on a function's identity, so it misses a changed global, attribute or
closure cell. Here user code is traced at every call, and executables are keyed on the jaxpr.
"""

from silva_jax.solvers.tracing.jit import jit_by_structure, retracing_jit
from silva_jax.solvers.tracing.ownership import is_library_code
from silva_jax.solvers.tracing.solver import jit_solver

__all__ = ["is_library_code", "jit_by_structure", "jit_solver", "retracing_jit"]
