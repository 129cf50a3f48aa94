"""What a base install imports, and the error for a missing extra."""

import importlib.metadata
import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import silva_jax as sj
from silva_jax import extras
from silva_jax.cli import main
from silva_jax.data import imaging, molecules
from silva_jax.experiments.tasks.catalog import load_task

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRA_BY_PACKAGE = {
    re.match(r"[\w-]+", requirement)[0].replace("-", "_"): extra
    for extra in ("chemistry", "hdf5", "matting", "tables")
    for requirement in PROJECT["optional-dependencies"][extra]
}
HELIUM = {"numbers": np.int32([2]), "positions": np.zeros((1, 3))}
CORE_LIBRARIES = "jax numpy scipy equinox optimistix lineax jraph optax jaxtyping lazy_loader"
IMPORT_PACKAGE = """
import importlib, json, pkgutil, sys

def import_package(name):
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
        if module.name != "silva_jax.__main__":
            importlib.import_module(module.name)
"""


def run_python(code):
    command = [sys.executable, "-c", IMPORT_PACKAGE + code]
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_solvers_and_families_import_only_the_core_libraries():
    output = run_python(f"""
for name in {CORE_LIBRARIES.split()}:
    importlib.import_module(name)
import scipy.sparse  # It imports numpy.testing and numpy.f2py, which import optional libraries.
before = set(sys.modules)
for name in ("solvers", "graph", "nn", "layers", "families"):
    import_package(f"silva_jax.{{name}}")
print(json.dumps(sorted({{name.partition(".")[0] for name in sys.modules.keys() - before}})))
""")
    imported = set(json.loads(output))
    assert "silva_jax" in imported
    third_party = imported & importlib.metadata.packages_distributions().keys()
    assert third_party <= {"silva_jax", *CORE_LIBRARIES.split()}


def test_every_module_imports_and_checkpoints_load_without_extras():
    output = run_python(f"""
sys.modules.update(dict.fromkeys({list(EXTRA_BY_PACKAGE)}))
import_package("silva_jax")
from silva_jax import *
print(json.dumps(sorted(load_model("tests/stored/version_1/models"))))
""")
    expected = json.loads((ROOT / "tests/stored/version_1/outputs.json").read_text())
    assert json.loads(output) == sorted(expected)


@pytest.fixture
def without_extras(monkeypatch):
    for package in EXTRA_BY_PACKAGE:
        monkeypatch.setitem(sys.modules, package, None)


def test_each_optional_library_names_its_extra_in_pyproject(without_extras):
    reported = {}
    for proxy in vars(extras).values():
        if isinstance(proxy, extras.OptionalModule):
            with pytest.raises(ModuleNotFoundError) as caught:
                _ = proxy.attribute
            reported[caught.value.name] = re.search(r'install "\.\[(\w+)]"', str(caught.value))[1]
    assert reported == EXTRA_BY_PACKAGE


def load_closed_form_matting_task():
    tier = sj.silva_family_experiment_protocol("silva_image_matting_equilibrium").smoke
    options = tier.task_options.model_copy(update={"closed_form": True})
    load_task("matting", tier.model_copy(update={"task_options": options}))


@pytest.mark.parametrize(
    ("extra", "call"),
    [
        ("tables", lambda: sj.load_tabular_dataset("table.csv", "target")),
        ("hdf5", lambda: sj.read_pdebench("darcy.hdf5")),
        ("hdf5", lambda: imaging.read_receive_array(Path())),
        ("chemistry", lambda: molecules.read_ethanol(Path())),
        ("chemistry", lambda: molecules.scf_cycles(HELIUM)),
        ("matting", load_closed_form_matting_task),
    ],
)
def test_call_without_its_extra_names_the_extra(extra, call, without_extras):
    with pytest.raises(ModuleNotFoundError, match=f"Install the {extra} extra"):
        call()


def test_command_without_its_extra_exits_with_status_2(without_extras, tmp_path, capsys):
    assert main(["fit", "iris", "--work-dir", str(tmp_path / "run")]) == 2
    assert 'pip install ".[tables]"' in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_missing_dependency_of_an_installed_library_is_not_reported_as_an_extra(
    tmp_path, monkeypatch
):
    (tmp_path / "installed_library.py").write_text("import absent_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match=r"^No module named 'absent_dependency'$"):
        _ = extras.OptionalModule("installed_library", "tables").attribute
