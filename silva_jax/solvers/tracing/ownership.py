"""Tell library code, whose trace depends on its arguments alone, from user code."""

import sys
import types
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.tree_util import PyTreeDef

from silva_jax.solvers.tracing.partition import Static, partition

_LIBRARIES = frozenset({"silva_jax", "equinox", "jax", "lineax", "optimistix"})
_CONSTANT_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})
_CONTAINER_TYPES = frozenset({type(None), tuple, list, dict})
_MAX_CACHED_STATICS = 1024

# Caches positive results only, so that it holds no reference to user code.
_library_statics: dict[Static, Static] = {}


def is_library_code(tree: Any) -> bool:
    """Whether every function and class in `tree`, static fields included, belongs to a library."""
    return intern_library_static(partition(tree)[0]) is not None


def intern_library_static(static: Static) -> Static | None:
    """`None` for user code; else an equal `Static`, which `jit` then compares by identity."""
    try:
        if (interned := _library_statics.get(static)) is not None:
            return interned
    except TypeError:  # An unhashable leaf.
        return None
    if not _is_library_value((static.structure, static.leaves)):
        return None
    if len(_library_statics) >= _MAX_CACHED_STATICS:
        _library_statics.clear()
    return _library_statics.setdefault(static, static)


def _is_library_value(value: Any) -> bool:
    """Anything unrecognized counts as user code."""
    value_type = type(value)
    if value_type in _CONSTANT_TYPES:
        return True
    if value_type in (tuple, list, frozenset):
        return all(map(_is_library_value, value))
    if value_type is PyTreeDef:
        return _is_library_structure(value)
    if isinstance(value, type):
        return value in _CONTAINER_TYPES or _is_library_module(value.__module__)
    if value_type is types.FunctionType and value.__closure__ is None:
        is_library = _is_library_module(value.__globals__.get("__name__"))
        return is_library and _is_library_value(value.__defaults__)
    if isinstance(value, np.dtype) or _is_library_global(value):
        return True
    if not _is_library_module(value_type.__module__):
        return False
    if isinstance(value, tuple):
        return _is_library_value(tuple(value))
    return hasattr(value, "__dict__") and _is_library_value(tuple(vars(value).values()))


def _is_library_structure(structure: PyTreeDef) -> bool:
    node_data = structure.node_data()
    if node_data is None:
        return True
    # The arguments of a `Partial` may be floats that its function needs as Python values.
    if node_data[0] in (eqx.Partial, jax.tree_util.Partial) or not _is_library_value(node_data):
        return False
    return all(map(_is_library_structure, structure.children()))


def _is_library_global(value: Any) -> bool:
    """Looks `value` up by name, since wrappers such as `jax.custom_jvp` copy `__module__`."""
    module_name = getattr(value, "__module__", None)
    if not _is_library_module(module_name):
        return False
    found: Any = sys.modules.get(str(module_name))
    for name in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is value


def _is_library_module(name: str | None) -> bool:
    return (name or "").partition(".")[0] in _LIBRARIES
