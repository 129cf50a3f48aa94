"""The compiled part of training, for one seed on one device: a step, an epoch, an evaluation."""

import dataclasses
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from equinox.internal import unvmap_any
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, UInt32

from silva_jax.data.examples import Batch, Examples
from silva_jax.diagnostics.jacobian import jacobian_regularization_loss
from silva_jax.experiments.devices import AXIS
from silva_jax.experiments.health import BACKWARD_FAILED, NOT_FINITE, Solves, summarize
from silva_jax.experiments.objectives import Objective
from silva_jax.experiments.settings import TrainConfig
from silva_jax.nn.precision import cast_floats
from silva_jax.solvers.recording import Solve, record_solves
from silva_jax.solvers.result import BackwardProbe
from silva_jax.solvers.staging import call_with_rewrites


class Step(NamedTuple):
    loss: Array
    examples: Array
    gradient_norm: Array
    solves: Solves
    backward_status: Array
    backward_residual: Array
    backward_evaluations: Array


class TrainState(NamedTuple):
    """All that a run carries from one epoch to the next.

    Attributes:
        weights: The model's arrays; `best` is their copy from the best epoch.
        best_score: The chosen metric and the loss on validation data; less is better.
        failure: The first failure's code, epoch and residual; the code is zero if there was none.
        warning: Whether any solve has called for a warning.
    """

    weights: PyTree[Array]
    optimizer: PyTree[Array]
    key: UInt32[Array, " words"]
    best: PyTree[Array]
    best_score: Float[Array, "2"]
    best_epoch: Int[Array, ""]
    failure: Float[Array, "3"]
    warning: Float[Array, ""]
    history: Float[Array, "epochs columns"]


@dataclasses.dataclass(frozen=True)
class Trainer:
    """All that is fixed for a run. It is hashable, so equal runs share their compiled code.

    Attributes:
        skeleton: The model's leaves that are not arrays, and its structure.
        devices: How many devices split each batch.
    """

    skeleton: tuple[tuple[Any, ...], Any]
    objective: Objective
    config: TrainConfig
    optimizer: optax.GradientTransformation | None = None
    devices: int = 1

    def model(self, weights: PyTree[Array]) -> Any:
        return eqx.combine(weights, jax.tree.unflatten(self.skeleton[1], self.skeleton[0]))

    def columns(self) -> list[str]:
        """The names of the history's columns."""
        names = ["loss", "gradient_norm", "solves", "status", "residual", "iterations"]
        names += ["evaluations", "backward_status", "backward_residual", "backward_evaluations"]
        return names + [f"validation_{metric.name}" for metric in self.objective.reported]

    def start(self, weights: PyTree[Array], key: PRNGKeyArray) -> TrainState:
        return TrainState(
            weights=weights,
            optimizer=self._optimizer(1).init(eqx.filter(weights, eqx.is_inexact_array)),
            key=jax.random.key_data(key),
            best=weights,
            best_score=jnp.full(2, jnp.inf, jnp.float32),
            best_epoch=jnp.int32(-1),
            failure=jnp.zeros(3, jnp.float32),
            warning=jnp.float32(0),
            history=jnp.full((self.config.epochs, len(self.columns())), jnp.nan, jnp.float32),
        )

    def epochs(
        self,
        state: TrainState,
        train: Examples,
        validation: Examples | None,
        start: Array,
        stop: Array,
    ) -> TrainState:
        def proceed(carry: tuple[Array, TrainState]) -> Array:
            return (carry[0] < stop) & unvmap_any(carry[1].failure[0] == 0)

        def advance(carry: tuple[Array, TrainState]) -> tuple[Array, TrainState]:
            return carry[0] + 1, self._epoch(carry[1], train, validation, carry[0])

        return lax.while_loop(proceed, advance, (start, state))[1]

    def predict(
        self, weights: PyTree[Array], examples: Examples, rows: Array
    ) -> tuple[Any, Any, Solves]:
        """The output for `rows`, their targets, and how this device's solves went."""
        batch = examples.take(rows)
        with record_solves(quiet=True) as solves:
            output = self.model(weights)(*batch.inputs)
        return batch.judged(output), batch.target, summarize(solves)

    def evaluate(self, weights: PyTree[Array], examples: Examples) -> tuple[Array, Solves]:
        """The value of each of `objective.reported`, and the worst of the batches' solves."""
        metrics = self.objective.reported

        def measure(rows: Array) -> tuple[Array, Solves]:
            rows = self._own(rows)
            output, target, solves = self.predict(weights, examples, rows)
            totals = [_total(metric.function(output, target), rows) for metric in metrics]
            return self._across(lax.psum, jnp.stack(totals)), self._worst(solves)

        totals, solves = lax.map(measure, examples.plan(self.config.batch_size))
        means = totals.sum(0) / jnp.sum(examples.indices >= 0)
        values = [metric.finish(mean) for metric, mean in zip(metrics, means, strict=True)]
        return jnp.stack(values).astype(jnp.float32), jax.tree.map(jnp.max, solves)

    def gradient(
        self,
        weights: PyTree[Array],
        examples: Examples,
        rows: Array,
        key: PRNGKeyArray,
        progress: Array | float = 1.0,
    ) -> tuple[PyTree[Array], Step]:
        count, rows = jnp.sum(rows >= 0), self._own(rows)
        key = key if self.devices == 1 else jax.random.fold_in(key, lax.axis_index(AXIS))
        trained, fixed = eqx.partition(weights, eqx.is_inexact_array)
        policies: set[str | None] = set()
        batch = examples.draw(rows, jax.random.fold_in(key, 2**22))._replace(progress=progress)
        if self.objective.augment is not None:
            batch = self.objective.augment(
                self.model(weights), batch, jax.random.fold_in(key, 2**21)
            )

        def loss(trained: PyTree[Array], probe: BackwardProbe) -> tuple[Array, Solves]:
            model = self.model(eqx.combine(trained, fixed))
            with record_solves(probe, quiet=True) as solves:
                total, penalty = self._losses(model, batch, rows, key, solves)
            policies.update(solve.config.on_failure for solve in solves)
            return total / jnp.maximum(count, 1) + penalty / self.devices, summarize(solves)

        differentiate = jax.value_and_grad(loss, (0, 1), has_aux=True)
        (value, solves), (gradient, probe) = differentiate(trained, BackwardProbe())
        value, gradient, probe = self._across(lax.psum, (value, gradient, probe))
        norm, solves = optax.tree.norm(gradient), self._worst(solves)
        finite = jnp.isfinite(value + norm)
        failure = jnp.where(finite, 0, NOT_FINITE)
        blame_backward = ~probe.converged & jnp.isfinite(value) & (~finite | ("raise" in policies))
        failure = jnp.where(blame_backward, BACKWARD_FAILED, failure)
        solves = solves._replace(
            failure=jnp.where(solves.failure > 0, solves.failure, failure),
            warning=jnp.maximum(solves.warning, ~probe.converged & (None in policies)),
        )
        readings = jnp.array([probe.status, probe.residual, probe.evaluations / self.devices])
        backward = jnp.where(probe.outcomes.any(), readings, jnp.nan)
        return gradient, jax.tree.map(jnp.float32, Step(value, count, norm, solves, *backward))

    def _losses(
        self, model: Any, batch: Batch, rows: Array, key: PRNGKeyArray, solves: list[Solve]
    ) -> tuple[Array, Array | float]:
        """The sum of the examples' losses, and the penalties."""
        if self.config.mixed_precision:
            model, inputs = cast_floats((model, batch.inputs), jnp.bfloat16)
            batch = batch._replace(inputs=inputs)
        output = self.objective.training_output(model, batch, key)
        output = cast_floats(output, jnp.float32) if self.config.mixed_precision else output
        penalty: Any = 0.0
        if self.config.jacobian_penalty:
            if not solves:
                raise ValueError(
                    "jacobian_penalty needs a solve outside the model's own jit or vmap."
                )
            for index, solve in enumerate(list(solves)):
                noise = jax.random.fold_in(key, 2**20 + index)
                transition = functools.partial(call_with_rewrites, solve.transition)
                size = jacobian_regularization_loss(transition, solve.result.z, key=noise)
                penalty += self.config.jacobian_penalty * size
        if self.objective.regularizer is not None:
            penalty += self.objective.regularizer(model, batch, output)
        return _total(self.objective.loss(batch.judged(output), batch.target), rows), penalty

    def _epoch(
        self, state: TrainState, train: Examples, validation: Examples | None, epoch: Array
    ) -> TrainState:
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), epoch)
        plan = train.plan(self.config.batch_size, jax.random.fold_in(key, 0))
        optimizer = self._optimizer(len(plan))

        def step(carry: tuple, batch: tuple[Array, Array]) -> tuple[tuple, Step]:
            (weights, memory, failure), (index, rows) = carry, batch
            progress, step_key = (
                (epoch + index / len(plan)) / self.config.epochs,
                jax.random.fold_in(key, index),
            )
            gradient, report = self.gradient(weights, train, rows, step_key, progress)
            failure = _first_failure(failure, report.solves, epoch)
            # A failed seed turns to NaN, on which solves stop at once, so it holds no other up.
            gradient = jax.tree.map(lambda g: jnp.where(failure[0] > 0, jnp.nan, g), gradient)
            trained = eqx.filter(weights, eqx.is_inexact_array)
            updates, memory = optimizer.update(gradient, memory, trained)
            return (eqx.apply_updates(weights, updates), memory, failure), report

        carry = state.weights, state.optimizer, state.failure
        (weights, memory, failure), steps = lax.scan(step, carry, (1 + jnp.arange(len(plan)), plan))
        values, solves = jnp.full(len(self.objective.reported), jnp.nan, jnp.float32), None
        score, better = state.best_score, failure[0] == 0
        if validation is not None:
            values, solves = self.evaluate(weights, validation)
            failure = _first_failure(failure, solves, epoch)
            sign = -1 if self.objective.reported[0].higher_is_better else 1
            score, best = jnp.stack([sign * values[0], values[-1]]), state.best_score
            better = (score[0] < best[0]) | ((score[0] == best[0]) & (score[1] < best[1]))
            better &= failure[0] == 0
        keep: Any = functools.partial(jnp.where, better)
        worst = jax.tree.map(jnp.max, steps.solves)
        worst = worst if solves is None else jax.tree.map(jnp.maximum, worst, solves)
        return state._replace(
            weights=weights,
            optimizer=memory,
            best=jax.tree.map(keep, weights, state.best),
            best_score=keep(score, state.best_score),
            best_epoch=keep(epoch, state.best_epoch),
            failure=failure,
            warning=jnp.maximum(state.warning, worst.warning),
            history=state.history.at[epoch].set(jnp.append(_history_row(steps, worst), values)),
        )

    def _optimizer(self, batches: int) -> Any:
        config = self.config
        optimizer = self.optimizer or _named_optimizer(config, batches)
        if config.clip_norm is not None:
            optimizer = optax.chain(optax.clip_by_global_norm(config.clip_norm), optimizer)
        return (
            optax.MultiSteps(optimizer, config.accumulate) if config.accumulate > 1 else optimizer
        )

    def _own(self, rows: Array) -> Array:
        """This device's share of a batch."""
        if self.devices == 1:
            return rows
        rows = jnp.pad(rows, (0, -len(rows) % self.devices), constant_values=-1)
        return rows.reshape(self.devices, -1)[lax.axis_index(AXIS)]

    def _across(self, collective: Any, values: Any) -> Any:
        return values if self.devices == 1 else collective(values, AXIS)

    def _worst(self, solves: Solves) -> Solves:
        return self._across(lax.pmax, solves)


def _named_optimizer(config: TrainConfig, batches: int) -> optax.GradientTransformation:
    rate: Any = config.learning_rate
    if config.schedule == "cosine":
        updates = max(config.epochs * batches // config.accumulate, 1)
        rate = optax.cosine_decay_schedule(rate, updates)
    if config.optimizer == "adamw":
        return optax.adamw(rate, weight_decay=config.weight_decay)
    rule = optax.adam(rate) if config.optimizer == "adam" else optax.sgd(rate, momentum=0.9)
    return optax.chain(optax.add_decayed_weights(config.weight_decay), rule)


def _total(values: Array, rows: Array) -> Array:
    if values.shape != rows.shape:
        raise ValueError(f"Expected one value per example, shape {rows.shape}; got {values.shape}.")
    return jnp.sum(jnp.where(rows < 0, 0, values))


def _first_failure(failure: Array, solves: Solves, epoch: Array) -> Array:
    new = jnp.array([solves.failure, epoch, solves.residual], jnp.float32)
    return jnp.where(failure[0] > 0, failure, new)


def _history_row(steps: Step, worst: Solves) -> Array:
    """`Trainer.columns`, up to the validation metrics."""
    row = [jnp.average(steps.loss, weights=steps.examples), steps.gradient_norm.mean()]
    row += [worst.made, worst.status, worst.residual]
    row += [steps.solves.iterations.mean(), steps.solves.evaluations.mean()]
    row += [steps.backward_status.max(), steps.backward_residual.max()]
    return jnp.stack([*row, steps.backward_evaluations.mean()])
