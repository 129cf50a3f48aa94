"""Reading images between their pixels. Places and flows are `(x, y)`: rightward, then downward."""

import itertools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from silva_jax.nn.images import Picture

Flow = Float[Array, "2 height width"]


def sample_bilinear(image: Picture, places: Float[Array, "2 *shape"]) -> Array:
    """Places outside the image read its nearest edge."""
    channels, height, width = image.shape
    x, y = jnp.clip(places[0], 0, width - 1), jnp.clip(places[1], 0, height - 1)
    left, top = jnp.floor(x).astype(int), jnp.floor(y).astype(int)
    # Whole pixels are gathered as rows, all four corners at once.
    rows = jnp.stack([top, jnp.minimum(top + 1, height - 1)])[:, None]
    columns = jnp.stack([left, jnp.minimum(left + 1, width - 1)])
    corners = image.reshape(channels, -1).T.at[rows * width + columns].get(mode="clip")
    across, down = (x - left)[..., None], (y - top)[..., None]
    upper, lower = corners[:, 0] + across * (corners[:, 1] - corners[:, 0])
    return jnp.moveaxis(upper + down * (lower - upper), -1, 0)


def destinations(flow: Flow) -> Flow:
    return jnp.indices(flow.shape[1:], flow.dtype)[::-1] + flow


def warp(image: Picture, flow: Flow) -> Picture:
    """`image` as seen from the frame that `flow` starts in: `result[p] = image[p + flow[p]]`."""
    return sample_bilinear(image, destinations(flow))


def correlation_lookup(
    first: Picture, second: Picture, flow: Flow, radius: int
) -> Float[Array, "offsets height width"]:
    """`first[p] . second[p + flow[p] + d] / sqrt(channels)` for each offset `d`, row by row.

    This equals a bilinear lookup in the all-pairs volume, which is never formed.
    """
    span = range(-radius, radius + 1)
    offsets = jnp.array([(x, y) for y, x in itertools.product(span, span)], flow.dtype)
    products = jax.vmap(lambda d: (first * warp(second, flow + d[:, None, None])).sum(0))(offsets)
    return products / len(first) ** 0.5


def resize_flow(flow: Float[Array, "... 2 height width"], size: tuple[int, ...]) -> Array:
    """The same motion on a grid of another size, in that grid's pixels."""
    stretch = jnp.array([size[1] / flow.shape[-1], size[0] / flow.shape[-2]], flow.dtype)
    return jax.image.resize(flow, (*flow.shape[:-2], *size), "linear") * stretch[:, None, None]
