"""Equilibrium layers in sequence, each root being the next layer's input."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
from jaxtyping import ArrayLike, PRNGKeyArray

from silva_jax.graph.structure import Graph, GraphLike, as_graph
from silva_jax.layers.equilibrium import NetworkResult, check_starts
from silva_jax.layers.layer import SILVALayer
from silva_jax.layers.slots import from_factory
from silva_jax.nn.dense import split_key
from silva_jax.nn.functions import Activation, as_pytree
from silva_jax.solvers.result import BackwardProbe, SolverResult
from silva_jax.solvers.space import State


class SILVAStack(eqx.Module):
    """One `SILVALayer` per entry of `hidden_dims`.

    Args:
        link: Applied to each root before the next layer takes it.
        options: Any of the layer's keywords: one value for all layers, or a list with one each.
            A branch may also be a factory `(dim, index)` or `(dim)` that returns one, and that
            gets `key=` if it names it.
    """

    layers: tuple[SILVALayer, ...]
    link: Callable

    def __init__(
        self,
        in_dim: int,
        hidden_dims: int | Sequence[int],
        *,
        link: Activation = "identity",
        key: PRNGKeyArray,
        **options: Any,
    ):
        dims = list(hidden_dims) if isinstance(hidden_dims, Sequence) else [hidden_dims]
        if not dims:
            raise ValueError("hidden_dims must name at least one layer.")
        for name, value in options.items():
            if isinstance(value, list | tuple) and len(value) != len(dims):
                raise ValueError(f"{name} has {len(value)} entries for {len(dims)} layers.")
        layers = []
        for index, dim in enumerate(dims):
            layer_key, *keys = jax.random.split(jax.random.fold_in(key, index), 4)
            chosen = {k: v[index] if isinstance(v, list | tuple) else v for k, v in options.items()}
            for slot, branch_key in zip(("local", "global_term", "self_term"), keys, strict=True):
                if slot in chosen:
                    chosen[slot] = from_factory(chosen[slot], dim, index, branch_key)
            layers.append(SILVALayer([in_dim, *dims][index], dim, key=layer_key, **chosen))
        self.layers, self.link = tuple(layers), as_pytree(link)

    def __call__(
        self,
        x: GraphLike,
        edge_index: ArrayLike | None = None,
        edge_attr: ArrayLike | None = None,
        batch: ArrayLike | None = None,
        num_graphs: int | None = None,
        *,
        key: PRNGKeyArray | None = None,
        z0: Sequence[State] | None = None,
        probe: BackwardProbe | None = None,
        return_result: bool = False,
    ) -> Any:
        """Takes what `make_graph` takes, or its result. `z0` holds one start per layer."""
        graph = self.as_graph(x, edge_index, edge_attr, batch, num_graphs)
        results: list[SolverResult] = []
        keys, starts = split_key(key, len(self.layers)), check_starts(z0, len(self.layers))
        for layer, layer_key, start in zip(self.layers, keys, starts, strict=True):
            if results:
                graph = graph.with_features(self.link(results[-1].z))
            result = layer(graph, key=layer_key, z0=start, probe=probe, return_result=True)
            results.append(result.solver_result)
        return NetworkResult(result.output, tuple(results)) if return_result else result.output

    def as_graph(self, *inputs: Any) -> Graph:
        callbacks = any(layer.config.on_failure != "ignore" for layer in self.layers)
        return as_graph(*inputs, callbacks=callbacks)
