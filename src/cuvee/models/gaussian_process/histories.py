"""Ratings and queries grouped by user, as the covariance kernels take them."""

import numpy as np

from cuvee.arrays import Ints, Longs, compute_offsets
from cuvee.compute.threads import split_rows_by_nnz
from cuvee.data.ratings import Pairs, Ratings
from cuvee.models.gaussian_process.covariance import UserRows

MAX_HISTORY_LENGTH = 2000
"""Only so many of a user's latest ratings are used, because solving is cubic in their number."""
_PAIRS_PER_TASK = 1 << 21


def sort_histories(data: Ratings) -> tuple[UserRows, Longs]:
    """Return each user's latest ratings in time order, and their row indices in `data`."""
    time = np.zeros_like(data.item) if data.time is None else data.time
    rows = np.argsort((data.user.astype(np.int64) << 32) + time, kind="stable")
    rows = rows[data.rows.offsets[data.user + 1] - np.arange(len(data)) <= MAX_HISTORY_LENGTH]
    offsets = compute_offsets(np.minimum(data.rows.counts, MAX_HISTORY_LENGTH))
    return UserRows(offsets, data.item[rows], time[rows]), rows


def group_queries(pairs: Pairs, data: Ratings) -> tuple[Ints, UserRows, Longs]:
    """Return the distinct known users, their queries, and the queries' indices in `pairs`.

    An unknown item gets the index after the last item of `data`.
    """
    order = np.flatnonzero(pairs.user >= 0)
    order = order[np.argsort(pairs.user[order], kind="stable")]
    users, counts = np.unique(pairs.user[order], return_counts=True)
    item = pairs.item[order] % np.int32(len(data.items) + 1)
    time = np.zeros_like(item) if data.time is None or pairs.time is None else pairs.time[order]
    return users, UserRows(compute_offsets(counts), item, time), order


def split_users(pair_counts: Longs) -> list[tuple[int, int]]:
    """Split users into tasks, given the number of covariances that each needs."""
    return split_rows_by_nnz(compute_offsets(pair_counts), _PAIRS_PER_TASK)
