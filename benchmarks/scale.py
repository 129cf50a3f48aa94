"""Memory and time as the work grows. Each case runs in a process of its own.

python -m benchmarks.scale
"""

import contextlib
import io
import multiprocessing
import resource
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import silva_jax as sj
from benchmarks.cases import uniform
from benchmarks.families import TrainingStep
from benchmarks.timing import machine, seconds
from silva_jax.cli import main as command_line


def gradient(size: int, rate: float) -> tuple[str, float, float]:
    """A root whose rate of convergence is `rate`, by plain steps, and its implicit gradient."""

    def loss(gain, x):
        config = sj.SolverConfig(solver="picard", backward_solver="picard")
        result = sj.solve_equilibrium(lambda a, z, x: a * jnp.tanh(z) + x, gain, 0 * x, x, config)
        return result.z.sum(), result.iterations

    step, gain = jax.jit(jax.grad(loss, has_aux=True)), jnp.full(size, rate)
    x = jnp.linspace(0, 1e-5, size)
    first, later = (seconds(lambda: step(gain, x)) for _ in range(2))
    return f"Gradient, state of {size:,}, {step(gain, x)[1]} steps", first, later


def graph_step(edges: int, local: str) -> tuple[str, float, float]:
    random, nodes = np.random.default_rng(0), edges // 10
    x = random.normal(size=(nodes, 64)).astype(np.float32)
    graph = sj.make_graph(x, random.integers(nodes, size=(2, edges)))
    model = sj.SILVAGraphNetwork(64, 64, 7, local=local, key=jax.random.key(0))
    step = TrainingStep([model], [graph])
    first, later = step.compile_seconds + seconds(step), [seconds(step) for _ in range(3)]
    return f"Training step, `{local}`, width 64, {edges:,} edges", first, float(np.median(later))


def whole_image(name: str, sizes: tuple, *inputs: np.ndarray) -> tuple[str, float, float]:
    """A default model, untrained, to convergence."""
    model = getattr(sj, name)(*sizes, key=jax.random.key(0))
    first, later = (seconds(model, *inputs) for _ in range(2))
    return f"`{name}`, input {inputs[0].shape}", first, later


def table(rows: int) -> tuple[str, float, None]:
    random = np.random.default_rng(0)
    x = pd.DataFrame(random.normal(size=(rows, 10)).round(4)).add_prefix("x")
    x = x.assign(site=random.choice(list("abcde"), rows), y=x.x0 * x.x1 > x.x2)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        x.to_csv(path := Path(folder, "table.csv"), index=False)
        arguments = ["fit", str(path), "--target", "y", "--work-dir", folder]
        return f"`silva-jax fit`, {rows:,} rows", seconds(lambda: command_line(arguments)), None


def report(case, *arguments) -> None:
    name, first, later = case(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    later = "" if later is None else f"{later:.3g}"
    print(f"| {name} | {first:.3g} | {later} | {peak:.2f} |", flush=True)


_GREY, _COLOUR, _MASKS = (
    uniform(1, 1, 256, 256),
    uniform(1, 3, 256, 256),
    uniform(8, 256, 256) < 0.5,
)
_TRIMAP = np.round(2 * uniform(1, 1, 32, 32)).repeat(8, 2).repeat(8, 3) / 2
CASES = [
    *((gradient, 10**7, rate) for rate in (0.3, 0.97)),
    *((graph_step, edges, "graph") for edges in (1000, 100_000, 300_000, 1_000_000)),
    *((graph_step, edges, "gat") for edges in (100_000, 1_000_000)),
    (whole_image, "SILVAInverseImagingEquilibrium", (1,), _GREY),
    (whole_image, "SILVASnapshotCompressiveEquilibrium", (8,), 4 * _GREY[0], _MASKS),
    (whole_image, "SILVASparseHyperspectralEquilibrium", (31, 96), uniform(1, 31, 256, 256)),
    (whole_image, "SILVAImageMattingEquilibrium", (), _COLOUR, _TRIMAP),
    (whole_image, "SILVADEQFlow", (), _GREY, _COLOUR[:, :1]),
    (whole_image, "SILVAMultiscaleDEQ", (3, (16, 32)), _COLOUR),
    (table, 100_000),
]

if __name__ == "__main__":
    print(machine(), "\n\n| Work | First call (s) | Later calls (s) | Peak memory (GB) |")
    print("|---" * 4 + "|", flush=True)
    for case in CASES:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(report, case)
