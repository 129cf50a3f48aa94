"""The Jacobian of a transition with respect to its state."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray

from silva_jax.solvers.space import Space, State
from silva_jax.solvers.staging import stage

Map = Callable[[State], State]

DENSE_LIMIT = 8192


def flatten(f: Map, z: State) -> tuple[Callable[[Array], Array], Array]:
    """`f` and `z` on one real vector. A complex leaf gives its real part, then its imaginary."""
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, z))
    is_complex = [jnp.iscomplexobj(x) for x in leaves]

    def split(state: State) -> list:
        pairs = zip(jax.tree.leaves(state), is_complex, strict=True)
        return [(x.real, x.imag) if both else x for x, both in pairs]

    vector, unravel = ravel_pytree(split(leaves))

    def flat(vector: Array) -> Array:
        parts = [jax.lax.complex(*x) if isinstance(x, tuple) else x for x in unravel(vector)]
        with jax.default_matmul_precision("highest"):
            return ravel_pytree(split(f(jax.tree.unflatten(structure, parts))))[0]

    return flat, vector


def full_jacobian(f: Map, z: State) -> Float[Array, "n n"]:
    """The dense Jacobian at `z`, in the order of the flattened state."""
    flat, vector = flatten(f, z)
    if vector.size > DENSE_LIMIT:
        raise ValueError(
            f"A dense Jacobian is limited to states of {DENSE_LIMIT} entries, and this one has "
            f"{vector.size}. Use a smaller input."
        )
    pull_back = jax.vjp(flat, vector)[1]
    identity = jnp.eye(vector.size, dtype=vector.dtype)
    return jax.lax.map(lambda row: pull_back(row)[0], identity, batch_size=256)


def hutchinson_jacobian_norm(
    f: Map, z: State, probes: int = 8, *, key: PRNGKeyArray
) -> Float[Array, ""]:
    """An unbiased, differentiable estimate of the *squared* Frobenius norm of the Jacobian."""
    if probes < 1:
        raise ValueError(f"probes must be 1 or more, got {probes}.")
    flat, vector = flatten(f, z)
    transpose = stage(flat, vector)[0].jacobian_transpose(vector)

    def estimate(key: PRNGKeyArray) -> Array:
        image = transpose(jax.random.rademacher(key, vector.shape, vector.dtype))
        return Space().dot(image, image)

    keys = jax.random.split(key, probes)
    return estimate(keys[0]) if probes == 1 else jax.lax.map(estimate, keys).mean()


def jacobian_regularization_loss(f: Map, z: State, *, key: PRNGKeyArray) -> Float[Array, ""]:
    """That estimate from one probe, per entry of the state (Bai, Koltun and Kolter, 2021)."""
    return hutchinson_jacobian_norm(f, z, 1, key=key) / sum(map(jnp.size, jax.tree.leaves(z)))
