"""Snapshot compressive imaging (after Zhao, Zheng and Yuan), for `y = sum_b M_b v_b`:

    w = v + eta Phi'(Phi Phi')^-1 (y - Phi v),    v = w + lambda P(w)

The first step never expands. The default `I + P` is a space-time `RidgePrior`, which contracts in
all the directions that the snapshot does not see, so the root is unique for any weights.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from silva_jax.arguments import check_count
from silva_jax.layers.equilibrium import Equilibrium
from silva_jax.nn.dense import apply_part
from silva_jax.nn.functions import as_pytree
from silva_jax.nn.images import as_intensities
from silva_jax.nn.priors import Prior, RidgePrior, prior_constant
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.solve import resolve_config
from silva_jax.solvers.space import safe_divide

Video = Float[Array, "batch frames height width"]


class SnapshotContext(NamedTuple):
    """`inverse` is `Phi'(Phi Phi')^-1`, and zero at pixels that no mask covers."""

    snapshot: Float[Array, "batch height width"]
    masks: Video
    inverse: Video


def _transmission(masks: ArrayLike) -> Array:
    """Whole-number masks are wide open at their peak, whether that is 1 or 255."""
    masks = jnp.asarray(masks)
    return masks / jnp.maximum(masks.max(), 1) if masks.dtype.kind in "iu" else masks


def project(video: Video, context: SnapshotContext, step: float = 1.0) -> Video:
    """With a whole step, the nearest video that gives the snapshot."""
    misfit = context.snapshot - (context.masks * video).sum(1)
    return video + step * context.inverse * misfit[:, None]


def transition(
    params: "SILVASnapshotCompressiveEquilibrium", video: Video, context: SnapshotContext
) -> Video:
    volume = project(video, context, params.step_size)[:, None]
    if isinstance(params.prior, Prior):
        correction = params.prior.correction(volume)
    else:
        correction = apply_part("prior", params.prior, volume, volume.shape[1:])
    return (volume + params.prior_scale * correction)[:, 0]


class SILVASnapshotCompressiveEquilibrium(Equilibrium):
    """`model(snapshot, masks)` gives the video. The masks are shared, or one set per snapshot.

    Args:
        prior: `P`, a function of one `(1, frames, height, width)` volume. A `Prior` stands for its
            correction `D - I`.
    """

    prior: Callable[[Array], Array]
    frames: int = eqx.field(static=True)
    step_size: float = eqx.field(static=True)
    prior_scale: float = eqx.field(static=True)
    config: SolverConfig = eqx.field(static=True)

    def __init__(
        self,
        frames: int,
        *,
        prior: Callable | None = None,
        step_size: float = 1.0,
        prior_scale: float = 1.0,
        config: SolverConfig | None = None,
        key: PRNGKeyArray,
    ):
        if not (0 < step_size < 2 and 0 < prior_scale <= 1):
            raise ValueError(
                "Expected 0 < step_size < 2 and 0 < prior_scale <= 1; got "
                f"{step_size} and {prior_scale}."
            )
        self.frames = check_count("frames", frames)
        default = RidgePrior(1, 26, (min(frames, 3), 3, 3), key=key)
        self.prior = default if prior is None else as_pytree(prior)
        self.step_size, self.prior_scale = step_size, prior_scale
        self.config = resolve_config(config)

    @staticmethod
    def measure(video: ArrayLike, masks: ArrayLike) -> Float[Array, "batch height width"]:
        return (as_intensities(video) * _transmission(masks)).sum(-3)

    def context(self, snapshot: ArrayLike, masks: ArrayLike) -> SnapshotContext:  # type: ignore[override]
        y, masks = jnp.asarray(snapshot), _transmission(masks)
        if not jnp.issubdtype(y.dtype, jnp.floating):
            raise TypeError(
                f"A snapshot is a sum of frames, so the scale of {y.dtype} values is unknown. "
                "Divide it by one frame's full scale, such as 255."
            )
        size = masks.shape[-2:]
        if masks.shape not in ((self.frames, *size), (len(y), self.frames, *size)):
            raise ValueError(
                f"Expected masks of shape ({self.frames}, height, width), frames first, with or "
                f"without a batch axis; got {masks.shape}."
            )
        if y.shape[1:] != size:
            raise ValueError(f"Expected a batch of snapshots of size {size}, got {y.shape}.")
        masks = masks.astype(y.dtype).reshape(-1, self.frames, *size)
        return SnapshotContext(y, masks, safe_divide(masks, jnp.sum(masks**2, 1, keepdims=True)))

    def initial_state(self, context: SnapshotContext) -> Video:
        """The still picture that gives the snapshot."""
        still = safe_divide(context.snapshot, context.masks.sum(1))
        return still[:, None].repeat(self.frames, 1)

    transition = transition

    def lipschitz_constant(self) -> float | None:
        constant = prior_constant(self.prior)
        return 1 - self.prior_scale * (1 - constant) if constant and constant < 1 else None

    def has_real_spectrum(self) -> bool:
        return isinstance(self.prior, RidgePrior) and self.lipschitz_constant() is not None
