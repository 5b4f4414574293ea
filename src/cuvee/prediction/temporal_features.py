"""Meta-features from the user's ratings near the time of a query."""

import math

import numpy as np

from cuvee.arrays import Doubles, Floats, Ints, Longs, compute_offsets, rows_of
from cuvee.compute.kernel import kernel
from cuvee.compute.search import lower_bound
from cuvee.compute.threads import over, split_rows_by_nnz
from cuvee.data.ratings import DAY, Pairs, Ratings
from cuvee.prediction.rating_statistics import RatingStatistics

_WINDOWS = {"second": 0, "minute": 45, "minutes": 300, "hour": 3600, "day": DAY, "month": 30 * DAY}
"""The radius of each time window, in seconds."""
_WINDOW_STATISTICS = ("count", "rating", "residual")

# Model files store these names.
TEMPORAL_FEATURE_NAMES = (
    "date",
    "log_item_age",
    "log_user_age",
    "log_gap",  # The time to the user's nearest rating.
    "share_before",  # The fraction of the user's ratings that precede the query.
    "log_frequency",  # The user's rating count on the query's day.
    *(f"{window}_{statistic}" for window in _WINDOWS for statistic in _WINDOW_STATISTICS),
)
_FIRST_WINDOW_COLUMN = TEMPORAL_FEATURE_NAMES.index("second_count")
_WINDOW_RADII = tuple(_WINDOWS.values())
_CHUNK_ROWS = 1 << 17


def compute_temporal_features(
    data: Ratings, statistics: RatingStatistics, pairs: Pairs, reference_time: int
) -> Floats:
    """Return a matrix of shape (len(pairs), len(TEMPORAL_FEATURE_NAMES)).

    A query at `reference_time` has no time, and gets zeros. Later times are clipped to it.
    """
    out = np.zeros((len(pairs), len(TEMPORAL_FEATURE_NAMES)), np.float32)
    query_times = pairs.time
    if data.time is None or query_times is None:
        return out
    if not (has_time := query_times != reference_time).any():
        return out
    date = np.minimum(query_times, reference_time, dtype=np.int64)
    item_age = np.maximum(date - statistics.first_rating_time[pairs.item], 0) * (pairs.item >= 0)
    out[:, 0], out[:, 1] = has_time * date / DAY, has_time * np.log1p(item_age / DAY)

    queries = np.flatnonzero(has_time & (rows_of(data.rows.counts, pairs.user) > 0))
    queries = queries[np.argsort(pairs.user[queries])]
    users, query_counts = np.unique(pairs.user[queries], return_counts=True)
    query_offsets = compute_offsets(query_counts)

    def fill_chunk(start: int, stop: int) -> None:
        histories = _sort_histories(data, statistics, users[start:stop])
        chunk_offsets = query_offsets[start : stop + 1]
        _fill_history_features(chunk_offsets, queries, query_times, reference_time, *histories, out)

    work_offsets = compute_offsets(data.rows.counts[users] + query_counts)
    over(split_rows_by_nnz(work_offsets, _CHUNK_ROWS), fill_chunk)
    return out


def _sort_histories(
    data: Ratings, statistics: RatingStatistics, users: Ints
) -> tuple[Longs, Ints, Doubles]:
    """Return the users' rows by time: offsets, times, and prefix sums of ratings and residuals."""
    assert data.time is not None
    pattern, rows = data.rows.select_rows(users)
    rows = rows[np.argsort((pattern.row_index.astype(np.int64) << 32) + data.time[rows])]
    user_bias = statistics.user_features[users, 0][pattern.row_index]
    rating = (data.value[rows] - statistics.mean) / statistics.std - user_bias
    sums = np.zeros((2, len(rows) + 1))
    sums[0, 1:], sums[1, 1:] = rating, rating - statistics.item_features[data.item[rows], 0]
    return pattern.offsets, data.time[rows], np.cumsum(sums, axis=1, out=sums)


@kernel
def _fill_history_features(
    query_offsets: Longs,
    queries: Longs,
    query_times: Ints,
    reference_time: int,
    offsets: Longs,
    time: Ints,
    prefix_sums: Doubles,
    out: Floats,
) -> None:
    """Binary search finds each window, so a query's cost is logarithmic in the history's length."""
    for user in range(len(offsets) - 1):
        first, end = offsets[user], offsets[user + 1]
        for query in queries[query_offsets[user] : query_offsets[user + 1]]:
            # A folded-in history may be later than `reference_time`.
            query_time = min(query_times[query], max(reference_time, time[end - 1] + DAY))
            midnight = query_time // DAY * DAY
            low = high = lower_bound(time, first, end, query_time)
            previous_time, next_time = time[max(low - 1, first)], time[min(low, end - 1)]
            day_start = lower_bound(time, first, low, midnight)
            day_end = lower_bound(time, low, end, midnight + DAY)
            gap = min(abs(query_time - previous_time), abs(next_time - query_time))
            out[query, 2] = math.log1p(max(query_time - time[first], 0) / 60)
            out[query, 3] = math.log1p(gap)
            out[query, 4] = (low - first) / (end - first + 1)
            out[query, 5] = math.log1p(day_end - day_start)
            column = _FIRST_WINDOW_COLUMN
            for radius in _WINDOW_RADII:
                low = lower_bound(time, first, low, query_time - radius)
                high = lower_bound(time, high, end, query_time + radius + 1)
                count = high - low
                out[query, column] = math.log1p(count)
                out[query, column + 1] = (prefix_sums[0, high] - prefix_sums[0, low]) / (count + 1)
                out[query, column + 2] = (prefix_sums[1, high] - prefix_sums[1, low]) / (count + 1)
                column += len(_WINDOW_STATISTICS)
