"""From a protocol's tier to its data and its task."""

import dataclasses
import pkgutil
from typing import Any

from silva_jax.data.algorithms import AlgorithmDataset
from silva_jax.data.catalog import MissingDataError, dataset_names, load_dataset
from silva_jax.data.datasets import (
    ArrayDataset,
    Dataset,
    GraphDataset,
    ItemDataset,
    NodeDataset,
    SequenceDataset,
    StateDataset,
)
from silva_jax.experiments.protocols import TaskName, Tier
from silva_jax.experiments.tasks.task import Task

# By name, so that a run imports the libraries of its own task alone.
_TASKS = {
    ("classification", NodeDataset): "classification:node_task",
    ("classification", GraphDataset): "classification:graph_task",
    ("classification", ArrayDataset): "classification:array_task",
    ("robustness", ArrayDataset): "certificates:robustness_task",
    ("smoothing", ArrayDataset): "certificates:smoothing_task",
    ("intervals", ArrayDataset): "certificates:interval_task",
    ("uncertainty", ArrayDataset): "uncertainty:uncertainty_task",
    ("simulation", SequenceDataset): "simulation:simulation_task",
    ("economy", StateDataset): "economy:economy_task",
    ("reconstruction", ItemDataset): "reconstruction:reconstruction_task",
    ("snapshot", ItemDataset): "snapshot:snapshot_task",
    ("particles", ItemDataset): "particles:particle_task",
    ("hyperspectral", ItemDataset): "hyperspectral:hyperspectral_task",
    ("diffusion", ArrayDataset): "inpainting:diffusion_task",
    ("matting", ItemDataset): "matting:matting_task",
    ("flow", ItemDataset): "flow:flow_task",
    ("algorithm", AlgorithmDataset): "algorithm:algorithm_task",
    ("hamiltonian", ItemDataset): "hamiltonian:hamiltonian_task",
    ("field", ItemDataset): "field:field_task",
    ("dynamics", ItemDataset): "dynamics:dynamics_task",
    ("inversion", ArrayDataset): "inpainting:inversion_task",
}


def load_task(name: TaskName, tier: Tier) -> tuple[Dataset, Task]:
    if tier.route is not None and tier.dataset not in dataset_names():
        raise MissingDataError(f"There is no built-in reader for {tier.dataset}. {tier.route}")
    data = load_dataset(tier.dataset)
    if tier.training_dataset is not None:
        data = _trained_on(data, load_dataset(tier.training_dataset))
    if (name, type(data)) not in _TASKS:
        raise ValueError(f"{tier.dataset} is a {type(data).__name__}, which does not suit {name}.")
    # Only this task's baseline is itself trained by the loop.
    training = [tier.runtime_options] * (name == "uncertainty")
    make = pkgutil.resolve_name(f"{__package__}.{_TASKS[name, type(data)]}")
    return data, make(data, tier.task_options, *training)


def _trained_on(data: Any, training: Any) -> ItemDataset:
    if not (isinstance(data, ItemDataset) and isinstance(training, ItemDataset)):
        raise ValueError("training_dataset only joins data sets of items, such as whole images.")
    assert data.receipt is not None and training.receipt is not None
    ours, theirs = data.receipt.model_dump(), training.receipt.model_dump()
    both = {k: f"{v}; for training: {theirs[k]}" for k, v in ours.items() if isinstance(v, str)}
    return dataclasses.replace(
        data,
        train=training.train,
        validation=training.validation,
        receipt=data.receipt.model_copy(update=both),
    )
