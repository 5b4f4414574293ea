"""The folds and queries that the reranker trains on."""

from dataclasses import replace

import numpy as np
import pytest

import cuvee
from cuvee.ranking.queries import TUNING_GROUP, make_mid_period_queries, make_next_step_queries
from cuvee.ranking.splits import make_ranking_folds, select_period
from tests import shop
from tests.synthetic import make_ratings


def list_row_items(pattern, row):
    return pattern.indices[pattern.offsets[row] : pattern.offsets[row + 1]].tolist()


def make_counting_log(user_count=40, length=20):
    """Each user has the items 0, 1, 2... in that order, one a day."""
    user, item = np.indices((user_count, length)).reshape(2, -1)
    return cuvee.read({"user": user, "item": item, "timestamp": 1_600_000_000 + 86_400 * item})


def test_periods_step_back_in_time_and_split_single_events():
    data = cuvee.read(shop.make_purchases(), kind="events")
    first, second = make_ranking_folds(data, "latest", 2, 0)
    for fold in (first, second):
        assert fold.get_training_set().time.max() < fold.holdout_set.events.time.min()
    training, holdout = first.get_training_set(), first.holdout_set
    assert second.holdout_set.time.max() < holdout.events.time.min()
    assert training.value.sum() + holdout.value.sum() == data.value.sum()
    assert 0 < len(holdout.rows.subtract_pattern(training.rows)) < len(holdout)


@pytest.mark.parametrize("holdout", ["random", "latest", "next"])
def test_folds_hold_out_different_unseen_rows(holdout):
    first, second = make_ranking_folds(make_ratings(), holdout, 2, 0)
    for fold, other in (
        (first, first.get_training_set()),
        (second, second.get_training_set()),
        (first, second.holdout_set),
    ):
        rows = fold.holdout_set.rows
        assert len(rows.subtract_pattern(other.rows)) == len(rows) > 0


def test_period_also_cuts_the_guests():
    data = make_counting_log()
    period = select_period(replace(data, guests=data), stop=data.time[5])
    assert period.guests.item.max() == period.item.max() == 4


def test_each_cut_point_has_exactly_the_earlier_events():
    (fold,) = make_ranking_folds(make_counting_log(), "next", 1, 0, max_queries=120)
    cuts = list(make_next_step_queries(fold, 0, np.zeros(40, np.int32)))
    assert len(cuts) == 3
    for target, queries in enumerate(cuts, 17):
        histories = queries.histories or fold.get_training_set()
        assert len(queries.users) == 40
        for row, user in enumerate(queries.users):
            assert list_row_items(histories.rows, user) == list(range(target))
            assert list_row_items(queries.relevant, row) == [target]


def test_mid_period_queries_follow_their_histories_and_spare_test_users():
    (fold,) = make_ranking_folds(make_counting_log(length=100), "latest", 1, 0)
    groups = np.where(np.arange(40) < 30, TUNING_GROUP, 0).astype(np.int32)
    queries = make_mid_period_queries(fold, 0, groups, 1000, 0)
    assert queries.histories.users.external_ids.to_list() == list(range(30))
    for row, user in enumerate(queries.users):
        length = len(list_row_items(queries.histories.rows, user))
        assert 90 < length < 100
        assert list_row_items(queries.relevant, row) == list(range(length, min(length + 5, 100)))
