"""From index columns in any order, with repeated pairs, to `Ratings`."""

from dataclasses import replace

import numpy as np

from cuvee.arrays import Floats, Ints, Longs, compute_offsets
from cuvee.compute.kernel import kernel
from cuvee.compute.threads import over, split_rows_by_nnz
from cuvee.data.csr import CSRPattern
from cuvee.data.events import EventLog, Events
from cuvee.data.ids import IdMap
from cuvee.data.ratings import Kind, Pairs, Ratings
from cuvee.data.sorting import prepare_columns, sort_by_user

MAX_LOGGED_RATINGS = 5_000_000
"""Of more ratings, only the times are kept: a log would add just the order among equal times."""


def assemble_events(
    users: IdMap, items: IdMap, events: Events, kind: Kind, overwrite: bool = False
) -> Ratings:
    """Sort `events` into a log, if they have an order, and derive one row for each pair.

    Of a repeated pair, the latest rating counts, and events add up.

    Args:
        overwrite: Use up the arrays of `events`, which nearly halves the peak memory.
    """
    has_only_times = events.position is None and events.session is None
    is_large = kind == "ratings" and len(events) > MAX_LOGGED_RATINGS
    if not events.has_order or (has_only_times and is_large):
        return _assemble_rows(users, items, events, kind, overwrite)
    log = EventLog.from_events(events, len(users), overwrite)
    ratings = replace(_assemble_rows(users, items, log.to_events(), kind, False), events=log)
    if kind == "ratings" and ratings.has_repeats:
        latest_events = np.zeros(len(ratings), np.int64)
        np.maximum.at(latest_events, ratings.event_pair_index, np.arange(len(log)))
        log = log.take(latest_events[ratings.event_pair_index] == np.arange(len(log)))
    return replace(ratings, events=replace(log))  # A copy, without the cached columns.


def assemble_ratings(
    users: IdMap, items: IdMap, pairs: Pairs, value: Floats, kind: Kind, overwrite: bool = False
) -> Ratings:
    """Like `assemble_events`, for rows whose order among equal times means nothing."""
    events = Events(pairs.user, pairs.item, value, pairs.time)
    assemble = assemble_events if kind == "events" else _assemble_rows
    return assemble(users, items, events, kind, overwrite)


def _assemble_rows(
    users: IdMap, items: IdMap, events: Events, kind: Kind, overwrite: bool
) -> Ratings:
    value_bits = np.asarray(events.value, np.float32).view(np.int32)
    times = [] if events.time is None else [events.time]
    columns = prepare_columns([events.item, value_bits, *times], overwrite)
    offsets, columns = sort_by_user(events.user, columns, len(users))
    pair_counts = np.empty(len(users), np.int64)
    over(split_rows_by_nnz(offsets, 1 << 21), _count_pairs, offsets, columns[0], pair_counts)
    if (pair_count := pair_counts.sum()) < len(events):
        time = columns[2] if times else np.empty(0, np.int32)
        _merge_repeats(offsets, columns[0], columns[1].view(np.float32), time, kind == "events")
        offsets = compute_offsets(pair_counts)
        # A view saves the copy, but would keep the memory of the merged rows.
        copy = True if pair_count < 0.9 * len(events) else None
        columns = [np.array(column[:pair_count], copy=copy) for column in columns]
    item, value_bits, *times = columns
    rows, value = CSRPattern(offsets, item, len(items)), value_bits.view(np.float32)
    return Ratings(users, items, rows, value, times[0] if times else None, kind)


@kernel
def _count_pairs(start: int, stop: int, offsets: Longs, item: Ints, counts: Longs) -> None:
    for user in range(start, stop):
        count = offsets[user + 1] - offsets[user]
        for row in range(offsets[user] + 1, offsets[user + 1]):
            count -= item[row] == item[row - 1]
        counts[user] = count


@kernel
def _merge_repeats(offsets: Longs, item: Ints, value: Floats, time: Ints, adds_up: bool) -> None:
    """Move one row for each pair to the front: the latest or, of equal times, the last.

    `time` may be empty. With `adds_up`, the row gets the pair's total value.
    """
    pair, total = -1, 0.0
    for user in range(len(offsets) - 1):
        for row in range(offsets[user], offsets[user + 1]):
            is_first = row == offsets[user] or item[row] != item[pair]
            pair += is_first
            total = value[row] + (0.0 if is_first else total)
            if is_first or len(time) == 0 or time[row] >= time[pair]:
                item[pair], value[pair] = item[row], value[row]
                if len(time):
                    time[pair] = time[row]
            if adds_up:
                value[pair] = total
