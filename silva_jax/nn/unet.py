"""A small U-Net (Ronneberger et al., 2015) for images of any size."""

import itertools
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from silva_jax.nn.images import Convolution

_FREQUENCIES = 8


class ImageUNet(eqx.Module):
    """A function of one `(channels, height, width)` image, with one level for each of `widths`.

    Args:
        timed: Whether it takes a second argument between 0 and 1, which shifts every level.
    """

    down: tuple[tuple[Convolution, Convolution], ...]
    up: tuple[tuple[Convolution, Convolution], ...]
    output: Convolution
    clocks: tuple[eqx.nn.Linear, ...]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        widths: Sequence[int] = (16, 32, 64),
        timed: bool = False,
        *,
        key: PRNGKeyArray,
    ):
        keys = (jax.random.fold_in(key, index) for index in itertools.count())
        self.down = tuple(
            (Convolution(a, b, 3, 2 if i else 1, key=next(keys)), Convolution(b, b, key=next(keys)))
            for i, (a, b) in enumerate(itertools.pairwise([in_channels, *widths]))
        )
        self.up = tuple(
            (Convolution(b, a, 1, key=next(keys)), Convolution(a, a, key=next(keys)))
            for a, b in itertools.pairwise(widths)
        )
        self.output = Convolution(widths[0], out_channels, 1, key=next(keys))
        self.clocks = tuple(
            eqx.nn.Linear(2 * _FREQUENCIES, width, key=next(keys)) for width in widths if timed
        )

    def __call__(self, image: Array, time: Float[Array, ""] | None = None) -> Array:
        if (time is not None) != bool(self.clocks):
            raise ValueError("A U-Net takes a time if, and only if, it was built with timed=True.")
        x, skips = jnp.moveaxis(image, 0, -1)[None], []
        for level, (enter, refine) in enumerate(self.down):
            x = enter(x)
            if time is not None:
                angles = time * jnp.arange(1, _FREQUENCIES + 1, dtype=x.dtype) * 2
                x += self.clocks[level](jnp.append(jnp.sin(angles), jnp.cos(angles)))
            x += refine(jax.nn.silu(x))
            skips.append(x)
            x = jax.nn.silu(x)
        for (narrow, refine), skip in zip(self.up[::-1], skips[-2::-1], strict=True):
            x = skip + narrow(x).repeat(2, 1).repeat(2, 2)[:, : skip.shape[1], : skip.shape[2]]
            x = jax.nn.silu(x + refine(jax.nn.silu(x)))
        return jnp.moveaxis(self.output(x)[0], -1, 0)
