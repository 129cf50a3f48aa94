"""Built-in branches as modules, then a branch of your own with a check of its gradient."""

import equinox as eqx
import jax
import jax.numpy as jnp

from silva_jax import MeanFieldGlobal, SILVALayer, SolverConfig, TopKLocal

keys = jax.random.split(jax.random.key(7), 5)
x = jax.random.normal(keys[0], (10, 6))

layer = SILVALayer(
    in_dim=6,
    hidden_dim=14,
    local=TopKLocal(14, k=3, key=keys[1]),
    global_term=MeanFieldGlobal(14, key=keys[2]),
    config=SolverConfig(alpha=0.4),
    key=keys[3],
)
result = layer(x, return_result=True)
print("state", result.z.shape, "residual", result.residual)


class PhysicsLocal(eqx.Module):
    force: eqx.nn.Linear

    def __init__(self, dim, *, key):
        self.force = eqx.nn.Linear(dim, dim, use_bias=False, key=key)

    def __call__(self, z, edge_index=None, edge_attr=None, batch=None, x=None):
        return -0.1 * z + jax.vmap(self.force)(jnp.tanh(z))


config = SolverConfig(solver="anderson", alpha=0.5)
layer = SILVALayer(6, 32, local=PhysicsLocal(32, key=keys[4]), config=config, key=keys[3])


@jax.jit
def check(layer):
    return layer(x, return_result=True), jax.grad(lambda layer: jnp.mean(layer(x) ** 2))(layer)


result, gradient = check(layer)
assert result.converged and result.z.shape == (10, 32)
assert 0 < jnp.linalg.norm(gradient.local.force.weight) < jnp.inf
print("residuals", result.residuals[: result.iterations + 1])
