"""Random crops and motions, for `SimulatedExamples` to make one example from."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from silva_jax.data.datasets import Item
from silva_jax.nn.warping import sample_bilinear

Stack = Float[Array, "images channels height width"]


def stack_items(items: Sequence[Item], name: str) -> np.ndarray:
    """Each item's image `name`, cut to the size of the smallest."""
    height, width = np.min([item[name].shape[-2:] for item in items], 0)
    return np.stack([item[name][..., :height, :width] for item in items])


def random_crop(images: Stack, side: int, key: PRNGKeyArray, turn: bool = True) -> Array:
    """A square from one of `images`, flipped and turned at random if `turn`."""
    if side > min(images.shape[2:]):
        raise ValueError(f"patch={side} is larger than the images, {images.shape[2:]}.")
    room = jnp.array([len(images), 1, images.shape[2] - side + 1, images.shape[3] - side + 1, 8])
    *corner, symmetry = jax.random.randint(key, (5,), 0, room)
    return turned(
        lax.dynamic_slice(images, corner, (1, images.shape[1], side, side))[0], turn * symmetry
    )


def turned(square: Array, turn: Array) -> Array:
    """One of the eight symmetries of the last two axes."""
    square = jnp.where(turn & 1, square[..., ::-1], square)
    square = jnp.where(turn & 2, square[..., ::-1, :], square)
    return jnp.where(turn & 4, square.mT, square)


def moving_scene(
    images: Stack, side: int, times: Array, speed: float, key: PRNGKeyArray
) -> tuple[Float[Array, "times channels side side"], Float[Array, "2 side side"]]:
    """An elliptical cut-out moving over a moving background, and the flow at time zero.

    Each layer drifts, turns and zooms, at a pace of its own between a standstill and `speed`.
    """
    grid = jnp.stack(jnp.meshgrid(*[jnp.arange(side) - (side - 1) / 2] * 2))

    def layer(key: PRNGKeyArray) -> tuple[Array, Array, Array]:
        """Its pixels at each time, where each began, and its flow."""
        keys = jax.random.split(key, 5)
        pace = speed * jax.random.uniform(keys[0]) ** 2
        drift = pace * jax.random.normal(keys[1], (2, 1, 1)) / 2**0.5
        strain = pace * jax.random.normal(keys[2], (2, 2)) / (4 * side)
        texture = images[jax.random.randint(keys[3], (), 0, len(images))]
        room = jnp.maximum(jnp.array(images.shape[:1:-1]) - side, 0)
        centre = (jax.random.uniform(keys[4], (2,)) * room + (side - 1) / 2)[:, None, None]

        def origins(time: Array) -> Array:
            (a, b), (c, d) = jnp.eye(2) + time * strain
            undo = jnp.array([[d, -b], [-c, a]]) / (a * d - b * c)
            return jnp.tensordot(undo, grid - time * drift, 1)

        began = jax.vmap(origins)(times)
        pixels = jax.vmap(lambda places: sample_bilinear(texture, places + centre))(began)
        return pixels, began, drift + jnp.tensordot(strain, grid, 1)

    layers, shape_key = jax.random.split(key, 3)[:2], jax.random.fold_in(key, 3)
    (back, front), (_, began), (back_flow, front_flow) = jax.vmap(layer)(layers)
    form = jax.random.normal(shape_key, (3, 2))

    def cover(places: Array) -> Array:
        reach = jnp.tensordot(form[:2], places - side / 4 * form[2, :, None, None], 1)
        return jnp.clip(side / 3 - jnp.hypot(*reach), 0, 1)

    alpha = jax.vmap(cover)(began)[:, None]
    return alpha * front + (1 - alpha) * back, jnp.where(cover(grid) > 0.5, front_flow, back_flow)
