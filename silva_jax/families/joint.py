"""Joint inference (after Gurumurthy et al.): a representation and the input that best explains `y`.

    z = f(z, u, y),    m = J_z' m + Q' M (Q z + b - y),    u = P(u - eta H^-1 (J_u' m + lambda u))

`m` is the adjoint, so a root is a stationary point of `|M (Q z*(u) + b - y)|^2 / 2 + lambda |u|^2 /
2`, found with no inner solves. `H` estimates the curvature once. The default `f` contracts, but the
problem in `u` is convex only if `f` is linear: otherwise the root need not be unique.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from silva_jax.arguments import check_counts, require_contraction
from silva_jax.layers.equilibrium import Equilibrium, EquilibriumResult
from silva_jax.nn.bounds import limit_norm
from silva_jax.nn.dense import apply_linear, apply_part, flatten_rows, part_or_linear
from silva_jax.nn.functions import Activation, as_pytree
from silva_jax.nn.images import as_mask
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.result import SolverResult
from silva_jax.solvers.solve import resolve_config

Rows = Float[Array, "batch dim"]

# The three parts lag behind each other, so the iterates spiral in, which momentum cannot help.
_COUPLED = SolverConfig(solver="anderson", backward_solver="anderson", history=8)


class JointState(NamedTuple):
    representation: Rows
    optimized_input: Rows
    adjoint: Rows | None


class JointContext(NamedTuple):
    observation: Rows
    seen: Rows
    preconditioner: Float[Array, "batch inputs inputs"]


def transition(
    params: "SILVAJointInferenceEquilibrium", state: JointState, context: JointContext
) -> JointState:
    (old, u, adjoint), y = state, context.observation

    def represent(z: Rows, u: Rows) -> Rows:
        part = params.representation
        return apply_part("representation_transition", lambda x: part(*x), (z, u, y), z.shape[1:])

    z, pull_back = jax.vjp(represent, old, u)
    if (update := params.input_update) is not None:
        u = apply_part("input_update", lambda x: update(*x), (u, old, y), u.shape[1:])
    else:
        misfit = context.seen * (apply_linear(params.decoder, z) - y)
        adjoint = pull_back(adjoint)[0] + misfit @ params.decoder.weight
        gradient = pull_back(adjoint)[1] + params.regularization * u
        u -= params.step_size * jnp.matvec(context.preconditioner, gradient)
    if params.projection is not None:
        u = apply_part("projection", params.projection, u, u.shape[1:])
    return JointState(z, u, adjoint)


class Generator(eqx.Module):
    """`act(W z + U u + c)`, with the spectral norm of `W` at most `contraction`."""

    recurrent: Float[Array, "dim dim"]
    injection: eqx.nn.Linear
    activation: Callable[[Array], Array]
    contraction: float = eqx.field(static=True)

    def __init__(
        self,
        state_dim: int,
        input_dim: int,
        contraction: float = 0.3,
        activation: Activation = "tanh",
        *,
        key: PRNGKeyArray,
    ):
        keys = jax.random.split(key)
        self.recurrent = jax.random.normal(keys[0], (state_dim, state_dim)) / state_dim**0.5
        self.injection = eqx.nn.Linear(input_dim, state_dim, key=keys[1])
        self.activation, self.contraction = as_pytree(activation), require_contraction(contraction)

    def weight(self) -> Float[Array, "dim dim"]:
        return limit_norm(self.recurrent, self.contraction)

    def __call__(self, z: Array, u: Array, y: Array) -> Array:
        return self.activation(self.weight() @ z + self.injection(u))


class JointResult(EquilibriumResult):
    @property
    def state(self) -> Rows:
        return self.solver_result.z.representation

    @property
    def optimized_input(self) -> Rows:
        return self.solver_result.z.optimized_input


class SILVAJointInferenceEquilibrium(Equilibrium):
    """`model(observation, mask=None)` explains the entries where `mask` is set, and reads `z` out.

    Args:
        representation_transition: `f(z, u, y)`, for one example. By default a `Generator`.
        input_update: `(u, z, y) -> u`, for one example, in place of the gradient step and `m`.
        projection: `P`, a function of one input. `H` is then a multiple of the identity.
        regularization: `lambda`.
        readout: A function of one `z`. By default `Q z + b` if `output_dim` is `observation_dim`,
            and otherwise linear.
    """

    representation: Callable
    input_update: Callable | None
    projection: Callable[[Array], Array] | None
    decoder: eqx.nn.Linear
    head: Callable[[Array], Array] | None
    input_dim: int = eqx.field(static=True)
    output_dim: int = eqx.field(static=True)
    regularization: float = eqx.field(static=True)
    step_size: float = eqx.field(static=True)
    config: SolverConfig = eqx.field(static=True)

    def __init__(
        self,
        observation_dim: int,
        state_dim: int,
        optimized_input_dim: int,
        output_dim: int,
        *,
        representation_transition: Callable | None = None,
        input_update: Callable | None = None,
        projection: Callable | None = None,
        regularization: float = 1.0,
        step_size: float = 1.0,
        readout: Callable | None = None,
        config: SolverConfig | None = None,
        key: PRNGKeyArray,
    ):
        check_counts(observation_dim=observation_dim, state_dim=state_dim, output_dim=output_dim)
        check_counts(optimized_input_dim=optimized_input_dim)
        if not (regularization > 0 and step_size > 0):
            raise ValueError("regularization and step_size must be positive.")
        if input_update is not None and (regularization, step_size) != (1, 1):
            raise ValueError(
                "An input_update of your own would ignore regularization and step_size."
            )
        keys = jax.random.split(key, 3)
        default = Generator(state_dim, optimized_input_dim, key=keys[0])
        self.representation = as_pytree(representation_transition or default)
        self.input_update, self.projection = (
            None if part is None else as_pytree(part) for part in (input_update, projection)
        )
        self.decoder = eqx.nn.Linear(state_dim, observation_dim, key=keys[1])
        decodes = readout is None and output_dim == observation_dim
        self.head = None if decodes else part_or_linear(readout, state_dim, output_dim, keys[2])
        self.input_dim, self.output_dim = optimized_input_dim, output_dim
        self.regularization, self.step_size = regularization, step_size
        self.config = resolve_config(config or (_COUPLED if input_update is None else None))

    def context(self, observation: ArrayLike, mask: ArrayLike | None = None) -> JointContext:  # type: ignore[override]
        width = self.decoder.weight.shape[0]
        y = flatten_rows(observation, width) * 1.0
        seen = jnp.ones((1, width), bool) if mask is None else flatten_rows(as_mask(mask), width)
        if len(seen) not in (1, len(y)):
            raise ValueError(f"Expected 1 or {len(y)} masks, got {len(seen)}.")
        y, seen = jnp.where(seen, y, 0), seen.astype(y.dtype)
        if self.input_update is not None:
            return JointContext(y, seen, jnp.zeros((len(y), 0, 0)))
        # The root does not depend on the preconditioner, so neither does its gradient.
        return JointContext(y, seen, jax.lax.stop_gradient(self._preconditioner(y, seen)))

    def _preconditioner(self, y: Rows, seen: Rows) -> Array:
        """From the output's response to `u`, at once and at equilibrium: both must be stable."""
        part, size = self.representation, self.decoder.weight.shape[1]
        if isinstance(part, Generator):
            to_state, to_input = part.weight(), part.injection.weight
        else:
            origin = (jnp.zeros(n, y.dtype) for n in (size, self.input_dim, y.shape[1]))
            to_state, to_input = jax.jacfwd(part, (0, 1))(*origin)
        settled = jnp.linalg.solve(jnp.eye(size) - to_state, to_input)
        responses = self.decoder.weight @ jnp.stack([to_input, settled])
        outer = jnp.einsum("roi,roj->oij", responses, responses)
        identity = jnp.eye(self.input_dim, dtype=y.dtype)
        curvature = jnp.tensordot(seen, outer, 1) + self.regularization * identity
        if self.projection is None:
            return jnp.linalg.inv(curvature)
        return identity / jnp.linalg.eigvalsh(curvature)[:, -1, None, None]

    def initial_state(self, context: JointContext) -> JointState:
        y, sizes = context.observation, (self.decoder.weight.shape[1], self.input_dim)
        z, u = (jnp.zeros_like(y, shape=(len(y), size)) for size in sizes)
        return JointState(z, u, z if self.input_update is None else None)

    transition = transition

    def readout(self, state: JointState, context: JointContext) -> Rows:
        head = self.decoder if self.head is None else self.head
        return apply_part("readout", head, state.representation, (self.output_dim,))

    def report(self, output: Any, result: SolverResult, context: JointContext) -> JointResult:
        return JointResult(output, result)
