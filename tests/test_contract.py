"""What every family promises. A family joins this suite by having a protocol."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import silva_jax as sj
from silva_jax.cli import main
from silva_jax.experiments.models import model_builder
from silva_jax.experiments.protocols import protocol_files
from silva_jax.experiments.tasks.catalog import load_task
from tests.oracles import assert_close, count_compilations

FAMILIES = list(protocol_files())
# The preset takes a fixed number of steps and computes no root. It has its own tests.
ROOT_FAMILIES = [family for family in FAMILIES if family != "silva_graph_preset"]
DEFAULT_SMOKE_FAMILIES = {"mdeq", "silva_fno_deq", "silva_inverse_imaging_equilibrium"}
DEFAULT_PMAP_FAMILIES = {"compact_deq", "message_passing_deq", "silva_fno_deq"}
KEYS = jax.random.split(jax.random.key(0), 2)


def parametrize_families(families, default_families):
    """`pytest -m protocols` selects all `families`, and plain `pytest` only `default_families`."""
    protocols, slow = pytest.mark.protocols, pytest.mark.slow
    return [
        pytest.param(family, marks=[protocols] if family in default_families else [protocols, slow])
        for family in families
    ]


@functools.cache
def make_cases(family):
    """Two `(model, inputs)` pairs of the smoke tier, with different seeds and inputs."""
    protocol = sj.silva_family_experiment_protocol(family)
    _, task = load_task(protocol.task, protocol.smoke)
    build = model_builder(protocol.model, protocol.smoke.model_options, task)
    inputs = task.splits(0).train.sample()
    return (build(KEYS[0]), inputs), (build(KEYS[1]), scale_tree(inputs, 0.5))


# These three use NumPy, because an eager JAX operation compiles once per leaf shape.
def scale_tree(tree, factor):
    return jax.tree.map(lambda x: factor * np.asarray(x) if eqx.is_inexact_array(x) else x, tree)


def stack_trees(*trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def index_tree(tree, index):
    return jax.tree.map(lambda x: np.asarray(x)[index], tree)


def call_model(model, inputs):
    with sj.record_solves(quiet=True) as solves:
        return model(*inputs), [solve.result.status for solve in solves]


@pytest.mark.filterwarnings("ignore::silva_jax.ConvergenceWarning")
@pytest.mark.parametrize("family", parametrize_families(FAMILIES, DEFAULT_SMOKE_FAMILIES))
def test_its_smoke_tier_passes_every_check_and_reloads_without_its_code(family, tmp_path, capsys):
    """The checks include dense float64 roots and gradients, on the trained model."""
    assert main(["run", family, "--seeds", "0", "--work-dir", str(tmp_path)]) == 0
    report, printed = (
        sj.SILVAEvidenceReport.read_json(tmp_path / "result.json"),
        capsys.readouterr().out,
    )
    # The preset is a budget of steps, not a root, and its report has to say so.
    level = "unverified" if family == "silva_graph_preset" else "compact-verified"
    assert report.evidence_level == level and "misses" not in printed, printed
    (template, _), _ = make_cases(family)
    assert eqx.tree_equal(sj.load_model(tmp_path), sj.load_model(tmp_path, template))


@pytest.mark.parametrize("family", ROOT_FAMILIES)
def test_one_vmapped_program_serves_all_seeds_inputs_and_large_weights(family):
    first, second = make_cases(family)
    run = jax.jit(jax.vmap(call_model))
    outputs, statuses = run(*stack_trees(first, second))
    with count_compilations() as compilations:
        swapped_outputs, _ = run(*stack_trees(second, first))
    assert not compilations
    for index in (0, 1):
        assert_close(index_tree(swapped_outputs, 1 - index), index_tree(outputs, index))
    assert not any(map(np.any, statuses))

    per_device = stack_trees(*[stack_trees(first, second)] * 2)
    pmap_outputs, _ = jax.eval_shape(jax.pmap(run), *per_device)
    expected_shapes = [(2, *x.shape) for x in jax.tree.leaves(outputs)]
    assert [x.shape for x in jax.tree.leaves(pmap_outputs)] == expected_shapes

    model, inputs = first
    parts = jax.tree.leaves(model, lambda x: isinstance(x, sj.Equilibrium))
    if statuses and all(x.lipschitz_constant() for x in parts if isinstance(x, sj.Equilibrium)):
        outputs, statuses = run(*stack_trees(*[(scale_tree(model, 10), inputs)] * 2))
        assert not any(map(np.any, statuses))
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(outputs))


@pytest.mark.parametrize("family", parametrize_families(ROOT_FAMILIES, DEFAULT_PMAP_FAMILIES))
def test_pmap_of_vmap_matches_unbatched_calls(family):
    cases, run = make_cases(family), jax.jit(call_model)
    expected = stack_trees(*(run(*case)[0] for case in cases))
    outputs, statuses = jax.pmap(jax.vmap(call_model))(*stack_trees(*[stack_trees(*cases)] * 2))
    assert_close(index_tree(outputs, 1), expected)
    assert not any(map(np.any, statuses))


@pytest.mark.parametrize("family", FAMILIES)
def test_wrong_input_shape_raises_and_names_both_shapes(family):
    (model, (x, *others)), _ = make_cases(family)
    is_graph = isinstance(x, sj.Graph)
    shape = list((x.x if is_graph else x).shape)
    axis = 1 if len(shape) == 4 or "spatiotemporal" in family else -1
    width = shape[axis]
    shape[axis] += 1
    wrong = jnp.zeros(shape)
    with pytest.raises(ValueError, match=rf"(?=.*\b{width}\b)(?=.*\b{width + 1}\b).*got"):
        eqx.filter_eval_shape(model, x.with_features(wrong) if is_graph else wrong, *others)


@pytest.mark.parametrize("family", FAMILIES)
def test_built_in_model_is_not_retraced(family, monkeypatch):
    def reject_trace(*_):
        pytest.fail("A built-in model was treated as user code.")

    (model, inputs), _ = make_cases(family)
    monkeypatch.setattr("silva_jax.solvers.tracing.jit.trace_program", reject_trace)
    monkeypatch.setattr("silva_jax.solvers.tracing.solver.trace_program", reject_trace)
    assert jax.tree.leaves(jax.eval_shape(lambda: model(*inputs)))
