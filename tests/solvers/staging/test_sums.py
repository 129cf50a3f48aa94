import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from silva_jax.solvers.staging import call_with_rewrites, stage
from tests.oracles import assert_close
from tests.solvers.staging.programs import list_primitives, sample_normal


@pytest.mark.parametrize("axes", [(0,), (2,), (0, 2), (3,), (4,), ()])
def test_short_sums_are_expanded(axes):
    z = sample_normal(2, 300, 7, 5, 1)
    transition = stage(lambda z: lax.reduce_sum(z, axes), z)[0].apply_rewrites(z)
    assert "reduce_sum" not in list_primitives(transition)
    assert_close(transition(z), np.sum(z, axes))


@pytest.mark.parametrize("term_count", [3, 8])
def test_non_finite_terms_affect_only_their_own_sums(term_count):
    x = np.ones((256, term_count), "float32")
    x[0, 0], x[1, :2], x[2, 1] = np.inf, (np.inf, -np.inf), np.nan
    actual = call_with_rewrites(lambda x: x.sum(1), x)
    np.testing.assert_array_equal(actual, [np.inf, np.nan, np.nan, *[term_count] * 253])


@pytest.mark.parametrize("term_count", [3, 8])
@pytest.mark.parametrize("value", [1.0, np.int8(100), np.complex64(1j), jnp.bfloat16(1)])
def test_expanded_sum_keeps_its_type(value, term_count):
    def sum_rows(x):
        return lax.reduce_sum(x, (1,))

    x = jnp.full((256, term_count), value)
    actual = call_with_rewrites(sum_rows, x)
    assert jax.typeof(actual) == jax.typeof(sum_rows(x))
    np.testing.assert_array_equal(actual, sum_rows(x))
