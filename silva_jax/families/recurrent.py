"""Recurrent equilibrium networks (Revay, Wang and Manchester).

    w = tanh(D11 w + C1 x + D12 u + b),    x+ = A x + B1 w + B2 u + c,    y = Q(x, w, u)

For any weights `w` is unique, and two trajectories under one input draw together exponentially.
"""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from silva_jax.arguments import check_choice, check_counts, require_contraction
from silva_jax.layers.blocks import DenseContext, transition
from silva_jax.nn.bounds import limit_norm
from silva_jax.nn.dense import apply_part, part_or_linear
from silva_jax.nn.functions import Activation, require_nonexpansive
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.result import BackwardProbe, SolverResult
from silva_jax.solvers.sequence import jit_unless_recording, solve_in_sequence
from silva_jax.solvers.solve import resolve_config

Parameterization = Literal["bounded", "direct"]
Matrix = Float[Array, "rows columns"]

# The gain of the loop from the state through `w` and back, in the bounded form.
_LOOP_GAIN = 0.95
# Keeps the direct form's `H` positive definite in float32, as a share of its mean eigenvalue.
_DEFINITENESS = 1e-4


class Dynamics(NamedTuple):
    """The explicit matrices. `drive` maps `(u, 1)` to `D12 u + b`, and `push` to `B2 u + c`."""

    D11: Matrix
    C1: Matrix
    drive: Matrix
    A: Matrix
    B1: Matrix
    push: Matrix


class RecurrentResult(eqx.Module):
    """`state[:, t]` and `equilibrium[:, t]` gave `output[:, t]`.

    Attributes:
        final_state: The `initial_state` with which to go on.
        solver_result: Every step's solve, with time as the leading axis.
    """

    output: Float[Array, "batch time outputs"]
    state: Float[Array, "batch time states"]
    equilibrium: Float[Array, "batch time neurons"]
    final_state: Float[Array, "batch states"]
    solver_result: SolverResult

    @property
    def solver_results(self) -> tuple[SolverResult, ...]:
        """The same, step by step, on the host."""
        leaves, structure = jax.tree.flatten(jax.device_get(self.solver_result))
        return tuple(jax.tree.unflatten(structure, step) for step in zip(*leaves, strict=True))


class _Form(eqx.Module):
    drive: Matrix
    push: Matrix

    @abc.abstractmethod
    def dynamics(self, head: Any) -> Dynamics: ...


class _Bounded(_Form):
    """`x+ = decay x + (1 - decay) (B1 w + B2 u)`, with `|B1| |C1| / (1 - |D11|)` below 1."""

    D11: Matrix
    C1: Matrix
    B1: Matrix
    contraction: float = eqx.field(static=True)
    decay: float = eqx.field(static=True)

    def dynamics(self, head: Any) -> Dynamics:
        B1, share = limit_norm(self.B1, _LOOP_GAIN * (1 - self.contraction)), 1 - self.decay
        D11, A = (
            limit_norm(self.D11, self.contraction),
            self.decay * jnp.eye(len(B1), dtype=B1.dtype),
        )
        return Dynamics(D11, limit_norm(self.C1, 1), self.drive, A, share * B1, share * self.push)


class _Direct(_Form):
    """The paper's blocks of a positive definite `H`. `D11` is strictly lower triangular."""

    X: Matrix
    Y: Matrix
    rate: float = eqx.field(static=True)
    gain: float | None = eqx.field(static=True)

    def blocks(self, head: Any) -> tuple[Matrix, Matrix]:
        """`H` and `E`. Trajectories contract by `rate` in the metric `E' H33^-1 E`."""
        n, H = len(self.Y), self.X.T @ self.X
        if self.gain is not None:
            inputs = jnp.vstack([jnp.zeros_like(self.push), -self.drive, self.push])[:, :-1]
            outputs = jnp.pad(head.weight, [(0, 0), (0, n)])
            H += (inputs @ inputs.T + outputs.T @ outputs) / self.gain
        H += (_DEFINITENESS * jnp.trace(H) / len(H) + 1e-12) * jnp.eye(len(H), dtype=H.dtype)
        return H, (H[:n, :n] + H[-n:, -n:] / self.rate**2 + self.Y - self.Y.T) / 2

    def dynamics(self, head: Any) -> Dynamics:
        (H, E), n = self.blocks(head), len(self.Y)
        inverse, middle = jnp.linalg.inv(E), H[n:-n, n:-n]
        scale = 2 / jnp.diag(middle)[:, None]
        neurons = -jnp.tril(middle, -1), -H[n:-n, :n], self.drive
        states = H[-n:, :n], H[-n:, n:-n], self.push
        return Dynamics(*(scale * x for x in neurons), *(inverse @ x for x in states))


class SILVARecurrentEquilibriumNetwork(eqx.Module):
    """Maps `(batch, time, input_dim)` to `(batch, time, output_dim)` in one `scan`.

    Args:
        parameterization: `"bounded"` limits each matrix's spectral norm. `"direct"` is the paper's,
            which also reaches lightly damped and oscillating systems.
        contraction: If bounded, the bound on `D11`, by default 0.7. If direct, the rate at which
            trajectories draw together, by default 1, which allows any rate below that.
        state_decay: If bounded, `A` as a multiple of the identity, by default 0.8.
        gain_bound: If direct, a bound on the l2 gain from a change of input to that of the output.
        readout: A function of one step's `x`, `w` and `u`, concatenated. By default linear.
    """

    form: _Form
    head: Callable[[Array], Array]
    start: Float[Array, " states"]
    activation: Callable[[Array], Array]
    output_dim: int = eqx.field(static=True)
    config: SolverConfig = eqx.field(static=True)

    def __init__(
        self,
        input_dim: int,
        state_dim: int,
        equilibrium_dim: int,
        output_dim: int,
        *,
        parameterization: Parameterization = "bounded",
        contraction: float | None = None,
        state_decay: float | None = None,
        gain_bound: float | None = None,
        activation: Activation = "tanh",
        readout: Callable | None = None,
        config: SolverConfig | None = None,
        key: PRNGKeyArray,
    ):
        check_choice("parameterization", parameterization, Parameterization)
        n, q = state_dim, equilibrium_dim
        check_counts(input_dim=input_dim, state_dim=n, equilibrium_dim=q, output_dim=output_dim)
        self.activation, keys = require_nonexpansive(activation), iter(jax.random.split(key, 7))

        def random(rows: int, columns: int) -> Matrix:
            return jax.random.normal(next(keys), (rows, columns)) / columns**0.5

        drive, push = random(q, input_dim + 1), random(n, input_dim + 1)
        if parameterization == "bounded":
            if gain_bound is not None:
                raise ValueError("gain_bound needs parameterization='direct'.")
            bound = require_contraction(0.7 if contraction is None else contraction)
            decay = 0.8 if state_decay is None else state_decay
            if not 0 <= decay < 1:
                raise ValueError(f"state_decay must be at least 0 and below 1, got {decay}.")
            self.form = _Bounded(
                drive, push, random(q, q), random(q, n), random(n, q), bound, decay
            )
        else:
            rate = 1.0 if contraction is None else contraction
            if state_decay is not None or (gain_bound is not None and readout is not None):
                raise ValueError("The direct form has no state_decay, and a gain_bound no readout.")
            if not (0 < rate <= 1 and (gain_bound is None or 0 < gain_bound < math.inf)):
                raise ValueError(
                    f"Expected 0 < contraction <= 1 and gain_bound > 0; got {rate}, {gain_bound}."
                )
            X = _long_memory(0.5 * random(n, n), 0.1 * random(2 * n + q, 2 * n + q))
            self.form = _Direct(0.5 * drive, 0.1 * push, X, jnp.zeros((n, n)), rate, gain_bound)
            # Plain steps are forward substitution: they are exact after `equilibrium_dim` at most.
            config = config or SolverConfig(solver="picard", backward_solver="picard")
        width = n + q + input_dim * (gain_bound is None)
        self.head = part_or_linear(readout, width, output_dim, next(keys))
        self.start, self.output_dim, self.config = jnp.zeros(n), output_dim, resolve_config(config)

    def dynamics(self) -> Dynamics:
        with jax.default_matmul_precision("highest"):
            return self.form.dynamics(self.head)

    def __call__(
        self,
        inputs: ArrayLike,
        *,
        initial_state: ArrayLike | None = None,
        probe: BackwardProbe | None = None,
        return_result: bool = False,
    ) -> Any:
        """Without an `initial_state`, every sequence starts from `start`, which trains."""
        result = _simulate(self, inputs, initial_state, probe)
        return result if return_result else result.output


def _long_memory(turn: Matrix, noise: Matrix) -> Matrix:
    """An `X` for which `A` is 0.95 times a gentle rotation, so that gradients reach far back."""
    n = len(turn)
    X = jnp.eye(len(noise)).at[:n, -n:].set(0.95 * jax.scipy.linalg.expm((turn - turn.T) / 2))
    return X.at[-n:, -n:].multiply(math.sqrt(1 - 0.95**2)) + noise


def _step(params: tuple[Any, Matrix], w: Array, stimulus: Array) -> Array:
    return transition(params[0], w, DenseContext(stimulus, params[1]))


@jit_unless_recording
def _simulate(model: Any, inputs: Any, x0: Any, probe: BackwardProbe | None) -> RecurrentResult:
    u, (D11, C1, drive, A, B1, push) = jnp.asarray(inputs), model.dynamics()
    width = drive.shape[1] - 1
    if u.ndim != 3 or u.shape[2] != width or not u.shape[1]:
        raise ValueError(f"Expected inputs of shape (batch, time, {width}), got {u.shape}.")
    shape = len(u), len(A)
    if x0 is not None and jnp.shape(x0) != shape:
        raise ValueError(f"initial_state must have shape {shape}, got {jnp.shape(x0)}.")
    u = u.swapaxes(0, 1)
    forcing = tuple(u @ matrix[:, :-1].T + matrix[:, -1] for matrix in (drive, push))
    # Added to zeros from the data, to take their dtype and their place among devices.
    x0 = jnp.zeros_like(forcing[1][0]) + (model.start if x0 is None else x0)
    final, x, result = solve_in_sequence(
        _step,
        (model, D11.T),
        jnp.zeros_like(forcing[0][0]),
        lambda x, forcing: x @ C1.T + forcing[0],
        lambda x, forcing, w, _: x @ A.T + w @ B1.T + forcing[1],
        x0,
        forcing,
        dataclasses.replace(model.config, anderson_batch_dims=1),
        contraction=getattr(model.form, "contraction", None),
        probe=probe,
    )
    parts = [x, result.z] + [u] * (getattr(model.form, "gain", None) is None)
    rows = jax.lax.collapse(jnp.concatenate(parts, 2), 0, 2)
    y = apply_part("readout", model.head, rows, (model.output_dim,)).reshape(*u.shape[:2], -1)
    y, x, w = (part.swapaxes(0, 1) for part in (y, x, result.z))
    return RecurrentResult(y, x, w, final, result)
