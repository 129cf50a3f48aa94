"""Learned denoisers for imaging, with Lipschitz constants that hold for any weights."""

import abc
import itertools
import math
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from silva_jax.arguments import check_counts
from silva_jax.nn.bounds import convolution_norm_bound, filter_bank_norm_bound, tight_frame
from silva_jax.nn.dense import apply_part, map_examples
from silva_jax.nn.images import Kernel, convolve, init_kernel
from silva_jax.nn.patches import fold, unfold
from silva_jax.nn.unet import ImageUNet

# Scalars with far to go are stored divided by this, so that one learning rate suits all weights.
PACE = 4
# The steepest descent of `t / (1 + t^2)^(3/4)`.
_DIP = 2 / 7**1.75


class Prior(eqx.Module):
    """A denoiser `D` of one image, channels first."""

    @abc.abstractmethod
    def correction(self, images: Float[Array, "batch channels *space"]) -> Array:
        """`D(x) - x` for a whole batch."""

    def lipschitz_constant(self) -> float | None:
        """A bound in the l2 norm, for any weights and any size of image."""
        return None

    def __call__(self, image: Float[Array, "channels *space"]) -> Array:
        return image + self.correction(image[None])[0]


def denoise(prior: Callable, images: Array) -> Array:
    """Apply a `Prior`, or any function of one image, to a batch."""
    if isinstance(prior, Prior):
        return images + prior.correction(images)
    return apply_part("prior", prior, images, images.shape[1:])


def prior_constant(prior: Callable) -> float | None:
    return prior.lipschitz_constant() if isinstance(prior, Prior) else None


def cosine_basis(size: int, count: int) -> Float[np.ndarray, "count size"]:
    """The `count` smoothest vectors of an orthonormal cosine basis; overcomplete past `size`."""
    frequencies = np.arange(count)[:, None] * min(size / count, 1)
    basis = np.cos(np.pi * frequencies * (np.arange(size) + 0.5) / size)
    return basis / np.linalg.norm(basis, axis=1, keepdims=True)


def _is_mirrored(window: Sequence[int]) -> bool:
    return len(window) == 2 and all(size % 2 and size > 1 for size in window)


def _cosine_filters(window: Sequence[int], count: int) -> Float[np.ndarray, "kernels taps"]:
    """The smoothest first. A bank that will be mirrored has half as many, odd and even in turn."""
    bases, parities = [cosine_basis(size, size) for size in window], {}  # type: ignore[var-annotated]
    for orders in sorted(itertools.product(*map(range, window)), key=sum)[1:]:
        atom = math.prod(np.ix_(*(basis[n] for basis, n in zip(bases, orders, strict=True))))
        kind = tuple(n % 2 for n in orders) if _is_mirrored(window) else ()
        parities.setdefault(kind, []).append(np.ravel(atom))
    atoms = {kind: np.resize(x, (count, math.prod(window))) for kind, x in parities.items()}
    if not _is_mirrored(window):
        return atoms[()]
    pairs = np.stack([atoms[0, 1] + atoms[1, 0], atoms[0, 0] + atoms[1, 1]], 1)
    return pairs.reshape(2 * count, -1)[: count // 2] / 2**0.5


class RidgePrior(Prior):
    """`D(x) = (1 - decay) (x - K' psi(K x))`: a gradient step on a strongly convex regulariser.

    `K` is a bank of zero-mean filters of norm at most 1, and `psi` rises with slope at most 1. So
    `D` is a proximal map and contracts by `1 - decay` (after Goujon et al., 2023).

    A 2-D bank of odd size is made to equal its own mirror image. It can then reflect the image at
    the border and keep its norm. Other banks use only the windows inside the image.

    Args:
        kernel_size: One entry per axis after the channels: `(3, 3, 3)` is the space-time form.
        components: The spectral form filters this many learned mixtures of the channels. By
            default there is one for each channel, up to 16.
        group: How many filters share one `psi`, which acts on the length of their responses.
        threshold: The filter response at which `psi` first levels off. It trains.
        convex: If not, `psi` falls again for large responses, which spares edges. Then `D`
            can expand by 7%, which only a data term with no null space makes up for.
    """

    kernels: Float[Array, "filters taps"]
    mixing: Float[Array, "components channels"] | None
    log_thresholds: Float[Array, "groups components"]
    window: tuple[int, ...] = eqx.field(static=True)
    group: int = eqx.field(static=True)
    threshold: float = eqx.field(static=True)
    decay: float = eqx.field(static=True)
    convex: bool = eqx.field(static=True)

    def __init__(
        self,
        channels: int = 1,
        filters: int = 24,
        kernel_size: int | Sequence[int] = 5,
        *,
        components: int | None = None,
        group: int = 2,
        threshold: float = 0.005,
        decay: float = 1e-3,
        convex: bool = True,
        key: PRNGKeyArray,
    ):
        window = (kernel_size,) * 2 if isinstance(kernel_size, int) else tuple(kernel_size)
        components = min(channels, 16) if components is None else components
        check_counts(channels=channels, filters=filters, components=components, group=group)
        if filters % 2 or filters % group:
            raise ValueError(
                f"filters must be even and a multiple of group={group}, got {filters}."
            )
        if math.prod(window) < 2 or min(window) < 1 or not (0 <= decay < 1 and threshold > 0):
            raise ValueError(
                "Expected a kernel of two taps or more, 0 <= decay < 1 and threshold > 0; got "
                f"kernel_size={kernel_size}, decay={decay} and threshold={threshold}."
            )
        start = jnp.asarray(_cosine_filters(window, filters), float)
        self.kernels = start + 0.01 * jax.random.normal(key, start.shape)
        is_plain = channels == components == 1
        self.mixing = None if is_plain else jnp.asarray(cosine_basis(channels, components), float)
        self.log_thresholds = jnp.zeros((filters // group, components))
        self.threshold, self.group = threshold, group
        self.window, self.decay, self.convex = window, decay, convex

    def filters(self) -> Float[Array, "filters taps"]:
        """`K`, as bounded."""
        kernels = self.kernels - self.kernels.mean(1, keepdims=True)
        if _is_mirrored(self.window):
            signs = np.resize(np.array([-1, 1], "int8"), (len(kernels), 1))
            kernels = ((kernels + signs * kernels[:, ::-1]) / 2).reshape(-1, *self.window)
            kernels = jnp.stack([kernels, kernels[:, ::-1]], 1).reshape(2 * len(kernels), -1)
        size = filter_bank_norm_bound(kernels.reshape(-1, *self.window))
        return kernels / jnp.maximum(size, 1).astype(kernels.dtype)

    def correction(self, images: Array) -> Array:
        channels = 1 if self.mixing is None else self.mixing.shape[1]
        if images.ndim != 2 + len(self.window) or images.shape[1] != channels:
            raise ValueError(
                f"The prior expects {channels} channels and {len(self.window)} further axes, got "
                f"an image of shape {images.shape[1:]}."
            )
        mixing = None if self.mixing is None else tight_frame(self.mixing)
        x = images.swapaxes(0, 1)
        x = x if mixing is None else jnp.tensordot(mixing, x, 1)
        margins = [(size // 2 * _is_mirrored(self.window),) * 2 for size in self.window]
        x, unpad = jax.vjp(lambda x: jnp.pad(x, [(0, 0), (0, 0), *margins], "symmetric"), x)
        filters, patches = self.filters(), unfold(x, self.window)
        groups, components = self.log_thresholds.shape
        responses = (filters @ lax.collapse(patches, 1)).reshape(groups, self.group, components, -1)
        sharpness = jnp.exp(-2 * PACE * self.log_thresholds)[..., None] / self.threshold**2
        slack = lax.rsqrt(1 + sharpness * sum(r**2 for r in jnp.unstack(responses, axis=1)))
        pulls = responses * (slack if self.convex else slack * jnp.sqrt(slack))[:, None]
        patches = (filters.T @ pulls.reshape(len(filters), -1)).reshape(patches.shape)
        (x,) = unpad(fold(patches, self.window))
        x = x if mixing is None else jnp.tensordot(mixing.T, x, 1)
        return -self.decay * images - (1 - self.decay) * x.swapaxes(0, 1)

    def lipschitz_constant(self) -> float:
        return (1 - self.decay) * (1 if self.convex else 1 + _DIP)


class BoundedCNNPrior(Prior):
    """`D = (1 - decay) (I + N) / 2`, where the ReLU network `N` is 1-Lipschitz."""

    kernels: tuple[Kernel, ...]
    biases: tuple[Array, ...]
    decay: float = eqx.field(static=True)

    def __init__(
        self,
        channels: int = 1,
        hidden_channels: int = 16,
        depth: int = 3,
        decay: float = 1e-3,
        *,
        key: PRNGKeyArray,
    ):
        check_counts(channels=channels, hidden_channels=hidden_channels, depth=depth)
        widths = list(itertools.pairwise([channels, *[hidden_channels] * (depth - 1), channels]))
        pairs = zip(widths, jax.random.split(key, depth), strict=True)
        # Near the identity, so that an image gets through before training.
        self.kernels = tuple(
            (0.02 * init_kernel(3, *pair, key)).at[1, 1].add(jnp.eye(*pair)) for pair, key in pairs
        )
        self.biases, self.decay = tuple(jnp.zeros(outputs) for _, outputs in widths), decay

    def correction(self, images: Array) -> Array:
        def network(image: Array) -> Array:
            x = jnp.moveaxis(image, 0, -1)[None]
            for index, (kernel, bias) in enumerate(zip(self.kernels, self.biases, strict=True)):
                kernel /= jnp.maximum(convolution_norm_bound(kernel), 1)
                x = convolve(jax.nn.relu(x) if index else x, kernel) + bias
            return jnp.moveaxis(x[0], -1, 0)

        return (1 - self.decay) * (images + map_examples(network, images)) / 2 - images

    def lipschitz_constant(self) -> float:
        return 1 - self.decay


class UNetPrior(Prior):
    """`D(x) = (1 - decay) x + scale U(x)`. Nothing bounds `U`, so convergence is not assured."""

    network: ImageUNet
    scale: float = eqx.field(static=True)
    decay: float = eqx.field(static=True)

    def __init__(
        self,
        channels: int = 1,
        widths: Sequence[int] = (16, 32),
        scale: float = 0.02,
        decay: float = 0.05,
        *,
        key: PRNGKeyArray,
    ):
        self.network = ImageUNet(channels, channels, widths, key=key)
        self.scale, self.decay = scale, decay

    def correction(self, images: Array) -> Array:
        return self.scale * map_examples(self.network, images) - self.decay * images
