"""Load silva-networks' weights into the same equation here, and compare.

    python -m benchmarks.parity

Each figure is the largest absolute difference, in float64: of one step, of the output, and of the
gradients with respect to the input and the weights, through the root.
"""

import dataclasses
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import silva_networks as theirs
import torch
from silva_networks.layers import make_global_operator, make_local_operator

import silva_jax as sj
from silva_jax.nn.point import ARCHITECTURES

jax.config.update("jax_enable_x64", True)
torch.set_default_dtype(torch.float64)
KEY, RANDOM = jax.random.key(0), np.random.default_rng(0)
GRAPH = {"edge_index": RANDOM.integers(6, size=(2, 30)) + 6 * (np.arange(30) % 2)}
GRAPH["batch"] = np.arange(12) // 6
# Unrolled to convergence, which is the reference's own exact gradient.
SOLVER = theirs.SolverConfig(max_iter=400, tol=1e-13, alpha=0.7)
CONFIG = sj.SolverConfig(solver="picard", alpha=0.7, tol=1e-12)
FREE = {"contraction": None, "config": CONFIG, "key": KEY}


def layer(
    local="none", global_term="none", self_term="none", normalize=False, structure=GRAPH, steps=None
):
    solver, options = SOLVER, FREE
    if steps:
        solver = theirs.SolverConfig(max_iter=steps, tol=1e-13, alpha=0.7)
        budget = dataclasses.replace(CONFIG, max_iter=steps, backward_mode="unrolled")
        options = FREE | {"config": budget}
    chooses = {"gat", "topk", "channel_knn", "simple", "channel_attention"}
    chooses |= {"multi_head_channel_attention"}
    kwargs = [{"dynamic": True} if name in chooses else None for name in (local, global_term)]
    branches = {"self_term": self_term, "normalize": normalize}
    reference = theirs.SILVALayer(
        5,
        8,
        make_local_operator(local, 8),
        make_global_operator(global_term, 8),
        config=solver,
        **branches,
    )
    branches |= {"local": local, "global_term": global_term}
    ours = sj.SILVALayer(
        5, 8, **branches, local_kwargs=kwargs[0], global_kwargs=kwargs[1], **options
    )
    return reference, ours, (12, 5), structure, list


def preset(**options):
    reference = theirs.SILVAGraphPresetNetwork(5, 8, 3, **options)
    return reference, sj.SILVAGraphPresetNetwork(5, 8, 3, **options, key=KEY), (12, 5), GRAPH, list


def block():
    ours = sj.SILVAFixedPointBlock(5, 8, spectral_scale=None, config=CONFIG, key=KEY)
    reference = theirs.SILVAFixedPointBlock(5, 8, config=SOLVER)
    return reference, ours, (4, 5), {}, lambda w: [w[1], w[0] + w[2], w[3]]


def multiscale():
    def convert(w):
        couplings = jnp.block([[w[4], w[5]], [w[7], w[6]]])
        return [jnp.vstack([w[0], w[2]]), jnp.hstack([w[1], w[3]]), couplings]

    ours = sj.SILVAMultiscaleDEQBlock(5, 3, 4, spectral_scale=None, config=CONFIG, key=KEY)
    return theirs.SILVAMultiscaleDEQBlock(5, 3, 4, config=SOLVER), ours, (4, 5), {}, convert


def cortex(name):
    rank, options = ARCHITECTURES[name][1], {"tokens": 5} if name == "mlp_mixer" else {}
    inner = theirs.silva_point_architecture(
        name, **{"channels" if rank == 3 else "dim": 4}, **options
    )
    start = {"normalize": False, "initializer": "stimulus"}
    reference = theirs.SILVACortexLayer(
        input_encoder=torch.nn.Identity(), state_network=inner, config=SOLVER, **start
    )
    inner = sj.silva_point_architecture(name, 4, **options, key=KEY)
    ours = sj.SILVACortexLayer(input_encoder="identity", state_network=inner, **start, **FREE)
    convert = {
        "transformer": lambda w: [w[i] for i in (8, 9, 0, 1, 2, 3, 10, 11, 4, 5, 6, 7)],
        "unet": lambda w: [*w[:18], w[18].swapaxes(0, 1)[..., ::-1, ::-1], *w[19:]],
        "fourier_operator": lambda w: [jnp.stack(w[:2]), *w[2:]],
    }
    return reference, ours, [(3, 4), (3, 5, 4), (2, 4, 7, 6)][rank - 1], {}, convert.get(name, list)


CASES = {
    "graph + mean + linear, LayerNorm": lambda: layer("graph", "mean", "linear", normalize=True),
    "gat + gated mean": lambda: layer("gat", "simple"),
    # The reference's top-k mixes the graphs of a batch, so this case has one graph.
    "local topk": lambda: layer("topk", structure={}),
    # Following the state, it cycles on both sides. At a zero start all channels would tie.
    "channel_knn, 10 steps": lambda: layer(
        "channel_knn", structure={"z0": RANDOM.normal(size=(12, 8))}, steps=10
    ),
    **{
        f"global {name}": lambda name=name: layer(global_term=name)
        for name in ("topk", "channel_attention", "multi_head_channel_attention", "static_channel")
    },
    "preset": preset,
    "preset, mean x 2 + topk": lambda: preset(
        graph_mode="mean", local_depth=2, attention_mode="topk"
    ),
    "fixed-point block": block,
    "multiscale block": multiscale,
    **{f"cortex, {name}": lambda name=name: cortex(name) for name in ARCHITECTURES},
}


def their_step(reference, z, x, structure):
    if isinstance(reference, theirs.SILVAGraphPresetNetwork):
        reference = reference.layers[0]
    if isinstance(reference, theirs.SILVAFixedPointBlock | theirs.SILVAMultiscaleDEQBlock):
        return reference.transition(z, x)
    return reference.f(z, x, **{name: value for name, value in structure.items() if name != "z0"})


def compare(reference, ours, shape, structure, convert) -> list[float]:
    arrays, rest = eqx.partition(ours, eqx.is_inexact_array)
    leaves, tree = jax.tree.flatten(arrays)
    x = RANDOM.normal(size=shape)
    tensors = {name: torch.tensor(value) for name, value in structure.items()}
    tensor = torch.tensor(x, requires_grad=True)
    output = reference(tensor, **tensors)
    output.sin().sum().backward()

    def loss(x, weights):
        loaded = (w.reshape(old.shape) for w, old in zip(convert(weights), leaves, strict=True))
        with sj.record_solves() as solves:
            output = eqx.combine(tree.unflatten(loaded), rest)(x, **structure)
        z = jax.random.normal(KEY, solves[0].result.z.shape)
        return jnp.sin(output).sum(), (z, solves[0].transition(z), output)

    weights = [jnp.asarray(p.detach().numpy()) for p in reference.parameters()]
    (dx, dw), (z, step, ours) = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(x, weights)
    expected_step = their_step(reference, torch.tensor(np.array(z)), tensor, tensors)
    pairs = [[(step, expected_step)], [(ours, output)], [(dx, tensor.grad)]]
    pairs.append([(g, p.grad) for g, p in zip(dw, reference.parameters(), strict=True)])
    return [max(np.abs(a - b.detach().numpy()).max() for a, b in group) for group in pairs]


if __name__ == "__main__":
    warnings.simplefilter("ignore", sj.ConvergenceWarning)  # The preset's budget.
    print(
        "| Model | Step | Output | Input gradient | Weight gradient |", "|---" * 5 + "|", sep="\n"
    )
    for name, case in CASES.items():
        torch.manual_seed(0)
        print(f"| {name} |", *(f"{error:.0e} |" for error in compare(*case())), flush=True)
