"""Approximate large products near a point at which their exact values are known.

For loop-invariant weights, `W a = W a0 + W (a - a0)`. Only the second term has bfloat16 operands,
and it accumulates in float32. The error is therefore a few thousandths of `|W| |a - a0|`, and
vanishes as the solve converges.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal
from jaxtyping import Array

from silva_jax.solvers.staging import interpreter, platforms, rewrites
from silva_jax.solvers.staging.convolution import prepare_convolution
from silva_jax.solvers.staging.hoisting import Program

# Below these sizes, the subtraction and the conversion cost more than the faster product saves.
MIN_CPU_MULTIPLICATIONS = 2**21
# A smaller product takes less time in float32 than the launch of its kernel does.
MIN_ACCELERATOR_MULTIPLICATIONS = 2**28
_MIN_MULTIPLICATIONS_PER_ELEMENT = 48
# The factor by which the residual can fall before the approximation needs a new exact point.
MAX_RESIDUAL_REDUCTION = 1500


class Product(NamedTuple):
    """A product or convolution with loop-invariant weights.

    Attributes:
        operand_index: The index of the input that depends on the state.
        compute_exact: Maps both inputs to the float32 output.
        compute_bfloat16: Maps the operand, in bfloat16, to the float32 output.
    """

    operand_index: int
    compute_exact: Callable[..., Array]
    compute_bfloat16: Callable[[Array], Array]


def prepare_products(program: Program, constants: Sequence[Any]) -> dict[JaxprEqn, Product]:
    """Select the equations that are faster in bfloat16, and convert their weights."""
    values = dict(zip(program.constants, constants, strict=True))
    return {
        equation: _prepare_product(equation, index, values[weights])
        for equation in program.equations
        for index in (0, 1)
        if _is_large_product(equation, index)
        and not isinstance(weights := equation.invars[1 - index], Literal)
        and weights in values
    }


def make_rules(products: dict[JaxprEqn, Product]) -> tuple[interpreter.Rule, interpreter.Rule]:
    """An exact rule that records `a0` and `W a0`, and an approximate rule that reads them."""
    anchors = {}

    def evaluate_exactly(equation: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        if (product := products.get(equation)) is None:
            return rewrites.rewrite_equation(equation, inputs)
        output = product.compute_exact(*inputs)
        anchors[equation] = inputs[product.operand_index], output
        return [output]

    def evaluate_approximately(equation: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        if (product := products.get(equation)) is None:
            return rewrites.rewrite_equation(equation, inputs)
        anchor_operand, anchor_output = anchors[equation]
        difference = inputs[product.operand_index] - anchor_operand
        return [anchor_output + product.compute_bfloat16(difference.astype(jnp.bfloat16))]

    return evaluate_exactly, evaluate_approximately


def _is_large_product(equation: JaxprEqn, operand_index: int) -> bool:
    name, params, avals = equation.primitive.name, equation.params, interpreter.get_avals(equation)
    if name == "dot_general":
        contracted_shape = [avals[0].shape[axis] for axis in params["dimension_numbers"][0][0]]
    elif name == "conv_general_dilated" and operand_index == 0:
        contracted_shape = [avals[1].shape[x] for x in params["dimension_numbers"].rhs_spec[1:]]
    else:
        return False
    if not interpreter.can_rearrange(*avals) or any(aval.dtype != jnp.float32 for aval in avals):
        return False
    is_cpu = platforms.detect_platform().name == "cpu"
    return math.prod(contracted_shape) * avals[2].size >= max(
        MIN_CPU_MULTIPLICATIONS if is_cpu else MIN_ACCELERATOR_MULTIPLICATIONS,
        _MIN_MULTIPLICATIONS_PER_ELEMENT * (avals[operand_index].size + avals[2].size),
    )


def _prepare_product(equation: JaxprEqn, operand_index: int, weights: Array) -> Product:
    def compute_exact(*inputs: Array) -> Array:
        return rewrites.rewrite_equation(equation, list(inputs))[0]

    compute_bfloat16 = _prepare_bfloat16_product(equation, operand_index, weights)
    # On an accelerator, a conditional synchronizes with the host.
    if platforms.detect_platform().name != "cpu":
        return Product(operand_index, compute_exact, compute_bfloat16)
    output_shape = interpreter.get_avals(equation)[-1].shape

    @jax.custom_jvp
    def compute_unless_zero(has_finite_weights: Array, *inputs: Array) -> Array:
        """Skip the product at the zero state, from which most solves start."""
        operand = inputs[operand_index]
        return lax.cond(
            has_finite_weights & (jnp.sum(jnp.abs(operand)) == 0),
            lambda: jnp.zeros_like(operand, shape=output_shape),
            lambda: compute_exact(*inputs),
        )

    compute_unless_zero.defjvp(lambda xs, tangents: jax.jvp(compute_exact, xs[1:], tangents[1:]))
    skipping = functools.partial(compute_unless_zero, jnp.isfinite(jnp.sum(weights)))
    return Product(operand_index, skipping, compute_bfloat16)


def _prepare_bfloat16_product(
    equation: JaxprEqn, operand_index: int, weights: Array
) -> Callable[[Array], Array]:
    weights = weights.astype(jnp.bfloat16)
    params = equation.params | {"precision": None, "preferred_element_type": jnp.dtype("float32")}
    if equation.primitive.name == "conv_general_dilated" and rewrites.needs_rewrite(equation):
        return prepare_convolution(weights, params)
    converted = equation.replace(params=params)
    return lambda x: interpreter.bind_equation(
        converted, [weights, x] if operand_index else [x, weights]
    )[0]
