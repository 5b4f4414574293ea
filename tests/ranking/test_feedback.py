"""Dislikes, histories without signal, and test rows that were trained on."""

import numpy as np
import polars as pl
import pytest

import cuvee
from cuvee.models import Popularity
from tests import shop
from tests.synthetic import make_ratings


@pytest.mark.parametrize(
    "items", [(260, 1196, 1210, 1198), (1, 588, 364, 595), (1214, 1200, 541, 924), (1, 2, 3, 5)]
)
@pytest.mark.parametrize("low_rating", [0.5, 2])
def test_low_ratings_count_against_similar_items(films, items, low_rating):
    liked, disliked = (
        set(films.recommend(history=dict.fromkeys(items, rating))["item"])
        for rating in (5, low_rating)
    )
    assert len(liked & disliked) <= 3


def test_negative_event_weights_count_against_similar_items(store):
    def count_from_aisle(history):
        return store.recommend(history=history, k=40)["item"].is_between(40, 59).sum()

    assert count_from_aisle({41: 1, 42: 1}) > 10
    assert count_from_aisle({41: -1, 42: -1}) == 0
    assert count_from_aisle({1: 1, 41: -1, 42: -1}) < count_from_aisle({1: 1})


@pytest.mark.parametrize("by", ["blend", "rating"])
def test_longer_top_k_extends_the_shorter(films, by):
    longest = films.recommend(7, 10_000, by=by)
    for k in (10, 150, 1000):
        assert films.recommend(7, k, by=by).equals(longest.head(k))
    assert longest["score"].is_sorted(descending=True)


def test_history_of_items_without_events_gets_popular_items():
    log = shop.make_purchases()
    items = pl.DataFrame({"item": [*range(shop.NOVELTY + 1), 999]})
    model = cuvee.fit(cuvee.read(log, kind="events", items=items), "fast")
    assert model.recommend(history=[999]).equals(model.recommend(history=[]))
    assert model.recommend(history=[999])["popular"].all()


@pytest.mark.parametrize("repeats", [False, True])
def test_evaluate_skips_the_events_that_were_trained_on(store, repeats):
    later = shop.make_purchases(seed=1).with_columns(pl.col("timestamp") + 1)
    clean = store.evaluate(later, repeats=repeats)
    leaked = store.evaluate(pl.concat([shop.make_purchases(), later]), repeats=repeats)
    assert (clean["overlap"], leaked["overlap"]) == (0, len(shop.make_purchases()))
    assert leaked["ndcg"] == clean["ndcg"]


def test_evaluate_skips_the_ratings_that_were_trained_on():
    data = make_ratings()
    is_training = np.arange(len(data)) % 4 > 0
    model = cuvee.models.SVD().fit(data.take(is_training))
    leaked = model.evaluate(data)
    assert leaked["overlap"] == is_training.sum()
    assert leaked["rmse"] == model.evaluate(data.take(~is_training))["rmse"]


def test_repeats_without_times_are_not_taken_for_overlap():
    model = Popularity().fit({"user": [0, 0, 1], "item": [0, 1, 2]})
    result = model.evaluate({"user": [0, 1], "item": [0, 1]}, repeats=True)
    assert (result["overlap"], result["users"]) == (0, 2)


def test_strongest_baseline_leads(store):
    assert store.list_summary.baseline.name == "trending"
    test = {"user": range(400), "item": [shop.NOVELTY] * 400}
    result = store.evaluate(test)
    assert result["trending"]["ndcg"] == 1 >= result["popularity"]["ndcg"]
