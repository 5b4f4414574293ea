"""Locating a table in a sheet or a text file: below title rows, above a totals row."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import polars as pl

from cuvee.tables.column_names import get_role, is_named, normalize_column_name
from cuvee.tables.fields import Row
from cuvee.tables.messages import format_count
from cuvee.tables.number_parsing import coerce_numbers
from cuvee.tables.read_options import ReadOptions
from cuvee.tables.table import LINE, Request, Table, make_column_names

HEAD_ROWS = 200
TITLE_ROWS = 30

_NUMBER_OR_DATE = re.compile(r"[+-]?[.,]?\d[\d\s.,:/TZ+-]*([eE][+-]?\d+)?")


@dataclass(frozen=True)
class Header:
    """The rows above a table's data."""

    columns: list[str]
    title_count: int
    cells: Row | None
    """The header row as written, or None if there is none."""

    @property
    def row_count(self) -> int:
        return self.title_count + (self.cells is not None)

    def clean_table(self, body: Table) -> Table:
        """Return `body`, the text below this header, without the rows that hold no data."""
        if self.title_count:
            titles = format_count(self.title_count, "row")
            body.notes.append(f"Left out {titles} above the table in {body.name}.")

        def iter_batches(request: Request) -> Iterator[pl.DataFrame]:
            batches = map(self._drop_filler_rows, body.iter_batches(request))
            last = next(batches)
            for batch in filter(len, batches):
                if last.height:
                    yield last
                last = batch
            if has_totals := _ends_with_totals(last.drop(LINE)):
                body.notes.append(f"Left out the totals at {body.locate_row(last[LINE][-1])}.")
            has_fence = last.height and last.item(-1, 1) == "```"  # Pasted from Markdown.
            yield last.head(-1) if has_totals or has_fence else last

        return replace(body, iter_batches=iter_batches, has_header=bool(self.cells), is_typed=False)

    def _drop_filler_rows(self, batch: pl.DataFrame) -> pl.DataFrame:
        """Drop empty rows and repetitions of the header."""
        if all(batch[name].has_nulls() for name in self.columns):
            batch = batch.filter(pl.any_horizontal(pl.exclude(LINE).is_not_null()))
        cells, is_text = self.cells or (), set(batch.dtypes[1:]) == {pl.String}
        if len(cells) > 1 and is_text and batch.to_series(1).eq_missing(cells[0]).any():
            matches = (pl.nth(index).eq_missing(cell) for index, cell in enumerate(cells, 1))
            batch = batch.filter(~pl.all_horizontal(matches))
        return batch


def count_known_names(row: Row, options: ReadOptions) -> int:
    """Count the cells that are common column names, or are named by `options`."""
    given = {normalize_column_name(n) for n in options.get_given_columns() if not n.isdigit()}
    cells = {normalize_column_name(cell) for cell in row[:100] if cell} - {""}
    return sum(
        cell in given or is_named(cell, "attribute") or (len(cell) > 1 and bool(get_role(cell)))
        for cell in cells
    )


def find_header(rows: Sequence[Row], options: ReadOptions) -> Header:
    """Locate the header among the first non-empty rows of a source."""
    width = find_width(rows)
    if options.grid:
        first = next(index for index, row in enumerate(rows) if len(row) >= width)
    else:
        is_wide = (len(row) - row.count(None) > 1 and 2 * len(row) > width for row in rows)
        first = next((index for index, wide in enumerate(is_wide) if wide), 0) if width > 1 else 0

    # Only a table's first row can mix column names with numbers, such as years.
    name_counts = [
        count_known_names(row, options) if index == first or not _has_numbers(row) else 0
        for index, row in enumerate(rows[:TITLE_ROWS])
    ]
    if options.header is not False and not options.grid and max(name_counts) >= 2:
        first, has_header = name_counts.index(max(name_counts)), True
    elif options.header is not None:
        has_header = options.header
    elif options.grid:
        has_header = _is_grid_header(rows[first], rows[first + 1 :])
    else:
        has_header = _is_header(rows[first], rows[first + 1 :], options)

    if has_header:
        width = max(len(rows[first]), find_width(rows[first:]) if options.grid else 0)
    elif not options.grid:
        width = max(width, min(len(row) for row in rows[first:]))
    cells = [*rows[first], *[None] * width][:width] if has_header else [None] * width
    return Header(make_column_names(cells), first, cells if has_header else None)


def find_width(rows: Sequence[Row]) -> int:
    """Return the most frequent number of fields; of equally frequent ones, the largest."""
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width))


def _is_header(row: Row, body: Sequence[Row], options: ReadOptions) -> bool:
    if _has_numbers(row):
        return False
    columns = ([r[index] for r in body if index < len(r) and r[index]] for index in range(len(row)))
    has_text_above_numbers = any(
        cell and column and all(map(_is_number, column[:-1] or column))
        for cell, column in zip(row, columns, strict=True)
    )
    # In a single column, a word above numbers is as likely an id as a name.
    return count_known_names(row, options) > 0 or (len(row) > 1 and has_text_above_numbers)


def _is_grid_header(row: Row, body: Sequence[Row]) -> bool:
    corner, *items = row
    if not all(items[:-1]) or len(set(items)) < len(items):
        return False
    if not corner or get_role(corner) == "user" or is_named(corner, "row label"):
        return True
    return not _has_numbers(items) and any(map(_has_numbers, body))


def _ends_with_totals(frame: pl.DataFrame) -> bool:
    """A user may be named Total, so the row must also differ from the data or sum it."""
    if frame.height < 2 or frame.width < 2:
        return False
    last_row, body = frame.row(-1), frame.head(-1)
    index, word = next((index, cell) for index, cell in enumerate(last_row) if cell is not None)
    if not isinstance(word, str) or not is_named(word, "total"):
        return False
    if (body.to_series(index) == word).any():
        return False
    if not body.to_series(index).cast(pl.Float64, strict=False).has_nulls():
        return True
    for column in frame:
        if column[-1] is None and column.null_count() == 1:
            return True
        values = coerce_numbers(column.cast(pl.String))
        if values[-1] and len(body) > 2 and abs(values.head(-1).sum() / values[-1] - 1) < 1e-6:
            return True
    return False


def _is_number(cell: str | None) -> bool:
    return bool(cell and _NUMBER_OR_DATE.fullmatch(cell[:100]))


def _has_numbers(row: Row) -> bool:
    return any(map(_is_number, row))
