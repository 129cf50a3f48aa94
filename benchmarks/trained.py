"""Workloads with trained weights and a real batch. Training is seeded, and cached on disk.

It uses no solver: each step runs `NUM_STEPS` Picard steps and differentiates the last
`NUM_GRADIENT_STEPS`.
"""

import functools
import os
from collections.abc import Callable
from pathlib import Path

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pooch
from flax.traverse_util import flatten_dict, unflatten_dict

from benchmarks.models import (
    Adjacency,
    Arrays,
    Classifier,
    Denoiser,
    Model,
    NodeClassifier,
    Transformer,
    Workload,
)
from silva_jax import load_dataset

# Part of the cache key. Increment it when a model or a recipe changes.
RECIPE_VERSION = 1
NUM_STEPS, NUM_GRADIENT_STEPS = 16, 4
# A sample is replaced unless this many Picard steps reduce its relative residual to STABLE_RTOL.
# There is one entry per candidate batch, so the limit rises if too few samples converge.
STABLE_NUM_STEPS, STABLE_RTOL = (100,) * 5 + (400,) * 5, 1e-5
NOISE_LEVEL = 25 / 255
MAX_WEIGHT_NORM = 0.95
_TEXT_URL = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/"
    "6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt"
)
_TEXT_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


def cache_workload(make_model: Callable[..., Model]) -> Callable:
    """Turn a function from sizes to trained parameters and a batch into one to a `Workload`."""

    def decorate(train: Callable[..., tuple[Arrays, Arrays]]) -> Callable[..., Workload]:
        @functools.wraps(train)
        def load_or_train(*sizes: int) -> Workload:
            name = "-".join(map(str, [train.__name__, *sizes, f"v{RECIPE_VERSION}"]))
            path = pooch.os_cache("silva_jax") / "benchmarks" / f"{name}.npz"
            with filelock.FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    params, batch = train(*sizes)
                    arrays = flatten_dict({"params": params, "batch": batch}, sep="/")
                    np.savez(path.with_suffix(".partial.npz"), **arrays)
                    path.with_suffix(".partial.npz").replace(path)
                with np.load(path) as file:
                    arrays = unflatten_dict(dict(file), sep="/")
            return Workload(make_model(*sizes), **arrays, is_trained=True)

        return load_or_train

    return decorate


def iterate_picard(model: Model, params: Arrays, z, context, num_steps: int) -> jax.Array:
    return jax.lax.fori_loop(0, num_steps, lambda _, z: model.transition(params, z, context), z)


def train_model(
    model: Model,
    params: Arrays,
    draw_batch: Callable[[], Arrays],
    learning_rate: float,
    num_updates: int,
    project: Callable[[Arrays], Arrays] = lambda params: params,
) -> Arrays:
    schedule = optax.warmup_cosine_decay_schedule(0, learning_rate, num_updates // 10, num_updates)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, weight_decay=0.01))

    def compute_loss(params, batch):
        context = model.compute_context(params, batch)
        constants = jax.lax.stop_gradient((params, jnp.zeros_like(context), context))
        z = iterate_picard(model, *constants, NUM_STEPS - NUM_GRADIENT_STEPS)
        for _ in range(NUM_GRADIENT_STEPS):
            z = model.transition(params, z, context)
        return model.compute_loss(params, z, batch)

    @jax.jit
    def update(params, opt_state, batch):
        updates, opt_state = optimizer.update(
            jax.grad(compute_loss)(params, batch), opt_state, params
        )
        return project(optax.apply_updates(params, updates)), opt_state

    opt_state = jax.jit(optimizer.init)(params)
    for _ in range(num_updates):
        params, opt_state = update(params, opt_state, draw_batch())
    return jax.device_get(params)


def select_stable_batch(model: Model, params: Arrays, draw_batch: Callable[[], Arrays]) -> Arrays:
    """A batch of the first samples on which Picard iteration converges."""

    @jax.jit
    @jax.default_matmul_precision("highest")
    def check_convergence(params, batch, num_steps):
        context = model.compute_context(params, batch)
        z = iterate_picard(model, params, jnp.zeros_like(context), context, num_steps)
        residual = model.transition(params, z, context) - z
        norm = jax.vmap(jnp.linalg.vector_norm)
        return norm(residual) <= STABLE_RTOL * norm(z)

    stable_batches = []
    for num_steps in STABLE_NUM_STEPS:
        batch = draw_batch()
        is_stable = np.asarray(check_convergence(params, batch, num_steps))
        stable_batches.append({name: array[is_stable] for name, array in batch.items()})
        stable = jax.tree.map(lambda *arrays: np.concatenate(arrays), *stable_batches)
        if len(stable["x"]) >= len(is_stable):
            return {name: array[: len(is_stable)] for name, array in stable.items()}
    raise RuntimeError(
        f"Picard iteration converges on only {len(stable['x'])} of "
        f"{len(STABLE_NUM_STEPS) * len(is_stable)} samples; the batch needs {len(is_stable)}."
    )


def _init_weights(random, *shape: int, gain: float = 1.0) -> np.ndarray:
    fan_in = np.prod(shape[:-1])
    return (gain * random.normal(size=shape) / np.sqrt(fan_in)).astype(np.float32)


def _init_layer(random, input_size: int, width: int, output_size: int, *kernel: int) -> Arrays:
    return {
        "K": _init_weights(random, *kernel, width, width, gain=0.45),
        "U": _init_weights(random, *kernel, input_size, width),
        "bias": np.zeros(width, np.float32),
        "readout": _init_weights(random, width, output_size),
    }


@cache_workload(lambda *sizes: Classifier())
def make_classifier(batch_size: int, width: int) -> tuple[Arrays, Arrays]:
    random, model, mnist = np.random.default_rng(0), Classifier(), load_dataset("mnist")

    def draw_batch(split, size):
        indices = random.choice(split, size, replace=False)
        return {"x": mnist.x[indices].reshape(size, -1), "target": mnist.y[indices]}

    params = _init_layer(random, 784, width, 10)
    params = train_model(model, params, lambda: draw_batch(mnist.train, 128), 0.6 / width, 2500)
    batch = select_stable_batch(model, params, lambda: draw_batch(mnist.test, batch_size))
    return params, batch


def read_text() -> np.ndarray:
    """Tiny Shakespeare, as indices into its 65 characters."""
    directory = Path(os.environ.get("SILVA_DATA_DIR", "")) / "tiny_shakespeare"
    if not (path := directory / "input.txt").is_file():
        cache = pooch.os_cache("silva_jax") / directory.name
        path = pooch.retrieve(_TEXT_URL, _TEXT_SHA256, path.name, cache)
    return np.unique_inverse(np.fromfile(path, np.uint8)).inverse_indices.astype(np.int32)


@cache_workload(lambda *sizes: Transformer())
def make_transformer(batch_size: int, length: int, width: int) -> tuple[Arrays, Arrays]:
    random, model, text = np.random.default_rng(0), Transformer(), read_text()
    train, validation = np.split(text, [len(text) * 9 // 10])

    def draw_batch(split, size):
        windows = split[random.integers(len(split) - length, size=(size, 1)) + range(length + 1)]
        return {"x": windows[:, :-1], "target": windows[:, 1:]}

    params = {
        "embedding": _init_weights(random, 65, width, gain=0.5 * 65**0.5),
        "position": _init_weights(random, length, width, gain=0.25 * length**0.5),
        "qkv": _init_weights(random, width, 3 * width, gain=0.5),
        "projection": _init_weights(random, width, width, gain=0.5),
        "expand": _init_weights(random, width, 4 * width),
        "contract": _init_weights(random, 4 * width, width, gain=0.5),
        "readout": _init_weights(random, width, 65),
    }
    params = train_model(model, params, lambda: draw_batch(train, 8), 0.5 / width, 500)
    batch = select_stable_batch(model, params, lambda: draw_batch(validation, batch_size))
    return params, batch


def _normalize_kernel(params: Arrays) -> Arrays:
    """Bound the convolution's norm, estimated by power iteration at 8 x 8 frequencies."""
    matrices = jnp.fft.rfft2(params["K"].transpose(2, 3, 0, 1), (8, 8)).transpose(2, 3, 0, 1)
    gram = matrices.conj().mT @ matrices

    def multiply(_, v):
        return gram @ (v / jnp.linalg.norm(v, axis=-2, keepdims=True))

    v = jax.lax.fori_loop(0, 20, multiply, jnp.ones_like(gram[..., :1]))
    norm = jnp.sqrt(jnp.linalg.norm(v, axis=-2).max())
    return params | {"K": params["K"] * jnp.minimum(1, MAX_WEIGHT_NORM / norm)}


@cache_workload(lambda *sizes: Denoiser())
def make_denoiser(batch_size: int, side: int, channels: int) -> tuple[Arrays, Arrays]:
    """Training uses spectral normalization, without which whole images have no stable root."""
    random, model = np.random.default_rng(0), Denoiser()
    images = [item["image"][0] for item in load_dataset("set12").test]

    def draw_batch(split, size, side):
        crops = []
        for index in random.integers(len(split), size=size):
            row, column = random.integers(len(split[index]) - side, size=2)
            crops.append(split[index][row : row + side, column : column + side, None])
        noise = random.standard_normal((size, side, side, 1), np.float32)
        return {"x": 4 * (np.stack(crops) + NOISE_LEVEL * noise - 0.5), "target": noise}

    def draw_training_batch():
        return draw_batch(images[4:], 4, 24)

    params = _init_layer(random, 1, channels, 1, 3, 3)
    params = train_model(model, params, draw_training_batch, 0.1 / channels, 500, _normalize_kernel)
    batch = select_stable_batch(model, params, lambda: draw_batch(images[:4], batch_size, side))
    return params, batch


def _make_graph_model(copy_count: int, width: int) -> NodeClassifier:
    cora = load_dataset("cora")
    copies = [cora.edge_index + index * len(cora.x) for index in range(copy_count)]
    return NodeClassifier(Adjacency.from_edges(np.hstack(copies)))


@cache_workload(_make_graph_model)
def make_node_classifier(copy_count: int, width: int) -> tuple[Arrays, Arrays]:
    """The batch is `copy_count` disjoint copies of Cora, each with its own input dropout.

    No sample can be replaced in a graph, so training bounds the norm of `K`, as implicit graph
    networks do.
    """
    random, cora = np.random.default_rng(0), load_dataset("cora")
    features = np.asarray(cora.x > 0)

    def draw_batch(copy_count):
        is_kept = random.integers(2, size=(copy_count, *features.shape), dtype=bool)
        offsets = len(features) * np.arange(copy_count, dtype=np.int32)[:, None]
        return {
            "x": (is_kept & features).reshape(-1, features.shape[1]).astype(np.float32),
            "labelled": (offsets + cora.train.astype(np.int32)).ravel(),
            "target": np.tile(cora.y[cora.train], copy_count),
        }

    def clip_singular_values(params):
        left, values, right = jnp.linalg.svd(params["K"])
        clipped = left * jnp.minimum(values, MAX_WEIGHT_NORM)
        return params | {"K": jnp.matmul(clipped, right, precision="highest")}

    params = _init_layer(random, features.shape[1], width, cora.num_classes)
    params = train_model(
        _make_graph_model(1, width), params, lambda: draw_batch(1), 0.01, 100, clip_singular_values
    )
    return params, draw_batch(copy_count)
