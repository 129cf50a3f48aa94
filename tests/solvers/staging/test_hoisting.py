import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from silva_jax.solvers.staging import stage
from tests.oracles import assert_close, problem, solve
from tests.solvers.staging.programs import list_primitives


def test_loop_invariant_equations_are_hoisted():
    K, u = problem()
    transition, _ = stage(jax.jit(lambda z: jnp.tanh(z @ jnp.linalg.inv(K) + jnp.exp(u))), u)
    assert list_primitives(transition) == ["dot_general", "add", "tanh"]
    assert transition.equation_count == 3


def test_callback_runs_once_per_evaluation():
    K, u = problem(norm=-3, kind="positive")
    calls = []

    def transition(K, z, u):
        jax.debug.callback(lambda: calls.append(1))
        return jnp.tanh(z @ K + u)

    evaluation_count = int(solve(K, u, transition).evaluations)
    jax.effects_barrier()
    assert evaluation_count == len(calls)


def test_references_are_read_and_written_at_every_step():
    counter = jax.new_ref(jnp.zeros(()))

    def add_count(z):
        accumulator = jax.new_ref(jnp.ones(()))
        counter[...] += 1
        accumulator[...] += counter[...]
        return z + accumulator[...]

    transition, z = stage(add_count, jnp.zeros(()))
    assert lax.fori_loop(0, 3, lambda _, z: transition(z), z) == 2 + 3 + 4
    assert counter[...] == 3


def test_random_keys_can_be_hoisted_or_depend_on_the_state():
    key = jax.random.key(0)

    def add_noise(z):
        dependent_key = jax.random.fold_in(key, z.argmax())
        return jax.random.uniform(key, z.shape) + jax.random.uniform(dependent_key, z.shape)

    transition, z = stage(add_noise, jnp.arange(3.0))
    assert list_primitives(transition).count("random_bits") == 1
    np.testing.assert_array_equal(jax.jit(lambda z: transition(z))(-z), add_noise(-z))


@pytest.mark.parametrize(
    "function",
    [
        lambda z, x: jnp.where(z > jnp.sqrt(x), x, 0),
        lambda z, x: lax.stop_gradient(z * jnp.sqrt(x)) + x,
        lambda z, x: jnp.sign(z - jnp.sqrt(x)) * x,
    ],
)
def test_hoisted_value_without_a_derivative_does_not_make_the_gradient_nan(function):
    z = jnp.ones(())
    transition, pull_back = jax.vjp(lambda x: stage(lambda z: function(z, x), z)[0], 0.0)
    assert pull_back(jax.grad(lambda transition: transition(z))(transition)) == (1.0,)


def test_jacobians_include_only_the_linear_equations():
    K, u = problem()
    transition, z = stage(lambda z: jnp.tanh(z @ K + u), u)
    slope = 1 - np.tanh(u @ K + u) ** 2
    jacobian, transpose = transition.jacobian(z), transition.jacobian_transpose(z)
    assert "tanh" not in list_primitives(jacobian) + list_primitives(transpose)
    assert_close(jacobian(u), slope * (u @ K))
    assert_close(transpose.with_offset(z)(u), z + (slope * u) @ K.T)
