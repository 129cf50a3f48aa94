"""`run_silva_evidence`: run every seed, and record all that a reader needs to judge the claim."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from silva_jax.data.receipt import DataReceipt
from silva_jax.experiments.devices import Parallel
from silva_jax.experiments.records import fingerprint, plain
from silva_jax.experiments.report import SILVAEvidenceReport, Summary, trial_values
from silva_jax.experiments.resources import environment
from silva_jax.experiments.training import FitResult
from silva_jax.experiments.trials import TrainingTask, call_seeds, map_seeds, train_seeds


def run_silva_evidence(
    family: str,
    dataset: str,
    run: TrainingTask | Callable[[Any], Mapping[str, Any]],
    seeds: Iterable[int] = (0, 1, 2),
    *,
    evidence_level: str = "compact-verified",
    configuration: Any = None,
    data_receipt: DataReceipt | Mapping[str, Any] | None = None,
    deviations: Sequence[str] = (),
    checks: Mapping[str, bool] | None = None,
    checkpoints: str | None = None,
    bootstrap_samples: int = 1000,
    parallel: Parallel | None = None,
    chunk: int | None = None,
    on_fit: Callable[[list[FitResult]], None] | None = None,
) -> SILVAEvidenceReport:
    """Run `run` for every seed. A seed that fails stays in the record and harms no other.

    Args:
        run: A `TrainingTask`, which also runs every check; or a function from a seed to a mapping
            of `Trial` fields, at least `metrics`, `residual` and `converged`. A task or a jitted
            function runs its seeds under `vmap`, and a plain function one by one.
        evidence_level: The claim, which `report.validate()` tests.
        configuration: JSON data, a dataclass or a pydantic model.
        checks: Verdicts from elsewhere, such as `check_silva_family(...).checks`.
        checkpoints: Where a function has archived its models.
        chunk: The seeds to run at once. By default, as many as memory favours.
        on_fit: Receives a task's models and histories.
    """
    seeds = check_seeds(seeds)
    if isinstance(deviations, str) or bootstrap_samples < 1 or (chunk is not None and chunk < 1):
        raise ValueError("deviations must be a list, and bootstrap_samples and chunk 1 or more.")
    configuration = plain({} if configuration is None else configuration)
    receipt = None if data_receipt is None else DataReceipt.model_validate(data_receipt)
    if isinstance(run, TrainingTask):
        configuration = configuration or {"training": plain(run.config)}
        checkpoints = None if run.checkpoint_dir is None else str(run.checkpoint_dir)
    elif on_fit is not None:
        raise ValueError("Only a TrainingTask would call on_fit.")
    # Built first, so that a bad argument is refused before any work is done.
    report = SILVAEvidenceReport(
        family=family,
        dataset=dataset,
        evidence_level=evidence_level,
        seeds=seeds,
        metrics={},
        trials=(),
        checks=dict(checks or {}),
        deviations=tuple(deviations),
        configuration=configuration,
        configuration_fingerprint=fingerprint(configuration),
        data_receipt=receipt,
        data_fingerprint=None if receipt is None else fingerprint(receipt),
        checkpoints=checkpoints,
        environment=environment(),
    )

    found: dict[str, bool] = {}
    if isinstance(run, TrainingTask):
        trials, found, fits = train_seeds(run, seeds, parallel, chunk)
        if on_fit is not None:
            on_fit(fits)
    elif hasattr(run, "lower"):
        trials = map_seeds(run, seeds, parallel, chunk)
    elif parallel is not None or chunk is not None:
        raise ValueError(
            "A plain function runs one seed at a time; jit it to use parallel or chunk."
        )
    else:
        trials = call_seeds(run, seeds)
    metrics = {
        k: Summary.of(values, bootstrap_samples) for k, values in trial_values(trials).items()
    }
    verdicts = report.checks | {k: ok and report.checks.get(k, True) for k, ok in found.items()}
    return report.model_copy(
        update={"trials": tuple(trials), "metrics": metrics, "checks": verdicts}
    )


def check_seeds(seeds: Iterable[int]) -> tuple[int, ...]:
    seeds = tuple(map(operator.index, seeds))
    if not seeds or len(set(seeds)) < len(seeds) or not all(0 <= seed < 2**31 for seed in seeds):
        raise ValueError(f"Give one or more distinct seeds from 0 to 2^31 - 1; got {list(seeds)}.")
    return seeds
