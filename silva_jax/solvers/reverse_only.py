"""Name the remedy when forward mode reaches a `custom_vjp`, whose own error names none."""

from typing import Any, NoReturn

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# The identity on a tangent, which can be transposed but not evaluated.
_reverse_only_p = Primitive("reverse_only")


def _reject_forward_mode(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "backward_mode='implicit' supports reverse mode only (grad, jacrev, hessian). For jvp or "
        "jacfwd, use SolverConfig(backward_mode='implicit_jvp')."
    )


_reverse_only_p.def_impl(_reject_forward_mode)
_reverse_only_p.def_abstract_eval(lambda tangent: tangent)
mlir.register_lowering(_reverse_only_p, _reject_forward_mode)
batching.fancy_primitive_batchers[_reverse_only_p] = _reject_forward_mode
ad.deflinear2(_reverse_only_p, lambda cotangent, _: [cotangent])


@jax.custom_jvp
def _mark_leaves(leaves: list[Any]) -> list[Any]:
    return leaves


def _mark_tangents(primals: tuple, tangents: tuple) -> tuple[list[Any], list[Any]]:
    # The primals are returned unmarked, so that `hessian` can differentiate them in forward mode.
    marked = [t if isinstance(t, SymbolicZero) else _reverse_only_p.bind(t) for t in tangents[0]]
    return primals[0], marked


_mark_leaves.defjvp(_mark_tangents, symbolic_zeros=True)


def require_reverse_mode[Tree](tree: Tree) -> Tree:
    """The identity on a pytree of arrays, whose first derivative raises in forward mode."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, _mark_leaves(leaves))
