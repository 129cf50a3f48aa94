"""The SILVA layer: `z = out(S(x) + H(y) + L(y) + G(y))`, with `y = activation(z)`.

`S` is the stimulus, and `H`, `L` and `G` the self, local and global branches. The built-in ones
are scaled by a common factor so that their Lipschitz bounds add up to at most `contraction`. With
1-Lipschitz activations the map then contracts for any weights and any graph: the root exists, is
unique and is reached. `lipschitz_constant()` is `None` where that is not proven: with a user's
own branch, a dynamic one or LayerNorm, or with bounds that hold in different norms.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from silva_jax.arguments import check_contraction, check_rate
from silva_jax.graph.branch import BoundedBranch, Nodes, common_scale, share_a_norm
from silva_jax.graph.structure import Graph, GraphLike, as_graph
from silva_jax.layers.equilibrium import Equilibrium
from silva_jax.layers.slots import (
    Branch,
    BranchSpec,
    call_branch,
    context_names,
    from_factory,
    make_branch,
    scaled,
)
from silva_jax.nn.dense import StimulusEncoder, drop, encode, split_key
from silva_jax.nn.functions import Activation, as_pytree, is_nonexpansive
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.solve import resolve_config

_SLOTS = ("self_term", "local", "global_term")


class LayerContext(NamedTuple):
    """`scale` is the common factor on the bounded branches."""

    stimulus: Nodes
    scale: Float[Array, ""]
    graph: Graph


def transition(params: "SILVALayer", z: Nodes, context: LayerContext) -> Nodes:
    y, field = params.activation(z), context.stimulus
    for slot, names in zip(_SLOTS, params.context_names, strict=True):
        if (branch := getattr(params, slot)) is not None:
            term = call_branch(slot, branch, names, y, context.stimulus, context.graph)
            field += scaled(branch, term, context.scale)
    z = params.output_activation(field)
    z = z if params.norm is None else jax.vmap(params.norm)(z)
    padding = context.graph.padding
    return z if padding is None else jnp.where(padding[:, None], 0, z)


class SILVALayer(Equilibrium):
    """A graph equilibrium with one row of state per node. Each graph converges by itself.

    Args:
        stimulus: A function of one row, in place of the linear `StimulusEncoder`.
        local: A name such as `"graph"`, `"gat"`, `"topk"` or `"none"`; or a module or function of
            the whole state, which gets by keyword whichever it names of `stimulus`, `x`,
            `edge_index`, `edge_attr`, `batch`, `num_graphs` and `graph`; or a factory of those.
        global_term: The same, with names such as `"mean"`, `"gated_mean"` and `"topk"`.
        self_term: The same, with the name `"linear"`.
        local_kwargs: Options for a branch given by name; likewise the next two.
        contraction: The bound on the built-in branches, below 1. `None` leaves them free.
        normalize: End the transition with LayerNorm.
        dropout: The rate on the stimulus, active when the call is given a `key`. One mask serves
            the whole solve, and as it does not scale the state it keeps the guarantee.
        input_dropout: The rate on the features that enter the stimulus.
    """

    stimulus: Callable[[Array], Array]
    local: Branch | None
    global_term: Branch | None
    self_term: Branch | None
    norm: eqx.nn.LayerNorm | None
    activation: Callable[[Array], Array]
    output_activation: Callable[[Array], Array]
    dims: tuple[int, int] = eqx.field(static=True)
    context_names: tuple[tuple[str, ...], ...] = eqx.field(static=True)
    contraction: float | None = eqx.field(static=True)
    dropout: float = eqx.field(static=True)
    input_dropout: float = eqx.field(static=True)
    config: SolverConfig = eqx.field(static=True)

    def __init__(
        self,
        in_dim: int,
        hidden_dim: int,
        *,
        stimulus: Callable | None = None,
        local: BranchSpec = "graph",
        global_term: BranchSpec = "mean",
        self_term: BranchSpec = "none",
        local_kwargs: Mapping[str, Any] | None = None,
        global_kwargs: Mapping[str, Any] | None = None,
        self_kwargs: Mapping[str, Any] | None = None,
        activation: Activation = "tanh",
        output_activation: Activation = "tanh",
        contraction: float | None = 0.9,
        normalize: bool = False,
        dropout: float = 0.0,
        input_dropout: float = 0.0,
        config: SolverConfig | None = None,
        key: PRNGKeyArray,
    ):
        if min(in_dim, hidden_dim) < 1:
            raise ValueError(f"Sizes must be 1 or more, got {in_dim=} and {hidden_dim=}.")
        keys = jax.random.split(key, 4)
        self.stimulus = as_pytree(
            StimulusEncoder(in_dim, hidden_dim, key=keys[0]) if stimulus is None else stimulus
        )
        self.self_term, self.local, self.global_term = (
            make_branch(slot, from_factory(spec, hidden_dim, 0, key), options, hidden_dim, key)
            for slot, spec, options, key in zip(
                _SLOTS,
                (self_term, local, global_term),
                (self_kwargs, local_kwargs, global_kwargs),
                keys[1:],
                strict=True,
            )
        )
        self.dims = in_dim, hidden_dim
        self.context_names = tuple(context_names(getattr(self, slot)) for slot in _SLOTS)
        self.norm = eqx.nn.LayerNorm(hidden_dim) if normalize else None
        self.activation = as_pytree(activation)
        self.output_activation = as_pytree(output_activation)
        self.contraction = check_contraction("contraction", contraction)
        self.dropout = check_rate("dropout", dropout)
        self.input_dropout = check_rate("input_dropout", input_dropout)
        self.config = resolve_config(config)

    def __call__(  # type: ignore[override]
        self,
        x: GraphLike,
        edge_index: ArrayLike | None = None,
        edge_attr: ArrayLike | None = None,
        batch: ArrayLike | None = None,
        num_graphs: int | None = None,
        **options: Any,
    ) -> Any:
        """Takes `make_graph`'s arguments or result, `key`, `z0`, `probe` and `return_result`."""
        callbacks = self.config.on_failure != "ignore"
        graph = as_graph(x, edge_index, edge_attr, batch, num_graphs, callbacks=callbacks)
        return super().__call__(graph, **options)

    def context(
        self, x: GraphLike, *structure: Any, key: PRNGKeyArray | None = None, **named: Any
    ) -> LayerContext:  # type: ignore[override]
        graph, width = as_graph(x, *structure, **named), self.dims[0]
        if graph.x.shape[1] != width:
            raise ValueError(f"Expected features of shape (nodes, {width}), got {graph.x.shape}.")
        input_key, stimulus_key = split_key(key, 2)
        stimulus = encode(self.stimulus, drop(graph.x, self.input_dropout, input_key))
        if stimulus.shape[1:] != self.dims[1:]:
            raise ValueError(
                f"The stimulus must have shape (nodes, {self.dims[1]}), got {stimulus.shape}."
            )
        scale = common_scale(self._branches(), self.contraction).astype(stimulus.dtype)
        return LayerContext(drop(stimulus, self.dropout, stimulus_key), scale, graph)

    def initial_state(self, context: LayerContext) -> Nodes:
        return jnp.zeros_like(context.stimulus)

    transition = transition

    @property
    def batch_dims(self) -> int:
        """With no branch that joins rows, each row is a sample."""
        alone = (
            isinstance(self.self_term, BoundedBranch | None)
            and "graph" not in self.context_names[0]
        )
        return int(alone and self.local is None and self.global_term is None)

    def groups(self, context: LayerContext) -> tuple[Array, int] | None:
        return None if self.batch_dims else context.graph.groups()

    def lipschitz_constant(self) -> float | None:
        gentle = all(map(is_nonexpansive, (self.activation, self.output_activation)))
        return (
            self.contraction
            if share_a_norm(self._branches()) and gentle and self.norm is None
            else None
        )

    def _branches(self) -> list[Branch]:
        return [branch for slot in _SLOTS if (branch := getattr(self, slot)) is not None]
