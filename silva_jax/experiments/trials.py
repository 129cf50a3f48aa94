"""Run seeds: as a training task, as one compiled function, or one by one."""

import dataclasses
import math
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from silva_jax.experiments import devices
from silva_jax.experiments.checkpoints import load_model
from silva_jax.experiments.checks import check_silva_family
from silva_jax.experiments.devices import Parallel
from silva_jax.experiments.health import Solves, describe_failure
from silva_jax.experiments.objectives import Objective
from silva_jax.experiments.records import fingerprint_arrays
from silva_jax.experiments.report import Trial
from silva_jax.experiments.resources import measure
from silva_jax.experiments.settings import TrainConfig
from silva_jax.experiments.training import CHECKPOINT_SECONDS, FitResult, Run, Splits

# The types that JAX raises when a compiled program fails.
_EXECUTION_ERRORS = (RuntimeError, ValueError)


@dataclasses.dataclass(frozen=True)
class TrainingTask:
    """Train a model for each seed, choose its epoch on validation data, and score it on test data.

    Attributes:
        build: Makes a model from a key.
        splits: The data, or a function from a seed to its data.
        checkpoint_dir: Where to keep the models, and to resume from.
        invariant: For `check_silva_family`.
        assess: `(model, splits, key) -> mapping` of `Trial` fields, for what the objective cannot
            measure, such as certificates. Its `metrics` and `checks` are added to the others.
    """

    build: Callable[[PRNGKeyArray], Any]
    splits: Splits | Callable[[int], Splits]
    config: TrainConfig
    objective: Objective | None = None
    checkpoint_dir: str | os.PathLike[str] | None = None
    checkpoint_seconds: float = CHECKPOINT_SECONDS
    invariant: Callable | None = None
    assess: Callable[[Any, Splits, PRNGKeyArray], Mapping[str, Any]] | None = None
    progress: bool = True

    def prepare(self, seeds: Sequence[int], parallel: Parallel | None, chunk: int | None) -> Run:
        splits = [self.splits(seed) if callable(self.splits) else self.splits for seed in seeds]
        if splits[0].test is None:
            raise ValueError("Evidence needs test data: give Splits(train, validation, test).")
        build_keys, keys = zip(*map(seed_keys, seeds), strict=True)
        models = [self.build(key) for key in build_keys]
        return Run(models, keys, splits, self.config, self.objective, None, parallel, chunk)


def seed_keys(seed: int) -> tuple[PRNGKeyArray, PRNGKeyArray]:
    """The keys with which a task builds and trains the model of `seed`."""
    build, train = jax.random.split(jax.random.key(seed))
    return build, train


def train_seeds(
    task: TrainingTask, seeds: Sequence[int], parallel: Parallel | None, chunk: int | None
) -> tuple[list[Trial], dict[str, bool], list[FitResult]]:
    """The trials, the family's checks, and each seed's models and history."""
    with tempfile.TemporaryDirectory() as scratch:
        with measure(len(seeds)) as costs:
            run = task.prepare(seeds, parallel, chunk)
            if jax.process_count() > 1 and task.checkpoint_dir is None:
                raise ValueError("Several hosts need a checkpoint_dir that all of them can reach.")
            checkpoints = run.checkpoints(task.checkpoint_dir or scratch, seeds)
            fits = run.fit(checkpoints, task.progress, task.checkpoint_seconds)
            values, solves = run.test(run.state.best)

        epoch, stored = checkpoints.resume(run.initial)  # type: ignore[misc]
        stored = devices.place(stored, parallel)
        again = (run.advanced(state, epoch - 1, epoch) for state in (run.state, stored))
        resumes = len(set(map(fingerprint_arrays, again))) == 1
        sound = [lane for lane, fit in enumerate(fits) if fit.failure is None]
        models = [fit.model for fit in fits]
        for lane in sound:
            models[lane] = load_model(checkpoints.folder, run.models[lane], seed=seeds[lane])
        reloaded = run.test(run.stack_weights(models))[0]

    trials = []
    for lane, (seed, fit) in enumerate(zip(seeds, fits, strict=True)):
        names = (metric.name for metric in run.trainer.objective.reported)
        outcome = _outcome(fit, Solves(*(x[lane] for x in solves)))
        outcome["metrics"] = {} if fit.failure else dict(zip(names, values[lane], strict=True))
        outcome["checks"] = {
            "reload": np.array_equal(values[lane], reloaded[lane]),
            "resume": resumes,
        }
        if task.assess is not None and not outcome["failure"]:
            key = jax.random.fold_in(seed_keys(seed)[1], 2**31)
            for name, value in task.assess(fit.model, run.splits[lane], key).items():
                outcome[name] = outcome[name] | value if isinstance(value, dict) else value
        trials.append(as_trial(seed, outcome | costs))
    if not sound:
        return trials, {}, fits
    inputs = run.splits[sound[0]].train.sample()
    checks = check_silva_family(fits[sound[0]].model, *inputs, invariant=task.invariant)
    return trials, checks.checks, fits


def _outcome(fit: FitResult, test: Solves) -> dict[str, Any]:
    history, failure = fit.history, fit.failure
    if failure is None and test.failure:
        failure = f"On test data, {describe_failure(int(test.failure), float(test.residual))}"
    backward = history["backward_status"].max()
    return {
        "converged": fit.converged and test.made > 0 and test.status == 0,
        "residual": np.maximum(history["residual"].max(), test.residual),
        "evaluations": test.evaluations,
        "backward_converged": None if np.isnan(backward) else backward == 0,
        "backward_residual": history["backward_residual"].max(),
        "gradient_norm": history["gradient_norm"][fit.best_epoch],
        "best_epoch": fit.best_epoch if fit.best_epoch >= 0 else None,
        "failure": failure,
    }


def map_seeds(
    run: Callable, seeds: Sequence[int], parallel: Parallel | None, chunk: int | None
) -> list[Trial]:
    if parallel is not None and parallel.over != "seeds":
        raise ValueError("A function of the seed can only be spread with Parallel(over='seeds').")
    share, lanes = devices.share(parallel, "seeds"), np.array(seeds, np.int32)
    try:
        with measure(len(seeds)) as costs:
            each = math.ceil(len(seeds) / share)
            chunk = chunk or devices.seeds_at_once(each, devices.working_bytes(run, lanes[0]))
            program = devices.compile_for(
                devices.over_seeds(run, min(chunk, each), share), parallel
            )
            outcomes = jax.device_get(program(devices.place(lanes, parallel)))
    except _EXECUTION_ERRORS:
        # One seed's error ends the whole program, so find out whose it is.
        return call_seeds(lambda seed: run(np.int32(seed)), seeds)
    return [
        as_trial(seed, jax.tree.map(lambda x, lane=lane: x[lane], outcomes), costs)
        for lane, seed in enumerate(seeds)
    ]


def call_seeds(run: Callable, seeds: Sequence[int]) -> list[Trial]:
    trials = []
    for seed in seeds:
        with measure() as costs:
            try:
                outcome = jax.block_until_ready(run(seed))
            except Exception as error:  # Whatever went wrong belongs in the record.
                outcome = {"failure": f"{type(error).__name__}: {error}"}
        trials.append(as_trial(seed, outcome, costs))
    return trials


def as_trial(seed: int, outcome: Any, costs: Mapping[str, Any] | None = None) -> Trial:
    """A trial from what a run returned. A value that cannot be used makes it a failed one."""
    fields = {"seed": seed, **(costs or {})}
    try:
        if not isinstance(outcome, Mapping):
            raise TypeError(f"expected a mapping, got {type(outcome).__name__}")
        outcome = jax.tree.map(_number, dict(outcome))
        if lost := [name for name, value in outcome.get("metrics", {}).items() if value is None]:
            outcome["failure"] = outcome.get("failure") or f"{', '.join(lost)} is not finite."
        return Trial(**outcome | fields)
    except (ValueError, TypeError, AttributeError) as error:
        return Trial(**fields, failure=f"The run's result cannot be recorded: {error}")


def _number(value: Any) -> Any:
    value = np.asarray(value).item() if eqx.is_array(value) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
