"""The folds of rating prediction: validation rows for the blender, test rows for the metrics."""

import numpy as np

from cuvee.arrays import Mask
from cuvee.compute.random import create_generator
from cuvee.data.fold import Fold
from cuvee.data.ratings import Ratings
from cuvee.data.splits import k_folds, latest_rows, random_rows
from cuvee.ensemble.recipe import Holdout

_HOLDOUT_FRACTION = 0.1
_LATEST_ROWS_PER_USER = 9
_MIN_HOLDOUT_ROWS, _MAX_HOLDOUT_ROWS = 5000, 1_400_000
_MAX_TEST_ROWS = 50_000
_MIN_DATASET_ROWS = 40


def get_default_holdout(data: Ratings) -> Holdout:
    """Return "latest" if `data` has times, and otherwise "random"."""
    return "random" if data.time is None else "latest"


def get_default_fold_count(
    data: Ratings, holdout_row_count: int = 90_000, max_fold_count: int = 3
) -> int:
    """Return the number of folds that together hold out about `holdout_row_count` rows."""
    rows_per_fold = _HOLDOUT_FRACTION * max(len(data), 1)
    return int(np.clip(round(holdout_row_count / rows_per_fold), 1, max_fold_count))


def make_folds(data: Ratings, holdout: Holdout, fold_count: int, seed: int) -> list[Fold]:
    """Return folds with disjoint holdout sets, or none if `data` is too small to split.

    Half of the first holdout set is the test set, which no fold trains on. With "latest", each
    further fold steps back in time, so base models never train on rows after their holdout set.
    For ratings, "next" is the same as "latest".
    """
    is_random = holdout == "random"
    prefix = f"{'random' if is_random else 'latest'} {seed}"
    first_mask, *later_masks = (_draw_random_masks if is_random else _draw_latest_masks)(
        data, fold_count, seed
    )
    holdout_size = int(first_mask.sum())
    if len(data) < _MIN_DATASET_ROWS or holdout_size < 2:
        return []
    test_size = min(holdout_size // 2, _MAX_TEST_ROWS)
    test_mask = np.zeros(holdout_size, np.bool_)
    test_mask[create_generator(seed, "audit").choice(holdout_size, test_size, replace=False)] = True
    folds = [Fold(data, f"{prefix} {fold_count > 1} 0", first_mask, first_mask, test_mask)]

    reserved_mask = first_mask.copy()
    if is_random:
        reserved_mask[first_mask] = test_mask
    for fold_index, holdout_mask in enumerate(later_masks, 1):
        excluded_mask = reserved_mask | holdout_mask
        reserved_mask = reserved_mask if is_random else excluded_mask
        if holdout_mask.any():
            name, no_test_rows = f"{prefix} {fold_index}", np.zeros(holdout_mask.sum(), np.bool_)
            folds.append(Fold(data, name, excluded_mask, holdout_mask, no_test_rows))
    return folds


def _draw_random_masks(data: Ratings, fold_count: int, seed: int) -> list[Mask]:
    if fold_count == 1:
        fraction = min(_HOLDOUT_FRACTION, _MAX_HOLDOUT_ROWS / max(len(data), 1))
        return [random_rows(data, fraction, seed)]
    return k_folds(data, round(1 / _HOLDOUT_FRACTION), seed)[:fold_count]


def _draw_latest_masks(data: Ratings, fold_count: int, seed: int) -> list[Mask]:
    user_count = max(int(np.count_nonzero(data.rows.counts)), 1)
    # With few users, each must give more rows for the blender to have enough.
    min_holdout_size = min(_MIN_HOLDOUT_ROWS, len(data) // 20)
    max_rows_per_user = max(_LATEST_ROWS_PER_USER, min_holdout_size // user_count)
    rows_per_user = int(np.clip(_MAX_HOLDOUT_ROWS // user_count, 1, max_rows_per_user))
    masks = [_limit_mask(latest_rows(data, rows_per_user, seed=seed), seed)]
    remaining_mask = ~masks[0]
    for fold_index in range(1, fold_count):
        latest_mask = latest_rows(data.take(remaining_mask), rows_per_user, seed=seed + fold_index)
        masks.append(np.zeros(len(data), np.bool_))
        masks[-1][remaining_mask] = _limit_mask(latest_mask, seed)
        remaining_mask &= ~masks[-1]
    return masks


def _limit_mask(mask: Mask, seed: int) -> Mask:
    """Subsample `mask` in place: with millions of users, even one row of each is too many."""
    if (excess := np.count_nonzero(mask) - _MAX_HOLDOUT_ROWS) > 0:
        dropped = create_generator(seed, "thin").choice(np.flatnonzero(mask), excess, replace=False)
        mask[dropped] = False
    return mask
