"""The default parts of `SILVADEQFlow`: its features, and the linear system of one warp."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from silva_jax.nn.dense import map_examples
from silva_jax.nn.images import Convolution
from silva_jax.nn.warping import destinations

Flows = Float[Array, "batch 2 height width"]
Features = Float[Array, "batch features height width"]

# `mu`, which ties each pixel to the flow so far.
DAMPING = 0.01


class Linearised(NamedTuple):
    """One warp's system. `inverse` holds each pixel's 2 x 2 block, as `xx`, `xy` and `yy`."""

    affinities: Float[Array, "batch 2 height width"]
    inverse: Float[Array, "batch 3 height width"]
    source: Flows

    def __call__(self, flow: Flows) -> Flows:
        """One block Jacobi step."""
        return _apply_block(self.inverse, self.source + _neighbour_sum(self.affinities, flow))


def _apply_block(block: Array, flow: Flows) -> Flows:
    return block[:, :2] * flow[:, :1] + block[:, 1:] * flow[:, 1:]


def _shift(x: Array, axis: int, by: int) -> Array:
    widths = [(by, -by, 0) if index == axis else (0, 0, 0) for index in range(x.ndim)]
    return lax.pad(x, jnp.zeros((), x.dtype), widths)


def _neighbour_sum(affinities: Array, x: Array) -> Array:
    """The affinities join each pixel to the one on its right and the one below."""
    pairs = (affinities[:, :1], 3), (affinities[:, 1:], 2)
    return sum(w * _shift(x, axis, -1) + _shift(w * x, axis, 1) for w, axis in pairs)  # type: ignore[return-value]


def _steps(x: Array) -> Array:
    """Forward differences, rightward and downward, on a new axis 1."""
    return jnp.stack(
        [jnp.diff(x, 1, axis, append=lax.slice_in_dim(x, -1, None, 1, axis)) for axis in (3, 2)], 1
    )


def _slopes(x: Array) -> Array:
    return jnp.stack(jnp.gradient(x, axis=(3, 2)), 1)


class FlowEncoder(eqx.Module):
    """Learned 3 x 3 filters that start as brightness and its derivatives, with a residual layer."""

    filters: Convolution
    refine: Convolution

    def __init__(self, in_channels: int, feature_dim: int, *, key: PRNGKeyArray):
        keys = jax.random.split(key)
        sharp, slope, soft = jnp.array([[0.1, 0.8, 0.1], [-2.0, 0, 2], [0.2, 0.6, 0.2]])
        known = [jnp.outer(soft, slope), jnp.outer(slope, soft), jnp.outer(sharp, sharp)]
        known = known[:feature_dim]
        filters = Convolution(in_channels, feature_dim, gain=0.1, key=keys[0])
        kernel = filters.kernel - filters.kernel.mean((0, 1))
        kernel = kernel.at[..., : len(known)].add(jnp.stack(known, -1)[:, :, None] / in_channels)
        self.filters = eqx.tree_at(lambda layer: layer.kernel, filters, kernel)
        self.refine = Convolution(feature_dim, feature_dim, gain=0.1, key=keys[1])

    def __call__(self, image: Array) -> Array:
        padded = jnp.pad(jnp.moveaxis(image, 0, -1)[None], [(0, 0), (2, 2), (2, 2), (0, 0)], "edge")
        x = self.filters(10 * padded)
        return jnp.moveaxis((x + self.refine(jnp.tanh(x)))[0, 2:-2, 2:-2], -1, 0)


class VariationalUpdate(eqx.Module):
    """Builds one warp's `Linearised` system. It starts near Brox et al.'s robust weights."""

    hidden: Convolution
    output: Convolution

    def __init__(self, offsets: int, hidden_dim: int, *, key: PRNGKeyArray):
        keys = jax.random.split(key)
        self.hidden = Convolution(offsets + 6, hidden_dim, key=keys[0])
        self.output = Convolution(hidden_dim, 3, gain=0.1, key=keys[1])

    def __call__(self, first: Features, warped: Features, lookup: Array, flow: Flows) -> Linearised:
        mismatch, slopes = warped - first, _slopes((first + warped) / 2)
        error = jnp.mean(mismatch**2, 1, keepdims=True) + 1e-3
        bends = jnp.sum(_steps(flow) ** 2, 2) + 1e-3
        edges = jnp.mean(_steps(first) ** 2, 2) + 1e-3
        middle = lookup[:, lookup.shape[1] // 2, None]
        cues = [jnp.tanh(lookup - middle), *(jnp.log(x) / 3 + 1 for x in (error, bends, edges))]
        cues += [jnp.tanh(4 * jnp.trace(_steps(flow), axis1=1, axis2=2))[:, None]]
        gains = jnp.exp(4 * jnp.tanh(map_examples(self._network, jnp.concatenate(cues, 1)) / 4))

        places, size = jax.vmap(destinations)(flow), jnp.array(flow.shape[:1:-1])[:, None, None]
        visible = jnp.clip(jnp.minimum(places + 1, size - places), 0, 1).prod(1, keepdims=True)
        trust = visible * gains[:, :1] * lax.rsqrt(error)
        has_neighbour = jnp.indices(flow.shape[2:])[::-1] < size - 1
        affinities = 0.3 * has_neighbour * gains[:, 1:] * lax.rsqrt(bends)
        across, down = slopes[:, 0], slopes[:, 1]
        xx, xy, yy, gx, gy = (
            trust * jnp.mean(a * b, 1, keepdims=True)
            for a, b in [
                (across, across),
                (across, down),
                (down, down),
                (across, mismatch),
                (down, mismatch),
            ]
        )
        total = _neighbour_sum(affinities, jnp.ones_like(trust))
        # The trace's share keeps each block well conditioned along a straight edge.
        anchor = DAMPING * total + 1e-3 * (xx + yy)
        source = _apply_block(jnp.concatenate([xx, xy, yy], 1), flow) + anchor * flow
        xx, yy = xx + anchor + total, yy + anchor + total
        inverse = jnp.concatenate([yy, -xy, xx], 1) / (xx * yy - xy**2)
        return Linearised(affinities, inverse, source - jnp.concatenate([gx, gy], 1))

    def _network(self, cues: Array) -> Array:
        hidden = jax.nn.silu(self.hidden(jnp.moveaxis(cues, 0, -1)[None]))
        return jnp.moveaxis(self.output(hidden)[0], -1, 0)
