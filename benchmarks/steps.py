"""A workload's value-and-gradient step, compiled around any JAX solver."""

import dataclasses
import functools
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.models import Workload


@dataclasses.dataclass(frozen=True)
class Step:
    """`run` returns the root, the gradients and the loss. Compilation includes tracing."""

    run: Callable[[], tuple]
    compile_seconds: float | None = None
    temporary_bytes: int | None = None

    def bind_tolerance(self, tol: float) -> Step:
        """For a step that was compiled with `traced_tolerance=True`."""
        return dataclasses.replace(self, run=functools.partial(self.run, jnp.float32(tol)))


def use_full_precision(function: Callable) -> Callable:
    """Disable TF32 and bfloat16 products, which accelerators use by default."""
    if jax.default_backend() == "cpu":
        return function
    return jax.default_matmul_precision("highest")(function)


def compile_step(workload: Workload, solve: Callable, traced_tolerance: bool = False) -> Step:
    """`solve(params, z0, context)` returns the root. A traced tolerance is its fourth argument."""
    model = workload.model

    def compute_loss(params, batch, *tol):
        context = use_full_precision(model.compute_context)(params, batch)
        z = solve(params, jnp.zeros_like(context), context, *tol)
        return use_full_precision(model.compute_loss)(params, z, batch), z

    @jax.jit
    def step(*arguments):
        (loss, z), gradients = jax.value_and_grad(compute_loss, has_aux=True)(*arguments)
        return z, gradients, loss

    arguments = [*workload.device_arrays, *[jax.device_put(np.float32(0))] * traced_tolerance]
    start = time.perf_counter()
    compiled = step.lower(*arguments).compile()
    compile_seconds = time.perf_counter() - start
    run = functools.partial(step, *workload.device_arrays)
    return Step(run, compile_seconds, compiled.memory_analysis().temp_size_in_bytes)
