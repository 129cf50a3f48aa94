"""The description of one solve, which the loop and the methods read."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from silva_jax.solvers import loops
from silva_jax.solvers.compaction import Compaction
from silva_jax.solvers.space import (
    Count,
    Mask,
    PerSample,
    Space,
    State,
    get_epsilon,
    get_scalar_dtype,
)
from silva_jax.solvers.staging import StagedTransition

type Scalar = float | Array

# Up to this rate, Picard steps are fast enough, and the error is within 12.5 residuals.
MAX_FAST_CONTRACTION = 0.92


def get_default_tolerance(state: State) -> float:
    """A relative residual that the state's least precise dtype can reach."""
    eps = get_epsilon(state)
    return 1e-10 if eps < 1e-10 else max(1e-5, 2 * eps)


class Tolerance(eqx.Module):
    """Each leaf's residual and error are to be at most `atol + rtol |f(z)|`.

    Attributes:
        rtols: One value for each leaf of the state.
        is_absolute: Whether the result reports absolute norms instead of relative ones.
    """

    rtols: tuple[Scalar, ...]
    atol: Scalar = 0.0
    is_absolute: bool = eqx.field(static=True, default=False)


def make_tolerance(state: State, rtol: Scalar | None, atol: float = 0.0) -> Tolerance:
    """With `rtol=None`, each leaf gets the default of its own dtype."""
    leaves = jax.tree.leaves(state)
    rtols = tuple(get_default_tolerance(x) if rtol is None else rtol for x in leaves)
    return Tolerance(rtols, atol, is_absolute=atol > 0 and bool(rtol == 0))


class SpectrumEstimate(NamedTuple):
    """What a solve has measured of the Jacobian `J`, which its adjoint shares.

    Attributes:
        radius: The rate at which Picard steps reduce the residual; zero if unknown.
        is_real: Whether the eigenvalues appear real, and momentum is in use.
    """

    radius: PerSample
    is_real: Mask


class KnownProperties(NamedTuple):
    """What the caller has proven of the transition.

    Attributes:
        contraction: A bound on the Lipschitz constant.
        real_spectrum: Whether the Jacobian has real eigenvalues inside (-1, 1).
    """

    contraction: float | None = None
    real_spectrum: bool = False

    @property
    def max_amplification(self) -> float:
        """The bound on `|(I - J)^-1|`, in the norm of `contraction`."""
        rate = self.contraction
        return 1 / (1 - rate) if rate is not None and rate < 1 else math.inf

    @property
    def is_contraction(self) -> bool:
        return math.isfinite(self.max_amplification)

    @property
    def is_fast_contraction(self) -> bool:
        return self.contraction is not None and self.contraction <= MAX_FAST_CONTRACTION

    @property
    def needs_fallback(self) -> bool:
        """Whether Picard steps with momentum might be too slow, or diverge."""
        return not (self.real_spectrum or self.is_fast_contraction)


class AccelerationPlan(NamedTuple):
    """When to leave Picard steps for Anderson steps.

    Attributes:
        max_picard_rate: The rate above which to do so.
        compaction: How to run Anderson steps on the active samples alone.
        waits_for_majority: Whether to wait until half of the samples have converged.
    """

    max_picard_rate: float
    compaction: Compaction | None
    waits_for_majority: bool


@dataclasses.dataclass(frozen=True)
class Problem:
    """Find `z = transition(z)`, starting from `z0`.

    Attributes:
        max_iter: The static bound on the step count, which sizes the buffers.
        step_limit: The maximum step count, at most `max_iter`. It may be traced.
        is_budgeted: Whether the user chose the step limit, so that reaching it is expected.
        indexing: The steps after which to keep the state.
        unrolled: Whether the steps themselves will be differentiated.
        spectrum: An earlier solve's estimate for the same Jacobian.
        amplification: An earlier solve's estimate of `|(I - J)^-1|`.
        anchor_transition: Maps `z` to the exact `f(z)` and a low-precision transition near `z`.
        acceleration: When Anderson steps save time, if they do on a map that is not slow.
        records_residuals: Whether to keep the residual history.
    """

    transition: StagedTransition
    z0: State
    space: Space
    tolerance: Tolerance
    max_iter: int
    step_limit: Count | int
    indexing: tuple[int, ...] = ()
    is_budgeted: bool = True
    unrolled: bool = False
    known: KnownProperties = KnownProperties()  # noqa: RUF009
    spectrum: SpectrumEstimate | None = None
    amplification: PerSample | None = None
    anchor_transition: Callable[[State], tuple[State, Callable[[State], State]]] | None = None
    acceleration: AccelerationPlan | None = None
    records_residuals: bool = True

    @property
    def is_linear(self) -> bool:
        """Whether this is `z = offset + J z`, started from `offset`, as for a derivative."""
        return self.transition.offset is not None

    @property
    def unit_roundoff(self) -> Array:
        return self.map_leaves(lambda leaf: get_epsilon(leaf) / 2)

    @property
    def has_unique_root(self) -> bool:
        """Whether the root is known not to depend on the path to it."""
        return self.is_linear or self.known.real_spectrum or self.known.is_contraction

    def fill_samples(self, value: float, *leading: int) -> Array:
        """An array of `value` for every sample, with optional leading axes."""
        dtype = {float: get_scalar_dtype(self.z0), int: jnp.int32, bool: bool}[type(value)]
        return jnp.full((*leading, *self.space.shape), value, dtype)

    def fill_leaves(self, value: float) -> Array:
        """An array of `value` for every leaf of every sample."""
        return self.fill_samples(value, len(self.tolerance.rtols))

    def stack_leaf_scalars(self, values: Iterable[Scalar]) -> Array:
        """One scalar per leaf, shaped to broadcast against per-leaf, per-sample arrays."""
        # Array constants in `custom_linear_solve` cannot be transposed under `shard_map`.
        shape, dtype = (1,) * (1 + len(self.space.shape)), get_scalar_dtype(self.z0)
        return jnp.concatenate([jnp.full(shape, value, dtype) for value in values])

    def map_leaves(self, function: Callable[[Array], float]) -> Array:
        return self.stack_leaf_scalars(map(function, jax.tree.leaves(self.z0)))

    def run_inner_loop(
        self, cond_fun: Callable, body_fun: Callable, carry: Any, max_steps: int
    ) -> Any:
        """A while loop within one step of a method."""
        carry = loops.vary(carry, self.z0)
        if not self.unrolled:
            return loops.while_loop(cond_fun, body_fun, carry, max_steps)
        return jax.checkpoint(
            lambda carry: loops.differentiable_loop(cond_fun, body_fun, carry, max_steps)
        )(carry)
