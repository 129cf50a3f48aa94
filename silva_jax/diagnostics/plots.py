"""Plots of residuals and spectra. Each returns its figure, for `savefig`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from silva_jax.diagnostics.stability import StabilityReport
from silva_jax.solvers.result import SolverResult


def plot_residuals(
    results: SolverResult | Sequence[SolverResult] | Any, axes: Axes | None = None
) -> Any:
    """The residual at each measured step, for one solve, several, or a model's result."""
    results = getattr(results, "solver_results", results)
    axes = axes or Figure(layout="constrained").subplots()
    for index, result in enumerate([results] if isinstance(results, SolverResult) else results):
        for lane, history in enumerate(
            np.asarray(result.residuals).reshape(-1, result.residuals.shape[-1])
        ):
            steps, label = np.flatnonzero(np.isfinite(history)), f"{index}: {result.solver}"
            axes.semilogy(
                steps, history[steps], f"C{index}.-", label=None if lane else f"solve {label}"
            )
    axes.set(xlabel="step", ylabel="residual")
    axes.legend()
    return axes.figure


def plot_spectrum(report: StabilityReport, axes: Axes | None = None) -> Any:
    """The eigenvalues, and the discs within which they let plain and damped steps converge."""
    axes = axes or Figure(layout="constrained").subplots()
    axes.plot(report.eigenvalues.real, report.eigenvalues.imag, "k.", label="eigenvalues")
    for alpha in sorted({1.0, report.alpha, report.best_alpha or 1.0}, reverse=True):
        edge = 1 + (np.exp(2j * np.pi * np.linspace(0, 1, 200)) - 1) / alpha
        axes.plot(edge.real, edge.imag, lw=1, label=f"alpha = {alpha:g}")
    reach = 1.2 * np.nanmax(np.abs(report.eigenvalues), initial=1)
    axes.set(
        xlabel="real",
        ylabel="imaginary",
        aspect="equal",
        xlim=(-reach, reach),
        ylim=(-reach, reach),
    )
    axes.legend()
    return axes.figure
