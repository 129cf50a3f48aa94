"""Search for inputs that change a classifier's answer, to test its certificates."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from silva_jax.arguments import check_choice
from silva_jax.solvers.space import safe_divide
from silva_jax.solvers.tracing import retracing_jit

Threat = Literal["l2", "infinity"]


def label_margin(logits: Float[Array, "batch classes"], labels: Int[Array, " batch"]) -> Array:
    """How far each label's logit leads the best other."""
    own = labels[:, None] == jnp.arange(logits.shape[1])
    return jnp.sum(logits * own, 1) - jnp.where(own, -jnp.inf, logits).max(1)


@retracing_jit
def pgd_attack(
    model: Callable[[Array], Array],
    x: ArrayLike,
    labels: ArrayLike,
    radius: ArrayLike,
    *,
    norm: Threat = "l2",
    steps: int = 40,
    domain: tuple[float, float] | None = None,
    key: PRNGKeyArray,
) -> Array:
    """The inputs of least margin that projected gradient descent finds (Madry et al., 2018).

    Args:
        radius: One for all examples, or one each.
        domain: The range that inputs cannot leave, such as `(0, 1)` for pixels.
    """
    check_choice("norm", norm, Threat)
    x, labels = jnp.asarray(x, float), jnp.asarray(labels)
    rows, reach = x.reshape(len(x), -1), jnp.asarray(radius, x.dtype)[..., None]

    def length(change: Array) -> Array:
        return jnp.linalg.norm(change, axis=1, keepdims=True) if norm == "l2" else jnp.abs(change)

    def move(point: Array, direction: Array, share: Array | float) -> Array:
        change = point - rows + share * reach * safe_divide(direction, length(direction))
        change *= jnp.minimum(safe_divide(reach * jnp.ones_like(change), length(change)), 1)
        return jnp.clip(rows + change, *(domain or ()))

    def margins(point: Array) -> tuple[Array, Array]:
        each = label_margin(model(point.reshape(x.shape)), labels)
        return each.sum(), each

    def descend(carry: tuple, share: Array) -> tuple[tuple, None]:
        point, best, least = carry
        slope, margin = jax.grad(margins, has_aux=True)(point)
        best = jnp.where((margin < least)[:, None], point, best)
        return (move(point, -slope, share), best, jnp.minimum(margin, least)), None

    start = move(rows, jax.random.normal(key, rows.shape, x.dtype), 0.1)
    carry = start, rows, jnp.full(len(x), jnp.inf, x.dtype)
    shares = jnp.geomspace(1, 0.03, steps + 1, dtype=x.dtype)
    return jax.lax.scan(descend, carry, shares)[0][1].reshape(x.shape)
