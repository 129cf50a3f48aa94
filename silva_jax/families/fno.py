"""Fourier neural operator equilibria (after Marwah et al.). Each layer of the block is

    v <- g + act(W v + IFFT(R FFT(v)) + b),    with g the lifted input.

At each frequency the linear part is `W + R_k`, and `W` where the mode is dropped. All of these are
bounded by `contraction`, so the root is unique for any weights and at any resolution.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from silva_jax.arguments import check_counts, require_contraction
from silva_jax.layers.equilibrium import Equilibrium
from silva_jax.nn.bounds import limit_norm
from silva_jax.nn.dense import Head, apply_part
from silva_jax.nn.functions import Activation, as_pytree, is_nonexpansive
from silva_jax.nn.images import as_images
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.solve import resolve_config

Field = Float[Array, "batch height width channels"]


class FourierLayer(NamedTuple):
    """`spectral` is each mode's complex matrix, as a real one on real then imaginary parts."""

    pointwise: Float[Array, "channels channels"]
    spectral: Float[Array, "rows columns 2*channels 2*channels"]
    bias: Float[Array, " channels"]

    def __call__(self, v: Field) -> Field:
        """With few modes kept, products with their waves are quicker than whole transforms."""
        (rows, columns), (batch, height, width, channels) = self.spectral.shape[:2], v.shape
        down = _waves(np.arange(rows) - rows // 2, height, v.dtype)
        across = _waves(np.arange(columns), width, v.dtype)
        # Each column but the first also stands for its mirror image.
        weight = np.where(np.arange(columns), 2, 1)[:, None, None, None] / (height * width)
        # Given a batch axis, the two large products need no transposes.
        tall = jnp.broadcast_to(down[:, :, 0].reshape(-1, height), (batch, 2 * rows, height))
        modes = (tall @ v.reshape(batch, height, -1)).reshape(batch, rows, 2, width, channels)
        modes = jnp.einsum("lqpw,bkpwc->klbqc", across, modes).reshape(rows, columns, batch, -1)
        modes = (modes @ self.spectral).reshape(rows, columns, batch, 2, channels)
        modes = jnp.einsum("lqpw,klbqc->bkpwc", (weight * across).astype(v.dtype), modes)
        field = (tall.mT @ modes.reshape(batch, 2 * rows, -1)).reshape(v.shape)
        return field + v @ self.pointwise + self.bias


def _waves(frequencies: np.ndarray, size: int, dtype: jnp.dtype) -> np.ndarray:
    """Multiplication by `exp(-2 pi i k x / size)`, as a 2 x 2 matrix for each `k` and `x`."""
    angles = 2 * np.pi * np.outer(frequencies, np.arange(size)) / size
    cos, sin = np.cos(angles), np.sin(angles)
    return np.moveaxis(np.array([[cos, sin], [-sin, cos]]), 2, 0).astype(dtype)


class FieldContext(NamedTuple):
    """`forcing` is padded. `domain` holds no data; its shape is the size without padding."""

    forcing: Field
    layers: tuple[FourierLayer, ...]
    domain: Float[Array, "height width 0"]


def transition(params: "SILVAFNODEQ", v: Field, context: FieldContext) -> Field:
    if params.block is not None:
        block, both = params.block, (jnp.moveaxis(v, 3, 1), jnp.moveaxis(context.forcing, 3, 1))
        return jnp.moveaxis(apply_part("block", lambda x: block(*x), both, both[0].shape[1:]), 1, 3)
    for layer in context.layers:
        v = context.forcing + params.activation(layer(v))
    return v


class SILVAFNODEQ(Equilibrium):
    """`model(fields)` maps fields to fields, at any resolution. The state is channels last.

    Args:
        modes_height: Vertical frequencies run from minus this to just below it.
        state_scale: The factor on the linear maps' weights, before they are bounded.
        bounded: Whether to bound them. Without it nothing assures a root.
        padding: For a domain that is not periodic, the share of each side to add in zeros.
        coordinates: Whether the lift also sees each point's place, from 0 to 1.
        head_hidden_dims: Those of the default readout, which is pointwise.
        forcing_lift: A function from one field to `state_channels`, channels first; likewise
            `readout`, and `block(state, forcing)`.
    """

    lift: Callable[[Array], Array]
    pointwise: Float[Array, "depth channels channels"]
    spectral: Float[Array, "depth rows columns 2 channels channels"]
    biases: Float[Array, "depth channels"]
    block: Callable[[Array, Array], Array] | None
    head: Callable[[Array], Array]
    activation: Callable[[Array], Array]
    channels: tuple[int, int, int] = eqx.field(static=True)
    state_scale: float = eqx.field(static=True)
    contraction: float | None = eqx.field(static=True)
    padding: float = eqx.field(static=True)
    coordinates: bool = eqx.field(static=True)
    config: SolverConfig = eqx.field(static=True)

    def __init__(
        self,
        in_channels: int,
        state_channels: int,
        out_channels: int,
        *,
        modes_height: int = 4,
        modes_width: int = 4,
        block_depth: int = 1,
        state_scale: float = 0.1,
        contraction: float = 0.9,
        bounded: bool = True,
        padding: float = 0.0,
        coordinates: bool = False,
        head_hidden_dims: tuple[int, ...] = (),
        activation: Activation = "tanh",
        forcing_lift: Callable | None = None,
        block: Callable | None = None,
        readout: Callable | None = None,
        config: SolverConfig | None = None,
        key: PRNGKeyArray,
    ):
        check_counts(
            in_channels=in_channels, state_channels=state_channels, out_channels=out_channels
        )
        check_counts(modes_height=modes_height, modes_width=modes_width, block_depth=block_depth)
        if padding < 0 or (readout is not None and head_hidden_dims):
            raise ValueError(
                "padding must be 0 or more, and a readout would ignore head_hidden_dims."
            )
        keys, square = jax.random.split(key, 4), (state_channels, state_channels)
        if block is not None and (modes_height, modes_width, block_depth, activation) != (
            4,
            4,
            1,
            "tanh",
        ):
            raise ValueError(
                "A block of your own would ignore the modes, block_depth and activation."
            )
        if (block is not None or not bounded) and contraction != 0.9:
            raise ValueError("Without the default, bounded block, contraction would be ignored.")
        depth = block_depth if block is None else 0
        lift = Head([in_channels + 2 * coordinates, state_channels], key=keys[0])
        head = Head([state_channels, *head_hidden_dims, out_channels], key=keys[1])
        self.lift, self.head = as_pytree(forcing_lift or lift), as_pytree(readout or head)
        self.pointwise = jax.random.normal(keys[2], (depth, *square)) / state_channels**0.5
        shape = depth, 2 * modes_height, modes_width, 2, *square
        self.spectral = jax.random.normal(keys[3], shape) / state_channels
        self.biases = jnp.zeros((depth, state_channels))
        self.block, self.activation = block and as_pytree(block), as_pytree(activation)  # type: ignore[assignment]
        self.channels, self.state_scale = (in_channels, state_channels, out_channels), state_scale
        self.contraction = require_contraction(contraction) if bounded else None
        self.padding, self.coordinates, self.config = padding, coordinates, resolve_config(config)

    def layers(self, height: int, width: int) -> tuple[FourierLayer, ...]:
        """As bounded, with just the modes that a grid of this size holds."""
        half = self.spectral.shape[1] // 2
        band = slice(max(half - height // 2, 0), half + (height + 1) // 2)
        real, imaginary = jnp.unstack(self.spectral[:, band, : (width + 1) // 2], axis=3)
        pointwise = self.state_scale * self.pointwise
        spectral = self.state_scale * jnp.block([[real, imaginary], [-imaginary, real]])
        if (bound := self.contraction) is not None:
            limit = jnp.vectorize(
                lambda matrix: limit_norm(matrix, bound), signature="(a,b)->(a,b)"
            )
            pointwise = limit(pointwise)
            everywhere = jnp.kron(jnp.eye(2, dtype=real.dtype), pointwise)[:, None, None]
            spectral = limit(everywhere + spectral) - everywhere
        layers = zip(pointwise, spectral, self.biases, strict=True)
        return tuple(FourierLayer(*weights) for weights in layers)

    def context(self, fields: ArrayLike) -> FieldContext:  # type: ignore[override]
        x = as_images("fields", jnp.asarray(fields) * 1.0, self.channels[0])
        size = x.shape[2:]
        if self.coordinates:
            places = jnp.indices(size, x.dtype) / jnp.array(size, x.dtype)[:, None, None]
            x = jnp.concatenate([x, jnp.broadcast_to(places, (len(x), 2, *size))], 1)
        forcing = _pointwise("forcing_lift", self.lift, jnp.moveaxis(x, 1, 3), self.channels[1])
        margins = [(0, math.ceil(self.padding * side)) for side in size]
        forcing = jnp.pad(forcing, [(0, 0), *margins, (0, 0)])
        layers = self.layers(*forcing.shape[1:3]) if self.block is None else ()
        return FieldContext(forcing, layers, jnp.zeros((*size, 0)))

    def initial_state(self, context: FieldContext) -> Field:
        return context.forcing

    transition = transition

    def readout(self, v: Field, context: FieldContext) -> Array:
        height, width, _ = context.domain.shape
        return jnp.moveaxis(
            _pointwise("readout", self.head, v[:, :height, :width], self.channels[2]), 3, 1
        )

    def lipschitz_constant(self) -> float | None:
        if (
            self.contraction is None
            or self.block is not None
            or not is_nonexpansive(self.activation)
        ):
            return None
        return self.contraction ** len(self.biases)


def _pointwise(name: str, part: Callable, field: Field, channels: int) -> Field:
    if isinstance(part, Head):
        return part(field)
    shape = channels, *field.shape[1:3]
    return jnp.moveaxis(apply_part(name, part, jnp.moveaxis(field, 3, 1), shape), 1, 3)


def silva_fno_deq(
    in_channels: int, state_channels: int, out_channels: int, **options: Any
) -> SILVAFNODEQ:
    """The family's constructor, under the specification's name."""
    return SILVAFNODEQ(in_channels, state_channels, out_channels, **options)
