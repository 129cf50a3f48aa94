"""The blocks of the point architectures that work on one `(channels, height, width)` image."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from silva_jax.nn.dense import apply_linear
from silva_jax.solvers.space import safe_sqrt

Image = Float[Array, "channels height width"]


def gelu(x: Array) -> Array:
    return jax.nn.gelu(x, approximate=False)


def _conv(inputs: int, outputs: int, size: int, key: PRNGKeyArray, **options: int) -> eqx.nn.Conv2d:
    return eqx.nn.Conv2d(inputs, outputs, size, padding=size // 2, key=key, **options)  # type: ignore[arg-type]


class _NormedConv(eqx.Module):
    norm: eqx.nn.GroupNorm
    conv: eqx.nn.Conv2d

    def __init__(self, inputs: int, outputs: int, size: int, key: PRNGKeyArray):
        self.norm, self.conv = eqx.nn.GroupNorm(1, inputs), _conv(inputs, outputs, size, key)

    def __call__(self, z: Image) -> Image:
        return self.conv(gelu(self.norm(z)))


class ResidualConv(eqx.Module):
    """A pre-activation residual block (He et al., 2016)."""

    first: _NormedConv
    second: _NormedConv

    def __init__(self, dim: int, kernel_size: int = 3, *, key: PRNGKeyArray):
        if kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd to keep the shape, got {kernel_size}.")
        self.first, self.second = (
            _NormedConv(dim, dim, kernel_size, k) for k in jax.random.split(key)
        )

    def __call__(self, z: Image) -> Image:
        return z + self.second(self.first(z))


class UNet(eqx.Module):
    """One level down and up again, with a skip connection (Ronneberger et al., 2015)."""

    encoder: ResidualConv
    down: eqx.nn.Conv2d
    bottleneck: ResidualConv
    up: eqx.nn.ConvTranspose2d
    merge: eqx.nn.Conv2d
    output: eqx.nn.Conv2d

    def __init__(self, dim: int, base_channels: int | None = None, *, key: PRNGKeyArray):
        keys, wide = jax.random.split(key, 6), base_channels or 2 * dim
        self.encoder, self.bottleneck = (
            ResidualConv(dim, key=keys[0]),
            ResidualConv(wide, key=keys[1]),
        )
        self.down = _conv(dim, wide, 3, keys[2], stride=2)
        self.up = eqx.nn.ConvTranspose2d(wide, dim, 2, stride=2, key=keys[3])
        self.merge, self.output = _conv(2 * dim, dim, 3, keys[4]), _conv(dim, dim, 3, keys[5])

    def __call__(self, z: Image) -> Image:
        skip = self.encoder(z)
        up = self.up(self.bottleneck(gelu(self.down(skip))))
        up = jax.image.resize(up, skip.shape, "bilinear", antialias=False)
        return self.output(gelu(self.merge(jnp.concatenate([skip, up]))))


class DenseConv(eqx.Module):
    """Each layer reads all earlier ones (Huang et al., 2017)."""

    layers: tuple[_NormedConv, ...]
    output: eqx.nn.Conv2d

    def __init__(
        self, dim: int, growth_rate: int | None = None, depth: int = 3, *, key: PRNGKeyArray
    ):
        keys, growth = jax.random.split(key, depth + 1), growth_rate or dim
        self.layers = tuple(_NormedConv(dim + i * growth, growth, 3, keys[i]) for i in range(depth))
        self.output = _conv(dim + depth * growth, dim, 1, keys[-1])

    def __call__(self, z: Image) -> Image:
        for layer in self.layers:
            z = jnp.concatenate([z, layer(z)])
        return self.output(z)


class InvertedResidual(eqx.Module):
    """Widen, convolve each channel, and narrow (Sandler et al., 2018)."""

    widen: eqx.nn.Conv2d
    depthwise: eqx.nn.Conv2d
    norm: eqx.nn.GroupNorm
    narrow: eqx.nn.Conv2d

    def __init__(self, dim: int, expansion: int = 4, *, key: PRNGKeyArray):
        keys, wide = jax.random.split(key, 3), expansion * dim
        self.widen, self.narrow = _conv(dim, wide, 1, keys[0]), _conv(wide, dim, 1, keys[1])
        self.depthwise = _conv(wide, wide, 3, keys[2], groups=wide)
        self.norm = eqx.nn.GroupNorm(1, wide)

    def __call__(self, z: Image) -> Image:
        return z + self.narrow(gelu(self.norm(self.depthwise(gelu(self.widen(z))))))


class ConvNeXtV2(eqx.Module):
    """A 7 x 7 depthwise convolution and an MLP with global response norm (Woo et al., 2023)."""

    depthwise: eqx.nn.Conv2d
    norm: eqx.nn.LayerNorm
    widen: eqx.nn.Linear
    gain: Float[Array, " wide"]
    shift: Float[Array, " wide"]
    narrow: eqx.nn.Linear

    def __init__(self, dim: int, expansion: int = 4, *, key: PRNGKeyArray):
        keys, wide = jax.random.split(key, 3), expansion * dim
        self.depthwise, self.norm = _conv(dim, dim, 7, keys[0], groups=dim), eqx.nn.LayerNorm(dim)
        self.widen = eqx.nn.Linear(dim, wide, key=keys[1])
        self.gain, self.shift = jnp.zeros(wide), jnp.zeros(wide)
        self.narrow = eqx.nn.Linear(wide, dim, key=keys[2])

    def __call__(self, z: Image) -> Image:
        pixels = jax.vmap(self.norm)(self.depthwise(z).reshape(len(z), -1).T)
        pixels = gelu(apply_linear(self.widen, pixels))
        response = safe_sqrt(jnp.sum(pixels**2, 0))
        pixels += self.gain * pixels * response / (response.mean() + 1e-6) + self.shift
        return z + apply_linear(self.narrow, pixels).T.reshape(z.shape)


class FourierOperator(eqx.Module):
    """A learned map on the lowest Fourier modes, plus a 1 x 1 convolution (Li et al., 2021).

    Attributes:
        spectral: For positive and for negative vertical frequencies; real and imaginary parts last.
    """

    spectral: Float[Array, "2 inputs outputs modes_height modes_width 2"]
    pointwise: eqx.nn.Conv2d

    def __init__(self, dim: int, modes_height: int = 4, modes_width: int = 4, *, key: PRNGKeyArray):
        keys = jax.random.split(key)
        self.spectral = (
            jax.random.normal(keys[0], (2, dim, dim, modes_height, modes_width, 2)) / dim**2
        )
        self.pointwise = _conv(dim, dim, 1, keys[1])

    def __call__(self, z: Image) -> Image:
        # Transforms need at least single precision.
        spectrum = jnp.fft.rfft2(z.astype(jnp.promote_types(z.dtype, jnp.float32)))
        height = z.shape[1]
        rows, columns = (
            min(self.spectral.shape[3], height // 2),
            min(self.spectral.shape[4], spectrum.shape[2]),
        )
        weights = (self.spectral[..., 0] + 1j * self.spectral[..., 1])[..., :rows, :columns]
        kept = jnp.zeros_like(spectrum)
        for band, weight in zip((slice(rows), slice(height - rows, None)), weights, strict=True):
            mapped = jnp.einsum("ixy,ioxy->oxy", spectrum[:, band, :columns], weight)
            kept = kept.at[:, band, :columns].set(mapped)
        return jnp.fft.irfft2(kept, z.shape[1:]).astype(z.dtype) + self.pointwise(z)
