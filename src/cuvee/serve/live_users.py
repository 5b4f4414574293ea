"""What users have done since the model was built: their events, and erasures."""

import struct
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from cuvee.data.ratings import EPOCH, Ratings
from cuvee.event_store.store import EventRow, EventStore, Head

MAX_EVENTS_PER_USER = 10_000
"""Older live events of a user count again after the next refresh or `update`."""

EVENT_DTYPE = np.dtype([("item", "<i4"), ("time", "<i4"), ("value", "<f4"), ("type", "u1")])
pack_event = struct.Struct("<iifB").pack
"""Returns one record of `EVENT_DTYPE`."""


class UserActivity(NamedTuple):
    """An immutable value, so that scoring threads need no lock."""

    sequence: int = 0
    """Of the user's latest change. It is part of the cache key."""
    is_erased: bool = False
    """The model's history of this user must not be used."""
    events: bytes = b""
    """Records of `EVENT_DTYPE`, in commit order."""


NO_ACTIVITY = UserActivity()


class LiveUsers:
    """The event store's events and erasures after `cursor`, over the items of `data`."""

    def __init__(self, data: Ratings, cursor: int) -> None:
        self._data = data
        self._event_cursor = self._erasure_cursor = cursor
        self._activities: dict[str, UserActivity] = {}
        self.erased_users: frozenset[str] = frozenset()
        self.event_count = 0
        model_types = data.events.event_type_names if data.events else ()
        self.event_type_names = tuple(dict.fromkeys(["", *model_types])) if model_types else ()
        self._type_indices = {name: index for index, name in enumerate(self.event_type_names)}
        self.event_types = set(model_types)
        """Those of the model and of live events."""

    def get_activity(self, user: str) -> UserActivity:
        return self._activities.get(user, NO_ACTIVITY)

    def get_type_index(self, name: str | None) -> int:
        """Return the index in `event_type_names`, or 0 for a type that the model lacks."""
        return self._type_indices.get(name or "", 0)

    def apply_changes(self, store: EventStore, head: Head) -> None:
        """Apply the changes up to `head`. After an error, the next call resumes."""
        if head.erasure_sequence > self._erasure_cursor:
            erasures = store.read_erasures(self._erasure_cursor, head.last_sequence)
            for sequence, user, _ in erasures:
                self.event_count -= len(self.get_activity(user).events) // EVENT_DTYPE.itemsize
                self._activities[user] = UserActivity(sequence, is_erased=True)
            self.erased_users |= {user for _, user, _ in erasures}
            self._erasure_cursor = head.last_sequence
        for rows in store.read_events(self._event_cursor, head.last_sequence):
            self._append_events(rows)
            self._event_cursor = rows[-1][0]
        self._event_cursor = max(self._event_cursor, head.last_sequence)

    def _append_events(self, rows: list[EventRow]) -> None:
        items = self._data.items.encode([row[2] for row in rows]).tolist()
        records_by_user = defaultdict(list)
        for (_, user, _, time, value, event_type), item in zip(rows, items, strict=True):
            if event_type:
                self.event_types.add(event_type)
            if item >= 0:
                record = pack_event(item, time - EPOCH, value, self.get_type_index(event_type))
                records_by_user[user].append(record)
        for user, records in records_by_user.items():
            _, is_erased, old = self.get_activity(user)
            new = b"".join([old, *records])[-MAX_EVENTS_PER_USER * EVENT_DTYPE.itemsize :]
            self._activities[user] = UserActivity(rows[-1][0], is_erased, new)
            self.event_count += (len(new) - len(old)) // EVENT_DTYPE.itemsize
