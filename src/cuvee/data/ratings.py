"""Ratings or events as compact arrays, and the (user, item) pairs of a query."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Literal

import numpy as np

from cuvee.arrays import Floats, Ints, Longs, Mask
from cuvee.compute.threads import over, spans
from cuvee.data.attributes import SideFeatures
from cuvee.data.csr import CSRPattern
from cuvee.data.events import EventLog, Events, Selection
from cuvee.data.ids import IdMap
from cuvee.stored import Shape, Sizes, Stored

Kind = Literal["ratings", "events"]

DAY = 86_400
EPOCH = 1_577_836_800
"""Times are int32 seconds since this Unix time, 2020-01-01, so they span 1952 to 2087."""

MAX_LEVELS = 21


@dataclass(frozen=True)
class Pairs:
    """Queries to a model. -1 is an unknown user or item. Models with times always get times."""

    user: Ints
    item: Ints
    time: Ints | None = None

    def __len__(self) -> int:
        return len(self.user)

    def take(self, rows: Selection) -> Pairs:
        return Pairs(self.user[rows], self.item[rows], _take_times(self.time, rows))

    def sort_known_by_user(self) -> Longs:
        """Return the indices of the pairs whose user and item are known, grouped by user."""
        known = np.flatnonzero((self.user >= 0) & (self.item >= 0))
        return known[np.argsort(self.user[known], kind="stable")]

    def transposed(self) -> Pairs:
        return Pairs(self.item, self.user, self.time)


class Ratings(Stored, tag="ratings"):
    """One row for each (user, item) pair, sorted by user and then by item.

    A subset keeps all ids, so a user or an item may have no rows. For events, the rows summarize
    the event log: `value` is a pair's total and `time` its latest.
    """

    users: Annotated[IdMap, Sizes(count="users")]
    items: Annotated[IdMap, Sizes(count="items")]
    rows: Annotated[CSRPattern, Sizes(rows="users", column_count="items", entries="pairs")]
    value: Annotated[Floats, Shape("pairs")]
    time: Annotated[Ints, Shape("pairs")] | None = None
    kind: Kind = "ratings"
    events: EventLog | None = None
    """The stored log. Read it through `event_log`."""
    hidden: Annotated[CSRPattern, Sizes(rows="users", column_count="items")] | None = None
    """Pairs that are known to exist, though their ratings are not."""
    user_attributes: Annotated[SideFeatures, Sizes(count="users")] | None = None
    item_attributes: Annotated[SideFeatures, Sizes(count="items")] | None = None
    notes: tuple[str, ...] = field(default=())
    """The reader's messages: how it mapped the columns, and which rows it left out."""
    guests: Annotated[Ratings, Sizes(users="guests")] | None = None
    """Sessions without a user, over the same items. Each session is one numbered user."""
    read_options: dict[str, str | bool | float] = field(default_factory=dict)
    """The options that the table was read with, which updates inherit."""
    latest_return_time: int | None = None
    """The time of the latest return that was read. An update applies only later ones."""

    def __len__(self) -> int:
        return len(self.value)

    def __repr__(self) -> str:
        user_count, item_count = self.shape
        return f"<{len(self):,} {self.kind} of {user_count:,} users, {item_count:,} items>"

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.users), len(self.items)

    @property
    def user(self) -> Ints:
        return self.rows.row_index

    @property
    def item(self) -> Ints:
        return self.rows.indices

    @cached_property
    def mean(self) -> float:
        return float(self.value.sum(dtype=np.float64)) / max(len(self), 1)

    @cached_property
    def std(self) -> float:
        """The standard deviation, or 1 where it is 0. Models divide by it."""
        mean = np.float64(self.mean)
        squares = over(spans(len(self)), lambda a, b: np.square(self.value[a:b] - mean).sum())
        return float(np.sqrt(sum(squares) / max(len(self), 1))) or 1.0

    @cached_property
    def scale(self) -> tuple[float, float]:
        """The lowest and the highest value."""
        return (float(self.value.min()), float(self.value.max())) if len(self) else (0.0, 0.0)

    @cached_property
    def levels(self) -> Floats | None:
        """The distinct values, if they are few enough to be the steps of a rating scale."""
        levels = np.empty(0, np.float32)
        for start, stop in spans(len(self)):
            levels = np.union1d(levels, self.value[start:stop])
            if len(levels) > MAX_LEVELS:
                return None
        return levels

    @cached_property
    def now(self) -> int:
        """The time of a query that has none: a new session, one day after the last row."""
        return 0 if self.time is None or not len(self) else int(self.time.max()) + DAY

    @cached_property
    def known(self) -> CSRPattern:
        """N(u): the rated pairs and the hidden ones."""
        return self.rows if self.hidden is None else self.rows.unite_pattern(self.hidden)

    @property
    def has_order(self) -> bool:
        """Whether users' histories have an order, from times, positions or sessions."""
        return self.events is not None or self.time is not None

    @property
    def has_repeats(self) -> bool:
        """Whether the event log has any pair more than once."""
        return self.events is not None and len(self.events) > len(self)

    @cached_property
    def event_log(self) -> EventLog | None:
        """Each user's events in order, or None for data without an order."""
        if self.events is not None or self.time is None:
            return self.events
        return EventLog.from_events(self.to_events(), len(self.users))

    @cached_property
    def event_pair_index(self) -> Ints:
        """The row of each event of `event_log`."""
        assert self.event_log is not None
        return self.rows.find_entries(self.event_log.user, self.event_log.item)

    def to_pairs(self) -> Pairs:
        return Pairs(self.user, self.item, self.time)

    def to_events(self) -> Events:
        """Return the events that `assemble_events` would turn back into these rows."""
        if self.events is None:
            return Events(self.user, self.item, self.value, self.time)
        return self.events.to_events()

    def replace_values(self, value: Floats) -> Ratings:
        """Return the same pairs with other targets, such as residuals."""
        return replace(self, value=value)

    def take(self, keep: Mask) -> Ratings:
        """Return only the rows in `keep`, with their events."""
        return replace(
            self,
            rows=self.rows.take(keep),
            value=self.value[keep],
            time=_take_times(self.time, keep),
            events=None if self.events is None else self.events.take(keep[self.event_pair_index]),
        )

    def take_events(self, keep: Mask) -> Ratings:
        """Return only the events in `keep`, a mask over `event_log`, with their totals as rows."""
        assert self.event_log is not None
        log, pair_index = self.event_log.take(keep), self.event_pair_index[keep]
        is_kept = np.zeros(len(self), np.bool_)
        is_kept[pair_index] = True
        value, time = self.value, self.time
        if self.has_repeats:
            value = np.bincount(pair_index, log.value, len(self)).astype(np.float32)
            if time is not None:
                time = np.full_like(time, np.iinfo(np.int32).min)
                np.maximum.at(time, pair_index, log.time)  # type: ignore[arg-type]
        rows, time = self.rows.take(is_kept), _take_times(time, is_kept)
        return replace(self, rows=rows, value=value[is_kept], time=time, events=log)

    def select_users(self, users: Ints) -> Ratings:
        """Return only `users`, indexed in the given order."""
        rows, entries = self.rows.select_rows(users)
        return replace(
            self,
            users=IdMap(self.users.decode(users)),
            rows=rows,
            value=self.value[entries],
            time=_take_times(self.time, entries),
            events=None if self.events is None else self.events.select_users(users),
            hidden=None if self.hidden is None else self.hidden.select_rows(users)[0],
            user_attributes=self.user_attributes and self.user_attributes.select_rows(users),
            guests=None,
        )

    def transposed(self) -> Ratings:
        """Return the same ratings with users and items exchanged, and without the event log."""
        rows, order = self.rows.transpose
        return Ratings(
            self.items,
            self.users,
            rows,
            self.value[order],
            _take_times(self.time, order),
            self.kind,
            hidden=None if self.hidden is None else self.hidden.transpose[0],
            user_attributes=self.item_attributes,
            item_attributes=self.user_attributes,
        )


def _take_times(times: Ints | None, rows: Selection) -> Ints | None:
    return None if times is None else times[rows]
