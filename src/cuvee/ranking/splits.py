"""The folds that the reranker trains on."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cuvee.arrays import Ints, Mask
from cuvee.compute.random import create_generator, derive_seed
from cuvee.data.events import EventLog
from cuvee.data.fold import Fold
from cuvee.data.ratings import Ratings
from cuvee.data.splits import latest_rows
from cuvee.ensemble.recipe import Holdout
from cuvee.errors import CuveeError
from cuvee.models.implicit.base import compute_time_quantile

_HOLDOUT_SHARE = 0.1
_MAX_CUT_POINTS = 8
_MIN_BASKET_PARTS = 3
_MAX_NEXT_SHARE = 0.15
_MIN_RETURNING_USERS = 30
"""With fewer users on both sides of a date, each user's own latest events are held out instead."""

RANDOM_ROWS, LATEST_PERIOD, LATEST_ROWS, NEXT_EVENTS = STRATEGIES = (
    "random rows",
    "the latest period",
    "each user's latest rows",
    "each user's next events",
)


def select_strategy(data: Ratings, holdout: Holdout) -> str:
    """Return which of `STRATEGIES` implements `holdout` on `data`."""
    if holdout == "random":
        return RANDOM_ROWS
    if not data.has_order:
        raise CuveeError(
            f"holdout={holdout!r} needs times or positions, and the data has neither; "
            "give --time-col or --order-col, or use --holdout random"
        )
    if holdout == "latest" and has_returning_users(data):
        return LATEST_PERIOD
    is_timed_ratings = data.kind == "ratings" and data.time is not None
    return LATEST_ROWS if holdout == "latest" and is_timed_ratings else NEXT_EVENTS


def make_ranking_folds(
    data: Ratings, holdout: Holdout, count: int, seed: int, max_queries: int = 1 << 30
) -> Iterator[Fold]:
    """Yield `count` folds whose holdout sets do not overlap. Latest rows step back in time.

    `max_queries` is about how many steps a fold of next events holds out at most.
    """
    strategy = select_strategy(data, holdout)
    if strategy == RANDOM_ROWS:
        part_count = round(1 / _HOLDOUT_SHARE)
        part = create_generator(seed, "lists").integers(0, part_count, len(data), np.uint8)
    for index in range(count):
        name, masks_events = f"lists {strategy} {seed} {index}", strategy == NEXT_EVENTS
        if strategy == RANDOM_ROWS:
            mask = part == index
        elif strategy == LATEST_ROWS:
            mask = latest_rows(data, seed=derive_seed(seed, "lists", index))
        elif strategy == NEXT_EVENTS:
            assert data.event_log is not None
            name = f"{name} {count} {max_queries}"
            mask = _mark_last_steps(data.event_log, index, count, max_queries, seed)
        elif len(data):
            mask = _get_event_times(data) >= find_last_period_start(data)
            masks_events = data.events is not None
        else:
            return
        fold = Fold(data, name, mask, mask, masks_events=masks_events)
        yield fold
        if strategy in (LATEST_PERIOD, LATEST_ROWS) and index + 1 < count:
            data = fold.get_training_set()


def find_last_period_start(data: Ratings) -> int:
    """Return the time from which on the latest tenth of the events happened."""
    return compute_time_quantile(_get_event_times(data), 1 - _HOLDOUT_SHARE)


def has_returning_users(data: Ratings) -> bool:
    """Return whether enough users are active both before the latest period and in it."""
    if data.time is None or not len(data):
        return False
    offsets = data.rows.offsets if data.events is None else data.events.offsets
    starts = offsets[:-1][np.diff(offsets) > 0]
    times, date = _get_event_times(data), find_last_period_start(data)
    first, last = np.minimum.reduceat(times, starts), np.maximum.reduceat(times, starts)
    return bool(np.count_nonzero((first < date) & (last >= date)) >= _MIN_RETURNING_USERS)


def select_period(data: Ratings, start: float = -np.inf, stop: float = np.inf) -> Ratings:
    """Return the events with `start <= time < stop`, also of the guests."""
    if data.guests is not None:
        data = replace(data, guests=select_period(data.guests, start, stop))
    times = _get_event_times(data)
    is_inside = (times >= start) & (times < stop)
    return data.take(is_inside) if data.events is None else data.take_events(is_inside)


def _mark_last_steps(log: EventLog, index: int, count: int, max_queries: int, seed: int) -> Mask:
    """Mark the last step of fold `index`'s users, or several steps where users are few."""
    later_steps, step_counts = log.later_step_counts, np.zeros(len(log.counts), np.int32)
    np.maximum.at(step_counts, log.user, later_steps + 1)
    users = create_generator(seed, "next").permutation(np.flatnonzero(step_counts > 1))
    # Last baskets are a large share of the recent events, so most of them stay in training.
    users = users[index :: max(count, _MIN_BASKET_PARTS * log.has_baskets)]
    # Where histories are short, their last steps are much of what there is to learn.
    users = users[: min(max_queries, max(int(_MAX_NEXT_SHARE * len(log)), 1))]
    max_cuts = 1 if log.has_baskets else _MAX_CUT_POINTS
    cut_count = min(max(max_queries // max(len(users), 1), 1), max_cuts)
    held_counts = np.zeros_like(step_counts)
    held_counts[users] = np.clip(_HOLDOUT_SHARE * 2 * step_counts[users], 1, cut_count)
    return later_steps < held_counts[log.user]


def _get_event_times(data: Ratings) -> Ints:
    times = data.time if data.events is None else data.events.time
    assert times is not None
    return times
