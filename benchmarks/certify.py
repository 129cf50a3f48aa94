"""Randomised smoothing's `certify`, beside silva-networks at a loose tolerance.

python -m benchmarks.certify
"""

import jax
import silva_networks
import torch

import silva_jax as sj
from benchmarks.cases import uniform
from benchmarks.timing import interleaved_ms, machine

if __name__ == "__main__":
    x, sizes = uniform(8, 784), (784, 512, 10)
    ours = sj.SILVASerializedSmoothingEquilibrium(*sizes, key=jax.random.key(0))
    config = silva_networks.SolverConfig(tol=1e-3, max_iter=100, stop_mode="relative")
    theirs = silva_networks.SILVASerializedSmoothingEquilibrium(*sizes, config=config)
    theirs.requires_grad_(False)
    runs = {
        "silva_jax": lambda: ours.certify(x, 1000, seed=0),
        "silva-networks": lambda: theirs.certify(torch.tensor(x), samples=1000).radius,
    }
    print(machine(), *(f"{k}: {ms:.0f} ms" for k, ms in interleaved_ms(runs).items()), sep="\n")
