"""The solver benchmark's reference, workloads, tuning and report. No test asserts on a time."""

import json
import math

import jax
import numpy as np
import pytest

from benchmarks import report, trained
from benchmarks.__main__ import list_jobs, main, make_parser
from benchmarks.accuracy import Reference, compute_reference
from benchmarks.models import Classifier, RandomDense, Transformer
from benchmarks.steps import Step
from benchmarks.tuning import (
    TOLERANCES,
    Trial,
    find_loosest_tolerance,
    make_accurate_step,
    tune_peer,
)
from benchmarks.workloads import ACCELERATOR_ONLY, HELD_OUT, WORKLOADS, make_dense

UNIT_REFERENCE = Reference(np.ones(1), {"K": np.ones(1)}, 1.0, 1.0)


def make_step_with_error(error):
    return Step(lambda: (np.ones(1), {"K": np.ones(1) + error}, 0.0))


def test_reference_matches_finite_differences():
    workload = make_dense(3, 4)
    reference, x, target = compute_reference(workload), *workload.batch.values()

    def solve(K, U):
        z = np.zeros((3, 4))
        for _ in range(300):
            z = np.tanh(z @ K + x @ U)
        return z

    params = {name: array.astype(float) for name, array in workload.params.items()}
    np.testing.assert_allclose(reference.root, solve(**params), atol=1e-8)
    direction = np.random.default_rng(0).normal(size=(4, 4))
    for name, array in params.items():
        upper, lower = (
            ((solve(**params | {name: array + h * direction}) - target) ** 2).sum() / 2
            for h in (1e-5, -1e-5)
        )
        derivative = np.vdot(reference.gradients[name], direction)
        assert derivative == pytest.approx((upper - lower) / 2e-5, rel=1e-6)


def test_non_finite_gradient_is_not_accurate():
    assert make_accurate_step(lambda _: make_step_with_error(np.nan), UNIT_REFERENCE, 1e-5) is None


def test_stored_tolerance_is_tightened_until_accurate():
    assert make_accurate_step(make_step_with_error, UNIT_REFERENCE, 1.5e-4)[1] == 0.75e-4


@pytest.mark.parametrize("amplification", [0.01, 0.3, 7, 900])
def test_search_finds_loosest_accurate_tolerance(amplification):
    trials = []

    def evaluate(tol):
        trials.append(Trial(tol, amplification * tol, 1.0))
        return trials[-1]

    expected = max(tol for tol in TOLERANCES if amplification * tol <= 1e-4)
    assert find_loosest_tolerance(evaluate).tol == expected
    assert len(trials) <= 5


@pytest.mark.parametrize("error", [1e-3, math.nan])
def test_search_returns_none_if_no_tolerance_is_accurate(error):
    assert find_loosest_tolerance(lambda tol: Trial(tol, error, 1.0)) is None


def test_tuning_timeout_applies_only_after_an_accurate_method():
    def raise_error(tol):
        raise RuntimeError("singular matrix")

    factories = {"first": raise_error, "second": make_step_with_error, "third": raise_error}
    settings = tune_peer(factories, UNIT_REFERENCE, timeout=-1)
    assert settings == {"candidates": {"second": 1e-7 * 2**9}, "untried": ["third"]}


def test_samples_without_stable_root_are_replaced():
    # z = tanh(x - 3 z) has a stable root for x = 9 and a 2-cycle for x = 0.1.
    params = {"K": np.float32([[-3]]), "U": np.float32([[1]])}
    batches = ({"x": np.float32([[0.1], [x]])} for x in (9, 0.1, 10))
    batch = trained.select_stable_batch(RandomDense(), params, lambda: next(batches))
    assert batch["x"].tolist() == [[9], [10]]
    with pytest.raises(RuntimeError, match="converges on only 0 of 10 samples"):
        trained.select_stable_batch(RandomDense(), params, lambda: {"x": np.float32([[0.1]])})


def test_training_fits_separable_classes():
    random = np.random.default_rng(0)
    x = random.normal(size=(32, 4)).astype(np.float32)
    batch = {"x": x, "target": np.int32(x[:, 0] > 0)}
    shapes = {"K": (4, 4), "U": (4, 4), "bias": (4,), "readout": (4, 2)}
    params = {k: 0.1 * random.standard_normal(shape, np.float32) for k, shape in shapes.items()}
    params = trained.train_model(Classifier(), params, lambda: batch, 0.05, 100)
    z = np.zeros((32, 4))
    for _ in range(100):
        z = np.tanh(z @ params["K"] + x @ params["U"] + params["bias"])
    assert ((z @ params["readout"]).argmax(1) == batch["target"]).all()


def test_cache_makes_each_size_once(tmp_path, monkeypatch):
    monkeypatch.setattr(trained.pooch, "os_cache", lambda name: tmp_path / name)
    widths = []

    @trained.cache_workload(lambda width: RandomDense())
    def make_workload(width):
        widths.append(width)
        workload = make_dense(2, width)
        return workload.params, workload.batch

    first, _, second = make_workload(3), make_workload(4), make_workload(3)
    assert widths == [3, 4]
    np.testing.assert_array_equal(second.params["K"], make_dense(2, 3).params["K"])
    assert set(first.batch) == {"x", "target"}


def test_transformer_is_causal_and_per_sample():
    random = np.random.default_rng(0)
    shapes = {"qkv": (64, 192), "projection": (64, 64), "expand": (64, 8), "contract": (8, 64)}
    params = {k: 0.1 * random.standard_normal(shape, np.float32) for k, shape in shapes.items()}
    z, context = random.standard_normal((2, 2, 4, 64), np.float32)
    transition = jax.jit(Transformer().transition)
    before = np.asarray(transition(params, z, context))
    perturbed = z.copy()
    perturbed[0, 2] *= 2
    has_changed = (np.asarray(transition(params, perturbed, context)) != before).any(-1)
    assert has_changed.tolist() == [[False, False, True, True], [False] * 4]


def test_accelerator_rows_are_listed_only_on_accelerators():
    options = make_parser().parse_args(["--only", "solver:"])
    cpu, gpu = (list_jobs(options, backend).keys() for backend in ("cpu", "gpu"))
    assert gpu - cpu == {f"solver: {name}" for name in ACCELERATOR_ONLY}
    assert len(gpu) == len(WORKLOADS) and len(HELD_OUT) >= len(cpu) / 3


def test_solver_row_reports_costs_and_speed_up_over_peers_only(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    flags = ["--peers", "--default-only", "--single-process", "--out", str(tmp_path)]
    assert main(["--only", "solver: small", *flags]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    (row,) = results["rows"].values()
    assert row["error"] <= 1e-4 and row["lower bound ms"] > 0
    assert row["forward evaluations"] > 3 and row["backward evaluations"] > 3
    assert row["entries"]["step"]["compile s"] > 0 and row["entries"]["step"]["memory states"] > 1
    assert "| small 32x64 |" in (tmp_path / "results.md").read_text()

    row["ms"] = {"step": 2, "no config": 1, "loosest tolerance": 1, "jaxopt": 6, "banax": 8}
    summary = "\n".join(report.summarize_rows(results["rows"]))
    assert "geometric mean speed-up 3.00" in summary and "loosest tolerance: 6.00" in summary
