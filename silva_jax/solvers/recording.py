"""Record the calls of `solve_equilibrium` that a model makes."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jax.extend.core import get_opaque_trace_state

from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.result import BackwardProbe, SolverResult
from silva_jax.solvers.space import State


class Solve(NamedTuple):
    """One call of `solve_equilibrium`.

    Attributes:
        transition: The transition as a function of the state alone. It is a pytree.
    """

    transition: Callable[[State], State]
    result: SolverResult
    config: SolverConfig


@dataclasses.dataclass
class Recorder:
    """The options and output of a `record_solves` block, and the trace state it began in."""

    trace_state: Any
    probe: BackwardProbe | None
    quiet: bool
    precise: bool
    solves: list[Solve]

    def adapt(
        self, config: SolverConfig, probe: BackwardProbe | None
    ) -> tuple[SolverConfig, BackwardProbe | None]:
        """Return the `config` and `probe` to solve with, given this recorder's options."""
        if self.quiet and config.on_failure in (None, "raise"):
            config = dataclasses.replace(config, on_failure="ignore")
        if self.precise and config.backward_mode != "unrolled":
            config = dataclasses.replace(config, tol=None, stop_mode="relative")
        return config, self.probe if probe is None and config.backward_mode == "implicit" else probe


_recorder: contextvars.ContextVar[Recorder | None] = contextvars.ContextVar("solves", default=None)


@contextlib.contextmanager
def record_solves(
    probe: BackwardProbe | None = None, quiet: bool = False, precise: bool = False
) -> Iterator[list[Solve]]:
    """Collect the solves made in the block, also while a function is being traced.

    A solve under a `jit`, `vmap` or `scan` that begins inside the block is not recorded, because
    its tracers cannot leave that transformation.

    Args:
        probe: Passed to every solve with an implicit gradient.
        quiet: Do not raise on failure; the caller checks each result's `status`.
        precise: Solve to the dtype's default tolerance, unless `backward_mode` is `"unrolled"`.
    """
    recorder = Recorder(get_opaque_trace_state(), probe, quiet, precise, [])
    token = _recorder.set(recorder)
    try:
        yield recorder.solves
    finally:
        _recorder.reset(token)


def active_recorder() -> Recorder:
    """The enclosing block's recorder if it began in the current trace, else a temporary one."""
    recorder = _recorder.get()
    if recorder is not None and recorder.trace_state == get_opaque_trace_state():
        return recorder
    return Recorder(None, None, False, False, [])


def is_recording() -> bool:
    return active_recorder().trace_state is not None
