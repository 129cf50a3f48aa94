import re

import jax
import numpy as np
import pytest

from silva_jax.solvers.staging.scatter_table import build_table

NODE_COUNT, WIDTH = 6, 3
TARGETS = {
    "random": np.random.default_rng(0).integers(NODE_COUNT + 1, size=25),
    "hub": np.full(25, 5),
    "excluded": np.full(25, NODE_COUNT),
    "one_edge_per_overflow": np.arange(25) // (WIDTH + 1),
    "empty": np.zeros(0, int),
}


def build_traced_table(targets):
    return build_table(targets, NODE_COUNT, WIDTH)


@pytest.mark.parametrize("targets", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("mode", ["numpy", "compact", "traced"])
def test_table_lists_each_edge_once_under_its_node(targets, mode):
    if mode == "traced":
        table = jax.device_get(jax.jit(build_traced_table)(targets))
    else:
        table = build_table(targets, NODE_COUNT, WIDTH, compact=mode == "compact")
    for node in range(NODE_COUNT):
        columns = table.owners == node
        edges = table.edges.T[columns][table.filled.T[columns]]
        np.testing.assert_array_equal(edges, np.flatnonzero(targets == node))
        assert table.owners[node] == node and table.degrees[node] == len(edges)
    assert table.edges.size <= NODE_COUNT * WIDTH + len(targets) + WIDTH


def test_only_the_cpu_loops_over_the_edges():
    traced = jax.jit(build_traced_table).trace(TARGETS["random"])
    assert "stablehlo.sort" in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.sort" not in traced.lower(lowering_platforms=("cpu",)).as_text()


def test_disable_jit_does_not_unroll_a_loop_over_the_edges():
    with jax.disable_jit():
        assert " sort[" in (jaxpr := str(jax.make_jaxpr(build_traced_table)(TARGETS["random"])))
    assert "platform_index" not in jaxpr


def test_compiled_loop_copies_no_array():
    """A copy of the table for each edge would take quadratic time."""
    text = jax.jit(build_traced_table).lower(TARGETS["random"]).compile().as_text()
    (body_name,) = re.findall(r"body=(%[\w.-]+)", text)
    body = text.split(f"\n{body_name} ")[1].split("\n}")[0]
    assert "dynamic" in body and not re.search(r"\[\d[\d,]*\]\S* copy\(", body)
