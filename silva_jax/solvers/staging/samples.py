"""Restrict a transition to a subset of its samples, after proving that they are independent.

A gather of the output's samples is moved backwards through every equation with which it commutes.
Any other equation is evaluated in full, and its output is gathered. If only the same gather reaches
the state, then output sample `i` is a function of state sample `i` alone.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jaxtyping import Array

from silva_jax.solvers.loops import vary
from silva_jax.solvers.space import State
from silva_jax.solvers.staging import interpreter, layout
from silva_jax.solvers.staging.collectives import is_named_axis_effect
from silva_jax.solvers.staging.hoisting import hoist_invariants
from silva_jax.solvers.staging.transition import StagedTransition

_ELEMENTWISE_PRIMITIVES = layout.ELEMENTWISE_PRIMITIVES | {
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "ceil", "complex"),
    *("conj", "cosh", "digamma", "erf_inv", "exp2", "floor", "imag", "is_finite", "lgamma", "log2"),
    *("name", "nextafter", "real", "reduce_precision", "rem", "round", "sinh", "tan", "xor"),
}
_CALLS = ("custom_jvp_call", "custom_vjp_call", "remat2")
_REDUCTIONS = ("reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum")
_SCATTERS = ("scatter", "scatter-add", "scatter-max", "scatter-min", "scatter-mul", "scatter-sub")


class _SampleAxis(NamedTuple):
    """Index `j` along `axis` belongs to sample `j // stride % sample_count`."""

    axis: int
    stride: int = 1


class _Step(NamedTuple):
    """An equation, and how its outputs and operands are gathered. `None` is the full array."""

    equation: JaxprEqn
    output_axis: _SampleAxis | None
    operand_axes: Sequence[_SampleAxis | None]


_STATE_AXIS = _SampleAxis(0)


def restrict_samples(
    transition: StagedTransition, z: State
) -> Callable[[Array], StagedTransition] | None:
    """Prepare copies of `transition` for subsets of the samples, on axis 0 of each leaf of `z`.

    Returns:
        `None` unless there are several samples, and they are provably independent. Otherwise a
        function that maps a vector `indices` to the transition of `z[indices]`, and gathers the
        per-sample constants. Indices may repeat, and are clipped to the valid range. The result has
        lost its custom derivative rules, and must not be differentiated.
    """
    program, avals = transition.program, [x.aval for x in transition.program.inputs]
    count = next(iter(jax.tree.leaves(z)[0].shape), 0)
    effects = (effect for equation in program.equations for effect in equation.effects)
    if (
        not interpreter.can_rearrange(*avals)
        or count < 2
        or any(x.aval.shape[:1] != (count,) for x in (*program.inputs, *program.outputs))
        or transition.get_collective_axes()
        or not all(map(is_named_axis_effect, effects))
    ):
        return None
    closed = jax.make_jaxpr(lambda *xs: program.evaluate(transition.constants, xs, _inline_calls))(
        *avals
    )
    if (steps := _plan_steps(closed.jaxpr, count)) is None:
        return None

    def restrict_transition(indices: Array) -> StagedTransition:
        subset_avals = [aval.update(shape=(len(indices), *aval.shape[1:])) for aval in avals]
        evaluate = functools.partial(_evaluate_steps, closed, steps, indices, count)
        offset = jax.tree.map(
            lambda x: _gather_samples(x, _STATE_AXIS, indices, count), transition.offset
        )
        return StagedTransition(*hoist_invariants(jax.make_jaxpr(evaluate)(*subset_avals)), offset)

    return restrict_transition


def _inline_calls(equation: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
    if equation.primitive.name not in _CALLS and not interpreter.can_inline(equation):
        return interpreter.bind_equation(equation, inputs)
    body = equation.params.get("call_jaxpr") or equation.params["jaxpr"]
    closed = body if isinstance(body, ClosedJaxpr) else ClosedJaxpr(body, ())
    return interpreter.evaluate_jaxpr(closed, inputs, _inline_calls)


def _plan_steps(jaxpr: Jaxpr, sample_count: int) -> list[_Step] | None:
    """The steps that compute the gathered outputs, if they need only the gathered inputs."""
    # The keys are ids, because a `Literal` is not hashable.
    required: dict[int, list[Any]] = defaultdict(
        list, {id(x): [_STATE_AXIS] for x in jaxpr.outvars}
    )
    steps: list[_Step] = []
    for equation in reversed(jaxpr.eqns):
        axes = dict.fromkeys(axis for x in equation.outvars for axis in required[id(x)])
        candidates = (_plan_step(equation, axis, sample_count) for axis in axes)
        for step in {step.output_axis: step for step in candidates}.values():
            steps.append(step)
            for atom, axis in zip(equation.invars, step.operand_axes, strict=True):
                required[id(atom)].append(axis)
    is_independent = all(axis == _STATE_AXIS for x in jaxpr.invars for axis in required[id(x)])
    return steps[::-1] if is_independent else None


def _plan_step(equation: JaxprEqn, output_axis: _SampleAxis | None, sample_count: int) -> _Step:
    avals = interpreter.get_avals(equation)
    if output_axis is not None and interpreter.can_rearrange(*avals):
        shapes, (axis, stride) = [aval.shape for aval in avals], output_axis
        if equation.primitive.name == "reshape" and equation.params["dimensions"] is None:
            flat_stride = stride * math.prod(shapes[1][axis + 1 :])
            for operand_axis, size in enumerate(shapes[0]):
                stride, remainder = divmod(flat_stride, math.prod(shapes[0][operand_axis + 1 :]))
                if remainder == 0 and size % (stride * sample_count) == 0:
                    return _Step(equation, output_axis, [_SampleAxis(operand_axis, stride)])
        elif (axes := _find_operand_axes(equation, shapes, axis)) is not None:
            operand_axes = [None if a is None else _SampleAxis(a, stride) for a in axes]
            return _Step(equation, output_axis, operand_axes)
    return _Step(equation, None, [None] * len(equation.invars))


def _find_operand_axes(equation: JaxprEqn, shapes: list[Any], axis: int) -> Sequence[Any] | None:
    """For each operand, the axis whose slice `i` determines the outputs' slice `i` along `axis`.

    An entry is `None` if every slice reads that entire operand. The result is `None` if the slices
    interact or depend on `i`, or if the primitive is unknown. `shapes` ends with the outputs'.
    """
    name, params = equation.primitive.name, equation.params
    operand_shapes, rank = shapes[: len(equation.invars)], len(shapes[0])
    if name in _ELEMENTWISE_PRIMITIVES:
        return [axis if x and x[axis] == shapes[-1][axis] else None for x in operand_shapes]
    if name in (*_REDUCTIONS, "argmax", "argmin", "squeeze"):
        return [_list_other_axes(rank, params["dimensions" if name == "squeeze" else "axes"])[axis]]
    if name in _SCATTERS:
        return _find_scatter_axes(params["dimension_numbers"], shapes, axis)
    match name:
        case "unstack":
            return [axis + (axis >= params["axis"])]
        case "stack" if axis != params["axis"]:
            return [axis - (axis > params["axis"])] * len(operand_shapes)
        case "transpose":
            return [params["permutation"][axis]]
        case "iota" if axis != params["dimension"]:
            return []
        case "broadcast_in_dim":
            axes = params["broadcast_dimensions"]
            return [axes.index(axis) if axis in axes and shapes[0][axes.index(axis)] > 1 else None]
        case "dot_general":
            summed, batch = params["dimension_numbers"]
            lhs, rhs = (_list_other_axes(len(shapes[i]), (*summed[i], *batch[i])) for i in (0, 1))
            free_pairs = [*((a, None) for a in lhs), *((None, a) for a in rhs)]
            return [*zip(*batch, strict=True), *free_pairs][axis]
        case "conv_general_dilated" if params["batch_group_count"] == 1:
            image_axes, _, output_axes = params["dimension_numbers"]
            return [image_axes[0], None] if axis == output_axes[0] else None
        case "gather":
            return _find_gather_axes(params["dimension_numbers"], shapes, axis)
    # The scalar operands are start indices and padding values.
    if _is_batch_axis(name, params, rank, axis) and len({x[axis] for x in shapes if x}) == 1:
        return [axis if x else None for x in operand_shapes]
    return None


def _is_batch_axis(name: str, params: dict[str, Any], rank: int, axis: int) -> bool:
    """Whether the slices along `axis` are independent, provided that the axis keeps its size."""
    match name:
        case "cumlogsumexp" | "cummax" | "cummin" | "cumprod" | "cumsum" | "split" | "top_k":
            return axis != params["axis"]
        case "concatenate" | "sort":
            return axis != params["dimension"]
        case "rev":
            return axis not in params["dimensions"]
        case "pad":
            return not any(params["padding_config"][axis])
        case "fft":
            return axis < rank - len(params["fft_lengths"])
        case "cholesky" | "eigh" | "qr" | "svd" | "triangular_solve":
            return axis < rank - 2
    if name.startswith("reduce_window") or name == "select_and_scatter_add":
        keys = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
        is_unit = all(params[key][axis] == 1 for key in keys if key in params)
        return is_unit and not any(params["padding"][axis])
    return name in ("dynamic_slice", "dynamic_update_slice", "slice", "tile")


def _find_gather_axes(numbers: Any, shapes: list[Any], axis: int) -> Sequence[Any] | None:
    if axis not in numbers.offset_dims:
        index_axis = _list_other_axes(len(shapes[-1]), numbers.offset_dims).index(axis)
        pairs = zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
        return [dict(pairs).get(index_axis), index_axis]
    dropped_axes = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    operand_axis = _list_other_axes(len(shapes[0]), dropped_axes)[numbers.offset_dims.index(axis)]
    return [operand_axis, None] if shapes[-1][axis] == shapes[0][operand_axis] else None


def _find_scatter_axes(numbers: Any, shapes: list[Any], axis: int) -> Sequence[Any] | None:
    batch_axes, window_axes = numbers.operand_batching_dims, numbers.update_window_dims
    if axis in batch_axes:
        index_axis = numbers.scatter_indices_batching_dims[batch_axes.index(axis)]
        return [axis, index_axis, _list_other_axes(len(shapes[2]), window_axes)[index_axis]]
    if axis in numbers.inserted_window_dims:
        return None
    operand_axes = _list_other_axes(len(shapes[0]), (*numbers.inserted_window_dims, *batch_axes))
    update_axis = window_axes[operand_axes.index(axis)]
    return [axis, None, update_axis] if shapes[2][update_axis] == shapes[0][axis] else None


def _list_other_axes(rank: int, excluded_axes: Collection[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in excluded_axes]


def _evaluate_steps(
    closed: ClosedJaxpr, steps: list[_Step], indices: Array, sample_count: int, *leaves: Array
) -> list[Array]:
    jaxpr = closed.jaxpr
    values: dict[_SampleAxis | None, interpreter.Environment] = defaultdict(dict)
    values[None].update(zip(jaxpr.constvars, closed.consts, strict=True))
    values[_STATE_AXIS].update(zip(jaxpr.invars, leaves, strict=True))

    def read_value(atom: Any, axis: _SampleAxis | None) -> Any:
        if isinstance(atom, Literal):
            return _gather_samples(atom.val, axis, indices, sample_count)
        if atom not in values[axis]:
            values[axis][atom] = _gather_samples(values[None][atom], axis, indices, sample_count)
        return values[axis][atom]

    for step in steps:
        equation, output_axis, operand_axes = step
        inputs = [read_value(*pair) for pair in zip(equation.invars, operand_axes, strict=True)]
        if output_axis is not None:
            # Under `shard_map`, a gathered constant already varies over the axes of `indices`.
            equation, inputs = _resize_equation(step, len(indices), sample_count), vary(inputs)
        with equation.ctx.manager:
            is_redundant = output_axis is not None and equation.primitive.name == "pvary"
            outputs = inputs if is_redundant else interpreter.bind_equation(equation, inputs)
        values[output_axis].update(zip(equation.outvars, outputs, strict=True))
    return vary([read_value(atom, _STATE_AXIS) for atom in jaxpr.outvars], leaves)


def _resize_equation(step: _Step, subset_count: int, sample_count: int) -> JaxprEqn:
    """Update the parameters that state the size of a gathered axis, or the order of indices."""
    params = dict(step.equation.params)
    if "unique_indices" in params and step.operand_axes[1] is not None:
        params |= {"indices_are_sorted": False, "unique_indices": False}
        return step.equation.replace(params=params)
    for name in params.keys() & {"limit_indices", "new_sizes", "shape", "slice_sizes"}:
        axis: Any = step.output_axis if name in ("new_sizes", "shape") else step.operand_axes[0]
        sizes = list(params[name])
        sizes[axis.axis] = sizes[axis.axis] // sample_count * subset_count
        params[name] = tuple(sizes)
    return step.equation.replace(params=params)


def _gather_samples(
    x: Any, sample_axis: _SampleAxis | None, indices: Array, sample_count: int
) -> Any:
    if sample_axis is None:
        return x
    axis, stride = sample_axis
    leading, trailing = x.shape[:axis], x.shape[axis + 1 :]
    factored = jnp.reshape(x, (*leading, -1, sample_count, stride, *trailing))
    return jnp.take(factored, indices, axis + 1, mode="clip").reshape(*leading, -1, *trailing)
