"""Classify nodes, graphs or independent examples."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCOO
from matplotlib.axes import Axes
from sklearn.metrics import confusion_matrix
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import StandardScaler, normalize

from silva_jax.data.datasets import ArrayDataset, GraphDataset, NodeDataset
from silva_jax.data.examples import ArrayExamples, GraphExamples, NodeExamples
from silva_jax.experiments.augmentations import RandomShift
from silva_jax.experiments.objectives import CLASSIFICATION
from silva_jax.experiments.protocols import TaskOptions
from silva_jax.experiments.regularizers import Consistency
from silva_jax.experiments.tasks.logistic import PIXEL_PENALTIES, Rows, tuned_logistic
from silva_jax.experiments.tasks.task import Task, accept_only, first_rows, held_out_outputs
from silva_jax.experiments.training import Splits
from silva_jax.graph.structure import make_graph

FOLDS = 10
_SPARSE_BELOW = 0.05
_MOST_LABELS = 12


def node_task(data: NodeDataset, options: TaskOptions) -> Task:
    accept_only(options, "samples", "normalize_rows", "consistency")
    x = normalize(data.x, "l1") if options.normalize_rows else data.x
    is_sparse = np.count_nonzero(x) < _SPARSE_BELOW * x.size
    features = BCOO.from_scipy_sparse(scipy.sparse.coo_array(x)) if is_sparse else x
    examples = NodeExamples(make_graph(features, data.edge_index), data.y)
    rows = array_rows(data, options)
    splits = Splits(*map(examples.subset, rows))

    @functools.cache
    def baselines() -> dict[str, float]:
        diffused = (normalize(y) for y in _diffuse(x, data.edge_index, steps=(2, 4, 8)))
        return {
            "logistic regression": tuned_logistic([normalize(x)], data.y, rows),
            "logistic regression on diffused features": tuned_logistic(diffused, data.y, rows),
        }

    regularizer = Consistency(options.consistency) if options.consistency else None
    return Task(
        sizes={"in_dim": x.shape[1], "out_dim": data.num_classes},
        objective=dataclasses.replace(CLASSIFICATION, regularizer=regularizer),
        splits=lambda seed: splits,
        baselines=lambda *_: baselines(),
        figure=draw_confusion,
    )


def graph_task(data: GraphDataset, options: TaskOptions) -> Task:
    """Seed `s` tests on fold `s % 10`. The next fold validates, and the other eight train."""
    accept_only(options, "samples", "count_edges")
    x = data.x
    if options.count_edges:
        counts = (
            np.ones((data.edge_index.shape[1], 1)) if data.edge_attr is None else data.edge_attr
        )
        sums = np.zeros((len(data.x), counts.shape[1]), data.x.dtype)
        np.add.at(sums, data.edge_index[1], counts)
        x = np.hstack([x, sums])
    graph = make_graph(x, data.edge_index, data.edge_attr, data.batch)
    examples, fold_size = GraphExamples(graph, data.y), -(-len(data.y) // FOLDS)

    def rows(seed: int) -> Rows:
        folding = StratifiedKFold(FOLDS, shuffle=True, random_state=seed // FOLDS)
        folds = [fold for _, fold in folding.split(data.y, data.y)]
        test, validation, *train = (folds[(seed + k) % FOLDS] for k in range(FOLDS))
        return first_rows(np.concatenate(train), options), validation, test

    def splits(seed: int) -> Splits:
        sizes = options.samples or (FOLDS - 2) * fold_size, fold_size, fold_size
        return Splits(*(examples.subset(*split) for split in zip(rows(seed), sizes, strict=True)))

    def baselines(seed: int, model: Any) -> dict[str, float]:
        members = scipy.sparse.csr_array(
            (np.ones(len(data.x)), (data.batch, np.arange(len(data.x))))
        )
        edges = _adjacency(data.edge_index, len(data.x))
        pairs = (data.x[:, :, None] * (edges @ data.x)[:, None]).reshape(len(data.x), -1)
        counts, chosen = members @ np.hstack([data.x, pairs]), rows(seed)
        counts = StandardScaler().fit(counts[chosen[0]]).transform(counts)
        return {
            "logistic regression on node and edge counts": tuned_logistic([counts], data.y, chosen)
        }

    sizes = {"in_dim": x.shape[1], "out_dim": data.num_classes, "task": "graph"}
    return Task(sizes, CLASSIFICATION, splits, baselines, draw_confusion)


def array_task(data: ArrayDataset, options: TaskOptions, *used: str) -> Task:
    """`used` names the further options that a task built on this one reads."""
    accept_only(options, "samples", "images", "shift", *used)
    flat, shape = data.x.reshape(len(data.x), -1), data.x.shape[1:]
    if (options.images or options.shift) and len(shape) != 3:
        raise ValueError(f"task_options images and shift need images; the data has shape {shape}.")
    rows = array_rows(data, options)
    splits = Splits(*map(ArrayExamples(data.x if options.images else flat, data.y).subset, rows))
    score = functools.cache(lambda: tuned_logistic([flat], data.y, rows, PIXEL_PENALTIES))
    sizes = (
        {"in_dim": shape[0], "image_size": shape[1:]}
        if options.images
        else {"in_dim": flat.shape[1]}
    )
    shift = RandomShift(options.shift, shape) if options.shift else None
    return Task(
        sizes={**sizes, "out_dim": data.num_classes},
        objective=dataclasses.replace(CLASSIFICATION, augment=shift),
        splits=lambda seed: splits,
        baselines=lambda *_: {"logistic regression": score()},
        figure=draw_confusion,
    )


def array_rows(data: ArrayDataset, options: TaskOptions) -> Rows:
    return first_rows(data.train, options), data.validation, data.test


def draw_confusion(
    axes: Axes, model: Any, splits: Splits, labels: Sequence[str] | None = None
) -> None:
    truth, logits = held_out_outputs(model, splits)
    classes = np.arange(logits.shape[1])
    counts = confusion_matrix(truth, logits.argmax(1), labels=classes)
    axes.imshow(counts, "Blues", aspect="auto")
    if len(classes) <= _MOST_LABELS:
        names = [str(name)[:16] for name in labels or classes]
        axes.set_xticks(classes, names, parse_math=False, rotation=45 if labels else 0)
        axes.set_yticks(classes, names, parse_math=False)
        for (row, column), count in np.ndenumerate(counts):
            colour = "w" if count > counts.max() / 2 else "k"
            axes.text(column, row, str(count), ha="center", va="center", color=colour, size=8)
    axes.set(title="Test examples, first seed", xlabel="predicted", ylabel="true")


def _adjacency(edge_index: np.ndarray, nodes: int) -> Any:
    return scipy.sparse.csr_array((np.ones(edge_index.shape[1]), edge_index[::-1]), (nodes, nodes))


def _diffuse(x: np.ndarray, edge_index: np.ndarray, steps: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Simple graph convolution (Wu et al., 2019): powers of the normalised adjacency, times `x`."""
    adjacency = _adjacency(edge_index, len(x)) + scipy.sparse.eye_array(len(x))
    scale = scipy.sparse.diags_array(adjacency.sum(1) ** -0.5)
    adjacency = (scale @ adjacency @ scale).astype(np.float32)
    for step in range(1, max(steps) + 1):
        x = adjacency @ x
        if step in steps:
            yield x
