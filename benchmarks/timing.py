"""Interleaved timing, the peers at hand, and a description of the machine."""

import importlib.util
import os
import platform
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax

# The relative error, in roots and gradients, within which an entry counts.
ACCURACY = 1e-4
# Negligible, so that every step is timed at the initial weights.
LEARNING_RATE = 1e-12
_TORCH_PEERS = ("silva_networks", "torchdeq")


def seconds(run: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run(*arguments))
    return time.perf_counter() - start


def interleaved_ms(runs: Mapping[Any, Callable[[], object]], rounds: int = 5) -> dict[Any, float]:
    """The median time of each run. They take turns, so that drift touches all alike."""
    samples: dict[Any, list[float]] = {name: [] for name in runs}
    for run in runs.values():
        seconds(run)
    for _ in range(rounds):
        for name, run in runs.items():
            # Let the last library's worker threads stop spinning. A first run warms the caches.
            time.sleep(0.02)
            first = seconds(run)
            later = [seconds(run) for _ in range(min(int(0.1 / first), 100))]
            samples[name].append(statistics.median(later or [first]))
    return {name: 1e3 * statistics.median(times) for name, times in samples.items()}


def has_peer(name: str) -> bool:
    """Whether a library is installed and can run on JAX's device, to which this sets PyTorch."""
    if importlib.util.find_spec(name) is None:
        return False
    if name not in _TORCH_PEERS or jax.default_backend() == "cpu":
        return True
    import torch

    if shared := jax.default_backend() == "gpu" and torch.cuda.is_available():
        torch.set_default_device("cuda")
        # TF32 convolutions, PyTorch's default, cannot reach ACCURACY.
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True
    return shared


def finish_torch() -> None:
    import torch

    if jax.default_backend() == "gpu":
        torch.cuda.synchronize()


def machine() -> str:
    device = jax.devices()[0].device_kind
    software = f"Python {platform.python_version()}, jax {jax.__version__}"
    return f"{device}, {os.cpu_count()} cores, {software}"


def attempt(function, arguments, tuning):
    """A row, and the settings that it found for the peers."""
    warnings.simplefilter("ignore")
    try:
        return function(*arguments, tuning), tuning
    except (OSError, RuntimeError) as error:  # No data, no memory or no root; the others still run.
        return {"failure": str(error).strip().splitlines()[-1]}, tuning
