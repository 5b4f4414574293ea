"""SQL queries on files, which DuckDB runs."""

import re
import tempfile
from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl
lazy import pyarrow as pa

from cuvee.databases.connections import import_sql_module, quote_identifier, report_driver_errors
from cuvee.databases.reading import convert_arrow_stream
from cuvee.errors import CuveeError
from cuvee.tables.column_names import get_role
from cuvee.tables.directories import open_files
from cuvee.tables.files import File, find_files
from cuvee.tables.messages import escape_unprintable, quote_values
from cuvee.tables.read_options import ReadOptions
from cuvee.tables.table import BATCH_ROWS, LINE, Table

# Otherwise DuckDB downloads extensions, and finds tables among Python's variables.
_SETTINGS = {"autoinstall_known_extensions": False, "python_enable_replacements": False}
# A text column gets the first type that holds all of its values without loss, so "007" stays text.
# DuckDB's own inference looks at a sample, and guesses the order of day and month.
_TEXT_PATTERNS = {
    "BIGINT": r"0|-?[1-9]\d*",
    "DOUBLE": r"-?(0|[1-9]\d{0,14})(\.\d+)?",
    "BOOLEAN": r"(?i)true|false",
    "DATE": r"\d{4}-\d\d-\d\d",
    "TIMESTAMP": r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d:\d\d(\.\d+)?)?",
}


class UnrelatedQueryError(CuveeError):
    """A query mentions none of the source's tables."""


def query_files(path: Path, options: ReadOptions) -> Generator[pl.DataFrame]:
    """Yield the result of `options.query`, one SELECT statement, in at least one batch.

    The query sees `path` as the table `data`, and each file in it under its name up to the first
    dot.

    Raises:
        CuveeError: A file cannot be read, or the query is invalid or fails.
    """
    duckdb, query, name = import_sql_module("duckdb"), options.query, escape_unprintable(path)
    with ExitStack() as cleanup:
        files, tables = find_files(path, cleanup), dict[str, list[File]]()
        for file in files:
            tables.setdefault(file.base_name.partition(".")[0], []).append(file)
        tables.setdefault("data", files)
        description = f"{name} (tables: {quote_values(list(tables))})"
        views = [t for t in tables if re.search(rf"(?i)(?<!\w){re.escape(t)}(?!\w)", query or "")]
        if not views:
            raise UnrelatedQueryError(f"--query selects from none of the tables of {description}")

        directory = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="cuvee-"))
        settings = _SETTINGS | {"temp_directory": directory, "threads": pl.thread_pool_size()}
        error_types = duckdb.Error, pa.ArrowException, OSError
        cleanup.enter_context(report_driver_errors(f"cannot query {description}", *error_types))
        connection = cleanup.enter_context(duckdb.connect(config=settings))
        statement_types = [statement.type for statement in connection.extract_statements(query)]
        if statement_types != [duckdb.StatementType.SELECT]:
            raise CuveeError("--query must be a single SELECT statement")
        for index, view in enumerate(views):
            if len({file.base_name for file in tables[view]}) > 1 and tables[view] is not files:
                file_names = quote_values([file.name for file in tables[view]])
                raise CuveeError(f"the table name {view!r} in --query is ambiguous: {file_names}")
            if (relation := _scan_natively(connection, tables[view], cleanup)) is None:
                table = open_files(name, tables[view], replace(options, query=None), False, cleanup)
                relation = _stage_table(connection, table, options, Path(directory, str(index)))
            relation.create_view(view)
        yield from convert_arrow_stream(connection.sql(query).to_arrow_reader(BATCH_ROWS))


def _scan_natively(connection: Any, files: list[File], cleanup: ExitStack) -> Any | None:
    """Return a relation for JSON files or one Parquet file, whose types need no inference."""
    is_json = all(re.match(rb'\s*(\[\s*)?\{\s*"', file.prefix) for file in files)
    if not (is_json or (len(files) == 1 and files[0].prefix.startswith(b"PAR1"))):
        return None
    # DuckDB expands globs.
    paths = [re.sub(r"[*?[]", r"[\g<0>]", str(file.extract_to_disk(cleanup))) for file in files]
    if not is_json:
        return connection.read_parquet(paths, hive_partitioning=False)
    settings = {"union_by_name": True, "sample_size": -1, "date_format": "%Y-%m-%d"}
    return connection.read_json(
        paths, compression="uncompressed", hive_partitioning=False, **settings
    )


def _stage_table(connection: Any, table: Table, options: ReadOptions, stem: Path) -> Any:
    """Return a relation for a table that our reader decodes, through temporary Parquet files."""
    paths = []
    for index, batch in enumerate(table.iter_batches({})):
        paths.append(f"{stem}-{index}.parquet")
        batch.drop(LINE).write_parquet(paths[-1], compression="lz4")
    relation = connection.read_parquet(paths, union_by_name=True, hive_partitioning=False)
    has_decimal_point = options.decimal == "point" if options.decimal else table.separator != ";"

    def cast_column(name: str) -> str:
        # As floats, the ids 1.1 and 1.10 would be equal.
        column, is_id = quote_identifier(name), get_role(name) in ("user", "item")
        for sql_type, pattern in _TEXT_PATTERNS.items():
            if sql_type == "DOUBLE" and (is_id or not has_decimal_point):
                continue
            cast = f"TRY_CAST({column} AS {sql_type})"
            is_valid = f"regexp_full_match({column}::VARCHAR, '{pattern}') AND {cast} NOTNULL"
            if not relation.filter(f"{column} NOTNULL AND NOT ({is_valid})").limit(1).fetchall():
                return f"{cast} AS {column}"
        return column

    return relation.select("*" if table.is_typed else ", ".join(map(cast_column, table.columns)))
