"""Linear sensing operators. Each maps one `(channels, height, width)` image to a measurement."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Inexact

from silva_jax.arguments import check_count
from silva_jax.nn.functions import as_pytree
from silva_jax.nn.images import as_mask

Shape = tuple[int, ...]

_POWER_STEPS = 30
_ADJOINT_TOLERANCE = 1e-3


class SensingOperator(eqx.Module):
    """A linear map `A`. A subclass needs only `__call__`: the adjoint and the norm are derived.

    `like` is any array of the image's shape and dtype. Images are real, so for complex
    measurements the adjoint is that of the inner product's real part.
    """

    @abc.abstractmethod
    def __call__(self, image: Array) -> Array: ...

    def image_shape(self, measurement: Shape, channels: int) -> Shape:
        return channels, *measurement[1:]

    def adjoint(self, measurement: Array, like: Array) -> Array:
        measured, pull_back = jax.vjp(self.__call__, jnp.zeros_like(like))
        return pull_back(measurement.astype(measured.dtype).conj())[0]

    def normal(self, image: Array) -> Array:
        """`A' A image`."""
        return self.adjoint(self(image), image)

    def squared_norm(self, like: Array) -> ArrayLike:
        """By power iteration, which falls a little short; step sizes leave room for that."""

        def step(x: Array, _: None) -> tuple[Array, Array]:
            x = self.normal(x)
            size = jnp.sqrt(jnp.sum(x**2) + 1e-36)
            return x / size, size

        start = jax.random.normal(jax.random.key(0), like.shape, jnp.float32).astype(like.dtype)
        return lax.scan(step, start, None, _POWER_STEPS)[1][-1]

    def least_gain(self) -> float:
        """A lower bound on the eigenvalues of `A' A`."""
        return 0.0

    def adjoint_error(self, like: Array) -> Float[Array, ""]:
        """How far `adjoint` is from the true one on a random measurement, relatively."""
        keys = jax.random.split(jax.random.key(0))
        measured = self(jax.random.normal(keys[0], like.shape, like.dtype))
        probe = jax.random.normal(keys[1], measured.shape, measured.dtype)
        exact, given = SensingOperator.adjoint(self, probe, like), self.adjoint(probe, like)
        if given.shape != exact.shape:
            raise ValueError(f"The adjoint must return shape {exact.shape}, got {given.shape}.")
        return jnp.linalg.norm((given - exact).ravel()) / jnp.linalg.norm(exact.ravel())

    def verified(self, x: Array, like: Array) -> Array:
        """`x`, after any check that needs the image's size."""
        return x

    def as_lineax(self, like: Array) -> lx.AbstractLinearOperator:
        return lx.FunctionLinearOperator(self, jax.ShapeDtypeStruct(like.shape, like.dtype))


class IdentityOperator(SensingOperator):
    """Denoising."""

    def __call__(self, image: Array) -> Array:
        return image

    def squared_norm(self, like: Array) -> float:
        return 1.0

    def least_gain(self) -> float:
        return 1.0


class BlurOperator(SensingOperator):
    """Circular convolution with a 2-D kernel, whose centre is at `shape // 2`."""

    kernel: tuple[tuple[float, ...], ...] = eqx.field(static=True)

    def __init__(self, kernel: ArrayLike):
        values = np.asarray(kernel, float)
        if values.ndim != 2 or not np.isfinite(values).all() or not values.any():
            raise ValueError(f"Expected a finite, nonzero 2-D kernel; got shape {values.shape}.")
        self.kernel = tuple(map(tuple, values.tolist()))

    def __call__(self, image: Array) -> Array:
        return _filter(image, self._response(image))

    def normal(self, image: Array) -> Array:
        return _filter(image, np.abs(self._response(image)) ** 2)

    def squared_norm(self, like: Array) -> float:
        return float(np.abs(self._response(like)).max() ** 2)

    def _response(self, like: Array) -> np.ndarray:
        kernel, spread = np.array(self.kernel), np.zeros(like.shape[-2:])
        pairs = zip(kernel.shape, spread.shape, strict=True)
        np.add.at(spread, np.ix_(*((np.arange(n) - n // 2) % side for n, side in pairs)), kernel)
        return np.fft.rfft2(spread)


def _filter(image: Array, response: ArrayLike) -> Array:
    spectrum = jnp.fft.rfft2(image.astype(jnp.promote_types(image.dtype, jnp.float32)))
    filtered = spectrum * jnp.asarray(response, spectrum.dtype)
    return jnp.fft.irfft2(filtered, image.shape[-2:]).astype(image.dtype)


class MaskOperator(SensingOperator):
    """Inpainting: pixels where `mask` is zero are not observed."""

    mask: Bool[Array, "height width"]

    def __init__(self, mask: ArrayLike):
        self.mask = as_mask(mask)

    def __call__(self, image: Array) -> Array:
        return jnp.where(self._fitted(image), image, 0)

    def squared_norm(self, like: Array) -> float:
        return 1.0

    def _fitted(self, image: Array) -> Array:
        if self.mask.shape != image.shape[-2:]:
            raise ValueError(
                f"Expected images of the mask's size {self.mask.shape}, got {image.shape[-2:]}."
            )
        return self.mask


class MaskedFourierOperator(MaskOperator):
    """MRI: the unitary Fourier transform where `mask` is set, with zero frequency at `[0, 0]`.

    An image has one real channel, or two for its real and imaginary parts. A measurement is
    complex, of shape `(1, height, width)`.
    """

    def __call__(self, image: Array) -> Array:
        if len(image) not in (1, 2):
            raise ValueError(f"Expected one channel, or real and imaginary; got {len(image)}.")
        field = image if len(image) == 1 else lax.complex(image[:1], image[1:])
        return jnp.where(self._fitted(image), jnp.fft.fft2(field, norm="ortho"), 0)

    def normal(self, image: Array) -> Array:
        if len(image) != 1:
            return super().normal(image)
        # A real image's spectrum is symmetric, so half of the transform serves.
        mask = self._fitted(image).astype(image.dtype)
        both = (mask + jnp.roll(mask[::-1, ::-1], (1, 1), (0, 1))) / 2
        return _filter(image, both[:, : mask.shape[1] // 2 + 1])


class RadonOperator(SensingOperator):
    """Parallel-beam tomography of a `size` x `size` image, to `(channels, views, detectors)`.

    Each pixel is shared between its two nearest detectors, which are one pixel apart and span the
    diagonal. Sums are divided by `size`.

    Args:
        angles: In radians, or how many to spread over half a turn.
    """

    size: int = eqx.field(static=True)
    angles: tuple[float, ...] = eqx.field(static=True)

    def __init__(self, size: int, angles: int | Sequence[float]):
        self.size = check_count("size", size)
        if isinstance(angles, int):
            angles = [math.pi * view / angles for view in range(check_count("angles", angles))]
        self.angles = tuple(map(float, angles))

    @property
    def detectors(self) -> int:
        return self.size + 2 * math.ceil((math.sqrt(0.5) - 0.5) * self.size + 1)

    def __call__(self, image: Array) -> Array:
        if image.shape[1:] != (self.size, self.size):
            raise ValueError(f"Expected images of side {self.size}, got {image.shape[1:]}.")
        angles, views = jnp.array(self.angles, image.dtype)[:, None, None], len(self.angles)
        axis = jnp.arange(self.size, dtype=image.dtype) - (self.size - 1) / 2
        place = axis * jnp.cos(angles) - axis[:, None] * jnp.sin(angles) + (self.detectors - 1) / 2
        bins = jnp.floor(place).astype(int) + self.detectors * jnp.arange(views)[:, None, None]
        shares = jnp.stack([1 - place % 1, place % 1], -1)[..., None] / self.size
        sums = jnp.zeros_like(image, shape=(views * self.detectors, 2, len(image)))
        sums = sums.at[bins].add(shares * jnp.moveaxis(image, 0, -1)[:, :, None])
        return (sums[:, 0] + jnp.roll(sums[:, 1], 1, 0)).T.reshape(len(image), views, -1)

    def image_shape(self, measurement: Shape, channels: int) -> Shape:
        return channels, self.size, self.size

    def squared_norm(self, like: Array) -> Array:
        """No entry is negative, so the largest row sum of `A' A` is an upper bound."""
        return self.normal(jnp.ones_like(like)).max()


class MatrixOperator(SensingOperator):
    """A real or complex matrix on the flattened image. It is data: no gradient reaches it."""

    matrix: Inexact[Array, "measurements pixels"]
    shape: Shape = eqx.field(static=True)

    def __init__(self, matrix: ArrayLike, image_shape: Sequence[int]):
        self.matrix, self.shape = jnp.asarray(matrix) * 1.0, tuple(image_shape)
        if self.matrix.shape[1:] != (pixels := math.prod(self.shape),):
            raise ValueError(
                f"Expected a matrix of shape (any, {pixels}), got {self.matrix.shape}."
            )

    def __call__(self, image: Array) -> Array:
        return lax.stop_gradient(self.matrix) @ image.ravel()

    def image_shape(self, measurement: Shape, channels: int) -> Shape:
        return self.shape


class FunctionOperator(SensingOperator):
    """Any linear function or module of one image, or a lineax operator.

    Args:
        adjoint: Derived if not given. One that is given is checked at each solve.
        image_shape: Needed only if there is no adjoint and measurements are not like images.
    """

    function: Callable[[Array], Array] | lx.AbstractLinearOperator
    given_adjoint: Callable[[Array], Array] | None
    shape: Shape | None = eqx.field(static=True)

    def __init__(
        self,
        function: Callable[[Array], Array] | lx.AbstractLinearOperator,
        adjoint: Callable[[Array], Array] | None = None,
        image_shape: Sequence[int] | None = None,
    ):
        if isinstance(function, lx.AbstractLinearOperator):
            self.function, image_shape = function, image_shape or function.in_structure().shape
        else:
            self.function = as_pytree(function)
        self.given_adjoint = None if adjoint is None else as_pytree(adjoint)
        self.shape = None if image_shape is None else tuple(image_shape)

    def __call__(self, image: Array) -> Array:
        if isinstance(self.function, lx.AbstractLinearOperator):
            return self.function.mv(image)
        return self.function(image)

    def adjoint(self, measurement: Array, like: Array) -> Array:
        if self.given_adjoint is None:
            return super().adjoint(measurement, like)
        return self.given_adjoint(measurement).real.astype(like.dtype)

    def image_shape(self, measurement: Shape, channels: int) -> Shape:
        if self.shape is None and self.given_adjoint is not None:
            return eqx.filter_eval_shape(self.given_adjoint, jnp.zeros(measurement)).shape
        return self.shape or super().image_shape(measurement, channels)

    def verified(self, x: Array, like: Array) -> Array:
        if self.given_adjoint is None:
            return x
        with jax.default_matmul_precision("highest"):
            error = lax.stop_gradient(self.adjoint_error(like))
        return eqx.error_if(
            x,
            error > _ADJOINT_TOLERANCE,
            "The given adjoint is wrong: <A x, y> differs from <x, A' y>. Leave it out, and it "
            "will be derived.",
        )


def as_operator(forward: Any, adjoint: Callable | None = None) -> SensingOperator:
    forward = IdentityOperator() if forward is None else forward
    if isinstance(forward, SensingOperator) and adjoint is None:
        return forward
    return FunctionOperator(forward, adjoint)
