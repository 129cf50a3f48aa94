"""Functions that can be given by name, and kept in a model without being one of its leaves."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from silva_jax.arguments import check_choice
from silva_jax.nn.flax_adapter import FlaxModule, flax_kind

_NONEXPANSIVE = ("identity", "tanh", "relu", "relu6", "leaky_relu", "elu", "sigmoid", "softplus")
_OTHERS = ("gelu", "silu", "selu", "celu", "mish", "hard_tanh", "soft_sign", "softmax")

ACTIVATIONS: dict[str, Callable] = {
    **{name: getattr(jax.nn, name) for name in _NONEXPANSIVE + _OTHERS},
    "sin": jnp.sin,
    "cos": jnp.cos,
    "abs": jnp.abs,
}

Activation = str | Callable


class Function(eqx.Module):
    function: Callable = eqx.field(static=True)

    def __call__(self, *args: Any, **named: Any) -> Any:
        return self.function(*args, **named)


def as_pytree(part: Activation) -> Callable:
    """Keep a bare function out of a model's leaves, where `jax.jit` would refuse it."""
    if isinstance(part, str):
        check_choice("function", part, ACTIVATIONS)
        part = ACTIVATIONS[part]
    if flax_kind(part):
        return FlaxModule(part)
    if not callable(part):
        raise TypeError(f"Expected a function or a module, got {part!r}.")
    return Function(part) if jax.tree_util.all_leaves([part]) else part


def is_nonexpansive(activation: Callable) -> bool:
    """Whether `activation` is one of the common ones that are known to be 1-Lipschitz."""
    known = [ACTIVATIONS[name] for name in _NONEXPANSIVE]
    return isinstance(activation, Function) and activation.function in known


def require_nonexpansive(activation: Activation) -> Callable:
    if not is_nonexpansive(function := as_pytree(activation)):
        raise ValueError(f"The activation must be monotone and 1-Lipschitz; got {activation!r}.")
    return function


def get_signature(part: Callable) -> inspect.Signature:
    """The signature of a call of `part`. Use this in place of `inspect.signature`."""
    function = _unwrap_callable(part)
    try:
        signature = inspect.signature(function)
    except NameError:  # An annotation uses a name that is imported only under TYPE_CHECKING.
        from annotationlib import Format

        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    # Unlike those of `functools.partial`, the keywords of an `eqx.Partial` cannot be overridden.
    bound = part.keywords if isinstance(part, eqx.Partial) else {}
    return signature.replace(
        parameters=[p for p in signature.parameters.values() if p.name not in bound]
    )


def _unwrap_callable(part: Any) -> Callable:
    """Replace each wrapper that takes `(*args, **kwargs)` by the callable that it forwards to.

    A method under `eqx.filter_jit` or another filtered transformation binds as an `eqx.Partial`,
    which `inspect.signature` does not unwrap.
    """
    if isinstance(part, Function):
        return _unwrap_callable(part.function)
    if isinstance(part, FlaxModule):
        return _unwrap_callable(part.wrapped_call())
    if isinstance(part, eqx.Partial | functools.partial):
        return functools.partial(_unwrap_callable(part.func), *part.args, **part.keywords)
    if inspect.ismethod(part):
        return functools.partial(_unwrap_callable(part.__func__), part.__self__)
    if inspect.isclass(part) or hasattr(part, "__signature__"):
        return part
    if hasattr(part, "__wrapped__"):
        return _unwrap_callable(part.__wrapped__)
    if inspect.isroutine(part) or not callable(part) or inspect.ismethodwrapper(part.__call__):
        return part
    return _unwrap_callable(part.__call__)


def get_parameters(part: Callable) -> Mapping[str, inspect.Parameter]:
    return get_signature(part).parameters


def required_arguments(part: Callable) -> int:
    parameters = get_parameters(part).values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)


def takes_key(function: Callable) -> bool:
    parameters = get_parameters(function)
    return "key" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def key_for(function: Callable, key: Any) -> dict[str, Any]:
    """The keyword that passes `key`, if `function` takes one."""
    return {"key": key} if takes_key(function) else {}
