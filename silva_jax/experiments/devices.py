"""Find devices, and spread seeds or batches over them."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax import lax
from jax.extend.core import subjaxprs
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from silva_jax.arguments import check_choice

Split = Literal["data", "seeds"]
Engine = Literal["jit", "pmap"]

AXIS = "devices"
# On a CPU, `vmap` pays only while the seeds' working set stays near the cache.
_CPU_WORKING_SET = 2**23


def resolve_device(device: str | jax.Device = "auto") -> jax.Device:
    """`"auto"` (an accelerator if there is one), or a kind with an optional number: `"cuda:1"`."""
    if not isinstance(device, str):
        return device
    kind, _, number = device.lower().partition(":")
    try:
        devices = jax.local_devices(backend=None if kind == "auto" else kind or "unnamed")
        return {str(index): found for index, found in enumerate(devices)}[number or "0"]
    except (RuntimeError, KeyError) as error:
        found = ", ".join(map(str, jax.local_devices()))
        raise ValueError(f"Device {device!r} is not available. JAX found {found}.") from error


def move_to_device[Tree](tree: Tree, device: str | jax.Device = "auto") -> Tree:
    """Put every array of a model, batch or other pytree on `device`, and leave the rest alone."""
    target = resolve_device(device)

    def move(x: Any) -> Any:
        is_text = isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "OSU"
        return jax.device_put(x, target) if eqx.is_array(x) and not is_text else x

    return jax.tree.map(move, tree)


@dataclasses.dataclass(frozen=True)
class Parallel:
    """How to use several devices.

    Attributes:
        over: `"data"` splits every batch, and `"seeds"` gives each device its own seeds.
        using: A sharded `"jit"`, which also spans hosts, or `"pmap"`.
        devices: By default all, on every host that `jax.distributed` has joined.
    """

    over: Split = "data"
    using: Engine = "jit"
    devices: Sequence[jax.Device] = ()

    def __post_init__(self) -> None:
        check_choice("over", self.over, Split)
        check_choice("using", self.using, Engine)
        object.__setattr__(
            self, "devices", tuple(map(resolve_device, self.devices or jax.devices()))
        )
        if self.using == "pmap" and len({device.process_index for device in self.devices}) > 1:
            raise ValueError("Several hosts need using='jit'.")

    @property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), (AXIS,))


def share(parallel: Parallel | None, over: Split) -> int:
    """How many devices divide the seeds, or the data."""
    return len(parallel.devices) if parallel and parallel.over == over else 1


def place[Tree](tree: Tree, parallel: Parallel | None) -> Tree:
    """Give every device a copy. Every host must hold the same values."""
    if parallel is None:
        return jax.tree.map(jnp.asarray, tree)
    everywhere = NamedSharding(parallel.mesh, PartitionSpec())
    return jax.tree.map(
        lambda x: jax.make_array_from_process_local_data(everywhere, np.asarray(x), np.shape(x)),
        tree,
    )


def compile_for(function: Callable, parallel: Parallel | None, jit: Callable = jax.jit) -> Callable:
    """Run `function` on every device, along `AXIS`. Arguments and results are the same on all."""
    if parallel is None:
        return jit(function)
    if parallel.using == "jit":
        whole = PartitionSpec()
        return jit(
            jax.shard_map(
                function, mesh=parallel.mesh, in_specs=whole, out_specs=whole, check_vma=False
            )
        )
    mapped = jax.pmap(
        lambda _, arguments: function(*arguments), AXIS, in_axes=(0, None), devices=parallel.devices
    )
    lanes = np.arange(len(parallel.devices))
    return lambda *arguments: jax.tree.map(lambda x: np.asarray(x)[0], mapped(lanes, arguments))


def over_seeds(function: Callable, chunk: int, devices: int) -> Callable:
    """Map `function(own, *shared)` over the leading axis of `own`, `chunk` seeds at a time."""

    def run(own: PyTree, *shared: Any) -> PyTree:
        count = len(jax.tree.leaves(own)[0])
        each = math.ceil(count / devices / chunk) * chunk
        if each * devices != count or devices > 1:
            rows = jnp.arange(each) + (each * lax.axis_index(AXIS) if devices > 1 else 0)
            own = jax.tree.map(lambda x: x[jnp.minimum(rows, count - 1)], own)
        results = lax.map(
            lambda one: function(one, *shared), own, batch_size=chunk if chunk > 1 else None
        )
        if devices > 1:
            results = lax.all_gather(results, AXIS, tiled=True)
        return jax.tree.map(lambda x: x[:count], results)

    return run


def seeds_at_once(seeds: int, bytes_each: int) -> int:
    """The most seeds worth putting under one `vmap`, evened out over the chunks."""
    device = jax.local_devices()[0]
    if statistics := device.memory_stats():
        budget = (statistics["bytes_limit"] - statistics["bytes_in_use"]) // 2
    else:
        budget = min(psutil.virtual_memory().available // 2, _CPU_WORKING_SET)
    chunks = math.ceil(seeds / max(budget // max(bytes_each, 1), 1))
    return math.ceil(seeds / chunks)


def working_bytes(function: Callable, *arguments: Any) -> int:
    """An estimate of the memory that `function` works in, without compiling it.

    It is the largest total of the values that any one loop body, or the function itself, creates.
    """

    def largest(jaxpr: Any) -> int:
        sizes = (getattr(var.aval, "size", 0) for eqn in jaxpr.eqns for var in eqn.outvars)
        return max([4 * sum(sizes), *map(largest, subjaxprs(jaxpr))])

    return largest(jax.make_jaxpr(function)(*arguments).jaxpr)
