"""Multiscale vision equilibria (Bai, Koltun and Kolter): maps at halving resolutions, in one root.

    b_r = GN(relu(s^2 z_r + GN(s N(conv(relu(GN(conv z_r)))) + u_r)))
    z_r = GN(conv(relu(sum_q resample(b_q))))

Group normalisation has no Lipschitz bound, so nothing proves that the root is unique. But `N` and
the injections `u` have unit variance, so the feedback's share stays at `s` however the weights
grow. A `jacobian_penalty` keeps training convergent; `SILVALipschitzImageEquilibrium` is the form
with a guarantee.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from silva_jax.arguments import check_choice, check_counts, check_rate
from silva_jax.layers.equilibrium import Equilibrium
from silva_jax.nn.dense import apply_part, drop, part_or_linear, split_key
from silva_jax.nn.functions import as_pytree
from silva_jax.nn.images import Convolution, Images, as_images
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.solve import resolve_config
from silva_jax.solvers.staging import call_with_rewrites

Pyramid = tuple[Images, ...]
InjectionMode = Literal["all", "highest"]


class _GroupNorm(eqx.Module):
    gain: Float[Array, " channels"]
    shift: Float[Array, " channels"]
    groups: int = eqx.field(static=True)

    def __init__(self, channels: int, groups: int):
        self.gain, self.shift = jnp.ones(channels), jnp.zeros(channels)
        self.groups = math.gcd(channels, groups)

    def __call__(self, x: Images) -> Images:
        def group_mean(values: Images) -> Array:
            means = values.mean((1, 2)).reshape(len(x), self.groups, -1)
            return means.mean(2).repeat(means.shape[2], 1)[:, None, None]

        x -= group_mean(x)
        return x * (self.gain * lax.rsqrt(group_mean(x**2) + 1e-3)) + self.shift


class _Scale(eqx.Module):
    """One resolution's residual block, and its share of the fusion."""

    widen: Convolution
    narrow: Convolution
    mix: Convolution
    norms: tuple[_GroupNorm, ...]

    def __init__(self, channels: int, wide: int, groups: int, keys: Iterator[PRNGKeyArray]):
        self.widen = Convolution(channels, wide, key=next(keys))
        self.narrow = Convolution(wide, channels, key=next(keys))
        self.mix = Convolution(channels, channels, 1, key=next(keys))
        self.norms = tuple(_GroupNorm(n, groups) for n in (wide, channels, channels, channels))

    def block(self, z: Images, injected: Images, kept: Array, feedback: float) -> Images:
        inner = self.narrow(jax.nn.relu(self.norms[0](self.widen(z))))
        inner = feedback * kept * jax.nn.standardize(inner, (1, 2, 3), epsilon=1e-3)
        return self.norms[2](jax.nn.relu(feedback**2 * z + self.norms[1](inner + injected)))

    def fuse(self, total: Images) -> Images:
        return self.norms[3](self.mix(jax.nn.relu(total)))


class _Resample(eqx.Module):
    """Strided 3 x 3 convolutions down, or a 1 x 1 convolution and nearest pixels up."""

    layers: tuple[tuple[Convolution, _GroupNorm], ...]
    factor: int = eqx.field(static=True)

    def __init__(self, inputs: int, outputs: int, drop: int, groups: int, keys: Iterator[Array]):
        widths = itertools.pairwise([inputs] * max(drop, 1) + [outputs])
        form = (3, 2) if drop > 0 else (1, 1)
        self.layers = tuple(
            (Convolution(a, b, *form, key=next(keys)), _GroupNorm(b, groups)) for a, b in widths
        )
        self.factor = 2 ** max(-drop, 0)

    def __call__(self, x: Images, like: Images) -> Images:
        for index, (convolution, norm) in enumerate(self.layers):
            x = norm(convolution(jax.nn.relu(x) if index else x))
        return x.repeat(self.factor, 1).repeat(self.factor, 2)[:, : like.shape[1], : like.shape[2]]


class VisionContext(NamedTuple):
    injected: Pyramid
    kept: tuple[Array, ...]


def transition(params: "SILVAMultiscaleDEQ", z: Pyramid, context: VisionContext) -> Pyramid:
    parts = zip(params.scales, z, context.injected, context.kept, strict=True)
    blocks = [scale.block(x, u, kept, params.feedback) for scale, x, u, kept in parts]
    totals = list(blocks)
    for (target, source), link in zip(_pairs(len(z)), params.links, strict=True):
        totals[target] += link(blocks[source], z[target])
    return tuple(scale.fuse(total) for scale, total in zip(params.scales, totals, strict=True))


def _pairs(count: int) -> Iterator[tuple[int, ...]]:
    return itertools.permutations(range(count), 2)


class SILVAMultiscaleDEQ(Equilibrium):
    """`model(images)` gives one feature map for each of `channels`, for images of any size.

    The state holds them channels last; the output is channels first. `key=` turns dropout on, with
    one mask for the whole solve.

    Args:
        feedback: `s`.
        injection_mode: `"all"` passes the stem's output down to every scale; `"highest"` does not.
        input_stem: A function from one image to the finest scale, channels first. By default a
            3 x 3 convolution of stride `stem_stride`.
    """

    stem: Callable[[Array], Array]
    injections: tuple[Convolution, ...]
    scales: tuple[_Scale, ...]
    links: tuple[_Resample, ...]
    in_channels: int = eqx.field(static=True)
    channels: tuple[int, ...] = eqx.field(static=True)
    feedback: float = eqx.field(static=True)
    dropout: float = eqx.field(static=True)
    config: SolverConfig = eqx.field(static=True)

    def __init__(
        self,
        in_channels: int,
        channels: Sequence[int],
        *,
        expansion: float = 5.0,
        groups: int = 4,
        feedback: float = 0.3,
        dropout: float = 0.0,
        stem_stride: int = 1,
        injection_mode: InjectionMode = "all",
        input_stem: Callable | None = None,
        config: SolverConfig | None = None,
        key: PRNGKeyArray,
    ):
        check_counts(in_channels=in_channels, channels=min(channels, default=0), groups=groups)
        check_choice("injection_mode", injection_mode, InjectionMode)
        if input_stem is not None and stem_stride != 1:
            raise ValueError("An input_stem of your own would ignore stem_stride.")
        keys = (jax.random.fold_in(key, index) for index in itertools.count())
        stem = eqx.nn.Conv2d(in_channels, channels[0], 3, stem_stride, 1, key=next(keys))
        self.stem = stem if input_stem is None else as_pytree(input_stem)
        steps = itertools.pairwise(channels if injection_mode == "all" else ())
        self.injections = tuple(Convolution(a, b, 3, 2, key=next(keys)) for a, b in steps)
        self.scales = tuple(_Scale(n, math.ceil(expansion * n), groups, keys) for n in channels)
        self.links = tuple(
            _Resample(channels[source], channels[target], target - source, groups, keys)
            for target, source in _pairs(len(channels))
        )
        self.in_channels, self.channels, self.feedback = in_channels, tuple(channels), feedback
        self.dropout, self.config = check_rate("dropout", dropout), resolve_config(config)

    def context(self, x: ArrayLike, *, key: PRNGKeyArray | None = None) -> VisionContext:  # type: ignore[override]
        injected = call_with_rewrites(self._inject, as_images("images", x, self.in_channels))
        pairs = zip(injected, split_key(key, len(injected)), strict=True)
        kept = (drop(jnp.ones_like(u[:, :1, :1]), self.dropout, key) for u, key in pairs)
        return VisionContext(injected, tuple(kept))

    def _inject(self, images: Array) -> Pyramid:
        finest = jnp.moveaxis(jax.vmap(self.stem)(images), 1, -1)
        if finest.ndim != 4 or finest.shape[3] != self.channels[0]:
            raise ValueError(
                f"The input_stem must return {self.channels[0]} channels, got {finest.shape[-1]}."
            )
        # Unit variance, so that the injection outweighs the feedback whatever the images' scale.
        maps = [jax.nn.standardize(finest, (1, 2, 3))]
        for index, count in enumerate(self.channels[1:]):
            if self.injections:
                coarse = self.injections[index](jax.nn.relu(maps[-1]))
                maps.append(jax.nn.standardize(coarse, (1, 2, 3)))
            else:
                maps.append(jnp.zeros_like(maps[-1][:, ::2, ::2, :1]).repeat(count, 3))
        return tuple(maps)

    def initial_state(self, context: VisionContext) -> Pyramid:
        return context.injected

    transition = transition

    def readout(self, z: Pyramid, context: VisionContext) -> Any:
        return tuple(jnp.moveaxis(scale, -1, 1) for scale in z)


class SILVAMultiscaleClassifier(SILVAMultiscaleDEQ):
    """`SILVAMultiscaleDEQ`, whose keywords it takes, with each scale pooled and read out.

    Args:
        readout: A function of one example's `sum(channels)` pooled features. By default linear.
    """

    head: Callable[[Array], Array]
    num_classes: int = eqx.field(static=True)

    def __init__(
        self,
        in_channels: int,
        channels: Sequence[int],
        num_classes: int,
        *,
        readout: Callable | None = None,
        key: PRNGKeyArray,
        **options: Any,
    ):
        keys = jax.random.split(key)
        super().__init__(in_channels, channels, key=keys[0], **options)
        self.head = part_or_linear(readout, sum(channels), num_classes, keys[1])
        self.num_classes = num_classes

    def readout(self, z: Pyramid, context: VisionContext) -> Array:
        pooled = jnp.concatenate([jax.nn.relu(scale).mean((1, 2)) for scale in z], 1)
        return apply_part("readout", self.head, pooled, (self.num_classes,))
