"""Image matting: `alpha = clamp(R(alpha, E(image, trimap)))`, with the trimap's known pixels exact.

The default refiner is `R = kappa W alpha + (1 - kappa) guess`. `W` fits alpha to the colours of
each 3 x 3 window, as in closed-form matting (Levin et al., 2008), and has norm at most 1. The
encoder gives each pixel's `guess` and `kappa <= contraction`, so the root is unique for any
weights.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from silva_jax.arguments import check_counts, require_contraction
from silva_jax.layers.equilibrium import Equilibrium
from silva_jax.nn.dense import apply_part
from silva_jax.nn.functions import as_pytree
from silva_jax.nn.images import as_images
from silva_jax.nn.matting_cues import MattingEncoder
from silva_jax.nn.patches import unfold
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.solve import resolve_config

Alpha = Float[Array, "batch 1 height width"]

_WINDOW = (3, 3)
_BACKGROUND, _FOREGROUND = 0.05, 0.95
_RIDGE = 1e-6


class Propagation(NamedTuple):
    """`weights` is `kappa W`, with an entry for each pixel of the 5 x 5 neighbourhood."""

    weights: tuple[Alpha, ...]
    kappa: Alpha
    guess: Alpha

    def __call__(self, alpha: Alpha) -> Alpha:
        padded, (height, width) = jnp.pad(alpha, [(0, 0), (0, 0), (2, 2), (2, 2)]), alpha.shape[2:]
        around = (padded[..., y : y + height, x : x + width] for y in range(5) for x in range(5))
        smoothed = sum(weight * x for weight, x in zip(self.weights, around, strict=True))
        return smoothed + (1 - self.kappa) * self.guess


class MattingContext(NamedTuple):
    """Alpha lies between `lowest` and `highest`, which meet at known pixels."""

    lowest: Alpha
    highest: Alpha
    features: Float[Array, "batch hidden height width"]
    propagation: Propagation | None


def transition(
    params: "SILVAImageMattingEquilibrium", alpha: Alpha, context: MattingContext
) -> Alpha:
    if context.propagation is not None:
        proposal = context.propagation(alpha)
    else:
        both = jnp.concatenate([params.contraction * alpha, context.features], 1)
        proposal = jax.nn.sigmoid(apply_part("refiner", params.refiner, both, alpha.shape[1:]))
    inside = jnp.where(proposal >= context.highest, context.highest, proposal)
    return jnp.where(proposal <= context.lowest, context.lowest, inside)


class ColourLineRefiner(eqx.Module):
    """Turns features into a `Propagation`."""

    head: eqx.nn.Linear
    log_ridge: Float[Array, ""]

    def __init__(self, hidden_channels: int, *, key: PRNGKeyArray):
        self.head, self.log_ridge = eqx.nn.Linear(hidden_channels, 2, key=key), jnp.zeros(())

    def __call__(self, image: Array, features: Array, contraction: float) -> Propagation:
        logits = jnp.einsum("oi,bihw->obhw", self.head.weight, features)[:, :, None]
        guess, doubt = logits + self.head.bias[:, None, None, None, None]  # type: ignore[index]
        kappa = contraction * jax.nn.sigmoid(doubt + math.log(1000))
        smoother = _window_fit(image, _RIDGE * jnp.exp(jnp.clip(self.log_ridge, -5, 10)))
        # A guess a little past 0 or 1 lets the clamp make a pixel wholly clear or opaque.
        return Propagation(jnp.unstack(kappa * smoother), kappa, 1.2 * jax.nn.sigmoid(guess) - 0.1)


def _fit(image: Array, ridge: Array) -> Array:
    return _smoother(_colour_basis(image, ridge))


_window_fit = jax.custom_jvp(_fit)


@functools.partial(_window_fit.defjvp, symbolic_zeros=True)
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The ridge is one number, so its slope is cheaper to carry forward than to sum backward."""
    (image, ridge), (image_change, ridge_change) = primals, tangents
    value, slope = jax.jvp(functools.partial(_fit, image), (ridge,), (ridge,))
    changes = [] if isinstance(ridge_change, SymbolicZero) else [slope * (ridge_change / ridge)]
    if not isinstance(image_change, SymbolicZero):
        changes.append(jax.jvp(lambda image: _fit(image, ridge), (image,), (image_change,))[1])
    return value, sum(changes[1:], changes[0])


def _colour_basis(image: Array, ridge: Array) -> list[Array]:
    """Gram-Schmidt on each window's centred colours, lengthened by the rows of the ridge."""
    basis: list[Array] = []
    for channel, row in enumerate(jnp.sqrt(ridge) * jnp.eye(image.shape[1], dtype=image.dtype)):
        windows = unfold(image[:, channel, None], _WINDOW)
        tail = jnp.broadcast_to(row[:, None, None, None, None], (len(row), *windows.shape[1:]))
        vector = jnp.concatenate([windows - windows.mean(0), tail])
        for earlier in basis:
            vector -= earlier * jnp.sum(earlier * vector, 0)
        basis.append(vector * lax.rsqrt(jnp.sum(vector**2, 0)))
    return [vector[:9] for vector in basis]


def _smoother(basis: list[Array]) -> Float[Array, "25 batch 1 height width"]:
    """`W = I - L / 9`, where `L` sums over the windows what is left after projecting on `basis`."""
    unexplained = (jnp.eye(9, dtype=basis[0].dtype) - 1 / 9)[..., None, None, None, None]
    rows = (unexplained - sum(b * b[:, None] for b in basis)).reshape(9, 3, 3, *basis[0].shape[1:])
    laplacian = sum(
        jnp.pad(row, [(2 - y, y), (2 - x, x), (0, 0), (0, 0), (y, 2 - y), (x, 2 - x)])
        for row, (y, x) in zip(
            jnp.unstack(rows), itertools.product(range(3), range(3)), strict=True
        )
    )
    return (jnp.arange(25) == 12)[:, None, None, None, None] - lax.collapse(laplacian, 0, 2) / 9  # type: ignore[arg-type]


class SILVAImageMattingEquilibrium(Equilibrium):
    """`model(image, trimap)` gives alpha, between 0 and 1.

    A trimap runs from 0 (background) to 1 or 255 (foreground), with anything between unknown. It
    may have one channel, three equal ones, or no channel axis.

    Args:
        contraction: Nearer 1 it propagates further, and float32 pins the root down less well.
        encoder: From one image with its trimap as a last channel, to `hidden_channels` features.
        refiner: From `concatenate([contraction * alpha, features])` to alpha's logit. The root is
            then unique only if it is tame enough.
    """

    encoder: Callable[[Array], Array]
    refiner: Callable
    image_channels: int = eqx.field(static=True)
    hidden_channels: int = eqx.field(static=True)
    contraction: float = eqx.field(static=True)
    config: SolverConfig = eqx.field(static=True)

    def __init__(
        self,
        image_channels: int = 3,
        hidden_channels: int = 16,
        *,
        contraction: float = 0.998,
        encoder: Callable | None = None,
        refiner: Callable | None = None,
        config: SolverConfig | None = None,
        key: PRNGKeyArray,
    ):
        check_counts(image_channels=image_channels, hidden_channels=hidden_channels)
        keys = jax.random.split(key)
        self.encoder = as_pytree(encoder or MattingEncoder(hidden_channels, key=keys[0]))
        self.refiner = as_pytree(refiner or ColourLineRefiner(hidden_channels, key=keys[1]))
        self.image_channels, self.hidden_channels = image_channels, hidden_channels
        self.contraction, self.config = require_contraction(contraction), resolve_config(config)

    def context(self, image: ArrayLike, trimap: ArrayLike) -> MattingContext:  # type: ignore[override]
        image = as_images("images", image, self.image_channels)
        lowest, highest = _limits(jnp.asarray(trimap), image)
        both = jnp.concatenate([image, (lowest + highest) / 2], 1)
        shape = self.hidden_channels, *image.shape[2:]
        features, propagation = apply_part("encoder", self.encoder, both, shape), None
        if isinstance(self.refiner, ColourLineRefiner):
            propagation = self.refiner(image, features, self.contraction)
        return MattingContext(lowest, highest, features, propagation)

    def initial_state(self, context: MattingContext) -> Alpha:
        guess = 0.5 if context.propagation is None else context.propagation.guess
        return jnp.clip(guess, context.lowest, context.highest)

    transition = transition

    def readout(self, alpha: Alpha, context: MattingContext) -> Alpha:
        # An accelerated step can overshoot by the tolerance; the gradient stays that of the root.
        exact = lax.stop_gradient(jnp.clip(alpha, context.lowest, context.highest))
        return exact + (alpha - lax.stop_gradient(alpha))

    def lipschitz_constant(self) -> float | None:
        return self.contraction if isinstance(self.refiner, ColourLineRefiner) else None

    def has_real_spectrum(self) -> bool:
        return isinstance(self.refiner, ColourLineRefiner)


def _limits(trimap: Array, image: Array) -> tuple[Alpha, Alpha]:
    batch, _, *size = image.shape
    if trimap.shape not in [(batch, *middle, *size) for middle in ((), (1,), (3,))]:
        raise ValueError(f"Expected trimaps of shape {(batch, 1, *size)}, got {trimap.shape}.")
    grey = trimap.reshape(batch, -1, *size).astype(jnp.float32).mean(1, keepdims=True)
    peak = grey.max((1, 2, 3), keepdims=True)
    grey = eqx.error_if(
        grey / jnp.where(peak > 300, 65535, jnp.where(peak > 1.5, 255, 1)),
        (peak > 1.5) & (peak <= 255 * _BACKGROUND),
        "The trimap holds class numbers or palette indices. Give 0 for background, 128 for unknown "
        "and 255 for foreground, as read_trimap does.",
    )
    return (grey >= _FOREGROUND).astype(image.dtype), (grey > _BACKGROUND).astype(image.dtype)
