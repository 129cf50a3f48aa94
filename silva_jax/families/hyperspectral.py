"""Sparse hyperspectral equilibria (after Gkillas, Ampeliotis and Berberidis), with `x = D c`:

    c = soft(c - eta [D'(x - y) + b D'(x - N(x)) + mu c], eta tau)

Analysis is the transpose of synthesis, and `D` is a tight frame. With the default `N` this is a
proximal gradient step on a strongly convex energy, so the root is unique for any weights.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from silva_jax.arguments import check_counts
from silva_jax.layers.equilibrium import Equilibrium
from silva_jax.nn.bounds import tight_frame
from silva_jax.nn.functions import as_pytree
from silva_jax.nn.images import as_images
from silva_jax.nn.priors import RidgePrior, cosine_basis, denoise, prior_constant
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.solve import resolve_config

Cube = Float[Array, "batch bands height width"]
Code = Float[Array, "batch atoms height width"]


class CubeContext(NamedTuple):
    cube: Cube
    dictionary: Float[Array, "bands atoms"]


def soft_threshold(x: Array, threshold: ArrayLike) -> Array:
    return x - jnp.clip(x, -jnp.asarray(threshold), threshold)


def _mix(matrix: Array, x: Array) -> Array:
    """As a batched product, which needs no transposes."""
    matrices = jnp.broadcast_to(matrix, (len(x), *matrix.shape))
    return (matrices @ lax.collapse(x, 2)).reshape(len(x), len(matrix), *x.shape[2:])


def _mix_pixels(matrix: Array, x: Array) -> Array:
    """As a convolution, so that the solver keeps a convolutional prior's layout throughout."""
    dtype = jnp.result_type(matrix, x)
    return lax.conv(x.astype(dtype), matrix[..., None, None].astype(dtype), (1, 1), "VALID")


def transition(
    params: "SILVASparseHyperspectralEquilibrium", code: Code, context: CubeContext
) -> Code:
    mix = _mix if isinstance(params.prior, RidgePrior) else _mix_pixels
    cube = mix(context.dictionary, code)
    pull = cube + params.prior_scale * (cube - denoise(params.prior, cube))
    gradient = mix(context.dictionary.T, pull - context.cube)
    moved = code - params.step_size * (gradient + params.ridge * code)
    return soft_threshold(moved, params.step_size * params.thresholds()[:, None, None])


class SILVASparseHyperspectralEquilibrium(Equilibrium):
    """`model(noisy_cube)` gives the clean cube. The state is its sparse code.

    Args:
        threshold: Each atom's `tau` starts here, and trains.
        step_size: `eta`. By default `1 / (1 + prior_scale + ridge)`; twice that is the limit.
        prior_scale: `b`.
        ridge: `mu`, which makes an overcomplete code unique.
        prior: `N`, a denoiser of one cube. By default a spectral `RidgePrior`.
    """

    atoms: Float[Array, "bands atoms"]
    threshold_logs: Float[Array, " atoms"]
    prior: Callable[[Array], Array]
    threshold: float = eqx.field(static=True)
    step_size: float = eqx.field(static=True)
    prior_scale: float = eqx.field(static=True)
    ridge: float = eqx.field(static=True)
    config: SolverConfig = eqx.field(static=True)

    def __init__(
        self,
        channels: int,
        code_channels: int,
        *,
        threshold: float = 0.02,
        step_size: float | None = None,
        prior_scale: float = 4.0,
        ridge: float | None = None,
        prior: Callable | None = None,
        config: SolverConfig | None = None,
        key: PRNGKeyArray,
    ):
        check_counts(channels=channels, code_channels=code_channels)
        # Only an overcomplete code has directions that the data leaves free.
        ridge = (0.02 if code_channels > channels else 1e-3) if ridge is None else ridge
        if not (threshold >= 0 and prior_scale >= 0 and ridge > 0):
            raise ValueError("threshold and prior_scale must be 0 or more, and ridge positive.")
        curvature = 1 + prior_scale + ridge
        self.step_size = 1 / curvature if step_size is None else step_size
        if not 0 < self.step_size * curvature < 2:
            raise ValueError(f"step_size must be between 0 and {2 / curvature:.3g} to converge.")
        keys = jax.random.split(key)
        start = jnp.asarray(cosine_basis(channels, code_channels).T, float)
        self.atoms = start + 0.01 * jax.random.normal(keys[0], start.shape) / channels**0.5
        self.threshold_logs = jnp.zeros(code_channels)
        default = RidgePrior(channels, 8, 3, threshold=0.02, decay=0.0, key=keys[1])
        self.prior = default if prior is None else as_pytree(prior)
        self.threshold, self.prior_scale, self.ridge = threshold, prior_scale, ridge
        self.config = resolve_config(config)

    def thresholds(self) -> Float[Array, " atoms"]:
        return self.threshold * jnp.exp(self.threshold_logs)

    def dictionary(self) -> Float[Array, "bands atoms"]:
        return tight_frame(self.atoms)

    def analysis(self, cube: Cube) -> Code:
        return _mix(self.dictionary().T, cube)

    def synthesis(self, code: Code) -> Cube:
        return _mix(self.dictionary(), code)

    def context(self, noisy_cube: ArrayLike) -> CubeContext:  # type: ignore[override]
        if (dtype := jnp.result_type(noisy_cube)).kind in "iu":
            raise TypeError(
                f"A sensor's {dtype} counts have no known full scale. Divide by the scene's peak."
            )
        return CubeContext(as_images("cubes", noisy_cube, len(self.atoms)), self.dictionary())

    def initial_state(self, context: CubeContext) -> Code:
        return _mix(context.dictionary.T, context.cube)

    transition = transition

    def readout(self, code: Code, context: CubeContext) -> Cube:
        return _mix(context.dictionary, code)

    def lipschitz_constant(self) -> float | None:
        if not isinstance(self.prior, RidgePrior) or (prior_constant(self.prior) or 2) > 1:
            return None
        stiffest = self.step_size * (1 + self.prior_scale + self.ridge)
        return max(1 - self.step_size * self.ridge, stiffest - 1)

    def has_real_spectrum(self) -> bool:
        return self.lipschitz_constant() is not None
