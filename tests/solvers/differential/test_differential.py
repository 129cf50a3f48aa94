"""The default solver against float64 oracles, on generated maps."""

import functools

import numpy as np
import pytest

from tests.solvers.differential import oracle
from tests.solvers.differential.comparison import compare_with_reference
from tests.solvers.differential.problems import MAPS_PER_CLASS, PROBLEM_CLASSES, generate_batch

MAX_EXCLUDED_PER_CLASS = 7


@functools.cache
def generate_batch_with_reference(name):
    batch = generate_batch(name)
    return batch, oracle.compute_reference(batch)


@pytest.mark.parametrize("dtype", oracle.TOLERANCES)
@pytest.mark.parametrize("name", PROBLEM_CLASSES)
def test_default_solver_matches_float64_oracle(name, dtype):
    batch, reference = generate_batch_with_reference(name)
    comparison = compare_with_reference(batch, reference, dtype)

    violations = {
        requirement: [(index, batch.variants[index]) for index in np.flatnonzero(mask).tolist()]
        for requirement, mask in comparison.violations.items()
        if mask.any()
    }
    assert violations == {}
    # The requirements are conditional, so check that they applied to enough maps.
    assert np.sum(reference.is_on_separatrix | comparison.is_on_kink) <= MAX_EXCLUDED_PER_CLASS
    if batch.problem_class.has_root:
        assert np.mean(comparison.result.converged & comparison.probe.converged) >= 0.5


def test_suite_has_at_least_1000_maps_after_exclusions():
    assert len(PROBLEM_CLASSES) * (MAPS_PER_CLASS - MAX_EXCLUDED_PER_CLASS) >= 1000


def test_oracle_matches_closed_form_for_linear_maps():
    batch, reference = generate_batch_with_reference("non_normal")
    matrix, bias = batch.parameters["matrix"], batch.parameters["bias"]
    inverse = np.linalg.inv(np.eye(bias.shape[-1]) - matrix)
    root, adjoint = np.matvec(inverse, bias), np.vecmat(batch.loss_weights[0], inverse)
    matrix_gradient = (adjoint[:, :, None] * root[:, None]).reshape(len(root), -1)

    np.testing.assert_allclose(reference.limit, root, rtol=1e-8)
    np.testing.assert_allclose(
        oracle.compute_gradient(batch, root), np.hstack([matrix_gradient, adjoint]), rtol=1e-8
    )
