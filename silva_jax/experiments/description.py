"""A model's structure as JSON data, and back.

Rebuilding imports nothing that the data names and calls no constructor. It finds classes among
the Equinox modules already defined, and functions in a fixed table.
"""

import dataclasses
import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from silva_jax.nn.functions import ACTIVATIONS
from silva_jax.solvers.config import SolverConfig

_FUNCTIONS = ACTIVATIONS | {
    "equinox.identity": inspect.signature(eqx.nn.MLP).parameters["final_activation"].default
}
_MODEL_PACKAGES = ("nn", "graph", "layers", "families", "data.tables")


def describe(value: Any) -> Any:
    """Keys that begin with `@` say what a value is. No field's name can."""
    if isinstance(value, np.generic):
        value = value.item()
    if eqx.is_array(value):
        return {"@array": f"{value.dtype}{list(value.shape)}"}
    if isinstance(value, float) and not np.isfinite(value):
        return {"@float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) is tuple:
        return [describe(item) for item in value]
    if type(value) is list:
        return {"@list": describe(tuple(value))}
    if type(value) is dict and all(isinstance(name, str) for name in value):
        return {"@dict": {name: describe(item) for name, item in value.items()}}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {f.name: describe(getattr(value, f.name, None)) for f in dataclasses.fields(value)}
        return {"@class": _name(type(value)), **fields}
    known = (name for name, function in _FUNCTIONS.items() if function is value)
    if name := next(known, None):
        return {"@function": name}
    return {"@code": _name(value if hasattr(value, "__qualname__") else type(value))}


def rebuild(description: Any) -> Any:
    """The model, with a `ShapeDtypeStruct` for each array."""
    for package in _MODEL_PACKAGES:
        found = importlib.import_module(f"silva_jax.{package}")
        for module in pkgutil.iter_modules(found.__path__):
            importlib.import_module(f"{found.__name__}.{module.name}")
    return _rebuild(description, {_name(cls): cls for cls in _subclasses(eqx.Module)})


def _rebuild(description: Any, classes: dict[str, type]) -> Any:
    match description:
        case list():
            return tuple(_rebuild(item, classes) for item in description)
        case {"@list": items}:
            return list(_rebuild(items, classes))
        case {"@dict": items}:
            return {name: _rebuild(item, classes) for name, item in items.items()}
        case {"@float": text}:
            return float(text)
        case {"@array": text}:
            dtype, _, shape = text.partition("[")
            return jax.ShapeDtypeStruct(
                [int(n) for n in re.findall(r"\d+", shape)], jnp.dtype(dtype)
            )
        case {"@function": name} if name in _FUNCTIONS:
            return _FUNCTIONS[name]
        case {"@class": "silva_jax.SolverConfig", **fields}:
            return SolverConfig(**_rebuild({"@dict": fields}, classes))
        case {"@class": name, **fields} if name in classes:
            return _instance(classes[name], _rebuild({"@dict": fields}, classes))
        case {"@class": name} | {"@function": name} | {"@code": name}:
            raise ValueError(
                f"The model holds {name}, and a checkpoint stores no code. If that is an Equinox "
                "module, import it first; otherwise build the model and pass it as like=."
            )
    return description


def _instance(cls: Any, fields: dict[str, Any]) -> Any:
    expected = {field.name for field in dataclasses.fields(cls)}
    if expected != set(fields):
        raise ValueError(
            f"{_name(cls)} and the checkpoint disagree on {sorted(expected ^ set(fields))}."
        )
    instance = object.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance


def _name(code: Any) -> str:
    """Without the path within the package, so that moving a class does not break checkpoints."""
    return f"{str(getattr(code, '__module__', '')).partition('.')[0]}.{code.__qualname__}"


def _subclasses(cls: Any) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
