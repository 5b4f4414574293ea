"""The template environment. It escapes all text, and the pages load and run nothing."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from os import PathLike
from typing import Any

from markupsafe import Markup
lazy from jinja2 import Environment, PackageLoader, StrictUndefined

from cuvee import __version__
from cuvee.report.charts import compute_ticks
from cuvee.tables import escape_unprintable, write_atomically


@dataclass(frozen=True)
class Axis:
    """The horizontal axis of an interval plot, which the templates draw in CSS."""

    lower: float
    upper: float

    @classmethod
    def from_values(cls, values: Iterable[float]) -> Axis:
        """Return an axis that covers `values`, with some padding."""
        values = list(values)
        padding = 0.06 * (max(values) - min(values)) or 0.01
        return cls(min(values) - padding, max(values) + padding)

    @property
    def tick_labels(self) -> dict[float, str]:
        ticks = compute_ticks(self.lower, self.upper)
        step = (ticks[1] - ticks[0]) if len(ticks) > 1 else self.upper - self.lower
        digit_count = max(0, -math.floor(math.log10(1.001 * step)))
        return {tick: format_fixed(tick, digit_count) for tick in ticks}

    def format_offset(self, value: float) -> str:
        """Return the position of `value` as a CSS percentage."""
        return f"{(value - self.lower) / (self.upper - self.lower):.2%}"


def render_template(name: str, **variables: Any) -> str:
    """Render the file `name` of the templates directory."""
    return _get_environment().get_template(name).render(version=__version__, **variables)


def write_html(html: str, path: str | PathLike[str]) -> None:
    """Replace the file at `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8")


def format_fixed(value: float, digit_count: int = 0, sign: str = "") -> str:
    """Format with thousands separators and a typographic minus sign."""
    return f"{value:{sign}z,.{digit_count}f}".replace("-", "−")


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else escape_unprintable(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["fixed"] = format_fixed
    return environment
