"""Replacing the contents of a database table in one transaction."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from cuvee import progress
from cuvee.databases.connections import (
    connect_database,
    quote_identifier,
    quote_table_name,
    run_statement,
)
from cuvee.databases.spool import spool_frames
from cuvee.databases.url import DatabaseURL
from cuvee.errors import CuveeError

_OWNERSHIP_COMMENT = "Written by Cuvee"
"""Marks a table as replaceable. Existing tables carry this text, so it must not change."""

_SQL_TYPES: dict[Any, str] = {
    pl.Boolean: "boolean",
    pl.Int64: "bigint",
    pl.Float64: "double precision",
    pl.String: "text",
    pl.Date: "date",
    pl.Datetime("us"): "timestamp without time zone",
    pl.Datetime("us", "UTC"): "timestamp with time zone",
}

_SCHEMA_QUERY = """
    SELECT nspname::text FROM pg_namespace
    WHERE oid = (SELECT relnamespace FROM pg_class WHERE oid = to_regclass($1))"""

type _ColumnTypes = dict[str, str]
"""SQL types by column name."""


@dataclass(frozen=True, repr=False)
class DatabaseOutput:
    """A table to write. With `overwrite`, it may be one that Cuvee did not create."""

    url: DatabaseURL
    table: str
    overwrite: bool = False

    def __repr__(self) -> str:
        return f"table {self.table} of {self.url}"


def check_database_output(output: DatabaseOutput) -> None:
    """Raise `CuveeError` if the database is unreachable or the table must not be replaced."""
    path = Path(output.url.target)
    if output.url.dialect == "sqlite" and path.parent.is_dir() and not path.exists():
        return
    with connect_database(output.url, writable=True) as connection:
        _check_ownership(connection, output)


def write_database_table(frames: Iterable[pl.DataFrame], output: DatabaseOutput) -> None:
    """Replace the table's rows with `frames`, which share their columns and have no nested ones.

    All frames go to a temporary file first, so the table is locked only while they are copied.

    Raises:
        CuveeError: The table was not created by Cuvee, or the database reported an error. The
            table is then unchanged.
    """
    replace_rows = _replace_in_sqlite if output.url.dialect == "sqlite" else _replace_in_postgres
    with spool_frames(iter(frames)) as iter_frames:
        row_count = sum(frame.height for frame in iter_frames())
        if (first := next(iter_frames(), None)) is None:
            raise CuveeError(f"cannot write {output}: the result has no columns")
        dtypes = {name: _get_storage_type(dtype) for name, dtype in first.schema.items()}
        sql_types = {name: _SQL_TYPES[dtype] for name, dtype in dtypes.items()}
        converted = (
            pl.DataFrame([frame[name].cast(dtype) for name, dtype in dtypes.items()])
            for frame in iter_frames()
        )
        with connect_database(output.url, writable=True) as connection:
            replace_rows(connection, output, sql_types, converted)
    progress.log_message(f"Replaced {output}; its row count is {row_count:,}.")


def _replace_in_sqlite(
    connection: Any, output: DatabaseOutput, types: _ColumnTypes, frames: Iterator[pl.DataFrame]
) -> None:
    run, table = partial(run_statement, connection), quote_table_name(output.url, output.table)
    run("BEGIN IMMEDIATE")
    is_owned = _check_ownership(connection, output)
    old_types = dict(run("SELECT name, lower(type) FROM pragma_table_info(?)", output.table))
    if is_owned and old_types == types:
        run(f"DELETE FROM {table}")
    else:  # SQLite cannot change a column's type. It stores the statement with its comment.
        run(f"DROP TABLE IF EXISTS {table}")
        run(f"CREATE TABLE {table} (/* {_OWNERSHIP_COMMENT} */ {_format_columns(types)})")
    names, placeholders = ", ".join(map(quote_identifier, types)), ", ".join("?" * len(types))
    for frame in frames:
        rows = frame.with_columns(pl.selectors.temporal().cast(pl.String)).iter_rows()
        connection.executemany(f"INSERT INTO {table} ({names}) VALUES ({placeholders})", rows)
    run("COMMIT")


def _replace_in_postgres(
    connection: Any, output: DatabaseOutput, types: _ColumnTypes, frames: Iterator[pl.DataFrame]
) -> None:
    run, table = partial(run_statement, connection), quote_table_name(output.url, output.table)
    name = output.table.split(".", 1)[-1]
    # An advisory lock excludes other writers but no reader, also of a table that does not exist.
    run("SELECT 1 FROM pg_advisory_xact_lock(hashtext($1))", name)
    if _check_ownership(connection, output):
        # Unlike DROP and TRUNCATE, DELETE neither blocks readers nor empties their snapshots.
        # It also keeps indexes, grants and views.
        run(f"DELETE FROM {table}")
        _alter_postgres_columns(connection, table, types)
    else:
        if output.overwrite:
            run(f"DROP TABLE IF EXISTS {table}")
        run(f"CREATE TABLE {table} ({_format_columns(types)})")
        run(f"COMMENT ON TABLE {table} IS '{_OWNERSHIP_COMMENT}'")
    [(schema,)] = run(_SCHEMA_QUERY, table)
    with connection.cursor() as cursor:
        for frame in frames:  # The driver sends a binary COPY.
            cursor.adbc_ingest(name, frame.to_arrow(), mode="append", db_schema_name=schema)
    connection.commit()


def _alter_postgres_columns(connection: Any, table: str, types: _ColumnTypes) -> None:
    """Give the empty `table` the columns of `types`."""
    query = """
        SELECT attname::text, format_type(atttypid, atttypmod) FROM pg_attribute
        WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped"""
    old_types = dict(run_statement(connection, query, table))
    changes = [f"DROP COLUMN {quote_identifier(name)}" for name in old_types if name not in types]
    for name, sql_type in types.items():
        if name not in old_types:
            changes.append(f"ADD COLUMN {quote_identifier(name)} {sql_type}")
        elif old_types[name] != sql_type:
            changes.append(f"ALTER COLUMN {quote_identifier(name)} TYPE {sql_type} USING NULL")
    if changes:
        run_statement(connection, f"ALTER TABLE {table} {', '.join(changes)}")


def _check_ownership(connection: Any, output: DatabaseOutput) -> bool:
    """Return whether the table exists and Cuvee created it. Raise if it must not be replaced."""
    if output.url.dialect == "sqlite":
        query = "SELECT instr(sql, ?) > 0 FROM sqlite_schema WHERE name = ? COLLATE NOCASE"
        parameters = f"/* {_OWNERSHIP_COMMENT} */", output.table
    else:
        query = """
            SELECT starts_with(obj_description(oid, 'pg_class'), $1) FROM pg_class
            WHERE oid = to_regclass($2)"""
        parameters = _OWNERSHIP_COMMENT, quote_table_name(output.url, output.table)
    rows = run_statement(connection, query, *parameters)
    is_owned = bool(rows and rows[0][0])
    if rows and not (is_owned or output.overwrite):
        raise CuveeError(
            f"cannot write {output}: it exists and was not created by Cuvee; choose another "
            "--out-table, or pass --overwrite-table to drop it"
        )
    return is_owned


def _get_storage_type(dtype: pl.DataType) -> Any:
    """Return the key of `_SQL_TYPES` that holds every value of `dtype` exactly."""
    if isinstance(dtype, pl.Datetime):
        return pl.Datetime("us", "UTC" if dtype.time_zone else None)
    if dtype.is_float():
        return pl.Float64
    if dtype.is_integer() and dtype not in (pl.UInt64, pl.Int128, pl.UInt128):
        return pl.Int64
    return dtype.base_type() if dtype in (pl.Boolean, pl.Date) else pl.String


def _format_columns(types: _ColumnTypes) -> str:
    return ", ".join(f"{quote_identifier(name)} {sql_type}" for name, sql_type in types.items())
