"""Terms for the right-hand side of a PDE. Each is a function of one state."""

from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from silva_jax.arguments import check_choice, check_count, check_counts
from silva_jax.nn.bounds import shrinkage, spectral_norm_bound

Boundary = Literal["periodic", "dirichlet", "neumann"]


class Diffusion(eqx.Module):
    """`coefficient` times the second differences along the last `dims` axes.

    Args:
        boundary: `"dirichlet"` holds zero one step outside the grid, and `"neumann"` lets nothing
            cross half a step outside it.
    """

    coefficient: float = eqx.field(static=True)
    spacing: float = eqx.field(static=True)
    dims: int = eqx.field(static=True, default=1)
    boundary: Boundary = eqx.field(static=True, default="periodic")

    def __check_init__(self) -> None:
        check_count("dims", self.dims)
        check_choice("boundary", self.boundary, Boundary)
        if not (self.coefficient >= 0 and self.spacing > 0):
            raise ValueError("coefficient must be 0 or more, and spacing positive.")

    @property
    def explicit_limit(self) -> float:
        """The longest step at which forward Euler is stable."""
        return self.spacing**2 / (2 * self.dims * self.coefficient)

    def __call__(self, u: Array) -> Array:
        mode = {"periodic": "wrap", "dirichlet": "constant", "neumann": "edge"}[self.boundary]
        differences = (
            jnp.diff(jnp.pad(u, [(int(a == axis),) * 2 for a in range(u.ndim)], mode), 2, axis)
            for axis in self._axes(u)
        )
        return self.coefficient / self.spacing**2 * sum(differences, jnp.zeros_like(u))

    def resolve(self, u: Array, step: float) -> Array:
        """`(I - step D)^-1 u`, exactly."""
        return self._solve_by_fft(u, None, step)

    def compute_increment(self, u: Array, source: Array, step: float) -> Array:
        """`resolve(u + source, step) - u`, without the rounding error of the sum or difference."""
        if self.boundary != "dirichlet":
            # Constants have no increment, and an offset would add its rounding error to the FFT.
            u = u - lax.stop_gradient(u.mean(self._axes(u), keepdims=True))
        return self._solve_by_fft(source, u, step)

    def _solve_by_fft(self, source: Array, u: Array | None, step: float) -> Array:
        """`(I - step D)^-1 (source + step D u)`, where a missing `u` is zero."""
        axes, extended = self._axes(source), self._extend_periodically(source)
        sides = extended.shape[-self.dims :]
        frequencies = np.ix_(*map(np.fft.fftfreq, sides[:-1]), np.fft.rfftfreq(sides[-1]))
        rates = sum(4 * np.sin(np.pi * f) ** 2 for f in frequencies) * self.coefficient
        stiffness = step * rates / self.spacing**2
        gains = jnp.asarray(1 / (1 + stiffness), extended.dtype)
        spectrum = jnp.fft.rfftn(extended, axes=axes) * gains
        if u is not None:
            losses = jnp.asarray(stiffness / (1 + stiffness), extended.dtype)
            spectrum -= jnp.fft.rfftn(self._extend_periodically(u), axes=axes) * losses
        solved = jnp.fft.irfftn(spectrum, sides, axes)
        return solved[tuple(map(slice, source.shape))].astype(source.dtype)

    def _extend_periodically(self, u: Array) -> Array:
        """Append the reflections that make the boundary condition periodic, in float32 or wider."""
        extended = u.astype(jnp.promote_types(u.dtype, jnp.float32))
        for axis in self._axes(u):
            zero = 0 * lax.slice_in_dim(extended, 0, 1, axis=axis)
            mirror = jnp.flip(extended, axis)
            padding = {"periodic": [], "dirichlet": [zero, -mirror, zero], "neumann": [mirror]}
            extended = jnp.concatenate([extended, *padding[self.boundary]], axis)
        return extended

    def _axes(self, u: Array) -> tuple[int, ...]:
        if u.ndim < self.dims:
            raise ValueError(f"Expected a state with {self.dims} axes or more, got {u.shape}.")
        return tuple(range(u.ndim - self.dims, u.ndim))


class Reaction(eqx.Module):
    """A small network on the channels at each point of a `(channels, *space)` state.

    Its slope is at most `rate_bound`, so a step with `theta dt rate_bound < 1` has one root.
    """

    inner: Float[Array, "hidden channels"]
    shifts: Float[Array, " hidden"]
    outer: Float[Array, "channels hidden"]
    offset: Float[Array, " channels"]
    rate_bound: float = eqx.field(static=True)

    def __init__(
        self, channels: int = 1, hidden_dim: int = 16, rate_bound: float = 8.0, *, key: PRNGKeyArray
    ):
        check_counts(channels=channels, hidden_dim=hidden_dim)
        keys = jax.random.split(key)
        self.inner = jax.random.normal(keys[0], (hidden_dim, channels))
        self.inner *= 2.5 / jnp.linalg.norm(self.inner, axis=1, keepdims=True)
        self.shifts = jax.random.uniform(keys[1], (hidden_dim,), minval=-3, maxval=3)
        self.outer, self.offset = jnp.full((channels, hidden_dim), 0.01, float), jnp.zeros(channels)
        self.rate_bound = rate_bound

    def __call__(self, u: Array) -> Array:
        if u.shape[:1] != self.offset.shape:
            raise ValueError(f"Expected a state with {len(self.offset)} channels, got {u.shape}.")
        # `|outer| |inner|` bounds the Jacobian entry by entry, and so in the spectral norm.
        slopes = jnp.abs(self.outer) @ jnp.abs(self.inner)
        scale = shrinkage(spectral_norm_bound(slopes), self.rate_bound)
        hidden = jnp.tanh(self.inner @ u.reshape(len(u), -1) + self.shifts[:, None])
        return (scale * self.outer @ hidden + self.offset[:, None]).reshape(u.shape)
