"""Upper bounds on the norms of linear maps."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from silva_jax.solvers.space import safe_divide

Norm = Literal["spectral", "infinity"]

_SQUARINGS = 5


def spectral_norm_bound(matrix: Float[Array, "rows columns"]) -> Float[Array, ""]:
    """A smooth upper bound on the largest singular value: the Schatten norm of order 128.

    It exceeds the true norm by at most `rank^(1/128)`, which is 3% at rank 64, and by far less
    unless the singular values tie. Power iteration, by contrast, underestimates.
    """
    matrix = matrix.astype(jnp.promote_types(matrix.dtype, jnp.float32))
    largest = lax.stop_gradient(jnp.max(jnp.abs(matrix)))
    # A zero matrix is swapped for ones, to keep logarithms finite; `largest` zeroes the result.
    return largest * _schatten_norm(jnp.where(largest == 0, 1, safe_divide(matrix, largest)))


def _is_tall(matrix: Array) -> bool:
    return matrix.shape[0] > matrix.shape[1]


def _powers(matrix: Array) -> tuple[Array, Array]:
    """The norm, and a multiple of `G^63` for the Gram matrix `G`, which `jit` drops if unused."""

    def square(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        (power, product), size = carry, jnp.sum(carry[0] ** 2)
        power = power @ power / size
        return (power, product @ power), size

    gram = matrix.T @ matrix if _is_tall(matrix) else matrix @ matrix.T
    (power, product), sizes = lax.scan(square, (gram, gram), None, _SQUARINGS)
    sizes = jnp.append(sizes, jnp.sum(power**2))
    exponents = 0.5 ** jnp.arange(2, _SQUARINGS + 3, dtype=sizes.dtype)
    return jnp.exp(jnp.sum(exponents * jnp.log(sizes))), product


@jax.custom_jvp
def _schatten_norm(matrix: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        return _powers(matrix)[0]


@_schatten_norm.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The closed form takes half the products that going back through the squarings does."""
    with jax.default_matmul_precision("highest"):
        norm, power = _powers(*primals)
        direction = primals[0] @ power if _is_tall(*primals) else power @ primals[0]
    direction *= norm / jnp.sum(direction * primals[0])
    return norm, jnp.sum(direction * tangents[0])


def shrinkage(size: Array | float, bound: float) -> Array:
    """The factor, at most 1, that brings `size` down to `bound`."""
    return bound / jnp.maximum(size, bound)


def limit_norm(
    matrix: Float[Array, "outputs inputs"], bound: float, norm: Norm = "spectral"
) -> Float[Array, "outputs inputs"]:
    """`matrix`, scaled down if need be so that its operator norm is at most `bound`.

    The infinity norm is the largest absolute row sum, so there each row is scaled by itself.
    """
    is_spectral = norm == "spectral"
    size = spectral_norm_bound(matrix) if is_spectral else jnp.abs(matrix).sum(1, keepdims=True)
    return matrix * shrinkage(size, bound).astype(matrix.dtype)


def convolution_norm_bound(
    kernel: Float[Array, "height width inputs outputs"], stride: int = 1
) -> Float[Array, ""]:
    """An upper bound on a convolution's spectral norm, for any image size and zero padding.

    At each frequency the convolution is `(a x I)' R (b x I)`, where `R` has a block for each tap
    and `a` and `b` hold the phases (Singla and Feizi, 2021). A stride, which must divide the
    kernel's size, turns pixels into channels.
    """
    height, width, inputs, outputs = kernel.shape
    rows, columns = height // stride, width // stride
    taps = kernel.reshape(rows, stride, columns, stride * inputs, outputs)
    blocks = taps.transpose(0, 4, 2, 1, 3).reshape(rows * outputs, -1)
    return (rows * columns) ** 0.5 * spectral_norm_bound(blocks)


def filter_bank_norm_bound(kernels: Float[Array, "filters *window"]) -> Float[Array, ""]:
    """An upper bound on the norm of filtering one channel, which is within 1% for each axis.

    The squared norm is the peak of a trigonometric polynomial. One of degree `d` exceeds its
    largest value on a grid of `n` points by at most `1 / cos(pi d / n)` (Ehlich and Zeller, 1964).
    """
    window = kernels.shape[1:]
    taps = kernels.reshape(len(kernels), -1).astype(jnp.promote_types(kernels.dtype, jnp.float32))
    power, slack = jnp.dot(taps.T, taps, precision="highest").reshape(window * 2) + 0j, 1.0
    for axis, size in enumerate(window):
        points = max(16 * (size - 1), 1)
        lags = np.subtract.outer(np.arange(size), np.arange(size))
        phases = np.exp(2j * np.pi * lags[..., None] * np.arange(points) / points)
        pair = (0, len(window) - axis), (0, 1)
        power = jnp.tensordot(power, phases.astype(power.dtype), pair, precision="highest")
        slack /= math.cos(math.pi * (size - 1) / points)
    return jnp.sqrt(slack * power.real.max() + 1e-30)


def tight_frame(matrix: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
    """`matrix` with its rows or columns, whichever are fewer, made orthonormal.

    A small ridge keeps the norm below 1 and the result finite even if the rank is deficient.
    """
    if _is_tall(matrix):
        return tight_frame(matrix.T).T
    precise = matrix.astype(jnp.promote_types(matrix.dtype, jnp.float32))
    gram = jnp.dot(precise, precise.T, precision="highest")
    factor = jnp.linalg.cholesky(gram + (1e-5 * jnp.diag(gram).max() + 1e-20) * jnp.eye(len(gram)))
    # A wider solve would wake LAPACK's threads, which then spin on the cores that the solver needs.
    inverse = jax.scipy.linalg.solve_triangular(
        factor, jnp.eye(len(gram), dtype=gram.dtype), lower=True
    )
    return jnp.dot(inverse, precise, precision="highest").astype(matrix.dtype)
