"""Early Anderson steps and compaction, which the real cost model keeps for large transitions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec as P

import silva_jax as sj
from silva_jax.solvers import planning
from silva_jax.solvers.staging import mixed_precision, platforms
from tests.conftest import release_executables
from tests.oracles import assert_close, exact, problem, tanh_map
from tests.solvers.differential import oracle
from tests.solvers.differential.comparison import compare_with_reference
from tests.solvers.differential.problems import generate_batch

COST_MODELS = {
    "early": planning.CostModel(0, 0, 1e30, 1e30),
    "chunks": planning.CostModel(0, 0, 1, 1),
    "slow_samples": planning.CostModel(60, 0, 1, 1),
}
CONFIG = sj.SolverConfig(anderson_batch_dims=1, on_failure="ignore")
SLOW_INDICES = [3, 17, 28]


@pytest.fixture
def set_cost_model(monkeypatch):
    def set_cost_model(name):
        release_executables()
        monkeypatch.setattr(planning, "get_cost_model", lambda: COST_MODELS[name])

    yield set_cost_model
    release_executables()


def make_uneven_batch():
    """Most samples saturate tanh. The others keep two eigenvalues near 1, among complex ones."""
    weights, inputs = problem(width=48, batch=29, norm=0.5, scale=3)
    weights[:2], weights[:, :2] = 0, 0
    weights[:2, :2] = [[0.9, 0.2], [-0.2, 0.9]]
    inputs[SLOW_INDICES] *= 0.005
    return weights, inputs


def solve_with_gradients(weights, inputs, transition=tanh_map, config=CONFIG):
    def compute_loss(weights, inputs, probe):
        z0 = jnp.zeros_like(inputs)
        result = sj.solve_equilibrium(transition, weights, z0, inputs, config, probe=probe)
        return jnp.sin(result.z).sum(), result

    arguments = weights, inputs, sj.BackwardProbe()
    (*gradients, probe), result = jax.grad(compute_loss, (0, 1, 2), has_aux=True)(*arguments)
    return result, tuple(gradients), probe


def compute_expected(weights, inputs):
    z = np.zeros_like(inputs)
    for _ in range(100):
        z = np.tanh(z @ weights + inputs)
    return exact(weights, inputs, z)


@pytest.mark.parametrize(("name", "seed"), [("tanh_network", 3), ("mixture_em", 7)])
def test_early_anderson_steps_return_the_limit_of_picard_iteration(name, seed, set_cost_model):
    """With these seeds, some maps change root unless the steps before a saddle are undone."""
    set_cost_model("early")
    batch = generate_batch(name, seed)
    comparison = compare_with_reference(batch, oracle.compute_reference(batch), "float32")
    assert {name for name, mask in comparison.violations.items() if mask.any()} == set()


@pytest.mark.parametrize(
    ("name", "max_evaluations"), [("early", 45), ("chunks", 25), ("slow_samples", 25)]
)
def test_acceleration_saves_evaluations_and_keeps_each_samples_root(
    name, max_evaluations, set_cost_model
):
    set_cost_model(name)
    weights, inputs = make_uneven_batch()
    solve = jax.jit(solve_with_gradients)
    result, gradients, probe = solve(weights, inputs)
    root, expected_gradients = compute_expected(weights, inputs)
    assert result.converged.all() and probe.converged
    assert_close(list(result.z), list(root), 2e-5)
    assert_close(gradients, expected_gradients, 1e-4)
    # Picard iteration needs over 100 for the slow samples.
    assert max(result.evaluations, probe.evaluations) <= max_evaluations

    inputs[0, 0] = np.nan
    result, _, _ = solve(weights, inputs)
    assert result.status.tolist() == [sj.Status.NONFINITE] + 28 * [sj.Status.CONVERGED]
    assert_close(list(result.z[1:]), list(root[1:]), 2e-5)


def test_coupled_samples_are_not_compacted(set_cost_model):
    set_cost_model("chunks")
    weights, inputs = make_uneven_batch()

    def transition(weights, z, inputs, xp=jnp):
        return xp.tanh(z @ weights + inputs + 0.01 * xp.roll(z, 1, 0))

    expected = np.zeros(inputs.shape)
    for _ in range(500):
        expected = transition(weights, expected, inputs, np)
    result = sj.solve_equilibrium(transition, weights, np.zeros_like(inputs), inputs, CONFIG)
    assert_close(result.z, expected, 2e-5)


def test_compaction_of_a_pytree_keeps_the_step_limit_under_vmap_and_shard_map(set_cost_model):
    set_cost_model("chunks")
    weights, inputs = make_uneven_batch()

    def transition(weights, z, inputs):
        value = tanh_map(weights, jnp.concatenate([z[0], z[1] / 1e4], 1), inputs)
        return value[:, :8], 1e4 * value[:, 8:]

    def solve(inputs, step_limit):
        z0 = jnp.zeros_like(inputs[:, :8]), jnp.zeros_like(inputs[:, 8:])
        result = sj.solve_equilibrium(
            transition, weights, z0, inputs, CONFIG, step_limit=step_limit
        )
        return jnp.concatenate([result.z[0], result.z[1] / 1e4], 1), result.iterations

    mesh = jax.make_mesh((1,), ("x",), (AxisType.Auto,))
    mapped = jax.shard_map(jax.vmap(solve), mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    z, iterations = jax.jit(mapped)(np.stack([inputs, -inputs]), np.array([9, 500], "int32"))
    assert iterations[0].max() == 9
    assert_close(list(z[1]), list(-compute_expected(weights, inputs)[0]), 2e-5)


@pytest.mark.parametrize(("name", "platform"), [("early", "tpu"), ("chunks", "gpu")])
def test_bfloat16_anderson_steps_reach_full_accuracy(name, platform, set_cost_model, monkeypatch):
    set_cost_model(name)
    monkeypatch.setattr(platforms, "detect_platform", lambda: platforms.Platform(platform, True))
    monkeypatch.setattr(mixed_precision, "MIN_ACCELERATOR_MULTIPLICATIONS", 0)
    monkeypatch.setattr(mixed_precision, "_MIN_MULTIPLICATIONS_PER_ELEMENT", 0)
    weights, inputs = make_uneven_batch()
    solve = jax.jit(solve_with_gradients)
    lowered = solve.trace(weights, inputs).lower(
        lowering_platforms=({"gpu": "cuda"}.get(platform, platform),)
    )
    assert "xbf16>) ->" in lowered.as_text()

    result, gradients, probe = solve(weights, inputs)
    assert result.converged.all() and probe.converged and result.evaluations < 60
    assert_close((result.z, gradients), compute_expected(weights, inputs), 5e-5)
    z = np.float64(result.z)
    residual = np.linalg.norm(np.tanh(z @ weights + inputs) - z, axis=1) / np.linalg.norm(z, axis=1)
    np.testing.assert_allclose(result.residual, residual, atol=3e-7)


@pytest.mark.parametrize(
    ("shape", "batch_dims", "expected"),
    [
        ((32, 64), 1, None),
        ((256, 256), 0, None),
        ((256, 256), 1, (True, 32)),
        ((64, 2048), 0, (False, None)),
    ],
)
def test_plan_follows_the_cost_of_an_evaluation(shape, batch_dims, expected, monkeypatch):
    plans, plan_acceleration = [], planning.plan_acceleration

    def record_plan(problem):
        plans.append(plan_acceleration(problem).acceleration)
        return problem

    monkeypatch.setattr("os.cpu_count", lambda: 2)
    monkeypatch.setattr(platforms, "detect_platform", lambda: platforms.Platform("cpu"))
    monkeypatch.setattr("silva_jax.solvers.iteration.plan_acceleration", record_plan)
    config = sj.SolverConfig(anderson_batch_dims=batch_dims)
    arrays = (jax.ShapeDtypeStruct(x, "float32") for x in ((shape[1],) * 2, shape))
    jax.eval_shape(lambda K, u: sj.solve_equilibrium(tanh_map, K, u, u, config), *arrays)
    (plan,) = plans
    size = plan and plan.compaction and plan.compaction.chunk_size
    assert (plan and (plan.waits_for_majority, size)) == expected
