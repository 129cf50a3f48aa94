"""Optical flow, trained on simulated motion, beside TV-L1."""

import jax
import jax.numpy as jnp
import matplotlib.colors
import numpy as np
import skimage.registration
from jaxtyping import Array, PRNGKeyArray

from silva_jax.data.datasets import ItemDataset
from silva_jax.data.examples import SimulatedExamples
from silva_jax.data.simulation import moving_scene, stack_items
from silva_jax.experiments.image_metrics import end_point_error
from silva_jax.experiments.objectives import Metric, Objective
from silva_jax.experiments.protocols import TaskOptions
from silva_jax.experiments.tasks.gallery import Case, Gallery, simulated_splits
from silva_jax.experiments.tasks.task import Task, accept_only, require_items

_SPEED_PER_PIXEL = 0.1


def flow_error(flow: Array, truth: Array) -> Array:
    return jnp.sqrt(jnp.sum((flow - truth) ** 2, 1) + 1e-6).mean((1, 2))


def flow_task(data: ItemDataset, options: TaskOptions) -> Task:
    """Without test pairs, the data's test images are set moving too."""
    accept_only(options, "noise", "patch", "crops")
    require_items(data)

    def simulate(images: Array, key: PRNGKeyArray) -> tuple[tuple, Array]:
        keys, speed = jax.random.split(key, 3), _SPEED_PER_PIXEL * options.patch
        frames, flow = moving_scene(images, options.patch, jnp.arange(2.0), speed, keys[0])
        # The light changes a little between frames.
        frames *= 1 + 0.02 * jax.random.normal(keys[1], (2, 1, 1, 1))
        return tuple(frames + options.noise * jax.random.normal(keys[2], frames.shape)), flow

    def cases() -> list[Case]:
        if "flow" in data.test[0]:
            return [_case(**item) for item in data.test]
        examples = SimulatedExamples(simulate, stack_items(data.test, "image"), 8, 3)
        frames, flows, *_ = jax.device_get(examples.take(examples.indices))
        return [_case(*example) for example in zip(*frames, flows, strict=True)]

    gallery = Gallery(
        cases, {"TV-L1": _tv_l1}, lambda x, case: {"epe": end_point_error(x, case.truth)}, _wheel
    )
    sources = [stack_items(items, "image") for items in (data.train, data.validation)]
    objective = Objective(flow_error, (Metric("epe", flow_error),))
    splits = simulated_splits(simulate, sources, options)
    return gallery.task({"in_channels": sources[0].shape[1]}, objective, splits)


def _case(first: np.ndarray, second: np.ndarray, flow: np.ndarray) -> Case:
    return Case((first[None], second[None]), flow, (first + second).mean(0) / 2)


def _tv_l1(case: Case) -> np.ndarray:
    return skimage.registration.optical_flow_tvl1(*(x[0].mean(0) for x in case.inputs))[::-1]


def _wheel(flow: np.ndarray, case: Case) -> np.ndarray:
    """Hue is direction, and saturation is speed."""
    (x, y), fastest = np.nan_to_num(flow), np.nanmax(np.hypot(*case.truth))
    hue, speed = np.arctan2(y, x) / (2 * np.pi) % 1, np.minimum(np.hypot(x, y) / fastest, 1)
    return matplotlib.colors.hsv_to_rgb(np.stack([hue, speed, np.ones_like(hue)], -1))
