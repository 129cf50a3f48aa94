"""Losses and metrics."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from silva_jax.data.examples import Batch, Examples
from silva_jax.experiments.augmentations import SimulatedStates
from silva_jax.nn.functions import key_for

PerExample = Callable[[Any, Any], Float[Array, " batch"]]


@dataclasses.dataclass(frozen=True)
class Metric:
    """`finish` of the mean over examples of `function(output, target)`."""

    name: str
    function: PerExample
    higher_is_better: bool = False
    finish: Callable[[Array], Array] = jax.nn.identity


@dataclasses.dataclass(frozen=True)
class Objective:
    """What to minimise and what to report.

    Attributes:
        loss: One value per example, from the model's output and the target.
        metrics: The first chooses the best model on validation data, and the loss breaks ties.
        regularizer: `(model, batch, output) -> scalar`, added to the loss in training only.
        augment: `(model, batch, key) -> batch`, applied to each training batch first.
    """

    loss: PerExample
    metrics: tuple[Metric, ...] = ()
    regularizer: Callable[[Any, Batch, Any], Float[Array, ""]] | None = None
    augment: Callable[[Any, Batch, PRNGKeyArray], Batch] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "metrics", tuple(self.metrics))

    @property
    def reported(self) -> tuple[Metric, ...]:
        return *self.metrics, Metric("loss", self.loss)

    def training_output(self, model: Any, batch: Batch, key: PRNGKeyArray) -> Any:
        """What `loss` judges in training. A subclass may train just a part of the model."""
        return model(*batch.inputs, **key_for(model, key))


@dataclasses.dataclass(frozen=True)
class InUnits:
    """Turns a mean error on standardised targets into one in the column's own units."""

    deviation: float
    power: float

    def __call__(self, error: Array) -> Array:
        return self.deviation * jnp.power(error, self.power)


def cross_entropy(logits: Array, labels: Array) -> Float[Array, " batch"]:
    if logits.shape[:-1] != labels.shape:
        raise ValueError(f"Logits of shape {logits.shape} do not fit labels of {labels.shape}.")
    return _per_example(optax.softmax_cross_entropy_with_integer_labels(logits, labels))


def accuracy(logits: Array, labels: Array) -> Float[Array, " batch"]:
    return _per_example(logits.argmax(-1) == labels)


def squared_error(output: Array, target: Array) -> Float[Array, " batch"]:
    return _per_example(_error(output, target) ** 2)


def absolute_error(output: Array, target: Array) -> Float[Array, " batch"]:
    return _per_example(jnp.abs(_error(output, target)))


def psnr(output: Array, target: Array) -> Float[Array, " batch"]:
    """In decibels, for a peak of 1."""
    return -10 * jnp.log10(squared_error(output, target) + 1e-10)


def psnr_loss(output: Array, target: Array) -> Float[Array, " batch"]:
    """The negative PSNR, capped near 40 dB so that blank patches do not dominate."""
    return 10 * jnp.log10(squared_error(output, target) + 1e-4)


def _error(output: Array, target: Array) -> Array:
    if output.shape not in (target.shape, (*target.shape, 1)):
        raise ValueError(f"Output of shape {output.shape} does not fit a target of {target.shape}.")
    return output.reshape(target.shape) - target


def _per_example(values: Array) -> Array:
    return values.reshape(len(values), -1).mean(1)


@dataclasses.dataclass(frozen=True)
class MarginLoss:
    """Cross-entropy at a low `temperature`, once the label's logit has given up `margin`.

    For a Lipschitz bound `L`, a margin of `sqrt(2) L r` aims at a certified radius of `r`.
    """

    margin: float
    temperature: float

    def __call__(self, logits: Array, labels: Array) -> Float[Array, " batch"]:
        handicapped = logits - self.margin * jax.nn.one_hot(labels, logits.shape[-1])
        return self.temperature * cross_entropy(handicapped / self.temperature, labels)


def euler_error(result: Any, _: Array) -> Float[Array, " batch"]:
    return jnp.abs(result.euler_residual)


def euler_loss(result: Any, _: Array) -> Float[Array, " batch"]:
    """In squared percent, which keeps its gradient clear of Adam's epsilon."""
    return (100 * result.euler_residual) ** 2


CLASSIFICATION = Objective(cross_entropy, (Metric("accuracy", accuracy, higher_is_better=True),))
REGRESSION = Objective(
    squared_error, (Metric("rmse", squared_error, finish=jnp.sqrt), Metric("mae", absolute_error))
)
RESTORATION = Objective(psnr_loss, (Metric("psnr", psnr, higher_is_better=True),))
EULER = Objective(euler_loss, (Metric("euler_error", euler_error),), augment=SimulatedStates(16))


def default_objective(examples: Examples) -> Objective:
    """Classification for integer targets, and regression for others."""
    if not isinstance(examples.target, jax.Array):
        raise TypeError("A target that is not one array needs an objective=.")
    return CLASSIFICATION if examples.target.dtype.kind in "iu" else REGRESSION
