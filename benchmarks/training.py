"""The training loop: its overhead, seeds side by side, and epochs on Cora.

    SILVA_DATA_DIR=... python -m benchmarks.training

Times leave out compilation. The reference is silva-networks at its own defaults.
"""

import subprocess
import sys

import equinox as eqx
import jax
import optax
import silva_networks as theirs
import torch

import silva_jax as sj
from benchmarks.timing import interleaved_ms, machine, seconds
from silva_jax.experiments.models import model_builder
from silva_jax.experiments.tasks.catalog import load_task

SEEDS, BATCH = range(16), 32


def small_model(inputs, classes, key):
    keys = jax.random.split(key)
    body = sj.SILVAFixedPointBlock(inputs, 16, key=keys[0])
    return sj.Predictor(body, 16, classes, key=keys[1])


def loop(task, seeds, chunk=None):
    run = task.prepare(seeds, None, chunk)
    start = run.state

    def train():
        run.epoch, run.state = 0, start
        return run.fit(None, False, 0)

    return train


def bare_steps(model, x, y, epochs):
    """The loop that a user would write: one compiled step, called on ready-made batches."""
    optimizer = optax.adam(1e-3)
    batches = jax.device_put(
        [(x[i : i + BATCH], y[i : i + BATCH]) for i in range(0, len(x), BATCH)]
    )

    @jax.jit
    def step(model, state, x, y):
        def loss(model):
            return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

        updates, state = optimizer.update(jax.grad(loss)(model), state)
        return eqx.apply_updates(model, updates), state

    def train():
        state = model, optimizer.init(model)
        for batch in batches * epochs:
            state = step(*state, *batch)
        return state

    return train


def their_epochs(model, batches, epochs):
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)

    def train():
        for inputs, rows, y in batches * epochs:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(*inputs)[rows], y).backward()
            optimizer.step()

    return train


def small_runs(name: str) -> dict:
    data, epochs = sj.load_dataset(name), 10
    x, y = data.x.reshape(len(data.x), -1)[:320], data.y[:320]
    examples, sizes = sj.ArrayExamples(x, y), (x.shape[1], data.num_classes)
    task = sj.TrainingTask(
        lambda key: small_model(*sizes, key),
        sj.Splits(examples, None, examples),
        sj.TrainConfig(epochs=epochs, batch_size=BATCH),
    )
    pairs = zip(torch.tensor(x).split(BATCH), torch.tensor(y).long().split(BATCH), strict=True)
    batches = [((x,), slice(None), y) for x, y in pairs]
    references = [
        their_epochs(
            torch.nn.Sequential(
                theirs.SILVAFixedPointBlock(sizes[0], 16), torch.nn.Linear(16, sizes[1])
            ),
            batches,
            epochs,
        )
        for _ in SEEDS
    ]
    return {
        "one seed, a bare compiled step": bare_steps(task.build(sj.seed_keys(0)[0]), x, y, epochs),
        "one seed, the loop": loop(task, [0]),
        "16 seeds, side by side": loop(task, SEEDS),
        "16 seeds, in turn": loop(task, SEEDS, chunk=1),
        "16 seeds, the reference in turn": lambda: [train() for train in references],
    }


def cora_runs() -> dict:
    protocol = sj.silva_family_experiment_protocol("silva_graph")
    tier = protocol.workstation
    data, task = load_task(protocol.task, tier)
    build = model_builder(protocol.model, tier.model_options, task)
    config = tier.runtime_options.model_copy(update={"epochs": 10})
    inputs = torch.tensor(data.x), torch.tensor(data.edge_index).long()
    batch = inputs, data.train, torch.tensor(data.y[data.train]).long()
    preset = theirs.SILVAGraphPresetNetwork(data.x.shape[1], 64, 7)
    return {
        "the example, with validation": loop(
            sj.TrainingTask(build, task.splits, config, task.objective), [0]
        ),
        "the reference's preset, without": their_epochs(preset, [batch], 10),
    }


if __name__ == "__main__":
    print(machine(), "\n\n| Work | Run | Time (ms) |\n|---|---|---|")
    works = {f"100 steps on {name}": small_runs(name) for name in ("spirals", "digits")}
    for work, runs in (works | {"10 epochs on Cora": cora_runs()}).items():
        for name, time in interleaved_ms(runs, rounds=3).items():
            print(f"| {work} | {name} | {time:.4g} |", flush=True)
    command = [sys.executable, "-m", "silva_jax", "--help"]
    time = seconds(lambda: subprocess.run(command, capture_output=True, check=True).returncode)
    print(f"| `silva-jax --help` | | {1e3 * time:.0f} |")
