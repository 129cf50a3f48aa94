import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import silva_jax as sj
from silva_jax.experiments import devices
from silva_jax.experiments.report import LADDER
from tests.experiments.toys import CONFIG, Toy, flat, spirals, transition
from tests.oracles import PICARD_CONFIG, assert_close, problem, tanh_map

KEY = jax.random.key(0)
RECEIPT = dict.fromkeys(("source", "revision", "split", "license", "checksum"), "known")
ALL_CHECKS = {name: True for names in LADDER.values() for name in names}
TOP = "source-scale-reproduced"


def outcome(seed, **changes):
    sound = {"metrics": {"score": seed**2}, "converged": True, "residual": 1e-6}
    return sound | {"backward_residual": 1e-6} | changes


def evidence(run=outcome, seeds=(0, 1, 2, 3), **changes):
    options = {"evidence_level": TOP, "configuration": {"width": 8}, "data_receipt": RECEIPT}
    options |= {"checks": ALL_CHECKS, "checkpoints": "archive"}
    return sj.run_silva_evidence("own", "data", run, seeds, **options | changes)


def test_statistics_and_strict_json(tmp_path):
    report = evidence()
    score = report.metrics["score"]
    assert (score.values, score.mean) == ((0, 1, 4, 9), 3.5)
    assert score.std == pytest.approx(np.std([0, 1, 4, 9], ddof=1))
    # All 256 resamples, of which the bootstrap draws 1000.
    means = np.stack(np.meshgrid(*[score.values] * 4)).mean(0)
    np.testing.assert_allclose(score.interval, np.percentile(means, [2.5, 97.5]), atol=0.8)
    assert score == evidence().metrics["score"] and report.validate() == ()
    report.write_json(tmp_path / "new/report.json")
    assert sj.SILVAEvidenceReport.read_json(tmp_path / "new/report.json") == report


def test_failed_seeds_stay_in_the_record(tmp_path):
    def run(seed):
        if seed == 1:
            raise MemoryError("too big")
        bad = {2: {"metrics": {"score": np.float32("nan")}, "residual": np.inf}, 4: {"typo": 1}}
        return outcome(seed, **bad.get(seed, {}))

    report = evidence(run, range(5))
    assert report.metrics["score"].values == (0, None, None, 9, None)
    assert report.metrics["score"].mean == 4.5 and report.earned_level() == "unverified"
    failures = [trial.failure for trial in report.trials]
    assert "too big" in failures[1] and "not finite" in failures[2] and "typo" in failures[4]
    report.write_json(tmp_path / "report.json")
    json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("changes", "message", "earned"),
    [
        ({"evidence_level": "gold"}, "Unknown level", "unverified"),
        ({"run": lambda s: outcome(s, converged=s != 1)}, "Seed 1 does not show", "unverified"),
        ({"run": lambda s: outcome(s, backward_converged=False)}, "does not show", "unverified"),
        ({"checks": {}}, "shape check was not run", "unverified"),
        ({"run": lambda s: outcome(s, metrics={})}, "no metrics", "contract-verified"),
        ({"checks": ALL_CHECKS | {"gradient": False}}, "gradient check", "contract-verified"),
        ({"data_receipt": None}, "no data receipt", "compact-verified"),
        ({"data_receipt": RECEIPT | {"synthetic": True}}, "synthetic", "compact-verified"),
        ({"run": lambda s: outcome(s, checks={"reload": s < 3})}, "reload", "compact-verified"),
        ({"deviations": ["A subset."]}, "A subset", "subset-verified"),
        ({"data_receipt": RECEIPT | {"complete": False}}, "part of the data", "subset-verified"),
        ({"checkpoints": None}, "No checkpoints", "subset-verified"),
    ],
)
def test_the_ladder_is_enforced(changes, message, earned):
    report = evidence(**changes)
    assert message in " ".join(report.validate()) and report.earned_level() == earned


def test_nothing_promotes_a_claim_and_an_edited_record_fails():
    report = evidence(evidence_level="compact-verified")
    assert report.earned_level() == "compact-verified"
    for edit, message in [
        ({"trials": report.trials[1:]}, "one trial for each"),
        ({"metrics": {"score": sj.Summary.of([9.0] * 4)}}, "does not match the trials"),
        ({"configuration": {"width": 9}}, "fingerprint"),
    ]:
        assert message in " ".join(report.model_copy(update=edit).validate())


@pytest.mark.parametrize(
    "changes", [{"seeds": []}, {"seeds": [1, 1]}, {"data_receipt": {}}, {"chunk": 2}]
)
def test_bad_arguments_are_refused_before_any_work(changes):
    with pytest.raises(ValueError):
        evidence(pytest.fail, **changes)


@pytest.mark.parametrize(
    "options", [{}, {"chunk": 2}, {"parallel": sj.Parallel("seeds", "pmap", jax.devices("cpu"))}]
)
def test_a_jitted_function_runs_its_seeds_as_one_program(options):
    traces = []

    @jax.jit
    def run(seed):
        traces.append(seed)
        return outcome(seed, metrics={"score": jax.random.normal(jax.random.key(seed))})

    values = evidence(run, range(5), **options).metrics["score"].values
    assert_close(
        np.array(values), np.array([jax.random.normal(jax.random.key(s)) for s in range(5)])
    )
    assert len(traces) <= 2


def test_one_diverging_seed_of_a_jitted_function_fails_alone():
    @jax.jit
    def run(seed):
        config = sj.SolverConfig(solver="picard")
        result = sj.solve_equilibrium(lambda a, z, _: a * z + 1, 0.4 * seed, 0.0, None, config)
        return outcome(seed, metrics={"root": result.z})

    report = evidence(run)
    *roots, lost = report.metrics["root"].values
    assert roots == pytest.approx([1, 1 / 0.6, 5], 1e-3) and lost is None
    assert "did not converge" in report.trials[3].failure


def test_seeds_run_in_chunks_when_memory_asks():
    assert [devices.seeds_at_once(16, size) for size in (10, 2**60)] == [16, 1]


def build(key):
    """The model of seed 1 is NaN."""
    is_doomed = jnp.all(jax.random.key_data(key) == jax.random.key_data(sj.seed_keys(1)[0]))
    return jax.tree.map(lambda x: jnp.where(is_doomed, jnp.nan, x), Toy(key, dropout=0.1))


@pytest.mark.parametrize("parallel", [None, sj.Parallel("seeds", "jit", jax.devices("cpu")[:2])])
def test_each_trained_seed_matches_its_lone_run_despite_a_failed_one(parallel):
    fits, task = [], sj.TrainingTask(build, spirals(), CONFIG, progress=False)
    report = evidence(task, [0, 1, 2], checks=None, parallel=parallel, on_fit=fits.extend)
    assert [trial.converged for trial in report.trials] == [True, False, True]
    assert "non-finite" in report.trials[1].failure
    build_key, key = sj.seed_keys(2)
    alone = sj.fit_supervised(build(build_key), *spirals()[:2], CONFIG, key=key, progress=False)
    assert_close(flat(fits[2].model), flat(alone.model), 1e-4)
    scores = sj.evaluate(alone.model, spirals().test)
    assert report.trials[2].metrics["loss"] == pytest.approx(scores["loss"], 1e-4)


def test_a_users_own_family_earns_the_top_level(tmp_path):
    task = sj.TrainingTask(build, spirals(), CONFIG, checkpoint_dir=tmp_path, progress=False)
    report = evidence(task, [0, 2, 3], checks=None)
    assert report.validate() == ()
    trial = report.trials[1]
    assert min(trial.gradient_norm, trial.evaluations, trial.run_seconds) > 0
    assert trial.peak_memory_bytes > 1e5 and trial.backward_converged
    scores = sj.evaluate(sj.load_model(tmp_path, seed=2), spirals().test)
    assert scores["loss"] == pytest.approx(trial.metrics["loss"], 1e-4)


class Faulty(Toy):
    fault: str = eqx.field(static=True)

    def __init__(self, fault, **options):
        super().__init__(KEY, **options)
        self.fault = fault

    def __call__(self, x):
        def step(params, z, u):
            z = jax.lax.stop_gradient(z) if self.fault == "cut" else z
            return transition(params, z, u)[:, : 1 if self.fault == "shrinks" else None]

        u = jax.vmap(self.encoder)(jnp.ones_like(x) if self.fault == "deaf" else x)
        return sj.solve_equilibrium(step, self, 0 * u, u, self.config).z


@pytest.mark.parametrize(
    ("model", "options", "failed"),
    [
        (Faulty("none"), {"invariant": lambda z: abs(z) < 1}, set()),
        (
            Faulty("none"),
            {"invariant": lambda z: z > 0, "reference": jnp.sin},
            {"invariant", "reference"},
        ),
        (Faulty("shrinks"), {}, {"shape"}),
        (Faulty("cut"), {}, {"gradient"}),
        (Faulty("deaf"), {}, {"conditioning"}),
        (Faulty("none", max_iter=2), {}, {"residual", "reference", "gradient"}),
    ],
)
def test_each_family_check_catches_its_fault(model, options, failed):
    x = np.float32([[0.1, -0.4], [0.3, 0.2]])
    assert set(sj.check_silva_family(model, x, **options).problems) == failed


class Module(eqx.Module):
    K: jax.Array

    def __call__(self, z, u):
        return jnp.tanh(jnp.einsum("bi,ij->bj", z, self.K) + u)


@pytest.mark.parametrize(
    ("assembled", "problem_"),
    [
        (Module, None),
        (lambda K, z, u: tanh_map(K, jax.lax.stop_gradient(z), u), "input gradient differs"),
        (lambda K, z, u: tanh_map(jax.lax.stop_gradient(K), z, u), "parameter gradient differs"),
        (lambda K, z, u: tanh_map(1.001 * K, z, u), "root differs"),
        (lambda K, z, u: z + 1 + 0 * K.sum(), "assembled solve did not converge"),
    ],
)
def test_transitions_are_compared_through_the_equilibrium(assembled, problem_):
    K, u = problem()
    options = {"primitive_parameters": K, "solver_config": PICARD_CONFIG}
    options |= {} if assembled is Module else {"assembled_parameters": K}
    assembled = Module(K) if assembled is Module else assembled
    report = sj.compare_silva_transitions(tanh_map, assembled, 0 * u, u, **options)
    assert report.passed if problem_ is None else problem_ in " ".join(report.problems)
