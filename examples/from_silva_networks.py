"""Move a silva-networks script and its weights over. PyTorch is not needed here.

The file beside this one was saved by:

    model = silva_networks.SILVAGraphPresetNetwork(5, 8, 3)
    output = model(x, edge_index=edge_index)
    arrays = model.state_dict() | {"x": x, "edge_index": edge_index, "output": output.detach()}
    np.savez("silva_networks_preset.npz", **{name: v.numpy() for name, v in arrays.items()})
"""

from pathlib import Path

import jax
import numpy as np

import silva_jax as sj

state = dict(np.load(Path(__file__).with_name("silva_networks_preset.npz")))
x, edge_index, expected = map(state.pop, ("x", "edge_index", "output"))

model = sj.SILVAGraphPresetNetwork(5, 8, 3, key=jax.random.key(0))
model = sj.load_state_dict(model, state)
# As there, the preset takes 15 steps. Here it also warns that they reach no root.
output = model(x, edge_index=edge_index)
print("same outputs:", np.allclose(output, expected, atol=1e-5))
