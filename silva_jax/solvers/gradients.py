"""Derivatives of a root.

All but the unrolled one follow from `dz = (I - J)^-1 df`, and differ in how they invert.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from silva_jax.solvers import loops
from silva_jax.solvers.adjoint import AdjointSolver, ResidualJacobian
from silva_jax.solvers.failure import FailurePolicy
from silva_jax.solvers.iteration import IterationOutput, iterate, iterate_undifferentiated
from silva_jax.solvers.method import Method
from silva_jax.solvers.methods.auto import Auto
from silva_jax.solvers.methods.picard import NeumannSeries, Picard
from silva_jax.solvers.methods.secant import Broyden, SecantHistory
from silva_jax.solvers.problem import Problem
from silva_jax.solvers.result import BackwardProbe, SolverResult
from silva_jax.solvers.reverse_only import require_reverse_mode
from silva_jax.solvers.sensitivity import RootAccuracy, estimate_root_effect, get_root_accuracy
from silva_jax.solvers.space import Mask, Space, State, add, make_zeros, subtract
from silva_jax.solvers.staging import StagedTransition

# The forward solve's amplification only plans the adjoint's first steps, so it is capped.
_MAX_INHERITED_AMPLIFICATION = 100.0
# The relative distance from the root within which `z0` counts as a warm start.
_MAX_WARM_START_DISTANCE = 0.1


class Gradient(abc.ABC):
    """A way to differentiate a solve."""

    @abc.abstractmethod
    def solve(self, problem: Problem, method: Method, probe: BackwardProbe | None) -> SolverResult:
        """Solve `problem`, with this gradient attached."""


class _Root(eqx.Module):
    """A root, and the linear solver and its options for the root's derivative."""

    z: State
    solver: AdjointSolver
    options: dict[str, Any]
    accuracy: RootAccuracy

    def solve_linear(
        self, operator: ResidualJacobian, vector: State, **options: Any
    ) -> tuple[State, SolverResult]:
        options |= self.options
        solution, _, stats = self.solver.compute(
            self.solver.init(operator, options), vector, options
        )
        return solution, stats["result"]

    def apply_inverse(self, transition: StagedTransition, z: State, vector: State) -> State:
        """`(I - J)^-1 vector`, as an operation that JAX can differentiate and transpose."""
        operator = ResidualJacobian(transition.jacobian(z), z)
        transposed = ResidualJacobian(transition.jacobian_transpose(z), z)
        return lax.custom_linear_solve(
            operator.mv,
            vector,
            solve=lambda _, vector: self.solve_linear(operator, vector)[0],
            transpose_solve=lambda _, vector: self.solve_linear(transposed, vector)[0],
        )


def _build_root(problem: Problem, output: IterationOutput, solver: AdjointSolver) -> _Root:
    options = {
        "spectrum": output.spectrum,
        "amplification": jnp.minimum(output.amplification, _MAX_INHERITED_AMPLIFICATION),
    }
    root = _Root(output.result.z, solver, options, get_root_accuracy(problem, output.result))
    # Under `shard_map`, `custom_linear_solve` needs all its operands to vary along the same axes.
    dynamic, static = eqx.partition(root, eqx.is_array)
    return eqx.combine(loops.vary(dynamic), static)


@dataclasses.dataclass(frozen=True)
class Implicit(Gradient):
    """The exact derivative, by a linear solve.

    Attributes:
        forward_mode: Expose the `custom_jvp` rule itself, not the `custom_vjp` built on it.
    """

    solver: AdjointSolver
    forward_mode: bool

    def solve(self, problem: Problem, method: Method, probe: BackwardProbe | None) -> SolverResult:
        output = iterate_undifferentiated(problem, method)
        root = _build_root(problem, output, self.solver)
        if self.forward_mode:
            z = _implicit_jvp(problem.transition, problem.z0, root)
        else:
            z = _implicit_vjp(require_reverse_mode((problem.transition, problem.z0, probe)), root)
        return _attach_states(problem, method, dataclasses.replace(output.result, z=z))


@eqx.filter_custom_jvp
def _implicit_jvp(transition: StagedTransition, z0: State, root: _Root) -> State:
    return root.z


@_implicit_jvp.def_jvp
@loops.allow_promotion()
def _(primals: tuple, tangents: tuple) -> tuple[State, State]:
    transition, z0, root = primals
    # Calling the rule again, not reading `root.z`, is what makes higher derivatives exact.
    z = _implicit_jvp(transition, z0, root)
    if not jax.tree.leaves(tangents[1]):
        return z, root.apply_inverse(transition, z, _compute_jvp(transition, tangents[0], z))
    # Starting from the tangent of `z0` changes nothing at an isolated root. Where `I - J` is
    # singular, it keeps the component of that tangent that the iteration conserves.
    dz0 = _fill_zeros(tangents[1], z)
    residual = subtract(_compute_jvp(transition, tangents[0], z, dz0), dz0)
    return z, add(dz0, root.apply_inverse(transition, z, residual))


@eqx.filter_custom_vjp
def _implicit_vjp(inputs: tuple[StagedTransition, State, Any], root: _Root) -> State:
    return root.z


@_implicit_vjp.def_fwd
def _(perturbed: Any, inputs: tuple, root: _Root) -> tuple[State, State]:
    z = _implicit_jvp(inputs[0], None, root)
    return z, z


@_implicit_vjp.def_bwd
@loops.allow_promotion()
def _(z: State, cotangent: State, perturbed: Any, inputs: tuple, root: _Root) -> Any:
    transition, _, probe = inputs
    cotangent = _fill_zeros(cotangent, z)
    # The adjoint is itself an equilibrium, so the same rule differentiates it in turn.
    transpose = transition.jacobian_transpose(z)
    solver = root.solver
    estimate = functools.partial(
        estimate_root_effect, transition, z, root.accuracy, solver.space, solver.known, cotangent
    )
    operator = ResidualJacobian(transpose, z)
    adjoint, result = root.solve_linear(operator, cotangent, estimate_root_effect=estimate)
    adjoint = _implicit_jvp(
        transpose.with_offset(cotangent), None, dataclasses.replace(root, z=adjoint)
    )

    dynamic, static = eqx.partition(transition, perturbed[0])
    _, pull_back = jax.vjp(lambda dynamic: eqx.combine(dynamic, static)(z), dynamic)
    # An isolated root does not depend on `z0`. If nothing else is differentiated, that zero is
    # made to depend on the adjoint, whose solve fails where the root is not isolated.
    z0_cotangent = jax.tree.map(lambda x: None if jax.tree.leaves(dynamic) else 0 * x, adjoint)
    return pull_back(adjoint)[0], z0_cotangent, None if probe is None else probe.report(result)


@dataclasses.dataclass(frozen=True)
class Unrolled(Gradient):
    """The true derivative of the steps taken.

    A warm start converges in too few steps for their derivative to converge, and an exact start in
    none. For such a sample, `solver` completes the derivative to that of the root.
    """

    solver: AdjointSolver

    def solve(self, problem: Problem, method: Method, probe: None = None) -> SolverResult:  # type: ignore[override]
        output = iterate(dataclasses.replace(problem, unrolled=True), method)
        result, solver = output.result, self.solver
        if isinstance(method, Picard | Auto):
            # These are the steps that the forward solve skipped, so they have its budget.
            # Unlike a linear solver, they also give the derivative of a non-isolated root.
            policy = FailurePolicy("ignore", budgeted=True, backward=isinstance(method, Auto))
            solver = dataclasses.replace(
                solver,
                method=NeumannSeries(alpha=method.alpha),
                max_iter=problem.max_iter,
                policy=policy,
            )
        z, z0 = lax.stop_gradient((result.z, problem.z0))
        distance, norm = problem.space.norm(subtract(z, z0)), problem.space.norm(z)
        is_warm = result.converged & (distance <= _MAX_WARM_START_DISTANCE * norm)
        root = _build_root(problem, lax.stop_gradient(output), solver)
        z = _complete_derivative(problem.transition, result.z, is_warm, root)
        return _replace_converged_states(problem, dataclasses.replace(result, z=z))


@eqx.filter_custom_jvp
def _complete_derivative(transition: StagedTransition, z: State, mask: Mask, root: _Root) -> State:
    return z


@_complete_derivative.def_jvp
@loops.allow_promotion()
def _(primals: tuple, tangents: tuple) -> tuple[State, State]:
    transition, z, mask, root = primals
    z, dz = _complete_derivative(transition, z, mask, root), _fill_zeros(tangents[1], z)
    select = functools.partial(root.solver.space.where, mask, b=make_zeros(z))
    residual = select(subtract(_compute_jvp(transition, tangents[0], z, dz), dz))
    return z, add(dz, select(root.apply_inverse(transition, z, residual)))


@dataclasses.dataclass(frozen=True)
class Series(Gradient):
    """`(I - J)^-1` truncated to `terms` terms of the damped Neumann series.

    This is the phantom gradient (Geng et al., 2021); undamped, the Neumann approximation; and
    with one term, Jacobian-free backpropagation (Fung et al., 2022).
    """

    terms: int
    damping: float = 1.0

    def solve(self, problem: Problem, method: Method, probe: None = None) -> SolverResult:  # type: ignore[override]
        result = iterate_undifferentiated(problem, method).result
        z, *states = (_approximate(problem.transition, z, self) for z in (result.z, *result.states))
        return dataclasses.replace(result, z=z, states=tuple(states))

    def __call__(self, transition: StagedTransition, z: State, vector: State) -> State:
        first_term = jax.tree.map(lambda v: self.damping * v, vector)
        if self.terms == 1:
            return first_term
        jacobian = transition.jacobian(z)

        def add_term(total: State, _: None) -> tuple[State, None]:
            change = subtract(add(vector, jacobian(total)), total)
            return jax.tree.map(lambda t, c: t + self.damping * c, total, change), None

        return lax.scan(add_term, first_term, None, self.terms - 1)[0]


@dataclasses.dataclass(frozen=True)
class Shine(Gradient):
    """Reuses the forward solve's Broyden estimate of `(I - J)^-1` (Ramzi et al., 2022)."""

    def solve(self, problem: Problem, method: Broyden, probe: None = None) -> SolverResult:  # type: ignore[override]
        output = iterate_undifferentiated(problem, method)
        history = output.method_state.jacobian_approximation
        space = dataclasses.replace(problem.space, leaf_weights=history.leaf_weights)
        inverse = eqx.Partial(_apply_broyden_inverse, method, space, history)
        z = _approximate(problem.transition, output.result.z, inverse)
        return _attach_states(problem, method, dataclasses.replace(output.result, z=z))


def _apply_broyden_inverse(
    method: Broyden, space: Space, history: SecantHistory, _: Any, z: State, vector: State
) -> State:
    return method.apply_inverse(space, history, vector, method.get_gram_mask(history))


@eqx.filter_custom_jvp
def _approximate(transition: StagedTransition, z: State, inverse: Callable) -> State:
    return z


@_approximate.def_jvp
@loops.allow_promotion()
def _(primals: tuple, tangents: tuple) -> tuple[State, State]:
    transition, z, inverse = primals
    z = _approximate(transition, z, inverse)
    return z, inverse(transition, z, _compute_jvp(transition, tangents[0], z))


def _compute_jvp(
    transition: StagedTransition, tangent: StagedTransition, z: State, dz: State = None
) -> State:
    """The change in `f(z)` from a tangent of the transition's leaves, and optionally of `z`."""
    dz = jax.tree.map(lambda _: None, z) if dz is None else dz
    return _fill_zeros(eqx.filter_jvp(lambda f, z: f(z), (transition, z), (tangent, dz))[1], z)


def _fill_zeros(tangent: State, like: State) -> State:
    """Equinox gives `None` for a tangent that is known to be zero."""
    return jax.tree.map(lambda x, t: make_zeros(x) if t is None else t, like, tangent)


def _attach_states(problem: Problem, method: Method, result: SolverResult) -> SolverResult:
    """An iterate is not a root, so its only exact derivative is that of the steps up to it."""
    if not problem.indexing:
        return result
    max_iter = min(max(problem.indexing), problem.max_iter)
    step_limit = jnp.minimum(problem.step_limit, max_iter)
    prefix = dataclasses.replace(problem, max_iter=max_iter, step_limit=step_limit, unrolled=True)
    states = iterate(prefix, method).result.states
    return _replace_converged_states(problem, dataclasses.replace(result, states=states))


def _replace_converged_states(problem: Problem, result: SolverResult) -> SolverResult:
    """An iterate after convergence is the root, and has the root's derivative."""
    states = tuple(
        problem.space.where(result.converged & (index > result.iterations), result.z, state)
        for index, state in zip(problem.indexing, result.states, strict=True)
    )
    return dataclasses.replace(result, states=states)
