"""An opened source: named columns, and rows that are read in batches."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any, Self

import polars as pl

from cuvee.errors import CuveeError
from cuvee.limits import MAX_COLUMNS, require_within
from cuvee.tables.ambiguity import AmbiguityError
from cuvee.tables.messages import quote_value

# Without this, Polars panics on a time zone that is a fixed offset, such as +05:30.
os.environ.setdefault("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "1")

LINE = "\0line"
"""The column of a batch that holds each row's location in its source."""

BATCH_ROWS = 1 << 19
SAMPLE_ROWS = 1000

type Request = Mapping[str, type[pl.DataType]]
"""The columns to read, each with the dtype to try if the source is text. Empty means all."""

type BatchSource = Callable[[Request], Iterable[pl.DataFrame]]

SAMPLE: Request = {}
"""Requests all columns, and tells a source that only the first rows will be read."""


class EmptyTableError(CuveeError):
    """The source has neither a header nor rows."""


@dataclass(frozen=True)
class Table:
    """Rows that can be iterated over any number of times, in bounded memory."""

    name: str
    columns: Sequence[str]
    iter_batches: BatchSource
    """Yields at least one frame, with `LINE` and at least the requested columns."""
    locate_row: Callable[[int], str]
    """Maps a `LINE` value to a location for messages, such as "ratings.csv, line 7"."""
    has_header: bool = True
    """False if the column names are generated."""
    is_typed: bool = True
    """False if the source holds only text, so that 7 and "7" are indistinguishable."""
    estimated_row_count: int = 0
    separator: str | None = None
    """The field separator, if the source is delimited text."""
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        require_within(len(self.columns), MAX_COLUMNS, f"columns in {self.name}")

    @classmethod
    def from_batches(
        cls, name: str, columns: Sequence[str], source: BatchSource, **fields: Any
    ) -> Self:
        """Build a table from frames that lack `LINE`. Their rows are numbered from 1."""

        def iter_batches(request: Request) -> Iterator[pl.DataFrame]:
            row = 1
            for batch in source(request):
                yield batch.with_row_index(LINE, row)
                row += batch.height

        return cls(name, columns, iter_batches, lambda row: f"{name}, row {row}", **fields)

    @classmethod
    def from_frame(cls, frame: pl.DataFrame, name: str = "the table", **fields: Any) -> Self:
        batches = split_frame(convert_offset_time_zones(frame, frame.schema))
        fields |= {"estimated_row_count": frame.height}
        return cls.from_batches(name, frame.columns, lambda _: batches, **fields)

    @cached_property
    def sample(self) -> pl.DataFrame:
        """Up to `SAMPLE_ROWS` first rows."""
        return next(iter(self.iter_batches(SAMPLE))).head(SAMPLE_ROWS).drop(LINE)

    def map_batches(
        self, convert: Callable[[pl.DataFrame], pl.DataFrame], inputs: Sequence[str], **fields: Any
    ) -> Self:
        """Return a table with other `fields`, whose batches `convert` computes from `inputs`."""

        def iter_batches(request: Request) -> Iterator[pl.DataFrame]:
            request = request and {**request, **dict.fromkeys(inputs, pl.String)}
            return map(convert, self.iter_batches(request))

        return replace(self, iter_batches=iter_batches, **fields)

    def reject_rows(
        self, batch: pl.DataFrame, is_invalid: pl.Series, column: str, problem: str, **options: str
    ) -> None:
        """Raise for the first invalid row, if any, with its location and its value in `column`.

        With read `options` that would settle the problem, the error is an `AmbiguityError`.
        """
        if is_invalid.any():
            row = is_invalid.arg_true()[0]
            location = f"{self.locate_row(batch[LINE][row])}, column {quote_value(column)}"
            message = f"{location}: {quote_value(batch[column][row])} {problem}"
            raise AmbiguityError(message, **options) if options else CuveeError(message)


def split_frame(frame: pl.DataFrame) -> list[pl.DataFrame]:
    """Return at least one slice of `frame`, each of at most `BATCH_ROWS` rows."""
    return list(frame.iter_slices(BATCH_ROWS)) or [frame]


def make_column_names(cells: Sequence[object]) -> list[str]:
    """Return unique names for header cells. Empty and repeated ones get their position."""
    names: dict[str, None] = {}
    for position, cell in enumerate(cells, 1):
        name = str(cell if cell is not None else "").strip().replace("\0", "")
        name = name or f"column_{position}"
        if name in names:
            name = next(f"{name}_{n}" for n in count(position) if f"{name}_{n}" not in names)
        names[name] = None
    return list(names)


def convert_offset_time_zones[F: (pl.DataFrame, pl.LazyFrame)](frame: F, schema: pl.Schema) -> F:
    """Convert timestamps with a fixed offset to UTC, because Polars cannot format them."""
    names = [n for n, dtype in schema.items() if ":" in (getattr(dtype, "time_zone", "") or "")]
    columns = pl.selectors.by_name(names)
    return frame.with_columns(columns.dt.convert_time_zone("UTC")) if names else frame
