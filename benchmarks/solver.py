"""Time the solver beside every installed peer, at equal accuracy."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from benchmarks.accuracy import Reference, compute_reference
from benchmarks.models import Workload
from benchmarks.peers import PEERS
from benchmarks.steps import Step, compile_step, use_full_precision
from benchmarks.timing import ACCURACY, has_peer, interleaved_ms
from benchmarks.tuning import find_loosest_tolerance, make_accurate_step, run_trial, tune_peer
from benchmarks.workloads import HELD_OUT, WORKLOADS
from silva_jax import BackwardProbe, SolverConfig, solve_equilibrium

_CHAIN_LENGTH = 10


@dataclasses.dataclass(frozen=True)
class SolverOptions:
    """Which entries to time, and the timeout in seconds for tuning one peer on one row."""

    peers: Sequence[str] = tuple(PEERS)
    default_only: bool = False
    tuning_timeout: float = math.inf


def _make_config(workload: Workload, **options) -> SolverConfig:
    return SolverConfig(anderson_batch_dims=workload.batch_dims, **options)


def compile_our_step(workload: Workload, config: SolverConfig | None, traced_tolerance=False):
    def solve(params, z0, context, tol=None):
        return solve_equilibrium(workload.model.transition, params, z0, context, config, tol=tol).z

    return compile_step(workload, solve, traced_tolerance)


def count_evaluations(workload: Workload) -> tuple[float, float]:
    """The default step's forward and backward evaluations."""
    model, config = workload.model, _make_config(workload)

    def compute_loss(probe, params, batch, context):
        z0 = jnp.zeros_like(context)
        result = solve_equilibrium(model.transition, params, z0, context, config, probe=probe)
        loss = use_full_precision(model.compute_loss)(params, result.z, batch)
        return loss, result.evaluations.mean()

    arguments = BackwardProbe(), *workload.device_arrays, workload.compute_context()
    probe, forward = jax.jit(jax.grad(compute_loss, has_aux=True))(*arguments)
    return float(forward), float(probe.evaluations)


def time_bare_evaluation(workload: Workload) -> float:
    """The time in ms of one full-precision evaluation of the transition in plain JAX."""

    @jax.jit
    def run_chain(params, context):
        z = context
        for _ in range(_CHAIN_LENGTH):
            z = use_full_precision(workload.model.transition)(params, z, context)
        return z

    run = functools.partial(run_chain, workload.device_arrays[0], workload.compute_context())
    return interleaved_ms({"chain": run}, rounds=3)["chain"] / _CHAIN_LENGTH


def _make_our_variants(workload: Workload, reference: Reference) -> dict[tuple[str, str], Step]:
    """Our accurate steps other than the default, by column and settings."""
    steps = {}
    if workload.batch_dims:
        step = compile_our_step(workload, None)
        if reference.compute_error(*step.run()[:2]) <= ACCURACY:
            steps["no config", "defaults"] = step

    def make_step(tol):
        return compile_our_step(workload, _make_config(workload, tol=tol))

    traced = compile_our_step(workload, _make_config(workload), traced_tolerance=True)
    trial = find_loosest_tolerance(functools.partial(run_trial, traced.bind_tolerance, reference))
    if found := trial and make_accurate_step(make_step, reference, trial.tol):
        steps["loosest tolerance", f"tol={found[1]:.1e}"] = found[0]
    return steps


def _tune_peers(workload, reference, options: SolverOptions, tuning: dict) -> dict[str, dict]:
    """Add the missing settings to `tuning`, and return the installed peers' step factories."""
    factories = {}
    for peer in filter(has_peer, options.peers):
        factories[peer] = PEERS[peer].make_step_factories(workload, reference)
        if peer not in tuning:
            tuning[peer] = tune_peer(factories[peer], reference, options.tuning_timeout)
    return factories


def tune_solver_peers(name: str, options: SolverOptions, tuning: dict) -> dict:
    """Fill in `tuning` as `measure_solver` does, and time nothing."""
    workload = WORKLOADS[name]()
    _tune_peers(workload, compute_reference(workload), options, tuning)
    return {}


def measure_solver(name: str, options: SolverOptions, tuning: dict) -> dict:
    """`tuning` holds each peer's settings from an earlier run, and gains those that it lacks."""
    workload = WORKLOADS[name]()
    reference = compute_reference(workload)
    # First, so that its compile time gains nothing from the other entries' traces.
    step = compile_our_step(workload, _make_config(workload))
    error = reference.compute_error(*step.run()[:2])
    if not error <= ACCURACY:
        return {"failure": f"The default solver's error is {error:.1e}, above {ACCURACY:.0e}."}

    steps = {("step", "defaults"): step}
    if not options.default_only:
        steps |= _make_our_variants(workload, reference)
    peers = _tune_peers(workload, reference, options, tuning)
    for peer, factories in peers.items():
        for method, tol in tuning[peer]["candidates"].items():
            if found := make_accurate_step(factories[method], reference, tol):
                steps[peer, f"{method}, tol={found[1]:.1e}"] = found[0]
    rounds = 5 if jax.default_backend() == "cpu" else 3
    times = interleaved_ms({key: step.run for key, step in steps.items()}, rounds)

    forward, backward = count_evaluations(workload)
    row = {"held out": name in HELD_OUT, "error": error}
    row |= {"forward evaluations": forward, "backward evaluations": backward}
    row |= {"lower bound ms": (forward + backward) * time_bare_evaluation(workload)}
    row |= {"ms": {}, "entries": {}}
    for (column, settings), step in steps.items():
        if times[column, settings] < row["ms"].get(column, math.inf):
            row["ms"][column] = times[column, settings]
            states = step.temporary_bytes and step.temporary_bytes / (4 * reference.root.size)
            costs = {"compile s": step.compile_seconds, "memory states": states}
            row["entries"][column] = {"settings": settings, **costs}
    if not (workload.batch_dims or options.default_only):  # The default step has no config.
        row["ms"]["no config"] = row["ms"]["step"]
    return row | {"inaccurate peers": [peer for peer in peers if peer not in row["ms"]]}
