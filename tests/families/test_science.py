"""Algorithms, molecules, PDEs and joint inference."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from scipy.sparse import csgraph
from scipy.spatial.transform import Rotation

import silva_jax as sj
from silva_jax.data.molecules import scf_cycles
from tests.oracles import assert_close, dense_matrix, shaken

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
LENGTHS = np.float32(RANDOM.uniform(0.1, 1, (12, 12)) * (RANDOM.random((12, 12)) < 0.2))
LENGTHS[:, 11] = 0  # A node that nothing reaches.
EDGES, SOURCE = np.stack(np.nonzero(LENGTHS)), np.eye(12, 1, dtype="f4")


def test_a_hand_set_max_reasoner_is_dijkstra():
    model = sj.SILVAAlgorithmicReasoner(1, 1, 1, aggregation="max", edge_dim=1, key=KEY)
    weights = [[20.0]], [0.0], [[0.0], [30.0]], [[1.0], [-0.01]]
    model = eqx.tree_at(
        lambda m: jax.tree.leaves((m.encoder, m.processor)), model, list(map(jnp.array, weights))
    )
    left = model(SOURCE, EDGES, LENGTHS[tuple(EDGES)], return_result=True).state[:, 0]
    assert_close(left, np.maximum(20 - csgraph.dijkstra(LENGTHS, indices=0), 0))


@pytest.mark.parametrize("aggregation", ["mean", "max"])
def test_a_reasoner_has_one_root_and_follows_permutations_and_batches(aggregation):
    model = sj.SILVAAlgorithmicReasoner(1, 4, 2, aggregation=aggregation, edge_dim=1, key=KEY)
    model, order = shaken(model, 2.0), RANDOM.permutation(12)
    lengths, counts = LENGTHS[tuple(EDGES)][:, None], np.array([[12], [EDGES.shape[1]]])
    graph = jraph.GraphsTuple(SOURCE, lengths, *EDGES[::-1], None, *counts)
    moved = np.argsort(order)[EDGES]
    twin = graph._replace(nodes=SOURCE[order], senders=moved[0], receivers=moved[1])
    start = np.float32(RANDOM.random((24, 4)))
    both = model(jraph.batch_np([graph, twin]), z0=start)
    assert_close((both[:12], both[12:]), (model(graph), model(graph)[order]))


def test_the_mean_form_with_a_processor_is_the_specifications_equation():
    model = sj.SILVAAlgorithmicReasoner(1, 2, 2, processor=lambda x: x[:2] - x[2:] / 2, key=KEY)
    h, incoming = model(SOURCE, EDGES, return_result=True).state, (LENGTHS > 0).T
    degrees = incoming.sum(1, keepdims=True)
    mean = (incoming @ h - degrees * h / 2) / np.maximum(degrees, 1)
    assert_close(h, np.tanh(model.encoder(SOURCE) + mean / 2))


@pytest.mark.parametrize("name", ["bfs", "bellman_ford", "mst_prim"])
def test_generated_pointers_are_right_and_the_evaluator_counts_them(name):
    data = sj.make_algorithm_runs(name, (6, 1, 1), (9, 9, 9), seed=0)
    for item in data.train:
        lengths, parents = item.get("A", 1.0 * item["edges"]), item["pi"].argmax(1)
        source, tree = item["s"].argmax(), np.eye(9)[parents] * lengths
        along, best = (csgraph.floyd_warshall(x, False)[source] for x in (tree, lengths))
        if name == "mst_prim":
            reached = np.ix_(*[np.isfinite(best)] * 2)
            assert tree.sum() == pytest.approx(
                csgraph.minimum_spanning_tree(lengths[reached]).sum()
            )
        else:
            np.testing.assert_allclose(along, best)
    target = sj.AlgorithmExamples(data.train, data.spec).target
    (metric,) = sj.algorithm_objective(data.spec).metrics
    assert np.all(metric.function({"pi": np.abs(target["pi"]).ravel()}, target) == 1)
    assert metric.function({"pi": -target["pi"].ravel()}, target).mean() < 0.5


def turned_and_reordered(molecule, rotation, order):
    """The molecule after both, and the matrix that does the same to its orbitals."""
    numbers = molecule["numbers"]
    orbitals = np.split(np.arange(len(molecule["overlap"])), np.cumsum(np.where(numbers > 2, 5, 1)))
    D = np.asarray(sj.orbital_rotation(numbers, rotation))[
        np.concatenate([orbitals[i] for i in order])
    ]
    positions = molecule["positions"][order] @ rotation.T + 3
    return {
        "numbers": numbers[order],
        "positions": positions,
        "overlap": D @ molecule["overlap"] @ D.T,
    }, D


def test_the_orbital_hamiltonian_is_symmetric_equivariant_and_self_consistent():
    items = sj.make_molecules(seed=0).train
    water, ammonia = (next(x for x in items if len(x["numbers"]) == n) for n in (3, 4))
    model, run = (
        sj.SILVAOrbitalHamiltonian(8, 2, key=KEY),
        jax.jit(lambda m, *x: (m(*x), m.context(*x))),
    )
    for seed in range(4):
        rotation = (-1) ** seed * Rotation.random(random_state=seed).as_matrix()
        moved, D = turned_and_reordered(ammonia, rotation, RANDOM.permutation(4))
        batch = sj.stack_molecules([moved, ammonia, water])
        (turned, H, padded), context = run(shaken(model, 0.1, seed), *batch.values())
        assert_close((H, turned), (H.T, D @ H @ D.T))
        assert not padded[7].any() and padded[6].any()
    assert_close(padded[:7, :7], shaken(model, 0.1, 3)(*(water[name][None] for name in batch))[0])

    J = jax.jacfwd(lambda H: model.transition(H, context))(context.source)[1, :, :, 1]
    assert np.linalg.norm(J.reshape(64, 64), 2) < 0.4 and np.abs(J[7, 7, 6, 6]) > 0
    energies = sj.orbital_energies(padded, batch["overlap"][2])
    assert_close(energies[:7], scipy.linalg.eigvalsh(padded[:7, :7], water["overlap"]))
    assert energies[7] == np.inf


def test_the_invariant_hamiltonian_solves_its_equation_in_any_frame():
    features, positions = np.float32(RANDOM.normal(size=(2, 4, 3)))
    model, order = shaken(sj.SILVAHamiltonianEquilibrium(3, key=KEY), 0.5), [2, 0, 1, 3]
    moved = Rotation.random(random_state=0).apply(positions)
    masks = np.arange(4) < np.array([[4], [3]])
    H, other = model(
        np.stack([features, features[order]]), np.stack([positions, moved[order]]), masks
    )
    gain = 0.4 * np.tanh(model.state_gain)
    assert_close(H, model.interaction(features, positions) + gain * np.tanh(H))
    assert_close(other, H[np.ix_(order, order)] * np.outer(masks[1], masks[1]))


def test_pyscfs_orbitals_turn_as_ours_do_and_are_cached(tmp_path, monkeypatch):
    pytest.importorskip("pyscf")
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path)
    water = {
        "numbers": np.array([1, 8, 1]),
        "positions": np.array([[0.96, 0, 0], [0, 0, 0], [-0.3, 0.9, 0]]),
    }
    rotation = Rotation.random(random_state=0).as_matrix()
    both = [water, water | {"positions": water["positions"] @ rotation.T}]
    (H, turned), D = (
        sj.hartree_fock_matrices(both)["hamiltonian"],
        sj.orbital_rotation([1, 8, 1], rotation),
    )
    assert_close(turned, D @ H @ D.T)
    assert scf_cycles(water, H) < scf_cycles(water)
    monkeypatch.setattr("silva_jax.data.molecules._matrices", pytest.fail)
    assert np.array_equal(sj.hartree_fock_matrices(both)["hamiltonian"][0], H)


@pytest.mark.parametrize("size", [(8, 7), (3, 4)])
def test_a_fourier_layer_is_the_fft_form_and_is_bounded(size):
    model = shaken(sj.silva_fno_deq(1, 2, 1, modes_height=2, modes_width=3, key=KEY), 9.0)
    (layer,), v = eqx.filter_jit(model.layers)(*size), np.float32(RANDOM.normal(size=(1, *size, 2)))
    R = np.asarray(layer.spectral[..., :2, :2] + 1j * layer.spectral[..., :2, 2:])
    kept = np.ix_([0], np.arange(len(R)) - len(R) // 2, np.arange(R.shape[1]))
    spectrum = np.fft.rfft2(v, axes=(1, 2))
    mapped = np.zeros_like(spectrum)
    mapped[kept] = np.einsum("bkli,klio->bklo", spectrum[kept], R)
    assert_close(layer(v), np.fft.irfft2(mapped, size, (1, 2)) + v @ layer.pointwise + layer.bias)
    assert np.linalg.norm(dense_matrix(layer._replace(bias=0), v.shape), 2) <= 0.9 + 1e-5


def test_a_linear_fno_gives_one_function_at_any_resolution_and_shift():
    model = shaken(sj.SILVAFNODEQ(1, 3, 2, modes_height=3, activation="identity", key=KEY), 1.0)
    y, x = np.indices((1, 1, 16, 16))[2:] * 2 * np.pi / 16
    field = np.sin(x - 2 * y) + np.cos(y + x)
    fine = model(np.concatenate([field, np.roll(field, 3, 3)]))
    assert_close(fine[1], np.roll(fine[0], 3, 2))
    assert_close(model(field[..., ::2, ::2]), fine[:1, :, ::2, ::2])


@pytest.mark.parametrize("boundary", ["periodic", "dirichlet", "neumann"])
def test_diffusion_is_inverted_exactly(boundary):
    term, u = sj.Diffusion(0.3, 0.1, 2, boundary), np.float32(RANDOM.random((2, 4, 5)))
    system = np.eye(40) - 0.7 * dense_matrix(term, u.shape)
    assert_close(
        jax.jit(term.resolve, static_argnums=1)(u, 0.7).ravel(), np.linalg.solve(system, u.ravel())
    )


@pytest.mark.parametrize(("theta", "order"), [(1.0, 1), (0.5, 2)])
def test_the_heat_equation_has_the_expected_order(theta, order):
    heat, start = (
        sj.Diffusion(1.0, 1 / 16, boundary="dirichlet"),
        np.sin(np.pi * np.arange(1, 16) / 16),
    )
    exact = start * np.exp(-0.1 * (32 * np.sin(np.pi / 32)) ** 2)

    def error(steps):
        options = {"known_dynamics": heat, "dt": 0.1 / steps, "theta": theta, "steps": steps}
        return np.abs(
            sj.SILVAImplicitSpatiotemporalEquilibrium(**options)(start[None])[0, -1] - exact
        ).max()

    assert np.log2(error(6) / error(12)) == pytest.approx(order, abs=0.1)


@pytest.mark.parametrize("projected", [False, True])
def test_steps_of_100_times_the_explicit_limit_are_stable_and_exact(projected):
    heat, start = sj.Diffusion(1.0, 1 / 40), np.float32(RANDOM.random(40))
    inside, source = (
        np.arange(40) % 39 > (0 if projected else -1),
        np.float32(RANDOM.random((1, 30, 40))),
    )
    model = sj.SILVAImplicitSpatiotemporalEquilibrium(
        known_dynamics=heat,
        learned_dynamics=lambda u, forcing: forcing,
        projector=(lambda u: jnp.where(inside, u, 1.0)) if projected else None,
        dt=100 * heat.explicit_limit,
    )
    system, u = np.eye(40) - model.dt * inside[:, None] * dense_matrix(heat, (40,)), start
    for forcing in source[0]:
        u = np.linalg.solve(system, np.where(inside, u + model.dt * forcing, 1))
    assert_close(model(start[None], source, steps=30, return_result=True).state[0], u)


@pytest.mark.parametrize("box", [None, 0.05])
def test_joint_inference_matches_nested_optimisation_with_far_fewer_evaluations(box):
    generator = sj.Generator(12, 4, 0.6, "identity", key=KEY)
    projection = box and (lambda u: jnp.clip(u, -box, box))
    options = {
        "representation_transition": generator,
        "projection": projection,
        "regularization": 0.05,
    }
    model = sj.SILVAJointInferenceEquilibrium(20, 12, 4, 20, **options, key=KEY)
    y, seen = np.float32(np.random.default_rng(0).normal(size=20)), np.arange(20) % 4 > 0
    result = model(y[None], seen[None], return_result=True)
    W, (U, c), (Q, b) = jax.tree.map(
        np.float64,
        (generator.weight(), *map(jax.tree.leaves, (generator.injection, model.decoder))),
    )
    roots, steps = {"z": np.zeros(12), "m": np.zeros(12)}, {"z": 0, "m": 0}

    def settle(name, matrix, source):
        """Warm-started, and to the joint solve's tolerance."""
        while True:
            old, roots[name], steps[name] = (
                roots[name],
                matrix @ roots[name] + source,
                steps[name] + 1,
            )
            if np.linalg.norm(roots[name] - old) <= 1e-5 * np.linalg.norm(old):
                return roots[name]

    def loss(u):
        misfit = seen * (Q @ settle("z", W, U @ u + c) + b - y)
        return (misfit @ misfit + 0.05 * u @ u) / 2, settle("m", W.T, misfit @ Q) @ U + 0.05 * u

    bounds = box and [(-box, box)] * 4
    nested = scipy.optimize.minimize(loss, np.zeros(4), jac=True, method="L-BFGS-B", bounds=bounds)
    assert_close(result.optimized_input[0], nested.x, 1e-2)
    assert box or 3 * result.solver_result.evaluations <= steps["z"]
