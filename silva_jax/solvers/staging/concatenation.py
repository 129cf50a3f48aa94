"""Split a linear map of `concatenate([z, features])`, so that its invariant term can be hoisted.

`W [z, x]` is `W1 z + W2 x`, and only the first term has to be computed at every step.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jaxtyping import Array

from silva_jax.solvers.staging import interpreter


class _Concatenation(NamedTuple):
    """An array, represented by its `blocks` along `axis`."""

    blocks: list[Array]
    axis: int


def split_concatenations(closed: ClosedJaxpr) -> ClosedJaxpr:
    """An equivalent jaxpr, in which the loop-invariant terms do not depend on the inputs."""
    dependent_variables: set[Any] = set(closed.jaxpr.invars)

    def get_dependence_mask(equation: JaxprEqn) -> list[bool]:
        return [not isinstance(x, Literal) and x in dependent_variables for x in equation.invars]

    candidates = set()
    for equation in closed.jaxpr.eqns:
        if any(mask := get_dependence_mask(equation)):
            dependent_variables.update(equation.outvars)
            is_mixed = equation.primitive.name == "concatenate" and not (mask[0] and mask[-1])
            if is_mixed and interpreter.can_rearrange(*interpreter.get_avals(equation)):
                candidates.add(equation)
    if not candidates:
        return closed

    def evaluate_split_jaxpr(*arguments: Any) -> list[Any]:
        # The values are tracers, which must not outlive this trace.
        concatenations: dict[Any, _Concatenation] = {}

        def split_equation(equation: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
            mask = get_dependence_mask(equation)
            if equation in candidates:
                axis = equation.params["dimension"]
                concatenations[equation.outvars[0]] = _group_operands(inputs, mask, axis)
            elif sum(mask) == 1 and (x := concatenations.get(equation.invars[mask.index(True)])):
                index = mask.index(True)
                if (reshaped := _reshape_blocks(equation, x)) is not None:
                    concatenations[equation.outvars[0]] = reshaped
                elif (axis := _find_weight_axis(equation, index, x.axis)) is not None:
                    return [_sum_block_products(equation, index, x, inputs[1 - index], axis)]
            return interpreter.bind_equation(equation, inputs)

        return interpreter.evaluate_jaxpr(closed, arguments, split_equation)

    return jax.make_jaxpr(evaluate_split_jaxpr)(*closed.in_avals)


def _group_operands(
    operands: list[Array], dependence_mask: list[bool], axis: int
) -> _Concatenation:
    """One block spans all the operands that depend on the state, so a step needs one product."""
    start, stop = dependence_mask.index(True), len(operands) - dependence_mask[::-1].index(True)
    groups = operands[:start], operands[start:stop], operands[stop:]
    return _Concatenation([jnp.concatenate(group, axis) for group in groups if group], axis)


def _reshape_blocks(equation: JaxprEqn, x: _Concatenation) -> _Concatenation | None:
    """The output of `equation`, if that only adds or removes axes of size one."""
    if not interpreter.is_reshape(equation):
        return None
    old_shape, new_shape = (aval.shape for aval in interpreter.get_avals(equation))
    if interpreter.squeeze_shape(old_shape) != interpreter.squeeze_shape(new_shape):
        return None
    squeezed_axis = len(interpreter.squeeze_shape(old_shape[: x.axis]))
    axis = [axis for axis, size in enumerate(new_shape) if size != 1][squeezed_axis]
    block_shape = (*new_shape[:axis], -1, *new_shape[axis + 1 :])
    return _Concatenation([block.reshape(block_shape) for block in x.blocks], axis)


def _find_weight_axis(equation: JaxprEqn, index: int, axis: int) -> int | None:
    """The other operand's axis that `equation` contracts with `axis` of operand `index`."""
    name, params, avals = equation.primitive.name, equation.params, interpreter.get_avals(equation)
    if name not in ("dot_general", "conv_general_dilated") or not interpreter.can_rearrange(*avals):
        return None
    # In a narrow exponent range, such as float16's, a term can overflow where the sum does not.
    dtype = avals[-1].dtype
    if not jnp.issubdtype(dtype, jnp.inexact) or jnp.finfo(dtype).nexp < jnp.finfo("float32").nexp:
        return None
    if name == "dot_general":
        contracted = params["dimension_numbers"][0]
        return dict(zip(contracted[index], contracted[1 - index], strict=True)).get(axis)
    image_axes, kernel_axes, _ = params["dimension_numbers"]
    is_contracted = (index, axis, params["feature_group_count"]) == (0, image_axes[1], 1)
    return kernel_axes[1] if is_contracted else None


def _sum_block_products(
    equation: JaxprEqn, index: int, x: _Concatenation, weights: Array, weight_axis: int
) -> Array:
    weight_blocks = lax.split(weights, [block.shape[x.axis] for block in x.blocks], weight_axis)
    operands = (weight_blocks, x.blocks) if index else (x.blocks, weight_blocks)
    first, *others = (
        interpreter.bind_equation(equation, list(pair))[0] for pair in zip(*operands, strict=True)
    )
    return sum(others, first)
