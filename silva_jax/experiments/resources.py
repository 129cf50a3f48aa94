"""Measure what a piece of work costs, and describe the machine."""

import contextlib
import importlib.metadata
import os
import platform
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax
import psutil

_SAMPLING_SECONDS = 0.01
_PACKAGES = ("jax", "jaxlib", "equinox", "optimistix", "lineax", "optax", "numpy")


@contextlib.contextmanager
def measure(seeds: int = 1) -> Iterator[dict[str, Any]]:
    """On leaving, the dictionary holds each seed's share of the time, and the peak memory.

    Memory is the accelerator's own high-water mark or, on a CPU, the process's resident memory,
    sampled while the block runs.
    """
    costs: dict[str, Any] = {}
    process, done, spans = psutil.Process(), threading.Event(), []
    peak = process.memory_info().rss

    def sample() -> None:
        nonlocal peak
        while not done.wait(_SAMPLING_SECONDS):
            peak = max(peak, process.memory_info().rss)

    def listen(event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start_time, end_time))

    sampler, began = threading.Thread(target=sample, daemon=True), time.perf_counter()
    sampler.start()
    jax.monitoring.register_event_time_span_listener(listen)
    try:
        yield costs
    finally:
        elapsed, compiling = time.perf_counter() - began, _covered(spans)
        jax.monitoring.unregister_event_time_span_listener(listen)
        done.set()
        sampler.join()
        on_devices = [
            (d.memory_stats() or {}).get("peak_bytes_in_use", 0) for d in jax.local_devices()
        ]
        costs["run_seconds"] = max(elapsed - compiling, 1e-9) / seeds
        costs["compile_seconds"] = compiling / seeds
        costs["peak_memory_bytes"] = max(on_devices) or max(peak, process.memory_info().rss)


def _covered(spans: list[tuple[float, float]]) -> float:
    """The length of the spans' union, as tracing one function traces those that it calls."""
    total, reached = 0.0, -float("inf")
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


def environment() -> dict[str, str]:
    from silva_jax import __version__

    return {
        "silva_jax": __version__,
        **{package: importlib.metadata.version(package) for package in _PACKAGES},
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cores": str(os.cpu_count()),
        "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
    }
