"""What a task supplies to the runner."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Array, PRNGKeyArray
from matplotlib.axes import Axes

from silva_jax.data.datasets import ItemDataset
from silva_jax.data.examples import Examples
from silva_jax.experiments.objectives import Objective
from silva_jax.experiments.protocols import TaskOptions
from silva_jax.experiments.training import Splits
from silva_jax.solvers.recording import record_solves
from silva_jax.solvers.tracing import retracing_jit

_FIGURE_EXAMPLES = 2000


@dataclasses.dataclass(frozen=True)
class Task:
    """A data set made ready for training.

    Attributes:
        sizes: The constructor's keywords that the data decides, such as `in_dim` and `out_dim`.
        splits: A seed's data.
        baselines: For a seed and its model, each classical method's value of the first metric on
            test data, after tuning on validation data. A name ending in `: metric` gives another.
        figure: Draws what a trained model does on a seed's test data.
        assess: As for `TrainingTask`.
        scores: For a task whose test data is not in its splits, a model's metrics on it.
        pictures: For a model, rows of titled images to show side by side.
    """

    sizes: Mapping[str, Any]
    objective: Objective
    splits: Callable[[int], Splits]
    baselines: Callable[[int, Any], dict[str, float]]
    figure: Callable[[Axes, Any, Splits], None]
    assess: Callable[[Any, Splits, PRNGKeyArray], Mapping[str, Any]] | None = None
    pictures: Callable[[Any], list[dict[str, np.ndarray]]] | None = None
    scores: Callable[[Any], dict[str, float]] | None = None

    def trained_with(self, **changes: Any) -> "Task":
        """The same task with other parts in its objective."""
        return dataclasses.replace(self, objective=dataclasses.replace(self.objective, **changes))


def accept_only(options: TaskOptions, *used: str) -> None:
    if ignored := sorted(options.model_dump(exclude_defaults=True).keys() - used):
        raise ValueError(f"This data set's task would ignore task_options {ignored}.")


def require_items(data: ItemDataset, *names: str) -> None:
    """Every split must have items, each with the arrays `names`."""
    for split in ("train", "validation", "test"):
        items = getattr(data, split)
        if not items or any(name not in item for item in items for name in names):
            raise ValueError(
                f"This task needs {split} items that hold {', '.join(names)}. Choose another "
                "dataset or training_dataset."
            )


def held_out_outputs(model: Any, splits: Splits) -> tuple[np.ndarray, np.ndarray]:
    """The targets and the model's outputs, for as many test examples as a figure needs."""
    assert splits.test is not None
    rows = np.asarray(splits.test.indices)
    target, output = _outputs(model, splits.test, rows[rows >= 0][:_FIGURE_EXAMPLES])
    return np.asarray(target), np.asarray(output)


@retracing_jit
def _outputs(model: Any, examples: Examples, rows: Any) -> tuple[Array, Array]:
    batch = examples.take(rows)
    with record_solves(quiet=True):  # The report already says how the solves went.
        return batch.target, batch.judged(model(*batch.inputs))


def first_rows(rows: np.ndarray, options: TaskOptions) -> np.ndarray:
    """The training rows, cut to `options.samples` at random but the same for every seed."""
    return np.sort(np.random.default_rng(0).permutation(rows)[: options.samples])


def held_out_arrays(splits: Splits) -> tuple[np.ndarray, np.ndarray]:
    """The test inputs and targets of a task on independent examples."""
    assert splits.test is not None
    (x,), y, *_ = splits.test.take(splits.test.indices)
    return np.asarray(x), np.asarray(y)
