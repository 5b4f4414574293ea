"""Holdout splits. Each returns a Boolean mask of the held-out rows, for `Ratings.take`."""

import numpy as np

from cuvee.arrays import Ints, Longs, Mask
from cuvee.compute.kernel import inline, kernel
from cuvee.compute.random import create_generator, create_random_state, derive_seed, sample_uniform
from cuvee.compute.threads import over, split_rows_by_nnz
from cuvee.data.ratings import EPOCH, Ratings
from cuvee.errors import CuveeError


def random_rows(ratings: Ratings, share: float = 0.1, seed: int = 0) -> Mask:
    """Return the mask of a uniform sample of the rows. `share` is their fraction."""
    row_count, generator = len(ratings), create_generator(seed, "rows")
    holdout_mask = np.zeros(row_count, np.bool_)
    holdout_mask[generator.choice(row_count, round(share * row_count), replace=False)] = True
    return holdout_mask


def k_folds(ratings: Ratings, folds: int = 5, seed: int = 0) -> list[Mask]:
    """Return `folds` masks that partition the rows at random into parts of equal size."""
    row_folds = np.resize(np.arange(folds, dtype=np.min_scalar_type(folds)), len(ratings))
    create_generator(seed, "folds").shuffle(row_folds)
    return [row_folds == fold for fold in range(folds)]


def latest_rows(ratings: Ratings, count: int = 9, share: float = 0.25, seed: int = 0) -> Mask:
    """Return the mask of each user's last `count` rows, capped at the fraction `share` of them.

    The cap is rounded stochastically, so that users with very few rows are represented too.
    Ties in time are broken at random.

    Raises:
        CuveeError: `ratings` has no times.
    """
    time, offsets = _require_times(ratings, "latest"), ratings.rows.offsets
    holdout_mask = np.zeros(len(ratings), np.bool_)
    seed = derive_seed(seed, "latest")
    over(split_rows_by_nnz(offsets), _mark_latest, offsets, time, count, share, seed, holdout_mask)
    return holdout_mask


def rows_since(ratings: Ratings, date: str | np.datetime64) -> Mask:
    """Return the mask of the rows at or after `date` (UTC).

    Raises:
        CuveeError: `ratings` has no times.
    """
    return (
        _require_times(ratings, "dated") >= np.datetime64(date).astype("M8[s]").astype(int) - EPOCH
    )


def _require_times(ratings: Ratings, split: str) -> Ints:
    if ratings.time is None:
        raise CuveeError(f"holding out the {split} rows needs times, and the data has none")
    return ratings.time


@kernel
def _mark_latest(
    start: int,
    stop: int,
    offsets: Longs,
    time: Ints,
    count: int,
    share: float,
    seed: int,
    holdout_mask: Mask,
) -> None:
    state = create_random_state(seed, start)
    for user in range(start, stop):
        start_row, stop_row = offsets[user], offsets[user + 1]
        row_count = stop_row - start_row
        remaining_count = min(count, row_count, int(share * row_count + sample_uniform(state)))
        if remaining_count == 0:
            continue
        times = time[start_row:stop_row]
        cutoff = _find_nth_latest(times, remaining_count)
        later_count = _count_at_or_after(times, cutoff + 1)
        tie_count = _count_at_or_after(times, cutoff) - later_count
        remaining_count -= later_count
        for row in range(start_row, stop_row):
            holdout_mask[row] = time[row] > cutoff
            if time[row] == cutoff:
                holdout_mask[row] = sample_uniform(state) * tie_count < remaining_count
                tie_count, remaining_count = tie_count - 1, remaining_count - holdout_mask[row]


@inline
def _find_nth_latest(times: Ints, n: int) -> int:
    """Return the `n`th largest of `times`, by bisection, whose cost is independent of `n`."""
    low = high = int(np.int64(times[0]))
    for row in range(1, len(times)):  # `times.min()` takes a second to compile.
        low, high = min(low, int(np.int64(times[row]))), max(high, int(np.int64(times[row])))
    while low < high:
        middle = (low + high + 1) >> 1
        low, high = (middle, high) if _count_at_or_after(times, middle) >= n else (low, middle - 1)
    return low


@inline
def _count_at_or_after(times: Ints, min_time: int) -> int:
    count = 0
    for row in range(len(times)):
        count += times[row] >= min_time
    return count
