"""An experiment as seven stages that can be stopped and taken up again."""

import contextlib
import dataclasses
import json
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from silva_jax.experiments.records import claim_folder, differences, plain, read_json, write_json

FORMAT_VERSION = 1


@dataclasses.dataclass
class PipelineContext:
    """What each hook is given, and what the pipeline returns.

    Attributes:
        artifacts: What each earlier stage returned.
        stage_records: Each finished stage's `seconds`, and whether it was `restored` from disk.
    """

    config: Any
    work_dir: Path
    artifacts: dict[str, Any] = dataclasses.field(default_factory=dict)
    stage_records: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)


Hook = Callable[[PipelineContext], Any] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class SILVAExperimentHooks:
    """The stages, in the order that they run. Any may be left out."""

    download: Hook = None
    preprocess: Hook = None
    train: Hook = None
    resume: Hook = None
    evaluate: Hook = None
    sweep: Hook = None
    report: Hook = None


STAGES = tuple(field.name for field in dataclasses.fields(SILVAExperimentHooks))


def run_silva_experiment_pipeline(
    config: Any,
    hooks: SILVAExperimentHooks,
    work_dir: str | os.PathLike[str],
    stages: Sequence[str] = STAGES,
) -> PipelineContext:
    """Run the chosen stages in order, recording each in `work_dir/pipeline.json`.

    A second call with the same `config` skips every stage that finished and returned JSON data or
    a path. A stage that returned anything else, such as a model, runs again if a later one still
    has to, so it should keep a checkpoint of its own.
    """
    if unknown := [stage for stage in stages if stage not in STAGES]:
        raise ValueError(f"Unknown stages {unknown}. The stages are {', '.join(STAGES)}.")
    context, path = PipelineContext(config, Path(work_dir)), Path(work_dir) / "pipeline.json"
    record = {"format_version": FORMAT_VERSION, "config": plain(config), "stages": {}}
    with claim_folder(context.work_dir, "pipeline"):
        if path.exists():
            stored = read_json(path, FORMAT_VERSION)
            if change := next(differences(stored["config"], record["config"], "config"), None):
                raise ValueError(f"{work_dir} holds another experiment: {change}.")
            record = stored
        write_json(path, record)
        done = record["stages"]
        wanted = [stage for stage in STAGES if stage in stages and getattr(hooks, stage)]
        last = max((STAGES.index(stage) for stage in wanted if stage not in done), default=-1)
        for index, stage in enumerate(STAGES):
            kept = done.get(stage)
            is_needed = kept is not None and not {"value", "path"} & set(kept) and index < last
            if (stage in wanted and kept is None) or (is_needed and getattr(hooks, stage)):
                began = time.perf_counter()
                context.artifacts[stage] = getattr(hooks, stage)(context)
                seconds = time.perf_counter() - began
                done[stage] = {"seconds": seconds, **_storable(context.artifacts[stage])}
                context.stage_records[stage] = {"seconds": seconds, "restored": False}
                write_json(path, record)
            elif kept is not None:
                context.stage_records[stage] = {"seconds": kept["seconds"], "restored": True}
                if "value" in kept or "path" in kept:
                    context.artifacts[stage] = (
                        Path(kept["path"]) if "path" in kept else kept["value"]
                    )
    return context


def _storable(artifact: Any) -> dict[str, Any]:
    """The artifact, if it would come back from JSON as it is."""
    if isinstance(artifact, Path):
        return {"path": str(artifact.absolute())}
    with contextlib.suppress(TypeError, ValueError):
        if (value := json.loads(json.dumps(artifact, allow_nan=False))) == artifact:
            return {"value": value}
    return {}
