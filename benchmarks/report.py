"""The results as a summary, tables and a chart."""

import statistics

from matplotlib.figure import Figure

from benchmarks.workloads import ACCELERATOR_ONLY

# The times in a row that are not a peer's.
_OURS = ("step", "no config", "loosest tolerance", "forward", "plain", "seeds")


def compute_speed_up(row, column: str = "step") -> float | None:
    """The speed-up of one of our columns over the row's fastest peer."""
    peers = [time for name, time in row["ms"].items() if name not in _OURS]
    return min(peers) / row["ms"][column] if peers and column in row["ms"] else None


def _group_rows(rows):
    rows = {name: row for name, row in rows.items() if "failure" not in row}
    solver = {k.removeprefix("solver: "): v for k, v in rows.items() if k.startswith("solver: ")}
    accelerator = {name: solver.pop(name) for name in ACCELERATOR_ONLY if name in solver}
    groups = {
        "Solver": {name: row for name, row in solver.items() if not row["held out"]},
        "Solver, held-out workloads": {k: row for k, row in solver.items() if row["held out"]},
        "Solver, accelerator sizes": accelerator,
    }
    for title, end in ("the specification's sizes", " x1"), ("ten times the input", " x10"):
        chosen = {k.removesuffix(end): row for k, row in rows.items() if k.endswith(end)}
        groups[f"Families at {title}"] = chosen
    return {title: group for title, group in groups.items() if group}


def _compute_speed_ups(group, column="step"):
    return {name: ratio for name, row in group.items() if (ratio := compute_speed_up(row, column))}


def format_row(row) -> str:
    """One line: the row's failure, its results, or only the peers' settings if it was not timed."""
    if "ms" not in row:
        return row.get("failure") or str(row["peer settings"])
    parts = [f"{_format_number(row['ms']['step'])} ms"]
    if ratio := compute_speed_up(row):
        parts.append(f"{ratio:.2f} times the best peer")
    if "entries" in row:
        columns = _get_solver_columns("", row, {"": row})
        shown = [
            k for k in columns if k not in ("Workload", "silva_jax", "Speed-up") and columns[k]
        ]
        parts += [f"{name} {_format_cell(columns[name])}" for name in shown]
    return ", ".join(parts)


def summarize_rows(rows) -> list[str]:
    lines = []
    for title, group in _group_rows(rows).items():
        if ratios := _compute_speed_ups(group):
            mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
            lines.append(
                f"- {title}: geometric mean speed-up {mean:.2f} over {len(ratios)} rows; "
                f"the least is {ratios[worst]:.2f} ({worst})."
            )
        for column in ("no config", "loosest tolerance"):
            if ratios := _compute_speed_ups(group, column):
                mean = statistics.geometric_mean(ratios.values())
                lines.append(f"    - With {column}: {mean:.2f} over {len(ratios)} rows.")
    for name, row in rows.items():
        for peer in row.get("inaccurate peers", ()):
            lines.append(f"- {name}: {peer} has no accurate settings.")
        for peer in filter(row.get("peer settings", {}).get, row.get("entries", ())):
            if untried := row["peer settings"][peer]["untried"]:
                lines.append(f"- {name}: tuning {peer} timed out before {', '.join(untried)}.")
    lines += [f"- {name} recompiles." for name, row in rows.items() if row.get("recompiles")]
    return lines + [
        f"- {k} failed: {row['failure']}" for k, row in rows.items() if "failure" in row
    ]


def _format_number(value) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _format_cell(value) -> str:
    return value if isinstance(value, str) else _format_number(value)


def _get_solver_columns(name, row, rows):
    ms, entry = row["ms"], row["entries"]["step"]
    peers = dict.fromkeys(k for other in rows.values() for k in other.get("entries", ()))
    evaluations = (f"{row[f'{side} evaluations']:.0f}" for side in ("forward", "backward"))
    return {
        "Workload": name,
        "silva_jax": ms["step"],
        "No config": ms.get("no config"),
        "Loosest tolerance": ms.get("loosest tolerance"),
        **{peer: ms.get(peer) for peer in peers if peer not in _OURS},
        "Speed-up": compute_speed_up(row),
        "Evaluations (forward + backward)": " + ".join(evaluations),
        "Lower bound": row["lower bound ms"],
        "Error": f"{row['error']:.0e}",
        "Compile (s)": entry["compile s"],
        "Memory (states)": entry["memory states"],
    }


def _list_solver_entries(group):
    return [
        {
            "Workload": name,
            "Entry": "silva_jax" if column == "step" else column,
            "Settings": entry["settings"],
            "Time": row["ms"][column],
            "Compile (s)": entry["compile s"],
            "Memory (states)": entry["memory states"],
        }
        for name, row in group.items()
        for column, entry in row["entries"].items()
    ]


def _format_table(title, table) -> list[str]:
    header = list(max(table, key=len))
    lines = ["", f"### {title}", "", f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    return lines + [f"| {' | '.join(map(_format_cell, map(row.get, header)))} |" for row in table]


def _get_family_columns(name, row, rows):
    ms, small = row["ms"], rows.get(f"{name} x1", row)
    columns = {
        "Family": name + " (budget)" * row["budget"],
        "Input": " x ".join(map(str, row["input"])),
        "Step": ms["step"],
        "Reference": ms.get("reference"),
        "Speed-up": compute_speed_up(row),
        "Plain call": ms["plain"],
        "Forward": ms["forward"],
        "Step per seed": ms["seeds"],
        "Compile (s)": row["compile s"],
        "Memory (MB)": row["memory MB"],
        "Evaluations": row["evaluations"],
        "Step / floor": row["floor ms"] and ms["step"] / row["floor ms"],
    }
    if small is not row and "failure" not in small:
        columns["Growth in time"] = ms["step"] / small["ms"]["step"]
        columns["In memory"] = row["memory MB"] / small["memory MB"]
    return columns


def format_tables(results) -> str:
    rows = results["rows"]
    lines = [f"{results['machine']}. Times are in ms.", "", *summarize_rows(rows)]
    for title, group in _group_rows(rows).items():
        describe = _get_solver_columns if title.startswith("Solver") else _get_family_columns
        lines += _format_table(title, [describe(name, row, rows) for name, row in group.items()])
        if title.startswith("Solver"):
            lines += _format_table(f"{title}: each entry", _list_solver_entries(group))
    return "\n".join(lines) + "\n"


def draw_chart(results) -> Figure:
    """Each row's speed-up; or with no peer at all, its time."""
    groups = _group_rows(results["rows"])
    points, label = (
        {k: _compute_speed_ups(group) for k, group in groups.items()},
        "Speed-up over the best peer",
    )
    if not any(points.values()):
        points = {k: {n: row["ms"]["step"] for n, row in g.items()} for k, g in groups.items()}
        label = "Time of a step (ms)"
    names = list(dict.fromkeys(name for values in points.values() for name in values))
    figure = Figure((9, 1.8 + 0.2 * len(names)), layout="constrained")
    axes = figure.subplots()
    for title, values in points.items():
        axes.semilogx(list(values.values()), list(map(names.index, values)), "o", label=title)
    axes.axvline(1, color="k", lw=0.8)
    axes.set_yticks(range(len(names)), names, size=8)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(title=results["machine"], xlabel=label, ylim=(len(names), -1))
    axes.grid(alpha=0.3, which="both")
    figure.legend(loc="outside lower center", ncols=2)
    return figure
