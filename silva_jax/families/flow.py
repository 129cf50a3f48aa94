"""Optical flow (after DEQ-Flow, Bai et al.), solved from coarse to fine.

At each scale the second frame's features are warped by the flow so far, `v`, and the flow solves

    (J + (1 + mu) sum_q w_pq) u_p = (J + mu sum_q w_pq) v_p - g + sum_q w_pq u_q

where `J` and `g` linearise the features' mismatch. A network reads the correlation lookup and gives
the mismatch's weights and the affinities `w > 0`. The system is strictly diagonally dominant, so
each root is unique and is reached for any weights.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from silva_jax.arguments import check_count, check_counts
from silva_jax.layers.equilibrium import NetworkResult
from silva_jax.nn.dense import apply_part
from silva_jax.nn.functions import as_pytree
from silva_jax.nn.images import as_images
from silva_jax.nn.variational_flow import (
    DAMPING,
    Features,
    FlowEncoder,
    Flows,
    Linearised,
    VariationalUpdate,
)
from silva_jax.nn.warping import correlation_lookup, resize_flow, warp
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.result import BackwardProbe, SolverResult
from silva_jax.solvers.sequence import jit_unless_recording, solve_in_sequence
from silva_jax.solvers.solve import resolve_config, solve_equilibrium

_COARSEST_SIDE = 12
_WARM_LEVELS = 2


def transition(_: None, flow: Flows, system: Linearised) -> Flows:
    return system(flow)


def free_transition(params: "SILVADEQFlow", flow: Flows, features: tuple[Features, ...]) -> Flows:
    """With an `update` of your own: `u + update_scale tanh(update(u, F1, w, F1 - w, lookup))`."""
    warped, lookup = params.match(features, flow)
    seen = jnp.concatenate([flow, features[0], warped, features[0] - warped, lookup], 1)
    change = apply_part("update", params.update, seen, flow.shape[1:])
    return flow + params.update_scale * jnp.tanh(change)


class SILVADEQFlow(eqx.Module):
    """`model(first, second)` gives the flow in pixels: rightward, then downward.

    Args:
        levels: The scales, each half the last. By default, down to a side of about 12.
        warps: The solves at each scale.
        encoder: From one image to `feature_dim` features, at any scale.
        update: For `free_transition`, a function of one example's stacked channels. There is then
            one solve a scale, and nothing assures a root.
    """

    encoder: Callable[[Array], Array]
    update: Callable
    in_channels: int = eqx.field(static=True)
    feature_dim: int = eqx.field(static=True)
    corr_radius: int = eqx.field(static=True)
    update_scale: float = eqx.field(static=True)
    levels: int | None = eqx.field(static=True)
    warps: int = eqx.field(static=True)
    config: SolverConfig = eqx.field(static=True)

    def __init__(
        self,
        in_channels: int = 1,
        feature_dim: int = 8,
        hidden_dim: int = 32,
        corr_radius: int = 1,
        update_scale: float = 0.25,
        *,
        levels: int | None = None,
        warps: int = 3,
        encoder: Callable | None = None,
        update: Callable | None = None,
        config: SolverConfig | None = None,
        key: PRNGKeyArray,
    ):
        check_counts(in_channels=in_channels, feature_dim=feature_dim, hidden_dim=hidden_dim)
        check_count("corr_radius", corr_radius, least=0)
        if update_scale != 0.25 if update is None else (warps, hidden_dim) != (3, 32):
            raise ValueError(
                "update_scale belongs to an update of your own, and warps and hidden_dim to the "
                "default one."
            )
        keys, offsets = jax.random.split(key), (2 * corr_radius + 1) ** 2
        self.encoder = as_pytree(encoder or FlowEncoder(in_channels, feature_dim, key=keys[0]))
        self.update = as_pytree(update or VariationalUpdate(offsets, hidden_dim, key=keys[1]))
        self.in_channels, self.feature_dim, self.corr_radius = in_channels, feature_dim, corr_radius
        self.levels = None if levels is None else check_count("levels", levels)
        self.update_scale, self.warps = update_scale, check_count("warps", warps)
        self.config = resolve_config(config, batch_dims=1)

    def match(self, features: tuple[Features, ...], flow: Flows) -> tuple[Features, Array]:
        """The warped second features, and the correlations around them."""
        first, second = features
        lookup = functools.partial(correlation_lookup, radius=self.corr_radius)
        return jax.vmap(warp)(second, flow), jax.vmap(lookup)(first, second, flow)

    def __call__(
        self,
        first: ArrayLike,
        second: ArrayLike,
        *,
        initial_flow: ArrayLike | None = None,
        probe: BackwardProbe | None = None,
        return_result: bool = False,
    ) -> Any:
        """With an `initial_flow`, such as the last frame's, only the two finest scales run."""
        result = _estimate(self, first, second, initial_flow, probe)
        return result if return_result else result.output


@jit_unless_recording
def _estimate(
    model: SILVADEQFlow, first: Any, second: Any, start: Any, probe: BackwardProbe | None
) -> NetworkResult:
    first, second = (as_images("frames", x, model.in_channels) for x in (first, second))
    batch, _, *size = first.shape
    if second.shape != first.shape or min(size) < 2:
        raise ValueError(
            f"Expected frames of one size, 2 or more; got {first.shape}, {second.shape}."
        )
    flow = jnp.zeros_like(first, shape=(batch, 2, *size)) if start is None else jnp.asarray(start)
    if flow.shape != (batch, 2, *size):
        raise ValueError(f"Expected initial_flow of shape {(batch, 2, *size)}, got {flow.shape}.")
    levels = model.levels or max((min(size) // _COARSEST_SIDE).bit_length(), 1)
    frames, results = jnp.concatenate([first, second]), []
    for level in reversed(range(levels if start is None else min(levels, _WARM_LEVELS))):
        grid = tuple(max(-(-side // 2**level), 2) for side in size)
        scaled = jax.image.resize(frames, (*frames.shape[:2], *grid), "linear")
        features = apply_part("encoder", model.encoder, scaled, (model.feature_dim, *grid))
        flow = resize_flow(flow.astype(features.dtype), grid)
        flow, result = _refine(model, tuple(jnp.split(features, 2)), flow, probe)
        results.append(result)
    return NetworkResult(flow, tuple(results))


def _refine(
    model: SILVADEQFlow, features: tuple, flow: Flows, probe: BackwardProbe | None
) -> tuple[Flows, SolverResult]:
    if not isinstance(model.update, VariationalUpdate):
        result = solve_equilibrium(
            free_transition, model, flow, features, model.config, probe=probe
        )
        return result.z, result

    def linearise(flow: Flows, _: Array) -> Linearised:
        return model.update(features[0], *model.match(features, flow), flow)

    steps = linearise, (lambda _, warp, root, context: root), flow, jnp.arange(model.warps)
    flow, _, results = solve_in_sequence(
        transition,
        None,
        flow,
        *steps,
        model.config,
        real_spectrum=True,
        contraction=1 / (1 + DAMPING),
        probe=probe,
    )
    return flow, results
