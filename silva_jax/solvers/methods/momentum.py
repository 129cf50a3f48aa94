"""The second-order Richardson step of Golub and Varga (1961): when it applies, and its parameter.

For real eigenvalues, `z+ = f(z) + b (f(z) - z-)` turns a rate of `1 - d` into about
`1 - sqrt(2 d)`, and needs no inner products.
"""

from typing import NamedTuple

import jax.numpy as jnp

from silva_jax.solvers import loops
from silva_jax.solvers.loop_state import EvaluatedIterate
from silva_jax.solvers.problem import Problem, SpectrumEstimate
from silva_jax.solvers.space import (
    Count,
    Mask,
    PerLeaf,
    PerSample,
    State,
    safe_divide,
    safe_sqrt,
    subtract,
)

# Keeps the momentum below 1 when the residual is on a plateau.
_MAX_RADIUS_ESTIMATE = 0.9995


class Block(NamedTuple):
    """The steps since the last residual check.

    Attributes:
        start_z: The iterate at that check, if the problem may have several roots.
        start_norms: The norms of `start_residual`; zero for the samples that did not move.
        previous_z: The iterate one step before the block's end.
    """

    start_z: State
    start_residual: State
    start_norms: PerLeaf
    previous_z: State
    num_steps: Count


def compute_momentum(spectrum: SpectrumEstimate) -> PerSample:
    """The optimal `b` for eigenvalues in `[-radius, radius]`. The rate is then `sqrt(b)`."""
    radius = jnp.where(spectrum.is_real, spectrum.radius, 0)
    return (radius / (1 + safe_sqrt(1 - radius**2))) ** 2


def estimate_radius(problem: Problem, spectrum: SpectrumEstimate, rate: PerSample) -> PerSample:
    """The spectral radius of the Jacobian that explains a block's rate."""
    radius, momentum = spectrum.radius, compute_momentum(spectrum)
    rate = jnp.maximum(rate, 1e-10)
    # Under momentum, a mode of eigenvalue `e` decays at the root `q` of `q^2 - (1 + b) e q + b`.
    implied_radius = (rate**2 + momentum) / ((1 + momentum) * rate)
    implied_radius = jnp.clip(implied_radius, radius, 1 - (1 - radius) / 6)
    # Optimal momentum has a transient before it reaches the rate `b^0.5`, so allow `b^0.35`.
    implied_radius = jnp.where(rate > momentum**0.35, implied_radius, radius)
    max_radius = min(problem.known.contraction or 1, _MAX_RADIUS_ESTIMATE)
    return jnp.minimum(jnp.where(spectrum.is_real, implied_radius, rate), max_radius)


def classify_eigenvalues(
    problem: Problem, iterate: EvaluatedIterate, block: Block, is_needed: Mask
) -> tuple[Mask, Mask]:
    """Whether the dominant eigenvalues appear real, and whether they appear negative.

    The block's last step is `J^n` times its first, with `n` even, so the two point the same way if
    the eigenvalues are real. The next step is `J` times the last.
    """
    space, false = iterate.space, problem.fill_samples(False)
    if problem.known.real_spectrum:
        return ~false, false

    def compare_steps(_: tuple) -> tuple[Mask, Mask]:
        step = space.divide_by_scale(subtract(iterate.z, block.previous_z), iterate.norm)
        length = safe_sqrt(space.dot(step, step))
        start_norm = space.combine_leaf_norms(block.start_norms)
        first_cosine = safe_divide(space.dot(step, block.start_residual), length * start_norm)
        next_cosine = safe_divide(space.dot(step, iterate.residual), length * iterate.norm)
        # Samples share weights, so their mean cosine has less variance than each sample's own.
        mean_cosine = jnp.sum(first_cosine, where=is_needed) / jnp.maximum(is_needed.sum(), 1)
        return first_cosine + mean_cosine > 1, next_cosine < -0.9

    carry = loops.vary((false, false), iterate.z)
    return loops.update_if_any(jnp.any(is_needed), compare_steps, carry)


def measure_block_distance(iterate: EvaluatedIterate, block: Block, is_needed: Mask) -> PerSample:
    """The distance from the block's start, in units of the residual there."""
    space, start_norm = iterate.space, iterate.space.combine_leaf_norms(block.start_norms)

    def measure_distance(_: PerSample) -> PerSample:
        step = space.divide_by_scale(subtract(iterate.z, block.start_z), start_norm)
        return safe_sqrt(space.dot(step, step))

    zeros = loops.vary(jnp.zeros_like(start_norm), iterate.z)
    return loops.update_if_any(jnp.any(is_needed), measure_distance, zeros)
