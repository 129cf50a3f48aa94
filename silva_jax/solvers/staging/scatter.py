"""Replace a scatter-add over loop-invariant indices with a sum of gathers.

Each row of the updates is an edge, and each row of the output a node. In
`segment_sum(y[senders] * weights, receivers)`, the gather and the product are evaluated for the
slots of a `ScatterTable`, inside the sum, so no array with a row per edge is ever stored. The
transpose of that function has the same form.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal
from jaxtyping import Array

from silva_jax.solvers.staging import interpreter
from silva_jax.solvers.staging.hoisting import Program
from silva_jax.solvers.staging.scatter_table import (
    MAX_EDGE_COUNT,
    MAX_TABLE_WIDTH,
    Slots,
    build_table,
)

# Below these sizes, building the table and visiting its empty slots cost more than is saved.
_MIN_UPDATE_SIZE = 2**17
_MIN_MEAN_DEGREE = 3
_MIN_ROW_LENGTH = 16
# A shorter row has to fill whole vector registers.
_MIN_UNALIGNED_ROW_LENGTH = 48

# Cheap enough to evaluate for the empty slots too, and to compile once for each row of the table.
_FUSED_PRIMITIVES = frozenset(
    {"add", "add_any", "convert_element_type", "div", "max", "min", "mul", "neg", "select_n", "sub"}
)
_MAX_FUSED_DEPTH = 6

# For some axes of an array, the index along that axis of the edge in each slot of the table.
type _Indices = dict[int, Array]
# Returns an array's entries for some slots: one leading axis, then the axes that are not indexed.
type _Reader = Callable[[Slots], Array]


class _StoredUpdatesError(Exception):
    """An array as large as the updates has to be stored, and gathering from it gains nothing."""


def find_scatters(program: Program) -> set[JaxprEqn]:
    """The top-level scatters of `program` whose indices and shapes suit a sum of gathers."""
    dependent = _find_dependent_variables(program)
    return {
        equation
        for equation in program.equations
        if _is_row_scatter(equation)
        and not _is_among(equation.invars[1], dependent)
        and _is_profitable(equation)
    }


def make_rule(program: Program, scatters: set[JaxprEqn]) -> interpreter.Rule:
    """A rule for one evaluation of `program`. It leaves the tables for `hoist_invariants`."""
    dependent = _find_dependent_variables(program)
    producers: dict[Any, tuple[JaxprEqn, list[Any]]] = {}

    def evaluate_equation(equation: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        if equation in scatters:
            fuser = _Fuser(dependent, producers, inputs[2].size)
            with contextlib.suppress(_StoredUpdatesError):
                return [_expand_scatter(equation, inputs, fuser)]
        producers.update(dict.fromkeys(equation.outvars, (equation, inputs)))
        return interpreter.bind_equation(equation, inputs)

    return evaluate_equation


def _find_dependent_variables(program: Program) -> set[Any]:
    variables = set(program.inputs)
    for equation in program.equations:
        if equation.effects or any(_is_among(x, variables) for x in equation.invars):
            variables.update(equation.outvars)
    return variables


def _is_row_scatter(equation: JaxprEqn) -> bool:
    """Whether `equation` adds whole slices along one axis of a floating-point array."""
    if equation.primitive.name != "scatter-add":
        return False
    operand, indices, updates, output = avals = interpreter.get_avals(equation)
    dimensions = equation.params["dimension_numbers"]
    axes = dimensions.scatter_dims_to_operand_dims
    return (
        interpreter.can_rearrange(*avals)
        and output.dtype in (jnp.float32, jnp.float64)
        and not output.weak_type
        and len(axes) == 1
        and dimensions.inserted_window_dims == axes
        and not dimensions.operand_batching_dims
        and 1 < indices.size <= MAX_EDGE_COUNT
        and updates.size // indices.size == operand.size // operand.shape[axes[0]]
    )


def _is_profitable(equation: JaxprEqn) -> bool:
    operand, _, updates, _ = interpreter.get_avals(equation)
    (axis,) = equation.params["dimension_numbers"].inserted_window_dims
    row_length = 1 if axis == operand.ndim - 1 else operand.shape[-1]
    return updates.size >= max(_MIN_UPDATE_SIZE, _MIN_MEAN_DEGREE * operand.size) and (
        row_length >= (_MIN_UNALIGNED_ROW_LENGTH if row_length % 4 else _MIN_ROW_LENGTH)
    )


def _expand_scatter(equation: JaxprEqn, inputs: list[Any], fuser: "_Fuser") -> Array:
    operand, indices, updates = inputs
    dimensions = equation.params["dimension_numbers"]
    (axis,) = dimensions.inserted_window_dims
    targets, node_count = jnp.ravel(indices), operand.shape[axis]
    nodes = _clip_indices(targets, node_count - 1)
    is_kept = (nodes == targets) | (equation.params["mode"] == lax.GatherScatterMode.CLIP)
    # The empty slots cost in proportion to `width`, and the remaining scatter to `degree / width`.
    degree = len(targets) / node_count
    width = math.ceil(min(1.3 * math.sqrt(degree), MAX_TABLE_WIDTH))
    table = build_table(jnp.where(is_kept, nodes.astype("int32"), node_count), node_count, width)

    edge_axes = _list_other_axes(updates.ndim, dimensions.update_window_dims)
    edges = jnp.unravel_index(table.edges, indices.shape[:-1]) if edge_axes[1:] else [table.edges]
    read = fuser.make_reader(equation.invars[2], updates, dict(zip(edge_axes, edges, strict=True)))
    # As one equation, the sum keeps its slices of the table from being hoisted one by one.
    return operand + jnp.moveaxis(jax.jit(lambda: table.sum_terms(read))(), 0, axis)


@dataclasses.dataclass(frozen=True)
class _Fuser:
    """Moves the selection of a table's edges back through the equations that compute the updates.

    Attributes:
        dependent: The variables that depend on the state.
        producers: The equation of each variable, and the values of that equation's inputs.
    """

    dependent: set[Any]
    producers: dict[Any, tuple[JaxprEqn, list[Any]]]
    update_size: int

    def make_reader(self, atom: Any, value: Any, indices: _Indices, depth: int = 0) -> _Reader:
        """Read `value` at `indices`, from the inputs of its equation where that is cheap."""
        # An elementwise equation broadcasts the axes of size one.
        if all(np.shape(value)[axis] == 1 for axis in indices):
            return lambda slots: jnp.expand_dims(jnp.squeeze(value, tuple(indices)), 0)
        indices = {axis: x * 0 if value.shape[axis] == 1 else x for axis, x in indices.items()}
        # A smaller array costs less to store than to recompute for each slot.
        is_large = value.size >= self.update_size
        can_fuse = is_large and depth < _MAX_FUSED_DEPTH and _is_among(atom, self.producers)
        if can_fuse and (read := self._fuse_equation(*self.producers[atom], indices, depth + 1)):
            return read
        if not _is_among(atom, self.dependent):
            return _take(value, indices).__getitem__
        if is_large:
            raise _StoredUpdatesError
        value = lax.optimization_barrier(value)
        return lambda slots: _take(value, {axis: x[slots] for axis, x in indices.items()})

    def _fuse_equation(
        self, equation: JaxprEqn, inputs: list[Any], indices: _Indices, depth: int
    ) -> _Reader | None:
        name, params = equation.primitive.name, equation.params
        if not interpreter.can_rearrange(*(avals := interpreter.get_avals(equation))):
            return None
        shape = avals[-1].shape
        row_axes = _list_other_axes(len(shape), indices)
        row_shape = [shape[axis] for axis in row_axes]

        def read_input(index: int, indices: _Indices) -> _Reader:
            if name in _FUSED_PRIMITIVES and not avals[index].shape:
                return lambda slots: inputs[index]
            return self.make_reader(equation.invars[index], inputs[index], indices, depth)

        if name in _FUSED_PRIMITIVES:
            readers = [read_input(index, indices) for index in range(len(inputs))]
            return lambda slots: interpreter.bind_equation(equation, [f(slots) for f in readers])[0]

        if name == "broadcast_in_dim" and sorted(axes := params["broadcast_dimensions"]) == [*axes]:
            read = read_input(0, {i: indices[a] for i, a in enumerate(axes) if a in indices})
            kept_axes = [0, *(1 + row_axes.index(axis) for axis in axes if axis in row_axes)]
            column_count = indices[min(indices)].shape[1]
            return lambda slots: lax.broadcast_in_dim(
                read(slots), (len(range(column_count)[slots[1]]), *row_shape), kept_axes
            )

        if name == "gather" and not _is_among(equation.invars[1], self.dependent):
            dimensions = params["dimension_numbers"]
            if not dimensions.operand_batching_dims and list(dimensions.offset_dims) == row_axes:
                starts = _take(inputs[1], dict(enumerate(indices[a] for a in sorted(indices))))
                return _make_gather_reader(inputs[0], starts, params)
        return None


def _make_gather_reader(operand: Any, starts: Array, params: dict[str, Any]) -> _Reader:
    """Read the rows of a gather with `params`, given the start indices of each slot."""
    dimensions, slice_sizes = params["dimension_numbers"], params["slice_sizes"]
    max_starts = [operand.shape[axis] - slice_sizes[axis] for axis in dimensions.start_index_map]
    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        # An invalid index reads an appended slice of the fill value, which is faster than a mask.
        axis = dimensions.start_index_map[0]
        is_valid = jnp.all(starts == _clip_indices(starts, [[max_starts]]), -1, keepdims=True)
        starts = jnp.where(is_valid, starts.astype(int), operand.shape[axis])
        padding = [(0, slice_sizes[axis] * (i == axis), 0) for i in range(operand.ndim)]
        operand = lax.pad(operand, np.asarray(params["fill_value"], operand.dtype), padding)
    # XLA would otherwise fuse the operand's elementwise producers, and evaluate them per edge.
    operand = lax.optimization_barrier(operand)
    dimensions = dimensions._replace(offset_dims=tuple(range(1, 1 + len(dimensions.offset_dims))))
    return lambda slots: lax.gather(operand, starts[slots], dimensions, slice_sizes, mode="clip")


def _clip_indices(indices: Array, maximum: Any) -> Array:
    """Clip to the range from 0 to `maximum`, which may exceed that of the dtype."""
    maximum = np.minimum(maximum, min(jnp.iinfo(indices.dtype).max, 2**63 - 1))
    return jnp.clip(indices, 0, maximum.astype(indices.dtype))


def _take(x: Any, indices: _Indices) -> Array:
    x = jnp.moveaxis(x, tuple(indices), tuple(range(len(indices))))
    return x.at[*indices.values()].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _is_among(atom: Any, variables: Collection[Any]) -> bool:
    return not isinstance(atom, Literal) and atom in variables


def _list_other_axes(rank: int, axes: Collection[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]
