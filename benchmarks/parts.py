"""The parts that one library has by default, written out for the other."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp


class Network(eqx.Module):
    """Convolutions of size 3 between `widths`, as a user would write them."""

    layers: list
    residual: bool = eqx.field(static=True)

    def __init__(self, key, *widths, dims=2, residual=False):
        pairs = zip(itertools.pairwise(widths), jax.random.split(key, len(widths)), strict=False)
        self.layers = [eqx.nn.Conv(dims, *pair, 3, padding=1, key=key) for pair, key in pairs]
        self.residual = residual

    def __call__(self, image):
        x = self.layers[0](image)
        for layer in self.layers[1:]:
            x = layer(jax.nn.relu(x))
        return image + 0.1 * x if self.residual else x


class Affine(eqx.Module):
    """The reference's two joint parts, each linear in three vectors."""

    layers: list
    is_update: bool = eqx.field(static=True)

    def __init__(self, key, inputs, outputs, is_update):
        self.layers = [eqx.nn.Linear(n, outputs, key=jax.random.fold_in(key, n)) for n in inputs]
        self.is_update = is_update

    def __call__(self, first, second, y):
        if self.is_update:
            return (first + self.layers[1](y) - self.layers[0](second)) / 2
        return jnp.tanh(
            0.2 * self.layers[0](first) + 0.3 * self.layers[1](second) + self.layers[2](y)
        )


def their_cortex(library, **config):
    inner = library.silva_point_architecture("mlp", dim=64)
    return library.SILVACortexLayer(64, 64, state_network=inner, normalize=False, **config)


def their_heat_step(library, **options):
    import torch

    class Heat(torch.nn.Module):
        def forward(self, u, context):
            return u.roll(1, -1) + u.roll(-1, -1) - 2 * u

    class Reaction(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.outer = torch.nn.Linear(1, 16), torch.nn.Linear(16, 1)

        def forward(self, u, context):
            return self.outer(torch.tanh(self.inner(u[..., None])))[..., 0]

    return library.SILVAImplicitSpatiotemporalEquilibrium(
        known_dynamics=Heat(), learned_dynamics=Reaction(), **options
    )
