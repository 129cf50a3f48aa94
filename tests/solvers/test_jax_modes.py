"""A solve works under each of JAX's modes in which a `lax.while_loop` does."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import silva_jax as sj
from tests.oracles import RUNTIME_ERRORS, affine_map, assert_close, exact, problem, solve, tanh_map

PICARD = {"solver": "picard", "backward_solver": "picard"}


def compute_loss(weights, inputs, **options):
    result = solve(weights, inputs, anderson_batch_dims=1, **options)
    return jnp.sin(result.z).sum(), result


@pytest.mark.parametrize(
    "options",
    [{}, {"solver": "broyden", "backward_mode": "implicit_jvp", "backward_solver": "newton"}],
    ids=str,
)
def test_gradient_under_checking_modes(options):
    weights, inputs = problem()
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.debug_nans(True))
        stack.enter_context(jax.numpy_dtype_promotion("strict"))
        stack.enter_context(jax.numpy_rank_promotion("raise"))
        stack.enter_context(jax.checking_leaks())
        gradients, result = jax.grad(compute_loss, (0, 1), has_aux=True)(weights, inputs, **options)
        residuals = result.residuals
    assert_close((result.z, gradients), exact(weights, inputs))
    assert residuals[0] == 1 and np.isnan(residuals[-1])


@pytest.mark.parametrize("division", ["samples", "groups"])
def test_gradient_on_explicit_mesh_from_unsharded_z0(division):
    weights, inputs = problem(batch=4)
    config, options = sj.SolverConfig(anderson_batch_dims=1), {}
    if division == "groups":
        config, options = (
            sj.SolverConfig(**PICARD),
            {"groups": np.array([0, 0, 1, 1]), "num_groups": 2},
        )

    def compute_sharded_loss(inputs):
        z0 = jnp.zeros(inputs.shape)
        return jnp.sin(
            sj.solve_equilibrium(tanh_map, weights, z0, inputs, config, **options).z
        ).sum()

    with jax.set_mesh(jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))):
        gradient = jax.jit(jax.grad(compute_sharded_loss))(jax.device_put(inputs, jax.P("data")))
    assert gradient.sharding.spec[0] == "data"
    assert_close(gradient, exact(weights, inputs)[1][1])


def test_export_with_symbolic_batch_returns_nan_and_status_on_failure():
    weights, inputs = problem(batch=5)

    def predict(inputs):
        result = solve(weights, inputs, anderson_batch_dims=1)
        return result.z, result.status

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 12"), jnp.float32)
    exported = jax.export.export(jax.jit(predict), platforms=("cpu", "cuda", "tpu"))(shape)
    expected = exact(weights, inputs)[0]
    inputs[0, 0] = np.nan
    z, status = exported.call(inputs)
    assert status.tolist() == [sj.Status.NONFINITE] + 4 * [sj.Status.CONVERGED]
    assert np.isnan(z[0]).all()
    assert_close(z[1:], expected[1:])


def test_failed_solve_keeps_status_if_callback_error_is_lost():
    def return_zeros(callback, output, *arguments):
        return jnp.zeros(output.shape, output.dtype)

    with mock.patch("jax.pure_callback", return_zeros):
        result = jax.jit(lambda x: solve(jnp.eye(7), x, affine_map, **PICARD))(jnp.ones(7))
    assert result.status == sj.Status.MAX_ITER and np.isnan(result.z).all()


def test_skipped_branch_under_vmap_raises_with_remedy():
    def solve_if_contractive(rate):
        def find_root():
            return solve(rate * jnp.eye(1), jnp.ones(1), affine_map, **PICARD).z

        return jax.lax.cond(rate < 1, find_root, lambda: jnp.zeros(1))

    with pytest.raises(RUNTIME_ERRORS, match="lax.cond under vmap.*on_failure='ignore'"):
        jax.jit(jax.vmap(solve_if_contractive))(jnp.array([0.5, 1.0])).block_until_ready()


@pytest.mark.parametrize(
    "transform",
    [
        jax.jacfwd,
        lambda f: jax.jit(jax.jacfwd(f)),
        lambda f: lambda x: jax.jvp(jax.jit(f), (x,), (x,)),
    ],
)
def test_forward_mode_error_names_implicit_jvp(transform):
    with pytest.raises(TypeError, match="implicit_jvp"):
        transform(lambda x: solve(jnp.eye(2) / 2, x, affine_map, **PICARD).z)(jnp.ones(2))
