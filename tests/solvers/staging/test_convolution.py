import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from silva_jax.solvers.staging import call_with_rewrites
from silva_jax.solvers.staging.convolution import prepare_convolution
from tests.oracles import assert_close, solve
from tests.solvers.staging.programs import sample_normal


@pytest.mark.parametrize("seed", range(40))
def test_expanded_convolution_equals_the_primitive(seed):
    rng = np.random.default_rng(seed)
    rank, group_count = 1 + seed % 3, int(rng.choice([1, 1, 3]))
    in_channels, out_channels = rng.choice([1, 1, 2, 5], 2)

    def sample_per_axis(low, high):
        return tuple(rng.integers(low, high + 1, rank).tolist())

    window = (90,) if seed == 0 else sample_per_axis(1, 3)
    spatial_shape = np.add(window, sample_per_axis(4, 95 if seed == 0 else 6))
    specs = [tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)]
    image, kernel = (
        rng.normal(size=shape).astype("float32").transpose(np.argsort(spec))
        for shape, spec in [
            ((2, group_count * in_channels, *spatial_shape), specs[0]),
            ((group_count * out_channels, in_channels, *window), specs[1]),
        ]
    )
    jaxpr = jax.make_jaxpr(
        lambda image, kernel: lax.conv_general_dilated(
            image,
            kernel,
            sample_per_axis(1, 2),
            list(zip(sample_per_axis(-1, 2), sample_per_axis(0, 2), strict=True)),
            sample_per_axis(1, 2),
            sample_per_axis(1, 1 + (seed > 0)),
            lax.ConvDimensionNumbers(*specs),
            group_count,
            precision="highest",
        )
    )(image, kernel)
    params = jaxpr.eqns[0].params
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        actual = jax.jit(lambda x, kernel: prepare_convolution(kernel, params)(x))(image, kernel)
    assert_close(actual, lax.conv_general_dilated_p.bind(image, kernel, **params), 1e-5)


@pytest.mark.parametrize("group_count", [1, 6])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_convolution_is_rounded_once(dtype, group_count):
    image = sample_normal(2, 6, 12, 12).astype(dtype)
    kernel = sample_normal(6, 6 // group_count, 5, 5).astype(dtype)

    def convolve(x):
        weights = kernel.astype(x.dtype)
        return lax.conv_general_dilated(x, weights, (1, 1), "SAME", feature_group_count=group_count)

    def apply_with_transpose(function, x):
        output, pull_back = jax.vjp(function, x)
        return output, pull_back(x)[0]

    actual = jax.jit(lambda x: apply_with_transpose(lambda x: call_with_rewrites(convolve, x), x))(
        image
    )
    expected = apply_with_transpose(convolve, image.astype("float32"))
    epsilon = float(jnp.finfo(dtype).eps)
    assert actual[0].dtype == dtype
    assert_close(actual[0], expected[0], 0.3 * epsilon)
    assert_close(actual[1], expected[1], 2 * epsilon)


@pytest.mark.parametrize(
    ("image_shape", "kernel_shape", "dtype", "options"),
    [
        ((2, 6, 5), (6, 6, 3), "complex64", {}),
        ((2, 6, 5), (6, 6, 3), "int8", {"preferred_element_type": "int32"}),
        ((4, 6, 5), (6, 6, 3), "float32", {"batch_group_count": 2}),
        ((0, 6, 5), (6, 6, 3), "float32", {}),
        ((2, 6, 2), (6, 6, 3), "float32", {}),
        ((2, 2), (2, 2), "float32", {}),
    ],
)
def test_unusual_convolutions_are_unchanged(image_shape, kernel_shape, dtype, options):
    image, kernel = (sample_normal(*x, scale=30).astype(dtype) for x in (image_shape, kernel_shape))

    def convolve(x):
        return lax.conv_general_dilated(x, kernel, (1,) * (x.ndim - 2), "VALID", **options)

    actual, expected = jax.jit(lambda x: call_with_rewrites(convolve, x))(image), convolve(image)
    assert actual.dtype == expected.dtype
    assert_close(actual, expected)


def make_block(key):
    keys = jax.random.split(key, 2)
    layers = [
        eqx.nn.Conv2d(4, 8, 3, stride=2, padding=1, key=keys[0]),
        eqx.nn.Lambda(jax.nn.relu),
        eqx.nn.GroupNorm(2, 8),
        eqx.nn.ConvTranspose2d(8, 4, 2, stride=2, key=keys[1]),
    ]
    return eqx.nn.Sequential(layers)


def apply_batched(layer, z, u):
    return jnp.tanh(0.2 * jax.vmap(layer)(z) + u)


def apply_unbatched(layer, z, u):
    return jnp.tanh(0.2 * layer(z) + u)


def apply_nested(layer, z, u):
    hidden = lax.fori_loop(0, 2, lambda _, y: jax.vmap(layer)(y), z)
    return jnp.tanh(0.2 * jax.checkpoint(jax.vmap(layer))(hidden) + u)


@pytest.mark.parametrize(
    ("transition", "use_block", "options"),
    [
        (apply_batched, False, {"anderson_batch_dims": 1}),
        (apply_batched, True, {"solver": "picard", "backward_solver": "picard"}),
        (
            apply_batched,
            False,
            {"solver": "picard", "backward_mode": "unrolled", "max_iter": 15, "tol": 1e-6},
        ),
        (apply_unbatched, False, {"solver": "newton", "backward_solver": "gmres"}),
        (apply_nested, False, {"solver": "picard", "backward_solver": "picard"}),
    ],
)
def test_solver_expands_convolutions_in_forward_and_backward_pass(transition, use_block, options):
    key = jax.random.key(0)
    layer = make_block(key) if use_block else eqx.nn.Conv2d(4, 4, 3, padding=1, key=key)
    u = jax.random.normal(key, (4, 6, 8) if transition is apply_unbatched else (2, 4, 6, 8))

    def differentiate_root(find_root):
        return eqx.filter_jit(eqx.filter_value_and_grad(lambda x: jnp.sin(find_root(x)).sum()))

    actual = differentiate_root(lambda layer: solve(layer, u, transition, **options).z)
    expected = differentiate_root(
        lambda layer: lax.fori_loop(0, 25, lambda _, z: transition(layer, z, u), 0 * u)
    )
    assert_close(actual(layer), expected(layer), 3e-4)
    assert "stablehlo.convolution" not in actual.lower(layer).as_text()
