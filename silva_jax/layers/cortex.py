"""An equilibrium with a network of your own inside: `z = N(out(O(u + B(y) + sum of terms(y))))`.

`u` encodes the input, `y = activation(z)`, `B` is the state network, `O` the output network and
`N` the normaliser. Built-in graph branches among the terms are scaled to contract, as in
`SILVALayer`. Any other part voids that guarantee, and only training shows that the solves converge.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jraph
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from silva_jax.arguments import check_choice, check_contraction
from silva_jax.graph.branch import Bound, common_scale, share_a_norm
from silva_jax.graph.structure import Graph, as_graph
from silva_jax.layers import slots
from silva_jax.layers.equilibrium import Equilibrium
from silva_jax.layers.slots import Branch, BranchSpec
from silva_jax.nn.dense import StimulusEncoder, encode
from silva_jax.nn.functions import Activation, as_pytree, is_nonexpansive
from silva_jax.nn.point import silva_point_architecture
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.solve import resolve_config

Initializer = Literal["zeros", "stimulus"]
Parts = BranchSpec | Sequence[BranchSpec]

_PER_EXAMPLE = ("stimulus", "x")


class CortexContext(NamedTuple):
    stimulus: Array
    x: Array
    scale: Bound
    graph: Graph | None


class Part(eqx.Module):
    """A module, with the context that it names. Only a graph branch sees more than one example."""

    module: Branch
    names: tuple[str, ...] = eqx.field(static=True)
    sees_graph: bool = eqx.field(static=True)

    def __init__(self, module: Activation, sees_graph: bool = False):
        self.module, self.sees_graph = as_pytree(module), sees_graph
        self.names = slots.context_names(self.module, slots.CONTEXT if sees_graph else _PER_EXAMPLE)

    def __call__(self, y: Array, context: CortexContext) -> Array:
        if self.sees_graph and context.graph is not None:
            return slots.call_branch(
                "cortex", self.module, self.names, y, context.stimulus, context.graph
            )
        return slots.call_per_example(
            self.module, self.names, y, stimulus=context.stimulus, x=context.x
        )


def transition(params: "SILVACortexLayer", z: Array, context: CortexContext) -> Array:
    y, field = params.activation(z), context.stimulus
    if params.state_network:
        field += slots.same_shape("state_network", _chain(params.state_network, y, context), y)
    for part in params.terms:
        field += slots.scaled(
            part.module, slots.same_shape("term", part(y, context), y), context.scale
        )
    z = params.output_activation(_chain(params.output_network, field, context))
    z = z if params.normalizer is None else jax.vmap(params.normalizer)(z)
    padding = None if context.graph is None else context.graph.padding
    return z if padding is None else jnp.where(padding[:, None], 0, z)


def _chain(parts: Sequence[Part], y: Array, context: CortexContext) -> Array:
    for part in parts:
        y = part(y, context)
    return y


class SILVACortexLayer(Equilibrium):
    """The state has the encoder's shape: vectors, tokens or images, batch first.

    Every slot takes one part or a list. Local and global terms are graph branches, or their names.
    All other parts are functions of one example, which may also name `stimulus` and `x`.

    Args:
        input_encoder: By default a linear map from `input_dim` to `state_dim`.
        state_network: Parts run in sequence, or the names of point architectures.
        state_network_kwargs: Options for those given by name.
        normalize: Use LayerNorm over `state_dim` as the `normalizer`.
        initializer: Start from `"zeros"` or from the `"stimulus"`.
    """

    input_encoder: Callable[[Array], Array]
    state_network: tuple[Part, ...]
    terms: tuple[Part, ...]
    output_network: tuple[Part, ...]
    normalizer: Callable[[Array], Array] | None
    activation: Callable[[Array], Array]
    output_activation: Callable[[Array], Array]
    initializer: Initializer = eqx.field(static=True)
    contraction: float | None = eqx.field(static=True)
    config: SolverConfig = eqx.field(static=True)

    def __init__(
        self,
        input_dim: int | None = None,
        state_dim: int | None = None,
        *,
        input_encoder: Callable | None = None,
        state_network: Parts = (),
        state_network_kwargs: Mapping[str, Any] | None = None,
        self_terms: Parts = (),
        local_terms: Parts = (),
        global_terms: Parts = (),
        interaction_terms: Parts = (),
        output_network: Parts = (),
        normalizer: Callable | None = None,
        normalize: bool = False,
        activation: Activation = "tanh",
        output_activation: Activation = "tanh",
        initializer: Initializer = "zeros",
        contraction: float | None = 0.9,
        config: SolverConfig | None = None,
        key: PRNGKeyArray,
    ):
        check_choice("initializer", initializer, Initializer)
        if (input_encoder is None) == (input_dim is None) or (normalize and normalizer is not None):
            raise ValueError(
                "Give one of input_dim and input_encoder; and normalize or normalizer, not both."
            )
        if state_network_kwargs and not any(isinstance(x, str) for x in _listed(state_network)):
            raise ValueError("Only a state_network given by name reads state_network_kwargs.")
        keys = (jax.random.fold_in(key, index) for index in itertools.count())

        def dim() -> int:
            if state_dim is None:
                raise ValueError("A part that is built here, or given by name, needs state_dim.")
            return state_dim

        def network(spec: BranchSpec) -> Part:
            if not isinstance(spec, str):
                return Part(spec)
            return Part(
                silva_point_architecture(
                    spec, dim(), **(state_network_kwargs or {}), key=next(keys)
                )
            )

        if input_dim is not None:
            input_encoder = StimulusEncoder(input_dim, dim(), key=next(keys))
        self.input_encoder = as_pytree(input_encoder)  # type: ignore[arg-type]
        self.state_network = tuple(map(network, _listed(state_network)))
        terms = []
        for slot, specs in (
            ("self_term", self_terms),
            ("local", local_terms),
            ("global_term", global_terms),
            ("self_term", interaction_terms),
        ):
            for spec in _listed(specs):
                branch = (
                    slots.make_branch(slot, spec, None, dim(), next(keys))
                    if isinstance(spec, str)
                    else spec
                )
                terms += [] if branch is None else [Part(branch, sees_graph=slot != "self_term")]
        self.terms = tuple(terms)
        self.output_network = tuple(map(Part, _listed(output_network)))
        normalizer = eqx.nn.LayerNorm(dim()) if normalize else normalizer
        self.normalizer = None if normalizer is None else as_pytree(normalizer)
        self.activation, self.output_activation = (
            as_pytree(activation),
            as_pytree(output_activation),
        )
        self.initializer = initializer
        self.contraction = check_contraction("contraction", contraction)
        self.config = resolve_config(config)

    @property
    def batch_dims(self) -> int:
        return int(not any(part.sees_graph for part in self.terms))

    def __call__(  # type: ignore[override]
        self,
        x: Any,
        edge_index: ArrayLike | None = None,
        edge_attr: ArrayLike | None = None,
        batch: ArrayLike | None = None,
        num_graphs: int | None = None,
        **options: Any,
    ) -> Any:
        """Takes a batch of examples, or for graph branches, `make_graph`'s arguments or result."""
        x = as_input(x, (edge_index, edge_attr, batch, num_graphs), [self])
        return super().__call__(x, **options)

    def context(self, x: Any) -> CortexContext:  # type: ignore[override]
        graph = x if isinstance(x, Graph) else None
        x = jnp.asarray(x) if graph is None else graph.x
        if x.ndim < 2:
            raise ValueError(f"Expected inputs of shape (batch, ...), got {x.shape}.")
        stimulus = encode(self.input_encoder, x)
        scale = common_scale((part.module for part in self.terms), self.contraction)
        return CortexContext(stimulus, x, scale.astype(stimulus.dtype), graph)

    def initial_state(self, context: CortexContext) -> Array:
        return (
            context.stimulus if self.initializer == "stimulus" else jnp.zeros_like(context.stimulus)
        )

    transition = transition

    def groups(self, context: CortexContext) -> tuple[Array, int] | None:
        return None if self.batch_dims or context.graph is None else context.graph.groups()

    def lipschitz_constant(self) -> float | None:
        plain = not (self.state_network or self.output_network) and self.normalizer is None
        gentle = all(map(is_nonexpansive, (self.activation, self.output_activation)))
        bounded = share_a_norm(part.module for part in self.terms)
        return self.contraction if plain and gentle and bounded else None


def as_input(x: Any, structure: tuple, layers: Sequence[SILVACortexLayer]) -> Any:
    needs_graph = not all(layer.batch_dims for layer in layers)
    if (
        needs_graph
        or any(part is not None for part in structure)
        or isinstance(x, jraph.GraphsTuple)
    ):
        callbacks = any(layer.config.on_failure != "ignore" for layer in layers)
        return as_graph(x, *structure, callbacks=callbacks)
    return x


def _listed(parts: Parts) -> Sequence[BranchSpec]:
    return parts if isinstance(parts, list | tuple) else [parts]  # type: ignore[list-item]
