"""A report as people read it: a few lines of text, and a page with plots."""

import html
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from silva_jax.experiments.report import SILVAEvidenceReport, Summary
from silva_jax.experiments.training import FitResult

_STYLE = (
    "body{font-family:sans-serif;max-width:62em;margin:2em auto}img{max-width:100%}"
    "td,th{padding:.2em .8em;text-align:left}pre{white-space:pre-wrap}"
)


def summary_lines(report: SILVAEvidenceReport, notes: Sequence[str]) -> list[str]:
    converged = sum(trial.converged for trial in report.trials)
    return [
        f"{report.family} on {report.dataset}: {report.evidence_level}",
        *(f"  test {name}: {_spread(summary)}" for name, summary in report.metrics.items()),
        *(f"  baseline, {name}: {_spread(summary)}" for name, summary in report.baselines.items()),
        f"  every solve converged in {converged} of {len(report.trials)} seeds",
        *(f"  {note}" for note in notes),
    ]


def write_page(
    folder: Path,
    report: SILVAEvidenceReport,
    notes: Sequence[str],
    fits: Sequence[FitResult] = (),
    task_figure: Callable[[Axes], None] | None = None,
    pictures: Sequence[dict[str, np.ndarray]] = (),
    headline: str = "",
) -> None:
    """Write `report.html` and, after training, `report.png` and any `pictures.png`.

    `headline` is the metric that the baselines give.
    """
    columns = "seed", "converged", "residual", "backward_residual", "best_epoch", "run_seconds"
    rows = [[*columns, *report.metrics, "failure"]] + [
        [
            *(getattr(trial, c) for c in columns),
            *map(trial.metrics.get, report.metrics),
            trial.failure,
        ]
        for trial in report.trials
    ]
    table = "".join(f"<tr>{''.join(f'<td>{_cell(x)}</td>' for x in row)}</tr>" for row in rows)
    title, *lines = map(html.escape, summary_lines(report, notes))
    details = report.model_dump_json(
        indent=1, include={"checks", "deviations", "data_receipt", "configuration", "environment"}
    )
    parts = [f"<!doctype html><meta charset=utf-8><title>{title}</title><style>{_STYLE}</style>"]
    parts += [f"<h1>{title}</h1><ul>", *(f"<li>{line}</li>" for line in lines), "</ul>"]
    if fits:
        _plots(report, fits, task_figure, headline).savefig(folder / "report.png", dpi=110)
        parts.append('<img src="report.png" alt="Loss, residuals, task figure and baselines">')
    if pictures:
        _side_by_side(pictures).savefig(folder / "pictures.png", dpi=110)
        parts.append('<img src="pictures.png" alt="Inputs, baselines, results and truths">')
    parts += [
        f"<h2>Trials</h2><table>{table}</table>",
        f"<h2>Record</h2><pre>{html.escape(details)}</pre>",
    ]
    (folder / "report.html").write_text("\n".join(parts), "utf-8")


def _spread(summary: Summary) -> str:
    if summary.mean is None or summary.interval is None:
        return "no value"
    if not summary.std:
        return f"{summary.mean:.4g}"
    low, high = summary.interval
    return f"{summary.mean:.4g} +- {summary.std:.2g} (95% interval {low:.4g} to {high:.4g})"


def _cell(value: object) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)
    return html.escape(text)


def _side_by_side(rows: Sequence[dict[str, np.ndarray]]) -> Figure:
    """Each image is grey or RGB, from 0 to 1."""
    columns, (height, width) = max(map(len, rows)), [*rows[0].values()][-1].shape[:2]
    figure = Figure((12, len(rows) * (12 / columns * height / width + 0.3)), layout="constrained")
    for row, line in zip(rows, figure.subplots(len(rows), columns, squeeze=False), strict=True):
        for axes in line:
            axes.set_axis_off()
        for axes, (title, image) in zip(line, row.items(), strict=False):
            axes.imshow(np.clip(image, 0, 1), "gray", vmin=0, vmax=1)
            axes.set_title(title, size=9)
    return figure


def _plots(
    report: SILVAEvidenceReport,
    fits: Sequence[FitResult],
    task_figure: Callable[[Axes], None] | None,
    metric: str,
) -> Figure:
    figure = Figure((10, 7.5), layout="constrained")
    losses, residuals, task, scores = figure.subplots(2, 2).flat
    for axes, title, curves in (
        (losses, "Loss", {"training": "loss", "validation": "validation_loss"}),
        (residuals, "Worst residual", {"forward": "residual", "backward": "backward_residual"}),
    ):
        for colour, (label, name) in enumerate(curves.items()):
            for index, fit in enumerate(fits):
                axes.plot(fit.history[name], f"C{colour}", lw=0.8, label=None if index else label)
        axes.set(title=title, xlabel="epoch")
        axes.legend()
    if any(np.any(fit.history["residual"] > 0) for fit in fits):
        residuals.set_yscale("log")
    if task_figure is not None:
        task_figure(task)
    if metric in report.metrics:
        entries = {"equilibrium": report.metrics[metric]}
        entries |= {name: summary for name, summary in report.baselines.items() if ": " not in name}
        for place, summary in enumerate(entries.values()):
            values = np.array(summary.values, float)
            scores.plot(values, np.full(len(values), place), "o", color=f"C{place}", alpha=0.6)
        names = [name.replace(" on ", "\non ") for name in entries]
        scores.set_yticks(range(len(entries)), names, parse_math=False)
        scores.locator_params("x", nbins=5)
        scores.set(title=f"Test {metric}, by seed", ylim=(len(entries) - 0.5, -0.5))
    return figure
