"""A workload's float64 root and gradients, and a step's error against them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.models import Arrays, Workload

_RTOL = 1e-9
_MAX_STEPS = 10_000


@dataclasses.dataclass(frozen=True)
class Reference:
    """The norms give peers a scale for their absolute tolerances and ridge terms."""

    root: np.ndarray
    gradients: Arrays
    root_norm: float
    cotangent_norm: float

    def compute_error(self, root, gradients: Arrays) -> float:
        """The largest relative error, over the root and each parameter's gradient."""
        pairs = [(root, self.root), *((gradients[k], x) for k, x in self.gradients.items())]
        errors = [np.linalg.norm(_to_numpy(x) - y) / np.linalg.norm(y) for x, y in pairs]
        return float(np.max(errors))


def compute_reference(workload: Workload) -> Reference:
    """By Picard iteration in float64, forward from zero and backward, on JAX's default device."""
    model = workload.model

    @jax.jit
    def linearize(params, z, batch):
        def transition(params, z):
            return model.transition(params, z, model.compute_context(params, batch))

        gradients, cotangent = jax.grad(model.compute_loss, (0, 1))(params, z, batch)
        return jax.vjp(transition, params, z)[1], gradients, cotangent

    @jax.jit
    def add_implicit_gradients(gradients, pullback, adjoint):
        return jax.tree.map(jnp.add, gradients, pullback(adjoint)[0])

    with jax.enable_x64():
        params, batch = jax.tree.map(_to_float64, (workload.params, workload.batch))
        context = jax.jit(model.compute_context)(params, batch)
        root = _find_fixed_point(model.transition, params, context)
        pullback, gradients, cotangent = linearize(params, root, batch)
        adjoint = _find_fixed_point(lambda pullback, u, b: pullback(u)[1] + b, pullback, cotangent)
        gradients = add_implicit_gradients(gradients, pullback, adjoint)
        root, gradients, cotangent = jax.device_get((root, gradients, cotangent))
    return Reference(root, gradients, *(float(np.linalg.norm(x)) for x in (root, cotangent)))


def _find_fixed_point(transition, params, context):
    @jax.jit
    def take_step(params, z, context):
        value = transition(params, z, context)
        return value, jnp.linalg.norm(value - z) <= _RTOL * jnp.linalg.norm(value)

    z = jnp.zeros_like(context)
    for _ in range(_MAX_STEPS):
        z, has_converged = take_step(params, z, context)
        if has_converged:
            return z
    raise RuntimeError(f"The float64 reference did not reach rtol={_RTOL} in {_MAX_STEPS} steps.")


def _to_float64(array):
    return jnp.asarray(array).astype(float if array.dtype.kind == "f" else array.dtype)


def _to_numpy(array):
    return np.asarray(array.cpu() if hasattr(array, "cpu") else array)
