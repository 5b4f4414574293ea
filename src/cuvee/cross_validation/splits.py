"""The training and test sets of cross-validation."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Literal

import numpy as np

from cuvee.data.ratings import Ratings
from cuvee.data.splits import k_folds
from cuvee.errors import CuveeError
from cuvee.ranking.splits import select_period

type Split = Literal["random", "date", "last"]

_PERIOD_FRACTION, _MAX_TEST_FRACTION = 0.1, 0.5


def iter_splits(
    data: Ratings, split: Split, fold_count: int, seed: int
) -> Iterator[tuple[Ratings, Ratings]]:
    """Yield the training and test set of each fold, with the ids of `data`."""
    if split == "random":
        for test_mask in k_folds(data, fold_count, seed):
            yield data.take(~test_mask), data.take(test_mask)
    elif split == "date":
        yield from _iter_periods(data, fold_count)
    else:
        yield from _iter_last_steps(data, fold_count)


def _iter_periods(data: Ratings, fold_count: int) -> Iterator[tuple[Ratings, Ratings]]:
    """Test on consecutive periods with equally many events, after training on all earlier ones."""
    times = data.time if data.events is None else data.events.time
    if times is None:
        raise CuveeError("split='date' needs times, and the data has none")
    test_fraction = min(_PERIOD_FRACTION * fold_count, _MAX_TEST_FRACTION)
    fractions = np.linspace(1 - test_fraction, 1, fold_count, endpoint=False)
    for start, stop in pairwise([*np.quantile(times, fractions, method="lower"), np.inf]):
        yield select_period(data, stop=start), select_period(data, start, stop)


def _iter_last_steps(data: Ratings, fold_count: int) -> Iterator[tuple[Ratings, Ratings]]:
    """Test on each user's last event or basket, then on the one before, and so on."""
    if (log := data.event_log) is None:
        raise CuveeError("split='last' needs times or positions, and the data has neither")
    is_first_step = log.step_index == log.step_index[log.offsets[log.user]]
    for index in range(fold_count):
        # A user's first step is never tested, so that every test user has a history.
        test_mask = (log.later_step_counts == index) & ~is_first_step
        training_mask = (log.later_step_counts > index) | is_first_step
        yield data.take_events(training_mask), data.take_events(test_mask)
