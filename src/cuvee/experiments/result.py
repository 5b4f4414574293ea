"""An experiment's result, and its rendering as Markdown and SVG."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cuvee.report import charts
from cuvee.tables import write_atomically

type Row = dict[str, Any]

_COST_PREFIXES = ("seconds", "ms", "ns", "µs", "MB", "speed-up", "penalty")
"""Columns with these prefixes get three significant digits. Other floats get five decimals."""


@dataclass(frozen=True)
class Plot:
    """The column `y` against the column `x`, with a line for each value of the column `by`."""

    x: str
    y: str
    by: str | None = None
    baseline: tuple[str, float] | None = None
    """A named value of `y` to compare with."""


@dataclass(frozen=True)
class ExperimentResult:
    title: str
    note: str
    rows: list[Row]
    plot: Plot | None = None

    def to_markdown(self) -> list[str]:
        """Return the lines of a section, with the table padded to be readable in a terminal."""
        columns = [self._format_column(name) for name in self.rows[0]]
        table = [f"| {' | '.join(cells)} |" for cells in zip(*columns, strict=True)]
        return [f"## {self.title}", "", self.note, "", *table]

    def write_files(self, directory: Path, name: str) -> None:
        """Write NAME.md and, if there is a plot, NAME.svg."""
        lines = self.to_markdown()
        if self.plot:
            _write_text(directory / f"{name}.svg", self._render_plot(self.plot))
            lines += ["", f"![{self.plot.y} by {self.plot.x}]({name}.svg)"]
        _write_text(directory / f"{name}.md", "\n".join([*lines, ""]))

    def _format_column(self, name: str) -> list[str]:
        cells = [name, *(_format_cell(name, row[name]) for row in self.rows)]
        width = max(3, *map(len, cells))
        if any(isinstance(row[name], str) for row in self.rows):
            header, *body = (cell.ljust(width) for cell in cells)
            return [header, "-" * width, *body]
        header, *body = (cell.rjust(width) for cell in cells)
        return [header, ":".rjust(width, "-"), *body]

    def _render_plot(self, plot: Plot) -> str:
        series: dict[str, dict[float, float]] = {}
        for row in self.rows:
            series.setdefault(row[plot.by] if plot.by else plot.y, {})[row[plot.x]] = row[plot.y]
        return charts.plot_log2_series(series, plot.x, plot.y, plot.baseline)


def _format_cell(column: str, value: Any) -> str:
    if isinstance(value, float) and column.startswith(_COST_PREFIXES):
        return np.format_float_positional(value, 3, fractional=False, trim="-")
    if isinstance(value, float):
        return f"{value:.5f}"
    return f"{value:,}" if isinstance(value, int) else value or ""


def _write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
