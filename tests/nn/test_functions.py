"""Signature inspection of users' functions and modules."""

import functools
from typing import TYPE_CHECKING

import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import silva_jax as sj
from silva_jax.nn.functions import as_pytree, get_parameters, required_arguments, takes_key
from tests.oracles import assert_close

if TYPE_CHECKING:
    from jax import Array

KEY = jax.random.key(0)
DECORATORS = {
    "undecorated": lambda function: function,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "filter_jit": eqx.filter_jit,
    "filter_vmap": eqx.filter_vmap,
    "filter_checkpoint": eqx.filter_checkpoint,
    "nested": lambda function: eqx.filter_jit(eqx.filter_vmap(function)),
}


@pytest.mark.parametrize("decorate", DECORATORS.values(), ids=DECORATORS)
def test_parameters_are_read_through_decorators(decorate):
    def call(self, z, stimulus, scale=1):
        return scale * z + stimulus

    class Branch(eqx.Module):
        __call__ = apply = decorate(call)

    class PlainBranch:
        __call__ = decorate(call)

    class NNXBranch(nnx.Module):
        __call__ = decorate(call)

    for part in (
        Branch(),
        Branch().apply,
        decorate(Branch()),
        PlainBranch(),
        NNXBranch(),
        functools.partial(decorate(call), None),
        eqx.Partial(decorate(call), None),
        decorate(lambda z, stimulus, scale=1: z),
    ):
        part = as_pytree(part)
        assert list(get_parameters(part)) == ["z", "stimulus", "scale"]
        assert (required_arguments(part), takes_key(part)) == (2, False)


def test_key_is_passed_only_if_it_is_accepted_and_unbound():
    class Noise(eqx.Module):
        @eqx.filter_jit
        def __call__(self, z, *, key):
            return z + jax.random.normal(key, z.shape)

    assert takes_key(Noise()) and takes_key(lambda z, **keywords: z)
    assert not takes_key(eqx.Partial(Noise(), key=KEY))
    assert not takes_key(sj.FlaxModule(flax.linen.Dense(2), jnp.zeros(2), key=KEY))


def test_annotations_may_use_names_imported_under_type_checking():
    def branch(z: Array, key: Array) -> Array:
        return z

    assert list(get_parameters(branch)) == ["z", "key"]


def test_model_with_jitted_call_and_no_key_trains():
    class Scale(eqx.Module):
        weight: jax.Array

        @eqx.filter_jit
        def __call__(self, x):
            return self.weight * x

    x = np.linspace(-1, 1, 8, dtype=np.float32)[:, None]
    config = sj.TrainConfig(epochs=200, learning_rate=0.05)
    fit = sj.fit_supervised(Scale(jnp.ones(1)), (x, 2 * x), None, config, key=KEY, progress=False)
    assert_close(fit.model.weight, np.float32([2]), 1e-2)
