"""The explicit counterpart of an equilibrium, to compare it with."""

from typing import Any

import equinox as eqx
from jax import lax

from silva_jax.arguments import check_count
from silva_jax.layers.equilibrium import Equilibrium
from silva_jax.solvers.staging import call_with_rewrites
from silva_jax.solvers.tracing import retracing_jit


class ExplicitNetwork(eqx.Module):
    """`model` with `steps` applications of its transition in place of the solve."""

    model: Equilibrium
    steps: int = eqx.field(static=True)

    has_root = False

    def __init__(self, model: Equilibrium, steps: int):
        if not isinstance(model, Equilibrium):
            raise TypeError(f"Expected an Equilibrium, got {type(model).__name__}.")
        self.model, self.steps = model, check_count("steps", steps)

    @retracing_jit
    def __call__(self, *inputs: Any) -> Any:
        model, context = self.model, self.model.context(*inputs)

        def step(z: Any, _: None) -> tuple[Any, None]:
            return call_with_rewrites(lambda z: model.transition(z, context), z), None

        z, _ = lax.scan(step, model.initial_state(context), None, self.steps)
        return model.readout(z, context)
