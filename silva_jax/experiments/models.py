"""From a tier's `model_options` to a function that builds the model."""

from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, PRNGKeyArray

import silva_jax
from silva_jax.experiments.tasks.task import Task
from silva_jax.layers.predictor import Predictor
from silva_jax.nn.functions import get_parameters, key_for
from silva_jax.solvers.config import SolverConfig
from silva_jax.solvers.recording import record_solves

# The keywords under which constructors take the sizes that a task gives.
_KEYWORDS = {"in_dim": ("input_dim", "in_channels"), "out_dim": ("output_dim", "num_classes")}


def model_builder(
    name: str, options: Mapping[str, Any], task: Task
) -> Callable[[PRNGKeyArray], Any]:
    """A function from a key to the model. One that has no head of its own is given a linear one."""
    constructor, options = _public(name), dict(options)
    taken = get_parameters(constructor)
    sizes = {
        next((keyword for keyword in _KEYWORDS.get(size, ()) if keyword in taken), size): value
        for size, value in task.sizes.items()
    }
    if "image_size" not in taken:  # Fully convolutional models take any size.
        sizes.pop("image_size", None)
    if decided := sorted(sizes.keys() & options.keys()):
        raise ValueError(f"model_options: the data decides {decided}.")
    inputs = task.splits(0).train.sample()

    def build(key: PRNGKeyArray) -> Any:
        chosen = {
            option: _part(value, jax.random.fold_in(key, index))
            for index, (option, value) in enumerate(sorted(options.items()), 2)
        }
        if "out_dim" in taken or "out_dim" not in sizes:
            return constructor(**sizes | chosen, **key_for(constructor, key))
        body_key, head_key = jax.random.split(key)
        body = constructor(task.sizes["in_dim"], **chosen, key=body_key)
        width = eqx.filter_eval_shape(_call, body, inputs).shape[1]
        pooling: Any = "mean" if sizes.get("task") == "graph" else None
        return Predictor(body, width, sizes["out_dim"], pooling, key=head_key)

    try:
        match options.get("config"):
            case dict(one):
                options["config"] = SolverConfig(**one)
            case list(several):
                options["config"] = [SolverConfig(**one) for one in several]
        eqx.filter_eval_shape(build, jax.random.key(0))
    except (TypeError, ValueError) as error:
        raise ValueError(f"model_options do not fit {name} on this data: {error}") from None
    return build


def _public(name: str) -> Any:
    if name not in dir(silva_jax):
        raise ValueError(f"model: silva_jax has no {name!r}.")
    return getattr(silva_jax, name)


def _part(value: Any, key: PRNGKeyArray) -> Any:
    if not isinstance(value, dict) or "part" not in value:
        return value
    constructor, options = _public(value["part"]), {k: v for k, v in value.items() if k != "part"}
    return constructor(**options, **key_for(constructor, key))


def _call(model: Any, inputs: tuple) -> Array:
    with record_solves(quiet=True):
        return model(*inputs)
