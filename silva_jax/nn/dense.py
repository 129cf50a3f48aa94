"""Row-wise linear maps, dropout and the prediction head."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.experimental.sparse import BCOO
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from silva_jax.arguments import check_rate
from silva_jax.nn.functions import as_pytree
from silva_jax.solvers.staging import call_with_rewrites


def apply_linear(linear: eqx.nn.Linear, rows: Float[Array, "n a"] | BCOO) -> Float[Array, "n b"]:
    """Apply `linear` to every row of a dense or sparse matrix."""
    product = rows @ linear.weight.T
    return product if linear.bias is None else product + linear.bias


def square_linears(dim: int, count: int, key: PRNGKeyArray) -> list[eqx.nn.Linear]:
    return [eqx.nn.Linear(dim, dim, key=key) for key in jax.random.split(key, count)]


def drop(x: Any, rate: float, key: PRNGKeyArray | None) -> Any:
    """Inverted dropout, which is off without a key. Sparse matrices stay sparse."""
    if key is None or rate == 0:
        return x
    if isinstance(x, BCOO):
        return BCOO((drop(x.data, rate, key), x.indices), shape=x.shape)
    return x * jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), 1 / (1 - rate), 0)


def split_key(key: PRNGKeyArray | None, count: int) -> Sequence[PRNGKeyArray | None]:
    return [None] * count if key is None else list(jax.random.split(key, count))


class StimulusEncoder(eqx.Module):
    """`W x + b`, and LayerNorm if `normalize`, on one row or on many, dense or sparse."""

    linear: eqx.nn.Linear
    norm: eqx.nn.LayerNorm | None

    def __init__(self, in_dim: int, hidden_dim: int, normalize: bool = False, *, key: PRNGKeyArray):
        self.linear = eqx.nn.Linear(in_dim, hidden_dim, key=key)
        self.norm = eqx.nn.LayerNorm(hidden_dim) if normalize else None

    def __call__(self, x: Float[Array, "*rows in_dim"] | BCOO) -> Float[Array, "*rows hidden_dim"]:
        if x.shape[-1] != (width := self.linear.in_features):
            raise ValueError(f"Expected features of shape (rows, {width}), got {x.shape}.")
        rows = apply_linear(self.linear, x)
        return rows if self.norm is None else jnp.vectorize(self.norm, signature="(d)->(d)")(rows)


def map_examples(function: Callable, x: Any) -> Array:
    x = x.todense() if isinstance(x, BCOO) else jax.tree.map(jnp.asarray, x)
    return call_with_rewrites(jax.vmap(function), x)


def encode(encoder: Callable, x: Array | BCOO) -> Array:
    """Apply a function of one example to each row."""
    if isinstance(encoder, StimulusEncoder):
        return encoder(x)
    return map_examples(encoder, x)


def flatten_rows(x: ArrayLike, width: int) -> Float[Array, "batch width"]:
    x = jnp.asarray(x)
    if x.ndim < 2 or math.prod(x.shape[1:]) != width:
        raise ValueError(f"Expected inputs that flatten to (batch, {width}), got {x.shape}.")
    return x.reshape(len(x), width)


def part_or_linear(part: Callable | None, inputs: int, outputs: int, key: PRNGKeyArray) -> Callable:
    """A replaceable function of one example, which is linear by default."""
    return eqx.nn.Linear(inputs, outputs, key=key) if part is None else as_pytree(part)


def apply_part(name: str, part: Callable, x: Any, shape: tuple[int, ...]) -> Array:
    """Apply a function of one example to a batch. Each result must have `shape`."""
    is_linear = isinstance(part, eqx.nn.Linear)
    output = apply_linear(part, x) if is_linear else map_examples(part, x)  # type: ignore[arg-type]
    if output.shape[1:] != shape:
        raise ValueError(f"The {name} must return shape {shape}, got {output.shape[1:]}.")
    return output


class Head(eqx.Module):
    """Linear layers with ReLU between them, and dropout before each."""

    layers: tuple[eqx.nn.Linear, ...]
    dropout: float = eqx.field(static=True)

    def __init__(self, dims: Sequence[int], dropout: float = 0.0, *, key: PRNGKeyArray):
        keys = jax.random.split(key, len(dims) - 1)
        pairs = zip(itertools.pairwise(dims), keys, strict=True)
        self.layers = tuple(eqx.nn.Linear(*sizes, key=key) for sizes, key in pairs)
        self.dropout = check_rate("dropout", dropout)

    def __call__(self, rows: Float[Array, "n a"], *, key: PRNGKeyArray | None = None) -> Array:
        keys = split_key(key, len(self.layers))
        for index, layer in enumerate(self.layers):
            rows = jax.nn.relu(rows) if index else rows
            rows = apply_linear(layer, drop(rows, self.dropout, keys[index]))
        return rows
