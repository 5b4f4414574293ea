"""The validation queries of a fold: histories, and the items that should be ranked first."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from cuvee.arrays import Ints, Mask
from cuvee.compute.random import create_generator
from cuvee.data.csr import CSRPattern
from cuvee.data.events import EventLog
from cuvee.data.fold import Fold
from cuvee.data.ratings import Ratings

TUNING_GROUP = -1
"""The users whose held-out events choose hyperparameters. Groups 0 and 1 are for testing."""

_MID_PERIOD_STEPS = 5


@dataclass(frozen=True)
class Queries:
    """Queries at one cut point: row n of each field belongs to one user."""

    histories: Ratings | None
    """None if the histories are the training set's, so that no fold-in is needed."""
    users: Ints
    """Indices into the histories."""
    relevant: CSRPattern
    unseen_relevant: CSRPattern
    """Without the items that the history has."""
    group: Ints

    def get_relevant(self, repeats: bool) -> CSRPattern:
        return self.relevant if repeats else self.unseen_relevant

    def select_rows(self, rows: np.ndarray) -> Queries:
        relevant, unseen = (
            each.select_rows(rows)[0] for each in (self.relevant, self.unseen_relevant)
        )
        return Queries(self.histories, self.users[rows], relevant, unseen, self.group[rows])


def assign_user_groups(user_count: int, test_share: float, seed: int) -> Ints:
    """Return each user's group: 0 or 1 with probability `test_share`, else `TUNING_GROUP`."""
    draws = create_generator(seed, "user groups").random(user_count)
    return np.where(draws < test_share, draws < test_share / 2, TUNING_GROUP).astype(np.int32)


def select_relevant_rows(data: Ratings, liked: float) -> Ratings:
    return data.take(data.value >= liked if data.kind == "ratings" else data.value > 0)


def make_queries(
    fold: Fold, training: Ratings, liked: float, groups: Ints, max_users: int, seed: int
) -> list[Queries]:
    """Return one query for each of up to `max_users` users: their whole holdout set."""
    assert fold.holdout_set is not None
    relevant = select_relevant_rows(fold.holdout_set, liked).rows
    users = np.flatnonzero((relevant.counts > 0) & (training.rows.counts > 0)).astype(np.int32)
    users = np.sort(create_generator(seed, "sample", fold.name).permutation(users)[:max_users])
    return [_build_queries(training, users, relevant, groups)]


def make_next_step_queries(fold: Fold, liked: float, groups: Ints) -> Iterator[Queries]:
    """Yield a query for each held-out step, whose history includes the earlier held-out steps."""
    log, is_held = fold.data.event_log, fold.holdout_mask
    assert log is not None and is_held is not None
    users = np.unique(log.user[is_held])
    data, held_counts = fold.data.select_users(users), _count_held_steps(log, is_held)
    assert data.event_log is not None
    steps_after_cut = held_counts[users][data.event_log.user] - 1
    steps_after_cut -= data.event_log.later_step_counts
    for cut in range(held_counts.max(initial=0)):
        is_active: Mask = (held_counts[users] > cut)[data.event_log.user]
        relevant = select_relevant_rows(data.take_events(steps_after_cut == cut), liked).rows
        histories = data.take_events(is_active & (steps_after_cut < cut))
        rows = np.flatnonzero(relevant.counts).astype(np.int32)
        queries = _build_queries(histories, rows, relevant, groups[users])
        yield replace(queries, histories=histories) if cut else replace(queries, users=users[rows])


def make_mid_period_queries(
    fold: Fold, liked: float, groups: Ints, max_users: int, seed: int
) -> Queries:
    """Return queries whose histories end at a random step inside the holdout period.

    They show the reranker users who are active right now, and new users. Test users have none.
    """
    log, is_held = fold.data.event_log, fold.holdout_mask
    assert log is not None and is_held is not None and fold.masks_events
    generator = create_generator(seed, "mid-period", fold.name)
    held_counts = _count_held_steps(log, is_held)
    users = np.flatnonzero((held_counts > 1) & (groups == TUNING_GROUP)).astype(np.int32)
    users = np.sort(generator.permutation(users)[:max_users])
    data = fold.data.select_users(users)
    assert data.event_log is not None
    # Log-uniform, since the histories of live users are mostly short.
    seen_counts = (held_counts[users] ** generator.random(len(users))).astype(np.int32)
    first_target = (held_counts[users] - seen_counts - 1)[data.event_log.user]
    steps_after_cut = first_target - data.event_log.later_step_counts
    histories = data.take_events(steps_after_cut < 0)
    targets = data.take_events((steps_after_cut >= 0) & (steps_after_cut < _MID_PERIOD_STEPS))
    relevant = select_relevant_rows(targets, liked).rows
    rows = np.flatnonzero(relevant.counts).astype(np.int32)
    return replace(_build_queries(histories, rows, relevant, groups[users]), histories=histories)


def _count_held_steps(log: EventLog, is_held: Mask) -> Ints:
    """Return how many of each user's last steps are held out."""
    counts = np.zeros(len(log.counts), np.int32)
    np.maximum.at(counts, log.user[is_held], log.later_step_counts[is_held] + 1)
    return counts


def _build_queries(histories: Ratings, users: Ints, relevant: CSRPattern, groups: Ints) -> Queries:
    relevant = relevant.select_rows(users)[0]
    unseen = relevant.subtract_pattern(histories.known.select_rows(users)[0])
    return Queries(None, users, relevant, unseen, groups[users])
