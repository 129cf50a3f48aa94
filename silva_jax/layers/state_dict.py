"""Weights trained in silva-networks, as arrays by name. PyTorch is not needed."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from silva_jax.layers.blocks import SILVAFixedPointBlock

# Applied in turn, from their names to ours.
_RENAMES = {
    r"^encoder\.": "",
    r"\binput_injection\b": "stimulus.linear",
    r"\b(node_)?proj\b": "linear",
    r"\battn_src\b": "sender",
    r"\battn_dst\b": "receiver",
    r"\bW_gate_q\b": "query",
    r"\bW_gate_k\b": "key",
    r"\bW_global\b": "value",
}


def load_state_dict[Model](model: Model, state: Mapping[str, ArrayLike]) -> Model:
    """`model` with the weights of its namesake in silva-networks.

    It covers the SILVA layer, stack, graph network and preset with linear, mean and attention
    branches, and the fixed-point and multiscale blocks. Build `model` with the original's equation,
    which has no bounds; any setting here that would change the outputs is refused.
    """
    if differences := sorted(set(_differences(model))):
        raise ValueError(f"To get the same outputs, build the model with {', '.join(differences)}.")
    arrays = {name: np.asarray(value) for name, value in state.items()}
    given = _joined(arrays) if isinstance(model, SILVAFixedPointBlock) else _renamed(arrays)
    weights, rest = eqx.partition(model, eqx.is_inexact_array)
    paths, structure = jax.tree.flatten_with_path(weights)
    wanted = {
        jax.tree_util.keystr(path, simple=True, separator=".").removeprefix("stack."): x
        for path, x in paths
    }
    ours, theirs = ({(name, x.shape) for name, x in part.items()} for part in (wanted, given))
    if ours != theirs:
        raise ValueError(
            f"The weights do not fit. Missing: {sorted(ours - theirs)}. Left over: "
            f"{sorted(theirs - ours)}. The original's layers have normalize=True by default."
        )
    loaded = [jnp.asarray(given[name], x.dtype) for name, x in wanted.items()]
    return eqx.combine(jax.tree.unflatten(structure, loaded), rest)


def _differences(part: Any) -> Iterator[str]:
    if getattr(part, "contraction", None) is not None:
        yield (
            "spectral_scale=None" if isinstance(part, SILVAFixedPointBlock) else "contraction=None"
        )
    if getattr(part, "dynamic", True) is False:
        yield "dynamic=True in local_kwargs and global_kwargs"
    for child in jax.tree.leaves(part, lambda x: x is not part and isinstance(x, eqx.Module)):
        if isinstance(child, eqx.Module):
            yield from _differences(child)


def _renamed(state: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    # Their head also numbers its activations and dropouts.
    places = sorted({int(found[1]) for name in state if (found := re.match(r"head\.(\d+)", name))})
    rules = _RENAMES | {rf"^head\.{old}\.": f"head.layers.{new}." for new, old in enumerate(places)}
    for old, new in rules.items():
        state = {re.sub(old, new, name): value for name, value in state.items()}
    return state


def _joined(state: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A block's separate maps and biases, as one of each."""
    scales, take = ("low", "high"), state.pop
    try:
        if "transition.bias" in state:
            weight, recurrent = (take(f"transition.{x}_proj.weight") for x in ("input", "state"))
            bias = take("transition.bias") + take("transition.input_proj.bias")
        else:
            weight, bias = (
                np.concatenate([take(f"input_{scale}.{part}") for scale in scales])
                for part in ("weight", "bias")
            )
            recurrent = np.block([[take(f"{a}_to_{b}.weight") for a in scales] for b in scales])
    except KeyError as error:
        raise ValueError(f"These are not a block's weights: {error} is missing.") from None
    return state | {"injection.weight": weight, "injection.bias": bias, "recurrent": recurrent}
