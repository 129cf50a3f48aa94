"""How the solves on a batch went, as numbers that compiled code can carry, and in words."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from silva_jax.solvers.recording import Solve
from silva_jax.solvers.result import Status

# What ends a run. The codes below these are a forward solve's `Status`.
BACKWARD_FAILED = 4


NOT_FINITE = 5


class Solves(NamedTuple):
    """How the solves on one batch went, by their worst sample. All are floats.

    Attributes:
        failure: Zero, or the code of a failure that its solve's settings would have raised.
        warning: Whether a solve failed that was neither to raise nor to be ignored.
    """

    failure: Array
    warning: Array
    status: Array
    residual: Array
    iterations: Array
    evaluations: Array
    made: Array


def summarize(solves: list[Solve]) -> Solves:
    rows = [jnp.zeros(7, jnp.float32)]
    for _, result, config in solves:
        status = result.status.max()
        failure = jnp.where(config.policy.raises(status), status, 0)
        worst = failure, (status > 0) & (config.on_failure is None), status, result.residual.max()
        rows.append(
            jnp.array([*worst, result.iterations.max(), result.evaluations.sum(), 1], jnp.float32)
        )
    table = lax.stop_gradient(jnp.stack(rows))
    return Solves(*table[:, :4].max(0), *table[:, 4:].sum(0))


def describe_failure(code: int, residual: float) -> str:
    if code == NOT_FINITE:
        return "the loss or its gradient is not finite. Check the data, or lower learning_rate."
    if code == BACKWARD_FAILED:
        return "a backward solve did not converge. Bound the weights, or set jacobian_penalty."
    if code == Status.NONFINITE:
        return "a solve became non-finite. Check the data for NaN, or bound the weights."
    return (
        f"a solve did not converge ({Status(code).name}, residual {residual:.3g}). Bound the "
        "weights, set jacobian_penalty, or ask stability_report why."
    )
