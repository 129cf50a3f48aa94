"""Control flow that works under every transformation, `shard_map` included."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from equinox.internal import unvmap_any
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, PyTree

_MAX_SCAN_LENGTH = 16
_SAVEABLE_NAME = "saveable"


@contextlib.contextmanager
def allow_promotion() -> Iterator[None]:
    """Exempt the solver's own algebra from the user's strict dtype and rank promotion."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def varying_axes(tree: PyTree) -> frozenset[Any]:
    """The mesh axes along which any leaf differs between devices, under `shard_map`."""
    return frozenset().union(*(_get_varying_axes(x) for x in jax.tree.leaves(tree)))


def _get_varying_axes(x: Any) -> frozenset[Any]:
    aval = x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)
    return aval.manual_axis_type.varying


def vary[Carry](tree: Carry, like: PyTree = None) -> Carry:
    """Mark all leaves as varying wherever one of them, or of `like`, does.

    `shard_map` requires a loop's carry to keep its type, and a counter that starts as a constant
    comes to depend on each device's data.
    """
    axes = varying_axes((tree, like))

    def cast_leaf(x: Array) -> Array:
        missing = tuple(axes - _get_varying_axes(x))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast_leaf, tree)


def update_if_any[Carry](condition: Array, update: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """Apply `update` if `condition` holds; under `vmap`, to the whole batch if it does in any."""
    return lax.cond(
        unvmap_any(condition),
        lambda old: vary(update(old), old),
        lambda old: old,
        vary(carry, condition),
    )


def choose_branch(condition: Array, if_true: Callable, if_false: Callable, operand: Any) -> Any:
    """`lax.cond`. Under `vmap`, the whole batch takes `if_true` if any element does."""
    return lax.cond(unvmap_any(condition), lambda: if_true(operand), lambda: if_false(operand))


def update_where[Carry](condition: Array, update: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """Apply `update` where `condition` holds. It is skipped if no batch element needs it."""

    def select_update(old: Carry) -> Carry:
        return jax.tree.map(functools.partial(lax.select, condition), update(old), old)

    return update_if_any(condition, select_update, carry)


def while_loop[Carry](
    cond_fun: Callable[[Carry], Array],
    body_fun: Callable[[Carry], Carry],
    carry: Carry,
    max_steps: int,
) -> Carry:
    """A while loop in constant memory. `cond_fun` must itself stop it within `max_steps`."""
    return lax.while_loop(cond_fun, lambda old: vary(body_fun(old), old), vary(carry))


def prevent_fusion[Tree](tree: Tree) -> Tree:
    """Make XLA compute each leaf once. It would otherwise compile a copy into every consumer."""
    return jax.tree.map(lax.optimization_barrier, tree)


def mark_saveable(x: Array) -> Array:
    """Make `differentiable_loop` store a small value instead of recomputing it."""
    return checkpoint_name(x, _SAVEABLE_NAME)


def differentiable_loop[Carry](
    cond_fun: Callable[[Carry], Array],
    body_fun: Callable[[Carry], Carry],
    carry: Carry,
    max_steps: int,
) -> Carry:
    """A while loop of at most `max_steps` with forward and reverse derivatives.

    Scans nest, and each level recomputes the next, so time is proportional to the steps taken and
    memory to the logarithm of `max_steps`.
    """
    length, inner_fun = max_steps, body_fun
    if max_steps > _MAX_SCAN_LENGTH:
        depth = math.ceil(math.log2(max_steps) / math.log2(_MAX_SCAN_LENGTH))
        length = math.ceil(max_steps / _MAX_SCAN_LENGTH ** (depth - 1))
        inner_fun = functools.partial(
            differentiable_loop, cond_fun, body_fun, max_steps=math.ceil(max_steps / length)
        )
    step = jax.checkpoint(
        lambda old, _: (update_where(cond_fun(old), inner_fun, old), None),
        prevent_cse=False,
        policy=jax.checkpoint_policies.save_only_these_names(_SAVEABLE_NAME),
    )
    return lax.scan(step, vary(carry), None, length)[0]
