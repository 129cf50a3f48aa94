"""The record of an experiment, and the ladder of what it may claim."""

import os
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pydantic

from silva_jax.data.receipt import DataReceipt
from silva_jax.experiments.records import fingerprint, read_json, write_json

FORMAT_VERSION = 1

# Each level, with the checks that it adds to those of the levels before it.
LADDER = {
    "contract-verified": ("shape", "invariant", "conditioning"),
    "compact-verified": ("residual", "gradient", "reference", "deterministic", "serialization"),
    "subset-verified": ("reload", "resume"),
    "source-scale-reproduced": (),
}
UNVERIFIED = "unverified"


class Record(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    pass


class Trial(Record, frozen=True):
    """One seed. `None` stands for what was not measured, or was not finite.

    Seeds that ran as one program share its time equally, and each report its peak memory.

    Attributes:
        residual: The worst of any forward solve; likewise `backward_residual`.
        evaluations: Calls of the transition in a forward pass.
        checks: Verdicts that concern this seed alone.
        failure: Why the trial failed, if it did.
    """

    seed: int
    metrics: dict[str, float | None] = {}
    converged: bool = False
    residual: float | None = None
    evaluations: float | None = None
    backward_converged: bool | None = None
    backward_residual: float | None = None
    gradient_norm: float | None = None
    best_epoch: int | None = None
    checks: dict[str, bool] = {}
    run_seconds: float | None = None
    compile_seconds: float | None = None
    peak_memory_bytes: int | None = None
    failure: str | None = None


class Summary(Record, frozen=True):
    """A metric over seeds.

    Attributes:
        values: One per seed, and `None` where the trial failed. The rest describe the others.
        std: The sample standard deviation, which needs two values.
        interval: The 95% percentile bootstrap interval of the mean, drawn with seed 0.
    """

    values: tuple[float | None, ...]
    mean: float | None = None
    std: float | None = None
    interval: tuple[float, float] | None = None

    @classmethod
    def of(cls, values: Sequence[float | None], bootstrap_samples: int = 1000) -> Self:
        known = [value for value in values if value is not None]
        if not known:
            return cls(values=tuple(values))
        means = np.random.default_rng(0).choice(known, (bootstrap_samples, len(known))).mean(1)
        return cls(
            values=tuple(values),
            mean=statistics.fmean(known),
            std=statistics.stdev(known) if len(known) > 1 else None,
            interval=(float(np.percentile(means, 2.5)), float(np.percentile(means, 97.5))),
        )


def trial_values(trials: Sequence[Trial]) -> dict[str, tuple[float | None, ...]]:
    names = dict.fromkeys(name for trial in trials for name in trial.metrics)
    return {
        name: tuple(None if trial.failure else trial.metrics.get(name) for trial in trials)
        for name in names
    }


class SILVAEvidenceReport(Record, frozen=True):
    """What was run and what it gave. `evidence_level` is a claim until `validate()` is empty.

    Attributes:
        seeds: The seeds that were declared.
        checks: Verdicts that concern the family, such as those of `check_silva_family`.
        checkpoints: Where the trained models are kept.
    """

    format_version: Literal[1] = 1
    family: str
    dataset: str
    evidence_level: str
    seeds: tuple[int, ...]
    metrics: dict[str, Summary]
    baselines: dict[str, Summary] = {}
    trials: tuple[Trial, ...]
    checks: dict[str, bool] = {}
    deviations: tuple[str, ...] = ()
    configuration: dict[str, Any] = {}
    configuration_fingerprint: str
    data_receipt: DataReceipt | None = None
    data_fingerprint: str | None = None
    checkpoints: str | None = None
    environment: dict[str, str] = {}

    def validate(self) -> tuple[str, ...]:  # type: ignore[override]
        """All that stands between this record and the level that it claims."""
        if self.evidence_level not in LADDER:
            return (f"Unknown level {self.evidence_level!r}. The levels are {', '.join(LADDER)}.",)
        rung = list(LADDER).index(self.evidence_level)
        required = [name for names in list(LADDER.values())[: rung + 1] for name in names]
        rules = (
            self._record_problems,
            self._metric_problems,
            self._data_problems,
            self._scale_problems,
        )
        problems = [problem for rule in rules[: rung + 1] for problem in rule()]
        return *problems, *filter(None, map(self._check_problem, required))

    def earned_level(self) -> str:
        """The highest level that validates, up to the one claimed; otherwise `"unverified"`."""
        levels = list(LADDER)
        levels = (
            levels[: levels.index(self.evidence_level) + 1] if self.evidence_level in LADDER else []
        )
        claims = (self.model_copy(update={"evidence_level": level}) for level in reversed(levels))
        return next((claim.evidence_level for claim in claims if not claim.validate()), UNVERIFIED)

    def write_json(self, path: str | os.PathLike[str]) -> None:
        write_json(path, self)

    @classmethod
    def read_json(cls, path: str | os.PathLike[str]) -> Self:
        return cls.model_validate(read_json(Path(path), FORMAT_VERSION))

    def _check_problem(self, name: str) -> str | None:
        verdicts = [trial.checks.get(name) for trial in self.trials]
        if False in (self.checks.get(name), *verdicts):
            return f"The {name} check failed."
        if name not in self.checks and (None in verdicts or not verdicts):
            return f"The {name} check was not run."
        return None

    def _record_problems(self) -> Iterator[str]:
        if not self.trials:
            yield "There are no trials."
        if tuple(t.seed for t in self.trials) != self.seeds or len(set(self.seeds)) < len(
            self.seeds
        ):
            yield f"There must be one trial for each of the declared seeds, {list(self.seeds)}."
        for trial in self.trials:
            if trial.failure is not None:
                yield f"Seed {trial.seed} failed: {trial.failure}"
            elif not trial.converged or trial.residual is None or trial.backward_converged is False:
                yield f"Seed {trial.seed} does not show converged solves with a finite residual."
        if self.configuration_fingerprint != fingerprint(self.configuration):
            yield "The configuration does not match its fingerprint."
        if self.data_receipt and self.data_fingerprint != fingerprint(self.data_receipt):
            yield "The data receipt does not match its fingerprint."

    def _metric_problems(self) -> Iterator[str]:
        values = trial_values(self.trials)
        if not values:
            yield "There are no metrics."
        for name in values | self.metrics:
            summary, expected = self.metrics.get(name), Summary.of(values.get(name, ()), 1)
            if summary is None or (summary.values, summary.mean) != (
                expected.values,
                expected.mean,
            ):
                yield f"The summary of {name} does not match the trials."
            elif None in summary.values:
                yield f"Some seeds have no value of {name}."

    def _data_problems(self) -> Iterator[str]:
        if self.data_receipt is None:
            yield "There is no data receipt."
        elif self.data_receipt.synthetic:
            yield "The data is synthetic."
        if not self.configuration:
            yield "The configuration is not recorded."
        if not all(trial.run_seconds and trial.peak_memory_bytes for trial in self.trials):
            yield "Time and peak memory were not measured for every seed."

    def _scale_problems(self) -> Iterator[str]:
        if self.deviations:
            yield f"Deviations make this an extension: {' '.join(self.deviations)}"
        if self.data_receipt is not None and not self.data_receipt.complete:
            yield "Only part of the data was used."
        if len(self.seeds) < 2:
            yield "A spread over seeds needs two or more."
        if any(trial.backward_residual is None for trial in self.trials):
            yield "There is no backward diagnostic for every seed."
        if self.checkpoints is None:
            yield "No checkpoints are archived."
