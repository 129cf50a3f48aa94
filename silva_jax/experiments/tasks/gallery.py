"""Tasks that train on patches, and are scored and shown on whole images."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from silva_jax.data.examples import SimulatedExamples
from silva_jax.experiments.image_metrics import image_scores
from silva_jax.experiments.objectives import Objective
from silva_jax.experiments.protocols import TaskOptions
from silva_jax.experiments.records import fingerprint_arrays
from silva_jax.experiments.tasks.task import Task
from silva_jax.experiments.training import Splits

_ROWS = 3


class Case(NamedTuple):
    """`model(*inputs)` is a batch of one, to compare with `truth`. `seen` pictures the input."""

    inputs: tuple
    truth: np.ndarray
    seen: np.ndarray


Method = Callable[[Case], np.ndarray]
Score = Callable[[np.ndarray, Case], dict[str, float]]


def score_image(result: np.ndarray, case: Case) -> dict[str, float]:
    return image_scores(result, case.truth)


def show_middle(image: np.ndarray, case: Case) -> np.ndarray:
    return image[len(image) // 2]


def tuned(
    method: Callable[[Case, Any], np.ndarray],
    choices: Iterable,
    cases: Callable[[], Sequence[Case]],
) -> Method:
    """`method` at the choice with the least error on `cases`, found when first used."""

    def error(choice: Any) -> float:
        errors = [np.mean((method(case, choice) - case.truth) ** 2) for case in cases()]
        return float(np.mean(np.log(np.add(errors, 1e-4))))

    best = functools.cache(lambda: min(choices, key=error))
    return lambda case: method(case, best())


def simulated_splits(
    simulate: Callable, sources: Sequence[Any], options: TaskOptions, shared: tuple = ()
) -> Splits:
    """From the training and the validation sources. The whole images take the place of a test."""
    held_out = max(options.crops // 4, 2)
    parts = (sources[0], options.crops), (sources[1], held_out), (sources[1], held_out)
    return Splits(
        *(SimulatedExamples(simulate, *part, seed, shared) for seed, part in enumerate(parts))
    )


@dataclasses.dataclass
class Gallery:
    """The test cases, the classical methods to compare with, and how to score and show a result."""

    cases: Callable[[], Sequence[Case]]
    classical: Mapping[str, Method]
    score: Score = score_image
    show: Callable[[np.ndarray, Case], np.ndarray] = show_middle

    def __post_init__(self) -> None:
        self.cases = functools.cache(self.cases)
        self._results: dict[str, list[tuple[np.ndarray | None, dict[str, float]]]] = {}

    def task(self, sizes: Mapping[str, Any], objective: Objective, splits: Splits) -> Task:
        """The cases' scores replace the objective's metrics of the same name in the report."""
        return Task(
            sizes,
            objective,
            lambda seed: splits,
            lambda *_: self.baselines(),
            self.figure,
            lambda model, *_: {"metrics": self.scores(model)},
            self.pictures,
            self.scores,
        )

    def scores(self, model: Any) -> dict[str, float]:
        return _means(self._of_model(model))

    def baselines(self) -> dict[str, float]:
        return {
            f"{name}: {metric}" if index else name: value
            for name, method in self.classical.items()
            for index, (metric, value) in enumerate(_means(self._of(name, method)).items())
        }

    def figure(self, axes: Axes, model: Any, splits: Splits) -> None:
        ours = self._of_model(model)
        metric = next(iter(ours[0][1]))
        for name, method in self.classical.items():
            both = (self._of(name, method), ours)
            axes.plot(*([scores[metric] for _, scores in x] for x in both), ".", label=name)
        axes.axline((ours[0][1][metric],) * 2, slope=1, color="k", lw=0.6)
        axes.set(title=f"Each test case's {metric}", xlabel="baseline", ylabel="first seed")
        axes.legend()

    def pictures(self, model: Any) -> list[dict[str, np.ndarray]]:
        columns = {name: self._of(name, method) for name, method in self.classical.items()}
        columns["result"], rows = self._of_model(model), []
        for index in self._shown():
            case = self.cases()[index]
            row = {"input": case.seen}
            for name, results in columns.items():
                image, scores = results[index]
                metric, value = next(iter(scores.items()))
                row[f"{name}, {metric} {value:.3g}"] = self.show(image, case)
            rows.append(row | {"truth": self.show(case.truth, case)})
        return rows

    def _shown(self) -> np.ndarray:
        """The cases to picture. Of the others only the scores are kept."""
        return np.unique(np.linspace(0, len(self.cases()) - 1, _ROWS, dtype=int))

    def _of_model(self, model: Any) -> list:
        return self._of(fingerprint_arrays(model), lambda case: model(*case.inputs)[0])

    def _of(self, name: str, method: Method) -> list:
        if name not in self._results:
            images, shown = (np.asarray(method(case)) for case in self.cases()), self._shown()
            self._results[name] = [
                (image if index in shown else None, self.score(image, case))
                for index, (image, case) in enumerate(zip(images, self.cases(), strict=True))
            ]
        return self._results[name]


def _means(results: list) -> dict[str, float]:
    return {name: float(np.mean([scores[name] for _, scores in results])) for name in results[0][1]}
