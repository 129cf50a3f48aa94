"""Denoising, deblurring, inpainting, MRI and CT, beside total variation."""

import functools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.signal
import skimage.restoration
import skimage.transform
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from silva_jax.data.datasets import Item, ItemDataset
from silva_jax.data.simulation import random_crop, stack_items
from silva_jax.experiments.objectives import RESTORATION
from silva_jax.experiments.protocols import TaskOptions
from silva_jax.experiments.tasks.gallery import Case, Gallery, simulated_splits, tuned
from silva_jax.experiments.tasks.task import Task, accept_only, require_items
from silva_jax.nn import sensing

_BLUR = scipy.signal.windows.gaussian(9, 1.6)
_VIEWS = 16
_TUNING_IMAGES = 6
_TV_STEPS = 600


def reconstruction_task(data: ItemDataset, options: TaskOptions) -> Task:
    accept_only(options, "operator", "noise", "patch", "crops")
    require_items(data, "image")
    if options.operator == "fourier" and "mask" not in data.shared:
        raise ValueError("The fourier operator needs a data set with a sampling mask.")

    def simulate(sources: tuple, key: PRNGKeyArray) -> tuple[tuple, Array]:
        keys = jax.random.split(key)
        image = random_crop(sources[0], options.patch, keys[0])
        return (_measure(sources[1], image, options.noise, keys[1]),), image

    def cases(items: Sequence[Item]) -> list[Case]:
        return [_case(data, options, item["image"], seed) for seed, item in enumerate(items)]

    operator = _operator(data, options, (options.patch,) * 2)
    sources = [(stack_items(items, "image"), operator) for items in (data.train, data.validation)]
    is_denoising = options.operator == "identity"
    weights = options.noise * (
        np.linspace(0.4, 1.2, 9) if is_denoising else np.geomspace(1e-3, 1, 13)
    )
    tuning = functools.cache(lambda: cases(data.validation[:_TUNING_IMAGES]))
    classical = tuned(_chambolle if is_denoising else _primal_dual, weights, tuning)
    gallery = Gallery(lambda: cases(data.test), {"total variation": classical})
    splits = simulated_splits(simulate, sources, options, (operator,))
    return gallery.task({"channels": len(data.train[0]["image"])}, RESTORATION, splits)


def _operator(data: ItemDataset, options: TaskOptions, size: tuple) -> sensing.SensingOperator:
    match options.operator:
        case "blur":
            return sensing.BlurOperator(np.outer(_BLUR, _BLUR) / _BLUR.sum() ** 2)
        case "mask":
            return sensing.MaskOperator(np.random.default_rng(0).random(size) < 0.5)
        case "radon":
            return sensing.RadonOperator(size[0], _VIEWS)
        case "fourier":
            # The same frequencies, on the coarser grid of a smaller image.
            mask: Any = data.shared["mask"]
            pairs = zip(size, mask.shape, strict=True)
            nearest = (np.round(np.fft.fftfreq(n) * full).astype(int) for n, full in pairs)
            return sensing.MaskedFourierOperator(mask[np.ix_(*nearest)])
    return sensing.IdentityOperator()


@eqx.filter_jit
def _measure(operator: Any, image: Array, noise: float, key: PRNGKeyArray) -> Array:
    clean = operator(image)
    return clean + noise * jax.random.normal(key, clean.shape, clean.dtype)


def _case(data: ItemDataset, options: TaskOptions, image: Any, seed: int) -> Case:
    if options.operator == "radon":  # A scanner has one size, so here a patch is a whole image.
        image = skimage.transform.resize(image, (len(image), options.patch, options.patch))
    operator = _operator(data, options, image.shape[1:])
    measured = _measure(operator, image, options.noise, jax.random.key(seed))
    seen = operator.adjoint(measured, image) if options.operator == "fourier" else measured
    return Case((measured[None], operator), image, np.asarray(seen[0]))


def _chambolle(case: Case, weight: float) -> np.ndarray:
    noisy = np.asarray(case.inputs[0][0])
    return skimage.restoration.denoise_tv_chambolle(noisy, weight, channel_axis=0)


def _primal_dual(case: Case, weight: float) -> np.ndarray:
    measured, operator = case.inputs
    return np.asarray(total_variation(measured[0], operator, case.truth, jnp.float32(weight)))


@eqx.filter_jit
def total_variation(measured: Array, operator: Any, like: Any, weight: Array) -> Array:
    """The minimiser of `|A x - y|^2 / 2 + weight TV(x)`, by Condat's primal-dual steps."""

    def differences(x: Array) -> Array:
        return jnp.stack(
            [jnp.diff(x, 1, 1, append=x[:, -1:]), jnp.diff(x, 1, 2, append=x[..., -1:])]
        )

    def step(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        x, dual = state
        new = x - primal_step * (operator.normal(x) - back + divergence(dual)[0])
        dual += dual_step * differences(2 * new - x)
        return (new, dual / jnp.maximum(1, jnp.hypot(*dual) / weight)), None

    back, gain = operator.adjoint(measured, like), operator.squared_norm(like)
    divergence, dual_step = jax.linear_transpose(differences, like), 10 * weight
    primal_step = 1 / (0.55 * gain + 8 * dual_step)
    return lax.scan(step, (back / gain, differences(jnp.zeros_like(like))), None, _TV_STEPS)[0][0]
