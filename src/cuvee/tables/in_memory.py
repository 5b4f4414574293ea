"""Opening data frames, arrays, dicts of columns and lists of rows."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import numpy as np
import polars as pl
lazy import narwhals as nw

from cuvee.data.ids import format_id
from cuvee.errors import CuveeError
from cuvee.tables.table import Table, make_column_names

_CONVERSION_ERRORS = (ImportError, OverflowError, TypeError, ValueError, pl.exceptions.PolarsError)


def open_in_memory(source: Any, is_grid: bool = False) -> Table:
    """Open a Python object as a table. With `is_grid`, a pandas index becomes a column."""
    if isinstance(source, pl.LazyFrame):
        source = source.collect()
    if isinstance(source, pl.DataFrame):
        return Table.from_frame(source, has_header=source.columns[:1] != ["column_0"])
    if isinstance(source, Mapping):
        return _open_columns(list(source), list(source.values()))
    if isinstance(source, np.ndarray) and source.dtype.names:
        return _open_columns(source.dtype.names, [source[name] for name in source.dtype.names])
    if isinstance(source, np.ndarray) and source.ndim == 2:
        return _open_columns([None] * source.shape[1], list(source.T))
    if hasattr(source, "columns"):
        return _open_frame(source, is_grid)
    if not isinstance(source, Iterable) or isinstance(source, bytes) or hasattr(source, "read"):
        raise CuveeError(f"cannot read a {type(source).__name__}; give a path or a table")
    return _open_rows(list(source))


def _convert_to_series(name: str, values: Any) -> pl.Series:
    """Values of mixed types become text, never floats, which would round large ids."""
    if isinstance(values, pl.Series):
        return values.alias(name)
    if isinstance(values, np.ndarray) and values.dtype.kind in "biufU":
        return pl.Series(name, values)
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise CuveeError(f"the column {name!r} must be a list of values, not one value")
    values = list(values)
    if not set(map(type, values)) <= {int, str}:
        values = [_convert_to_builtin(value) for value in values]
    if len(set(map(type, values)) - {type(None)}) == 1:
        with suppress(*_CONVERSION_ERRORS):
            if (column := pl.Series(name, values)).dtype != pl.Object:
                return column
    return pl.Series(name, [format_id(value) for value in values], pl.String)


def _convert_to_builtin(value: Any) -> Any:
    if isinstance(value, np.datetime64):
        return value.astype("M8[us]").item()
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    is_missing = type(value).__name__ in ("NAType", "NaTType")
    return None if is_missing or (isinstance(value, float) and value != value) else value


def _open_columns(keys: Sequence[Any], columns: Sequence[Any]) -> Table:
    series = list(map(_convert_to_series, make_column_names(keys), columns, strict=True))
    if len(set(lengths := list(map(len, series)))) > 1:
        raise CuveeError(f"the columns differ in length: {lengths}")
    has_header = any(key is not None and key != index for index, key in enumerate(keys))
    return Table.from_frame(pl.DataFrame(series), has_header=has_header)


def _open_rows(rows: list[Any]) -> Table:
    if rows and all(isinstance(row, Mapping) for row in rows):
        keys = list({key: None for row in rows for key in row})
        return _open_columns(keys, [[row.get(key) for row in rows] for key in keys])
    rows = [row if isinstance(row, tuple | list | np.ndarray) else (row,) for row in rows]
    columns = list(zip_longest(*rows))
    names = getattr(rows[0], "_fields", ()) if rows else ()
    return _open_columns([*names, *[None] * (len(columns) - len(names))], columns)


def _open_frame(source: Any, is_grid: bool) -> Table:
    try:
        frame = nw.from_native(source)
        if (index := nw.maybe_get_index(frame)) is not None:
            # pandas may keep ids in the index, which is all that identifies a grid's rows.
            levels = [name for name in index.names if name and name not in source.columns]
            if levels or (is_grid and type(index).__name__ != "RangeIndex"):
                frame = nw.from_native(source.reset_index(levels or None))
        frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
    except (TypeError, nw.exceptions.NarwhalsError) as error:
        raise CuveeError(f"cannot read this {type(source).__name__}: {error}") from error

    def convert_column(column: Any) -> Any:
        if column.dtype != nw.Object:
            # This fails without pyarrow, and for object columns that only start with text.
            with suppress(*_CONVERSION_ERRORS):
                return column.rename("").to_polars()
        return column.to_list()

    return _open_columns(frame.columns, list(map(convert_column, frame.iter_columns())))
