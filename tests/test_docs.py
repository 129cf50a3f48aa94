"""Run the manual's snippets, page by page, and the examples."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from silva_jax.cli import main
from silva_jax.experiments.protocols import protocol_files

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


@pytest.mark.filterwarnings("ignore::silva_jax.ConvergenceWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_snippets_run_and_its_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {"__name__": page.stem}
    for link in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / link).exists()
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(compile(code, page, "exec"), names)
        for command in re.findall(r"silva-jax (.*)", code) if language == "sh" else ():
            # `pytest -m protocols` runs the smoke tiers, and the others would take minutes.
            assert main(shlex.split(command) + ["--plan-only"] * command.startswith("run")) == 0


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("custom_layers", "state (10, 14)"),
        ("stacked_architecture", "broyden"),
        ("own_family", "compact-verified"),
        ("inside_flax", "loss 0.0"),
        ("mend_a_solve", "converged: True"),
        ("physics_loss", "sine: 0.00"),
        ("from_silva_networks", "same outputs: True"),
    ],
)
@pytest.mark.filterwarnings("ignore::silva_jax.ConvergenceWarning")
def test_an_example_runs(name, expected, capsys):
    runpy.run_path(str(ROOT / f"examples/{name}.py"))
    assert expected in capsys.readouterr().out


def test_every_family_has_a_page_with_its_figure():
    for family in protocol_files():
        assert f"(../figures/{family}.png)" in (ROOT / f"docs/families/{family}.md").read_text()


def test_the_cora_example_learns(data_dir):
    """In a process of its own, as it is far slower without the compiler's optimisations."""
    script = (
        "import runpy, sys; (trial,) = runpy.run_path(sys.argv.pop(1))['report'].trials; "
        "assert trial.converged and trial.metrics['accuracy'] > 0.82"
    )
    command = [sys.executable, "-c", script, ROOT / "examples/cora.py", "--seeds", "1"]
    optimised = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "XLA_FLAGS": ""}
    subprocess.run(command, env=optimised, check=True)
