"""Identify a dynamical system. It is scored running freely, from its inputs alone."""

import functools
from typing import Any

import numpy as np
import scipy.signal
from jaxtyping import Array
from matplotlib.axes import Axes
from numpy.lib.stride_tricks import sliding_window_view

from silva_jax.data.datasets import SequenceDataset
from silva_jax.data.examples import ArrayExamples
from silva_jax.experiments.objectives import InUnits, Metric, Objective, squared_error
from silva_jax.experiments.protocols import TaskOptions
from silva_jax.experiments.tasks.task import Task, accept_only, held_out_outputs
from silva_jax.experiments.training import Splits

_WINDOWS_PER_STEP = 4
_ORDERS = range(1, 13)
_SHOWN = 1024


def error_after_washout(output: Array, target: Array) -> Array:
    return squared_error(output[:, -target.shape[1] :], target)


def simulation_task(data: SequenceDataset, options: TaskOptions) -> Task:
    accept_only(options, "window", "washout")
    x, y = ((v - v[data.train].mean(0)) / v[data.train].std() for v in (data.x, data.y))
    deviation, washout = float(data.y[data.train].std()), options.washout
    window = options.window or len(data.train) - washout
    if not 0 < window <= len(data.train) - washout:
        raise ValueError(f"window and washout must fit in the {len(data.train)} training steps.")

    def sequences(starts: np.ndarray, length: int) -> ArrayExamples:
        steps = starts[:, None] + np.arange(-washout, length)
        return ArrayExamples(x[steps], y[steps[:, washout:]])

    starts = data.train[
        washout : len(data.train) - window + 1 : max(window // _WINDOWS_PER_STEP, 1)
    ]
    held_out = (
        sequences(rows[:1], len(rows)) if rows.size else None
        for rows in (data.validation, data.test)
    )
    splits = Splits(sequences(starts, window), *held_out)
    error = functools.cache(lambda: deviation * _tuned_arx(x[:, 0], y[:, 0], data))
    rmse = Metric("rmse", error_after_washout, finish=InUnits(deviation, 0.5))
    return Task(
        sizes={"in_dim": x.shape[1], "out_dim": y.shape[1]},
        objective=Objective(error_after_washout, (rmse,)),
        splits=lambda seed: splits,
        baselines=lambda *_: {"linear ARX": error()},
        figure=functools.partial(_draw_simulation, deviation),
    )


def _tuned_arx(u: np.ndarray, y: np.ndarray, data: SequenceDataset) -> float:
    """Each run starts from the measured outputs, which the network is not given."""

    def error(order: int, rows: np.ndarray) -> float:
        inputs, outputs = (
            sliding_window_view(np.float64(v[data.train]), order + 1)[:, ::-1] for v in (u, y)
        )
        weights = np.linalg.lstsq(np.hstack([inputs, -outputs[:, 1:]]), outputs[:, 0])[0]
        system = weights[: order + 1], np.append(1, weights[order + 1 :])
        past, future = rows[order - 1 :: -1], rows[order:]
        start = scipy.signal.lfiltic(*system, y[past], u[past])
        simulated = scipy.signal.lfilter(*system, u[future], zi=start)[0]
        return float(np.sqrt(np.mean((simulated - y[future]) ** 2)))

    known = data.validation if data.validation.size else data.train
    return error(min(_ORDERS, key=lambda order: error(order, known)), data.test)


def _draw_simulation(deviation: float, axes: Axes, model: Any, splits: Splits) -> None:
    truth, output = (
        deviation * values[0, -_SHOWN:, 0] for values in held_out_outputs(model, splits)
    )
    axes.plot(truth, "k", lw=0.8, label="measured, less its mean")
    axes.plot(output[-len(truth) :] - truth, lw=0.8, label="error")
    axes.set(title="End of the test record, first seed", xlabel="step")
    axes.legend()
