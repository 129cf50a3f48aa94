"""Ten small networks that keep the shape of one example, for use inside a transition.

None is a contraction by construction. Their output is scaled, by default by 0.1, to start as one.
"""

import itertools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from silva_jax.arguments import check_choice
from silva_jax.nn import point_images as images
from silva_jax.nn.dense import apply_linear
from silva_jax.nn.point_images import gelu

Tokens = Float[Array, "tokens dim"]


class PointArchitecture(eqx.Module):
    """`scale` times `blocks` in sequence.

    Attributes:
        shape: The shape of one example, with `None` for an axis of any size.
    """

    blocks: tuple[Callable[[Array], Array], ...]
    scale: float = eqx.field(static=True)
    shape: tuple[int | None, ...] = eqx.field(static=True)

    def __call__(self, z: Array) -> Array:
        sizes = zip(self.shape, z.shape, strict=False)
        if z.ndim != len(self.shape) or any(want not in (None, got) for want, got in sizes):
            raise ValueError(f"Expected one example of shape {self.shape}, got {z.shape}.")
        for block in self.blocks:
            z = block(z)
        return self.scale * z


class _MLP(eqx.Module):
    """Along the last axis."""

    layers: tuple[eqx.nn.Linear, ...]

    def __init__(self, dim: int, hidden_dim: int | None, depth: int = 1, *, key: PRNGKeyArray):
        sizes = itertools.pairwise([dim, *[hidden_dim or 2 * dim] * depth, dim])
        pairs = zip(sizes, jax.random.split(key, depth + 1), strict=True)
        self.layers = tuple(eqx.nn.Linear(*size, key=key) for size, key in pairs)

    def __call__(self, z: Array) -> Array:
        for layer in self.layers[:-1]:
            z = gelu(apply_linear(layer, z))
        return apply_linear(self.layers[-1], z)


class _ResidualMLP(eqx.Module):
    norm: eqx.nn.LayerNorm
    mlp: _MLP

    def __init__(self, dim: int, hidden_dim: int | None = None, *, key: PRNGKeyArray):
        self.norm, self.mlp = eqx.nn.LayerNorm(dim), _MLP(dim, hidden_dim, key=key)

    def __call__(self, z: Array) -> Array:
        return z + self.mlp(self.norm(z))


class _Transformer(eqx.Module):
    """An encoder layer with LayerNorm first (Vaswani et al., 2017; Xiong et al., 2020)."""

    norm: eqx.nn.LayerNorm
    projection: eqx.nn.Linear
    output: eqx.nn.Linear
    feed_forward: _ResidualMLP
    heads: int = eqx.field(static=True)

    def __init__(
        self, dim: int, heads: int = 2, hidden_dim: int | None = None, *, key: PRNGKeyArray
    ):
        if heads < 1 or dim % heads:
            raise ValueError(f"{heads} heads must divide the width, {dim}.")
        keys = jax.random.split(key, 3)
        self.norm, self.heads = eqx.nn.LayerNorm(dim), heads
        self.projection = eqx.nn.Linear(dim, 3 * dim, key=keys[0])
        self.output = eqx.nn.Linear(dim, dim, key=keys[1])
        self.feed_forward = _ResidualMLP(dim, hidden_dim or 4 * dim, key=keys[2])

    def __call__(self, z: Tokens) -> Tokens:
        projected = apply_linear(self.projection, jax.vmap(self.norm)(z))
        queries, keys, values = projected.reshape(len(z), 3, self.heads, -1).transpose(1, 2, 0, 3)
        attended = jax.nn.softmax(queries @ keys.mT / keys.shape[2] ** 0.5) @ values
        z += apply_linear(self.output, attended.swapaxes(0, 1).reshape(z.shape))
        return jax.vmap(self.feed_forward)(z)


class _Mixer(eqx.Module):
    """An MLP across tokens, then one across channels (Tolstikhin et al., 2021)."""

    norm: eqx.nn.LayerNorm
    across_tokens: _MLP
    across_channels: _ResidualMLP

    def __init__(
        self,
        dim: int,
        tokens: int,
        token_hidden_dim: int | None = None,
        channel_hidden_dim: int | None = None,
        *,
        key: PRNGKeyArray,
    ):
        keys, self.norm = jax.random.split(key), eqx.nn.LayerNorm(dim)
        self.across_tokens = _MLP(tokens, token_hidden_dim, key=keys[0])
        self.across_channels = _ResidualMLP(dim, channel_hidden_dim, key=keys[1])

    def __call__(self, z: Tokens) -> Tokens:
        return jax.vmap(self.across_channels)(z + self.across_tokens(jax.vmap(self.norm)(z).T).T)


def _mlp(dim: int, hidden_dim: int | None = None, depth: int = 2, *, key: PRNGKeyArray) -> _MLP:
    return _MLP(dim, hidden_dim, depth, key=key)


# Each name's block, the rank of an example, and the default `depth` if that repeats the block.
ARCHITECTURES: dict[str, tuple[Callable[..., Any], int, int | None]] = {
    "mlp": (_mlp, 1, None),
    "residual_mlp": (_ResidualMLP, 1, 2),
    "transformer": (_Transformer, 2, 1),
    "mlp_mixer": (_Mixer, 2, 1),
    "residual_cnn": (images.ResidualConv, 3, 2),
    "unet": (images.UNet, 3, 1),
    "dense_cnn": (images.DenseConv, 3, None),
    "inverted_residual": (images.InvertedResidual, 3, 1),
    "convnext_v2": (images.ConvNeXtV2, 3, 1),
    "fourier_operator": (images.FourierOperator, 3, 1),
}


def silva_point_architecture(
    name: str, dim: int, *, scale: float = 0.1, key: PRNGKeyArray, **options: Any
) -> PointArchitecture:
    """A network on vectors `(dim,)`, tokens `(tokens, dim)` or images `(dim, height, width)`.

    Args:
        name: For vectors `mlp` or `residual_mlp`. For tokens `transformer`, or `mlp_mixer`, which
            needs `tokens=`. For images `residual_cnn`, `unet`, `dense_cnn`, `inverted_residual`,
            `convnext_v2` or `fourier_operator`.
        options: `depth`, and the block's own sizes.
    """
    check_choice("architecture", name, ARCHITECTURES)
    if min(dim, options.get("depth", 1)) < 1:
        raise ValueError(f"dim and depth must be 1 or more, got {dim=} and {options}.")
    block, rank, depth = ARCHITECTURES[name]
    keys = jax.random.split(key, 1 if depth is None else options.pop("depth", depth))
    shape = [(dim,), (options.get("tokens"), dim), (dim, None, None)][rank - 1]
    return PointArchitecture(tuple(block(dim, **options, key=key) for key in keys), scale, shape)
