"""Implicit time steps: `u' = P(u + dt ((1 - theta) F(u) + theta F(u')))`, `F` known plus learned.

Stiff terms make that map expand, so by default it is solved by Newton's method. When the known term
is a `Diffusion` and there is no projector, it is inverted exactly, and only the learned term is
iterated: with a `Reaction`, that contracts whatever the stiffness and the weights.

The solve determines `u'` to a tolerance relative to `|u'|`, which can exceed the whole increment
`u' - u`. The increment cannot be the unknown instead: `F` sees only the rounded state, so near a
steady state its rounding error is as large as the increment, and no relative tolerance is reached.
So each step evaluates the increment at the root, and adds it to `u` by compensated summation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PyTree

from silva_jax.arguments import check_count
from silva_jax.layers.equilibrium import EquilibriumResult
from silva_jax.nn.dense import apply_part, map_examples
from silva_jax.nn.dynamics import Diffusion, Reaction
from silva_jax.nn.functions import as_pytree, required_arguments
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.result import BackwardProbe
from silva_jax.solvers.sequence import jit_unless_recording, solve_in_sequence
from silva_jax.solvers.solve import resolve_config, solve_equilibrium

Fields = Float[Array, "batch *state"]

_NEWTON_KRYLOV_CONFIG = SolverConfig(solver="newton", backward_solver="gmres")
# Relative to a correction that is itself within the tolerance of the solve.
_CORRECTION_TOLERANCE = 1e-3


class RolloutState(NamedTuple):
    """The state `value + rounding_error`, of which `value` is the representable part.

    Attributes:
        explicit_increment: `dt (1 - theta) F(value)`, if the last step has determined it.
    """

    value: Fields
    rounding_error: Fields
    explicit_increment: Fields | None = None


class StepContext(NamedTuple):
    """`explicit_increment` is `dt (1 - theta) F(state)`, plus the rounding error of `state`."""

    state: Fields
    explicit_increment: Fields
    forcing: PyTree


def transition(model: "Model", u: Fields, context: StepContext) -> Fields:
    value = context.state + _sum_iterated_terms(model, u, context)
    if (diffusion := _get_inverted_diffusion(model)) is not None:
        return jax.vmap(lambda x: diffusion.resolve(x, model.theta * model.dt))(value)
    return _apply_projector(model, value)


def _compute_increment(model: "Model", u: Fields, context: StepContext) -> Fields:
    """`transition(model, u, context) - context.state` before projection, without cancellation."""
    increment, step = _sum_iterated_terms(model, u, context), model.theta * model.dt
    if (diffusion := _get_inverted_diffusion(model)) is None:
        return increment
    return jax.vmap(lambda x, d: diffusion.compute_increment(x, d, step))(context.state, increment)


def _get_inverted_diffusion(model: "Model") -> Diffusion | None:
    known = model.known_dynamics
    return known if isinstance(known, Diffusion) and model.projector is None else None


def _sum_iterated_terms(model: "Model", u: Fields, context: StepContext) -> Fields:
    rate = _compute_rate("learned_dynamics", model.learned_dynamics, u, context.forcing)
    if _get_inverted_diffusion(model) is None:
        rate += _compute_rate("known_dynamics", model.known_dynamics, u, context.forcing)
    return context.explicit_increment + model.theta * model.dt * rate


def _apply_projector(model: "Model", u: Fields) -> Fields:
    if model.projector is None:
        return u
    return apply_part("projector", model.projector, u, u.shape[1:])


def _add_and_project(model: "Model", u: Fields, increment: Fields) -> RolloutState:
    """`P(u + increment)`, with the rounding error of the sum (Dekker's Fast2Sum)."""
    total = u + increment
    value, error = _apply_projector(model, total), increment - (total - u)
    if model.projector is not None:
        # Where the projector shrinks an entry, the error of the sum exceeds that of `value`.
        max_error = jnp.finfo(value.dtype).eps * jnp.abs(value)
        error = jnp.where(jnp.abs(error) <= max_error, error, 0)
    return RolloutState(value, lax.stop_gradient(error))


def _advance_state(model: "Model", root: Fields, context: StepContext) -> RolloutState:
    """The state after the step whose solve returned `root`."""
    increment = _compute_increment(model, root, context)
    if getattr(model.config.solver, "name", model.config.solver) == "newton":
        increment += _compute_newton_correction(model, root, increment, context)
    state = _add_and_project(model, context.state, increment)
    if _reuses_implicit_rate(model):
        implicit_increment = increment - context.explicit_increment
        return state._replace(explicit_increment=(1 / model.theta - 1) * implicit_increment)
    # If the step more than halves a sample's 1-norm, the sum cancels and `root` is more accurate.
    excess = jnp.abs(context.state) - 2 * jnp.abs(root)
    cancels = excess.sum(tuple(range(1, root.ndim)), keepdims=True) > 0
    return RolloutState(
        jnp.where(cancels, root, state.value), jnp.where(cancels, 0, state.rounding_error)
    )


def _reuses_implicit_rate(model: "Model") -> bool:
    """Whether a step's implicit term gives the next step's explicit one, which saves a call of `F`.

    The contractive models have neither forcing nor a projector. `theta < 0.5` would amplify errors.
    """
    return 0.5 <= model.theta < 1 and model.lipschitz_constant() is not None


def _compute_newton_correction(
    model: "Model", root: Fields, increment: Fields, context: StepContext
) -> Fields:
    """The change of `increment` under one Newton step from `root` that is not rounded to a state.

    Stiff terms amplify the error of `root` in `increment`; this removes it. The equation is linear,
    so its rounding error is relative to the correction, not to the state.
    """
    state = _add_and_project(model, context.state, increment)
    residual = (state.value - root) + state.rounding_error
    arrays, static = eqx.partition((model, (root, increment, residual, context)), eqx.is_array)
    model, linearization = eqx.combine(lax.stop_gradient(arrays), static)
    config = SolverConfig(
        solver="newton",
        tol=max(_CORRECTION_TOLERANCE, 4 * float(jnp.finfo(root.dtype).eps)),
        anderson_batch_dims=model.config.anderson_batch_dims,
        on_failure="ignore",
    )
    z0 = jnp.zeros_like(lax.stop_gradient(root))
    result = solve_equilibrium(_linearized_transition, model, z0, linearization, config)
    # Without the correction, the state is still within the tolerance of `root`.
    converged = jnp.expand_dims(result.converged, range(result.converged.ndim, root.ndim))
    return jnp.where(converged, result.z, 0)


def _linearized_transition(model: "Model", correction: Fields, linearization: tuple) -> Fields:
    root, increment, residual, context = linearization
    unprojected = context.state + increment
    projected = jax.jvp(lambda u: _apply_projector(model, u), (unprojected,), (correction,))[1]
    newton_step = residual + projected
    return jax.jvp(lambda u: _compute_increment(model, u, context), (root,), (newton_step,))[1]


def _compute_rate(name: str, term: Callable | None, u: Fields, forcing: PyTree) -> Fields:
    if term is None:
        return jnp.zeros_like(u)
    count = required_arguments(term)
    return apply_part(name, lambda x: term(*x[:count]), (u, forcing), u.shape[1:])


class RolloutResult(EquilibriumResult):
    """`solver_result` has time as its leading axis. `trajectory` includes the initial state.

    The later states of `trajectory` refine the roots in `solver_result.z`.
    """

    trajectory: Float[Array, "batch steps+1 *state"]

    @property
    def state(self) -> Fields:
        return self.trajectory[:, -1]


class SILVAImplicitSpatiotemporalEquilibrium(eqx.Module):
    """`model(initial_state, context=None, steps=None)` gives the trajectory, time on axis 1.

    `context` is a pytree of `(batch, steps, ...)` arrays, each held for the length of its step.

    Args:
        known_dynamics: A function of one state, or of one state and its context; likewise
            `learned_dynamics`. A missing one is zero.
        projector: `P`, a function of one state, such as one that sets boundary values.
        readout: A function of one state, applied at every time.
        theta: 1 is backward Euler, of first order, and 0.5 is Crank-Nicolson, of second.
    """

    known_dynamics: Callable | None
    learned_dynamics: Callable | None
    projector: Callable[[Array], Array] | None
    head: Callable[[Array], Array] | None
    dt: float = eqx.field(static=True)
    theta: float = eqx.field(static=True)
    steps: int = eqx.field(static=True)
    config: SolverConfig = eqx.field(static=True)

    def __init__(
        self,
        *,
        known_dynamics: Callable | None = None,
        learned_dynamics: Callable | None = None,
        projector: Callable | None = None,
        readout: Callable | None = None,
        dt: float = 0.1,
        theta: float = 1.0,
        steps: int = 4,
        config: SolverConfig | None = None,
    ):
        if not (dt > 0 and 0 <= theta <= 1):
            raise ValueError(f"Expected dt > 0 and 0 <= theta <= 1; got {dt} and {theta}.")
        self.known_dynamics, self.learned_dynamics, self.projector, self.head = (
            None if part is None else as_pytree(part)
            for part in (known_dynamics, learned_dynamics, projector, readout)
        )
        self.dt, self.theta, self.steps = dt, theta, check_count("steps", steps)
        default = _NEWTON_KRYLOV_CONFIG if self.lipschitz_constant() is None else None
        self.config = resolve_config(config or default, batch_dims=1)

    def lipschitz_constant(self) -> float | None:
        """That of one step's transition, if it is known to be below 1."""
        known, learned = self.known_dynamics, self.learned_dynamics
        if self.projector is not None or not isinstance(known, Diffusion | None):
            return None
        if not isinstance(learned, Reaction | None):
            return None
        constant = self.theta * self.dt * (0 if learned is None else learned.rate_bound)
        return constant if constant < 1 else None

    def __call__(
        self,
        initial_state: ArrayLike,
        context: PyTree = None,
        *,
        steps: int | None = None,
        probe: BackwardProbe | None = None,
        return_result: bool = False,
    ) -> Any:
        count = self.steps if steps is None else check_count("steps", steps)
        result = _roll_out(self, initial_state, context, count, probe)
        return result if return_result else result.output


Model = SILVAImplicitSpatiotemporalEquilibrium


@jit_unless_recording
def _roll_out(
    model: Model,
    start: Any,
    forcing: PyTree,
    steps: int,
    probe: BackwardProbe | None,
) -> RolloutResult:
    start, terms = jnp.asarray(start) * 1.0, (model.known_dynamics, model.learned_dynamics)
    if start.ndim < 2:
        raise ValueError(f"Expected a batch of states, of shape (batch, ...); got {start.shape}.")
    for x in jax.tree.leaves(forcing):
        if x.shape[:2] != (len(start), steps):
            raise ValueError(
                f"Expected context of shape ({len(start)}, {steps}, ...), got {x.shape}."
            )
    if forcing is not None and all(term is None or required_arguments(term) < 2 for term in terms):
        raise ValueError("Neither term takes a second argument, so context would be ignored.")

    def compute_explicit_increment(u: Fields, step_forcing: PyTree) -> Fields:
        rate = sum(_compute_rate("dynamics", term, u, step_forcing) for term in terms)
        return (1 - model.theta) * model.dt * jnp.asarray(rate)

    def build_context(state: RolloutState, step_inputs: tuple) -> StepContext:
        (u, increment, explicit_increment), (_, step_forcing) = state, step_inputs
        if explicit_increment is not None:
            increment += explicit_increment
        elif model.theta < 1:
            increment += compute_explicit_increment(u, step_forcing)
        return StepContext(u, increment, step_forcing)

    first_state = RolloutState(
        start,
        jnp.zeros_like(start),
        compute_explicit_increment(start, None) if _reuses_implicit_rate(model) else None,
    )
    last_state, earlier_states, results = solve_in_sequence(
        transition,
        model,
        start,
        build_context,
        lambda _, step_inputs, root, context: _advance_state(model, root, context),
        first_state,
        (jnp.arange(steps), jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), forcing)),
        model.config,
        get_warm_start=lambda state: state.value,
        contraction=model.lipschitz_constant(),
        probe=probe,
    )
    trajectory = jnp.concatenate([earlier_states.value, last_state.value[None]]).swapaxes(0, 1)
    output = trajectory if model.head is None else map_examples(jax.vmap(model.head), trajectory)
    return RolloutResult(output, results, trajectory)
