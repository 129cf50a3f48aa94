import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest

import silva_jax as sj
from silva_jax.cli import main
from silva_jax.experiments.protocols import Explicit, protocol_files
from silva_jax.experiments.records import claim_folder
from silva_jax.experiments.runner import _explicit_scores
from silva_jax.experiments.tasks.catalog import load_task

GRAPH = protocol_files()["silva_graph"].read_text()


def run(folder, *arguments, family="silva_graph"):
    return main(["run", str(family), "--work-dir", str(folder), *arguments])


def read(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("epochs = 150", "epohcs = 150", "smoke.runtime_options.epohcs: unknown key"),
        ("epochs = 150", "epochs = 0", "smoke.runtime_options.epochs"),
        ("[full]", "[ful]", "full: missing key"),
        ("acceptance = { accuracy = { at_least = 0.71 } }", "seds = [1]", "citeseer.seds"),
        ('"compact-verified"', '"verified"', "smoke.evidence_level"),
        ("[full]", "[full]\ntask_options = { samples = 9 }", "all of its data"),
        ("hidden_dims = 32,", "hidden_dims = 32, dropuot = 0.1,", "dropuot"),
        ("[full]", "[full", "not valid TOML"),
    ],
)
def test_a_typo_in_a_protocol_names_the_key(tmp_path, capsys, old, new, message):
    (path := tmp_path / "own.toml").write_text(GRAPH.replace(old, new, 1))
    assert run(tmp_path / "run", family=path) == 2
    assert message in capsys.readouterr().err


def test_a_run_earns_its_level_and_is_never_overwritten(tmp_path, capsys):
    assert run(tmp_path, "--plan-only") == 0
    assert read(tmp_path / "result_record_template.json")["evidence_level"] == "planned"
    assert not (tmp_path / "result.json").exists()

    assert run(tmp_path, "--dataset", "Communities", "--seeds", "4,7") == 0
    result = read(tmp_path / "result.json")
    assert result["evidence_level"] == "compact-verified"
    assert sj.SILVAEvidenceReport.read_json(tmp_path / "result.json").validate() == ()
    assert (
        result["metrics"]["accuracy"]["mean"] > result["baselines"]["logistic regression"]["mean"]
    )
    assert "report.png" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "report.png").stat().st_size > 10_000
    data = sj.load_dataset("communities")
    predicted = sj.load_model(tmp_path, seed=7)(data.x, data.edge_index).argmax(1)
    accuracy = np.mean((predicted == data.y)[data.test])
    assert accuracy == pytest.approx(result["trials"][1]["metrics"]["accuracy"])

    assert run(tmp_path, "--plan-only") == 2 and "finished run" in capsys.readouterr().err
    (tmp_path / "result.json").unlink()
    assert run(tmp_path) == 2 and "dataset was 'communities'" in capsys.readouterr().err
    # An earlier release's record lacks the options that have been added since.
    older = read(tmp_path / "run_input.json")
    del older["explicit"], older["task_options"]["patch"]
    (tmp_path / "run_input.json").write_text(json.dumps(older))
    assert run(tmp_path, "--dataset", "communities", "--seeds", "4,7") == 0
    assert read(tmp_path / "result.json")["metrics"] == result["metrics"]


def test_a_data_set_may_go_by_a_second_name(tmp_path):
    plan = "--tier", "workstation", "--dataset", "brain_ct", "--plan-only"
    assert run(tmp_path, *plan, family="silva_inverse_imaging_equilibrium") == 0
    planned = read(tmp_path / "run_input.json")
    assert (planned["dataset"], planned["task_options"]["operator"]) == ("brain_mri", "radon")


def test_an_explicit_baseline_on_patches_is_scored_on_whole_test_images():
    protocol, scored = sj.silva_family_experiment_protocol("silva_inverse_imaging_equilibrium"), []
    settings = {"explicit": Explicit(steps=1), "runtime_options": sj.TrainConfig(epochs=1)}
    tier = protocol.smoke.model_copy(update=settings)
    _, task = load_task(protocol.task, tier)
    watched = dataclasses.replace(
        task, scores=lambda model: scored.append(model) or task.scores(model)
    )
    assert _explicit_scores(protocol.model, tier, watched) == [task.scores(*scored)["psnr"]]


def boastful_hook(run_input, work_dir):
    return {"evidence_level": "source-scale-reproduced", "seen": run_input["tier"], "x": np.nan}


def unconverged_hook(run_input, work_dir):
    return sj.run_silva_evidence(
        "<script>", "data", lambda seed: {"metrics": {"a": 1}}, evidence_level="subset-verified"
    )


def broken_hook(run_input, work_dir):
    raise ValueError("the user's own")


def test_a_hook_cannot_award_itself_a_level(tmp_path):
    assert run(tmp_path / "a", "--tier", "full", "--hook", f"{__name__}:boastful_hook") == 0
    result = read(tmp_path / "a/result.json")
    assert (result["evidence_level"], result["seen"], result["x"]) == ("unverified", "full", None)
    assert run(tmp_path / "b", "--hook", f"{__name__}:unconverged_hook") == 0
    assert read(tmp_path / "b/result.json")["evidence_level"] == "unverified"
    assert "<script>" not in (tmp_path / "b/report.html").read_text()
    with pytest.raises(ValueError, match="the user's own"):
        run(tmp_path / "c", "--hook", f"{__name__}:broken_hook")


@pytest.mark.parametrize(
    ("arguments", "family", "message"),
    [
        ([], "silva_grpah", "Did you mean silva_graph?"),
        (["--tier", "full"], "silva_graph", "Get the 12,000-molecule ZINC"),
        (["--dataset", "coar"], "silva_graph", "Choose one of"),
        (["--seeds", "1,1"], "silva_graph", "distinct seeds"),
        (["--hook", "nowhere:f"], "silva_graph", "Cannot load the hook"),
    ],
)
def test_mistakes_get_a_message(tmp_path, capsys, arguments, family, message):
    assert run(tmp_path, *arguments, family=family) == 2
    assert message in capsys.readouterr().err


def test_two_runs_cannot_share_a_folder(tmp_path, capsys):
    with claim_folder(tmp_path, "run"):
        assert run(tmp_path) == 2
    assert "Another process" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("from silva_jax.cli import main; main(['list'])", "jax"),
        ("from silva_jax import SILVALayer", "flax matplotlib sklearn orbax silva_jax.data"),
    ],
)
def test_imports_stay_light(code, absent):
    script = f"{code}; import sys; assert not set({absent.split()}) & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_a_pipeline_resumes_where_it_stopped(tmp_path):
    calls = []

    def hook(name, value):
        def run(context):
            calls.append(name)
            if name == "evaluate" and calls.count(name) == 1:
                raise KeyboardInterrupt
            return value(context.artifacts)

        return run

    hooks = sj.SILVAExperimentHooks(
        report=hook("report", lambda artifacts: artifacts["evaluate"]),
        download=hook("download", lambda artifacts: tmp_path),
        preprocess=hook("preprocess", lambda artifacts: np.arange(3)),
        train=hook("train", lambda artifacts: {"slope": 2}),
        evaluate=hook("evaluate", lambda a: a["train"]["slope"] * int(a["preprocess"].sum())),
    )
    with pytest.raises(KeyboardInterrupt):
        sj.run_silva_experiment_pipeline({"rate": 1}, hooks, tmp_path)
    for _ in range(2):
        result = sj.run_silva_experiment_pipeline({"rate": 1}, hooks, tmp_path)
        assert (result.artifacts["report"], result.artifacts["download"]) == (6, tmp_path)
    assert " ".join(calls) == "download preprocess train evaluate preprocess evaluate report"
    with pytest.raises(ValueError, match="config.rate was 1 and is now 2"):
        sj.run_silva_experiment_pipeline({"rate": 2}, hooks, tmp_path)
    with pytest.raises(ValueError, match="Unknown stages"):
        sj.run_silva_experiment_pipeline({"rate": 1}, hooks, tmp_path, ["trian"])
