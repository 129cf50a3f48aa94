"""The default matting encoder, and the likely foreground and background colours that it reads."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from silva_jax.nn.images import Picture
from silva_jax.nn.unet import ImageUNet

Known = Bool[Array, "1 height width"]

_FAR = 100.0
_SAMPLERS = 2


def fill_smoothly(image: Picture, known: Known) -> Picture:
    """Spread the known pixels over the rest, through a pyramid (Gortler et al., 1996)."""

    def fill(sums: Array) -> Array:
        (channels, height, width), weights = sums.shape, sums[-1:]
        mean = sums[:-1] / jnp.maximum(weights, 1e-6)
        if max(height, width) <= 2:
            overall = sums[:-1].sum((1, 2), keepdims=True) / jnp.maximum(weights.sum(), 1e-6)
            return jnp.broadcast_to(overall, mean.shape)
        padded = jnp.pad(sums, [(0, 0), (0, -height % 4), (0, -width % 4)])
        coarse = fill(padded.reshape(channels, -1, 4, padded.shape[2] // 4, 4).sum((2, 4)) / 2)
        spread = jax.image.resize(coarse, (channels - 1, *padded.shape[1:]), "linear")
        trust = jnp.minimum(weights, 1)
        return trust * mean + (1 - trust) * spread[:, :height, :width]

    return fill(jnp.concatenate([image, jnp.ones_like(image[:1])]) * known)


def colour_candidates(image: Picture, known: Known) -> tuple[Array, Array]:
    """Five guesses at each pixel's colour, and how far off each was found.

    Four are the nearest known pixel up, down, left and right. The last is the smooth fill, which
    also stands in where a direction has no known pixel.
    """
    smooth, colours, distances = fill_smoothly(image, known), [], []
    for axis in (1, 2):
        places, size = lax.broadcasted_iota(int, known.shape, axis), known.shape[axis]
        before = lax.cummax(jnp.where(known, places, -1), axis)
        after = lax.cummin(jnp.where(known, places, size), axis, reverse=True)
        for nearest in (before, after):
            found = (nearest >= 0) & (nearest < size)
            colours += [
                jnp.where(found, jnp.take_along_axis(image, nearest, axis, mode="clip"), smooth)
            ]
            distances += [jnp.where(found, jnp.minimum(jnp.abs(nearest - places), _FAR), _FAR)]
    distances.append(jnp.min(jnp.stack(distances), 0))
    return jnp.stack([*colours, smooth]), jnp.stack(distances)[:, 0].astype(image.dtype)


class MattingEncoder(eqx.Module):
    """A U-Net on what colour sampling suggests (after Wang and Cohen, 2007).

    Each pair of a likely foreground and background colour implies an alpha. Learned scores weigh
    the pairs, and the network sees their mean, spread and misfit, but no colour itself.
    """

    scores: Float[Array, "samplers 4"]
    network: ImageUNet

    def __init__(self, hidden_channels: int = 16, *, key: PRNGKeyArray):
        self.scores = jnp.array([[-1.0, 0.5, -0.5, 0.0], [-2.0, 1.0, 0.0, 2.0]])
        widths = hidden_channels, 3 * hidden_channels // 2, 2 * hidden_channels, 2 * hidden_channels
        self.network = ImageUNet(4 * _SAMPLERS + 8, hidden_channels, widths, key=key)

    def __call__(self, image_and_trimap: Array) -> Array:
        image, trimap = image_and_trimap[:-1], image_and_trimap[-1:]
        known = jnp.stack([trimap == 1, trimap == 0])
        (front, back), reach = jax.vmap(colour_candidates, (None, 0))(image, known)
        span, offset, reach = front[:, None] - back, image - back, jnp.log1p(reach)
        contrast = jnp.sum(span**2, 2) + 1e-4
        alpha = jnp.clip(jnp.sum(offset * span, 2) / contrast, 0, 1)
        misfit = jnp.log(jnp.sum((offset - alpha[:, :, None] * span) ** 2, 2) + 1e-4)
        traits = [misfit, jnp.log(contrast), reach[0, :, None] + reach[1], jnp.abs(2 * alpha - 1)]

        cues = [2 * trimap[0] - 1, known.any(0)[0], 2 * alpha[-1, -1] - 1, *reach[:, -1] / 2]
        cues += [misfit[-1, -1] / 3 + 2]
        cues += [jnp.log(jnp.sum((image - x) ** 2, 1).min(0) + 1e-4) / 3 + 2 for x in (front, back)]
        for scores in self.scores:
            logits = sum(score * trait for score, trait in zip(scores, traits, strict=True))
            weights = jax.nn.softmax(logits, (0, 1))
            mean, square, fit, gap = (
                jnp.sum(weights * x, (0, 1)) for x in (alpha, alpha**2, *traits[:2])
            )
            cues += [4 * mean - 2, 8 * (square - mean**2), fit / 3 + 2, gap / 3 + 1]
        return self.network(jnp.stack(cues).astype(image.dtype))
