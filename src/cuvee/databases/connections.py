"""Connections to SQLite and PostgreSQL, whose errors become `CuveeError`."""

import importlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

lazy import pyarrow as pa

from cuvee.databases.url import DatabaseURL, redact_passwords
from cuvee.errors import CuveeError

_SQLITE_TIMEOUT = 60  # Seconds to wait for another writer.
_MAX_POSTGRESQL_IDENTIFIER_BYTES = 63
_MAX_REASON_LENGTH = 400


@contextmanager
def connect_database(url: DatabaseURL, *, writable: bool = False) -> Iterator[Any]:
    """Open a DB-API connection. Closing it rolls back whatever the block has not committed.

    A PostgreSQL connection is always in a transaction; a SQLite connection needs `BEGIN`.

    Raises:
        CuveeError: The driver is not installed, or it raised an error, also within the block.
    """
    action = f"cannot {'write to' if writable else 'read'} {url}"
    if url.dialect == "sqlite":
        path = Path(url.target).absolute()
        if not (writable or path.is_file()):
            raise CuveeError(f"{action}: the file {str(path)!r} does not exist")
        uri = f"{path.as_uri()}?mode={'rwc' if writable else 'ro'}"
        with report_driver_errors(action, sqlite3.Error):
            connection = sqlite3.connect(uri, timeout=_SQLITE_TIMEOUT, uri=True, autocommit=True)
            with closing(connection):
                yield connection
        return
    driver = import_sql_module("adbc_driver_postgresql.dbapi")
    # Errors in the middle of a result arrive through Arrow, as OSError or ArrowException.
    error_types = driver.Error, OSError, pa.ArrowException
    with report_driver_errors(action, *error_types), driver.connect(url.target) as connection:
        if not writable:
            run_statement(connection, "SET TRANSACTION READ ONLY")
        yield connection


def run_statement(connection: Any, statement: str, *parameters: object) -> list[tuple[Any, ...]]:
    """Execute a statement with its `parameters` bound, and return its rows, if any."""
    with closing(connection.cursor()) as cursor:
        cursor.execute(statement, *([parameters] if parameters else []))
        return list(cursor.fetchall()) if cursor.description else []


def quote_identifier(name: str) -> str:
    """Return `name` as a quoted SQL identifier."""
    if not name or "\0" in name:
        raise CuveeError(f"an SQL identifier must be non-empty and without NUL; got {name!r}")
    return '"' + name.replace('"', '""') + '"'


def quote_table_name(url: DatabaseURL, name: str) -> str:
    """Return a table name as SQL. In PostgreSQL, the part before the first dot is the schema."""
    if url.dialect == "sqlite":
        return quote_identifier(name)
    parts = name.split(".", 1)
    if any(len(part.encode()) > _MAX_POSTGRESQL_IDENTIFIER_BYTES for part in parts):
        # PostgreSQL would truncate it, possibly to the name of another table.
        raise CuveeError(
            f"the table name {name!r} is longer than {_MAX_POSTGRESQL_IDENTIFIER_BYTES} bytes"
        )
    return ".".join(map(quote_identifier, parts))


def import_sql_module(name: str) -> ModuleType:
    """Import a module of the `sql` extra, or raise an error that says how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise CuveeError(
            f"PostgreSQL, and --query on files, require the sql extra ({error}): "
            "pip install adbc-driver-postgresql duckdb"
        ) from None


@contextmanager
def report_driver_errors(action: str, *error_types: type[Exception]) -> Iterator[None]:
    """Convert `error_types` to a `CuveeError` of one line that starts with `action`."""
    try:
        yield
    except error_types as error:
        # Drivers append the statement, which may hold private values, after the reason.
        reason = str(error).partition("\nLINE ")[0].partition("\nQuery was:")[0]
        reason = redact_passwords(" ".join(reason.rpartition("ERROR:")[2].split()))
        message = f"{action}: {reason[:_MAX_REASON_LENGTH]}"
        raise CuveeError("".join(filter(str.isprintable, message))) from None
