"""Parsing numbers with either decimal mark and with thousands separators."""

from dataclasses import dataclass
from functools import partial
from typing import cast

import polars as pl

from cuvee.data.ids import cast_to_ids
from cuvee.tables.read_options import DecimalMark
from cuvee.tables.table import Table

NULL_TOKENS = ["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n"]
"""How programs write a missing value, in lower case."""

_PATTERNS = {
    "point": r"^[+-]?([1-9][0-9]{0,2}(,[0-9]{3})+|[0-9]*)(\.[0-9]*)?([eE][+-]?[0-9]+)?$",
    "comma": r"^[+-]?([1-9][0-9]{0,2}(\.[0-9]{3})+|[0-9]*)(,[0-9]*)?([eE][+-]?[0-9]+)?$",
}
_AMBIGUOUS = r"^[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
_SAMPLE_SIZE = 2000


@dataclass
class NumberParser:
    """Parses one column batch by batch, with the same decimal mark for all batches."""

    table: Table
    column: str
    decimal: DecimalMark | None = None
    """If None, it is inferred at the first ambiguous value."""
    not_rated: str | None = None
    is_count: bool = False

    @property
    def point_is_decimal(self) -> bool:
        """False where 1.250 may mean 1250: between semicolons, or as a count between tabs."""
        if self.decimal:
            return self.decimal == "point"
        return self.table.separator in (None, ",") if self.is_count else self.table.separator != ";"

    def __call__(self, batch: pl.DataFrame) -> pl.Series:
        """Return floats, with null for missing values. Raises for text and for infinity."""
        values, reject = batch[self.column], partial(self.table.reject_rows, batch)
        if values.dtype.is_nested():
            reject(values.is_not_null(), self.column, "is not a number")
            values = pl.repeat(None, len(values), dtype=pl.Float64, eager=True)
        if not (values.dtype.is_numeric() or values.dtype == pl.Boolean):
            values = self._parse_text(batch, cast_to_ids(values).cast(pl.String))
        if not values.dtype.is_float():
            values = values.cast(pl.Float64)
        elif not values.is_finite().all():
            reject(values.is_infinite(), self.column, "is not a finite number")
            values = values.fill_nan(None)
        if self.not_rated is not None:
            marker = pl.Series([self.not_rated.replace(",", ".")]).cast(values.dtype, strict=False)
            values = values.set((values == marker).fill_null(False), None)
        return values

    def _parse_text(self, batch: pl.DataFrame, text: pl.Series) -> pl.Series:
        if self.point_is_decimal:
            values = text.cast(pl.Float64, strict=False)
            if values.null_count() == text.null_count():
                return values

        distinct = text.unique().drop_nulls()
        normalized = _normalize_numbers(distinct, self.not_rated)
        is_ambiguous = normalized.str.contains(_AMBIGUOUS).fill_null(False)
        if self.point_is_decimal:
            is_ambiguous &= normalized.str.contains(",", literal=True).fill_null(False)
        if is_ambiguous.any() and self.decimal is None:
            self.decimal = self._infer_decimal_mark()
        if is_ambiguous.any() and self.decimal is None:
            rows = text.is_in(distinct.filter(is_ambiguous).implode())
            problem = "may have decimals or thousands; give --decimal point or --decimal comma"
            likeliest = "comma" if self.table.separator == ";" else "point"
            self.table.reject_rows(batch, rows, self.column, problem, decimal=likeliest)

        point, comma = _parse_floats(normalized, "point"), _parse_floats(normalized, "comma")
        parsed = comma.fill_null(point) if self.decimal == "comma" else point.fill_null(comma)
        invalid = distinct.filter(parsed.is_null() & normalized.is_not_null())
        self.table.reject_rows(batch, text.is_in(invalid.implode()), self.column, "is not a number")
        return text.replace_strict(distinct, parsed, default=None, return_dtype=pl.Float64)

    def _infer_decimal_mark(self) -> DecimalMark | None:
        """Scan the whole column for values that are valid with only one of the marks."""
        for batch in self.table.iter_batches({self.column: pl.String}):
            distinct = batch[self.column].cast(pl.String).unique()
            normalized = _normalize_numbers(distinct, self.not_rated)
            point, comma = (normalized.str.contains(each).all() for each in _PATTERNS.values())
            if point != comma:
                return "point" if point else "comma"
        return None


def is_numeric_column(values: pl.Series, share: float = 1.0) -> bool:
    """Whether a column has values, and at least `share` of a sample of them are numbers."""
    if values.dtype != pl.String:
        return values.dtype.is_numeric()
    values = values.drop_nulls()
    values = values.sample(min(len(values), _SAMPLE_SIZE), seed=0)
    if len(values) and not values.cast(pl.Float64, strict=False).fill_nan(None).has_nulls():
        return True
    value_count = _normalize_numbers(values).count()
    return value_count > 0 and coerce_numbers(values).count() >= share * value_count


def coerce_numbers(text: pl.Series) -> pl.Series:
    """Parse text with the decimal mark that fits most values. Invalid values become null."""
    normalized = _normalize_numbers(text)
    point, comma = _parse_floats(normalized, "point"), _parse_floats(normalized, "comma")
    return comma.fill_null(point) if comma.count() > point.count() else point.fill_null(comma)


def is_within_range(values: pl.Series, low: float, high: float) -> bool:
    """Whether all non-null values are in [low, high)."""
    minimum, maximum = cast(float | None, values.min()), cast(float, values.max())
    return minimum is None or low <= minimum <= maximum < high


def _normalize_numbers(text: pl.Series, not_rated: str | None = None) -> pl.Series:
    text = text.str.normalize("NFKC").str.strip_chars().str.to_lowercase()
    text = text.replace(list({*NULL_TOKENS, (not_rated or "").lower()}), None)
    text = text.str.replace("−", "-", literal=True)
    text = text.str.replace_all(r"[ '\x{2019}]([0-9]{3})\b", "$1")
    text = text.str.replace(r"^\(([0-9.,]+)\)$|^([0-9.,]+)-$", "-$1$2")  # Accounting negatives.
    return text.replace({"true": "1", "false": "0"})


def _parse_floats(text: pl.Series, decimal: DecimalMark) -> pl.Series:
    text = text.set(~text.str.contains(_PATTERNS[decimal]).fill_null(True), None)
    text = text.str.replace_all("," if decimal == "point" else ".", "", literal=True)
    return text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
