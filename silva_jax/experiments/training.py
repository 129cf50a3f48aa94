"""The training loop: seeds side by side, progress, checkpoints and resumption."""

import dataclasses
import functools
import os
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils
from jaxtyping import PRNGKeyArray, PyTree
from tqdm.auto import tqdm

from silva_jax.data.examples import Examples, as_examples
from silva_jax.experiments import devices
from silva_jax.experiments.checkpoints import Checkpoints
from silva_jax.experiments.description import describe
from silva_jax.experiments.devices import Parallel
from silva_jax.experiments.health import Solves, describe_failure
from silva_jax.experiments.objectives import MarginLoss, Objective, cross_entropy, default_objective
from silva_jax.experiments.records import fingerprint_arrays
from silva_jax.experiments.settings import TrainConfig
from silva_jax.experiments.steps import Trainer, TrainState
from silva_jax.solvers.failure import ConvergenceError, ConvergenceWarning
from silva_jax.solvers.tracing import is_library_code, jit_by_structure, retracing_jit

CHECKPOINT_SECONDS = 30.0
# Epochs run on the device in stretches of about this long, so that the host adds next to nothing.
_STRETCH_SECONDS = 0.3
_OPTIMIZER_SETTINGS = {"optimizer", "learning_rate", "weight_decay", "schedule"}


class Splits(NamedTuple):
    train: Examples
    validation: Examples | None = None
    test: Examples | None = None


@dataclasses.dataclass(frozen=True)
class FitResult:
    """A finished run.

    Attributes:
        model: The model of the best epoch on validation data; without any, of the last.
        best_epoch: Counted from zero.
        history: One value per epoch of `loss`, `gradient_norm`, `validation_<metric>`, the solves'
            worst `status` and `residual`, their `iterations` and `evaluations` per step, and
            `backward_status`, `backward_residual` and `backward_evaluations`.
        failure: Why training stopped early, if it did.
    """

    model: Any
    last_model: Any
    best_epoch: int
    history: dict[str, np.ndarray]
    failure: str | None

    @property
    def converged(self) -> bool:
        """Whether every solve converged, forward and backward."""
        statuses = np.append(self.history["status"], self.history["backward_status"])
        return self.failure is None and not np.any(statuses > 0)


class Run:
    """Several seeds' models, trained as one program. Each ends as it would have alone."""

    def __init__(
        self,
        models: Sequence[Any],
        keys: Sequence[PRNGKeyArray],
        splits: Sequence[Splits],
        config: TrainConfig,
        objective: Objective | None = None,
        optimizer: optax.GradientTransformation | None = None,
        parallel: Parallel | None = None,
        chunk: int | None = None,
    ):
        if optimizer is not None and (ignored := _OPTIMIZER_SETTINGS & config.model_fields_set):
            raise ValueError(f"With an optimizer of your own, {sorted(ignored)} would be ignored.")
        objective = objective or default_objective(splits[0].train)
        weights = [eqx.filter(model, eqx.is_array) for model in models]
        self.trainer = _trainer(models[0], objective, config, optimizer, parallel)
        self.models, self.splits, self.parallel, self.epoch = models, splits, parallel, 0
        sets = [examples for split in splits for examples in split if examples is not None]
        _check_labels(self.trainer, weights[0], sets)
        own, shared = _separate(splits)
        self.own, self.shared = devices.place((own, shared), parallel)
        self.initial = _start(self.trainer, _stack(weights), jnp.stack(keys))
        self.state = devices.place(self.initial, parallel)
        each = -(-len(models) // devices.share(parallel, "seeds"))
        self.chunk = min(chunk or self._seeds_at_once(each, weights[0], keys[0]), each)
        # User code may read values that have changed since an equal run, so each run retraces it.
        is_library_run = is_library_code((self.trainer, splits))
        build = (
            _get_cached_program
            if is_library_run
            else functools.partial(_build_program, jit=jit_by_structure)
        )
        self._train = build(_train, self.trainer, self.chunk, parallel)
        self._test = build(_test, self.trainer, self.chunk, parallel)

    def advanced(self, state: TrainState, start: int, stop: int) -> TrainState:
        return self._train((state, self.own), self.shared, np.int32(start), np.int32(stop))

    def test(self, weights: PyTree) -> tuple[np.ndarray, Solves]:
        """Each seed's metrics and solves on its test data."""
        return jax.device_get(self._test((weights, self.own), self.shared))

    def stack_weights(self, models: Sequence[Any]) -> PyTree:
        return devices.place(_stack(eqx.filter(list(models), eqx.is_array)), self.parallel)

    def fit(
        self, checkpoints: Checkpoints | None, progress: bool, checkpoint_seconds: float
    ) -> list[FitResult]:
        if checkpoints is not None and (saved := checkpoints.resume(self.initial)):
            self.epoch, self.state = saved[0], devices.place(saved[1], self.parallel)
        epochs, stretch, saved_at = self.trainer.config.epochs, 1, time.monotonic()
        quiet = not progress or jax.process_index() > 0
        with tqdm(total=epochs, initial=self.epoch, unit="epoch", disable=quiet) as bar:
            while self.epoch < epochs and self._is_alive():
                began, stop = time.monotonic(), min(self.epoch + stretch, epochs)
                self.state = jax.block_until_ready(self.advanced(self.state, self.epoch, stop))
                now, taken, self.epoch = time.monotonic(), stop - self.epoch, stop
                stretch = int(np.clip(_STRETCH_SECONDS * taken / (now - began), 1, 16 * taken))
                stretch, due = _agree(stretch, now - saved_at >= checkpoint_seconds)
                if checkpoints is not None and (due or stop == epochs or not self._is_alive()):
                    checkpoints.save(stop, self.state)
                    saved_at = time.monotonic()
                if not quiet:
                    bar.set_postfix(self._status(), refresh=False)
                    bar.update(taken)
        state = jax.device_get(self.state)
        return [self._result(state, lane) for lane in range(len(self.models))]

    def checkpoints(
        self, folder: str | os.PathLike[str], seeds: Sequence[int] | None
    ) -> Checkpoints:
        """The run's checkpoints in `folder`. They record all that decides its result."""
        trainer = self.trainer
        training = {
            "settings": trainer.config.model_dump(),
            "objective": describe(trainer.objective),
            "own optimizer": trainer.optimizer is not None,
            "devices per batch": trainer.devices,
            "data": fingerprint_arrays(_separate([split[:2] for split in self.splits])),
            "initial weights and keys": fingerprint_arrays(
                (self.initial.weights, self.initial.key)
            ),
        }
        seeds = None if seeds is None else list(seeds)
        record = {"model": describe(self.models[0]), "seeds": seeds, "training": training}
        return Checkpoints(folder, record)

    def _seeds_at_once(self, seeds: int, weights: PyTree, key: PRNGKeyArray) -> int:
        if seeds == 1:
            return 1
        train, trainer = self.splits[0].train, dataclasses.replace(self.trainer, devices=1)
        rows = train.indices[: trainer.config.batch_size]
        size = devices.working_bytes(trainer.gradient, weights, train, rows, key)
        return _agree(devices.seeds_at_once(seeds, size))[0]

    def _is_alive(self) -> bool:
        return bool(np.any(np.asarray(self.state.failure)[:, 0] == 0))

    def _status(self) -> dict[str, str]:
        """The last epoch's figures, averaged over the seeds that have not failed."""
        alive = np.asarray(self.state.failure)[:, 0] == 0
        rows = np.asarray(self.state.history)[alive, self.epoch - 1]
        names = "loss", f"validation_{self.trainer.objective.reported[0].name}", "residual"
        figures = zip(self.trainer.columns(), rows.T, strict=True)
        return {k: f"{v.mean():.3g}" for k, v in figures if k in names and np.isfinite(v).any()}

    def _result(self, state: TrainState, lane: int) -> FitResult:
        state = jax.tree.map(lambda x: x[lane], state)
        code, epoch, residual = state.failure
        failure = f"Training stopped in epoch {int(epoch)}: {describe_failure(int(code), residual)}"
        history = state.history[: int(epoch) + 1] if code else state.history
        return FitResult(
            model=self.trainer.model(jax.device_put(state.best)),
            last_model=self.trainer.model(jax.device_put(state.weights)),
            best_epoch=int(state.best_epoch),
            history=dict(zip(self.trainer.columns(), history.T, strict=True)),
            failure=failure if code else None,
        )


def fit_supervised(
    model: Any,
    train: Examples | tuple,
    validation: Examples | tuple | None = None,
    config: TrainConfig | None = None,
    *,
    key: PRNGKeyArray,
    objective: Objective | None = None,
    optimizer: optax.GradientTransformation | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    parallel: Parallel | None = None,
    progress: bool = True,
) -> FitResult:
    """Train any Equinox module that maps a batch of inputs to a batch of outputs.

    Args:
        train: A tuple of arrays with the target last, or `Examples`; likewise `validation`.
        key: For shuffling, and for the model if its call takes `key=`.
        objective: By default classification for integer targets, and regression for others.
        optimizer: An optax optimizer, in place of the one that `config` names.
        checkpoint_dir: Where to save, every `checkpoint_seconds` and at the end. Repeating the
            call resumes from there, to the result of an unbroken run.

    Raises:
        ConvergenceError: If a solve fails and its settings say to raise, or the loss is not finite.
    """
    splits = Splits(as_examples(train), None if validation is None else as_examples(validation))
    run = Run([model], [key], [splits], config or TrainConfig(), objective, optimizer, parallel)
    checkpoints = None if checkpoint_dir is None else run.checkpoints(checkpoint_dir, None)
    (result,) = run.fit(checkpoints, progress, checkpoint_seconds)
    if result.failure is not None:
        raise ConvergenceError(result.failure)
    if np.any(run.state.warning):
        warnings.warn(_UNCONVERGED, ConvergenceWarning, stacklevel=2)
    return result


def evaluate(
    model: Any,
    data: Examples | tuple,
    objective: Objective | None = None,
    batch_size: int | None = 1024,
) -> dict[str, float]:
    """The loss and the metrics over all of `data`, and the worst `residual` of a solve."""
    examples = as_examples(data)
    objective = objective or default_objective(examples)
    trainer = _trainer(model, objective, TrainConfig(batch_size=batch_size), None, None)
    weights = eqx.filter(model, eqx.is_array)
    _check_labels(trainer, weights, [examples])
    values, solves = _evaluate(trainer, weights, examples)
    if solves.failure:
        cause = describe_failure(int(solves.failure), float(solves.residual))
        raise ConvergenceError(f"Evaluation failed: {cause}")
    if solves.warning:
        warnings.warn(_UNCONVERGED, ConvergenceWarning, stacklevel=2)
    names = [metric.name for metric in objective.reported]
    return dict(zip(names, values.tolist(), strict=True)) | {"residual": float(solves.residual)}


_UNCONVERGED = (
    "Some solves did not converge, and their last iterates were used. Raise or remove max_iter "
    "to converge, or set on_failure='ignore'."
)


def _trainer(
    model: Any, objective: Objective, config: TrainConfig, optimizer: Any, parallel: Parallel | None
) -> Trainer:
    leaves, structure = jax.tree.flatten(eqx.filter(model, eqx.is_array, inverse=True))
    skeleton = tuple(leaves), structure
    return Trainer(skeleton, objective, config, optimizer, devices.share(parallel, "data"))


def _check_labels(trainer: Trainer, weights: PyTree, sets: list[Examples]) -> None:
    """In compiled code a label out of range would wrap round, or give NaN with no reason."""
    loss = trainer.objective.loss
    if loss is not cross_entropy and not isinstance(loss, MarginLoss):
        return
    first_batch = sets[0].indices[: trainer.config.batch_size]
    classes = _count_classes(trainer, weights, sets[0], first_batch)
    for examples in sets:
        rows = np.asarray(examples.indices)
        labels = np.asarray(examples.target)[rows[rows >= 0]]
        if (wrong := labels[(labels < 0) | (labels >= classes)]).size:
            raise ValueError(f"The model has classes 0 to {classes - 1}; got the label {wrong[0]}.")


@retracing_jit
def _start(trainer: Trainer, weights: PyTree, keys: PRNGKeyArray) -> TrainState:
    return jax.vmap(trainer.start)(weights, keys)


@retracing_jit
def _count_classes(trainer: Trainer, weights: PyTree, examples: Examples, rows: Any) -> int:
    return eqx.filter_eval_shape(trainer.predict, weights, examples, rows)[0].shape[-1]


_evaluate = retracing_jit(Trainer.evaluate)


def _train(trainer: Trainer, lane: tuple, shared: Splits, start: Any, stop: Any) -> TrainState:
    splits = eqx.combine(lane[1], shared)
    return trainer.epochs(lane[0], splits.train, splits.validation, start, stop)


def _test(trainer: Trainer, lane: tuple, shared: Splits) -> Any:
    return trainer.evaluate(lane[0], eqx.combine(lane[1], shared).test)


def _build_program(
    function: Callable,
    trainer: Trainer,
    chunk: int,
    parallel: Parallel | None,
    jit: Callable = jax.jit,
) -> Callable:
    one_seed = functools.partial(function, trainer)
    mapped = devices.over_seeds(one_seed, chunk, devices.share(parallel, "seeds"))
    return devices.compile_for(mapped, parallel, jit)


_get_cached_program = functools.lru_cache(32)(_build_program)


def _stack(trees: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _separate(splits: Sequence[Any]) -> tuple[Any, Any]:
    """The arrays that differ between seeds, stacked; and the rest, once."""

    def differs(first: Any, *others: Any) -> bool:
        if any(first.shape != other.shape for other in others):
            raise ValueError(
                "Every seed's splits must have the same sizes; pad with subset(size=)."
            )
        return any(other is not first and not np.array_equal(first, other) for other in others)

    mask = jax.tree.map(differs, *splits)
    own = _stack([eqx.filter(split, mask) for split in splits])
    return own, eqx.filter(splits[0], mask, inverse=True)


def _agree(*choices: int) -> list[int]:
    """The first host's choices: hosts that went by their own clocks would fall out of step."""
    if jax.process_count() == 1:
        return list(choices)
    return multihost_utils.broadcast_one_to_all(np.array(choices, np.int32)).tolist()
