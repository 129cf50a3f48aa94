import jax
import jax.numpy as jnp
import pytest

import silva_jax as sj
from silva_jax.solvers.staging import call_with_rewrites
from tests.oracles import assert_close
from tests.solvers.staging.programs import apply_staged, apply_staged_transpose, make_program


def compute_value_and_gradients(apply, seed):
    program, arguments = make_program(seed)

    def compute_loss(weights, z, x):
        output = apply(lambda z: program(weights, z, x), z)
        return jnp.sin(output).sum(), output

    return jax.jit(jax.grad(compute_loss, (0, 1, 2), has_aux=True))(*arguments)


# The gradient of `apply_staged_transpose` contains second derivatives of the program.
@pytest.mark.parametrize(
    ("apply", "platform", "seed"),
    [
        *((apply_staged, "cpu", seed) for seed in range(10)),
        *((apply_staged_transpose, "cpu", seed) for seed in range(15, 20)),
        *((call_with_rewrites, "cpu", seed) for seed in range(20, 23)),
        (apply_staged, "gpu", 31),
        (apply_staged_transpose, "tpu", 32),
    ],
)
def test_rewrites_preserve_values_and_gradients(apply, platform, seed, set_platform):
    set_platform(platform)
    actual = compute_value_and_gradients(apply, seed)
    with sj.disable_rewrites():
        expected = compute_value_and_gradients(apply, seed)
    assert_close(actual, expected)
