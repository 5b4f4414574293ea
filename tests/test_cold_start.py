"""New items and new users, from their attribute tables to lists, carts and ratings."""

import numpy as np
import polars as pl
import pytest

import cuvee
from cuvee import progress
from cuvee.data.fold import Fold
from cuvee.errors import CuveeError
from cuvee.models import EASE, BayesianMF, ContentRidge, Popularity
from cuvee.ranking.cold_start import hide_item_events
from tests.synthetic import make_ratings

TOPICS = ["teapot", "bicycle", "guitar", "lantern"]
USER_COUNT, ITEM_COUNT = 400, 200
NEW_IDS = [1000, 1001, 1002, 1003]
"""The topic of an item or a user is their id modulo 4."""

COLUMNS = {
    "title": lambda item: f"{TOPICS[item % 4]} number{item}",
    "name": lambda item: ["绿茶茶壶", "山地自行车", "民谣吉他", "纸灯笼"][item % 4] + str(item),
    "summary": lambda item: f"one more {TOPICS[item % 4]}x{item} of series s{item}",
    "category": lambda item: TOPICS[item % 4],
    "tags": lambda item: [TOPICS[item % 4], f"tag{item % 3}"],
    "price": lambda item: 10.0 ** (item % 4) + item / 2000,
    "embedding": lambda item: list(np.eye(4)[item % 4] + np.random.default_rng(item).random(4) / 4),
}


def build_items(ids, column):
    return pl.DataFrame({"item": list(ids), column: [COLUMNS[column](item) for item in ids]})


def build_users(ids):
    return pl.DataFrame({"user": list(ids), "club": [TOPICS[user % 4] for user in ids]})


def build_pairs():
    pairs = pl.select(user=pl.int_range(USER_COUNT))
    pairs = pairs.join(pl.select(item=pl.int_range(ITEM_COUNT)), how="cross")
    is_match = pl.col("user") % 4 == pl.col("item") % 4
    return pairs.with_columns(is_match=is_match, draw=np.random.default_rng(0).random(len(pairs)))


EVENTS = build_pairs().filter(pl.col("draw") < 0.003 + 0.2 * pl.col("is_match"))[["user", "item"]]


def compute_topic_share(lists, column="user"):
    return (lists[column] % 4 == lists["item"] % 4).mean()


@pytest.fixture(scope="module")
def blend():
    model = cuvee.fit(EVENTS, items=build_items(range(ITEM_COUNT), "title"))
    return model.update(items=build_items(NEW_IDS, "title"))


@pytest.mark.parametrize("column", COLUMNS)
def test_each_kind_of_attribute_matches_a_new_item_to_its_users(column):
    model = ContentRidge().fit(cuvee.read(EVENTS, items=build_items(range(ITEM_COUNT), column)))
    model = model.update(items=build_items(NEW_IDS, column))
    assert compute_topic_share(model.recommend(k=1, only=NEW_IDS)) > 0.95


@pytest.mark.parametrize("column", ["title", "name", "category", "tags", "embedding"])
def test_a_new_item_has_similar_items(column):
    model = Popularity().fit(cuvee.read(EVENTS, items=build_items(range(ITEM_COUNT), column)))
    similar = model.update(items=build_items(NEW_IDS, column)).similar(NEW_IDS[1], k=5)
    assert (similar["item"] % 4).to_list() == [1] * 5


def test_the_default_blend_orders_new_items(blend):
    assert compute_topic_share(blend.recommend(k=1, only=NEW_IDS)) > 0.95


def test_new_items_compete_in_ordinary_lists(blend):
    # A user has about 40 unseen items of their topic, and 150 of the others.
    new_rows = blend.recommend(k=45).filter(pl.col("item").is_in(NEW_IDS))
    assert new_rows["user"].n_unique() > 0.8 * USER_COUNT
    assert compute_topic_share(new_rows) > 0.9


def test_a_cart_of_one_new_item_gets_its_topic(blend):
    assert (blend.recommend(history=[NEW_IDS[2]], k=5)["item"] % 4).to_list() == [2] * 5


def test_a_content_model_without_attributes_is_rejected():
    with pytest.raises(CuveeError, match="give --items"):
        ContentRidge().fit(EVENTS)


def test_an_update_reports_new_items_that_no_model_can_rank(monkeypatch):
    model, messages = EASE().fit(EVENTS), []
    monkeypatch.setattr(progress, "log_message", messages.append)
    model.update(items=build_items(NEW_IDS, "title"))
    assert any("cannot rank 4 new items" in message for message in messages)


def test_hidden_items_lose_their_training_events_and_keep_their_holdout_events():
    data = make_ratings(items=200)
    mask = np.random.default_rng(0).random(len(data)) < 0.1
    fold = hide_item_events(Fold(data, "fold", mask, mask), seed=0)
    counts, old_counts = (
        each.rows.column_counts for each in (fold.get_training_set(), data.take(~mask))
    )
    assert np.count_nonzero(counts == 0) == 9
    np.testing.assert_array_equal(counts[counts > 0], old_counts[counts > 0])
    np.testing.assert_array_equal(fold.holdout_set.item, data.item[mask])


def test_a_fold_with_enough_new_items_is_unchanged():
    data = make_ratings()
    fold = Fold(data, "fold", data.item < 8, data.item < 8)
    assert hide_item_events(fold, seed=0) is fold


@pytest.mark.parametrize("is_update", [False, True])
def test_a_new_user_gets_the_items_of_their_segment(is_update, tmp_path):
    users = build_users([*range(USER_COUNT), *([] if is_update else NEW_IDS)])
    model = cuvee.fit(EVENTS, "fast", users=users)
    model = model.update(users=build_users(NEW_IDS)) if is_update else model
    model.save(tmp_path / "model")
    model = cuvee.load(tmp_path / "model")
    assert compute_topic_share(model.recommend(NEW_IDS, k=10)) == 1
    beside_others = model.recommend([NEW_IDS[0], 5000], k=10).filter(user=5000)
    assert beside_others["item"].equals(model.recommend([5000], k=10)["item"])


def test_a_user_table_does_not_bring_back_an_erased_user():
    users = build_users(range(USER_COUNT))
    model = Popularity().fit(cuvee.read(EVENTS, users=users)).update(remove_users=[7], users=users)
    for updated in (model, model.update(users=users)):
        assert len(updated.ratings.users) == USER_COUNT - 1
        assert 7 not in updated.ratings.users.external_ids


def test_rating_predictions_use_the_attributes_of_new_items_and_users():
    rating = 2.0 + 2 * pl.col("is_match") + (pl.col("draw") * 1000).cast(int) % 2
    ratings = build_pairs().filter(pl.col("draw") < 0.2).select("user", "item", rating=rating)
    items, users = build_items(range(ITEM_COUNT), "category"), build_users(range(USER_COUNT))
    model = BayesianMF(epochs=20).fit(cuvee.read(ratings, items=items, users=users))
    model = model.update(items=build_items(NEW_IDS, "category"), users=build_users(NEW_IDS))
    for role in ("user", "item"):
        pairs = ratings.with_columns(pl.col(role) % 4 + NEW_IDS[0])
        predictions = np.asarray(model.predict(pairs.drop("rating")))
        is_match = (pairs["rating"] > 3).to_numpy()
        means = predictions[is_match].mean(), predictions[~is_match].mean()
        np.testing.assert_allclose(means, [4.5, 2.5], atol=0.3)


def test_notes_say_how_each_column_was_parsed():
    ids = range(ITEM_COUNT)
    items = pl.concat([build_items(ids, name) for name in COLUMNS if name != "name"], how="align")
    items = items.with_columns(link=pl.format("https://shop.example/{}", "item"))
    assert (
        "'title' as title, 'summary' as text, 'category' as category, 'tags' as category, "
        "'price' as number, 'embedding' as embedding, and not 'link'"
    ) in " ".join(cuvee.read(EVENTS, items=items).notes)


def test_recbole_sequences_are_split_at_spaces():
    columns = {
        "movie_title:token_seq": ["A Film", "B Film"],
        "class:token_seq": ["Drama War", "War"],
    }
    items = pl.DataFrame({"item_id:token": [0, 1], **columns})
    attributes = cuvee.read(EVENTS, items=items).item_attributes
    assert attributes.titles[:2].to_list() == ["A Film", "B Film"]
    assert attributes.to_frame()["class:token_seq"][:2].to_list() == [["Drama", "War"], ["War"]]
