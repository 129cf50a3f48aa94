import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

import silva_jax as sj
from silva_jax.solvers.staging import stage
from tests.oracles import assert_close
from tests.solvers.staging import programs
from tests.solvers.staging.programs import convolve, list_primitives, sample_normal

Z, KERNEL = sample_normal(2, 6, 4, 5), sample_normal(6, 6, 3, 3, scale=0.1)


@pytest.mark.parametrize(
    "activation",
    [jax.nn.relu, jax.nn.relu6, jax.nn.softplus, jax.nn.gelu, jax.nn.silu, jax.nn.leaky_relu],
)
def test_activation_needs_no_transposes_in_forward_or_backward_step(activation):
    layer = eqx.nn.Conv2d(6, 6, 3, padding=1, key=jax.random.key(0))
    transition, z = stage(jax.vmap(lambda x: layer(activation(layer(x)))), Z)
    transition, z, _ = transition.optimize_layout(z, 1)
    assert z.shape == (2, 4, 5, 6)
    with sj.disable_rewrites():
        assert "transpose" not in str(jax.make_jaxpr(lambda z: transition(z))(z))
    assert "transpose" not in list_primitives(transition.jacobian_transpose(z))


@jax.custom_jvp
def call_ramp_jvp(x):
    return programs.ramp_jvp(x)


call_ramp_jvp.defjvp(lambda primals, tangents: jax.jvp(programs.ramp_jvp, primals, tangents))


@pytest.mark.parametrize(
    "activation",
    [
        programs.ramp_jvp,
        programs.ramp_vjp,
        programs.nested_ramp_jvp,
        jax.vmap(jax.jit(call_ramp_jvp)),
    ],
    ids=["jvp", "vjp", "second_order", "nested"],
)
def test_order_dependent_rule_gives_the_same_first_and_second_derivatives(activation):
    def apply_layer(z):
        return activation(convolve(z, KERNEL))

    def compute_derivatives(function):
        gradient = jax.grad(lambda z: jnp.sin(function(z)).sum())
        return jax.jit(lambda z: (gradient(z), jax.grad(lambda z: jnp.vdot(gradient(z), Z))(z)))(Z)

    actual = compute_derivatives(lambda z: programs.apply_staged(apply_layer, z))
    assert_close(actual, compute_derivatives(apply_layer))


def test_custom_rule_receives_symbolic_zeros_and_integer_operands():
    @jax.custom_jvp
    def scale_input(x, count, limit):
        return jnp.minimum(x * count, limit)

    def apply_rule(primals, tangents):
        assert isinstance(tangents[2], jax.custom_derivatives.SymbolicZero)
        return scale_input(*primals), 2 * tangents[0] * primals[1]

    scale_input.defjvp(apply_rule, symbolic_zeros=True)

    def apply_layer(z):
        return scale_input(convolve(z, KERNEL), jnp.arange(Z.size).reshape(Z.shape), jnp.inf)

    actual = jax.jit(lambda z: programs.apply_staged_transpose(apply_layer, z))(Z)
    assert_close(actual, jax.vjp(apply_layer, Z)[1](Z)[0])


@pytest.mark.parametrize(("sample_axis_count", "shape"), [(1, (2, 4, 5, 6)), (2, Z.shape)])
def test_layout_keeps_sample_axes_other_leaves_and_offset(sample_axis_count, shape):
    def apply_layer(z):
        return convolve(z[0], KERNEL), z[0].sum((2, 3)) + z[1]

    z0 = Z, sample_normal(2, 6)
    transition = stage(apply_layer, z0)[0].with_offset(z0)
    transition, z, restore = transition.optimize_layout(z0, sample_axis_count)
    assert [leaf.shape for leaf in z] == [shape, (2, 6)]
    actual = jax.jit(lambda z: restore(transition(z)))(z)
    assert_close(actual, jax.tree.map(jnp.add, apply_layer(z0), z0))
