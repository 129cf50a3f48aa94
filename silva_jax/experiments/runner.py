"""`silva-jax run`: from a family's name to a folder that holds its evidence."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from silva_jax.data.datasets import Dataset
from silva_jax.experiments.evidence import check_seeds, run_silva_evidence
from silva_jax.experiments.models import model_builder
from silva_jax.experiments.page import summary_lines, write_page
from silva_jax.experiments.protocols import Protocol, Tier
from silva_jax.experiments.records import claim_folder, differences, plain, read_json, write_json
from silva_jax.experiments.report import FORMAT_VERSION, UNVERIFIED, SILVAEvidenceReport, Summary
from silva_jax.experiments.tasks.catalog import load_task
from silva_jax.experiments.tasks.task import Task
from silva_jax.experiments.training import FitResult
from silva_jax.experiments.trials import TrainingTask
from silva_jax.layers.explicit import ExplicitNetwork

_STARTED = ".started"


def run_protocol(
    protocol: Protocol,
    tier_name: str,
    folder: Path,
    dataset: str | None = None,
    seeds: Sequence[int] | None = None,
    hook: str | None = None,
    plan_only: bool = False,
) -> bool:
    """Write the plan, run it, and write the result. Returns whether no trial failed."""
    tier = protocol.tier(tier_name).on(dataset)
    tier = tier.model_copy(update={"seeds": check_seeds(tier.seeds if seeds is None else seeds)})
    function = None if hook is None else _import_hook(hook)
    run_input = describe_run(protocol.family, protocol.model, tier) | {"tier": tier_name}

    with claim_folder(folder, "run"):
        check_folder(folder, run_input | {"hook": hook})
        write_json(folder / "protocol.json", protocol)
        write_json(folder / "run_input.json", run_input | {"hook": hook})
        template = {key: run_input[key] for key in ("format_version", "family", "dataset", "seeds")}
        template |= {"evidence_level": "planned", "metrics": {}, "baselines": {}, "trials": []}
        write_json(folder / "result_record_template.json", template)
        if plan_only:
            print(f"Planned in {folder}. Run again without --plan-only to carry it out.")
            return True
        if function is None:
            data, task = load_task(protocol.task, tier)
            report, fits = train(run_input, tier, data, task, folder)
            return finish(report, tier, folder, fits, task)
        (folder / _STARTED).touch()
        outcome = function(run_input, folder)
        if isinstance(outcome, SILVAEvidenceReport):
            return finish(outcome, tier, folder)
        _store_unverified(outcome, folder)
        return True


def describe_run(family: str, model: str, tier: Tier) -> dict[str, Any]:
    run_input = {"format_version": FORMAT_VERSION, "family": family, "model": tier.model or model}
    return plain(run_input | tier.model_dump(exclude={"other_datasets", "model"}))


def has_started(folder: Path) -> bool:
    """Until something has been run in a folder, it may be planned afresh."""
    return (folder / _STARTED).exists()


def check_folder(folder: Path, run_input: dict[str, Any]) -> None:
    if (folder / "result.json").exists():
        raise FileExistsError(f"{folder} holds a finished run. Choose another --work-dir.")
    if has_started(folder):
        stored = read_json(folder / "run_input.json", FORMAT_VERSION)
        # An option that a record lacks was at its default.
        tier = Tier.model_validate({k: v for k, v in stored.items() if k in Tier.model_fields})
        stored |= describe_run(stored["family"], stored["model"], tier)
        if change := next(differences(stored, run_input), None):
            raise ValueError(
                f"{folder} holds an unfinished run with other settings: {change}. Repeat its "
                "command to resume it, or choose another --work-dir."
            )


def _import_hook(hook: str) -> Callable:
    module, _, name = hook.partition(":")
    if not module or not name:
        raise ValueError(f"--hook takes module:function, got {hook!r}.")
    sys.path.insert(0, "")  # As `python -m` does, so that a file in this folder is found.
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"Cannot load the hook {hook}: {error}.") from error


def train(
    run_input: dict[str, Any], tier: Tier, data: Dataset, task: Task, folder: Path
) -> tuple[SILVAEvidenceReport, list[FitResult]]:
    """The report with its baselines, and each seed's fit."""
    build = model_builder(run_input["model"], tier.model_options, task)
    receipt, deviations, samples = data.receipt, tier.deviations, tier.task_options.samples
    if receipt is not None and samples is not None:
        receipt = receipt.model_copy(update={"complete": False})
        deviations += (f"Trained on at most {samples} examples.",)
    (folder / _STARTED).touch()
    fits: list[FitResult] = []
    report = run_silva_evidence(
        run_input["family"],
        tier.dataset,
        TrainingTask(
            build,
            task.splits,
            tier.runtime_options,
            task.objective,
            folder / "checkpoint",
            assess=task.assess,
        ),
        tier.seeds,
        evidence_level=tier.evidence_level,
        configuration=run_input,
        data_receipt=receipt,
        deviations=deviations,
        on_fit=fits.extend,
    )
    scores = [task.baselines(seed, fit.model) for seed, fit in zip(tier.seeds, fits, strict=True)]
    baselines = {name: Summary.of([score[name] for score in scores]) for name in scores[0]}
    if tier.explicit is not None:
        name = f"explicit network of depth {tier.explicit.steps}"
        baselines[name] = Summary.of(_explicit_scores(run_input["model"], tier, task))
    return report.model_copy(update={"baselines": baselines, "checkpoints": "checkpoint"}), fits


def _explicit_scores(model: str, tier: Tier, task: Task) -> list[float]:
    assert tier.explicit is not None
    steps = tier.explicit.steps
    build = model_builder(model, tier.model_options | tier.explicit.model_options, task)
    config = tier.runtime_options.model_copy(update={"jacobian_penalty": 0.0})
    training = TrainingTask(
        lambda key: ExplicitNetwork(build(key), steps), task.splits, config, task.objective
    )
    run = training.prepare(tier.seeds, None, None)
    fits = run.fit(None, training.progress, training.checkpoint_seconds)
    if task.scores is not None:
        return [task.scores(fit.model)[task.objective.reported[0].name] for fit in fits]
    return run.test(run.state.best)[0][:, 0].tolist()


def finish(
    report: SILVAEvidenceReport,
    tier: Tier,
    folder: Path,
    fits: Sequence[FitResult] = (),
    task: Task | None = None,
    notes: Sequence[str] = (),
) -> bool:
    """Store the report under the level that it has earned, which is never above its claim."""
    misses = list(_missed_bounds(report, tier))
    if misses and report.evidence_level == "source-scale-reproduced":
        report = report.model_copy(update={"deviations": (*report.deviations, *misses)})
    problems = [f"not {report.evidence_level}: {problem}" for problem in report.validate()] + misses
    report = report.model_copy(update={"evidence_level": report.earned_level()})
    figure, pictures, headline = None, [], task.objective.reported[0].name if task else ""
    if task is not None and fits[0].failure is None:
        model, splits = fits[0].model, task.splits(tier.seeds[0])
        figure = functools.partial(_draw, task.figure, model, splits)
        pictures = task.pictures(model) if task.pictures else []
    write_page(folder, report, [*problems, *notes], fits, figure, pictures, headline)
    report.write_json(folder / "result.json")
    print(*summary_lines(report, problems), f"See {folder / 'report.html'}", sep="\n")
    return all(trial.failure is None for trial in report.trials)


def _draw(figure: Callable, model: Any, splits: Any, axes: Any) -> None:
    figure(axes, model, splits)


def _missed_bounds(report: SILVAEvidenceReport, tier: Tier) -> Iterator[str]:
    for name, bounds in tier.acceptance.items():
        mean = report.metrics[name].mean if name in report.metrics else None
        if mean is None or not bounds.holds(mean):
            yield f"{name} misses the protocol's bound, {bounds.model_dump(exclude_none=True)}."


def _store_unverified(outcome: Any, folder: Path) -> None:
    if not isinstance(outcome, Mapping):
        raise ValueError(
            f"A hook must return a mapping or a SILVAEvidenceReport, got {type(outcome).__name__}."
        )
    result = {"metrics": {}, "baselines": {}, "trials": [], **outcome}
    if "evidence_level" in outcome:
        result["claimed_level"] = outcome["evidence_level"]
    result |= {"format_version": FORMAT_VERSION, "evidence_level": UNVERIFIED}
    write_json(folder / "result.json", result)
    print(
        f"Wrote {folder / 'result.json'} as {UNVERIFIED}: only a SILVAEvidenceReport earns a level."
    )
