"""Changes that an objective makes to each training batch."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from silva_jax.data.examples import Batch


@dataclasses.dataclass(frozen=True)
class RandomShift:
    """An augmentation: move each image of `shape`, flattened or not, by up to `pixels` each way."""

    pixels: int
    shape: tuple[int, ...]

    def __call__(self, model: Any, batch: Batch, key: PRNGKeyArray) -> Batch:
        def crop(image: Array, corner: Array) -> Array:
            return jax.lax.dynamic_slice(image, (0, *corner), self.shape)

        (x,), border = batch.inputs, [(0, 0)] * 2 + [(self.pixels, self.pixels)] * 2
        corners = jax.random.randint(key, (len(x), 2), 0, 2 * self.pixels + 1)
        moved = jax.vmap(crop)(jnp.pad(x.reshape(-1, *self.shape), border), corners)
        return batch._replace(inputs=(moved.reshape(x.shape),))


@dataclasses.dataclass(frozen=True)
class SimulatedStates:
    """An augmentation: follow an economy's present policy from each state for up to `periods`."""

    periods: int

    def __call__(self, model: Any, batch: Batch, key: PRNGKeyArray) -> Batch:
        paths = model.simulate(*batch.inputs, self.periods, key=key)
        rows = jnp.arange(len(paths))
        return batch._replace(inputs=(paths[rows, rows % self.periods],))
