"""Expand convolutions into matrix products and shifted sums.

Inside a loop, XLA's CPU backend has a fast convolution for one layout only, and none for 3-D or
depthwise kernels; the others run 10 to 50 times slower. Products, slices and their derivatives are
fast everywhere. A tap is one spatial index of the kernel.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxtyping import Array

from silva_jax.solvers.staging import interpreter

Params = dict[str, Any]

# Each shifted copy is an operation to compile.
_MAX_SHIFTS = 81
# Channels-first is faster up to these values of the smaller and of the larger channel count.
_MAX_SMALLER_CHANNEL_COUNT, _MAX_LARGER_CHANNEL_COUNT = 4, 16


def can_expand(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "conv_general_dilated":
        return False
    image, _, output = avals = interpreter.get_avals(equation)
    return (
        interpreter.can_rearrange(*avals)
        and image.ndim > 2
        and jnp.issubdtype(image.dtype, jnp.number)
        # The expansion would drop a weak type, and so change later type promotions.
        and not output.weak_type
    )


def expand_convolution(equation: JaxprEqn, inputs: list[Any]) -> list[Array]:
    image, kernel = inputs
    return [prepare_convolution(kernel, equation.params)(image)]


def prepare_convolution(kernel: Array, params: Params) -> Callable[[Array], Array]:
    """The map `image -> lax.conv_general_dilated(image, kernel, **params)`.

    The kernel is rearranged here, once, however often the map is applied.
    """
    image_axes, kernel_axes, output_axes = params["dimension_numbers"]
    kernel = jnp.transpose(kernel, (*kernel_axes[2:], kernel_axes[1], kernel_axes[0]))
    output_dtype = params["preferred_element_type"] or kernel.dtype
    convolve_channels_last = _choose_expansion(kernel, output_dtype, params)

    def convolve_image(image: Array) -> Array:
        image = jnp.transpose(image, (image_axes[0], *image_axes[2:], image_axes[1]))
        output = convolve_channels_last(image).astype(output_dtype)
        order = (output_axes[0], *output_axes[2:], output_axes[1])
        return output.transpose([order.index(axis) for axis in range(output.ndim)])

    return convolve_image


def prefers_channels_first(in_channels: int, out_channels: int) -> bool:
    smaller, larger = sorted((in_channels, out_channels))
    return smaller <= _MAX_SMALLER_CHANNEL_COUNT and larger <= _MAX_LARGER_CHANNEL_COUNT


def _choose_expansion(kernel: Array, output_dtype: Any, params: Params) -> Callable[[Array], Array]:
    """The convolution of channels-last images with a `kernel` of shape (*window, in, out)."""
    *window, in_channels, out_channels = kernel.shape
    group_count, strides = params["feature_group_count"], params["window_strides"]
    summed_axis_count = _count_summed_axes(
        window, in_channels, out_channels // group_count, strides
    )
    summed_tap_count = math.prod(window[:summed_axis_count])
    shift_count = math.prod(window[summed_axis_count:]) + summed_tap_count
    if params["batch_group_count"] > 1 or shift_count > _MAX_SHIFTS:
        return functools.partial(_convolve_natively, kernel, params)

    # XLA accumulates a convolution of narrower floats in float32. An explicit precision keeps the
    # products independent of `jax.default_matmul_precision`, which the equation already reflects.
    is_narrow = jnp.issubdtype(output_dtype, jnp.floating) and jnp.finfo(output_dtype).bits < 32
    params = params | {
        "preferred_element_type": jnp.float32 if is_narrow else output_dtype,
        "precision": params["precision"] or lax.Precision.DEFAULT,
    }
    if math.prod(window) <= _MAX_SHIFTS:
        if in_channels == 1 and out_channels == group_count:
            return functools.partial(_convolve_depthwise, kernel, params)
        if group_count == 1 and _should_shift_planes(kernel, params):
            return functools.partial(_convolve_channels_first, kernel, params)
    blocks = kernel.reshape(summed_tap_count, -1, group_count, out_channels // group_count)
    matrices = lax.collapse(blocks.transpose(2, 1, 0, 3), 2)
    convolve_group = functools.partial(_multiply_patches, window, summed_axis_count, params)
    return functools.partial(_map_over_groups, convolve_group, matrices)


def _count_summed_axes(
    window: Sequence[int], in_channels: int, out_channels: int, strides: Sequence[int]
) -> int:
    """The number of leading window axes to shift after the product, and not before it.

    The choice minimizes the memory written. A strided axis is shifted before, where it drops rows.
    """
    unstrided_count = next((axis for axis, stride in enumerate(strides) if stride > 1), len(window))
    return min(
        range(unstrided_count + 1),
        key=lambda n: in_channels * math.prod(window[n:]) + out_channels * math.prod(window[:n]),
    )


def _should_shift_planes(kernel: Array, params: Params) -> bool:
    in_channels, out_channels = kernel.shape[-2:]
    image_axes = params["dimension_numbers"].lhs_spec
    needs_no_transpose = image_axes[1] != len(image_axes) - 1 or min(in_channels, out_channels) == 1
    can_shift = in_channels <= out_channels or max(params["window_strides"]) == 1
    return in_channels == 1 or (
        prefers_channels_first(in_channels, out_channels) and needs_no_transpose and can_shift
    )


def _pad_image(image: Array, first_axis: int, params: Params) -> Array:
    """Pad and dilate the spatial axes from `first_axis` on."""
    widths = [(0, 0, 0)] * image.ndim
    for axis in range(first_axis, image.ndim - 2):
        widths[axis + 1] = (*params["padding"][axis], params["lhs_dilation"][axis] - 1)
    return lax.pad(image, jnp.zeros((), image.dtype), widths)


def _slice_tap(
    x: Array, tap: Sequence[int], first_axis: int, window: Sequence[int], params: Params
) -> Array:
    """The elements of padded `x` that `tap` multiplies, on the spatial axes from `first_axis`."""
    for axis, offset in enumerate(tap, first_axis):
        dilation = params["rhs_dilation"][axis]
        start, length = offset * dilation, x.shape[axis + 1] - (window[axis] - 1) * dilation
        x = lax.slice_in_dim(x, start, start + length, params["window_strides"][axis], axis + 1)
    return x


def _pad_and_slice_tap(
    x: Array, tap: Sequence[int], window: Sequence[int], params: Params
) -> Array:
    """`_pad_image` and `_slice_tap` in one operation, on leading spatial axes of stride one."""
    widths = [(0, 0, 0)] * x.ndim
    for axis, offset in enumerate(tap):
        (low, high), dilation = params["padding"][axis], params["rhs_dilation"][axis]
        crop = offset * dilation, (window[axis] - 1 - offset) * dilation
        widths[axis + 1] = (low - crop[0], high - crop[1], params["lhs_dilation"][axis] - 1)
    return lax.pad(x, jnp.zeros((), x.dtype), widths)


def _sum_shifted_products(
    products: Sequence[Array], window: Sequence[int], axis_count: int, params: Params
) -> Array:
    """Add one product per tap of the first `axis_count` window axes, each shifted by its tap."""
    pairs = zip(products, _list_taps(window[:axis_count]), strict=True)
    return functools.reduce(operator.add, (_pad_and_slice_tap(*x, window, params) for x in pairs))


def _list_taps(window: Sequence[int]) -> list[tuple[int, ...]]:
    return list(itertools.product(*map(range, window)))


def _get_product_options(params: Params) -> Params:
    return {name: params[name] for name in ("precision", "preferred_element_type")}


def _convolve_depthwise(kernel: Array, params: Params, image: Array) -> Array:
    dtype, window = params["preferred_element_type"], kernel.shape[:-2]
    padded, kernel = _pad_image(image.astype(dtype), 0, params), kernel.astype(dtype)
    terms = (
        _slice_tap(padded, tap, 0, window, params) * lax.broadcast_to_rank(kernel[tap], image.ndim)
        for tap in _list_taps(window)
    )
    return functools.reduce(operator.add, terms)


def _multiply_patches(
    window: Sequence[int], summed_axis_count: int, params: Params, matrix: Array, image: Array
) -> Array:
    padded = _pad_image(image, summed_axis_count, params)
    patches = [
        _slice_tap(padded, tap, summed_axis_count, window, params)
        for tap in _list_taps(window[summed_axis_count:])
    ]
    products = jnp.dot(jnp.concatenate(patches, -1), matrix, **_get_product_options(params))
    products_per_tap = jnp.split(products, math.prod(window[:summed_axis_count]), -1)
    return _sum_shifted_products(products_per_tap, window, summed_axis_count, params)


def _convolve_channels_first(kernel: Array, params: Params, image: Array) -> Array:
    """Shift whole planes. With few channels on the last axis, a shift copies single elements."""
    (*window, in_channels, out_channels), planes = kernel.shape, jnp.moveaxis(image, -1, 1)
    taps, batch_size, options = _list_taps(window), len(image), _get_product_options(params)

    def multiply_rows(matrix: Array, rows: Array) -> Array:
        matrices = jnp.broadcast_to(matrix, (batch_size, *matrix.shape))
        return jnp.matmul(matrices, rows.reshape(batch_size, matrix.shape[1], -1), **options)

    if in_channels <= out_channels:
        padded = _pad_image(lax.collapse(planes, 0, 2)[..., None], 0, params)[..., 0]
        patches = jnp.stack([_slice_tap(padded, tap, 0, window, params) for tap in taps], 1)
        matrix = jnp.moveaxis(kernel, -2, 0).reshape(-1, out_channels)
        if not prefers_channels_first(in_channels, out_channels):
            return jnp.tensordot(patches, matrix, (1, 0), **options)
        output, spatial_shape = multiply_rows(matrix.T, patches), patches.shape[2:]
    else:
        products = multiply_rows(jnp.moveaxis(kernel, -1, 0).reshape(-1, in_channels), planes)
        products = products.reshape(batch_size * out_channels, len(taps), *image.shape[1:-1])
        output = _sum_shifted_products(jnp.unstack(products, axis=1), window, len(window), params)
        spatial_shape = output.shape[1:]
    return jnp.moveaxis(output.reshape(batch_size, out_channels, *spatial_shape), 1, -1)


def _map_over_groups(
    convolve_group: Callable[[Array, Array], Array], matrices: Array, image: Array
) -> Array:
    if len(matrices) == 1:
        return convolve_group(matrices[0], image)
    groups = image.reshape(*image.shape[:-1], len(matrices), image.shape[-1] // len(matrices))
    return lax.collapse(jax.vmap(convolve_group, (0, -2), -2)(matrices, groups), -2)


def _convolve_natively(kernel: Array, params: Params, image: Array) -> Array:
    """XLA's own convolution, in the one layout for which it is fast."""
    last_axis = image.ndim - 1
    image_axes = (0, last_axis, *range(1, last_axis))
    kernel_axes = (last_axis, last_axis - 1, *range(last_axis - 1))
    numbers = lax.ConvDimensionNumbers(image_axes, kernel_axes, image_axes)
    changes = {"dimension_numbers": numbers, "out_sharding": None}
    return lax.conv_general_dilated_p.bind(image, kernel, **params | changes)
