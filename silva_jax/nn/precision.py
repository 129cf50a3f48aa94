"""Change the precision of a model or of its inputs."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp


def cast_floats[Tree](tree: Tree, dtype: Any) -> Tree:
    """Cast real arrays to `dtype`, and complex ones to the complex type that holds it."""

    def cast(x: Any) -> Any:
        if not eqx.is_inexact_array(x):
            return x
        return x.astype(jnp.promote_types(dtype, jnp.complex64) if jnp.iscomplexobj(x) else dtype)

    return jax.tree.map(cast, tree)
