"""Alpha matting, beside the harmonic fill and closed-form matting."""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import skimage.transform
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from silva_jax.data.datasets import Item, ItemDataset
from silva_jax.data.simulation import turned
from silva_jax.experiments.image_metrics import matting_errors
from silva_jax.experiments.objectives import Metric, Objective, absolute_error
from silva_jax.experiments.protocols import TaskOptions
from silva_jax.experiments.tasks.gallery import Case, Gallery, Method, simulated_splits
from silva_jax.experiments.tasks.inpainting import harmonic_fill
from silva_jax.experiments.tasks.task import Task, accept_only, require_items
from silva_jax.extras import pymatting

_CENTRES = 20_000
_FACTORS = (1, 2, 3)
_LEVELS = np.reshape([0, 0.5, 1], (3, 1, 1))
_LEAST_SHARE = 0.04


def matting_task(data: ItemDataset, options: TaskOptions) -> Task:
    accept_only(options, "patch", "crops", "closed_form")
    require_items(data, "image", "trimap", "alpha")
    side = options.patch

    def simulate(sources: tuple[Array, Array], key: PRNGKeyArray) -> tuple[tuple, Array]:
        (sheet, corners), keys = sources, jax.random.split(key, 4)
        corner = jax.random.choice(keys[0], corners)
        crop = lax.dynamic_slice(sheet, (0, *corner), (len(sheet), side, side))
        crop = turned(crop, jax.random.randint(keys[1], (), 0, 8))
        # Foreground and background trade places, and the colours are reordered.
        planes = jnp.where(jax.random.bernoulli(keys[2]), 1 - crop[-2:], crop[-2:])
        return (jax.random.permutation(keys[3], crop[:-2]), planes[:1]), planes[1:]

    classical: dict[str, Method] = {"harmonic fill": _harmonic}
    if options.closed_form:
        # Resolved here, so that a missing extra is reported before training.
        classical["closed form"] = functools.partial(_closed_form, pymatting.estimate_alpha_cf)
    gallery = Gallery(
        lambda: list(map(_case, data.test)),
        classical,
        lambda alpha, case: matting_errors(alpha, case.truth, case.inputs[1]),
    )
    sources = [_sheet(items, side) for items in (data.train, data.validation)]
    objective = Objective(absolute_error, (Metric("sad", absolute_error),))
    splits = simulated_splits(simulate, sources, options)
    return gallery.task({"image_channels": len(data.train[0]["image"])}, objective, splits)


def _sheet(items: Sequence[Item], side: int) -> tuple[np.ndarray, np.ndarray]:
    """The images side by side, at full and smaller sizes, and the corners of the crops to take.

    A crop must hold foreground, background and unknown pixels, or it poses another problem than a
    whole image does. The smaller sizes let wide unknown bands qualify.
    """
    planes = []
    for item, factor in itertools.product(items, _FACTORS):
        x = np.concatenate([item[name] for name in ("image", "trimap", "alpha")])
        if min(x.shape[1:]) >= factor * side:
            x = skimage.transform.downscale_local_mean(x, (1, factor, factor))
            x[-2] = np.where(x[-2] % 1 > 0, 0.5, x[-2])
            planes.append(x[:, :-1, :-1] if factor > 1 else x)
    height, corners, left = max((x.shape[1] for x in planes), default=0), [np.zeros((0, 2), int)], 0
    for x in planes:
        sums = np.pad((x[-2] == _LEVELS).cumsum(1).cumsum(2), [(0, 0), (1, 0), (1, 0)])
        rows = sums[:, side:] - sums[:, :-side]
        counts = rows[..., side:] - rows[..., :-side]
        corners.append(np.argwhere(counts.min(0) >= _LEAST_SHARE * side**2) + np.array([0, left]))
        left += x.shape[2]
    if not len(found := np.concatenate(corners)):
        raise ValueError(
            f"No crop of patch={side} holds foreground, background and unknown pixels."
        )
    sheet = np.concatenate(
        [np.pad(x, [(0, 0), (0, height - x.shape[1]), (0, 0)]) for x in planes], 2
    )
    return sheet, np.random.default_rng(0).choice(found, _CENTRES)


def _case(item: Item) -> Case:
    seen = np.moveaxis(np.where(item["trimap"] == 0.5, item["image"], item["trimap"]), 0, -1)
    return Case((item["image"][None], item["trimap"][None]), item["alpha"], seen)


def _harmonic(case: Case) -> np.ndarray:
    trimap = case.inputs[1][0]
    return harmonic_fill(trimap, trimap[0] != 0.5)


def _closed_form(estimate_alpha: Callable, case: Case) -> np.ndarray:
    image, trimap = (np.moveaxis(x[0], 0, -1).astype(float, order="C") for x in case.inputs)
    return estimate_alpha(image, trimap[..., 0])[None]
