"""The linear baseline for classification."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression

INVERSE_PENALTIES = (0.01, 0.1, 1, 10, 100, 1000)
PIXEL_PENALTIES = (0.001, 0.01, 0.1, 1, 10)

Rows = tuple[np.ndarray, np.ndarray, np.ndarray]
Linear = tuple[np.ndarray, np.ndarray]


def logistic_path(
    x: np.ndarray, y: np.ndarray, classes: int, penalties: Iterable[float]
) -> list[Linear]:
    """The weights and biases, one row a class, for each inverse penalty."""
    # Centring leaves the optimum as it is, and the solver reaches it sooner.
    mean, model, path = x.mean(0), LogisticRegression(max_iter=2000, warm_start=True), []
    centred = x - mean
    for penalty in penalties:
        # Equal weights act as `C`, which scikit-learn 1.10 deprecates.
        model.fit(centred, y, sample_weight=np.full(len(y), penalty))
        weights, biases = np.zeros((classes, x.shape[1])), np.full(classes, -1e30)
        biases[model.classes_] = 0
        fitted = model.classes_[-len(model.coef_) :]  # With two classes, only the second has a row.
        weights[fitted], biases[fitted] = model.coef_, model.intercept_ - model.coef_ @ mean
        path.append((weights, biases))
    return path


def exact_radii(model: Linear, x: np.ndarray, y: np.ndarray, dual: float = 2) -> np.ndarray:
    """Each example's distance to another class, negative if it is misclassified."""
    weights, biases = model
    logits, spans = x @ weights.T + biases, np.linalg.norm(weights[:, None] - weights, dual, 2)
    rows = np.arange(len(y))
    distances = (logits[rows, y, None] - logits) / np.maximum(spans[y], 1e-30)
    distances[rows, y] = np.inf
    return distances.min(1)


def best_on_validation(
    models: Iterable[tuple[Linear, Any]],
    y: np.ndarray,
    rows: Rows,
    radius: float = 0,
    dual: float = 2,
) -> float:
    """The share of test examples that are right within `radius`, for the best model."""
    scores = (
        [np.mean(exact_radii(model, x[part], y[part], dual) > radius) for part in rows[1:]]
        for model, x in models
    )
    return float(max(scores, key=lambda pair: pair[0])[1])


def tuned_logistic(
    candidates: Iterable[Any],
    y: np.ndarray,
    rows: Rows,
    penalties: Iterable[float] = INVERSE_PENALTIES,
) -> float:
    """The test accuracy of the features and penalty that do best on validation data."""
    train, classes = rows[0], y.max() + 1
    models = (
        (model, x)
        for x in candidates
        for model in logistic_path(x[train], y[train], classes, penalties)
    )
    return best_on_validation(models, y, rows)
