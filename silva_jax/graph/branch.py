"""What the built-in terms of a SILVA layer have in common.

Each maps the `(nodes, dim)` state to the same shape. Those that attend, gate or pick neighbours do
so by the stimulus, which is fixed for the solve. They are then linear in the state, so a layer can
make them contract, and the choosing is done once. With `dynamic=True` they choose by the state
itself at every step, which can cycle and has no guarantee.
"""

import abc
from collections.abc import Iterable

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from silva_jax.nn.bounds import shrinkage, spectral_norm_bound
from silva_jax.nn.dense import apply_linear

Nodes = Float[Array, "nodes dim"]
Bound = Float[Array, ""]

# The largest Euclidean norm of a row, and the Euclidean norm of all entries.
ROWS, FROBENIUS = frozenset({"rows"}), frozenset({"frobenius"})


class BoundedBranch(eqx.Module):
    """A branch that knows its Lipschitz constant, so that a layer can scale it to contract."""

    @abc.abstractmethod
    def lipschitz_bound(self) -> Bound: ...

    def norms(self) -> frozenset[str]:
        """The norms in which the bound is proven: `"rows"`, `"frobenius"`, both or neither."""
        return ROWS | FROBENIUS


class ChoosingBranch(BoundedBranch):
    dynamic: eqx.AbstractVar[bool]

    def guide(self, y: Nodes, stimulus: Nodes | None) -> Nodes:
        """What to choose by."""
        return y if self.dynamic or stimulus is None else stimulus

    def norms(self) -> frozenset[str]:
        return frozenset() if self.dynamic else ROWS | FROBENIUS


def common_scale(branches: Iterable[object], contraction: float | None) -> Bound:
    """The factor that brings the sum of the branches' bounds down to `contraction`."""
    if contraction is None:
        return jnp.ones(())
    bound = sum(b.lipschitz_bound() for b in branches if isinstance(b, BoundedBranch))
    return shrinkage(bound, contraction)


def share_a_norm(branches: Iterable[object]) -> bool:
    """Whether there is one norm in which every branch's bound is proven."""
    norms = [b.norms() if isinstance(b, BoundedBranch) else frozenset() for b in branches]
    return bool((ROWS | FROBENIUS).intersection(*norms))


class SelfInteraction(BoundedBranch):
    """`W y`, node by node."""

    linear: eqx.nn.Linear

    def __init__(self, dim: int, *, key: PRNGKeyArray):
        self.linear = eqx.nn.Linear(dim, dim, use_bias=False, key=key)

    def __call__(self, y: Nodes) -> Nodes:
        return apply_linear(self.linear, y)

    def lipschitz_bound(self) -> Bound:
        return spectral_norm_bound(self.linear.weight)


class IdentityTerm(BoundedBranch):
    """`y` itself."""

    def __call__(self, y: Nodes) -> Nodes:
        return y

    def lipschitz_bound(self) -> Bound:
        return jnp.ones(())
