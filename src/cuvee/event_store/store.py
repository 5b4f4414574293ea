"""The event store's tables, and the transactions on them.

Every change has a sequence number. A writer allocates it by updating the one row of
`cuvee_store`, and holds that row's lock until it commits. So changes become visible in sequence
order, and one number, the cursor, records exactly which of them a reader or a model has applied.
"""

import hashlib
import json
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from os import PathLike
from typing import Any, NamedTuple, Self

from cuvee.databases.url import redact_passwords
from cuvee.event_store.databases import EventStoreError, get_database

_SCHEMA_VERSION = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS cuvee_store (
    id INTEGER PRIMARY KEY CHECK (id = 1),
    schema_version INTEGER NOT NULL,
    store_id TEXT NOT NULL,
    last_sequence BIGINT NOT NULL DEFAULT 0,
    erasure_sequence BIGINT NOT NULL DEFAULT 0,
    item_sequence BIGINT NOT NULL DEFAULT 0,
    rules_sequence BIGINT NOT NULL DEFAULT 0,
    rules TEXT
);
CREATE TABLE IF NOT EXISTS cuvee_events (
    sequence {sequence_type} PRIMARY KEY,
    user_id TEXT NOT NULL,
    item_id TEXT NOT NULL,
    time BIGINT NOT NULL,
    value DOUBLE PRECISION NOT NULL,
    type TEXT,
    idempotency_key TEXT,
    UNIQUE (user_id, idempotency_key)
);
CREATE TABLE IF NOT EXISTS cuvee_erasures (
    sequence {sequence_type} PRIMARY KEY,
    user_id TEXT NOT NULL,
    time BIGINT NOT NULL
);
CREATE TABLE IF NOT EXISTS cuvee_items (
    item_id TEXT PRIMARY KEY,
    sequence BIGINT NOT NULL,
    attributes TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS cuvee_items_sequence ON cuvee_items (sequence)
"""
_PAGE_ROW_COUNT = 50_000

type EventRow = tuple[int, str, str, int, float, str | None]
"""sequence, user, item, time, value, type."""
type ItemAttributes = dict[str, dict[str, Any]]
"""Attribute values by item id and attribute name."""


class Event(NamedTuple):
    """One interaction, to be appended."""

    user: str
    item: str
    time: int
    """Unix seconds."""
    value: float
    """The rating, or the count multiplied by the weight of `type`."""
    type: str | None = None
    event_id: str | None = None
    """An event with the `user`, `item` and `event_id` of a stored one is a retry."""


class Head(NamedTuple):
    """The sequence number of the latest change, overall and of each rare kind."""

    last_sequence: int
    erasure_sequence: int
    item_sequence: int
    rules_sequence: int


class EventStore:
    """One connection to an event store, for one thread at a time. It reconnects after a failure.

    Every method raises `EventStoreError` if the database fails. A write that returns is durable.

    Args:
        location: The path of a SQLite file, or a PostgreSQL URL.
        create: Create the file and the tables if they are missing.
    """

    def __init__(self, location: str | PathLike[str], *, create: bool = False) -> None:
        self._database = get_database(location)
        self._connection: Any = None
        with self._translate_errors():
            self._connection = self._database.connect(create)
            if create:
                self._create_schema()
            self.store_id = self._read_store_id()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection, which rolls back an open transaction."""
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def append_events(self, batches: Sequence[Sequence[Event]]) -> list[int]:
        """Append all `batches` in one transaction, and return each one's count of new events."""
        statement = self._adapt_placeholders(
            "INSERT INTO cuvee_events VALUES (?, ?, ?, ?, ?, ?, ?)"
            " ON CONFLICT (user_id, idempotency_key) DO NOTHING"
        )
        counts = []
        with self._begin_write(sum(map(len, batches))) as sequence:
            cursor = self._connection.cursor()
            for batch in batches:
                rows = [
                    (number, *event[:5], _compute_idempotency_key(event))
                    for number, event in enumerate(batch, sequence)
                ]
                cursor.executemany(statement, rows)
                counts.append(cursor.rowcount if rows else 0)
                sequence += len(rows)
        return counts

    def erase_user(self, user: str) -> None:
        """Delete the events of `user`, and record that servers and models must remove the user."""
        with self._begin_write() as sequence:
            self._execute_statement("DELETE FROM cuvee_events WHERE user_id = ?", user)
            self._execute_statement(
                "INSERT INTO cuvee_erasures VALUES (?, ?, ?)", sequence, user, int(time.time())
            )
            self._execute_statement("UPDATE cuvee_store SET erasure_sequence = ?", sequence)
        with self._translate_errors():
            self._database.purge_deleted_rows(self._connection)

    def update_items(self, items: Mapping[str, Mapping[str, Any]]) -> None:
        """Merge attributes into those stored for each item id. None deletes an attribute."""
        with self._begin_write() as sequence:
            for item, changes in items.items():
                rows = self._execute_statement(
                    "SELECT attributes FROM cuvee_items WHERE item_id = ?", item
                )
                merged = (json.loads(rows[0][0]) if rows else {}) | dict(changes)
                self._execute_statement(
                    "INSERT INTO cuvee_items VALUES (?, ?, ?) ON CONFLICT (item_id) DO UPDATE"
                    " SET sequence = excluded.sequence, attributes = excluded.attributes",
                    item,
                    sequence,
                    json.dumps({name: new for name, new in merged.items() if new is not None}),
                )
            self._execute_statement("UPDATE cuvee_store SET item_sequence = ?", sequence)

    def set_rules(self, rules: Mapping[str, Any] | None) -> None:
        """Replace the stored business rules. None deletes them."""
        text = None if rules is None else json.dumps(rules)
        with self._begin_write() as sequence:
            self._execute_statement(
                "UPDATE cuvee_store SET rules = ?, rules_sequence = ?", text, sequence
            )

    def read_head(self) -> Head:
        """Return the latest sequence numbers. All changes up to them are committed."""
        return Head(*self._read_rows(f"SELECT {', '.join(Head._fields)} FROM cuvee_store")[0])

    def read_events(self, after: int, until: int) -> Iterator[list[EventRow]]:
        """Yield the events with `after < sequence <= until`, in order and in bounded pages."""
        while after < until:
            rows = self._read_rows(
                "SELECT sequence, user_id, item_id, time, value, type FROM cuvee_events"
                " WHERE sequence > ? AND sequence <= ? ORDER BY sequence LIMIT ?",
                after,
                until,
                _PAGE_ROW_COUNT,
            )
            if rows:
                yield rows
            after = rows[-1][0] if len(rows) == _PAGE_ROW_COUNT else until

    def read_erasures(self, after: int, until: int) -> list[tuple[int, str, int]]:
        """Return sequence, user and Unix time of the erasures with `after < sequence <= until`.

        A user's earlier events are deleted, so apply erasures first and then all events.
        """
        return self._read_rows(
            "SELECT sequence, user_id, time FROM cuvee_erasures"
            " WHERE sequence > ? AND sequence <= ? ORDER BY sequence",
            after,
            until,
        )

    def read_items(self, after: int = 0) -> ItemAttributes:
        """Return all current attributes of the items that changed after the sequence number."""
        rows = self._read_rows(
            "SELECT item_id, attributes FROM cuvee_items WHERE sequence > ?", after
        )
        return {item: json.loads(attributes) for item, attributes in rows}

    def read_rules(self) -> dict[str, Any] | None:
        """Return the stored business rules, if any."""
        [(text,)] = self._read_rows("SELECT rules FROM cuvee_store")
        return None if text is None else json.loads(text)

    def _create_schema(self) -> None:
        self._database.begin_transaction(self._connection)
        self._execute_statement(self._database.schema_lock_statement)
        for statement in _SCHEMA.format(sequence_type=self._database.sequence_type).split(";"):
            self._execute_statement(statement)
        self._execute_statement(
            "INSERT INTO cuvee_store (id, schema_version, store_id) VALUES (1, ?, ?)"
            " ON CONFLICT DO NOTHING",
            _SCHEMA_VERSION,
            uuid.uuid4().hex,
        )
        self._execute_statement("COMMIT")

    def _read_store_id(self) -> str:
        [(version, store_id)] = self._execute_statement(
            "SELECT schema_version, store_id FROM cuvee_store"
        )
        if version > _SCHEMA_VERSION:
            raise OSError(f"schema version {version} is above {_SCHEMA_VERSION}: upgrade Cuvee")
        return store_id

    @contextmanager
    def _begin_write(self, change_count: int = 1) -> Iterator[int]:
        """Run the block in a transaction, and yield the first of its sequence numbers."""
        with self._translate_errors():
            self._call_reconnecting(lambda: self._database.begin_transaction(self._connection))
            # Sequence numbers follow the clock, so a store that is restored from a backup does
            # not reuse those that a model's cursor already covers.
            clock = time.time_ns() // 1000
            [(last_sequence,)] = self._execute_statement(
                "UPDATE cuvee_store SET last_sequence = ? +"
                " CASE WHEN last_sequence > ? THEN last_sequence ELSE ? END"
                " RETURNING last_sequence",
                change_count,
                clock,
                clock,
            )
            yield last_sequence - change_count + 1
            self._execute_statement("COMMIT")
            self._database.verify_commit()

    def _read_rows(self, statement: str, *parameters: Any) -> list[Any]:
        with self._translate_errors():
            return self._call_reconnecting(lambda: self._execute_statement(statement, *parameters))

    def _call_reconnecting[Result](self, operation: Callable[[], Result]) -> Result:
        """Call an idempotent `operation`, even if the connection was lost while it was idle."""
        if self._connection is not None:
            with suppress(self._database.driver_error):
                return operation()
            self.close()
        self._connection = self._database.connect(create=False)
        if self._read_store_id() != self.store_id:
            raise OSError("it was replaced by a different store; restart the server")
        return operation()

    def _execute_statement(self, statement: str, *parameters: Any) -> list[Any]:
        cursor = self._connection.execute(self._adapt_placeholders(statement), parameters)
        return cursor.fetchall() if cursor.description else []

    def _adapt_placeholders(self, statement: str) -> str:
        return statement.replace("?", self._database.placeholder)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close()
            if not isinstance(error, OSError | self._database.driver_error):
                raise
            # PostgreSQL's further lines can quote a row.
            cause = redact_passwords(str(error).partition("\n")[0])
            raise EventStoreError(f"event store {self._database.name}: {cause}") from None


def _compute_idempotency_key(event: Event) -> str | None:
    """It covers the item, so that the lines of an order may share the order's id."""
    if event.event_id is None:
        return None
    return hashlib.blake2b(f"{event.item}\0{event.event_id}".encode(), digest_size=16).hexdigest()
