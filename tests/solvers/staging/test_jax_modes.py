"""Staging works in every mode in which a loop over the unstaged function does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from silva_jax.solvers.staging import call_with_rewrites, stage
from tests.oracles import assert_close
from tests.solvers.staging.programs import (
    apply_staged,
    apply_staged_transpose,
    convolve,
    list_primitives,
    sample_normal,
)

Z, X = sample_normal(2, 16, 24, 24), sample_normal(2, 16, 24, 24, seed=1)
KERNEL = sample_normal(16, 32, 3, 3, scale=0.05)


def apply_block(z, x):
    hidden = jax.nn.softplus(convolve(jnp.concatenate([z, x], 1), KERNEL))
    return hidden - hidden.mean(1, keepdims=True) + jnp.where(x > 0, jnp.log(x), 0.0)


def apply_entry_points(z, x):
    def function(z):
        return apply_block(z, x)

    anchor = stage(function, z)[0].reduce_precision(z)
    approximation = function(z) if anchor is None else anchor(z)[1](z)
    outputs = (f(function, z) for f in (apply_staged, call_with_rewrites, apply_staged_transpose))
    return approximation, *outputs


@pytest.fixture(autouse=True)
def enable_mixed_precision(set_platform):
    set_platform("cpu", has_bfloat16=True)


@pytest.fixture(scope="module")
def expected():
    output, pull_back = jax.vjp(jax.jit(lambda z: apply_block(z, X)), Z)
    return output, output, output, pull_back(Z)[0]


def test_strict_promotion_and_leak_checking(expected):
    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.checking_leaks(),
    ):
        actual = jax.jit(lambda *xs: apply_entry_points(*xs))(Z, X)
    assert_close(actual, expected)


def test_debug_nans_accepts_masked_intermediate_values(expected):
    with jax.debug_nans(), jax.debug_infs():
        assert_close(jax.jit(lambda *xs: apply_entry_points(*xs))(Z, X), expected)
        x = jnp.array([-1.0, 0.0, 1.0])
        function = jax.jit(lambda z: z + jnp.where(x > 0, jnp.log(x), 0.0))
        for apply in (apply_staged, call_with_rewrites):
            np.testing.assert_array_equal(apply(function, x), x)
        with pytest.raises(FloatingPointError, match="sqrt"):
            call_with_rewrites(jnp.sqrt, x)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("spec", [jax.P("batch"), jax.P()], ids=["sharded", "replicated"])
def test_explicit_sharding_is_preserved(spec, expected):
    with jax.set_mesh(jax.make_mesh((2,), ("batch",), devices=jax.devices()[:2])):
        z, x = jax.device_put((Z, X), spec)
        actual = jax.jit(lambda *xs: apply_entry_points(*xs))(z, x)
        assert all(jax.typeof(output) == jax.typeof(z) for output in actual)
    assert_close(actual, expected)


def test_inner_jit_with_an_output_sharding_is_not_inlined():
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], ("batch",)), jax.P("batch"))
    transition, _ = stage(jax.jit(jnp.sin, out_shardings=sharding), Z)
    assert list_primitives(transition) == ["jit"]
    assert_close(transition(Z), np.sin(Z))


def test_export_with_symbolic_batch_size(expected):
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 16, 24, 24"), "float32")
    exported = jax.export.export(jax.jit(lambda *xs: apply_entry_points(*xs)))(shape, shape)
    assert_close(exported.call(Z, X), expected)
