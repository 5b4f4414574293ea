"""Charts as SVG text. No user-supplied text enters one: names are in the surrounding HTML."""

import io
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC
from functools import wraps
from itertools import cycle
from typing import Any, Concatenate

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike
lazy import matplotlib.dates as dates
lazy import matplotlib.style as style
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from matplotlib.ticker import EngFormatter, MaxNLocator

_WINE, _GOLD, _SLATE, _GREY = "#8a1c45", "#c08a1e", "#3f6c8c", "#6f6863"
_COLOURS = _WINE, _GOLD, _SLATE, "#4f8a5b"
_STYLE: dict[str, Any] = {
    "axes.edgecolor": "#cfc8c1",
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.labelcolor": _GREY,
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "grid.color": "#ece7e1",
    "legend.frameon": False,
    "legend.labelcolor": _GREY,
    "lines.markersize": 4,
    "svg.fonttype": "none",
    "svg.hashsalt": "cuvee",  # Without it, every SVG gets random element ids.
    "text.parse_math": False,
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "ytick.major.size": 0,
}
_style_lock = threading.Lock()
"""Matplotlib's rcParams are global."""

type _Draw[**Arguments] = Callable[Concatenate[Axes, Arguments], None]


def _render_as_svg[**Arguments](
    width_inches: float, height_inches: float
) -> Callable[[_Draw[Arguments]], Callable[Arguments, Markup]]:
    """Decorate a function that draws on axes, so that it returns an <svg> element instead."""

    def decorate(draw: _Draw[Arguments]) -> Callable[Arguments, Markup]:
        @wraps(draw)
        def render_chart(*arguments: Arguments.args, **options: Arguments.kwargs) -> Markup:
            buffer = io.StringIO()
            with _style_lock, style.context(["default", _STYLE]):
                figure = Figure((width_inches, height_inches), layout="constrained")
                draw(figure.add_subplot(), *arguments, **options)
                empty_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
                figure.savefig(buffer, format="svg", metadata=empty_metadata)
            svg = buffer.getvalue()
            # Every chart gives its groups the same ids, which must be unique in a page.
            return Markup(re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :]))

        return render_chart

    return decorate


@_render_as_svg(2.9, 1.9)
def plot_histogram(axes: Axes, centres: np.ndarray, counts: np.ndarray) -> None:
    """Draw bars at `centres`, which are numbers or dates."""
    if centres.dtype.kind == "M":
        centres = dates.date2num(centres)
        # A style does not reset the caller's time zone.
        locator = dates.AutoDateLocator(UTC, minticks=2, maxticks=5)
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, UTC))
    else:
        axes.locator_params(axis="x", nbins=6)
    _draw_bars(axes, centres, counts)


@_render_as_svg(2.9, 1.9)
def plot_log2_histogram(axes: Axes, row_counts: np.ndarray) -> None:
    """Draw how many users or items have 1, 2 to 3, 4 to 7 rows, and so on."""
    counts = np.bincount(np.log2(row_counts[row_counts > 0]).astype(int))
    _draw_bars(axes, np.arange(len(counts)) + 0.5, counts)
    exponents = range(0, len(counts) + 1, 1 + len(counts) // 5)
    axes.set_xticks(exponents, [f"{2**exponent:,}" for exponent in exponents])


@_render_as_svg(2.9, 1.9)
def plot_learning_curves(
    axes: Axes, training: Sequence[float], validation: Sequence[float]
) -> None:
    """Draw the training and validation error by epoch."""
    for name, curve, colour in ("training", training, _GOLD), ("validation", validation, _WINE):
        if curve:
            axes.plot(range(1, len(curve) + 1), curve, color=colour, label=name)
    axes.locator_params(axis="x", integer=True, nbins=5)
    axes.locator_params(axis="y", nbins=4)
    axes.set_xlabel("epoch")
    axes.legend()


@_render_as_svg(4.4, 2.6)
def plot_rmse_by_bin(
    axes: Axes, bin_labels: list[str], errors: Mapping[str, ArrayLike], x_label: str
) -> None:
    """Draw a line over the bins for each of two models."""
    for (name, values), colour in zip(errors.items(), (_SLATE, _WINE), strict=False):
        axes.plot(bin_labels, values, "o-", color=colour, label=name)
    axes.set(xlabel=x_label, ylabel="RMSE")
    axes.locator_params(axis="y", nbins=5)
    axes.legend()


@_render_as_svg(6, 3.8)
def plot_log2_series(
    axes: Axes,
    series: Mapping[str, Mapping[float, float]],
    x_label: str,
    y_label: str,
    baseline: tuple[str, float] | None,
) -> None:
    """Draw a line for each series over a base-2 logarithmic x axis, and a horizontal baseline."""
    for (name, points), colour in zip(series.items(), cycle(_COLOURS)):
        axes.plot(list(points), list(points.values()), "o-", color=colour, label=name)
    if baseline:
        axes.axhline(baseline[1], color=_GREY, linestyle="--", linewidth=1, label=baseline[0])
    ticks = sorted({tick for points in series.values() for tick in points})
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.legend()


def compute_ticks(lower: float, upper: float) -> list[float]:
    """Return a few round tick values for an axis from `lower` to `upper`."""
    ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(lower, upper)
    return [float(tick) for tick in ticks if lower <= tick <= upper]


def _draw_bars(axes: Axes, centres: np.ndarray, counts: np.ndarray) -> None:
    spacing = np.diff(centres).min() if len(centres) > 1 else 1
    axes.bar(centres, counts, 0.82 * spacing, color=_WINE)
    axes.locator_params(axis="y", integer=True, nbins=4)
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
