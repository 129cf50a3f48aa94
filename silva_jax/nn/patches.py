"""Sliding windows as stacks of shifted copies, which every backend runs fast at any rank.

They go one axis at a time, which halves the time to compile.
"""

import functools
import operator
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


def unfold(x: Float[Array, "..."], window: Sequence[int]) -> Float[Array, "taps ..."]:
    """What each tap sees of the windows that lie wholly inside the last axes of `x`."""
    sides = x.shape[-len(window) :]
    if any(side < size for side, size in zip(sides, window, strict=True)):
        raise ValueError(f"Expected images of size {tuple(window)} or more, got {sides}.")
    for axis, size in enumerate(window[::-1], 1):
        length = x.shape[-axis] - size + 1
        x = jnp.stack([lax.slice_in_dim(x, tap, tap + length, axis=-axis) for tap in range(size)])
    return lax.collapse(x, 0, len(window))


def fold(patches: Float[Array, "taps ..."], window: Sequence[int]) -> Float[Array, "..."]:
    """The adjoint of `unfold`: add each window back where it came from."""
    x = patches.reshape(*window, *patches.shape[1:])
    for axis, size in enumerate(window):
        after = [(0, 0)] * (len(window) - 1 - axis)
        before = [(0, 0)] * (x.ndim - 2 - len(after))
        shifted = (jnp.pad(x[tap], [*before, (tap, size - 1 - tap), *after]) for tap in range(size))
        x = functools.reduce(operator.add, shifted)
    return x
