"""The search for each library's fastest settings that are within `ACCURACY` of the reference."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable

import jax

from benchmarks.accuracy import Reference
from benchmarks.steps import Step
from benchmarks.timing import ACCURACY

TOLERANCES = [1e-7 * 2**index for index in range(16)]
_INITIAL_TOLERANCE = TOLERANCES[9]
_MAX_INDEX_STEP = 4
# Methods within this factor of a peer's fastest are all timed, so that noise in the search cannot
# discard its best one.
_CANDIDATE_COST_RATIO = 1.5
_MAX_CANDIDATE_COUNT = 3
# An accurate trial that costs this many times the limit is not repeated at a looser tolerance.
_MAX_LOOSENING_GAIN = 2


@dataclasses.dataclass(frozen=True)
class Trial:
    tol: float
    error: float
    cost: float


def run_trial(make_step: Callable[[float], Step], reference: Reference, tol: float) -> Trial:
    """On the CPU the cost is CPU time, which other processes affect less than wall time."""
    read_clock = time.process_time if jax.default_backend() == "cpu" else time.perf_counter
    costs = []
    try:
        step = make_step(tol)
        # The first run includes one-time initialization, so it is repeated unless it is very slow.
        while len(costs) < 10 and sum(costs) < (3 if len(costs) == 1 else 0.2):
            start = read_clock()
            root, gradients, _ = jax.block_until_ready(step.run())
            costs.append(read_clock() - start)
    except RuntimeError:  # A singular system, divergence, or too little memory.
        return Trial(tol, math.nan, math.inf)
    return Trial(tol, reference.compute_error(root, gradients), min(costs))


def find_loosest_tolerance(
    evaluate: Callable[[float], Trial],
    max_cost: float = math.inf,
    initial_tol: float = _INITIAL_TOLERANCE,
) -> Trial | None:
    """The accurate trial at the loosest of `TOLERANCES`, or `None`.

    Each guess assumes that the error is proportional to the tolerance. The search terminates early
    once no tolerance can be both accurate and cheaper than `max_cost`.
    """
    accurate, first_failure = None, None
    lower, index, upper = -1, TOLERANCES.index(initial_tol), len(TOLERANCES)
    while lower + 1 < upper:
        trial = evaluate(TOLERANCES[index])
        if trial.error <= ACCURACY:
            accurate, lower = trial, index
            if trial.cost > _MAX_LOOSENING_GAIN * max_cost:
                break
        else:
            first_failure, upper = first_failure or trial, index
            is_stagnant = (
                trial.tol <= first_failure.tol / 16 and trial.error > first_failure.error / 1.5
            )
            has_diverged = not math.isfinite(trial.error)
            if not accurate and (trial.cost > max_cost or is_stagnant or has_diverged):
                break
        is_measured = 0 < trial.error < math.inf
        change = math.floor(math.log2(ACCURACY / trial.error)) if is_measured else -1
        index += max(-_MAX_INDEX_STEP, min(change, _MAX_INDEX_STEP))
        index = max(lower + 1, min(index, upper - 1))
    return accurate


def tune_peer(
    factories: dict[str, Callable[[float], Step]], reference: Reference, timeout: float
) -> dict:
    """`"candidates"` maps the fastest accurate methods in `factories` to their tolerances.

    After `timeout` seconds, and once one method is accurate, the others are listed as `"untried"`.
    """
    trials, untried, deadline = {}, [], time.monotonic() + timeout
    initial_tol = _INITIAL_TOLERANCE

    def get_max_cost():
        return _CANDIDATE_COST_RATIO * min((t.cost for t in trials.values()), default=math.inf)

    for method, make_step in factories.items():
        if trials and time.monotonic() > deadline:
            untried.append(method)
            continue
        evaluate = functools.partial(run_trial, make_step, reference)
        if trial := find_loosest_tolerance(evaluate, get_max_cost(), initial_tol):
            # Methods need similar tolerances, and each trial may cost a compilation.
            trials[method], initial_tol = trial, trial.tol
    fastest = sorted(trials, key=lambda name: trials[name].cost)[:_MAX_CANDIDATE_COUNT]
    candidates = {name: trials[name].tol for name in fastest if trials[name].cost <= get_max_cost()}
    return {"candidates": candidates, "untried": untried}


def make_accurate_step(
    make_step: Callable[[float], Step], reference: Reference, tol: float
) -> tuple[Step, float] | None:
    """The step at `tol`, or at a tighter tolerance where rounding differs from the search's."""
    for tighter in (tol, tol / 2, tol / 4):
        step = make_step(tighter)
        if reference.compute_error(*step.run()[:2]) <= ACCURACY:
            return step, tighter
    return None
