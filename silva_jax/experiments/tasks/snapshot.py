"""Snapshot video, trained on simulated motion, beside GAP-TV (Yuan, 2016)."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import skimage.restoration
from jaxtyping import Array, PRNGKeyArray

from silva_jax.data.datasets import ItemDataset
from silva_jax.data.examples import SimulatedExamples
from silva_jax.data.simulation import moving_scene, random_crop, stack_items
from silva_jax.experiments.objectives import RESTORATION
from silva_jax.experiments.protocols import TaskOptions
from silva_jax.experiments.tasks.gallery import Case, Gallery, simulated_splits, tuned
from silva_jax.experiments.tasks.task import Task, accept_only, require_items

_FRAMES = 8
_SPEED = 6.0
_TUNING_SIDE = 64
_GAP_STEPS = 80


def snapshot_task(data: ItemDataset, options: TaskOptions) -> Task:
    """Training crops the camera's masks. Data with only images gets random masks and motion."""
    accept_only(options, "patch", "crops")
    require_items(data)
    images = [stack_items(items, "image") for items in (data.train, data.validation)]
    drawn = np.random.default_rng(0).random((_FRAMES, *images[0].shape[2:])) < 0.5
    masks = data.shared.get("masks", drawn)
    frames, sources = len(masks), [(x, masks[None]) for x in images]

    def simulate(
        sources: tuple, key: PRNGKeyArray, side: int = options.patch
    ) -> tuple[tuple, Array]:
        keys, times = jax.random.split(key), jnp.arange(frames) - (frames - 1) / 2
        video = moving_scene(sources[0], side, times, _SPEED, keys[0])[0].mean(1)
        masks = random_crop(sources[1], side, keys[1], turn=False)
        return ((video * masks).sum(0), masks), video

    def moving(images: np.ndarray) -> list[Case]:
        whole = functools.partial(simulate, side=min(_TUNING_SIDE, *masks.shape[1:]))
        examples = SimulatedExamples(whole, (images, masks[None]), min(len(images), 8))
        (_, cropped), videos, *_ = jax.device_get(examples.take(examples.indices))
        return [_case(*example) for example in zip(videos, cropped, strict=True)]

    def cases() -> list[Case]:
        if "video" not in data.test[0]:
            return moving(stack_items(data.test, "image"))
        return [_case(item["video"], masks) for item in data.test]

    tuning = functools.cache(lambda: moving(images[1]))
    gallery = Gallery(cases, {"GAP-TV": tuned(_gap_tv, (0.1, 0.2, 0.4, 0.8), tuning)})
    return gallery.task(
        {"frames": frames}, RESTORATION, simulated_splits(simulate, sources, options)
    )


def _case(video: np.ndarray, masks: np.ndarray) -> Case:
    snapshot = (video * masks).sum(0)
    return Case((snapshot[None], masks), video, snapshot / snapshot.max())


def _gap_tv(case: Case, weight: float) -> np.ndarray:
    """The accelerated form, which adds each step's misfit back to the snapshot."""
    (snapshot,), masks = case.inputs
    inverse, goal = masks / np.maximum(masks.sum(0), 1).astype(np.float32), snapshot
    video = inverse * snapshot
    for _ in range(_GAP_STEPS):
        measured = (masks * video).sum(0)
        goal = goal + snapshot - measured
        video = skimage.restoration.denoise_tv_chambolle(
            video + inverse * (goal - measured), weight, max_num_iter=5, channel_axis=0
        )
    return video
