from pathlib import Path

import jax
import numpy as np
import pytest

import silva_jax as sj
from tests.oracles import assert_close

KEY = jax.random.key(0)
# A preset's weights, inputs and output, from silva-networks 1.2.2.
STORED = dict(np.load(Path(__file__).parents[2] / "examples/silva_networks_preset.npz"))
X, *_ = map(STORED.pop, ("x", "edge_index", "output"))


def test_a_multiscale_blocks_couplings_keep_their_directions():
    random, sizes = np.random.default_rng(0), {"low": 2, "high": 3}
    state = {f"{a}_to_{b}.weight": (m, n) for a, n in sizes.items() for b, m in sizes.items()}
    state |= {f"input_{a}.weight": (n, 5) for a, n in sizes.items()}
    state |= {f"input_{a}.bias": n for a, n in sizes.items()}
    state = {name: random.normal(0, 0.2, shape) for name, shape in state.items()}
    model = sj.load_state_dict(
        sj.SILVAMultiscaleDEQBlock(5, 2, 3, spectral_scale=None, key=KEY), state
    )
    low, high = model.split_state(model(X))
    field = low @ state["low_to_high.weight"].T + high @ state["high_to_high.weight"].T
    assert_close(high, np.tanh(field + X @ state["input_high.weight"].T + state["input_high.bias"]))


def test_a_model_that_would_give_other_outputs_is_refused():
    with pytest.raises(ValueError, match="contraction=None, dynamic=True"):
        sj.load_state_dict(sj.SILVALayer(5, 8, local="gat", key=KEY), STORED)
    with pytest.raises(ValueError, match=r"Missing: .*\(4, 8\).*Left over: .*\(3, 8\)"):
        sj.load_state_dict(sj.SILVAGraphPresetNetwork(5, 8, 4, key=KEY), STORED)
