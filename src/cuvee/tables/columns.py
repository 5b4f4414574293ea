"""A table in memory, whose columns are parsed on request.

Every table but that of the interactions is small enough to be read this way.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import polars as pl

from cuvee.arrays import Mask
from cuvee.data.ids import cast_to_ids
from cuvee.errors import CuveeError
from cuvee.tables.id_columns import parse_ids
from cuvee.tables.messages import quote_value, quote_values
from cuvee.tables.number_parsing import NumberParser, is_numeric_column
from cuvee.tables.read_options import ReadOptions
from cuvee.tables.sources import open_table
from cuvee.tables.table import LINE, Table, split_frame
from cuvee.tables.time_parsing import TimeParser


@dataclass(frozen=True)
class LoadedTable:
    """All rows of a source. A value that cannot be parsed raises an error with its location."""

    table: Table
    """The description of the source. Its batches come from memory."""
    rows: pl.DataFrame
    """With the column `LINE`."""
    options: ReadOptions

    @classmethod
    def load(cls, source: Any, options: ReadOptions, prose: bool = False) -> Self:
        """Read what `open_table` opens."""
        with open_table(source, options, prose) as table:
            rows = pl.concat(table.iter_batches({}), how="diagonal_relaxed")
        return cls(replace(table, iter_batches=lambda _: split_frame(rows)), rows, options)

    @property
    def frame(self) -> pl.DataFrame:
        """The rows. Columns are String unless the source is typed."""
        return self.rows.drop(LINE)

    def is_numeric(self, column: str) -> bool:
        """Whether at least half of the values in `column` are numbers."""
        return is_numeric_column(self.rows[column], 0.5)

    def parse_ids(self, column: str) -> pl.Series:
        """Return `column` as integers or text, with null for missing values."""
        return cast_to_ids(parse_ids(self.table, self.rows, column))

    def parse_numbers(self, column: str, is_count: bool = False) -> pl.Series:
        """Return `column` as Float64, with null for missing values."""
        if column not in self.table.columns:
            only = f"only {quote_values(self.table.columns)}"
            raise CuveeError(f"{self.table.name} has no column {quote_value(column)}, {only}")
        parse = NumberParser(self.table, column, self.options.decimal, is_count=is_count)
        return parse(self.rows).cast(pl.Float64).alias(column)

    def parse_times(self, column: str) -> pl.Series:
        """Return `column` as Int32 seconds since `EPOCH`, with null for missing values."""
        return TimeParser(self.table, column, self.options.date_order)(self.rows)

    def select_rows(self, keep: Mask) -> Table:
        """Return a source for `cuvee.read` that has only the rows in `keep`."""
        batches, row_count = split_frame(self.rows.filter(keep)), int(keep.sum())
        return replace(self.table, iter_batches=lambda _: batches, estimated_row_count=row_count)


def load_side_table(source: Any, options: ReadOptions) -> LoadedTable:
    """Load a table that accompanies the main one, whose `options` describe another layout."""
    shared = ReadOptions(encoding=options.encoding, date_order=options.date_order)
    return LoadedTable.load(source, shared, prose=True)


def read_columns(source: Any, **read_options: Any) -> LoadedTable:
    """Load any table with the given `ReadOptions`. A `LoadedTable` is returned unchanged."""
    if isinstance(source, LoadedTable):
        return source
    return LoadedTable.load(source, ReadOptions.from_keywords(read_options))


def read_table(source: Any, **read_options: Any) -> pl.DataFrame:
    """Load any table as a data frame. Columns are String unless the source is typed."""
    return read_columns(source, **read_options).frame
