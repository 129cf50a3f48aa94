import jax
import jax.numpy as jnp
import numpy as np
import pytest

import silva_jax as sj
from silva_jax.solvers.staging import mixed_precision, rewrites, stage
from tests.oracles import assert_close, exact, problem, root_and_gradients, solve, tanh_map
from tests.solvers.staging.programs import convolve, sample_normal

MATRIX, KERNEL = sample_normal(256, 256, scale=0.05), sample_normal(16, 16, 3, 3, scale=0.05)
FUNCTIONS = {
    "right_weights": (lambda z: jnp.tanh(z @ MATRIX + 0.1), (32, 256)),
    "left_weights": (lambda z: jnp.tanh(MATRIX @ z + 0.1), (256, 32)),
    "convolution": (lambda z: jnp.tanh(convolve(z, KERNEL) + 0.1), (4, 16, 16, 16)),
}


@pytest.fixture(autouse=True)
def enable_mixed_precision(set_platform):
    set_platform("cpu", has_bfloat16=True)


@pytest.fixture(params=["cpu", "gpu", "tpu"])
def select_small_products(request, set_platform, monkeypatch):
    set_platform(request.param, has_bfloat16=True)
    monkeypatch.setattr(mixed_precision, "MIN_ACCELERATOR_MULTIPLICATIONS", 0)


@pytest.mark.usefixtures("select_small_products")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_approximation_error_is_proportional_to_distance_from_anchor(name):
    function, shape = FUNCTIONS[name]
    z, direction = sample_normal(*shape), sample_normal(*shape, seed=1)

    @jax.jit
    def evaluate_near_anchor(z, nearby_z):
        value, approximate = stage(function, z)[0].with_offset(z).reduce_precision(z)(z)
        return value - z, approximate(nearby_z) - z

    with jax.default_matmul_precision("highest"):
        for distance in (1.0, 1e-3):
            value, approximation = evaluate_near_anchor(z, z + distance * direction)
            expected = function(z + distance * direction)
            assert_close(value, function(z), 1e-6)
            relative_error = np.linalg.norm(approximation - expected) / np.linalg.norm(
                expected - value
            )
            assert 5e-4 < relative_error < 1e-2

    lowered = evaluate_near_anchor.trace(z, z).lower(lowering_platforms=("cuda", "tpu"))
    products = [
        x for x in lowered.as_text().splitlines() if "dot_general" in x or "convolution(" in x
    ]
    assert any("xbf16>) ->" in line and line.endswith("xf32>") for line in products)


@pytest.mark.usefixtures("select_small_products")
def test_weights_are_converted_outside_the_anchor():
    function, shape = FUNCTIONS["right_weights"]
    z = sample_normal(*shape)
    anchor = stage(function, z)[0].reduce_precision(z)
    jaxpr = jax.make_jaxpr(lambda z: anchor(z)[1](2 * z))(z)
    conversions = [x for x in jaxpr.eqns if x.primitive.name == "convert_element_type"]
    assert [equation.outvars[0].aval.shape for equation in conversions] == [shape]


@pytest.mark.parametrize(
    ("platform", "size", "is_selected"),
    [
        (("cpu", True), 256, True),
        (("cpu", True), 32, False),
        (("cpu", False), 256, False),
        (("gpu", True), 256, False),
        (("gpu", True), 8192, True),
        (("gpu", False), 8192, False),
        (("tpu", True), 8192, True),
    ],
)
def test_selection_depends_on_platform_and_size(platform, size, is_selected, set_platform):
    set_platform(*platform)

    def check_selection(z, weights):
        assert (stage(lambda z: z @ weights, z)[0].reduce_precision(z) is not None) == is_selected
        assert stage(lambda z: z @ z, z)[0].reduce_precision(z) is None

    jax.eval_shape(check_selection, *[jax.ShapeDtypeStruct((size, size), "float32")] * 2)


def test_exact_value_at_zero_keeps_derivatives_and_nan_weights():
    z = jnp.zeros((32, 256))

    @jax.jit
    def compute_value_and_tangent(weights):
        anchor = stage(lambda z: z @ weights, z)[0].reduce_precision(z)
        return jax.jvp(lambda z: anchor(z)[0], (z,), (z + 1,))

    value, tangent = compute_value_and_tangent(MATRIX)
    assert not value.any()
    assert_close(tangent, np.ones(z.shape) @ MATRIX, 1e-3)
    value, _ = compute_value_and_tangent(jnp.asarray(MATRIX).at[3, 5].set(jnp.nan))
    np.testing.assert_array_equal(np.isnan(value).all(0), np.arange(256) == 5)


def test_solve_keeps_full_accuracy():
    K, u = problem(256, 32)
    assert "bf16" in jax.jit(solve).lower(K, u).as_text()
    result, gradients = root_and_gradients(K, u)
    assert_close((result.z, gradients), exact(K, u), 2e-5)


@pytest.mark.parametrize(("precision", "is_accurate"), [(None, True), ("default", False)])
def test_exact_products_avoid_tf32(precision, is_accurate, monkeypatch):
    """Emulate a GPU, on which a float32 product rounds its operands unless it asks otherwise."""
    highest = (jax.lax.Precision.HIGHEST,) * 2

    def uses_tf32(equation):
        is_float32 = all(x.aval.dtype == jnp.float32 for x in equation.invars)
        is_product = equation.primitive.name == "dot_general" and is_float32
        return is_product and equation.params["precision"] != highest

    def multiply_in_tf32(equation, inputs):
        operands = [jax.lax.reduce_precision(x, 8, 10) for x in inputs]
        return [equation.primitive.bind(*operands, **equation.params | {"precision": highest})]

    rewrite = rewrites.Rewrite(lambda platform: True, uses_tf32, multiply_in_tf32)
    monkeypatch.setitem(rewrites.REWRITES, "tf32", rewrite)
    K, u = problem(256, 33)

    def compute_loss(K):
        config = sj.SolverConfig(max_iter=30, backward_max_iter=30, on_failure="ignore")
        result = sj.solve_equilibrium(tanh_map, K, 0 * u, u, config, contraction=0.8)
        return jnp.sin(result.z).sum(), result.z

    with jax.default_matmul_precision(precision):
        gradient, z = jax.jit(jax.grad(compute_loss, has_aux=True))(K)
    root, (expected, _) = exact(K, u)
    errors = [
        np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in ((z, root), (gradient, expected))
    ]
    assert (max(errors) < 2e-5) == is_accurate


def test_solve_keeps_full_accuracy_with_convolutions():
    def transition(kernel, z, u):
        return jnp.tanh(0.2 * convolve(z, kernel) + u)

    u = sample_normal(4, 16, 16, 16)
    find_root = jax.jit(lambda u: solve(KERNEL, u, transition).z)
    assert "bf16" in find_root.lower(u).as_text()
    with jax.default_matmul_precision("highest"):
        expected = jax.lax.fori_loop(0, 20, lambda _, z: transition(KERNEL, z, u), u)
    assert_close(find_root(u), expected, 2e-5)


def test_solve_converges_where_products_cancel():
    K, u = problem(256, 32, norm=0.5)
    large = 1000 * problem(256, seed=1)[0]
    result = sj.solve_equilibrium(
        lambda Ks, z, u: jnp.tanh(z @ Ks[0] - z @ Ks[1] + u),
        (K + large, large),
        0 * u,
        u,
        sj.SolverConfig(tol=1e-3),
    )
    assert_close(result.z, exact(K, u)[0], 2e-3)
