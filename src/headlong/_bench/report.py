"""Results as tables for people and as JSON for programs."""

import platform
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.metadata import distributions
from typing import Any

import torch
from rich import box
from rich.console import RenderableType
from rich.table import Table as Grid

import headlong
from headlong._bench.candidates import ALL_OURS
from headlong._bench.results import BEST, FLOOR, Measured, Ratio, Result, Settings

_DISTRIBUTIONS = ("triton", "fa3-fwd", "flash-attn-3", "flash-attn-4", "flashinfer-python", "vllm")


def describe_machine(settings: Settings) -> dict[str, Any]:
    versions = {"headlong": headlong.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    if settings.on_gpu:
        device = torch.cuda.get_device_name(settings.device)
        libraries = {"cuda": torch.version.cuda, "hip": torch.version.hip, "cudnn": torch.backends.cudnn.version()}
        versions |= {name: str(version) for name, version in libraries.items() if version}
        versions |= {name: found.version for name in _DISTRIBUTIONS for found in distributions(name=name)}
    else:
        device = f"CPU ({platform.machine()}, threads: {torch.get_num_threads()})"
    return {"device": device, "dtype": str(settings.dtype).removeprefix("torch."), "versions": versions}


def heading(machine: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"{machine['device']}, {machine['dtype']}\n{versions}"


def cell(result: Result) -> str:
    if (value := result.value) is None:
        return {"unavailable": "-", "failed": "failed", "wrong": "WRONG"}[result.status]
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def render(measured: Measured) -> Iterator[RenderableType]:
    """Yield the values, each of our back ends' ratios to the peers, and the reason for every gap."""
    names = measured.candidates
    yield f"\n{measured.table.title}, {measured.table.unit}"
    if names:
        yield _grid(names, {row: [cell(results[name]) for name in names] for row, results in measured.rows.items()})
    for ours in ALL_OURS:
        ratios = [ratio for ratio in measured.ratios() if ratio.ours.startswith(ours)]
        if any(ratio.peer == BEST for ratio in ratios):  # a column for each peer would not fit
            ratios = [ratio for ratio in ratios if ratio.peer in (BEST, FLOOR)]
        if ratios:
            yield _ratio_grid(measured, ratios)
    if differences := measured.differences():
        columns = differences.values()
        cells = {row: [f"{column[row]:+.2f}" if row in column else "-" for column in columns] for row in measured.rows}
        yield _grid(list(differences), cells)
    gaps = defaultdict(list)
    for row, results in measured.rows.items():
        for name, result in results.items():
            if result.status != "ok":
                gaps[name, result.status, result.note].append(row)
    for (name, status, note), rows in gaps.items():
        where = "" if len(rows) == len(measured.rows) else f" on {', '.join(rows)}"
        yield f"{name}: {status}{where}: {note}"


def _ratio_grid(measured: Measured, ratios: Sequence[Ratio]) -> Grid:
    rows = measured.rows
    cells = {row: [f"{ratio.rows[row]:.3f}" if row in ratio.rows else "-" for ratio in ratios] for row in rows}
    grid = _grid([measured.name(ratio) for ratio in ratios], cells)
    if len(rows) > 1:
        grid.add_section()
        grid.add_row("geometric mean", *(f"{ratio.geometric_mean:.3f}" for ratio in ratios))
        grid.add_row("lowest", *(f"{min(ratio.rows.values()):.3f}" for ratio in ratios))
        grid.add_row("highest", *(f"{max(ratio.rows.values()):.3f}" for ratio in ratios))
    return grid


def _grid(columns: Sequence[str], rows: dict[str, list[str]]) -> Grid:
    grid = Grid(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    grid.add_column(overflow="fold")
    for column in columns:
        grid.add_column(column, justify="right", overflow="fold")
    for name, cells in rows.items():
        grid.add_row(name, *cells)
    return grid


def as_json(machine: dict[str, Any], tables: Sequence[Measured]) -> dict[str, Any]:
    return {**machine, "tables": [_table_json(measured) for measured in tables]}


def _table_json(measured: Measured) -> dict[str, Any]:
    return {
        "suite": measured.suite,
        "name": measured.table.name,
        "unit": measured.table.unit,
        "rows": {
            row: {name: {"value": result.value, **vars(result)} for name, result in results.items()}
            for row, results in measured.rows.items()
        },
        "ratios": {
            measured.name(ratio): {"geometric_mean": ratio.geometric_mean, "rows": ratio.rows}
            for ratio in measured.ratios()
        },
        "differences": measured.differences(),
    }
