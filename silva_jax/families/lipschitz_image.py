"""Lipschitz multiscale equilibria on images: `z = tanh(S(x) + W z)` over a pyramid of feature maps.

`W` is scaled so that an upper bound on its spectral norm is at most `contraction`. The map then
contracts for any weights.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from silva_jax.arguments import check_counts, require_contraction
from silva_jax.families.lipschitz_multiscale import Banach
from silva_jax.nn.bounds import convolution_norm_bound, shrinkage, spectral_norm_bound
from silva_jax.nn.dense import Head, apply_part, map_examples
from silva_jax.nn.functions import Activation, as_pytree, is_nonexpansive
from silva_jax.nn.images import Images, Kernel, check_images, convolve, init_kernel, make_stem
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.solve import resolve_config

Pyramid = tuple[Images, ...]


class Couplings(NamedTuple):
    """Kernels within each scale, down to the next, and up from the next."""

    within: tuple[Kernel, ...]
    down: tuple[Kernel, ...]
    up: tuple[Kernel, ...]

    def bound(self) -> Float[Array, ""]:
        """The norm of the matrix of the blocks' norms. Doubling each pixel both ways has norm 2."""
        norms = jnp.diag(jnp.array([convolution_norm_bound(k) for k in self.within]))
        norms += jnp.diag(jnp.array([convolution_norm_bound(k, 2) for k in self.down]), -1)
        norms += jnp.diag(jnp.array([2 * convolution_norm_bound(k) for k in self.up]), 1)
        return spectral_norm_bound(norms)


class PyramidContext(NamedTuple):
    stimulus: Images
    biases: tuple[Array, ...]
    couplings: Couplings


def transition(
    params: "SILVALipschitzImageEquilibrium", z: Pyramid, context: PyramidContext
) -> Pyramid:
    within, down, up = context.couplings
    fields = [context.stimulus, *context.biases]
    fields = [field + convolve(x, k) for field, x, k in zip(fields, z, within, strict=True)]
    for index, (fine, coarse) in enumerate(itertools.pairwise(z)):
        enlarged = convolve(coarse, up[index]).repeat(2, 1).repeat(2, 2)
        fields[index] += enlarged[:, : fine.shape[1], : fine.shape[2]]
        fields[index + 1] += convolve(fine, down[index], stride=2)
    return tuple(map(params.activation, fields))


class SILVALipschitzImageEquilibrium(Banach):
    """The scales are feature maps, each half the size of the last. The image enters the finest.

    The state holds them channels last, and `split_state` gives them channels first.

    Args:
        image_size: The height and width of an input.
        channels: One entry per scale.
        stride: That of the default injection, a 5 x 5 convolution.
        injection: A function from one image to the finest scale, channels first.
        readout: A function of one example's tuple of scales, channels first. By default a head on
            the coarsest, with `head_hidden_dims`.
    """

    injection: Callable[[Array], Array]
    biases: tuple[Array, ...]
    kernels: tuple[tuple[Kernel, ...], ...]
    head: Callable
    activation: Callable[[Array], Array]
    input_shape: tuple[int, int, int] = eqx.field(static=True)
    shapes: tuple[tuple[int, ...], ...] = eqx.field(static=True)
    output_dim: int = eqx.field(static=True)
    contraction: float = eqx.field(static=True)
    config: SolverConfig = eqx.field(static=True)

    def __init__(
        self,
        in_channels: int,
        image_size: Sequence[int],
        channels: Sequence[int],
        output_dim: int,
        *,
        stride: int | None = None,
        head_hidden_dims: Sequence[int] = (),
        contraction: float = 0.8,
        activation: Activation = "tanh",
        injection: Callable | None = None,
        readout: Callable | None = None,
        config: SolverConfig | None = None,
        key: PRNGKeyArray,
    ):
        check_counts(output_dim=output_dim, channels=min(channels, default=0))
        if readout is not None and head_hidden_dims:
            raise ValueError("A readout of your own would ignore head_hidden_dims.")
        keys = (jax.random.fold_in(key, index) for index in itertools.count())
        self.input_shape = in_channels, image_size[0], image_size[1]
        self.injection, size = make_stem(
            injection, self.input_shape, channels[0], stride, next(keys)
        )
        self.shapes = tuple(
            (*(-(-side // 2**index) for side in size), count)
            for index, count in enumerate(channels)
        )
        pairs = list(itertools.pairwise(channels))
        self.biases = tuple(jnp.zeros(count) for count in channels[1:])
        self.kernels = (
            tuple(init_kernel(3, count, count, next(keys)) / 4 for count in channels),
            tuple(init_kernel(4, fine, coarse, next(keys)) for fine, coarse in pairs),
            tuple(init_kernel(1, coarse, fine, next(keys)) / 4 for fine, coarse in pairs),
        )
        height, width, count = self.shapes[-1]
        dims = [height * width * count, *head_hidden_dims, output_dim]
        self.head = Head(dims, key=next(keys)) if readout is None else as_pytree(readout)
        self.activation, self.output_dim = as_pytree(activation), output_dim
        self.contraction, self.config = require_contraction(contraction), resolve_config(config)

    def couplings(self) -> Couplings:
        """`W`, as bounded."""
        free = Couplings(*self.kernels)
        scale = shrinkage(free.bound(), self.contraction)
        return jax.tree.map(lambda kernel: scale.astype(kernel.dtype) * kernel, free)

    def context(self, x: ArrayLike) -> PyramidContext:  # type: ignore[override]
        stimulus = map_examples(self.injection, check_images(x, self.input_shape))
        return PyramidContext(jnp.moveaxis(stimulus, 1, -1), self.biases, self.couplings())

    def initial_state(self, context: PyramidContext) -> Pyramid:
        x = context.stimulus
        return tuple(jnp.zeros_like(x, shape=(len(x), *shape)) for shape in self.shapes)

    transition = transition

    def readout(self, z: Pyramid, context: PyramidContext) -> Array:
        if isinstance(self.head, Head):
            return self.head(lax.collapse(z[-1], 1))
        return apply_part("readout", self.head, self.split_state(z), (self.output_dim,))

    def split_state(self, z: Pyramid) -> tuple[Float[Array, "batch channels height width"], ...]:
        return tuple(jnp.moveaxis(scale, -1, 1) for scale in z)

    def lipschitz_constant(self) -> float | None:
        return self.contraction if is_nonexpansive(self.activation) else None

    def lipschitz_bound(self) -> Float[Array, ""]:
        return self.couplings().bound()

    def state_norm(self, z: Pyramid) -> Float[Array, " batch"]:
        return jnp.sqrt(sum(jnp.sum(scale**2, (1, 2, 3)) for scale in z))
