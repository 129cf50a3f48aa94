"""Files that a release wrote must open in every later one. Never regenerate them."""

import json
from pathlib import Path

import jax
import numpy as np

import silva_jax as sj
from tests.oracles import assert_close

FOLDER = Path(__file__).parents[1] / "stored/version_1"
X = np.float32([[4, 0.1], [5, -0.1]])
INPUTS = {"image": X.reshape(2, 1, 2, 1), "recurrent": X[None]}


@jax.jit
def outputs(models):
    return {name: jax.tree.leaves(model(INPUTS.get(name, X)))[0] for name, model in models.items()}


def test_stored_models_give_the_outputs_that_they_gave():
    expected = json.loads((FOLDER / "outputs.json").read_text())
    found = outputs(sj.load_model(FOLDER / "models"))
    assert_close(found, {name: np.array(output) for name, output in expected.items()}, 1e-3)


def test_a_stored_result_still_validates():
    report = sj.SILVAEvidenceReport.read_json(FOLDER / "result.json")
    assert (report.evidence_level, report.validate()) == ("compact-verified", ())
