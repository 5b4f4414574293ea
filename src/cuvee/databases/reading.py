"""Streaming the result of a query as data frames."""

import re
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import polars as pl
lazy import pyarrow as pa

from cuvee.data.ids import cast_to_ids, format_id
from cuvee.databases.connections import connect_database, quote_table_name, run_statement
from cuvee.databases.url import DatabaseURL
from cuvee.errors import CuveeError

_SQLITE_BATCH_ROWS = 1 << 16
_FINAL_SEMICOLON = re.compile(r""";(\s|--[^\n'"]*+)*+$""")
_TABLE_NAME_QUERIES = {
    "sqlite": """
        SELECT name FROM sqlite_schema
        WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*' ORDER BY 1""",
    "postgresql": """
        SELECT concat_ws('.', nullif(table_schema, current_schema), table_name)
        FROM information_schema.tables
        WHERE table_schema NOT IN ('pg_catalog', 'information_schema') ORDER BY 1""",
}


def query_database(
    url: DatabaseURL, query: str | None, table: str | None
) -> tuple[str, Generator[pl.DataFrame]]:
    """Return a name for messages, and the selected rows in at least one batch.

    Either `query`, `table` or the URL selects the rows. A database with one table needs none.

    Raises:
        CuveeError: The selection is missing or ambiguous, or the query failed.
    """
    queries = [each for each in (url.query, query) if each is not None]
    tables = [each for each in (url.table, table) if each is not None]
    if len(queries) + len(tables) > 1:
        raise CuveeError(
            f"{url} requires only one of --query, --table and the URL parameters query and table"
        )
    run_query = _query_sqlite if url.dialect == "sqlite" else _query_postgres
    if queries:
        return f"the query on {url}", run_query(url, queries[0])
    name = tables[0] if tables else _find_only_table(url)
    return f"table {name} of {url}", run_query(url, f"SELECT * FROM {quote_table_name(url, name)}")


def convert_arrow_stream(reader: pa.RecordBatchReader) -> Iterator[pl.DataFrame]:
    """Yield the batches of `reader`, or one empty frame if it has none."""
    names, batch = _number_repeated_names(reader.schema.names), None
    for batch in reader:
        columns = map(_convert_arrow_column, batch.schema, batch.columns, strict=True)
        yield pl.DataFrame(dict(zip(names, columns, strict=True)))
    if batch is None:
        yield pl.DataFrame(schema=dict.fromkeys(names, pl.String))


def _number_repeated_names(names: list[str]) -> list[str]:
    """`SELECT *` on a join repeats names. Each repetition gets its position from 1."""
    return [f"{name}_{n + 1}" if name in names[:n] else name for n, name in enumerate(names)]


def _find_only_table(url: DatabaseURL) -> str:
    with connect_database(url) as connection:
        names = [row[0] for row in run_statement(connection, _TABLE_NAME_QUERIES[url.dialect])]
    if not names:
        raise CuveeError(f"{url} has no tables")
    if len(names) > 1:
        listed = ", ".join(map(repr, names[:12])) + " and more" * (len(names) > 12)
        raise CuveeError(
            f"{url} has the tables {listed}; select one with ?table=NAME after the URL or, for a "
            "command's main table, with --table or --query"
        )
    return names[0]


def _query_postgres(url: DatabaseURL, query: str) -> Generator[pl.DataFrame]:
    with connect_database(url) as connection, connection.cursor() as cursor:
        # The driver wraps the query in COPY (...), whose end a final comment would hide.
        cursor.execute(_FINAL_SEMICOLON.sub("", query) + "\n/**/")
        with cursor.fetch_record_batch() as reader, ThreadPoolExecutor(1) as pool:
            # The server keeps sending while the caller parses the previous batch.
            frames = convert_arrow_stream(reader)
            pending = pool.submit(next, frames, None)
            while (frame := pending.result()) is not None:
                pending = pool.submit(next, frames, None)
                yield frame


def _query_sqlite(url: DatabaseURL, query: str) -> Generator[pl.DataFrame]:
    with connect_database(url) as connection:
        cursor = connection.execute(query)
        if cursor.description is None:
            raise CuveeError(f"the query on {url} must be a SELECT statement")
        names = _number_repeated_names([column[0] for column in cursor.description])
        if not (rows := cursor.fetchmany(_SQLITE_BATCH_ROWS)):
            yield pl.DataFrame(schema=dict.fromkeys(names, pl.String))
        while rows:
            columns = zip(*rows, strict=True)
            yield pl.DataFrame(map(_convert_sqlite_column, names, columns, strict=True))
            rows = cursor.fetchmany(_SQLITE_BATCH_ROWS)


def _convert_sqlite_column(name: str, values: Sequence[Any]) -> pl.Series:
    """In SQLite each value has its own type. A mix other than of numbers becomes text."""
    value_types = set(map(type, values)) - {type(None)}
    if value_types == {int, float}:
        return pl.Series(name, values, pl.Float64, strict=False)
    if len(value_types) == 1:
        return pl.Series(name, values)
    return pl.Series(name, map(format_id, values), pl.String)


def _convert_arrow_column(field: pa.Field, array: pa.Array) -> pl.Series:
    if pa.types.is_interval(field.type):  # Polars has no such type.
        return pl.Series([value and str(value) for value in array.to_pylist()], dtype=pl.String)
    is_extension_type = hasattr(array, "storage")
    column = pl.Series(array.storage if is_extension_type else array)
    match (field.metadata or {}).get(b"POSTGRESQL:type"):
        case b"bpchar":  # char(n) is padded with spaces, which PostgreSQL itself ignores.
            return column.str.strip_chars_end(" ")
        case b"numeric":  # It arrives as text, which loses no digit.
            integers = column.cast(pl.Int64, strict=False)
            return integers if integers.null_count() == column.null_count() else column
    # Enums, citext and UUIDs arrive as bytes.
    return cast_to_ids(column) if is_extension_type else column
