"""Detect the platform for which rewrites are selected."""

import functools
from pathlib import Path
from typing import NamedTuple

import jax

_CPU_INFO_PATH = Path("/proc/cpuinfo")
_BFLOAT16_CPU_FLAGS = frozenset({"avx512_bf16", "amx_bf16", "bf16"})
# CUDA devices have bfloat16 tensor cores from compute capability 8.0.
_CAPABILITIES_WITHOUT_BFLOAT16 = ("5.", "6.", "7.")


class Platform(NamedTuple):
    """The properties of a device on which the selection of rewrites depends.

    Attributes:
        name: `"cpu"`, `"gpu"`, `"tpu"`, or the name of a plugin's platform.
        has_bfloat16: Whether the device has instructions for bfloat16 products.
    """

    name: str
    has_bfloat16: bool = False


def detect_platform() -> Platform:
    """Describe JAX's default device, which `jax.default_device` overrides.

    Only speed depends on the result: every rewrite is valid on every platform.
    """
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    if device.platform == "cpu":
        return Platform("cpu", _has_bfloat16_flag(_CPU_INFO_PATH))
    capability = str(getattr(device, "compute_capability", ""))
    is_recent_gpu = device.platform == "gpu" and not capability.startswith(
        _CAPABILITIES_WITHOUT_BFLOAT16
    )
    return Platform(device.platform, is_recent_gpu or device.platform == "tpu")


@functools.cache
def _has_bfloat16_flag(cpu_info_path: Path) -> bool:
    """Search the CPU flags that Linux reports. Other operating systems have no such file."""
    try:
        return not _BFLOAT16_CPU_FLAGS.isdisjoint(cpu_info_path.read_text().split())
    except OSError:
        return False
