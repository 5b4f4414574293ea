"""The report about a backtest."""

from dataclasses import dataclass
from datetime import timedelta
from os import PathLike
from typing import TYPE_CHECKING, Any

import polars as pl

from cuvee.ranking.summary import BLEND
from cuvee.report.rendering import Axis, render_template, write_html
from cuvee.tables import check_output

if TYPE_CHECKING:
    from cuvee.backtesting.result import BacktestResult


@dataclass(frozen=True)
class _Gain:
    """The blend's gain in NDCG over the system of `row`, as a line of an interval plot."""

    name: str
    row: dict[str, Any]
    value: float
    lower: float
    upper: float

    @classmethod
    def from_row(cls, name: str, row: dict[str, Any]) -> _Gain:
        value = row["ndcg_gain"]
        if row["ndcg_gain_lower"] is None:
            return cls(name, row, value, value, value)
        return cls(name, row, value, row["ndcg_gain_lower"], row["ndcg_gain_upper"])

    @property
    def is_significant(self) -> bool:
        return self.row["ndcg_gain_lower"] is not None and not self.lower <= 0 <= self.upper

    @property
    def role(self) -> str:
        """The CSS class of its table row."""
        return ("gain" if self.value > 0 else "loss") if self.is_significant else "baseline"


def write_backtest_report(result: BacktestResult, path: str | PathLike[str]) -> None:
    """Write the result of `render_backtest_report` to `path`, which must end in .html."""
    check_output(path, suffixes=[".html"])
    write_html(render_backtest_report(result), path)


def render_backtest_report(result: BacktestResult) -> str:
    """Return one self-contained HTML page about `result`, which names no user or item."""
    blend, *others = result.results.to_dicts()
    gains = [_Gain.from_row(row["name"], row) for row in others]
    strongest = max(gains, key=lambda gain: gain.row["ndcg"])

    def compare_with_strongest(table: pl.DataFrame, key: str) -> list[_Gain]:
        blend_rows, rows = (table.filter(name=name).to_dicts() for name in (BLEND, strongest.name))
        return [
            _Gain.from_row(str(row[key]), row | {"blend": blend_row})
            for blend_row, row in zip(blend_rows, rows, strict=True)
        ]

    segments = compare_with_strongest(result.segments, "segment")
    windows = compare_with_strongest(result.windows, "cutoff")
    bounds = [bound for gain in gains + segments + windows for bound in (gain.lower, gain.upper)]
    return render_template(
        "backtest.html",
        result=result,
        last_day=result.cutoffs[-1] + timedelta(result.days - 1),
        blend=blend,
        strongest=strongest,
        gains=gains,
        segments=segments,
        windows=windows,
        axis=Axis.from_values([0, *bounds]),
    )
