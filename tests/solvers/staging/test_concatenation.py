import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from silva_jax.solvers.staging import stage
from tests.oracles import assert_close
from tests.solvers.staging.programs import list_primitives, sample_normal


@pytest.mark.parametrize("order", ["zx", "xz", "xzx", "zzx", "xzxz", "zxz"])
@pytest.mark.parametrize("kind", ["linear", "convolution", "linear_on_other_axis"])
def test_invariant_term_of_a_concatenation_is_hoisted(kind, order):
    key, channel_count = jax.random.key(0), sum({"z": 2, "x": 3}[c] for c in order)
    z, x = sample_normal(4, 2, 5), sample_normal(4, 3, 5, seed=1)
    layer = {
        "linear": lambda: jax.vmap(eqx.nn.Linear(channel_count, 2, key=key), 1, 1),
        "convolution": lambda: eqx.nn.Conv1d(channel_count, 2, 3, padding=1, key=key),
        "linear_on_other_axis": lambda: lambda y: jax.vmap(eqx.nn.Linear(5, 5, key=key))(y)[:2],
    }[kind]()

    def apply_layer(z, x):
        return jax.vmap(layer)(jnp.concatenate([{"z": z, "x": x}[c] for c in order], 1))

    def compute_value_and_gradients(f):
        return jax.jit(jax.value_and_grad(lambda *xs: jnp.sin(f(*xs)).sum(), (0, 1)))(z, x)

    actual = compute_value_and_gradients(lambda z, x: stage(lambda z: apply_layer(z, x), z)[0](z))
    assert_close(actual, compute_value_and_gradients(apply_layer))
    if kind != "linear_on_other_axis" and order.count("z") == 1:
        assert "concatenate" not in list_primitives(stage(lambda z: apply_layer(z, x), z)[0])


@pytest.mark.parametrize(
    ("z", "x", "dtype", "output_dtype"),
    [
        (6e4, -6e4, "float16", "float16"),
        (256, 1, "bfloat16", "float32"),
        (np.inf, 1, "float32", "float32"),
        (np.inf, -np.inf, "float32", "float32"),
        (1, np.nan, "float32", "float32"),
        (1j, 2, "complex64", "complex64"),
    ],
)
def test_split_preserves_range_precision_and_non_finite_values(z, x, dtype, output_dtype):
    z, x, weights = jnp.full(2, z, dtype), jnp.full(2, x, dtype), jnp.ones((4, 2), dtype)

    def multiply_concatenation(z):
        return jnp.dot(jnp.concatenate([z, x]), weights, preferred_element_type=output_dtype)

    actual = stage(multiply_concatenation, z)[0](z)
    np.testing.assert_array_equal(actual, multiply_concatenation(z), strict=True)
