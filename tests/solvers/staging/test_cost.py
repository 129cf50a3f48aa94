import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from silva_jax.solvers.staging import stage
from silva_jax.solvers.staging.cost import estimate_flops
from tests.solvers.staging.programs import convolve, sample_normal

WEIGHT = sample_normal(16, 16)
PRODUCT_FLOPS = 2 * 4 * 16 * 16


def multiply(z):
    return z @ WEIGHT


def count_flops(function, *shape):
    return estimate_flops(stage(function, sample_normal(*shape))[0])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (multiply, PRODUCT_FLOPS),
        (lambda z: z @ (WEIGHT @ jnp.tanh(WEIGHT)), PRODUCT_FLOPS),
        (jax.checkpoint(multiply), PRODUCT_FLOPS),
        (lambda z: lax.scan(lambda z, _: (multiply(z), ()), z, length=3)[0], 3 * PRODUCT_FLOPS),
        (lambda z: z - z.sum(1, keepdims=True), 2 * 4 * 16),
        (lambda z: lax.fft(z.astype("complex64"), "FFT", (16,)), 4 * 16 + 4 * 5 * 16 * 4),
    ],
)
def test_flops_of_known_programs(function, expected):
    assert count_flops(function, 4, 16) == expected


def test_convolution_flops():
    kernel = sample_normal(6, 6, 3, 3)
    assert count_flops(lambda z: convolve(z, kernel), 2, 6, 8, 8) == 2 * (2 * 6 * 64) * (6 * 9)


def test_cond_counts_its_most_expensive_branch():
    flops = count_flops(lambda z: lax.cond(z[0, 0] > 0, multiply, multiply, z), 4, 16)
    assert PRODUCT_FLOPS <= flops < 1.1 * PRODUCT_FLOPS


@pytest.mark.parametrize(
    "function",
    [jnp.tanh, lambda z: z[np.array([2, 0, 3, 1])], lambda z: z.at[np.array([2, 0])].add(z[:2])],
)
def test_transcendental_and_indexed_operations_cost_more_than_additions(function):
    assert count_flops(function, 4, 16) >= 5 * count_flops(lambda z: z + z, 4, 16)


def test_symbolic_shapes_have_no_estimate():
    estimates = []
    jax.eval_shape(
        lambda z: estimates.append(estimate_flops(stage(multiply, z)[0])),
        jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 16"), "float32"),
    )
    assert estimates == [None]
