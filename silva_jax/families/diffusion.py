"""Diffusion restoration (after Cao et al.): a whole reverse chain, solved as one root.

The state holds `x_T ... x_0`, and one sweep denoises every step in one batch. Each step depends
only on earlier ones and on a share `eta < 1` of itself, so the root is unique for any denoiser. It
is what the sequential sampler gives, so the solve starts from that.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from silva_jax.arguments import check_choice, check_counts
from silva_jax.layers.equilibrium import Equilibrium
from silva_jax.nn.dense import apply_part
from silva_jax.nn.functions import as_pytree, required_arguments
from silva_jax.nn.images import Pictures, as_images, as_mask
from silva_jax.nn.unet import ImageUNet
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.solve import resolve_config

Chain = Literal["masked", "ddnm"]
Trajectory = Float[Array, "batch timesteps channels height width"]

# A triangular system is exact after one plain sweep per step; extrapolation only upsets it.
_SWEEPS = SolverConfig(solver="picard", backward_solver="picard")


class ChainContext(NamedTuple):
    """`observed` is zero where `known` is not set. `kicks` is the noise added at each step."""

    observed: Pictures
    known: Bool[Array, "batch channels height width"]
    noise: Pictures
    kicks: Trajectory | None


def transition(
    params: "SILVADiffusionRestorationEquilibrium", chain: Trajectory, context: ChainContext
) -> Trajectory:
    later = _reverse_steps(params, chain, params.levels(chain.dtype), context, params.eta)
    return jnp.concatenate([context.noise[:, None], later], 1)


def _reverse_steps(
    params: "SILVADiffusionRestorationEquilibrium",
    chain: Trajectory,
    levels: Array,
    context: ChainContext,
    damping: float,
) -> Trajectory:
    """All but the first state of a stretch of the chain, which begins at `context.noise`."""
    observed, known, first = (x[:, None] for x in context[:3])
    now, then = levels[:-1, None, None, None], levels[1:, None, None, None]
    each = jnp.tile(levels[:-1], len(chain))
    predicted = params.predict(lax.collapse(chain[:, :-1], 0, 2), each).reshape(chain[:, 1:].shape)
    if params.chain == "masked":
        return jnp.where(known, observed, (1 - damping) * predicted + damping * chain[:, 1:])

    # In units of its signal, each unknown pixel is a running sum, so news travels in one sweep.
    renoise = (1 - params.eta**2) ** 0.5 * predicted
    renoise = renoise if context.kicks is None else renoise + params.eta * context.kicks
    added, removed = jnp.sqrt(1 / then - 1) * renoise, jnp.sqrt(1 / now - 1) * predicted
    unknown = first * lax.rsqrt(now[0]) + jnp.cumsum(added - removed, 1)
    return jnp.sqrt(then) * jnp.where(known, observed + added, unknown)


class TimeConditionedDenoiser(eqx.Module):
    """A U-Net that takes one noisy image and its signal level `a`, and predicts the noise.

    Inside it predicts the velocity (Salimans and Ho, 2022), which is well scaled at every level.
    """

    network: ImageUNet

    def __init__(self, channels: int, widths: Sequence[int] = (16, 32, 64), *, key: PRNGKeyArray):
        self.network = ImageUNet(channels, channels, widths, timed=True, key=key)

    def __call__(self, image: Array, level: Float[Array, ""]) -> Array:
        velocity = self.network(image, jnp.arccos(jnp.sqrt(level)) * (2 / jnp.pi))
        return jnp.sqrt(1 - level) * image + jnp.sqrt(level) * velocity


class SILVADiffusionRestorationEquilibrium(Equilibrium):
    """`model(degraded, mask, initial_noise)` fills in the pixels where `mask` is zero.

    The others come back exactly. With `key=`, the noise is drawn; otherwise `initial_noise`
    defaults to the degraded image, and DDNM adds none on the way.

    Args:
        timesteps: The states in the chain, the first being the noise.
        chain: `"masked"` is `x- = M y + (1 - M) ((1 - eta) D(x) + eta x-)`. `"ddnm"` is the
            sampler of Wang, Yu and Zhang, in which `eta` is the share of fresh noise.
        denoiser: `(image, signal_level) -> noise`. The masked chain also takes `image -> image`.
        signal_levels: One cumulative signal level per state, rising to 1. By default a cosine.
    """

    denoiser: Callable
    channels: int = eqx.field(static=True)
    signal_levels: tuple[float, ...] = eqx.field(static=True)
    chain: Chain = eqx.field(static=True)
    eta: float = eqx.field(static=True)
    config: SolverConfig = eqx.field(static=True)

    def __init__(
        self,
        channels: int,
        timesteps: int,
        *,
        denoiser: Callable | None = None,
        eta: float = 0.15,
        chain: Chain = "masked",
        signal_levels: Sequence[float] | None = None,
        config: SolverConfig | None = None,
        key: PRNGKeyArray,
    ):
        check_counts(channels=channels, timesteps=timesteps)
        check_choice("chain", chain, Chain)
        if not (0 <= eta < 1 or (eta, chain) == (1, "ddnm")):
            raise ValueError(f"eta must be at least 0, and below 1 in the masked chain; got {eta}.")
        default = np.cos(np.linspace(0.92 * np.pi / 2, 0, timesteps)) ** 2
        levels = np.array(default if signal_levels is None else signal_levels, float)
        if (
            levels.shape != (timesteps,)
            or levels[-1] != 1
            or (np.diff(levels, prepend=0) <= 0).any()
        ):
            raise ValueError("Expected 2 or more timesteps, with signal_levels that rise to 1.")
        self.denoiser = as_pytree(denoiser or TimeConditionedDenoiser(channels, key=key))
        if chain == "ddnm" and required_arguments(self.denoiser) < 2:
            raise ValueError("The DDNM chain needs a denoiser of (image, signal_level).")
        self.channels, self.signal_levels = channels, tuple(levels.tolist())
        self.chain, self.eta, self.config = chain, eta, resolve_config(config or _SWEEPS)

    def levels(self, dtype: jnp.dtype) -> Float[Array, " timesteps"]:
        return jnp.asarray(self.signal_levels, dtype)

    def predict(self, noisy: Pictures, levels: Float[Array, " batch"]) -> Pictures:
        """What the chain needs: the noise for DDNM, and the clean image for the masked chain."""
        return self._noise(noisy, levels) if self.chain == "ddnm" else self.denoise(noisy, levels)

    def denoise(self, noisy: Pictures, levels: Float[Array, " batch"]) -> Pictures:
        """The clean images that the denoiser implies. Train on this, not through the chain."""
        if required_arguments(self.denoiser) < 2:
            return apply_part("denoiser", self.denoiser, noisy, noisy.shape[1:])
        level = levels[:, None, None, None]
        return (noisy - jnp.sqrt(1 - level) * self._noise(noisy, levels)) * lax.rsqrt(level)

    def _noise(self, noisy: Pictures, levels: Array) -> Pictures:
        pairs = noisy, levels
        return apply_part("denoiser", lambda pair: self.denoiser(*pair), pairs, noisy.shape[1:])

    def context(  # type: ignore[override]
        self,
        degraded: ArrayLike,
        mask: ArrayLike | None = None,
        initial_noise: ArrayLike | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> ChainContext:
        y = as_images("images", degraded, self.channels)
        known = jnp.ones(y.shape, bool) if mask is None else as_mask(mask)
        size = y.shape[2:]
        if known.shape not in (size, (1, 1, *size), (len(y), 1, *size), y.shape):
            raise ValueError(
                f"Expected a mask of shape {size}, {(len(y), 1, *size)} or {y.shape}; got "
                f"{known.shape}."
            )
        observed, kicks = jnp.where(known, y, 0), None
        noise = observed if initial_noise is None else jnp.asarray(initial_noise, y.dtype)
        if noise.shape != y.shape:
            raise ValueError(f"Expected initial_noise of shape {y.shape}, got {noise.shape}.")
        if key is not None:
            draws = jax.random.normal(key, (len(y), len(self.signal_levels), *y.shape[1:]), y.dtype)
            noise, kicks = draws[:, 0] if initial_noise is None else noise, draws[:, 1:]
        return ChainContext(observed, jnp.broadcast_to(known, y.shape), noise, kicks)

    def initial_state(self, context: ChainContext) -> Trajectory:
        """The sequential sampler, which finds the root for the work of one sweep."""

        def step(x: Pictures, now: tuple) -> tuple[Pictures, Pictures]:
            here = context._replace(noise=x, kicks=now[1])
            return (_reverse_steps(self, jnp.stack([x, x], 1), now[0], here, 0.0)[:, 0],) * 2

        levels = self.levels(context.noise.dtype)
        kicks = None if context.kicks is None else context.kicks.swapaxes(0, 1)[:, :, None]
        _, later = lax.scan(step, context.noise, (jnp.stack([levels[:-1], levels[1:]], 1), kicks))
        return jnp.concatenate([context.noise[:, None], later.swapaxes(0, 1)], 1)

    transition = transition

    def readout(self, chain: Trajectory, context: ChainContext) -> Pictures:
        return jnp.where(context.known, context.observed, chain[:, -1])
