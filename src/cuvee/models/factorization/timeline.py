"""The time features of SVDe: period, drift, user-day index and frequency bin."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Annotated, NamedTuple, Self

import numpy as np

from cuvee.arrays import Bytes, Floats, Ints, Longs, Mask
from cuvee.compute.kernel import inline, kernel
from cuvee.compute.search import lower_bound
from cuvee.compute.threads import over, spans, split_rows_by_nnz
from cuvee.data.ratings import DAY, Pairs, Ratings
from cuvee.stored import Shape, Stored

FREQUENCY_BIN_COUNT = 5
"""The number of bins for a user's rating count on one day."""

_FREQUENCY_BIN_EDGES = tuple(6.76**power for power in range(1, FREQUENCY_BIN_COUNT))
_DRIFT_POWER = 0.4
_DAY_BITS = 16
_DAY_OFFSET = 1 << 15


class TimeFeatures(NamedTuple):
    """The inputs of the time terms for some pairs. An unknown user, item or user-day is -1."""

    user: Ints
    item: Ints
    day: Ints
    drift: Floats
    """The signed, normalized distance from the user's mean time, within [-1, 1]."""
    period: Bytes
    frequency: Bytes


class Timeline(Stored, tag="timeline"):
    """Each user's active days and time range. Times outside a range are clipped to it."""

    start_time: int
    end_time: int
    periods: int
    user_time_range: Annotated[Ints, Shape("users", 3)]
    """Each user's first, mean and last time."""
    day_key: Annotated[Longs, Shape("days")]
    """The sorted keys of the user-days with ratings: the user in the high bits, the day below."""
    day_rating_count: Annotated[Longs, Shape("days")]

    @classmethod
    def from_ratings(cls, data: Ratings, periods: int) -> Timeline:
        time = _get_times(data.to_pairs())
        first, last = (int(time.min()), int(time.max())) if len(data) else (0, 0)
        return cls(first, last, periods, *_summarize_activity(data))

    def check_invariants(self) -> None:
        if not (1 <= self.periods <= 256 and -(2**31) <= self.start_time <= self.end_time < 2**31):
            raise ValueError(
                f"invalid timeline: periods={self.periods}, "
                f"start_time={self.start_time}, end_time={self.end_time}"
            )
        if (
            np.diff(self.day_key, prepend=-1, append=len(self.user_time_range) << _DAY_BITS) <= 0
        ).any():
            raise ValueError("Timeline.day_key is out of range or not strictly increasing")

    def for_users(self, data: Ratings) -> Self:
        user_time_range, day_key, day_count = _summarize_activity(data)
        return replace(
            self, user_time_range=user_time_range, day_key=day_key, day_rating_count=day_count
        )

    def merge_days(self, old: Self, old_user: Ints, restore_mask: Mask) -> tuple[Longs, Longs]:
        """Merge these user-days with those of `old` for the users in `restore_mask`.

        Returns:
            The sorted keys, and their indices in the concatenation of `self`'s and `old`'s days.
        """
        retained_mask = restore_mask & (old_user >= 0)
        new_user = np.full(len(old.user_time_range), -1, np.int64)
        new_user[old_user[retained_mask]] = np.flatnonzero(retained_mask)
        user, day = np.divmod(old.day_key, 1 << _DAY_BITS)
        keys = np.concatenate([self.day_key, new_user[user] << _DAY_BITS | day])
        order = np.argsort(keys, kind="stable")[np.count_nonzero(keys < 0) :]
        return keys[order], order

    def compute_features(self, pairs: Pairs, *, in_training: bool) -> TimeFeatures:
        """Return time features. Unless `in_training`, a pair adds 1 to its day's count."""
        dtypes = np.int32, np.float32, np.uint8, np.uint8
        found: list[np.ndarray] = [np.empty(len(pairs), dtype) for dtype in dtypes]
        days = self._first_days, self.day_key, self.day_rating_count, int(not in_training)
        time_range = self.start_time, self.end_time, self.periods, self.user_time_range
        over(
            spans(len(pairs)),
            _fill_features,
            pairs.user,
            _get_times(pairs),
            *days,
            *time_range,
            *found,
        )
        return TimeFeatures(pairs.user, pairs.item, *found)

    @cached_property
    def _first_days(self) -> Longs:
        return np.searchsorted(self.day_key, np.arange(len(self.user_time_range) + 1) << _DAY_BITS)


def _get_times(pairs: Pairs) -> Ints:
    """Return the times of `pairs`, or zeros if there are none."""
    return np.zeros(len(pairs), np.int32) if pairs.time is None else pairs.time


@inline
def _encode_day_key(user: int, time: int) -> int:
    return user * (1 << _DAY_BITS) + time // DAY + _DAY_OFFSET


@kernel
def _encode_day_keys(user: Ints, time: Longs) -> Longs:
    keys = np.empty(len(user), np.int64)
    for n in range(len(user)):
        keys[n] = _encode_day_key(user[n], time[n])
    return keys


def _summarize_activity(data: Ratings) -> tuple[Ints, Longs, Longs]:
    """Return the `user_time_range`, `day_key` and `day_rating_count` of `data`."""
    time, user, offsets = _get_times(data.to_pairs()), data.user, data.rows.offsets
    user_time_range = np.zeros((len(data.users), 3), np.int32)

    def summarize_users(start: int, stop: int) -> tuple[Longs, Longs]:
        rows = slice(offsets[start], offsets[stop])
        active = start + np.flatnonzero(data.rows.counts[start:stop])
        times, starts = time[rows].astype(np.int64), offsets[active] - offsets[start]
        user_time_range[active, 0] = np.minimum.reduceat(times, starts)
        user_time_range[active, 1] = np.add.reduceat(times, starts) // data.rows.counts[active]
        user_time_range[active, 2] = np.maximum.reduceat(times, starts)
        return np.unique(_encode_day_keys(user[rows], times), return_counts=True)

    keys, counts = zip(*over(split_rows_by_nnz(offsets) or [(0, 0)], summarize_users), strict=True)
    return user_time_range, np.concatenate(keys), np.concatenate(counts)


@kernel
def _fill_features(
    start: int,
    stop: int,
    user: Ints,
    time: Ints,
    first_days: Longs,
    day_key: Longs,
    day_count: Longs,
    count_increment: int,
    first: int,
    last: int,
    periods: int,
    user_time_range: Ints,
    day: Ints,
    drift: Floats,
    period: Bytes,
    frequency: Bytes,
) -> None:
    for n in range(start, stop):
        u, t = user[n], time[n]
        period[n] = (min(max(t, first), last) - first) * periods // (last - first + 1)
        day[n], drift[n], frequency[n] = -1, 0, 0
        if u < 0:
            continue
        earliest, mean, latest = user_time_range[u, 0], user_time_range[u, 1], user_time_range[u, 2]
        half_range = max(latest - mean, mean - earliest, 1)
        offset = np.float32((min(max(t, earliest), latest) - mean) / half_range)
        drift[n] = math.copysign(abs(offset) ** np.float32(_DRIFT_POWER), offset)

        key = _encode_day_key(u, t)
        found = lower_bound(day_key, first_days[u], first_days[u + 1], key)
        if found < first_days[u + 1] and day_key[found] == key:
            day[n] = found
            for edge in _FREQUENCY_BIN_EDGES:
                frequency[n] += day_count[found] + count_increment > edge
