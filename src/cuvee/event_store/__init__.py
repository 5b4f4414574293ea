"""The durable log of live events, erasures, item attributes and rules, in SQLite or PostgreSQL."""

from cuvee.event_store.databases import EventStoreError
from cuvee.event_store.export import EventChanges, read_changes
from cuvee.event_store.store import Event, EventStore

__all__ = ["Event", "EventChanges", "EventStore", "EventStoreError", "read_changes"]
