"""`silva-jax fit` and `silva-jax predict`."""

import re
import shutil
import sys
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from silva_jax.data.tables.dataset import load_tabular_dataset
from silva_jax.data.tables.model import TableModel
from silva_jax.experiments import runner
from silva_jax.experiments.checkpoints import load_model, save_model
from silva_jax.experiments.protocols import Resources, Tier
from silva_jax.experiments.records import claim_folder, write_json
from silva_jax.experiments.settings import TrainConfig
from silva_jax.experiments.tasks.table import table_task

_NEIGHBOURS = 8
# With no global term, a row's prediction does not depend on the rows predicted with it.
_MODEL = {"hidden_dims": 32, "global_term": "none", "head_hidden_dims": [64], "contraction": 0.7}


def fit_table(source: str, folder: Path, epochs: int, seed: int, **reading: Any) -> bool:
    """Train, score on held-out rows beside a linear model, and save `folder/model`."""
    training = TrainConfig(
        epochs=epochs,
        optimizer="adamw",
        learning_rate=0.02,
        weight_decay=0.05,
        schedule="cosine",
        clip_norm=1,
    )
    data = load_tabular_dataset(source, **reading, k=_NEIGHBOURS, seed=seed)
    assert data.receipt is not None
    tier = Tier(
        evidence_level="subset-verified",
        dataset=data.receipt.source,
        seeds=(seed,),
        model_options=_MODEL,
        runtime_options=training,
        resources=Resources(hardware="any"),
    )
    run_input = runner.describe_run("table", "SILVAGraphNetwork", tier)
    run_input |= {"target": data.encoder.target.name, "data": data.receipt.checksum}
    with claim_folder(folder, "run"):
        runner.check_folder(folder, run_input)
        if (folder / "model").exists() and not runner.has_started(folder):
            raise FileExistsError(f"{folder / 'model'} exists. Choose another --work-dir.")
        write_json(folder / "run_input.json", run_input)
        print(f"{data.task} of {data.encoder.target.name!r}", *data.notes, sep="\n  ")
        task = table_task(data)
        report, fits = runner.train(run_input, tier, data, task, folder)
        if fits[0].failure is None:
            # Left by this same run, if it was stopped just here.
            shutil.rmtree(folder / "model", ignore_errors=True)
            anchors = jnp.asarray(data.x[data.anchors])
            save_model(
                folder / "model", TableModel(fits[0].model, data.encoder, anchors, _NEIGHBOURS)
            )
        return runner.finish(report, tier, folder, fits, task, data.notes)


def predict_table(folder: Path, source: str, output: Path | None, **reading: Any) -> None:
    """Write predictions as CSV, to a new file or to standard output."""
    model = load_model(folder)
    if not isinstance(model, TableModel):
        raise ValueError(f"{folder} holds no model from `silva-jax fit`.")
    predictions = model.predict(source, **reading)
    predictions["prediction"] = predictions["prediction"].map(_inert)
    predictions.to_csv(output or sys.stdout, mode="x" if output else "w", float_format="%.9g")


def _inert(value: Any) -> Any:
    """Keep a spreadsheet from running a class's name as a formula."""
    is_formula = isinstance(value, str) and re.match(r"[=+\-@]", value)
    return f"'{value}" if is_formula and not re.fullmatch(r"-[\d.]+", value) else value
