"""Keep images channels-last from one convolution, and one step, to the next.

Users write channels first, and the CPU convolves fastest with channels last. Transposing around
every convolution would cost more than the convolution, so the solver iterates on the transposed
state, and only operations that depend on the order of the elements receive it transposed back.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params
from jaxtyping import Array

from silva_jax.solvers.staging import interpreter
from silva_jax.solvers.staging.convolution import can_expand, prefers_channels_first
from silva_jax.solvers.staging.interpreter import can_rearrange, get_avals, squeeze_shape

Shape = tuple[int, ...]

ELEMENTWISE_PRIMITIVES = {
    *("abs", "add", "add_any", "and", "clamp", "convert_element_type", "copy", "cos", "div", "eq"),
    *("erf", "erfc", "exp", "expm1", "ge", "gt", "integer_pow", "le", "log", "log1p", "logistic"),
    *("lt", "max", "min", "mul", "ne", "neg", "not", "one_minus_square", "or", "pow", "pvary"),
    *("rsqrt", "select_n", "sign", "sin", "sqrt", "square", "stop_gradient", "sub", "tanh"),
}


class ChannelsLast(NamedTuple):
    """An array of `shape`, stored as `data`: an image of shape (batch, *spatial, channels)."""

    data: Array
    shape: Shape

    @property
    def image_shape(self) -> Shape:
        """The shape (batch, channels, *spatial)."""
        batch_size, *spatial_shape, channel_count = self.data.shape
        return (batch_size, channel_count, *spatial_shape)


class _BroadcastScalar(NamedTuple):
    """An `array` whose elements all equal `scalar`, and which therefore needs no transposing."""

    scalar: Array
    array: Array


def find_image_shapes(
    equations: Iterable[JaxprEqn], leaves: Sequence[Array], sample_axis_count: int
) -> list[Shape | None] | None:
    """For each leaf of the state, the channels-first image shape as which to transpose it, if any.

    Returns `None` if no convolution in `equations` is faster with channels last.
    """
    convolutions = filter(_prefers_channels_last, filter(_is_channels_first, equations))
    shapes = (get_avals(equation)[0].shape for equation in convolutions)
    image_shapes = {squeeze_shape(shape): shape for shape in shapes}

    def find_image_shape(leaf: Array) -> Shape | None:
        if sample_axis_count > 1 or not can_rearrange(jax.typeof(leaf)):
            return None
        shape = image_shapes.get(squeeze_shape(leaf.shape))
        # The transposition must not move the sample axis.
        if shape is None or shape[:sample_axis_count] != leaf.shape[:sample_axis_count]:
            return None
        return shape if shape[1] > 1 else None

    return list(map(find_image_shape, leaves)) if image_shapes else None


def propagate_layout(equation: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
    """Evaluate `equation` on arrays or `ChannelsLast` values, keeping that layout if possible."""
    if interpreter.can_inline(equation):
        return interpreter.evaluate_jaxpr(equation.params["jaxpr"], inputs, propagate_layout)
    image = next((x for x in inputs if isinstance(x, ChannelsLast)), None)
    if _is_channels_first(equation) and (
        isinstance(inputs[0], ChannelsLast) or _prefers_channels_last(equation)
    ):
        return [_convolve_channels_last(equation, *inputs)]
    if image is not None and len(equation.outvars) == 1 and can_rearrange(*get_avals(equation)):
        shape = get_avals(equation)[-1].shape
        if interpreter.is_reshape(equation):
            return [image._replace(shape=shape)]
        if shape == image.shape and equation.primitive.name == "custom_jvp_call":
            if jnp.issubdtype(get_avals(equation)[-1].dtype, jnp.inexact) and _has_elementwise_body(
                equation
            ):
                return [_apply_custom_jvp(equation, inputs, image.image_shape)]
        elif shape == image.shape and _is_elementwise(equation):
            operands = [
                to_channels_last(x, image.image_shape, shape) if aval.shape else x
                for x, aval in zip(inputs, get_avals(equation), strict=False)
            ]
            return [image._replace(data=interpreter.bind_equation(equation, operands)[0])]

    outputs = interpreter.bind_equation(equation, list(map(restore_layout, inputs)))
    if equation.primitive.name == "broadcast_in_dim" and get_avals(equation)[-1].shape:
        if isinstance(inputs[0], _BroadcastScalar):
            return [inputs[0]._replace(array=outputs[0])]
        if not get_avals(equation)[0].shape:
            return [_BroadcastScalar(inputs[0], outputs[0])]
    return outputs


def restore_layout(x: Any) -> Any:
    """Convert an output of `propagate_layout` to the array that it represents."""
    if isinstance(x, ChannelsLast):
        return jnp.moveaxis(x.data, -1, 1).reshape(x.shape)
    return x.array if isinstance(x, _BroadcastScalar) else x


def to_channels_last(x: Any, image_shape: Shape, shape: Shape | None = None) -> Array:
    """Broadcast `x` to `shape`, reshape it to `image_shape`, and move its channel axis last."""
    batch_size, channel_count, *spatial_shape = image_shape
    data_shape = (batch_size, *spatial_shape, channel_count)
    if isinstance(x, ChannelsLast) and x.data.shape == data_shape:
        return x.data
    if isinstance(x, _BroadcastScalar):
        return jnp.broadcast_to(x.scalar, data_shape)
    x = restore_layout(x)
    shape = shape or x.shape
    if squeeze_shape(shape) != squeeze_shape(image_shape):
        x = jnp.broadcast_to(x, shape)
    else:
        # A bias keeps its axes of size one, or it would be stored and read at full size.
        sizes = (size for size, full_size in zip(x.shape, shape, strict=True) if full_size != 1)
        image_shape = tuple(1 if size == 1 else next(sizes) for size in image_shape)
    return jnp.moveaxis(jnp.reshape(x, image_shape), 1, -1)


def _is_channels_first(equation: JaxprEqn) -> bool:
    if not can_expand(equation):
        return False
    image_axes, _, output_axes = equation.params["dimension_numbers"]
    return tuple(image_axes) == tuple(output_axes) == tuple(range(len(image_axes)))


def _prefers_channels_last(equation: JaxprEqn) -> bool:
    image, _, output = get_avals(equation)
    return not prefers_channels_first(image.shape[1], output.shape[1])


def _is_elementwise(equation: JaxprEqn) -> bool:
    is_unconstrained = equation.params.get("sharding") is None
    return equation.primitive.name in ELEMENTWISE_PRIMITIVES and is_unconstrained


def _has_elementwise_body(equation: JaxprEqn) -> bool:
    """Whether propagating the layout into a call saves transpositions. It is valid regardless."""
    return all(
        _has_elementwise_body(inner)
        if inner.primitive.name in ("jit", "custom_jvp_call")
        else _is_elementwise(inner) or inner.primitive.name == "broadcast_in_dim"
        for body in jaxprs_in_params(equation.params)
        for inner in body.eqns
    )


def _convolve_channels_last(equation: JaxprEqn, image: Any, kernel: Any) -> Any:
    image_shape, _, output_shape = (aval.shape for aval in get_avals(equation))
    last_axis = len(output_shape) - 1
    axes = (0, last_axis, *range(1, last_axis))
    numbers = lax.ConvDimensionNumbers(axes, equation.params["dimension_numbers"].rhs_spec, axes)
    params = equation.params | {"dimension_numbers": numbers, "out_sharding": None}
    operands = [to_channels_last(image, image_shape), restore_layout(kernel)]
    (data,) = interpreter.bind_equation(equation.replace(params=params), operands)
    # With one channel the layouts coincide, and XLA does not vectorize a last axis of size one.
    return data.reshape(output_shape) if output_shape[1] == 1 else ChannelsLast(data, output_shape)


def _apply_custom_jvp(equation: JaxprEqn, inputs: list[Any], image_shape: Shape) -> ChannelsLast:
    """Propagate the layout through a `custom_jvp` function and, separately, through its rule.

    The rule may depend on the order of the elements even if the function does not. It is traced
    only on differentiation, and the `custom_jvp` calls in it return here, for any derivative order.
    """
    *avals, output = get_avals(equation)
    is_image = [aval.shape == output.shape for aval in avals]

    def evaluate_jaxpr(closed: ClosedJaxpr, arrays: Sequence[Any], mask: list[bool]) -> list[Array]:
        pairs = zip(arrays, mask, strict=True)
        values = [ChannelsLast(x, output.shape) if is_moved else x for x, is_moved in pairs]
        outputs = interpreter.evaluate_jaxpr(closed, values, propagate_layout)
        return [to_channels_last(x, image_shape) for x in outputs]

    @jax.custom_jvp
    def apply_function(*arrays: Array) -> Array:
        return evaluate_jaxpr(equation.params["call_jaxpr"], arrays, is_image)[0]

    def apply_rule(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
        perturbed = [
            index
            for index, tangent in enumerate(tangents)
            if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
        ]
        primal, tangent = evaluate_jaxpr(
            _trace_jvp(equation, perturbed),
            [*primals, *(tangents[index] for index in perturbed)],
            [*is_image, *(is_image[index] for index in perturbed)],
        )
        return primal, tangent

    apply_function.defjvp(apply_rule, symbolic_zeros=True)
    operands = (
        to_channels_last(x, image_shape) if is_moved else restore_layout(x)
        for x, is_moved in zip(inputs, is_image, strict=True)
    )
    return ChannelsLast(apply_function(*operands), output.shape)


def _trace_jvp(equation: JaxprEqn, perturbed: list[int]) -> ClosedJaxpr:
    """The jaxpr from the inputs, and the tangents of those at `perturbed`, to the output's JVP."""

    def compute_jvp(primals: list[Array], tangents: list[Array]) -> tuple[Array, Array]:
        def apply_equation(*arguments: Array) -> Array:
            operands = dict(enumerate(primals)) | dict(zip(perturbed, arguments, strict=True))
            return interpreter.bind_equation(equation, list(operands.values()))[0]

        return jax.jvp(apply_equation, [primals[index] for index in perturbed], tangents)

    avals = get_avals(equation)[:-1]
    with equation.ctx.manager:
        return jax.make_jaxpr(compute_jvp)(avals, [avals[index] for index in perturbed])
