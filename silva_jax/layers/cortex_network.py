"""Cortex layers in sequence, joined by links that train."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from silva_jax.graph.structure import Graph
from silva_jax.layers.cortex import Parts, SILVACortexLayer, as_input
from silva_jax.layers.equilibrium import NetworkResult, check_starts
from silva_jax.nn.functions import Activation, as_pytree
from silva_jax.solvers.result import BackwardProbe
from silva_jax.solvers.tracing import retracing_jit


class SILVACortexNetwork(eqx.Module):
    """Cortex layers in sequence, each root passing through a link to the next.

    Args:
        links: A function's name, or a module or function of one example, whose weights train; or a
            list with one per gap.
        head: Applied to each example of the last root.
    """

    layers: tuple[SILVACortexLayer, ...]
    links: tuple[Callable[[Array], Array], ...]
    head: Callable[[Array], Array]

    def __init__(
        self,
        layers: Sequence[SILVACortexLayer],
        *,
        links: Parts = "tanh",
        head: Activation = "identity",
    ):
        gaps = len(layers) - 1
        links = links if isinstance(links, list | tuple) else [links] * gaps  # type: ignore[list-item]
        if not layers or len(links) != gaps:
            raise ValueError(f"Expected a layer or more, and {gaps} links; got {len(links)}.")
        self.layers, self.links, self.head = (
            tuple(layers),
            tuple(map(as_pytree, links)),
            as_pytree(head),
        )

    def __call__(
        self,
        x: Any,
        edge_index: ArrayLike | None = None,
        edge_attr: ArrayLike | None = None,
        batch: ArrayLike | None = None,
        num_graphs: int | None = None,
        *,
        z0: Sequence[Array] | None = None,
        probe: BackwardProbe | None = None,
        return_result: bool = False,
    ) -> Any:
        """Takes what a layer takes. `z0` holds one start per layer."""
        x, results = as_input(x, (edge_index, edge_attr, batch, num_graphs), self.layers), []
        starts = check_starts(z0, len(self.layers))
        for layer, start, link in zip(self.layers, starts, (*self.links, self.head), strict=True):
            results.append(layer(x, z0=start, probe=probe, return_result=True).solver_result)
            output = _link(link, results[-1].z)
            x = (
                x.with_features(output)
                if isinstance(x, Graph) and len(results) < len(starts)
                else output
            )
        return NetworkResult(output, tuple(results)) if return_result else output


def silva_cortex_network(
    input_dim: int, state_dims: Sequence[int], *, key: PRNGKeyArray, **options: Any
) -> SILVACortexNetwork:
    """Cortex layers on vectors, all with the same `options`, joined by trainable linear links."""
    keys = jax.random.split(key, (len(state_dims), 2))
    sizes = zip(itertools.pairwise([input_dim, *state_dims]), keys[:, 0], strict=True)
    links = [
        eqx.nn.Linear(dim, dim, key=key)
        for dim, key in zip(state_dims[:-1], keys[:-1, 1], strict=True)
    ]
    return SILVACortexNetwork(
        [SILVACortexLayer(*size, **options, key=key) for size, key in sizes], links=links
    )


@retracing_jit
def _link(link: Callable[[Array], Array], z: Array) -> Array:
    return jax.vmap(link)(z)
