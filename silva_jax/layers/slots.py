"""Fill a layer's slots from names, modules or functions, and pass each the context it names."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jaxtyping import Array, PRNGKeyArray

from silva_jax.graph import channels, local, whole
from silva_jax.graph.branch import BoundedBranch, IdentityTerm, SelfInteraction
from silva_jax.graph.structure import Graph
from silva_jax.nn.functions import as_pytree, get_parameters

Branch = Callable[..., Array]
BranchSpec = str | Branch

CONTEXT = ("stimulus", "x", "edge_index", "edge_attr", "batch", "num_graphs", "graph")
BUILT_IN: dict[str, dict[str, Any]] = {
    "local": {
        "graph": local.GraphLocal,
        "gat": local.GraphAttentionLocal,
        "topk": local.TopKLocal,
        "channel_knn": channels.DynamicChannelLocal,
        "grid": local.GridLocal,
    },
    "global_term": {
        "mean": whole.MeanFieldGlobal,
        "static": whole.MeanFieldGlobal,
        "gated_mean": whole.GatedMeanFieldGlobal,
        "simple": whole.GatedMeanFieldGlobal,
        "topk": whole.TopKGlobalAttention,
        "channel_attention": channels.ChannelSelfAttentionGlobal,
        "multi_head_channel_attention": channels.MultiHeadChannelAttentionGlobal,
        "static_channel": channels.StaticChannelGlobal,
    },
    "self_term": {"linear": SelfInteraction},
}


def make_branch(
    slot: str, spec: BranchSpec, options: Mapping[str, Any] | None, dim: int, key: PRNGKeyArray
) -> Branch | None:
    """The branch for `slot`, or `None` if `spec` is `"none"`."""
    named, plain = BUILT_IN[slot], {"identity": IdentityTerm(), "none": None}
    if isinstance(spec, str) and spec in named:
        return named[spec](dim, **(options or {}), key=key)
    if not (spec in plain if isinstance(spec, str) else callable(spec)):
        listed = ", ".join(map(repr, [*named, *plain]))
        raise ValueError(
            f"Unknown {slot} {spec!r}. Choose one of {listed}, a module or a function."
        )
    if options:
        raise ValueError(f"{slot}={spec!r} would ignore the options {sorted(options)}.")
    return plain[spec] if isinstance(spec, str) else as_pytree(spec)


def from_factory(spec: Any, dim: int, index: int, key: PRNGKeyArray) -> Any:
    """A factory is a class, or a function whose first parameter is named `dim`."""
    if not callable(spec):
        return spec
    parameters = get_parameters(spec)
    if not isinstance(spec, type) and next(iter(parameters), None) != "dim":
        return spec
    count = sum(p.default is p.empty and p.name != "key" for p in parameters.values())
    # A class's second argument, such as a width, is not an index.
    arguments = (dim, index)[: min(count, 1) if isinstance(spec, type) else count]
    return spec(*arguments, **({"key": key} if "key" in parameters else {}))


def context_names(branch: Branch | None, offered: tuple[str, ...] = CONTEXT) -> tuple[str, ...]:
    """The keywords that `branch` asks for, after its first argument, the state."""
    if branch is None:
        return ()
    _, *parameters = get_parameters(branch).values()
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return offered
    required = (p for p in parameters if p.default is p.empty and p.kind is not p.VAR_POSITIONAL)
    if unknown := [p.name for p in required if p.name not in offered]:
        raise TypeError(f"This part may ask for {', '.join(offered)}, but it needs {unknown}.")
    return tuple(p.name for p in parameters if p.name in offered)


def call_branch(
    slot: str, branch: Branch, names: tuple[str, ...], y: Array, stimulus: Array, graph: Graph
) -> Array:
    known = {"graph": graph, "stimulus": stimulus}
    term = branch(
        y, **{name: known[name] if name in known else getattr(graph, name) for name in names}
    )
    return same_shape(slot, term, y)


def call_per_example(part: Branch, names: tuple[str, ...], y: Array, **context: Array) -> Array:
    return jax.vmap(lambda y, named: part(y, **named))(y, {name: context[name] for name in names})


def same_shape(slot: str, term: Array, y: Array) -> Array:
    if term.shape != y.shape:
        raise ValueError(f"The {slot} branch must return shape {y.shape}, got {term.shape}.")
    return term


def scaled(branch: Branch, term: Array, scale: Array) -> Array:
    return scale * term if isinstance(branch, BoundedBranch) else term
