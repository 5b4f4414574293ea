"""Writing a table to a file, a stream or a database."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import polars as pl

from cuvee.data.ids import cast_to_ids
from cuvee.databases.url import DatabaseURL, find_database
from cuvee.databases.writing import (
    DatabaseOutput,
    check_database_output,
    write_database_table,
)
from cuvee.errors import CuveeError
from cuvee.tables.formulas import escape_formula
from cuvee.tables.messages import escape_unprintable
from cuvee.tables.output import check_output, write_atomically

OUTPUT_SUFFIXES = (".csv", ".parquet")

type Frames = pl.DataFrame | Iterable[pl.DataFrame]
type Destination = str | os.PathLike[str] | DatabaseURL | DatabaseOutput

_SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_BATCH_ROWS = 1 << 19
# Besides what CSV requires: other separators, and whitespace that a reader would trim.
_NEEDS_QUOTES = r'[,"\r\n;\t|]|::|^[\s\x{feff}]|\s$'


def write_table(
    frames: Frames, destination: Destination, *, table: str | None = None, overwrite: bool = False
) -> None:
    """Write a table atomically, in bounded memory.

    Args:
        frames: A data frame, or an iterable of data frames with the same columns.
        destination: A .csv or .parquet path, a database URL, or the path of a SQLite file.
        table: The database table whose rows are replaced.
        overwrite: Replace `table` even if Cuvee did not create it.

    Raises:
        CuveeError: The destination cannot be written. Its previous content is intact.
    """
    resolved = resolve_destination(destination, table, overwrite)
    if isinstance(resolved, DatabaseOutput):
        write_database_table(map(_flatten_columns, _iterate_batches(frames)), resolved)
        return
    with write_atomically(resolved) as temporary_path:
        if resolved.suffix.lower() == ".csv":
            with temporary_path.open("wb") as file:
                write_csv(frames, file)
        else:
            _write_parquet(frames, temporary_path)


def resolve_destination(
    destination: Destination, table: str | None, overwrite: bool, inputs: Iterable[object] = ()
) -> Path | DatabaseOutput:
    """Validate the arguments of `write_table`. A file must not be one of `inputs`."""
    if isinstance(destination, DatabaseOutput):
        return destination
    url = destination if isinstance(destination, DatabaseURL) else find_database(destination)
    if url is None:
        assert isinstance(destination, str | os.PathLike)
        path = Path(destination)
        if path.suffix.lower() not in _SQLITE_SUFFIXES:
            if table is not None or overwrite:
                raise CuveeError(
                    "--out-table and --overwrite-table require a database URL or a SQLite file; "
                    f"got {escape_unprintable(path)}"
                )
            check_output(path, inputs, OUTPUT_SUFFIXES)
            return path
        url = DatabaseURL("sqlite", str(path))
    table_names = [name for name in (table, url.table) if name is not None]
    if len(table_names) != 1 or url.query is not None:
        raise CuveeError(
            f"writing to {url} requires exactly one of --out-table NAME and ?table=NAME, "
            "and no ?query="
        )
    output = DatabaseOutput(url, table_names[0], overwrite)
    check_database_output(output)
    return output


def write_csv(frames: Frames, file: IO[bytes]) -> None:
    """Write UTF-8 CSV with formulas escaped and, on a terminal, control characters too."""
    is_terminal = file.isatty()
    for index, frame in enumerate(_iterate_batches(frames)):
        if index == 0 and frame.width:
            names = _format_fields(pl.DataFrame({"name": frame.columns}), is_terminal)["name"]
            file.write((",".join(names) + "\n").encode())
        if frame.height:
            fields = _format_fields(frame, is_terminal)
            file.write(fields.write_csv(include_header=False, quote_style="never").encode())


def _format_fields(frame: pl.DataFrame, is_terminal: bool) -> pl.DataFrame:
    text = pl.col(pl.String)
    frame = _flatten_columns(frame)
    if is_terminal:
        frame = frame.with_columns(text.map_elements(escape_unprintable, pl.String))
    quoted = '"' + text.str.replace_all('"', '""', literal=True) + '"'
    fields = pl.when(text.str.contains(_NEEDS_QUOTES)).then(quoted).otherwise(text).name.keep()
    return frame.with_columns(escape_formula(text)).with_columns(fields)


def _flatten_columns(frame: pl.DataFrame) -> pl.DataFrame:
    """Convert nested columns to JSON, and all but numbers, booleans and times to text."""

    def flatten_column(column: pl.Series) -> pl.Series:
        if column.dtype.is_nested():
            values = column.to_list()
            texts = [None if value is None else json.dumps(value, default=str) for value in values]
            return pl.Series(column.name, texts, pl.String)
        if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Date, pl.Datetime, pl.Time):
            return column
        return cast_to_ids(column)

    return pl.DataFrame([flatten_column(column) for column in frame])


def _write_parquet(frames: Frames, path: Path) -> None:
    """Polars cannot append, so large batches are spilled beside `path` and then concatenated."""
    spilled: list[pl.LazyFrame] = []
    buffered: list[pl.LazyFrame] = []
    row_count = 0
    for frame in _iterate_batches(frames):
        buffered.append(frame.lazy())
        if (row_count := row_count + frame.height) >= _BATCH_ROWS:
            spill_path = path.with_suffix(f".{len(spilled)}")
            _sink_parquet(buffered, spill_path)
            spilled.append(pl.scan_parquet(spill_path, glob=False, hive_partitioning=False))
            buffered, row_count = [], 0
    _sink_parquet([*spilled, *buffered] or [pl.LazyFrame()], path)


def _sink_parquet(frames: list[pl.LazyFrame], path: Path) -> None:
    try:
        pl.concat(frames, how="vertical_relaxed").sink_parquet(path)
    except pl.exceptions.ComputeError as error:  # How Polars reports a full disk.
        raise OSError(str(error).partition("\n")[0]) from error


def _iterate_batches(frames: Frames) -> Iterator[pl.DataFrame]:
    for frame in [frames] if isinstance(frames, pl.DataFrame) else frames:
        yield from frame.iter_slices(_BATCH_ROWS) if frame.height else [frame]
