"""Individual events: as flat columns in any order, and as each user's ordered history."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated

import numpy as np

from cuvee.arrays import Bytes, Floats, Ints, Longs, Mask, compute_offsets
from cuvee.data.csr import compute_kept_offsets, select_ranges
from cuvee.data.sorting import prepare_columns, sort_by_user
from cuvee.limits import MAX_EVENT_TYPES, require_within
from cuvee.stored import Shape, Stored

SESSION_GAP_SECONDS = 30 * 60
"""Without a session column, a longer pause starts a new session."""

_MIN_PARALLEL_SORT_SIZE = 100_000
_OPTIONAL_COLUMNS = ("time", "position", "session", "event_type")

type Selection = Mask | Ints | Longs | slice


@dataclass(frozen=True)
class Events:
    """Columns of equal length, in any order. Users and items are internal indices."""

    user: Ints
    item: Ints
    value: Floats
    time: Ints | None = None
    position: Ints | None = None
    """The order within a user's history. Equal positions are one unordered basket."""
    session: Ints | None = None
    """A key of the session. Only equality within a user matters."""
    event_type: Bytes | None = None
    """An index into `event_type_names`."""
    event_type_names: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.user)

    @property
    def has_order(self) -> bool:
        return not (self.time is None and self.position is None and self.session is None)

    def take(self, selection: Selection) -> Events:
        return replace(self, user=self.user[selection], **_take_columns(self, selection))

    @classmethod
    def concatenate(cls, parts: Sequence[Events]) -> Events:
        """Join `parts`, keeping the optional columns that all of them have.

        Event types are united by name, and events without one get the type "".
        """
        names: tuple[str, ...] = ()
        if any(part.event_type is not None for part in parts):
            typed_names = (part.event_type_names or ("",) for part in parts if len(part))
            names = tuple(dict.fromkeys(name for each in typed_names for name in each))
            parts = [part.recode_event_types(names) for part in parts]
        columns = {
            name: np.concatenate(arrays)
            for name in ("user", "item", "value", *_OPTIONAL_COLUMNS)
            for arrays in [[getattr(part, name) for part in parts]]
            if all(array is not None for array in arrays)
        }
        return cls(**columns, event_type_names=names)

    def recode_event_types(self, names: tuple[str, ...]) -> Events:
        """Return these events with `names`, which must include theirs, as the type names."""
        require_within(len(names), MAX_EVENT_TYPES, "event types")
        own_names = self.event_type_names or ("",)
        mapping = np.array([names.index(name) for name in own_names if len(self)], np.uint8)
        codes = np.zeros(len(self), np.uint8) if self.event_type is None else self.event_type
        return replace(self, event_type=mapping[codes], event_type_names=names)

    def compute_order(self) -> Longs:
        """Return the permutation that sorts by user, time, position and row."""
        return np.lexsort([*reversed(self.get_sort_keys().values()), self.user])

    def get_sort_keys(self) -> dict[str, Ints]:
        """Return what orders a user's events, most significant first, by column name."""
        keys = {"time": self.time, "position": self.position}
        if self.time is None and self.session is not None:
            # Sessions follow each other as their first rows do.
            user_session = (self.user.astype(np.int64) << 32) + self.session
            _, first_row, index = np.unique(user_session, return_index=True, return_inverse=True)
            keys = {"first_row": first_row.astype(np.int32)[index]} | keys
        return {name: key for name, key in keys.items() if key is not None}


class EventLog(Stored, tag="event_log"):
    """Each user's events in order: user n has `offsets[n] : offsets[n + 1]`.

    The columns mean what they do in `Events`.
    """

    offsets: Annotated[Longs, Shape("users+1", splits="events")]
    item: Annotated[Ints, Shape("events", below="items")]
    value: Annotated[Floats, Shape("events")]
    time: Annotated[Ints, Shape("events")] | None = None
    position: Annotated[Ints, Shape("events")] | None = None
    session: Annotated[Ints, Shape("events")] | None = None
    event_type: Annotated[Bytes, Shape("events")] | None = None
    event_type_names: tuple[str, ...] = ()

    @classmethod
    def from_events(cls, events: Events, user_count: int, overwrite: bool = False) -> EventLog:
        """Sort `events` into a log. With `overwrite`, their arrays may be used up."""
        if len(events) < _MIN_PARALLEL_SORT_SIZE:
            offsets = compute_offsets(np.bincount(events.user, minlength=user_count))
            columns = _take_columns(events, events.compute_order())
            return cls(offsets, **columns, event_type_names=events.event_type_names)
        keys, columns = events.get_sort_keys(), _take_columns(events, slice(None))
        unsorted = keys | columns | {"value": np.asarray(events.value, np.float32).view(np.int32)}
        arrays = prepare_columns([*unsorted.values()], overwrite)
        offsets, arrays = sort_by_user(events.user, arrays, user_count, len(keys))
        columns = {name: a for name, a in zip(unsorted, arrays, strict=True) if name in columns}
        columns["value"] = columns["value"].view(np.float32)
        if "event_type" in columns:
            columns["event_type"] = columns["event_type"].astype(np.uint8)
        return cls(offsets, **columns, event_type_names=events.event_type_names)

    def __len__(self) -> int:
        return len(self.item)

    def check_invariants(self) -> None:
        types = self.event_type
        if types is not None and len(types) and types.max() >= len(self.event_type_names):
            raise ValueError("EventLog.event_type has an index without a name")

    @cached_property
    def counts(self) -> Longs:
        """The number of events of each user."""
        return np.diff(self.offsets)

    @cached_property
    def user(self) -> Ints:
        """The user of each event."""
        return np.repeat(np.arange(len(self.counts), dtype=np.int32), self.counts)

    @cached_property
    def step_index(self) -> Ints:
        """Each event's step, increasing through the log. A step is one event, or one basket."""
        if self.position is None:
            return np.arange(len(self), dtype=np.int32)
        keys = (key for key in (self.position, self.time, self.session) if key is not None)
        return self._number_runs(np.any([key[1:] != key[:-1] for key in keys], axis=0))

    @property
    def later_step_counts(self) -> Ints:
        """For each event, how many steps follow its own in the user's history."""
        return self.step_index[self.offsets[self.user + 1] - 1] - self.step_index

    @cached_property
    def has_baskets(self) -> bool:
        """Whether any events share a position."""
        return len(self) > 0 and self.step_index[-1] < len(self) - 1

    @cached_property
    def session_index(self) -> Ints:
        """Each event's session, increasing through the log.

        Sessions come from `session`, else from baskets, else from pauses. Without any of those,
        a history is one session.
        """
        if self.session is not None:
            return self._number_runs(self.session[1:] != self.session[:-1])
        if self.has_baskets:
            return self.step_index
        if self.time is not None:
            return self._number_runs(np.diff(self.time.astype(np.int64)) > SESSION_GAP_SECONDS)
        return self._number_runs(np.zeros(max(len(self) - 1, 0), np.bool_))

    def to_events(self) -> Events:
        columns = _take_columns(self, slice(None))
        return Events(self.user, **columns, event_type_names=self.event_type_names)

    def take(self, keep: Mask) -> EventLog:
        """Return the same users with only the events in `keep`."""
        offsets = compute_kept_offsets(self.offsets, keep)
        return replace(self, offsets=offsets, **_take_columns(self, keep))

    def select_users(self, users: Ints) -> EventLog:
        """Return the histories of `users`, in that order. The index -1 has no events."""
        offsets, indices = select_ranges(self.offsets, users)
        return replace(self, offsets=offsets, **_take_columns(self, indices))

    def _number_runs(self, differs_from_previous: Mask) -> Ints:
        starts_run = np.append(True, differs_from_previous)[: len(self)]
        starts_run[self.offsets[:-1][self.counts > 0]] = True
        return np.cumsum(starts_run, dtype=np.int32) - np.int32(1)


def _take_columns(source: Events | EventLog, selection: Selection) -> dict:
    columns = {name: getattr(source, name) for name in ("item", "value", *_OPTIONAL_COLUMNS)}
    return {name: column[selection] for name, column in columns.items() if column is not None}
