"""Parsing dates and times. A time without a zone is in UTC."""

import re
from dataclasses import dataclass
from typing import Literal

import polars as pl

from cuvee.data.ids import cast_to_ids
from cuvee.data.ratings import DAY, EPOCH
from cuvee.tables.column_names import normalize_column_name
from cuvee.tables.number_parsing import NULL_TOKENS, is_numeric_column, is_within_range
from cuvee.tables.read_options import DateOrder
from cuvee.tables.table import Table

_MIN_TIME, _MAX_TIME = -568_080_000, 3_723_840_000  # 1952 and 2088, in Unix seconds.
_SPREADSHEET_DAY_OF_1970 = 25_569
_DAY_NUMBER_NAME = re.compile("days?(number|num|no|nr|index|idx|id)?")
_DATE_HINT = re.compile(
    r"(19|20)\d\d(\b|\d{4}[tT]|[年년])|\b\w{1,9}[-/., ]+\w{1,9}[-/., ]+\d\d$|\d:\d\d"
)
_ISO_FORMATS = {10: "%Y-%m-%d", 19: "%Y-%m-%d %H:%M:%S", 20: "%Y-%m-%d %H:%M:%SZ"}
_MONTH_PREFIXES = {
    "jan": "gen|ene", "feb": "fev", "mar": "mrz|mrt|maa", "apr": "avr|abr", "may": "mai|mag|mei",
    "jun": "juin|giu", "jul": "juil|lug", "aug": "aou|ago", "sep": "set", "oct": "okt|ott|out",
    "nov": "nov", "dec": "dez|dic",
}  # fmt: skip
# Applied in order, these reduce a date to three parts joined by hyphens, with a four-digit year.
_DATE_REWRITES = {
    r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? *|\b(de|of) |\W*[日일.]*$": "",
    r"(\d)(st|nd|rd|th)\b": "$1",
    r"[-/., 年년月월]+": "-",
    **{rf"\b({month}|{others})[a-z]*": month for month, others in _MONTH_PREFIXES.items()},
    r"^(\w{1,3}-\w+)-([0-6]\d)$": "$1-20$2",
    r"^(\w{1,3}-\w+)-(\d\d)$": "$1-19$2",
}
_TIME_OF_DAY = (
    r"(?:t|,? +(?:at )?|_)(?<hour>\d{1,2}):(?<minute>\d\d)(?::(?<second>\d\d)(?:[.,]\d+)?)?"
    r" *(?:(?<meridiem>[ap])\.?m\.?)? *(?:z|utc|gmt)?"
    r" *(?:(?<offset_sign>[+-])(?<offset_hours>\d\d?):?(?<offset_minutes>\d\d)?)?(?: utc)?"
)

type TimeUnit = Literal["unix", "spreadsheet days", "day numbers", "digits", "ranks"]


@dataclass
class TimeParser:
    """Parses one column batch by batch, with the same date order and unit for all batches."""

    table: Table
    column: str
    date_order: DateOrder | None = None
    """If None, it is inferred from the dates."""
    unit: TimeUnit | None = None

    def __call__(self, batch: pl.DataFrame) -> pl.Series:
        """Return Int32 seconds since `EPOCH`, with null for missing values. Raises for others."""
        values = batch[self.column]
        if values.dtype.is_nested():
            self._reject_rows(batch, values.is_not_null(), "a date or time")
        if values.dtype in (pl.Date, pl.Datetime):
            seconds = values.dt.epoch("s")
        elif values.dtype.is_numeric():
            seconds = self._parse_numbers(values)
        else:
            seconds = self._parse_text(batch, cast_to_ids(values).cast(pl.String))
        if not is_within_range(seconds, _MIN_TIME, _MAX_TIME):
            is_invalid = (seconds < _MIN_TIME) | (seconds >= _MAX_TIME)
            self._reject_rows(batch, is_invalid, "a time from 1952 to 2087")
        return (seconds.cast(pl.Int64) - EPOCH).cast(pl.Int32)

    def _reject_rows(self, batch: pl.DataFrame, is_invalid: pl.Series, expected: str) -> None:
        problem = f"is not {expected}; correct it, or give --time-col none"
        self.table.reject_rows(batch, is_invalid, self.column, problem)

    def _parse_numbers(self, values: pl.Series) -> pl.Series:
        if not values.dtype.is_integer():
            values = values.cast(pl.Float64).fill_nan(None)
        self.unit = self.unit or detect_time_unit(values, self.column)
        if self.unit in ("spreadsheet days", "day numbers"):
            origin = _SPREADSHEET_DAY_OF_1970 if self.unit == "spreadsheet days" else 0
            return ((values.cast(pl.Float64) - origin) * DAY).round()
        if values.min() == 0:  # Databases write 0 for a missing time.
            values = values.replace(0, None)
        if self.unit == "digits":
            return _parse_digits(values).fill_null(values.cast(pl.Float64) * float("inf"))
        # The magnitude distinguishes seconds from milli-, micro- and nanoseconds.
        for _ in range(3):
            if is_within_range(values, -1e10, 1e11):
                break
            is_finer = ((values < -1e10) | (values >= 1e11)).fill_null(False)
            values = (values // 1000).zip_with(is_finer, values)
        return values

    def _parse_text(self, batch: pl.DataFrame, text: pl.Series) -> pl.Series:
        first = text.drop_nulls().first()
        if isinstance(first, str) and first[4:5] == "-" and len(first) in _ISO_FORMATS:
            iso_format = _ISO_FORMATS[len(first)].replace(" ", "T" if "T" in first else " ")
            times = text.str.to_datetime(iso_format, strict=False, time_unit="ms", cache=False)
            seconds = times.dt.epoch("s")
            if seconds.count() == text.count() and is_within_range(seconds, _MIN_TIME, _MAX_TIME):
                return seconds
        elif (integers := text.cast(pl.Int64, strict=False)).count() == text.count():
            return self._parse_numbers(integers)

        distinct = text.unique().drop_nulls()
        normalized = _normalize_dates(distinct)
        numbers = normalized.str.replace(",", ".").cast(pl.Float64, strict=False)
        seconds = self._parse_numbers(numbers)
        if numbers.count() < normalized.count():
            day_first, month_first = _parse_dates(normalized)
            is_ambiguous = day_first != month_first
            self.date_order = self.date_order or _select_date_order(day_first, month_first)
            if self.date_order is None and is_ambiguous.any():
                self.date_order = self._infer_date_order()
            if self.date_order is None and is_ambiguous.any():
                rows = text.is_in(distinct.filter(is_ambiguous).implode())
                problem = "may have the day or the month first; give --date-order dmy or mdy"
                self.table.reject_rows(batch, rows, self.column, problem, date_order="dmy")
            seconds = seconds.fill_null(month_first if self.date_order == "mdy" else day_first)
        invalid = distinct.filter(seconds.is_null() & numbers.is_null() & normalized.is_not_null())
        self._reject_rows(batch, text.is_in(invalid.implode()), "a date or time")
        return text.replace_strict(distinct, seconds, default=None, return_dtype=seconds.dtype)

    def _infer_date_order(self) -> DateOrder | None:
        """Scan the whole column for a date that is valid in only one order."""
        is_dotted = True
        for batch in self.table.iter_batches({self.column: pl.String}):
            normalized = _normalize_dates(batch[self.column].cast(pl.String).unique())
            if date_order := _select_date_order(*_parse_dates(normalized)):
                return date_order
            is_dotted = is_dotted and normalized.str.contains(r"^\d\d?\.").all()
        return "dmy" if is_dotted else None  # No locale writes 01.02.2024 with the month first.


def detect_time_unit(values: pl.Series, column: str) -> TimeUnit | None:
    """Return what the numbers in a time column count, or None if it has no numbers.

    Ranks, years and other numbers too small for Unix times are "ranks": they give only an order.
    """
    if not values.count():
        return None
    if is_within_range(values, _SPREADSHEET_DAY_OF_1970, 60_000):
        return "spreadsheet days"
    is_date_range = (is_within_range(values, 1952 * 10**n, 2088 * 10**n) for n in (4, 6, 8, 10))
    if any(is_date_range) and _parse_digits(values).count() == values.count():
        return "digits"
    has_day_name = _DAY_NUMBER_NAME.fullmatch(normalize_column_name(column))
    if has_day_name and is_within_range(values, _MIN_TIME / DAY, _SPREADSHEET_DAY_OF_1970):
        return "day numbers"
    return "ranks" if is_within_range(values, -1e8, 1e8) else "unix"


def is_time_column(values: pl.Series) -> bool:
    """Whether most values are dates, or numbers as large as Unix times."""
    if is_numeric_column(values):
        median = values.cast(pl.Float64, strict=False).median()
        return isinstance(median, float) and median >= 1e8
    return is_date_column(values)


def is_date_column(values: pl.Series) -> bool:
    """Whether the dtype is temporal, or most values are dates written as text."""
    if values.dtype != pl.String:
        return values.dtype.is_temporal()
    if not any(map(_DATE_HINT.search, values.drop_nulls().head(20))):  # Parsing is slow.
        return False
    day_first, month_first = _parse_dates(_normalize_dates(values))
    return 2 * day_first.fill_null(month_first).count() > values.count()


def _select_date_order(day_first: pl.Series, month_first: pl.Series) -> DateOrder | None:
    if (day_first.is_null() == month_first.is_null()).all():
        return None
    return "dmy" if day_first.count() >= month_first.count() else "mdy"


def _parse_digits(values: pl.Series) -> pl.Series:
    digits = values.cast(pl.Int64, strict=False).cast(pl.String).str.pad_end(14, "0")
    return digits.str.to_datetime("%Y%m%d%H%M%S", strict=False, time_unit="ms").dt.epoch("s")


def _normalize_dates(text: pl.Series) -> pl.Series:
    text = text.str.normalize("NFKD").str.replace_all(r"\p{M}", "").str.normalize("NFC")
    text = text.str.strip_chars().str.to_lowercase()
    return text.replace([*NULL_TOKENS, "0000-00-00", "0000-00-00 00:00:00"], None)


def _parse_dates(text: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return Unix seconds with the day first and with the month first; null where invalid."""
    text = text.str.replace(r"^(\d{4})(\d\d)(\d\d)t(\d\d)(\d\d)(\d\d)", "$1-$2-$3 $4:$5:$6")
    hour, minute, second, offset_hours, offset_minutes = (
        pl.col(name).cast(pl.Int64, strict=False).fill_null(0)
        for name in ("hour", "minute", "second", "offset_hours", "offset_minutes")
    )
    is_valid, meridiem = (hour <= 24) & (minute < 60) & (second <= 60), pl.col("meridiem")
    hour = pl.when(meridiem.is_null()).then(hour).otherwise(hour % 12 + 12 * (meridiem == "p"))
    sign = pl.when(pl.col("offset_sign") == "-").then(-1).otherwise(1)
    minutes = hour * 60 + minute - sign * (offset_hours * 60 + offset_minutes)
    parts = text.str.extract_groups(_TIME_OF_DAY).struct.unnest()
    seconds = parts.select(pl.when(is_valid).then(minutes * 60 + second)).to_series()

    dates = text.str.replace(_TIME_OF_DAY, "")
    rewritten = distinct = dates.unique().drop_nulls()
    for pattern, replacement in _DATE_REWRITES.items():
        rewritten = rewritten.str.replace_all(pattern, replacement)

    def parse_with(numeric_format: str) -> pl.Series:
        date = pl.first()
        formats = ["%Y-%m-%d", "%Y-%b-%d"], ["%d-%b-%Y", "%b-%d-%Y", numeric_format]
        year_first, year_last = (
            pl.coalesce(date.str.to_date(each, strict=False) for each in group) for group in formats
        )
        day = pl.when(date.str.contains(r"^\d{4}-")).then(year_first).otherwise(year_last)
        midnights = rewritten.to_frame().select(day.dt.epoch("s")).to_series()
        return dates.replace_strict(distinct, midnights, default=None) + seconds

    return parse_with("%d-%m-%Y"), parse_with("%m-%d-%Y")
