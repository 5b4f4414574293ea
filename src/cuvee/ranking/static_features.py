"""The reranker's features of an item alone, and of a user alone."""

import numpy as np

from cuvee.arrays import Floats
from cuvee.compute.threads import spans
from cuvee.data.ratings import DAY, Ratings
from cuvee.models.implicit.base import get_last_event_times, get_reference_time

ITEM_FEATURE_COUNT, USER_FEATURE_COUNT = 4, 2

_SHRINKAGE = 10


def compute_item_features(data: Ratings) -> Floats:
    """Return, for each item: its log user count; its mean rating or its rate of repeats; and the
    log days since its first and since its last event."""
    item_count, counts = len(data.items), data.rows.column_counts
    totals, reference_time = np.zeros(item_count), get_reference_time(data)
    first = np.full(item_count, reference_time, np.int32)
    last = np.full(item_count, np.iinfo(np.int32).min, np.int32)
    if data.has_repeats:
        totals += np.bincount(data.item, np.bincount(data.event_pair_index) > 1, item_count)
    for start, stop in spans(len(data), max(1 << 22, item_count)):
        item = data.item[start:stop]
        if data.kind == "ratings":
            deviations = (data.value[start:stop] - data.mean) / data.std
            totals += np.bincount(item, deviations, item_count)
        if data.time is not None:
            np.minimum.at(first, item, data.time[start:stop])
            np.maximum.at(last, item, data.time[start:stop])
    log_ages = (
        np.log1p(np.maximum(np.int64(reference_time) - time, 0) / DAY)
        for time in (first, np.maximum(last, first))
    )
    columns = np.log1p(counts), totals / (counts + _SHRINKAGE), *log_ages
    return np.stack(columns, axis=1).astype(np.float32)


def compute_user_features(data: Ratings, reference_time: int) -> Floats:
    """Return, for each user, the log length of the history and the log days since it ended."""
    idle_days = np.maximum(reference_time - get_last_event_times(data), 0) / DAY
    return np.log1p(np.stack((data.rows.counts, idle_days), axis=1), dtype=np.float32)
