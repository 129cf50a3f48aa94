"""A linear head for a model that has none."""

from typing import Any

import equinox as eqx
from jaxtyping import Array, PRNGKeyArray

from silva_jax.graph.structure import Pooling, as_graph
from silva_jax.nn.dense import Head
from silva_jax.nn.functions import key_for


class Predictor(eqx.Module):
    """Maps each row of `body`'s output, or with `pooling` each graph's, to `out_dim` values."""

    body: Any
    head: Head
    pooling: Pooling | None = eqx.field(static=True)

    def __init__(
        self,
        body: Any,
        width: int,
        out_dim: int,
        pooling: Pooling | None = None,
        *,
        key: PRNGKeyArray,
    ):
        self.body, self.head, self.pooling = body, Head([width, out_dim], key=key), pooling

    def __call__(self, *inputs: Any, key: PRNGKeyArray | None = None, **named: Any) -> Array:
        rows = self.body(*inputs, **named, **key_for(self.body, key))
        if self.pooling is not None:
            rows = as_graph(*inputs, **named).pool(rows, self.pooling)
        return self.head(rows)
