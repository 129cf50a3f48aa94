"""`solve_equilibrium`, the entry point of the solver layer."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from silva_jax.solvers import loops
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.method import Method
from silva_jax.solvers.problem import KnownProperties, Problem, Scalar
from silva_jax.solvers.recording import Solve, active_recorder
from silva_jax.solvers.result import BackwardProbe, SolverResult
from silva_jax.solvers.space import Space, State, replicate
from silva_jax.solvers.staging import stage
from silva_jax.solvers.tracing import jit_solver

Transition = Callable[[Any, State, Any], State]


def solve_equilibrium(
    transition: Transition,
    params: PyTree,
    z0: State,
    context: PyTree = None,
    config: SolverConfig | None = None,
    *,
    tol: Scalar | None = None,
    step_limit: int | Int[Array, ""] | None = None,
    groups: Int[Array, " rows"] | None = None,
    num_groups: int | None = None,
    contraction: float | None = None,
    real_spectrum: bool = False,
    probe: BackwardProbe | None = None,
) -> SolverResult:
    """Find `z = transition(params, z, context)`, differentiably.

    Gradients reach `params`, `context` and any value that `transition` closes over. Work that does
    not depend on `z` is done once, not at every step.

    Args:
        transition: A pure function that keeps the structure, shapes and dtypes of `z`.
        params: Any pytree.
        z0: The initial state: a pytree of float or complex arrays, such as an earlier root.
        context: Any pytree.
        config: By default, `SolverConfig()`.
        tol: Replaces `config.tol`. It may be traced, and a new value does not recompile.
        step_limit: A budget of forward steps, at most `config.max_iter` (by default 2000). It may
            be traced, and a new value does not recompile.
        groups: For states whose rows form samples of different sizes, such as a batch of graphs,
            the sample index of each row. Each sample then converges separately.
        num_groups: The number of samples in `groups`.
        contraction: A proven Lipschitz constant in any norm, if there is one. When it is small
            enough, `"auto"` omits its fallback methods, and compiles faster.
        real_spectrum: Promises that the Jacobian's eigenvalues are real and inside (-1, 1), as for
            a gradient step on a convex energy. `"auto"` then uses momentum, with no fallback.
        probe: Differentiate with respect to this to read out the backward solve.

    Raises:
        ConvergenceError: If the solve fails, unless `config` says otherwise.

    Example:
        >>> result = solve_equilibrium(lambda a, z, x: a * jnp.cos(z) + x, 1.0, 0.0, 0.0)
        >>> print(f"{result.z:.4f} {result.converged}")
        0.7391 True
    """
    user_config, recorder = resolve_config(config), active_recorder()
    if step_limit is not None:
        step_limit = _check_scalar("step_limit", step_limit, jnp.integer, user_config.step_limit)
        user_config = dataclasses.replace(user_config, max_iter=user_config.step_limit)
    if tol is not None:
        if isinstance(user_config.solver, Method):
            raise ValueError("This solver has its own rtol and atol; leave out tol.")
        tol = _check_scalar("tol", tol, jnp.number, float(np.finfo("float32").max))
        tol = None if recorder.precise and user_config.backward_mode != "unrolled" else tol
    groups = _check_groups(groups, num_groups)
    config, probe = recorder.adapt(user_config, probe)
    state_map, known = (
        StateMap(transition, params, context),
        KnownProperties(contraction, real_spectrum),
    )
    result = _solve(
        state_map, _as_state(z0), config, tol, step_limit, groups, num_groups, known, probe
    )
    # Outside the compiled part, so that a plain call raises an ordinary exception.
    result = config.policy.enforce(result, groups)
    recorder.solves.append(Solve(state_map, result, user_config))
    return result


class StateMap(eqx.Module):
    """A transition with its parameters and context bound."""

    transition: Transition
    params: PyTree
    context: PyTree

    def __call__(self, z: State) -> State:
        # Reduced-precision products, the default on accelerators, stall above the tolerance.
        with jax.default_matmul_precision(jax.config.jax_default_matmul_precision or "highest"):  # type: ignore[attr-defined]
            return _check_output(z, self.transition(self.params, z, self.context))


def resolve_config(config: SolverConfig | None, batch_dims: int = 0) -> SolverConfig:
    """`batch_dims` is how many axes are samples, unless `config` says."""
    if not isinstance(config, SolverConfig | None):
        raise TypeError(f"config must be a SolverConfig, got {config!r}.")
    config = config or SolverConfig()
    if config.anderson_batch_dims or not batch_dims:
        return config
    return dataclasses.replace(config, anderson_batch_dims=batch_dims)


@jit_solver
def _solve(
    state_map: Callable[[State], State],
    z0: State,
    config: SolverConfig,
    tol: Array | None,
    step_limit: Array | None,
    groups: Int[Array, " rows"] | None,
    num_groups: int | None,
    known: KnownProperties,
    probe: BackwardProbe | None,
) -> SolverResult:
    if probe is not None and config.backward_mode != "implicit":
        raise ValueError(f"probe needs backward_mode='implicit', got {config.backward_mode!r}.")
    staged, z0 = stage(lambda z: state_map(z), z0)
    axes, max_iter = staged.get_collective_axes(), config.step_limit
    with loops.allow_promotion():
        space = _build_space(z0, config.anderson_batch_dims, groups, num_groups, axes)
        staged, z0, restore_layout = staged.optimize_layout(z0, len(space.shape))
        tol = jax.lax.stop_gradient(tol)
        problem = Problem(
            staged,
            loops.vary(z0, (tol, step_limit)),
            space,
            config.build_tolerance(z0, tol),
            max_iter,
            max_iter if step_limit is None else jnp.clip(step_limit, 0, max_iter).astype(jnp.int32),
            tuple(config.indexing),
            is_budgeted=config.policy.budgeted,
            known=known,
        )
        result = config.build_gradient(problem, tol).solve(problem, config.build_method(), probe)
    z, *states = map(restore_layout, (result.z, *result.states))
    return dataclasses.replace(result, z=z, states=tuple(states))


def _check_scalar(name: str, value: Any, kind: Any, maximum: float) -> Any:
    """`value` as an array, so that it is an input of the compiled solver."""
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    is_valid = (
        array.shape == () and jnp.issubdtype(array.dtype, kind) and not jnp.iscomplexobj(array)
    )
    if not is_valid or not (isinstance(array, jax.core.Tracer) or 0 <= array.item() <= maximum):
        rule = f"an integer from 0 to max_iter={maximum}"
        rule = rule if kind is jnp.integer else "a finite number, 0 or more"
        raise ValueError(f"{name} must be {rule}; got {value!r}.")
    return array


def _check_groups(groups: Any, num_groups: int | None) -> Any:
    if (groups is None) != (num_groups is None):
        shape = None if groups is None else np.shape(groups)
        raise ValueError(
            "groups and num_groups must both be set or both be None; got groups of shape "
            f"{shape} and {num_groups=}."
        )
    if groups is None or num_groups is None:
        return None
    if isinstance(groups, jax.core.Tracer):
        # Traced indices cannot be rejected. In the nearest group, their rows are still measured.
        return jnp.clip(groups, 0, num_groups - 1)
    indices = np.asarray(groups)
    if indices.size and not 0 <= indices.min() <= indices.max() < num_groups:
        raise ValueError(
            f"groups must hold indices from 0 to num_groups - 1 = {num_groups - 1}; got values "
            f"from {indices.min()} to {indices.max()}."
        )
    return groups if isinstance(groups, jax.Array) else indices


def _as_state(z0: State) -> State:
    leaves = jax.tree.leaves(z0)
    if not leaves or not all(jnp.issubdtype(jnp.result_type(x), jnp.inexact) for x in leaves):
        found = [str(jnp.result_type(x)) for x in leaves]
        raise TypeError(f"z0 must hold float or complex arrays, got dtypes {found}.")
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), z0)


def _check_output(z: State, output: State) -> State:
    if jax.tree.structure(output) != jax.tree.structure(z):  # type: ignore[operator]
        raise ValueError(
            f"The transition must keep the state's structure: it was given "
            f"{jax.tree.structure(z)} and returned {jax.tree.structure(output)}."
        )

    def check_leaf(path: Any, given: Array, returned: Array) -> Array:
        name, returned = f"z{jax.tree_util.keystr(path)}", jnp.asarray(returned)
        if returned.shape != given.shape:
            raise ValueError(
                f"The transition must keep the state's shape: {name} has shape {given.shape} "
                f"and came back as {returned.shape}."
            )
        if returned.dtype != given.dtype:
            raise ValueError(
                f"The transition must keep the state's dtype: {name} is {given.dtype} and came "
                f"back as {returned.dtype}. Start from {returned.dtype}, or cast the output."
            )
        return returned.astype(given.dtype)

    return jax.tree.map_with_path(check_leaf, z, output)


def _build_space(
    z0: State, batch_dims: int, groups: Array | None, num_groups: int | None, axes: tuple
) -> Space:
    if groups is not None and batch_dims:
        raise ValueError("groups already divides the state; leave out anderson_batch_dims.")
    if axes and (batch_dims or groups is not None):
        raise ValueError(
            f"The transition communicates across the axes {axes}, so its samples are coupled and "
            "cannot converge separately. Leave out anderson_batch_dims and groups."
        )
    shapes = [x.shape for x in jax.tree.leaves(z0)]
    leading = shapes[0][:batch_dims] if groups is None else groups.shape
    if len(leading) < batch_dims or any(shape[: len(leading)] != leading for shape in shapes):
        expected = f"the same {batch_dims} sample axes" if groups is None else f"{len(groups)} rows"
        raise ValueError(
            f"Every leaf of the state must begin with {expected}; got shapes {shapes}."
        )
    if groups is None or num_groups is None:
        return Space(leading, None, axes)
    return Space((num_groups,), replicate(groups), axes)
