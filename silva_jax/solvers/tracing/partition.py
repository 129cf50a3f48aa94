"""Split a pytree into a hashable part and a flat list of dynamic leaves."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """A pytree without its dynamic leaves, which are `None` in `leaves`."""

    structure: Any
    leaves: tuple

    def combine(self, dynamic: Sequence[Any]) -> Any:
        values = iter(dynamic)
        return self.structure.unflatten([next(values) if x is None else x for x in self.leaves])


def partition(tree: Any, is_dynamic: Callable[[Any], bool] = eqx.is_array) -> tuple[Static, list]:
    leaves, structure = jax.tree.flatten(tree)
    static = tuple(None if is_dynamic(x) else x for x in leaves)
    return Static(structure, static), [x for x, y in zip(leaves, static, strict=True) if y is None]
