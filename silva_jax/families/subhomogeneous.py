"""Subhomogeneous equilibria (Sittoni and Tudisco): `z = u / |u|_p`, `u = (tanh(W z) + f(x) + a)^q`.

The root is positive, and unique for any weights, by contraction in Hilbert's projective metric.
With `W >= 0`, which is the default, the rate is below `0.28 q` however large `W` is. Forms that
normalise each node or pixel by itself have at most twice that. Signed weights can give several
roots, so with `signed=True` their absolute row sums are limited.
"""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from silva_jax.arguments import check_count, check_counts, check_rate
from silva_jax.graph.structure import Graph, GraphLike, as_graph
from silva_jax.layers.equilibrium import Equilibrium
from silva_jax.nn.bounds import limit_norm
from silva_jax.nn.dense import (
    apply_part,
    drop,
    flatten_rows,
    map_examples,
    part_or_linear,
    split_key,
)
from silva_jax.nn.images import check_images, convolve, make_stem
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.solve import resolve_config

# The greatest `t sech(t)^2 / (tanh(t) + a)` over `t >= 0` and `a >= 1`, rounded up.
_POSITIVE_RATE = 0.28
_SIGNED_RATE = 0.9


class Context(NamedTuple):
    """`offset` is `f(x) + a`, and `weight` is `W'`."""

    offset: Array
    weight: Float[Array, "inputs dim"]
    graph: Graph | None = None


def transition(params: "_Subhomogeneous", z: Array, context: Context) -> Array:
    u = (jnp.tanh(params.mix(z, context)) + context.offset) ** params.power
    # Dividing by the largest entry first keeps a high power from overflowing.
    u /= u.max(-1, keepdims=True)
    if params.norm_p == math.inf:
        return u
    return u / jnp.sum(u**params.norm_p, -1, keepdims=True) ** (1 / params.norm_p)


class _Subhomogeneous(Equilibrium):
    """The state's last axis is normalised.

    Args:
        norm_p: 1 or more, or infinity.
        translation: `a`, above 1.
        power: `q`, above 0 and at most 1.
        input_map: A function of one example. `f` is its positive part.
        readout: A function of one state.
    """

    input_map: Callable[[Array], Array]
    weight: Float[Array, "dim inputs"]
    head: Callable[[Array], Array]
    output_dim: int = eqx.field(static=True)
    norm_p: float = eqx.field(static=True)
    translation: float = eqx.field(static=True)
    power: float = eqx.field(static=True)
    signed: bool = eqx.field(static=True)
    config: SolverConfig = eqx.field(static=True)

    def __init__(
        self,
        input_dim: int,
        state_dim: int,
        output_dim: int,
        taps: int = 1,
        places: int = 1,
        /,
        *,
        norm_p: float = 10.0,
        translation: float = 1.603,
        power: float = 1.0,
        signed: bool = False,
        input_map: Callable | None = None,
        readout: Callable | None = None,
        config: SolverConfig | None = None,
        key: PRNGKeyArray,
    ):
        check_counts(input_dim=input_dim, state_dim=state_dim, output_dim=output_dim)
        self.norm_p, self.translation, self.power = map(float, (norm_p, translation, power))
        if not (self.norm_p >= 1 and 1 < translation < math.inf and 0 < power <= 1):
            raise ValueError(
                "Expected norm_p >= 1, translation > 1 and 0 < power <= 1; "
                f"got {norm_p}, {translation} and {power}."
            )
        keys = jax.random.split(key, 3)
        self.input_map = part_or_linear(input_map, input_dim, state_dim, keys[0])
        self.weight = jax.random.uniform(keys[1], (state_dim, taps * state_dim), minval=-1)
        self.head = part_or_linear(readout, places * state_dim, output_dim, keys[2])
        self.output_dim, self.signed, self.config = output_dim, signed, resolve_config(config)

    @abc.abstractmethod
    def mix(self, z: Array, context: Context) -> Array:
        """`W z`. Each entry must be a row of `W` times values between 0 and the state's largest."""

    def make_context(self, drive: Array, graph: Graph | None = None) -> Context:
        # Divided by the fan-in, or the optimizer's first steps would saturate the tanh for good.
        weight, a = 2 * self.weight / self.weight.shape[1], self.translation
        if self.signed:
            slope = 4 * self.power * (a - math.sqrt(a**2 - 1))
            weight = limit_norm(weight, _SIGNED_RATE / slope, "infinity")
        return Context(
            jax.nn.relu(drive) + a, (weight if self.signed else jnp.abs(weight)).T, graph
        )

    def initial_state(self, context: Context) -> Array:
        return jnp.ones_like(context.offset) / len(self.weight) ** (1 / self.norm_p)

    transition = transition

    def features(self, z: Array) -> Array:
        """What a linear head reads: `z` less its mean, at a scale that does not depend on `p`."""
        if not isinstance(self.head, eqx.nn.Linear):
            return z
        return (z - z.mean(-1, keepdims=True)) * 4 * len(self.weight) ** (1 / self.norm_p)

    def readout(self, z: Array, context: Context) -> Array:
        return apply_part("readout", self.head, self.features(z), (self.output_dim,))

    def lipschitz_constant(self) -> float:
        return _SIGNED_RATE if self.signed else 2 * _POSITIVE_RATE * self.power


class SILVASubhomogeneousEquilibrium(_Subhomogeneous):
    """The feedforward form."""

    def __init__(self, input_dim: int, state_dim: int, output_dim: int, **options: Any):
        super().__init__(input_dim, state_dim, output_dim, **options)

    def context(self, x: ArrayLike) -> Context:  # type: ignore[override]
        if isinstance(self.input_map, eqx.nn.Linear):
            x = flatten_rows(x, int(self.input_map.in_features))
        return self.make_context(apply_part("input_map", self.input_map, x, self.weight.shape[:1]))

    def mix(self, z: Array, context: Context) -> Array:
        return z @ context.weight


class SILVASubhomogeneousImageEquilibrium(_Subhomogeneous):
    """`W` is a 3 x 3 convolution, and each pixel is normalised. The state is channels last.

    Args:
        stride: That of the default input map, a 5 x 5 convolution.
        options: As for the feedforward form. `input_map` and `readout` see channels first.
    """

    input_shape: tuple[int, int, int] = eqx.field(static=True)

    def __init__(
        self,
        in_channels: int,
        image_size: Sequence[int],
        channels: int,
        output_dim: int,
        *,
        stride: int | None = None,
        input_map: Callable | None = None,
        key: PRNGKeyArray,
        **options: Any,
    ):
        keys, self.input_shape = jax.random.split(key), (in_channels, image_size[0], image_size[1])
        stem, size = make_stem(input_map, self.input_shape, channels, stride, keys[0])
        sizes = in_channels, channels, output_dim, 9, math.prod(size)
        super().__init__(*sizes, input_map=stem, key=keys[1], **options)

    def context(self, x: ArrayLike) -> Context:  # type: ignore[override]
        drive = map_examples(self.input_map, check_images(x, self.input_shape))
        return self.make_context(jnp.moveaxis(drive, 1, -1))

    def mix(self, z: Array, context: Context) -> Array:
        return convolve(z, context.weight.reshape(3, 3, z.shape[-1], -1))

    def features(self, z: Array) -> Array:
        if isinstance(self.head, eqx.nn.Linear):
            return lax.collapse(super().features(z), 1)
        return jnp.moveaxis(z, -1, 1)


class SILVASubhomogeneousGraphEquilibrium(_Subhomogeneous):
    """`W` acts on the mean over each node and its incoming edges, and each node is normalised.

    The low rate that makes the root unique also keeps the state from carrying much across edges.
    So, as in APPNP (Gasteiger et al., 2019), the input map is first diffused for `hops` steps.

    Args:
        dropout: The rate on the input map's inputs and outputs, when the call has a `key`.
        options: As for the feedforward form.
    """

    input_dim: int = eqx.field(static=True)
    hops: int = eqx.field(static=True)
    dropout: float = eqx.field(static=True)

    def __init__(
        self,
        input_dim: int,
        state_dim: int,
        output_dim: int,
        *,
        hops: int = 0,
        dropout: float = 0.0,
        **options: Any,
    ):
        check_count("hops", hops, least=0)
        self.input_dim, self.hops, self.dropout = input_dim, hops, check_rate("dropout", dropout)
        super().__init__(input_dim, state_dim, output_dim, **options)

    def __call__(  # type: ignore[override]
        self,
        x: GraphLike,
        edge_index: ArrayLike | None = None,
        batch: ArrayLike | None = None,
        num_graphs: int | None = None,
        **options: Any,
    ) -> Any:
        callbacks = self.config.on_failure != "ignore"
        graph = as_graph(x, edge_index, None, batch, num_graphs, callbacks=callbacks)
        return super().__call__(graph, **options)

    def context(self, graph: Graph, key: PRNGKeyArray | None = None) -> Context:  # type: ignore[override]
        if graph.x.shape[1] != self.input_dim:
            raise ValueError(
                f"Expected features of shape (nodes, {self.input_dim}), got {graph.x.shape}."
            )
        keys = split_key(key, 2)
        x = drop(graph.x, self.dropout, keys[0])
        own = apply_part("input_map", self.input_map, x, self.weight.shape[:1])
        own = drop(own, self.dropout, keys[1])

        def hop(drive: Array, _: None) -> tuple[Array, None]:
            return 0.9 * graph.aggregate(drive, "symmetric", self_loops=True) + 0.1 * own, None

        return self.make_context(lax.scan(hop, own, None, self.hops)[0], graph)

    def mix(self, z: Array, context: Context) -> Array:
        assert context.graph is not None
        return context.graph.aggregate(z, "mean", self_loops=True) @ context.weight

    @property
    def batch_dims(self) -> int:
        return 0

    def groups(self, context: Context) -> tuple[Array, int] | None:
        return context.graph and context.graph.groups()  # type: ignore[return-value]
