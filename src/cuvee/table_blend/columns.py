"""Selecting and parsing the columns of a table that can be a blender's inputs.

Tables are read in batches, because text takes about seven times the memory of its numbers.
"""

import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import polars as pl

from cuvee.arrays import Floats, Mask
from cuvee.config import format_suggestion
from cuvee.errors import CuveeError
from cuvee.limits import require_within
from cuvee.tables.number_parsing import NumberParser, is_numeric_column
from cuvee.tables.read_options import DecimalMark
from cuvee.tables.table import LINE, Table

MAX_INPUTS = 1000

_MAX_MAGNITUDE = 1e18
"""The product of two such numbers still fits in a float32."""

_PANDAS_INDEX_PATTERN = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")
"""The names under which pandas saves its index."""


def read_training_table(
    table: Table, target: str, ids: Sequence[str], decimal: DecimalMark | None
) -> tuple[Floats, dict[str, Floats], list[str]]:
    """Return the target, the usable input columns, and notes on what was omitted."""
    for name in ids:
        _require_column(table, name)
    names = [name for name in table.columns if name != target and name not in ids]
    require_within(len(names), MAX_INPUTS, "columns to blend")
    candidates = [name for name in names if not _is_index_column(table, name)]
    parsed = parse_columns(table, [target, *candidates], decimal, optional_names=candidates)
    target_values = parsed.pop(target)
    has_target, notes = ~np.isnan(target_values), []
    if has_target.sum() < 2:
        raise CuveeError(f"blending needs at least two rows with a value in {target!r}")
    if not has_target.all():
        notes.append(f"Left out {(~has_target).sum():,} rows that have no {target!r}.")
    target_values = target_values[has_target]

    columns: dict[str, Floats] = {}
    for name in names:
        if name not in candidates:
            notes.append(f"The column {name!r} only labels the rows, so it is not an input.")
            continue
        if name not in parsed:
            notes.append(f"The column {name!r} holds no numbers, so it is not an input.")
            continue
        column = select_complete_rows(table, name, parsed.pop(name), has_target)
        same_first_value = (other for other, values in columns.items() if values[0] == column[0])
        duplicates = (other for other in same_first_value if np.array_equal(columns[other], column))
        if column.min() == column.max():
            notes.append(f"The column {name!r} is constant, so it is not an input.")
        elif original_name := next(duplicates, None):
            notes.append(f"The column {name!r} repeats {original_name!r}, so it is not an input.")
        elif np.array_equal(column, target_values):
            raise CuveeError(f"the column {name!r} repeats the target; leave it out with --id")
        else:
            columns[name] = column
    if not columns:
        raise CuveeError(" ".join([f"there is no column to blend besides {target!r}.", *notes]))
    return target_values, columns, notes


def parse_columns(
    table: Table,
    names: Sequence[str],
    decimal: DecimalMark | None,
    optional_names: Collection[str] = (),
) -> dict[str, Floats]:
    """Return columns as float32, with NaN for missing values.

    One of `optional_names` is omitted if it is empty, or if its first batch with values is not
    mostly numbers.
    """
    for name in names:
        _require_column(table, name)
    parsers = {name: NumberParser(table, name, decimal) for name in names}
    chunks: dict[str, list[Floats]] = {name: [] for name in names}
    undecided_names, first_row = set(optional_names), 0
    for batch in table.iter_batches({}):
        for name in list(chunks):
            if name in undecided_names and batch[name].count():
                undecided_names.remove(name)
                if not is_numeric_column(batch[name], 0.5):
                    del chunks[name]
                    continue
            values = parsers[name](batch).to_numpy()
            _require_bounded(table, name, values, first_row)
            chunks[name].append(values.astype(np.float32))
        first_row += len(batch)
    return {
        name: np.concatenate(chunks.pop(name))
        for name in list(chunks)
        if name not in undecided_names
    }


def append_column(table: Table, name: str, values: Floats) -> Iterator[pl.DataFrame]:
    """Yield the batches of `table`, with the same types in all, and with `values` as a column."""
    # The files of a directory may have different types for one column.
    empty_batches = (batch.clear() for batch in table.iter_batches({}))
    template, first_row = pl.concat(empty_batches, how="diagonal_relaxed"), 0
    for batch in table.iter_batches({}):
        column = pl.Series(name, values[first_row : first_row + len(batch)])
        yield pl.concat([template, batch], how="diagonal_relaxed").drop(LINE).with_columns(column)
        first_row += len(batch)


def select_complete_rows(
    table: Table, name: str, column: Floats, row_mask: Mask | None = None
) -> Floats:
    """Return an input column, at all rows or at `row_mask`. Missing values are an error."""
    if (
        missing_rows := np.flatnonzero(np.isnan(column) & (True if row_mask is None else row_mask))
    ).size:
        raise CuveeError(
            f"the column {name!r} of {table.name} has no value in {len(missing_rows):,} "
            f"rows, first in row {missing_rows[0] + 1:,}; fill them in, "
            "or leave the column out with --id"
        )
    return column if row_mask is None else column[row_mask]


def apply_log_transform(column: Floats) -> Floats:
    return np.log1p(np.maximum(column, 0))


def format_input_name(column: str, is_log_transformed: bool) -> str:
    return f"log(1 + {column})" if is_log_transformed else column


def _is_index_column(table: Table, name: str) -> bool:
    """In a sorted table, an index column would leak the target."""
    # In CSV, pandas and R leave its header blank, and the reader names it by its position.
    is_blank = name == table.columns[0] == "column_1" and "column_2" not in table.columns
    return is_blank or bool(_PANDAS_INDEX_PATTERN.fullmatch(name))


def _require_column(table: Table, name: str) -> None:
    if name not in (names := list(table.columns)):
        raise CuveeError(f"{table.name} has no column {name!r}{format_suggestion(name, names)}")


def _require_bounded(table: Table, name: str, column: np.ndarray, first_row: int) -> None:
    if (oversized_rows := np.flatnonzero(np.abs(column) > _MAX_MAGNITUDE)).size:
        raise CuveeError(
            f"the column {name!r} of {table.name} has {column[oversized_rows[0]]:g} in row "
            f"{first_row + oversized_rows[0] + 1:,}, which is too large to blend; "
            "if it holds ids, name it with --id"
        )
