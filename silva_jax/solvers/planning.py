"""Decide, from the cost of one evaluation, when Anderson steps take less time than Picard steps."""

import dataclasses
import os
from typing import NamedTuple

import jax

from silva_jax.solvers.compaction import plan_compaction
from silva_jax.solvers.problem import AccelerationPlan, Problem
from silva_jax.solvers.staging import platforms
from silva_jax.solvers.staging.cost import estimate_flops


class CostModel(NamedTuple):
    """Times, as the floating-point operations that a product does in them.

    Attributes:
        entry_flops: An Anderson step's bookkeeping, for each entry of the state.
        step_flops: The same, for each step.
        min_chunk_flops: The least evaluation of a chunk that outweighs the cost of a step.
        efficient_chunk_flops: The least that is as fast, per sample, as the whole batch.
    """

    entry_flops: float
    step_flops: float
    min_chunk_flops: float
    efficient_chunk_flops: float


# The most that the bookkeeping may cost beside one evaluation, for all samples and for the slow
# ones. Where extrapolation gains nothing, as for eigenvalues on a circle, this is the loss.
_MAX_OVERHEAD, _MAX_SLOW_SAMPLE_OVERHEAD = 0.25, 1.0


def get_cost_model() -> CostModel:
    if platforms.detect_platform().name != "cpu":
        return CostModel(2000, 5e9, 2**34, 2**36)
    core_count = os.cpu_count() or 1
    return CostModel(300, 5e5, 2**21 * core_count, 2**27 * core_count)


def plan_acceleration(problem: Problem) -> Problem:
    """Set `problem.acceleration`, if an evaluation is expensive enough."""
    if not (flops := estimate_flops(problem.transition)):
        return problem
    costs, size = get_cost_model(), sum(x.size for x in jax.tree.leaves(problem.z0))
    overhead, plan = (costs.entry_flops * size + costs.step_flops) / flops, None
    arguments = problem.transition, problem.z0, problem.space
    if overhead <= _MAX_OVERHEAD:
        compaction = plan_compaction(*arguments, int(flops // costs.efficient_chunk_flops))
        plan = AccelerationPlan(0.5 + 0.3 * overhead, compaction, waits_for_majority=False)
    elif overhead <= _MAX_SLOW_SAMPLE_OVERHEAD:
        compaction = plan_compaction(*arguments, int(flops // costs.min_chunk_flops))
        plan = compaction and AccelerationPlan(0.5, compaction, waits_for_majority=True)
    return dataclasses.replace(problem, acceleration=plan)
