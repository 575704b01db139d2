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
from headlong._bench.trial import DeviceLost
from headlong._cli import activations
from headlong._cli.common import CommandError, default_device, first_line, positive_integer
from headlong._cli.generate import DEFAULT_MODEL

SUMMARY = "Check Headlong and each installed peer against fp64, then time them side by side."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suites", nargs="*", type=_suite, metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)")
    parser.add_argument("--rows", nargs="+", default=[], metavar="TEXT", help="only rows whose name contains a TEXT")
    parser.add_argument(
        "--candidates",
        nargs="+",
        choices=CANDIDATE_NAMES,
        metavar="NAME",
        help=f"only these, from {', '.join(CANDIDATE_NAMES)}",
    )
    parser.add_argument("--rounds", type=positive_integer, default=5, metavar="N", help="turns each (default: 5)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results to FILE")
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


def run(options: argparse.Namespace) -> None:
    layers = (
        activations.from_file(options.activations) if options.activations else activations.from_model(options.model)
    )
    settings = Settings(*default_device(), options.rounds, layers)
    try:
        tables = choose(options.suites or list(SUITES), options.rows, settings)
    except ValueError as error:
        raise CommandError(error) from error
    if options.json:
        _write(options.json, None)

    console = Console(markup=False, highlight=False, emoji=False)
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
    if options.json:
        _write(options.json, json.dumps(report.as_json(machine, measured), indent=2, allow_nan=False) + "\n")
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


def _write(path: Path, text: str | None) -> None:
    """Replace the file in one step. With no text, only find out whether that would work."""
    try:
        target = Path(os.path.realpath(path))
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise CommandError(f"cannot write {str(path)!r}: it is not an ordinary, writable file")
        draft = target.with_name(f".headlong-{os.getpid()}.json")
        try:
            draft.write_text(text or "", encoding="utf-8")
            if text is not None:
                draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise CommandError(f"cannot write {str(path)!r}: {error.strerror}") from error
