"""Use a Flax module wherever an Equinox module fits."""

import types
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, PRNGKeyArray


def flax_kind(part: Any) -> str | None:
    """`"linen"`, `"nnx"` or `None`, without importing Flax."""
    packages = {".".join(cls.__module__.split(".")[:2]) for cls in type(part).__mro__}
    return next((kind for kind in ("linen", "nnx") if f"flax.{kind}" in packages), None)


class FlaxModule(eqx.Module):
    """A Flax NNX or Linen module as a pure function whose parameters train.

    Its other variables, such as batch statistics and random streams, keep their present values:
    a transition must be the same function at every step.

    Args:
        example: For Linen, the arguments of one call, from which it creates its parameters; with
            `named`, its keywords.
        key: For Linen, the key to create them with.
    """

    parameters: list[Array]
    # As raw bits, which no optimizer will take for something to train or decay.
    others: list[Array]
    definition: Any = eqx.field(static=True)
    structures: tuple[Any, Any] = eqx.field(static=True)
    dtypes: tuple[str, ...] = eqx.field(static=True)
    module_type: type = eqx.field(static=True)

    def __init__(self, module: Any, *example: Any, key: PRNGKeyArray | None = None, **named: Any):
        kind = flax_kind(module)
        if kind == "linen" and example and key is not None:
            others = dict(module.init(key, *example, **named))
            self.definition, parameters = module, others.pop("params", {})
        elif kind == "nnx" and not (example or named) and key is None:
            from flax import nnx

            parts: Any = nnx.split(module, nnx.Param, ...)
            self.definition, parameters, others = parts
        else:
            raise TypeError(
                "Wrap a Linen module as FlaxModule(module, example_input, key=key), and an NNX "
                f"module as FlaxModule(module); got a {type(module).__name__}."
            )
        self.parameters, structure = jax.tree.flatten(parameters)
        leaves, other_structure = jax.tree.flatten(others)
        self.others, self.dtypes = list(map(_to_bits, leaves)), tuple(str(x.dtype) for x in leaves)
        self.structures, self.module_type = (structure, other_structure), type(module)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        parameters = jax.tree.unflatten(self.structures[0], self.parameters)
        leaves = [_from_bits(*leaf) for leaf in zip(self.others, self.dtypes, strict=True)]
        others = jax.tree.unflatten(self.structures[1], leaves)
        if flax_kind(self.definition) == "linen":
            return self.definition.apply({"params": parameters, **others}, *arguments, **named)
        from flax import nnx

        return nnx.merge(self.definition, parameters, others, copy=True)(*arguments, **named)

    def wrapped_call(self) -> Callable:
        """A bound method with the signature of the Flax module's `__call__`, for inspection."""
        return types.MethodType(self.module_type.__call__, self)


def _to_bits(x: Array) -> Array:
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(x)
    return x.view(f"uint{8 * x.dtype.itemsize}")


def _from_bits(bits: Array, dtype: str) -> Array:
    return jax.random.wrap_key_data(bits) if dtype.startswith("key") else bits.view(dtype)
