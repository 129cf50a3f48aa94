"""The benchmark command runs and reports. No test asserts on a time."""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.cases import CASES
from silva_jax.experiments.protocols import protocol_files


def test_family_rows_write_results_table_and_chart(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "--only", "compact_deq", "--out", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert [row["input"] for row in rows.values()] == [[8, 64], [80, 64]]
    for row in rows.values():
        assert {"plain", "forward", "step", "seeds"} <= set(row["ms"])
        assert row["evaluations"] > 10 and not row["recompiles"]
    assert "| compact_deq | 80 x 64 |" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "results.png").stat().st_size


def test_cases_match_protocol_families():
    assert {name.partition(",")[0] for name in CASES} == set(protocol_files())
