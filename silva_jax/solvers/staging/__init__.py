"""Hoists loop-invariant work out of a transition, and rewrites its jaxpr to a faster equal one."""

from silva_jax.solvers.staging.rewrites import are_rewrites_enabled, disable_rewrites
from silva_jax.solvers.staging.transition import (
    StagedTransition,
    call_with_rewrites,
    defer_rewrites,
    stage,
)

__all__ = [
    "StagedTransition",
    "are_rewrites_enabled",
    "call_with_rewrites",
    "defer_rewrites",
    "disable_rewrites",
    "stage",
]
