"""Convolutions on batches of images that are held channels last."""

import itertools
import math
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from silva_jax.arguments import check_count
from silva_jax.nn.functions import as_pytree

Images = Float[Array, "batch height width channels"]
Picture = Float[Array, "channels height width"]
Pictures = Float[Array, "batch channels height width"]
Kernel = Float[Array, "size size inputs outputs"]


def init_kernel(size: int, inputs: int, outputs: int, key: PRNGKeyArray) -> Kernel:
    return jax.nn.initializers.lecun_normal()(key, (size, size, inputs, outputs))


def convolve(images: Images, kernel: Kernel, stride: int = 1) -> Images:
    """With zero padding, so that each side is divided by `stride` and rounded up."""
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(images, kernel, (stride, stride), "SAME", None, None, layout)


class Convolution(eqx.Module):
    """`convolve`, with a bias."""

    kernel: Kernel
    bias: Float[Array, " outputs"]
    stride: int = eqx.field(static=True)

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int = 3,
        stride: int = 1,
        gain: float = 1.0,
        *,
        key: PRNGKeyArray,
    ):
        self.kernel = gain * init_kernel(size, inputs, outputs, key)
        self.bias, self.stride = jnp.zeros(outputs), stride

    def __call__(self, images: Images) -> Images:
        return convolve(images, self.kernel, self.stride) + self.bias


def as_intensities(x: ArrayLike) -> Array:
    """Floats as they are, and 8-bit and 16-bit pixels scaled to lie between 0 and 1."""
    x = jnp.asarray(x)
    if x.dtype in (jnp.uint8, jnp.uint16):
        return x.astype(float) / jnp.iinfo(x.dtype).max
    if jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(
            f"The full scale of {x.dtype} pixels is unknown. Give floats between 0 and 1, or uint8."
        )
    return x * 1.0 if x.dtype == bool else x


def as_images(name: str, x: ArrayLike, channels: int) -> Pictures:
    x = as_intensities(x)
    if x.ndim != 4 or x.shape[1] != channels:
        advice = " Move the channels first." * (x.ndim == 4 and x.shape[3] == channels)
        raise ValueError(
            f"Expected {name} of shape (batch, {channels}, height, width), got {x.shape}.{advice}"
        )
    return x


def as_mask(mask: ArrayLike) -> Array:
    """Set above half of its peak, so that 0 and 1, 0 and 255, and a noisy JPEG all serve."""
    mask = jnp.asarray(mask)
    return mask if mask.dtype == bool else mask > mask.max() / 2


def check_images(x: ArrayLike, shape: tuple[int, ...]) -> Array:
    x = jnp.asarray(x)
    if x.shape[1:] != shape:
        raise ValueError(f"Expected a batch of images of shape {shape}, got {x.shape}.")
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float)


def make_stem(
    part: Callable | None,
    shape: tuple[int, ...],
    channels: int,
    stride: int | None,
    key: PRNGKeyArray,
) -> tuple[Callable, tuple[int, ...]]:
    """A function of one image, by default a 5 x 5 convolution, and its output's size."""
    if part is None:
        stride = check_count("stride", 2 if stride is None else stride)
        part = eqx.nn.Conv2d(shape[0], channels, 5, stride, padding=2, key=key)
    elif stride is not None:
        raise ValueError("An input map of your own would ignore stride.")
    part = as_pytree(part)
    found = eqx.filter_eval_shape(part, jnp.zeros(shape)).shape
    if len(found) != 3 or found[0] != channels:
        raise ValueError(
            f"The input map must return shape ({channels}, height, width), got {found}."
        )
    return part, found[1:]


class ImageEncoder(eqx.Module):
    """Strided 5 x 5 convolutions with ReLU, then a linear map, on one image, flattened or not."""

    layers: tuple[eqx.nn.Conv2d, ...]
    linear: eqx.nn.Linear
    shape: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self,
        shape: Sequence[int],
        channels: Sequence[int],
        out_dim: int,
        stride: int = 2,
        *,
        key: PRNGKeyArray,
    ):
        last, *keys = jax.random.split(key, len(channels) + 1)
        pairs = zip(itertools.pairwise([shape[0], *channels]), keys, strict=True)
        self.layers = tuple(
            eqx.nn.Conv2d(*pair, 5, stride, padding=2, key=key) for pair, key in pairs
        )
        places = math.prod(-(-side // stride ** len(channels)) for side in shape[1:])
        self.linear, self.shape = (
            eqx.nn.Linear(places * channels[-1], out_dim, key=last),
            tuple(shape),
        )

    def __call__(self, x: Array) -> Array:
        if x.shape not in (self.shape, (math.prod(self.shape),)):
            raise ValueError(f"Expected an image of shape {self.shape}, got {x.shape}.")
        x = x.reshape(self.shape)
        for layer in self.layers:
            x = jax.nn.relu(layer(x))
        return self.linear(jnp.moveaxis(x, 0, -1).ravel())
