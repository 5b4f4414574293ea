"""Checking whether a column's values fit the role that its name or position suggests."""

import re

import numpy as np
import polars as pl

from cuvee.arrays import Floats
from cuvee.tables.ambiguity import AmbiguityError
from cuvee.tables.column_names import rank_roles
from cuvee.tables.messages import quote_value
from cuvee.tables.number_parsing import is_numeric_column, is_within_range
from cuvee.tables.read_options import ReadOptions
from cuvee.tables.time_parsing import is_date_column

MIN_EVIDENCE_ROWS = 20
"""Fewer rows are no evidence of a distribution."""
_EVENT_TYPE = re.compile(
    "(?i).*(view|click|clk|cart|fav|pay|buy|purchase|play|order|watch|listen|transaction).*|pv"
)


def could_be_ids(values: pl.Series) -> bool:
    """Whether a column without a name holds neither dates, fractions nor Unix times."""
    if is_date_column(values) or values.dtype.is_nested():
        return False
    if not is_numeric_column(values):
        return True
    if values.dtype == pl.String and values.str.contains(r"^-?\d{0,6}[.,]0*[1-9]").any():
        return False
    numbers = values.cast(pl.Float64, strict=False).drop_nulls()
    # Unlike numeric ids, the times of a log are far apart, nearly all distinct, and recent.
    return not (
        numbers.n_unique() >= max(MIN_EVIDENCE_ROWS, 0.9 * len(numbers))
        and any(is_within_range(numbers, 8e8 * unit, 2e9 * unit) for unit in (1, 1e3, 1e6))
        and np.ptp(numbers.to_numpy()) > 100 * len(numbers)
    )


def is_line_number(values: pl.Series, other_items: list[pl.Series]) -> bool:
    """Whether a column counts the lines of orders, rather than naming the same as `other_items`."""
    numbers = values.cast(pl.String).cast(pl.Int64, strict=False)
    if len(numbers) < 4 or numbers.has_nulls():
        return False
    if not ((numbers.diff() == 1) | numbers.is_in([0, 1])).all() or numbers.n_unique() == 1:
        return False
    if not other_items:
        return "#" in values.name
    counts = ((pl.DataFrame([values, other]).n_unique(), other.n_unique()) for other in other_items)
    return any(pairs > 1.5 * min(count, values.n_unique()) and count > 1 for pairs, count in counts)


def holds_event_types(values: pl.Series) -> bool:
    """Whether a column has few distinct words, at least one of them a common event type."""
    words = set(values.drop_nulls()) if values.dtype == pl.String else set[str]()
    return len(words) <= 30 and any(map(_EVENT_TYPE.fullmatch, words))


def check_rating_scale(values: Floats, column: str, options: ReadOptions) -> None:
    """Raise `AmbiguityError` if `values` contain a "not rated" code, or look unlike ratings."""
    if len(values) < MIN_EVIDENCE_ROWS:
        return
    values = values[:: len(values) // 200_000 + 1]
    levels, name = np.unique(values), quote_value(column)
    low, high, median = levels[0], levels[-1], np.median(values)
    if options.not_rated is None and (code := _find_not_rated_code(values, levels)) is not None:
        raise AmbiguityError(
            f"{np.mean(values == code):.0%} of the ratings in {name} are {code:g}, which seems to "
            f"mean 'not rated'; give --not-rated {code:g}, or --not-rated none to keep them",
            not_rated=f"{code:g}",
        )
    if options.kind or options.rating_col:
        return
    is_named_rating = rank_roles(column).get("rating", 2) < 2
    has_long_tail = high > 10 * median and high > (100 if is_named_rating else 10)
    is_mostly_one = not is_named_rating and low == median == 1 and len(levels) > 2
    summary = f"the values in {name} ({low:g} to {high:g}, median {median:g})"
    if low >= 0 and (has_long_tail or is_mostly_one):
        message = f"{summary} look like counts; give --kind events or --kind ratings"
        raise AmbiguityError(message, kind="events")
    if not is_named_rating and (high == low == 0 or (high > 100 and low > 10)):
        raise AmbiguityError(
            f"{summary} are not a rating scale; give --rating-col none (and --item-col, if they "
            "are items), or --kind ratings",
            rating_col="none",
        )


def _find_not_rated_code(values: Floats, levels: Floats) -> float | None:
    """Return an extreme value that is detached from the distribution of the others."""
    if len(levels) < 4:
        return None
    low, high = float(levels[0]), float(levels[-1])
    if high in (99, 999, 9999) and levels[-2] <= 10:
        return high
    if low in (-9, -99, -999) and levels[1] >= -1:
        return low
    if low in (0, -1) and levels[1] > 0 and high >= 5:
        code_count, high_count = np.sum(values == low), np.sum(values > high / 2)
        low_count = np.sum(values <= 0.4 * high) - code_count
        if min(code_count, high_count) > 2 * low_count and code_count >= 0.1 * len(values):
            return low
    return None
