"""The outcome of a backtest: metrics with confidence intervals that are paired over users."""

from dataclasses import dataclass
from datetime import date
from os import PathLike
from typing import Any

import polars as pl

from cuvee.backtesting.scoring import ALL, ITEM_SEGMENTS, USER_SEGMENTS
from cuvee.metrics.confidence import estimate_mean
from cuvee.ranking.summary import BLEND
lazy from cuvee.report.backtest_page import write_backtest_report

_USER_METRICS = ("ndcg", "recall", "hit_rate", "revenue")
_CATALOGUE_METRICS = ("coverage", "novelty", "diversity")


@dataclass(frozen=True, eq=False, repr=False)
class BacktestResult:
    """What `cuvee.backtest` returns.

    A metric `m` of a table has the 95% confidence interval `m_lower` to `m_upper`. `m_gain` is the
    blend's value minus the row's, and has the paired interval `m_gain_lower` to `m_gain_upper`.
    """

    k: int
    days: int
    cutoffs: tuple[date, ...]
    """The first day of each window that had a user to score."""
    repeats: bool
    results: pl.DataFrame
    """A row for each system, with its `name`."""
    results_with_repeats: pl.DataFrame | None
    """The same for lists that allow repeats, if `repeats` is false and the windows have any."""
    segments: pl.DataFrame
    """A row for each `segment` of customers or items, and each system."""
    windows: pl.DataFrame
    """A row for each `cutoff` and each system."""
    lists: pl.DataFrame
    """The lists behind `results`: cutoff, name, user, item and rank, with ids as text."""
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        table = self.results.select(
            "name", "ndcg", "ndcg_lower", "ndcg_upper", "recall", "hit_rate"
        )
        return f"<BacktestResult of {len(self.cutoffs)} windows of {self.days} days>\n{table}"

    def to_dict(self) -> dict[str, Any]:
        """Return everything but `lists` as data for JSON, with dates in ISO format."""
        with_repeats = self.results_with_repeats
        return {
            "k": self.k,
            "days": self.days,
            "repeats": self.repeats,
            "results": self.results.to_dicts(),
            "results_with_repeats": [] if with_repeats is None else with_repeats.to_dicts(),
            "segments": self.segments.to_dicts(),
            "windows": self.windows.cast({"cutoff": pl.String}).to_dicts(),
            "notes": list(self.notes),
        }

    def report(self, path: str | PathLike[str]) -> None:
        """Write one self-contained HTML page, which names no user or item."""
        write_backtest_report(self, path)


def summarize_systems(samples: pl.DataFrame, catalogue_metrics: pl.DataFrame) -> pl.DataFrame:
    """Return `BacktestResult.results` from the outputs of `WindowScorer`, with cutoff and name."""
    means = catalogue_metrics.group_by("name").agg(pl.col(_CATALOGUE_METRICS).mean())
    return _estimate_metrics(samples.filter(segment=ALL)).join(means, "name", maintain_order="left")


def summarize_segments(samples: pl.DataFrame, catalogue_metrics: pl.DataFrame) -> pl.DataFrame:
    """Return `BacktestResult.segments`. `exposure` is the segment's share of the listed items."""
    tables = [
        _estimate_metrics(rows).select(pl.lit(segment).alias("segment"), pl.all())
        for segment in (*USER_SEGMENTS, *ITEM_SEGMENTS)
        if len(rows := samples.filter(segment=segment))
    ]
    exposure = catalogue_metrics.group_by("name").agg(pl.col(ITEM_SEGMENTS).mean())
    exposure = exposure.unpivot(index="name", variable_name="segment", value_name="exposure")
    return pl.concat(tables).join(exposure, ["segment", "name"], "left", maintain_order="left")


def summarize_windows(samples: pl.DataFrame) -> pl.DataFrame:
    """Return `BacktestResult.windows`."""
    return pl.concat(
        _estimate_metrics(rows).select(pl.lit(cutoff).alias("cutoff"), pl.all())
        for (cutoff,), rows in samples.filter(segment=ALL).group_by("cutoff", maintain_order=True)
    )


def _estimate_metrics(samples: pl.DataFrame) -> pl.DataFrame:
    """Every system has the same users and windows in the same order, which pairs the samples."""
    blend = samples.filter(name=BLEND)
    cluster = blend["user"].rank("dense").to_numpy() - 1
    rows = []
    for (name,), system in samples.group_by("name", maintain_order=True):
        row: dict[str, Any] = {"name": name, "users": int(cluster.max()) + 1}
        for metric in filter(samples.columns.__contains__, _USER_METRICS):
            scale = len(system) if metric == "revenue" else 1  # Revenue is a total.
            differences = blend[metric] - system[metric]
            for key, values in (metric, system[metric]), (f"{metric}_gain", differences):
                mean, margin = estimate_mean(scale * values.to_numpy(), cluster)
                bounds = (None, None) if margin is None else (mean - margin, mean + margin)
                row |= {key: mean, f"{key}_lower": bounds[0], f"{key}_upper": bounds[1]}
        rows.append(row)
    return pl.DataFrame(rows).cast({pl.Null: pl.Float64})
