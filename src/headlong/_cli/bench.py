"""`headlong bench`."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from rich.console import Console

from headlong._bench import report
from headlong._bench.results import Measured, Settings, Table
from headlong._bench.suites import CANDIDATE_NAMES, SUITES, choose
from headlong._bench.timing import DeviceLost
from headlong._cli import activations
from headlong._cli.common import CommandError, default_device, first_line, positive_integer, require, write_file
from headlong._cli.generate import DEFAULT_MODEL

SUMMARY = "Check Headlong and each installed peer against fp64, then time them side by side."

_CHART_FORMATS = ("svg", "png")
_FILE_COLUMNS = 160  # which the widest table needs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suites", nargs="*", type=_suite, metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)")
    parser.add_argument(
        "--rows",
        nargs="+",
        default=[],
        metavar="TEXT",
        help="only rows whose name contains a TEXT, where * is any text",
    )
    parser.add_argument(
        "--candidates",
        nargs="+",
        choices=CANDIDATE_NAMES,
        metavar="NAME",
        help=f"only these, from {', '.join(CANDIDATE_NAMES)}",
    )
    parser.add_argument("--rounds", type=positive_integer, default=5, metavar="N", help="timed rounds (default: 5)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results to FILE")
    parser.add_argument("--plot", type=_chart, metavar="FILE", help="also draw a chart, in an .svg or .png FILE")
    parser.add_argument(
        "--from-json", nargs="+", type=Path, metavar="FILE", help="measure nothing, and --plot these saved results"
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--model", default=DEFAULT_MODEL, metavar="NAME_OR_FOLDER", help="for fp8-model (default: %(default)s)"
    )
    source.add_argument(
        "--activations", type=Path, metavar="FILE", help="for fp8-model: saved q, k and v, and no model"
    )


def _suite(name: str) -> str:
    if name not in SUITES:
        raise argparse.ArgumentTypeError(f"there is no suite {name!r}; the suites are {', '.join(SUITES)}")
    return name


def _chart(text: str) -> Path:
    if Path(text).suffix[1:].lower() not in _CHART_FORMATS:
        raise argparse.ArgumentTypeError(f"{text!r} does not end in .svg or .png")
    return Path(text)


def run(options: argparse.Namespace) -> None:
    _check_distinct(options)
    if options.plot:
        require("--plot", "matplotlib", extra="plot")
        write_file(options.plot, None)
    if not options.from_json:
        _run_suites(options)
    elif not options.plot or options.suites or options.candidates or options.json:
        raise CommandError("--from-json needs --plot, and takes no suites, --candidates or --json")
    else:
        from headlong._cli import plots

        plots.draw_saved(options.plot, options.from_json, options.rows)


def _check_distinct(options: argparse.Namespace) -> None:
    """No result may replace an input, or the other result."""
    taken = {os.path.realpath(path): "--from-json" for path in options.from_json or ()}
    for flag, path in (("--activations", options.activations), ("--json", options.json), ("--plot", options.plot)):
        if path and (other := taken.setdefault(os.path.realpath(path), flag)) != flag:
            raise CommandError(f"{other} and {flag} name the same file, {str(path)!r}")


def _run_suites(options: argparse.Namespace) -> None:
    layers = (
        activations.from_file(options.activations) if options.activations else activations.from_model(options.model)
    )
    settings = Settings(*default_device(), options.rounds, layers)
    try:
        tables = choose(options.suites or list(SUITES), options.rows, settings)
    except ValueError as error:
        raise CommandError(error) from error
    if options.json:
        write_file(options.json, None)
    if options.plot:
        from headlong._cli import plots

        plots.check_charted(tables)

    width = None if sys.stdout.isatty() else _FILE_COLUMNS
    console = Console(width=width, color_system=None, markup=False, highlight=False, emoji=False)
    machine = report.describe_machine(settings)
    print(report.heading(machine), flush=True)
    if settings.device.type == "cpu":
        print("There is no GPU, so these are small shapes on the CPU. They say nothing of the GPU kernels.")
    measured = []
    for suite, table in tables:
        measured.append(_measure(suite, table, list(dict.fromkeys(options.candidates or table.candidates))))
        for part in report.render(measured[-1]):
            console.print(part, soft_wrap=isinstance(part, str))

    if not any(table.candidates for table in measured):
        raise CommandError("none of the candidates can run these rows here; see the notes above")
    results = report.as_json(machine, measured)
    if options.json:
        write_file(options.json, f"{json.dumps(results, indent=2, allow_nan=False)}\n".encode())
    if options.plot:
        plots.draw(options.plot, [results])
    if any(table.faulty for table in measured):
        raise CommandError("one of Headlong's back ends failed or gave a wrong result; see the notes under the tables")


def _measure(suite: str, table: Table, candidates: Sequence[str]) -> Measured:
    rows = {}
    for row, measure in table.rows.items():
        try:
            rows[row] = measure(candidates)
        except (DeviceLost, torch.OutOfMemoryError) as error:
            raise CommandError(f"{row}: {first_line(error)}") from error
        found = [f"{name} {report.cell(result)}" for name, result in rows[row].items()]
        print(f"{row}: {', '.join(found)}", file=sys.stderr, flush=True)
    return Measured(suite, table, rows)
