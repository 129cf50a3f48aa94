"""The workloads' models, in plain JAX as a user of any library would write them.

`torch_models.py` has the same functions in PyTorch.
"""

import abc
import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

Arrays = dict[str, Any]
HEAD_WIDTH = 32


class Model(abc.ABC):
    """The root of `z = transition(params, z, context)` and a loss on it.

    The context has the shape of `z`, is computed once per step, and the initial state is zero.
    """

    # Whether the transition acts independently on each index of the leading axis.
    is_per_sample = True

    @abc.abstractmethod
    def compute_context(self, params: Arrays, batch: Arrays) -> jax.Array: ...

    @abc.abstractmethod
    def transition(self, params: Arrays, z: jax.Array, context: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def compute_loss(self, params: Arrays, z: jax.Array, batch: Arrays) -> jax.Array: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Adjacency:
    """A symmetrically normalized adjacency matrix with self-loops, sorted by receiver."""

    edges: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_edges(cls, edges: np.ndarray) -> Adjacency:
        edges = np.hstack([edges, np.tile(np.arange(edges.max() + 1), (2, 1))]).astype(np.int32)
        edges = edges[:, np.argsort(edges[1], kind="stable")]
        degrees = np.bincount(edges[1])
        return cls(edges, ((degrees[edges[0]] * degrees[edges[1]]) ** -0.5).astype(np.float32))

    def aggregate(self, y: jax.Array) -> jax.Array:
        messages = y[self.edges[0]] * self.weights[:, None]
        return jax.ops.segment_sum(messages, self.edges[1], len(y), indices_are_sorted=True)


class RandomDense(Model):
    """`z = tanh(z K + x U)`, with the loss `|z - target|^2 / 2`."""

    def compute_context(self, params, batch):
        return batch["x"] @ params["U"]

    def transition(self, params, z, context):
        return jnp.tanh(z @ params["K"] + context)

    def compute_loss(self, params, z, batch):
        return ((z - batch["target"]) ** 2).sum() / 2


@dataclasses.dataclass(frozen=True)
class RandomGraph(RandomDense):
    adjacency: Adjacency
    is_per_sample = False

    def transition(self, params, z, context):
        return jnp.tanh(self.adjacency.aggregate(z @ params["K"]) + context)


class RandomConvolution(RandomDense):
    """`K` is the kernel of an Equinox convolution, which is channels-first."""

    def compute_context(self, params, batch):
        return jnp.einsum("bihw,io->bohw", batch["x"], params["U"])

    def transition(self, params, z, context):
        K = params["K"]
        layer = eqx.nn.Conv2d(*K.shape[:2], 3, padding=1, use_bias=False, key=jax.random.key(0))
        return jnp.tanh(jax.vmap(eqx.tree_at(lambda layer: layer.weight, layer, K))(z) + context)


class Classifier(RandomDense):
    """`z = tanh(z K + x U + bias)`, with a linear readout and a cross-entropy loss."""

    def compute_context(self, params, batch):
        return batch["x"] @ params["U"] + params["bias"]

    def compute_loss(self, params, z, batch):
        return _compute_cross_entropy(z @ params["readout"], batch["target"])


@dataclasses.dataclass(frozen=True)
class NodeClassifier(RandomGraph):
    """A graph convolution, with a cross-entropy loss on the nodes `batch["labelled"]`."""

    compute_context = Classifier.compute_context

    def compute_loss(self, params, z, batch):
        return _compute_cross_entropy(z[batch["labelled"]] @ params["readout"], batch["target"])


class Denoiser(Model):
    """3 x 3 convolutions, channels-last as in Flax. The readout predicts the noise."""

    def compute_context(self, params, batch):
        return _convolve(batch["x"], params["U"]) + params["bias"]

    def transition(self, params, z, context):
        return jnp.tanh(_convolve(z, params["K"]) + context)

    def compute_loss(self, params, z, batch):
        return ((z @ params["readout"] - batch["target"]) ** 2).mean()


class Transformer(Model):
    """A post-norm causal transformer block with input injection, which predicts the next token."""

    def compute_context(self, params, batch):
        return params["embedding"][batch["x"]] + params["position"]

    def transition(self, params, z, context):
        heads = ((z + context) @ params["qkv"]).reshape(*z.shape[:2], 3, -1, HEAD_WIDTH)
        query, key, value = heads.transpose(2, 0, 3, 1, 4)
        scores = query @ key.mT / HEAD_WIDTH**0.5
        weights = jax.nn.softmax(jnp.where(jnp.tri(z.shape[1], dtype=bool), scores, -jnp.inf))
        attended = (weights @ value).swapaxes(1, 2).reshape(z.shape)
        hidden = _normalize(z + context + attended @ params["projection"])
        return _normalize(hidden + jax.nn.gelu(hidden @ params["expand"]) @ params["contract"])

    compute_loss = Classifier.compute_loss


def _compute_cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _convolve(images, kernel):
    layouts = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(images, kernel, (1, 1), "SAME", dimension_numbers=layouts)


def _normalize(x):
    return jax.nn.standardize(x, algorithm="stable")


@dataclasses.dataclass(frozen=True)
class Workload:
    """One value-and-gradient step: the root, and the loss's gradient in every parameter."""

    model: Model
    params: Arrays
    batch: Arrays
    is_trained: bool = False

    @property
    def batch_dims(self) -> int:
        """The value of `anderson_batch_dims`: 1 for trained per-sample models, as in a family."""
        return int(self.is_trained and self.model.is_per_sample)

    @functools.cached_property
    def device_arrays(self) -> tuple[Arrays, Arrays]:
        return jax.device_put((self.params, self.batch))

    def compute_context(self) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return self.model.compute_context(*self.device_arrays)
