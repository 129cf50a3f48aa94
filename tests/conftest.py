import gc
import os
import re
import tempfile
from pathlib import Path

import pytest

# Compilation is most of the suite's time. These variables are read when JAX and NumPy are first
# imported, and xdist workers and subprocesses inherit them.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE --xla_cpu_parallel_codegen_split_count=1",
)
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
# Share executables between the modules, workers and subprocesses of one run.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    cache_directory = tempfile.TemporaryDirectory(prefix="jax-cache-")  # Removed at exit.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = cache_directory.name
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# Idle OpenBLAS and OpenMP threads busy-wait on the cores that the other workers need.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import jax

from silva_jax.solvers.tracing.jit import get_jitted

jax.config.update("jax_num_cpu_devices", 4)

MEMORY_MAPS = Path("/proc/self/maps")
# Linux's default vm.max_map_count is 65530. The remainder is for the next test.
MAX_MEMORY_MAP_COUNT = 20_000


def pytest_configure(config):
    # In pyproject.toml, this filter would import JAX before the variables above are set.
    config.addinivalue_line("filterwarnings", "error::silva_jax.ConvergenceWarning")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    lines = Path(__file__).with_name("slow.txt").read_text().splitlines()
    pattern = re.compile("|".join(line for line in lines if not line.startswith("#")))
    for item in items:
        if pattern.search(item.nodeid):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    # Tracing allocates many objects. Collect less often, and never rescan the imported modules.
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def data_dir():
    if "SILVA_DATA_DIR" not in os.environ:
        pytest.skip("SILVA_DATA_DIR is not set")
    return Path(os.environ["SILVA_DATA_DIR"])


def release_executables():
    get_jitted.cache_clear()
    jax.clear_caches()
    gc.collect()


@pytest.fixture(autouse=True, scope="module")
def release_executables_after_module():
    yield
    release_executables()


@pytest.fixture(autouse=True)
def release_executables_above_map_limit():
    """Each live executable holds memory maps, and compilation fails when none are left."""
    yield
    if MEMORY_MAPS.exists() and MEMORY_MAPS.read_bytes().count(b"\n") > MAX_MEMORY_MAP_COUNT:
        release_executables()


@pytest.fixture(autouse=True)
def forget_failed_callbacks():
    """JAX would raise one test's expected error again at the next test's `effects_barrier`."""
    yield
    jax._src.dispatch.runtime_tokens.clear()
