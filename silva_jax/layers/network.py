"""A stack of graph equilibria with a prediction head."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from silva_jax.arguments import check_choice
from silva_jax.graph.structure import Graph, GraphLike, Pooling
from silva_jax.layers.equilibrium import NetworkResult
from silva_jax.layers.stack import SILVAStack
from silva_jax.nn.dense import Head, split_key
from silva_jax.nn.functions import as_pytree
from silva_jax.solvers.tracing import retracing_jit

Task = Literal["node", "graph"]


class SILVAGraphNetwork(eqx.Module):
    """Predicts one row of `out_dim` values per node, or per graph.

    Args:
        pooling: For `task="graph"`: `"mean"` (the default), `"sum"` or `"max"`.
        head_hidden_dims: The widths of the head's hidden layers.
        readout: A function of one row, in place of the head.
        dropout: The rate on each layer's stimulus and in the head, active when the call is given
            a `key`.
        options: Passed to `SILVAStack`. Its `link` is also applied before the head.
    """

    stack: SILVAStack
    head: Callable
    pooling: Pooling | None = eqx.field(static=True)

    def __init__(
        self,
        in_dim: int,
        hidden_dims: int | Sequence[int],
        out_dim: int,
        *,
        task: Task = "node",
        pooling: Pooling | None = None,
        head_hidden_dims: Sequence[int] = (),
        readout: Callable | None = None,
        dropout: float = 0.0,
        key: PRNGKeyArray,
        **options: Any,
    ):
        check_choice("task", task, Task)
        if task == "node" and pooling is not None:
            raise ValueError("task='node' would ignore pooling; leave it out.")
        self.pooling = pooling or ("mean" if task == "graph" else None)
        check_choice("pooling", self.pooling or "mean", Pooling)
        stack_key, head_key = jax.random.split(key)
        self.stack = SILVAStack(in_dim, hidden_dims, dropout=dropout, key=stack_key, **options)
        width = hidden_dims[-1] if isinstance(hidden_dims, Sequence) else hidden_dims
        if readout is None:
            self.head = Head([width, *head_hidden_dims, out_dim], dropout, key=head_key)
            return
        self.head = as_pytree(readout)
        shape = eqx.filter_eval_shape(self.head, jnp.zeros(width)).shape
        if shape != (out_dim,) or head_hidden_dims:
            raise ValueError(
                f"A readout replaces head_hidden_dims and returns shape ({out_dim},); got {shape}."
            )

    def __call__(
        self,
        x: GraphLike,
        edge_index: ArrayLike | None = None,
        edge_attr: ArrayLike | None = None,
        batch: ArrayLike | None = None,
        num_graphs: int | None = None,
        *,
        key: PRNGKeyArray | None = None,
        return_result: bool = False,
        **options: Any,
    ) -> Any:
        """Takes what `SILVAStack` takes."""
        graph = self.stack.as_graph(x, edge_index, edge_attr, batch, num_graphs)
        stack_key, head_key = split_key(key, 2)
        result = self.stack(graph, key=stack_key, return_result=True, **options)
        output = self._predict(result.output, graph, head_key)
        return NetworkResult(output, result.solver_results) if return_result else output

    @retracing_jit
    def _predict(self, state: Array, graph: Graph, key: PRNGKeyArray | None) -> Array:
        rows = self.stack.link(state if self.pooling is None else graph.pool(state, self.pooling))
        return (
            self.head(rows, key=key) if isinstance(self.head, Head) else jax.vmap(self.head)(rows)
        )
