"""The event store's changes as tables, for `fit` and `update`."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

import polars as pl

from cuvee.event_store.store import EventStore, ItemAttributes

_EVENT_SCHEMA = pl.Schema(
    {
        "sequence": pl.Int64,
        "user": pl.String,
        "item": pl.String,
        "time": pl.Int64,
        "value": pl.Float64,
        "type": pl.String,
    }
)
_ERASURE_SCHEMA = pl.Schema({"sequence": pl.Int64, "user": pl.String, "time": pl.Int64})


@dataclass(frozen=True)
class EventChanges:
    """What a model lacks of an event store. Apply `erasures` first, and then all `events`."""

    store_id: str
    cursor: int
    """The sequence number that the model has reached once it has applied these changes."""
    events: pl.DataFrame
    """user, item, time (Unix seconds), value (already weighted) and type, in commit order."""
    erasures: pl.DataFrame
    """user and time (Unix seconds)."""
    items: pl.DataFrame | None
    """item, and a column for each attribute, for all items that have stored attributes."""


def read_changes(location: str | PathLike[str], cursors: Mapping[str, int]) -> EventChanges:
    """Read the changes that a model has not applied.

    Args:
        location: The path of a SQLite file, or a PostgreSQL URL.
        cursors: The model's cursor for each store id. A missing id selects all changes.

    Raises:
        EventStoreError: `location` is unreachable or holds no event store.
    """
    with EventStore(location) as store:
        after = cursors.get(store.store_id, 0)
        until = max(store.read_head().last_sequence, after)
        erasures = pl.DataFrame(store.read_erasures(after, until), _ERASURE_SCHEMA, orient="row")
        pages = [
            pl.DataFrame(page, _EVENT_SCHEMA, orient="row")
            for page in store.read_events(after, until)
        ]
        events = pl.concat([_EVENT_SCHEMA.to_frame(), *pages])
        items = build_item_table(dict(sorted(store.read_items().items())))
    return EventChanges(
        store.store_id, until, events.drop("sequence"), erasures.drop("sequence"), items
    )


def build_item_table(items: ItemAttributes) -> pl.DataFrame | None:
    """Return the column `item` and a column for each attribute, or None if `items` is empty.

    An attribute is Float64 if all its values are numbers or booleans, List(String) if any is a
    list, and otherwise String.
    """
    if not items:
        return None
    names = sorted({name for attributes in items.values() for name in attributes})
    columns = {name: _build_column([row.get(name) for row in items.values()]) for name in names}
    return pl.DataFrame({"item": list(items), **columns})


def _build_column(values: list[Any]) -> pl.Series:
    types = set(map(type, values))
    if list in types:
        lists = [value if isinstance(value, list | None) else [str(value)] for value in values]
        return pl.Series(lists, dtype=pl.List(pl.String))
    convert = str if str in types else float
    return pl.Series([None if value is None else convert(value) for value in values])
