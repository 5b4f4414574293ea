"""What differs between SQLite and PostgreSQL: connecting, durability and placeholders."""

import os
import sqlite3
import time
from abc import ABC, abstractmethod
from os import PathLike
from pathlib import Path
from typing import Any

from cuvee.databases.url import parse_database_url, redact_passwords
from cuvee.errors import CuveeError

_TIMEOUT_SECONDS = 5


class EventStoreError(CuveeError):
    """The event store is unreachable, full or damaged."""


class Database(ABC):
    """Opens DB-API connections in autocommit mode, whose commits are durable."""

    name: str
    """The location, without a password."""
    driver_error: type[Exception]
    placeholder: str
    sequence_type: str
    """The SQL type of a 64-bit primary key."""
    schema_lock_statement: str
    """Serializes the servers that create the tables at the same time."""

    @abstractmethod
    def connect(self, create: bool) -> Any:
        """Return a new connection. With `create`, a missing database file is created."""

    @abstractmethod
    def begin_transaction(self, connection: Any) -> None:
        """Start a transaction that will write."""

    def verify_commit(self) -> None:  # noqa: B027
        """Raise OSError if a commit that the driver acknowledged cannot be read later."""

    def purge_deleted_rows(self, connection: Any) -> None:  # noqa: B027
        """Remove the remaining copies of deleted rows, where the client can."""


class SQLite(Database):
    driver_error = sqlite3.Error
    placeholder = "?"
    sequence_type = "INTEGER"
    schema_lock_statement = "SELECT 1"  # BEGIN IMMEDIATE holds the only write lock.

    def __init__(self, path: str | PathLike[str]) -> None:
        self.name, self._path = str(path), Path(path).absolute()
        self._connected_file: os.stat_result | None = None

    def connect(self, create: bool) -> sqlite3.Connection:
        # Not `touch` on an existing file: closing any descriptor drops the process's locks on it.
        if create and not self._path.exists():
            self._path.touch(mode=0o600)
        self._connected_file = self._path.stat()
        connection = sqlite3.connect(
            f"{self._path.as_uri()}?mode=rw",
            uri=True,
            timeout=_TIMEOUT_SECONDS,
            autocommit=True,
            check_same_thread=False,
        )
        try:
            if create:
                connection.execute("PRAGMA journal_mode = WAL")
            connection.executescript(
                "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON;"
                "PRAGMA wal_autocheckpoint = 10000"
            )
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    def begin_transaction(self, connection: sqlite3.Connection) -> None:
        # SQLite's own wait backs off to 100 ms, so it misses the short gaps between another
        # worker's transactions for seconds on end. This tries every millisecond.
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        connection.execute("PRAGMA busy_timeout = 1")
        try:
            while not connection.in_transaction:
                try:
                    connection.execute("BEGIN IMMEDIATE")
                except sqlite3.OperationalError as error:
                    if "BUSY" not in error.sqlite_errorname or time.monotonic() > deadline:
                        raise
        finally:
            connection.execute(f"PRAGMA busy_timeout = {1000 * _TIMEOUT_SECONDS}")

    def verify_commit(self) -> None:
        # In WAL mode, SQLite keeps writing to a file that has been unlinked.
        assert self._connected_file is not None
        if not os.path.samestat(self._path.stat(), self._connected_file):
            raise OSError("the file was replaced while it was open")

    def purge_deleted_rows(self, connection: sqlite3.Connection) -> None:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")


class PostgreSQL(Database):
    placeholder = "%s"
    sequence_type = "BIGINT"
    schema_lock_statement = "SELECT pg_advisory_xact_lock(hashtext('cuvee_store'))"

    def __init__(self, url: str, name: str) -> None:
        try:
            import psycopg
        except ImportError:
            raise CuveeError(
                "a PostgreSQL event store requires the sql extra: pip install 'psycopg[binary]'"
            ) from None
        self.name, self.driver_error = name, psycopg.Error
        self._driver, self._url = psycopg, url

    def connect(self, create: bool) -> Any:
        defaults: dict[str, Any] = {
            "connect_timeout": _TIMEOUT_SECONDS,
            "tcp_user_timeout": 2_000 * _TIMEOUT_SECONDS,
            "keepalives_idle": _TIMEOUT_SECONDS,
            "keepalives_interval": 1,
            "application_name": "cuvee",
        }
        options: dict[str, Any] = defaults | self._driver.conninfo.conninfo_to_dict(self._url)
        connection = self._driver.connect(autocommit=True, **options)
        # A frozen host must not keep the write lock, and commits must reach the disk.
        connection.execute(
            f"SET lock_timeout = '{_TIMEOUT_SECONDS}s';"
            f"SET idle_in_transaction_session_timeout = '{_TIMEOUT_SECONDS}s';"
            "SELECT set_config('synchronous_commit', 'on', false)"
            " WHERE current_setting('synchronous_commit') = 'off'"
        )
        return connection

    def begin_transaction(self, connection: Any) -> None:
        connection.execute("BEGIN ISOLATION LEVEL READ COMMITTED")


def get_database(location: str | PathLike[str]) -> Database:
    """Return the database at a SQLite path or a database URL, without connecting."""
    if (url := parse_database_url(location)) is None:
        if "://" in str(location):
            shown = redact_passwords(str(location))
            raise CuveeError(f"event store {shown}: expected a SQLite path or a postgresql:// URL")
        return SQLite(location)
    if url.table or url.query:
        raise CuveeError(f"event store {url}: the URL must not have a table or a query")
    return SQLite(url.target) if url.dialect == "sqlite" else PostgreSQL(url.target, str(url))
