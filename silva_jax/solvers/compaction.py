"""Run a method on the active samples only, in chunks of a static size.

Each chunk stops when its own samples have converged, so the slowest sample no longer sets the cost
of all. One compiled loop serves any number of active samples.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from silva_jax.solvers import loops
from silva_jax.solvers.space import Count, Mask, PerSample, Space, State
from silva_jax.solvers.staging import StagedTransition, are_rewrites_enabled
from silva_jax.solvers.staging.samples import restrict_samples

_MAX_CHUNK_COUNT = 8


class Compaction(NamedTuple):
    """`restrict` maps the indices of `chunk_size` samples to their transition."""

    chunk_size: int
    restrict: Callable[[Array], StagedTransition]


def plan_compaction(
    transition: StagedTransition, z: State, space: Space, max_chunk_count: int
) -> Compaction | None:
    """`None` unless the samples are provably independent, and fill two chunks or more."""
    if len(space.shape) != 1 or space.groups is not None or not are_rewrites_enabled():
        return None
    chunk_count = min(max_chunk_count, _MAX_CHUNK_COUNT, space.shape[0])
    if chunk_count < 2 or (restrict := restrict_samples(transition, z)) is None:
        return None
    return Compaction(math.ceil(space.shape[0] / chunk_count), restrict)


def map_active_samples[Input, Output](
    compaction: Compaction,
    function: Callable[[StagedTransition, Space, Input], Output],
    space: Space,
    is_active: Mask,
    priority: PerSample,
    inputs: Input,
    outputs: Output,
) -> Output:
    """Replace the active samples' `outputs` by those of `function`, highest `priority` first.

    Every leaf of `inputs` and `outputs` has the samples on axis 0. The last chunk is filled with
    inactive samples, or with repeated ones.
    """
    size, (count,) = compaction.chunk_size, space.shape
    order = jnp.argsort(jnp.where(is_active, -priority, jnp.inf)).astype(jnp.int32)
    order = jnp.pad(order, (0, -count % size), mode="edge")
    active_count = jnp.sum(is_active)

    def run_chunk(carry: tuple[Count, Output]) -> tuple[Count, Output]:
        offset, outputs = carry
        indices = lax.dynamic_slice_in_dim(order, offset, size)
        chunk = jax.tree.map(lambda x: x.at[indices].get(mode="promise_in_bounds"), inputs)
        weights = None if space.leaf_weights is None else space.leaf_weights[:, indices]
        chunk_space = dataclasses.replace(space, shape=(size,), leaf_weights=weights)
        results = function(compaction.restrict(indices), chunk_space, chunk)
        return offset + size, jax.tree.map(
            lambda x, y: x.at[indices].set(y, mode="promise_in_bounds"), outputs, results
        )

    carry = loops.vary((jnp.int32(0), outputs), inputs)
    return loops.while_loop(lambda carry: carry[0] < active_count, run_chunk, carry, count)[1]
