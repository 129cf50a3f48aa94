"""Run every solver workload and every family on the present device, beside the installed peers.

    python -m benchmarks [--only NAME ...] [--out DIRECTORY] [--peers [NAME ...]] [--retune]

It writes `results.json`, `results.md` and `results.png`. Finding each peer's best settings is
slow, so they are kept in the directory's `tuning.json` for the next run on the same device.
"""

import argparse
import concurrent.futures
import importlib.util
import json
import math
import multiprocessing
import os
from pathlib import Path

import jax

from benchmarks import report
from benchmarks.cases import CASES
from benchmarks.families import measure_family
from benchmarks.peers import PEERS
from benchmarks.solver import SolverOptions, measure_solver, tune_solver_peers
from benchmarks.timing import attempt, machine
from benchmarks.workloads import ACCELERATOR_ONLY, WORKLOADS
from silva_jax.experiments.records import write_json

FORMAT_VERSION = 2


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--only", nargs="+", default=[""], help="run the rows whose names contain any of these")
    add("--out", type=Path, default=Path(__file__).parent / "results", help="the output directory")
    add("--retune", action="store_true", help="ignore the peers' stored settings")
    add("--single-process", action="store_true", help="do not start a process for each row")
    add = parser.add_argument_group("solver rows").add_argument
    add("--peers", nargs="*", choices=PEERS, default=[*PEERS], help="with no name, run no peer")
    add("--default-only", action="store_true", help="time only our default configuration")
    add("--tune-only", action="store_true", help="write tuning.json, and time nothing")
    add(
        "--tuning-timeout",
        type=float,
        default=math.inf,
        metavar="SECONDS",
        help="per peer and row; after it, no further method is tried once one is accurate",
    )
    return parser


def list_jobs(options: argparse.Namespace, backend: str) -> dict:
    """Each selected row's function and arguments, by name."""
    solver_options = SolverOptions(options.peers, options.default_only, options.tuning_timeout)
    function = tune_solver_peers if options.tune_only else measure_solver
    names = [name for name in WORKLOADS if backend != "cpu" or name not in ACCELERATOR_ONLY]
    jobs = {f"solver: {name}": (function, (name, solver_options)) for name in names}
    if not options.tune_only:
        jobs |= {f"{name} x{n}": (measure_family, (name, n)) for name in CASES for n in (1, 10)}
    return {name: job for name, job in jobs.items() if any(text in name for text in options.only)}


def main(arguments=None) -> int:
    parser = make_parser()
    options = parser.parse_args(arguments)
    # PyTorch shares the accelerator's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    # A process for each row, as the allocator's state after one can double the next one's time.
    # This process then starts no backend, and so leaves an accelerator to them.
    context = multiprocessing.get_context("forkserver")
    has_torch = "silva_networks" in options.peers and importlib.util.find_spec("silva_networks")
    peer_modules = ["benchmarks.reference"] if has_torch else []
    context.set_forkserver_preload(["benchmarks.families", "benchmarks.solver", *peer_modules])

    def run_job(function, *arguments):
        if options.single_process:
            return function(*arguments)
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
            return pool.submit(function, *arguments).result()

    jobs = list_jobs(options, run_job(jax.default_backend))
    if not jobs:
        parser.error(f"no row's name contains any of {options.only}")
    path, device = options.out / "tuning.json", run_job(machine)
    stored = json.loads(path.read_text()) if path.exists() else {}
    tuning, rows = stored.setdefault(f"{device}, format {FORMAT_VERSION}", {}), {}
    results = {"format_version": FORMAT_VERSION, "machine": device, "rows": rows}
    for name, job in jobs.items():
        known = {} if options.retune else tuning.get(name, {})
        rows[name], tuning[name] = run_job(attempt, *job, known)
        rows[name]["peer settings"] = tuning[name]
        write_json(path, stored)
        print(name, report.format_row(rows[name]), sep=": ", flush=True)
        if not options.tune_only:
            write_json(options.out / "results.json", results)
            (options.out / "results.md").write_text(report.format_tables(results), "utf-8")

    if not options.tune_only:
        report.draw_chart(results).savefig(options.out / "results.png", dpi=100)
        print(*report.summarize_rows(rows), f"See {options.out / 'results.md'}", sep="\n")
    return int(any("failure" in row for row in rows.values()))


if __name__ == "__main__":
    raise SystemExit(main())
