"""The base class of every model family."""

import abc
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from silva_jax.nn.functions import takes_key
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.result import BackwardProbe, SolverResult
from silva_jax.solvers.solve import resolve_config, solve_equilibrium
from silva_jax.solvers.space import State
from silva_jax.solvers.tracing import retracing_jit


class EquilibriumResult(eqx.Module):
    """A model's output, with the solve behind it. The solve's main fields read through."""

    output: Any
    solver_result: SolverResult

    @property
    def state(self) -> State:
        return self.solver_result.z

    @property
    def solver_results(self) -> tuple[SolverResult, ...]:
        """As for a network, so that one piece of code can inspect either."""
        return (self.solver_result,)

    def __getattr__(self, name: str) -> Any:
        if name in ("z", "converged", "status", "residual", "residuals", "iterations"):
            return getattr(self.solver_result, name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")


class NetworkResult(eqx.Module):
    """A network's output, its last state, and one solve per layer."""

    output: Any
    solver_results: tuple[SolverResult, ...]

    @property
    def state(self) -> State:
        return self.solver_results[-1].z

    @property
    def states(self) -> tuple[State, ...]:
        return tuple(result.z for result in self.solver_results)


def check_starts(z0: Sequence[State] | None, layers: int) -> Sequence[State | None]:
    """A network's start for each layer."""
    if z0 is not None and (not isinstance(z0, list | tuple) or len(z0) != layers):
        raise ValueError(f"z0 must be a list of {layers} states, one per layer.")
    return [None] * layers if z0 is None else z0


class Equilibrium(eqx.Module):
    """A model whose state is the root of `transition(params, z, context)`, `params` being itself.

    A subclass supplies `context`, `initial_state` and `transition`, and may make `config` a static
    field. `batch_dims` leading axes of the state are samples that converge separately.
    """

    config = SolverConfig()

    @property
    def batch_dims(self) -> int:
        return 1

    @abc.abstractmethod
    def context(self, *inputs: Any, **named: Any) -> Any:
        """All that does not depend on the state, computed once per solve."""

    @abc.abstractmethod
    def initial_state(self, context: Any) -> State: ...

    @abc.abstractmethod
    def transition(self, z: State, context: Any, /) -> State: ...

    def readout(self, z: State, context: Any) -> Any:
        return z

    def report(self, output: Any, result: SolverResult, context: Any) -> EquilibriumResult:
        """What `return_result=True` gives. A family may add to it."""
        return EquilibriumResult(output, result)

    def groups(self, context: Any) -> tuple[Array, int] | None:
        """For samples of different sizes: the sample of each row, and the number of samples."""
        return None

    def lipschitz_constant(self) -> float | None:
        """A bound on the transition's Lipschitz constant that holds for any weights, if known."""
        return None

    def has_real_spectrum(self) -> bool:
        """Whether the Jacobian's eigenvalues are real and inside (-1, 1) for any weights."""
        return False

    def __call__(
        self,
        *inputs: Any,
        key: PRNGKeyArray | None = None,
        z0: State | None = None,
        probe: BackwardProbe | None = None,
        return_result: bool = False,
        **named: Any,
    ) -> Any:
        """Solve for the state that `inputs` define, from `z0` if given, and read it out.

        `key` turns on dropout and the like, in a model whose `context` takes one.
        """
        if key is not None and takes_key(self.context):
            named["key"] = key
        context, start = _begin(self, inputs, named, z0)
        divided = None if self.config.anderson_batch_dims else self.groups(context)
        groups, count = divided or (None, None)
        result = solve_equilibrium(
            type(self).transition,
            self,
            start,
            context,
            resolve_config(self.config, 0 if count else self.batch_dims),
            groups=groups,
            num_groups=count,
            contraction=self.lipschitz_constant(),
            real_spectrum=self.has_real_spectrum(),
            probe=probe,
        )
        output = _read_out(self, result.z, context)
        return _report(self, output, result, context) if return_result else output


@retracing_jit
def _begin(model: Equilibrium, inputs: tuple, named: dict, z0: State | None) -> tuple[Any, State]:
    context = model.context(*inputs, **named)
    start = model.initial_state(context)
    if z0 is None:
        return context, start
    expected, given = (jax.tree.map(jnp.shape, state) for state in (start, z0))
    if expected != given:
        raise ValueError(f"z0 must have the state's shape {expected}, got {given}.")
    return context, z0


@retracing_jit
def _read_out(model: Equilibrium, z: State, context: Any) -> Any:
    return model.readout(z, context)


@retracing_jit
def _report(model: Equilibrium, output: Any, result: SolverResult, context: Any) -> Any:
    return model.report(output, result, context)
