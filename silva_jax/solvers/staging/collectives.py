"""Find the named axes across which a program communicates."""

from collections.abc import Iterable, Iterator
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, jaxprs_in_params

# These primitives name an axis, but exchange no data across it.
_LOCAL_PRIMITIVES = ("axis_index", "preduced", "pvary", "reduced_vary_cast", "vary_unreduced_cast")


def find_collective_axes(equations: Iterable[JaxprEqn]) -> tuple[Any, ...]:
    """The axes of the collectives at any nesting depth, if they are bound outside `equations`.

    The axes of `vmap` are included: a collective couples its batch elements as it does devices.
    """
    return tuple(filter(_is_bound, dict.fromkeys(_iterate_axis_names(equations))))


def is_named_axis_effect(effect: Any) -> bool:
    """Whether `effect` only records the use of an axis name. JAX does not export its class."""
    return type(effect).__name__ == "NamedAxisEffect"


def _iterate_axis_names(equations: Iterable[JaxprEqn]) -> Iterator[Any]:
    for equation in equations:
        if bodies := list(jaxprs_in_params(equation.params)):
            for body in bodies:
                yield from _iterate_axis_names(body.eqns)
        elif equation.primitive.name not in _LOCAL_PRIMITIVES:
            # Effects are not sufficient: `ppermute` and `pbroadcast`, for example, have none.
            names = equation.params.get("axis_name", ())
            yield from names if isinstance(names, tuple | list) else [names]
            effects: Any = filter(is_named_axis_effect, equation.effects)
            yield from sorted((effect.name for effect in effects), key=str)


def _is_bound(axis_name: Any) -> bool:
    try:
        lax.axis_size(axis_name)
    except NameError:
        return False
    return True
