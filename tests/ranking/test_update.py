"""Adding to a model, and removing from it."""

from dataclasses import fields

import numpy as np
import polars as pl
import pytest

import cuvee
from cuvee import CuveeError
from cuvee.data.ratings import Ratings
from cuvee.models import EASE, SVD, ImplicitALS
from cuvee.stored import Stored
from tests import shop
from tests.synthetic import make_ratings


def save_and_load(model, tmp_path):
    model.save(tmp_path / "model")
    return cuvee.load(tmp_path / "model")


def to_frame(data):
    ids = {"user": data.users.decode(data.user), "item": data.items.decode(data.item)}
    times = data.time.astype(np.int64) + 1_577_836_800
    return pl.DataFrame({**ids, "rating": data.value, "timestamp": times})


def iterate_parts(value):
    yield value
    if isinstance(value, Stored):
        value = tuple(getattr(value, field.name) for field in fields(value))
    for inner in (
        value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else ()
    ):
        yield from iterate_parts(inner)


def test_a_saved_model_gives_the_same_recommendations(store, tmp_path):
    for repeats in (False, True):
        assert (
            save_and_load(store, tmp_path)
            .recommend(repeats=repeats)
            .equals(store.recommend(repeats=repeats))
        )


def test_updated_events_are_those_of_the_complete_log():
    log = shop.make_purchases().sort("timestamp")
    updated = EASE().fit(cuvee.read(log[:3000], kind="events")).update(log[3000:])
    refitted = EASE().fit(cuvee.read(log, kind="events"))
    np.testing.assert_array_equal(updated.ratings.value, refitted.ratings.value)
    np.testing.assert_array_equal(updated.ratings.events.time, refitted.ratings.events.time)
    assert updated.recommend().equals(refitted.recommend())


def test_overlapping_events_count_once():
    log = shop.make_purchases().sort("timestamp")
    first = EASE().fit(cuvee.read(log[:3000], kind="events"))
    updated = first.update(log[3000:])
    for repeated in (updated.update(log[3000:]), first.update(log[2500:])):
        np.testing.assert_array_equal(repeated.ratings.value, updated.ratings.value)
    # Of two equal rows the model has one, so the other is new.
    doubled = updated.update(pl.concat([log[-1:]] * 2))
    assert len(doubled.ratings.events.time) == len(updated.ratings.events.time) + 1


@pytest.mark.parametrize("rows", ["", ",41,1\n"], ids=["no sales", "only a guest"])
def test_an_empty_update_changes_no_rows(store, tmp_path, rows):
    (tmp_path / "night.csv").write_text("user,item,quantity\n" + rows)
    updated = store.update(tmp_path / "night.csv")
    np.testing.assert_array_equal(updated.ratings.value, store.ratings.value)
    assert updated.ratings.items.external_ids.equals(store.ratings.items.external_ids)


def test_items_alone_join_the_catalogue(films):
    updated = films.update(items=pl.DataFrame({"item": [999_999], "title": ["A New Film"]}))
    assert updated.recommend(7, only=["A New Film"])["item"].to_list() == [999_999]
    assert updated.similar("Alien")["title"].equals(films.similar("Alien")["title"])
    assert len(updated.ratings) == len(films.ratings)


def test_a_new_rating_replaces_the_old_one_and_the_old_model_stays():
    model = SVD().fit(make_ratings())
    user, item, before, _ = to_frame(model.ratings).filter(rating=1).row(0)
    updated = model.update(pl.DataFrame({"user": [user], "item": [item], "rating": [5]}))
    assert len(updated.ratings) == len(model.ratings)
    for candidate, expected in ((model, before), (updated, 5)):
        assert to_frame(candidate.ratings).filter(user=user, item=item)["rating"][0] == expected


@pytest.mark.parametrize("config", [None, EASE(), ImplicitALS(factors=16)])
def test_a_new_item_with_the_same_buyers_is_the_most_similar(store, config, tmp_path):
    model = config.fit(store.ratings) if config else store
    assert "twin" not in model.similar(45)["item"].cast(str)
    twin = shop.make_purchases().filter(item=45).with_columns(item=pl.lit("twin"))
    updated = model.update(twin)
    for candidate in (updated, save_and_load(updated, tmp_path)):
        assert candidate.similar(45)["item"][0] == "twin"
        assert "twin" in candidate.recommend(history=[45], k=3)["item"]


def test_new_users_and_titles(films, tmp_path):
    rows = pl.DataFrame({"user": [9000, 9000], "item": [260, 999_999], "rating": [5.0, 4.0]})
    titles = pl.DataFrame({"item": [999_999], "title": ["A New Film"]})
    updated = save_and_load(films.update(rows, items=titles), tmp_path)
    recommendations = updated.recommend(9000, only=[260, 999_999], repeats=True).sort("item")
    assert "popular" not in recommendations.columns
    assert recommendations["title"].to_list() == [
        "Star Wars: Episode IV - A New Hope",
        "A New Film",
    ]


@pytest.mark.parametrize("recipe", ["fast", "default"])
def test_a_removed_user_leaves_no_trace(recipe, tmp_path):
    table = to_frame(make_ratings(users=150)).with_columns(user=pl.format("person-{}-id", "user"))
    model = cuvee.fit(table, recipe)
    model.save(tmp_path / "model")
    assert b"person-17-id" in (tmp_path / "model").read_bytes()
    updated = save_and_load(model.update(remove_users="person-17-id", remove_items=[3]), tmp_path)
    assert b"person-17-id" not in (tmp_path / "model").read_bytes()
    remaining = table.filter(pl.col("user") != "person-17-id", pl.col("item") != 3)
    assert {len(part) for part in iterate_parts(updated) if isinstance(part, Ratings)} == {
        len(remaining)
    }
    sizes = {
        size
        for part in iterate_parts(updated)
        if isinstance(part, np.ndarray) and part.dtype != np.int64
        for size in part.shape
    }
    assert not sizes & {150, len(table)}
    assert updated.summary is None
    assert updated.recommend("person-17-id")["popular"].all()
    assert 3 not in updated.recommend(k=80)["item"]


def test_invalid_updates_are_rejected(films):
    with pytest.raises(CuveeError, match="would remove all"):
        films.update(remove_users=films.ratings.users.external_ids)
    with pytest.raises(CuveeError, match="scale"):
        films.update(pl.DataFrame({"user": [1, 2], "item": [1, 1], "rating": [80, 95]}))
