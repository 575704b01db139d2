"""`headlong bench --plot`: reads saved results, and draws those that fit a chart. Needs matplotlib."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from headlong._bench import chart
from headlong._bench.results import Table
from headlong._bench.suites import select_rows
from headlong._cli.common import MIB, CommandError, read_file, visible, write_file

_CHARTED_SUITES = ("forward", "backward", "decode", "fp8")
_CHARTED = f"the suites {', '.join(_CHARTED_SUITES)}, or the model table or sweep of models"
_MAX_JSON_BYTES = 16 * MIB
_MAX_CHART_ROWS, _MAX_CAPTION = 500, 200
_MAX_HEAT_MAPS, _MAX_CELLS = 16, 2000


def check_charted(tables: Sequence[tuple[str, Table]]) -> None:
    """Refuse, before it starts, a run that would leave nothing to draw. Each table comes with its suite."""
    if not any(suite in _CHARTED_SUITES or table.name in chart.MODEL_TABLES for suite, table in tables):
        raise CommandError(f"--plot needs rows from one of {_CHARTED}")


def draw_saved(path: Path, sources: Sequence[Path], row_filters: Sequence[str]) -> None:
    draw(path, _cut([_read(source) for source in sources], row_filters))


def _read(path: Path) -> Any:
    content = read_file(path, _MAX_JSON_BYTES)
    try:
        results = json.loads(content)
        chart.panels([results]), chart.model_panels([results]), chart.heat_maps([results]), chart.machine(results)
        for table in results["tables"]:
            table["rows"].keys()
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise CommandError(f"cannot read {str(path)!r}: it is not what `headlong bench --json` writes") from error
    return results


def _cut(runs: list[Any], row_filters: Sequence[str]) -> list[Any]:
    tables = [table for run in runs for table in run["tables"]]
    try:
        wanted = select_rows((name for table in tables for name in table["rows"]), row_filters)
    except ValueError as error:
        raise CommandError(error) from error
    for table in tables:
        table["rows"] = {name: row for name, row in table["rows"].items() if name in wanted}
    return runs


def draw(path: Path, runs: Sequence[dict[str, Any]]) -> None:
    panels, maps = chart.panels(runs) + chart.model_panels(runs), chart.heat_maps(runs)
    if not panels and not maps:
        raise CommandError(f"there is nothing to plot: no figure from the main tables of {_CHARTED}")
    if len(maps) > _MAX_HEAT_MAPS or sum(len(each.cells) for each in maps) > _MAX_CELLS:
        raise CommandError(
            f"the sweep is too large to plot; the limits are {_MAX_HEAT_MAPS} maps and {_MAX_CELLS} cells"
        )
    if (rows := sum(len(panel.rows) for panel in panels)) > _MAX_CHART_ROWS:
        raise CommandError(f"there are {rows} rows to plot, and the limit is {_MAX_CHART_ROWS}")
    panels = [
        panel._replace(unit=_caption(panel.unit), rows={_caption(row): speeds for row, speeds in panel.rows.items()})
        for panel in panels
    ]
    machines = " and ".join(dict.fromkeys(_caption(chart.machine(run)) for run in runs))
    write_file(path, chart.draw(panels, maps, machines, path.suffix[1:].lower()))


def _caption(value: object) -> str:
    """Escape text from a saved file, since an SVG file cannot hold control characters."""
    if len(text := str(value)) > _MAX_CAPTION:
        raise CommandError(f"the name {text[:20]!r}... is longer than the limit of {_MAX_CAPTION} characters")
    return visible(text)
