"""Learn an algorithm on small graphs, and run it on larger ones."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array
from matplotlib.axes import Axes

from silva_jax.data.algorithm_examples import PADDING, AlgorithmExamples
from silva_jax.data.algorithms import AlgorithmDataset, Spec
from silva_jax.experiments.objectives import Metric, Objective
from silva_jax.experiments.protocols import TaskOptions
from silva_jax.experiments.tasks.task import Task, accept_only
from silva_jax.experiments.training import Splits

_HINT_WEIGHT = 0.1


@dataclasses.dataclass(frozen=True)
class _Judge:
    """Each graph's loss, or its score, over the `(name, stage, type)` of `probes`."""

    probes: tuple[tuple[str, str, str], ...]

    def loss(self, output: dict, target: dict) -> Array:
        terms = (
            (1 if stage == "output" else _HINT_WEIGHT) * _loss(kind, output[name], target[name])
            for name, stage, kind in self.probes
        )
        return sum(terms)  # type: ignore[return-value]

    def score(self, output: dict, target: dict) -> Array:
        ((name, _, kind),) = self.probes
        return _score(kind, output[name], target[name])


def _real(values: Array, truth: Array) -> tuple[Array, Array]:
    """The output in its target's shape, and which entries are not padding."""
    return values.reshape(truth.shape), (truth != PADDING) | (truth.ndim == 2)


def _mean(values: Array, real: Array) -> Array:
    return jnp.mean(values, tuple(range(1, values.ndim)), where=real)


def _loss(kind: str, values: Array, truth: Array) -> Array:
    values, real = _real(values, truth)
    if kind in ("pointer", "mask_one"):
        every, right = (jax.nn.logsumexp(values, -1, where=w) for w in (real, truth > 0))
        return (every - right).reshape(len(truth), -1).mean(1)
    errors = optax.sigmoid_binary_cross_entropy if kind == "mask" else optax.squared_error
    return _mean(errors(values, truth), real)


def _score(kind: str, values: Array, truth: Array) -> Array:
    values, real = _real(values, truth)
    if kind in ("pointer", "mask_one"):
        chosen = jnp.where(real, values, -jnp.inf).argmax(-1, keepdims=True)
        return jnp.take_along_axis(truth, chosen, -1).reshape(len(truth), -1).mean(1)
    if kind == "scalar":
        return _mean((values - truth) ** 2, real)
    hits, marked = _mean((values > 0) * truth, real), _mean((values > 0) + truth, real)
    return jnp.where(marked > 0, 2 * hits / marked, 1)


def algorithm_objective(spec: Spec) -> Objective:
    """Scores each output as CLRS-30 does: pointers by accuracy, masks by F1, scalars by MSE.

    Where several predecessors are equally good, any of them counts.
    """
    probes = tuple(
        (name, stage, kind) for name, (stage, _, kind) in spec.items() if stage != "input"
    )
    names = {"scalar": "mse", "mask": "f1"}
    metrics = (
        Metric(
            f"{name}_{names.get(kind, 'accuracy')}",
            _Judge(((name, stage, kind),)).score,
            kind != "scalar",
        )
        for name, stage, kind in probes
        if stage == "output"
    )
    return Objective(_Judge(probes).loss, tuple(metrics))


def algorithm_task(data: AlgorithmDataset, options: TaskOptions) -> Task:
    accept_only(options)
    parts = data.train, data.validation, data.test
    splits = Splits(*(AlgorithmExamples(items, data.spec) for items in parts))

    def cheapest_edge(item: dict) -> float:
        lengths = np.where(item["edges"], item.get("A", 1), np.inf)
        nodes = np.arange(len(lengths))
        chosen = np.where(item["s"] | ~item["edges"].any(1), nodes, lengths.argmin(1))
        return item["pi"][nodes, chosen].mean()

    baselines = {"cheapest edge": float(np.mean(list(map(cheapest_edge, data.test))))}
    objective = algorithm_objective(data.spec)
    return Task({"spec": data.spec}, objective, lambda _: splits, lambda *_: baselines, _draw_tree)


def _draw_tree(axes: Axes, model: Any, splits: Any) -> None:
    (graph,), target, *_ = splits.test.take(jnp.zeros(1, int))
    truth, senders = np.asarray(target["pi"][0]), np.asarray(splits.test.senders[0])
    slots = np.where(truth == PADDING, -np.inf, model(graph)["pi"].reshape(truth.shape)).argmax(1)
    places = np.exp(2j * np.pi * np.arange(len(truth)) / len(truth))
    for node, slot in enumerate(slots):
        ends = places[[node, senders[node, slot]]]
        axes.plot(ends.real, ends.imag, ".-", color="C0" if truth[node, slot] else "C3", lw=0.8)
    axes.set(title="Pointers on a test graph, wrong ones in red", xticks=[], yticks=[], aspect=1)
