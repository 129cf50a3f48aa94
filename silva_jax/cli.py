"""The `silva-jax` command. JAX is imported only once there is work for it."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from silva_jax.extras import MissingExtraError


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return options.command(options)
    except (ValueError, OSError, MissingExtraError) as error:
        if getattr(options, "hook", None) and _passed_through(error, options.hook):
            raise
        print(f"silva-jax: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("silva-jax: stopped. Repeat the command to resume.", file=sys.stderr)
        return 130


def _passed_through(error: Exception, hook: str) -> bool:
    """Whether the error came from the user's own code, whose traceback they will want."""
    import traceback

    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") == hook.partition(":")[0] for frame, _ in frames)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="silva-jax", description="Deep equilibrium models in JAX."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("list", help="list the families and their data").set_defaults(command=_list)

    run = commands.add_parser("run", help="run a family's protocol and record the evidence")
    run.set_defaults(command=_run)
    run.add_argument("family", help="a name from `silva-jax list`, or a protocol's .toml file")
    run.add_argument("--tier", choices=("smoke", "workstation", "full"), default="smoke")
    run.add_argument("--dataset", help="a data set other than the tier's own")
    run.add_argument("--seeds", type=seeds, help="such as 0,1,2")
    run.add_argument("--work-dir", type=Path, help="by default runs/FAMILY-TIER-DATASET")
    run.add_argument("--hook", metavar="MODULE:FUNCTION", help="run this, not the family's task")
    run.add_argument("--plan-only", action="store_true", help="write the plan and stop")

    fit = commands.add_parser("fit", help="train on a table and score it beside a linear model")
    fit.set_defaults(command=_fit)
    fit.add_argument("table", help="a CSV, TSV or xlsx file, or iris, wine, wdbc or diabetes")
    fit.add_argument("--target", metavar="COLUMN", help="the column to predict")
    fit.add_argument("--work-dir", type=Path, help="by default runs/TABLE")
    fit.add_argument(
        "--task", choices=("classification", "regression"), help="by default, by the target"
    )
    for name, meaning in (("--categorical", "numbers that are codes"), ("--ignore", "leave out")):
        fit.add_argument(
            name, action="extend", nargs="+", default=[], metavar="COLUMN", help=meaning
        )
    fit.add_argument("--epochs", type=int, default=300)
    fit.add_argument("--seed", type=int, default=0, help="for the split and the weights")

    predict = commands.add_parser("predict", help="predict new rows with a fitted model")
    predict.set_defaults(command=_predict)
    predict.add_argument("work_dir", type=Path, help="the folder that `fit` wrote")
    predict.add_argument("table")
    predict.add_argument("--output", type=Path, help="a new CSV file; by default standard output")
    for command in (fit, predict):
        command.add_argument("--sheet", help="which sheet of a workbook")
        command.add_argument(
            "--decimal", choices=(".", ","), metavar="MARK", help="if it is unclear"
        )
    return parser


def seeds(text: str) -> list[int]:
    return [int(seed) for seed in text.replace(",", " ").split()]


def _list(options: argparse.Namespace) -> int:
    from silva_jax.experiments.protocols import (
        TIERS,
        protocol_files,
        silva_family_experiment_protocol,
    )

    for name in protocol_files():
        protocol = silva_family_experiment_protocol(name)
        print(f"{name}: {protocol.summary}")
        for tier in TIERS:
            chosen = protocol.tier(tier)
            print(f"  {tier:12} {', '.join([chosen.dataset, *chosen.other_datasets])}")
    return 0


def _run(options: argparse.Namespace) -> int:
    from silva_jax.experiments.protocols import silva_family_experiment_protocol

    protocol = silva_family_experiment_protocol(options.family)
    dataset = (options.dataset or protocol.tier(options.tier).dataset).lower()
    folder = options.work_dir or Path("runs", f"{protocol.family}-{options.tier}-{dataset}")

    from silva_jax.experiments.runner import run_protocol

    succeeded = run_protocol(
        protocol,
        options.tier,
        folder,
        options.dataset,
        options.seeds,
        options.hook,
        options.plan_only,
    )
    return 0 if succeeded else 1


def _fit(options: argparse.Namespace) -> int:
    from silva_jax.experiments.table_runner import fit_table

    names = "target", "task", "categorical", "ignore", "sheet", "decimal", "epochs", "seed"
    folder = options.work_dir or Path("runs", Path(options.table).stem)
    return 0 if fit_table(options.table, folder, **{n: getattr(options, n) for n in names}) else 1


def _predict(options: argparse.Namespace) -> int:
    from silva_jax.experiments.table_runner import predict_table

    predict_table(
        options.work_dir,
        options.table,
        options.output,
        sheet=options.sheet,
        decimal=options.decimal,
    )
    return 0
