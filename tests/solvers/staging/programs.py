"""Seeded random transitions, and the staging pipeline as a solver applies it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from silva_jax.solvers.staging import stage


def sample_normal(*shape, seed=0, scale=1.0):
    return np.random.default_rng(seed).normal(0, scale, shape).astype("float32")


def convolve(image, kernel):
    return lax.conv(image, kernel, (1,) * (image.ndim - 2), "SAME")


def list_primitives(transition):
    return [equation.primitive.name for equation in transition.program.equations]


def apply_staged(function, z):
    transition, z, restore = stage(function, z)[0].optimize_layout(z, 1)
    return restore(transition.apply_rewrites(z)(z))


def apply_staged_transpose(function, z):
    """`J' z`, where `J` is the Jacobian of `function` at `z`."""
    transition, z, restore = stage(function, z)[0].optimize_layout(z, 1)
    return restore(transition.jacobian_transpose(z).apply_rewrites(z)(z))


def make_ramp(x):
    """Weights that differ between all elements, so that any permutation of `x` is detected."""
    return jnp.linspace(0.5, 1.5, x.size).reshape(x.shape)


# Elementwise functions whose derivative rules depend on the order of the elements.
ramp_jvp = jax.custom_jvp(jnp.tanh)
ramp_jvp.defjvps(lambda tangent, _, x: tangent * make_ramp(x))

ramp_vjp = jax.custom_vjp(jnp.sin)
ramp_vjp.defvjp(lambda x: (jnp.sin(x), x), lambda x, cotangent: (cotangent * make_ramp(x),))

# The rule is elementwise, but the rule of a function in it is not: this affects second derivatives.
nested_ramp_jvp = jax.custom_jvp(jnp.sin)
nested_ramp_jvp.defjvps(lambda tangent, _, x: tangent * ramp_jvp(x))


def make_layer(kind, rng, shape):
    """A function of `(weights, z, x)` that preserves the shape of `z`, and its weights."""
    channel_count, rank = shape[1], len(shape) - 2

    def sample_kernel(out_channels, in_channels, window=None):
        window = window or rng.integers(1, 4 if rank < 3 else 3, rank)
        scale = (in_channels * np.prod(window)) ** -0.5
        return rng.normal(0, scale, (out_channels, in_channels, *window)).astype("float32")

    match kind:
        case "convolution":
            group_count = int(rng.choice([1, 1, 2, channel_count]))
            dilation = rng.integers(1, 3, rank).tolist()
            options = {"rhs_dilation": dilation, "feature_group_count": group_count}
            return (
                lambda w, z, x: lax.conv_general_dilated(z, w, (1,) * rank, "SAME", **options),
                sample_kernel(channel_count, channel_count // group_count),
            )
        case "bottleneck":
            width, strides = int(rng.choice([1, 3, 8])), (2,) * rank

            def apply_bottleneck(w, z, x):
                hidden = jax.nn.relu(lax.conv(z, w[0], strides, "SAME"))
                padding = [(1, 1)] * rank
                return lax.conv_general_dilated(hidden, w[1], (1,) * rank, padding, strides)

            return apply_bottleneck, (
                sample_kernel(width, channel_count),
                sample_kernel(channel_count, width, (2,) * rank),
            )
        case "concatenation":
            order = rng.choice(["zx", "xz", "xzx", "zzx"])
            return (
                lambda w, z, x: convolve(jnp.hstack([{"z": z, "x": x}[c] for c in order]), w),
                sample_kernel(channel_count, len(order) * channel_count),
            )
        case "product":
            return (
                lambda w, z, x: jnp.concatenate([x, z], -1) @ w,
                rng.normal(0, 0.3, (2 * shape[-1], shape[-1])).astype("float32"),
            )
        case "reshape":
            return lambda w, z, x: jnp.sin(z.reshape(2, -1) * w).reshape(shape), np.float32(0.7)
        case "permutation":
            return lambda w, z, x: z.reshape(shape[::-1]).T + jnp.flip(x, 1) * z, ()
        case "sum":
            axis = int(rng.integers(len(shape)))
            return lambda w, z, x: z - z.mean(axis, keepdims=True) * x, ()
        case "bias":
            bias = rng.normal(size=(1, channel_count, *(1,) * rank)).astype("float32")
            return lambda w, z, x: jnp.where(x > 0, z + w, 0.0) + jnp.logaddexp(z, w), bias
        case "activation":
            activation = rng.choice([jax.nn.relu, jax.nn.softplus, jax.nn.gelu, jax.nn.relu6])
            return lambda w, z, x: activation(z + x), ()
        case "custom_rule":
            function = rng.choice([ramp_jvp, ramp_vjp, nested_ramp_jvp])
            return lambda w, z, x: function(z), ()
        case "control_flow":
            inner_kind = rng.choice(["convolution", "sum", "custom_rule", "control_flow"])
            layer, weights = make_layer(inner_kind, rng, shape)
            wrappers = [
                jax.jit(layer),
                jax.checkpoint(layer),
                lambda w, z, x: lax.fori_loop(0, 2, lambda _, z: layer(w, z, x), z),
                lambda w, z, x: lax.cond(x.max() > 0, layer, lambda w, z, x: -z, w, z, x),
            ]
            return wrappers[rng.integers(len(wrappers))], weights


LAYER_KINDS = [
    *("bottleneck", "concatenation", "product", "reshape", "permutation"),
    *("sum", "bias", "activation", "custom_rule", "control_flow"),
]


def make_program(seed):
    """A function of `(weights, z, x)`, and arguments. Ten consecutive seeds cover every kind."""
    rng = np.random.default_rng(seed)
    spatial_shape = [(130,), (12, 12), (4, 6, 6)][rng.choice([0, 1, 1, 2])]
    shape = (2, int(rng.choice([2, 6, 6])), *spatial_shape)
    kinds = ["convolution", LAYER_KINDS[seed % len(LAYER_KINDS)], *rng.choice(LAYER_KINDS, 2)]
    layers, weights = zip(*(make_layer(kind, rng, shape) for kind in kinds), strict=True)

    def apply_layers(weights, z, x):
        for layer, layer_weights in zip(layers, weights, strict=True):
            z = layer(layer_weights, z, x)
        return z

    return apply_layers, (weights, *rng.normal(size=(2, *shape)).astype("float32"))
