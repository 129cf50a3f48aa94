"""Three equilibria with a solver each and a branch of your own, trained by a compiled step."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

from silva_jax import SILVAGraphNetwork, SolverConfig, move_to_device, resolve_device


class SignedLocal(eqx.Module):
    projection: eqx.nn.Linear

    def __init__(self, dim, *, key):
        self.projection = eqx.nn.Linear(dim, dim, use_bias=False, key=key)

    def __call__(self, z, graph):
        return graph.aggregate(jax.vmap(self.projection)(z), "sum")


data_key, model_key = jax.random.split(jax.random.key(19))
senders = jnp.array([0, 1, 2, 3, 4, 5, 7, 8, 9, 10, 11, 12])
batch = {
    "x": jax.random.normal(data_key, (14, 6)),
    "edge_index": jnp.stack([senders, senders + 1]),
    "batch": jnp.arange(14) // 7,
}
model = SILVAGraphNetwork(
    in_dim=6,
    hidden_dims=[16, 16, 12],
    out_dim=2,
    task="graph",
    pooling="mean",
    config=[
        SolverConfig(solver="picard", alpha=0.5),
        SolverConfig(solver="anderson", alpha=0.5, history=3),
        SolverConfig(solver="broyden", alpha=0.5),
    ],
    local=lambda dim, index, key: SignedLocal(dim, key=key) if index == 1 else "graph",
    global_term="mean",
    head_hidden_dims=(16,),
    key=model_key,
)
device = resolve_device("auto")
model, batch, y = move_to_device((model, batch, jnp.array([0, 1])), device)
optimizer = optax.adam(1e-2)


@jax.jit
def step(model, state, batch, y):
    def loss(model):
        result = model(**batch, num_graphs=2, return_result=True)
        return optax.softmax_cross_entropy_with_integer_labels(result.output, y).mean(), result

    (value, result), gradient = jax.value_and_grad(loss, has_aux=True)(model)
    updates, state = optimizer.update(gradient, state)
    return eqx.apply_updates(model, updates), state, value, result


state = move_to_device(optimizer.init(model), device)
for _ in range(3):
    model, state, value, result = step(model, state, batch, y)
    print("loss", value, "on", device.platform)
for solve in result.solver_results:
    print(solve.solver, solve.iterations, solve.converged, solve.residual)
