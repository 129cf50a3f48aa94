"""Each family at the specification's size, and with ten times the input.

The specification gives the widths. Its one batch has 8 rows, which the small cases take. Graphs
have 128 nodes and images are 32 pixels wide. The two libraries' models have parts of the same form
and size, but weights of their own.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import silva_jax as sj
from benchmarks.parts import Affine, Network, their_cortex, their_heat_step
from silva_jax.experiments.models import model_builder
from silva_jax.experiments.protocols import protocol_files
from silva_jax.experiments.tasks.catalog import load_task


@dataclasses.dataclass
class Case:
    """One model and its inputs. The last inputs go by the names in `keywords`.

    Attributes:
        ours: From a key, and perhaps `config=`, to the model.
        theirs: From the `silva_networks` module and `config=` to its model, if it has one.
        tuned: Whether the models have a solver to tune.
    """

    ours: Callable[..., Any]
    inputs: Sequence[Any]
    theirs: Callable[..., Any] | None = None
    keywords: Sequence[str] = ()
    tuned: bool = True


def uniform(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


def rows(scale, *shape):
    return uniform(8 * scale, *shape)


def images(scale, *leading, side=32):
    return uniform(*leading, *[round(side * math.sqrt(scale))] * 2)


def graph(scale, features):
    nodes = 128 * scale
    return [uniform(nodes, features), np.random.default_rng(0).integers(nodes, size=(2, 4 * nodes))]


def namesakes(name, sizes, inputs, options=None, theirs=None, **case):
    """The class of one name in both libraries. `theirs` adds options for the reference."""

    def reference(library, **config):
        return getattr(library, name)(*sizes, **(options or {}) | (theirs or {}), **config)

    def ours(key, **config):
        return getattr(sj, name)(*sizes, **options or {}, **config, key=key)

    return Case(ours, inputs, reference, **case)


def on_graph(name, sizes, scale, **theirs):
    return namesakes(name, sizes, graph(scale, sizes[0]), theirs=theirs, keywords=["edge_index"])


def cortex(scale):
    return Case(
        lambda key, **config: sj.SILVACortexLayer(64, 64, state_network="mlp", **config, key=key),
        [rows(scale, 64)],
        their_cortex,
    )


def cortex_network(scale):
    return Case(
        lambda key, **o: sj.silva_cortex_network(64, [64, 64], state_network="mlp", **o, key=key),
        [rows(scale, 64)],
        lambda library, **o: library.SILVACortexNetwork([their_cortex(library, **o) for _ in "ab"]),
    )


def economy(scale):
    states = rows(scale, 2) * np.float32([2, 0.1]) + np.float32([4, 0])
    inputs = [states, 0.1 * rows(scale)]
    return namesakes("SILVADynamicEconomicEquilibrium", (2, 256), inputs, tuned=False)


def replaced(name, sizes, inputs, options, parts, **case):
    """Namesakes, with the reference's default `parts(key)` written out for our side."""

    def ours(key, **config):
        return getattr(sj, name)(*sizes, **options | parts(key), **config, key=key)

    return dataclasses.replace(namesakes(name, sizes, inputs, options, **case), ours=ours)


def inverse_imaging(scale):
    return replaced(
        "SILVAInverseImagingEquilibrium",
        (2,),
        [images(scale, 1, 2)],
        {"step_size": 0.5},
        lambda key: {"prior": Network(key, 2, 16, 2, residual=True)},
    )


def snapshot(scale):
    return replaced(
        "SILVASnapshotCompressiveEquilibrium",
        (8,),
        [images(scale, 1), images(scale, 8).round()],
        {"step_size": 0.8, "prior_scale": 0.05},
        lambda key: {"prior": Network(key, 1, 8, 1, dims=3)},
    )


def particles(scale, n=128, m=96):
    return replaced(
        "SILVAMagneticParticleEquilibrium",
        (n, m),
        [rows(scale, m), uniform(m, n) / n],
        {"mixing": 0.5},
        lambda key: {
            "regularizer": eqx.nn.MLP(n, n, 2 * n, 1, key=key),
            "learned_consistency": eqx.nn.MLP(2 * m, m, m, 0, final_activation=jnp.tanh, key=key),
        },
    )


def hyperspectral(scale):
    return replaced(
        "SILVASparseHyperspectralEquilibrium",
        (31, 96),
        [images(scale, 1, 31)],
        {"threshold": 0.02, "step_size": 0.1, "prior_scale": 0.03},
        lambda key: {"prior": Network(key, 31, 31, 31, residual=True)},
    )


def diffusion(scale):
    x, mask, noise = images(scale, 3, 1, 3)
    return replaced(
        "SILVADiffusionRestorationEquilibrium",
        (3, 20),
        [x, mask.round(), noise],
        {},
        lambda key: {"denoiser": Network(key, 3, 16, 3, residual=True)},
        keywords=["mask", "initial_noise"],
    )


def matting(scale):
    return replaced(
        "SILVAImageMattingEquilibrium",
        (3, 64),
        [images(scale, 1, 3), np.round(2 * images(scale, 1, 1)) / 2],
        {"contraction": 0.5},
        lambda key: {"encoder": Network(key, 4, 64, 64), "refiner": Network(key, 65, 64, 1)},
    )


def flow(scale):
    def parts(key):
        return {
            "encoder": Network(key, 1, 8, 8),
            "update": Network(key, 35, 32, 32, 2),
            "levels": 1,
        }

    return replaced("SILVADEQFlow", (), list(images(scale, 2, 1, 1, side=16)), {}, parts)


def vision(scale):
    return replaced(
        "SILVAMultiscaleClassifier",
        (3, (16, 32), 10),
        [images(scale, 1, 3)],
        {},
        lambda key: {"injection_mode": "highest"},
    )


def time_steps(scale):
    options = {"dt": 0.1, "theta": 0.5, "steps": 10}

    def ours(key, **config):
        terms = {"known_dynamics": sj.Diffusion(1.0, 1.0), "learned_dynamics": sj.Reaction(key=key)}
        return sj.SILVAImplicitSpatiotemporalEquilibrium(**terms, **options, **config)

    return Case(ours, [rows(scale, 1, 64)], functools.partial(their_heat_step, **options))


def joint(scale, seen=16, state=32, latent=8):
    return replaced(
        "SILVAJointInferenceEquilibrium",
        (seen, state, latent, 10),
        [rows(scale, seen)],
        {},
        lambda key: {
            "representation_transition": Affine(key, (state, latent, seen), state, False),
            "input_update": Affine(key, (state, seen), latent, True),
        },
    )


def on_rows(name, sizes, **options):
    return lambda scale: namesakes(name, sizes, [rows(scale, sizes[0])], options)


def default_parts(name, sizes, inputs):
    return Case(lambda key: getattr(sj, name)(*sizes, key=key), inputs)


def from_smoke_tier(family, scale):
    """For a family with no case of its own: its smoke tier's model, on that tier's examples."""
    protocol = sj.silva_family_experiment_protocol(family)
    _, task = load_task(protocol.task, protocol.smoke)
    build = model_builder(protocol.model, protocol.smoke.model_options, task)
    examples = task.splits(0).train
    chosen = examples.indices[np.arange(8 * scale) % len(examples.indices)]
    return Case(build, jax.device_get(examples.take(chosen).inputs))


CASES: dict[str, Callable[[int], Case]] = {
    **{family: functools.partial(from_smoke_tier, family) for family in protocol_files()},
    "silva_layer": lambda scale: on_graph(
        "SILVALayer", (8, 32), scale, local="graph", global_term="mean", normalize=False
    ),
    "silva_graph": lambda scale: on_graph(
        "SILVAGraphNetwork", (8, [64, 64], 5), scale, normalize=False
    ),
    "silva_graph_preset": lambda scale: dataclasses.replace(
        on_graph("SILVAGraphPresetNetwork", (8, 64, 5), scale), tuned=False
    ),
    "message_passing_deq": lambda scale: on_graph(
        "silva_message_passing_reduction_layer", (8, 64), scale, normalize=False
    ),
    "compact_deq": on_rows("SILVAFixedPointBlock", (64, 64)),
    "mdeq": on_rows("SILVAMultiscaleDEQBlock", (64, 32, 32)),
    "silva_cortex": cortex,
    "silva_cortex_network": cortex_network,
    "silva_lipschitz_mdeq": on_rows(
        "SILVALipschitzMultiscaleEquilibrium", (128, (256, 128, 64, 32), 10)
    ),
    "silva_subhomogeneous_equilibrium": on_rows(
        "SILVASubhomogeneousEquilibrium", (784, 512, 10), norm_p=math.inf
    ),
    "silva_lipschitz_robust_equilibrium": on_rows(
        "SILVALipschitzRobustEquilibrium",
        (3072, 1024, 10),
        parameterization="sandwich",
        recurrent_bound=0.75,
    ),
    "silva_serialized_smoothing_equilibrium": on_rows(
        "SILVASerializedSmoothingEquilibrium", (784, 512, 10)
    ),
    "silva_certified_equilibrium": on_rows("SILVACertifiedEquilibrium", (784, 256, 10)),
    "silva_bayesian_deq": on_rows("SILVABayesianDEQ", (784, 256, 10)),
    "silva_recurrent_equilibrium_network": lambda scale: namesakes(
        "SILVARecurrentEquilibriumNetwork", (4, 64, 96, 2), [uniform(8, 20 * scale, 4)]
    ),
    "silva_dynamic_economic_equilibrium": economy,
    "silva_inverse_imaging_equilibrium": inverse_imaging,
    "silva_snapshot_compressive_equilibrium": snapshot,
    "silva_magnetic_particle_equilibrium": particles,
    "silva_sparse_hyperspectral_equilibrium": hyperspectral,
    "silva_diffusion_restoration_equilibrium": diffusion,
    "silva_image_matting_equilibrium": matting,
    "silva_deq_flow": flow,
    "multiscale_vision_deq": vision,
    "silva_algorithmic_reasoner": lambda scale: on_graph(
        "SILVAAlgorithmicReasoner", (4, 128, 2), scale
    ),
    "silva_hamiltonian_equilibrium": lambda scale: namesakes(
        "SILVAHamiltonianEquilibrium", (16,), [rows(scale, 9, 16), rows(scale, 9, 3)]
    ),
    "silva_fno_deq": lambda scale: namesakes("SILVAFNODEQ", (1, 16, 1), [images(scale, 2, 1)]),
    "silva_implicit_spatiotemporal": time_steps,
    "silva_joint_inference_equilibrium": joint,
}

# Where the case above has the reference's parts, the same family with our own.
CASES |= {
    f"{family}, default parts": lambda scale, family=family, model=model: default_parts(
        *model, CASES[family](scale).inputs
    )
    for family, model in {
        "silva_inverse_imaging_equilibrium": ("SILVAInverseImagingEquilibrium", (2,)),
        "silva_snapshot_compressive_equilibrium": ("SILVASnapshotCompressiveEquilibrium", (8,)),
        "silva_magnetic_particle_equilibrium": ("SILVAMagneticParticleEquilibrium", (128, 96)),
        "silva_sparse_hyperspectral_equilibrium": ("SILVASparseHyperspectralEquilibrium", (31, 96)),
        "silva_image_matting_equilibrium": ("SILVAImageMattingEquilibrium", ()),
        "silva_deq_flow": ("SILVADEQFlow", ()),
        "multiscale_vision_deq": ("SILVAMultiscaleClassifier", (3, (16, 32), 10)),
        "silva_joint_inference_equilibrium": ("SILVAJointInferenceEquilibrium", (16, 32, 8, 10)),
    }.items()
}
