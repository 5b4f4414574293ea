"""Whole fits on data with an order."""

import numpy as np
import polars as pl
import pytest

import cuvee
from cuvee import CuveeError, Recipe
from cuvee.models import EASE, SVD, Popularity, Transitions
from cuvee.ranking import Lists
from cuvee.ranking.history_features import compute_history_features

ITEM_COUNT = 120


def make_walks(user_count=500, length=10, seed=0):
    """Users mostly step from item i to item i + 7."""
    random = np.random.default_rng(seed)
    shape = user_count, length
    steps = np.where(random.random(shape) < 0.7, 7, random.integers(0, ITEM_COUNT, shape))
    steps[:, 0] = random.integers(0, ITEM_COUNT, user_count)
    user, position = np.indices(shape).reshape(2, -1)
    item = steps.cumsum(axis=1).ravel() % ITEM_COUNT
    return pl.DataFrame({"user": user, "item": item, "position": position})


def get_top_item(model, **query):
    return model.recommend(k=1, **query)["item"][0]


@pytest.fixture(scope="module")
def walk_model():
    return cuvee.fit(make_walks())


def test_positions_select_the_next_holdout_and_sequence_models(walk_model):
    ndcg = dict(walk_model.table().select("model", "ndcg").iter_rows())
    assert walk_model.recipe.holdout == "next"
    assert ndcg["blend"] > 0.6 > 1.5 * ndcg["EASE"]
    assert walk_model.list_summary.candidate_recall > 0.7


def test_history_keeps_its_order_everywhere(walk_model, tmp_path):
    assert get_top_item(walk_model, history=[10, 50]) == 57
    assert get_top_item(walk_model, history=[50, 10]) == 17
    (tmp_path / "ranked.csv").write_text("item,position\n50,2\n10,1\n")
    (tmp_path / "plain.csv").write_text("item\n50\n10\n")
    assert get_top_item(walk_model, history=tmp_path / "ranked.csv") == 57
    assert get_top_item(walk_model, history=tmp_path / "plain.csv") == 17
    assert walk_model.explain(item=57, history=[10, 50])["item"][0] == 50
    updated = walk_model.update({"user": [900, 900], "item": [50, 10], "position": [2, 1]})
    assert get_top_item(updated, users=900) == 57


def test_stored_user_and_their_history_get_the_same_items(walk_model):
    walks = make_walks().filter(pl.col("user") < 50)
    stored, folded_in = walk_model.recommend(range(50), 1), walk_model.recommend(history=walks, k=1)
    assert stored["item"].to_list() == folded_in["item"].to_list()


def test_shuffled_histories_give_sequence_models_no_gain():
    walks = make_walks(1500).with_columns(pl.col("position").shuffle(seed=0))
    ndcg = dict(cuvee.fit(walks).table().select("model", "ndcg").iter_rows())
    assert ndcg["blend"] < 1.15 * ndcg["EASE"]


def test_model_fitted_by_date_responds_to_the_last_click():
    walks = make_walks(1500)
    start = pl.col("user") * 3000 + pl.col("position") // 5 * 3_000_000
    log = walks.select("user", "item", timestamp=1_600_000_000 + start + pl.col("position"))
    model = cuvee.fit(log)
    assert "latest period" in model.list_summary.notes[0]
    assert [get_top_item(model, history=items) for items in ([10, 50], [50, 10])] == [57, 17]


def test_guest_sessions_train_the_item_models():
    guests = make_walks().select(pl.lit(None, pl.Int64).alias("user"), "item", session="user")
    member = pl.DataFrame({"user": [1, 2], "item": [50, 10], "session": [-1, -2]})
    model = cuvee.fit(pl.concat([guests, member]), "fast", session_col="session")
    assert model.recommend(k=1).select("user", "item").rows() == [(1, 57), (2, 17)]
    updated = model.update({"user": [3], "item": [20], "session": [-3]})
    assert get_top_item(updated, users=3) == 27


def test_purchases_count_where_views_do_not():
    """Each user buys an item, views two random ones, and then buys the item's successor."""
    random = np.random.default_rng(0)
    items = random.integers(0, 60, (1500, 4))
    items[:, 3] = (items[:, 0] + 7) % 60
    events = np.tile(["buy", "view", "view", "buy"], (1500, 1))
    order = np.column_stack([np.argsort(random.random((1500, 3))), np.full(1500, 3)])
    columns = {"user": np.arange(6000) // 4, "position": np.argsort(order).ravel()}
    model = cuvee.fit(pl.DataFrame(columns | {"item": items.ravel(), "event": events.ravel()}))
    for types, expected in ((["buy", "view"], 17), (["view", "buy"], 37)):
        history = pl.DataFrame({"item": [10, 30], "event": types, "position": [0, 1]})
        assert get_top_item(model, history=history) == expected


def test_next_holdout_needs_an_order():
    with pytest.raises(CuveeError, match="needs times or positions"):
        cuvee.fit(make_walks().drop("position"), holdout="next")


def test_ratings_with_positions_rank_by_order():
    walks = make_walks().with_columns(rating=pl.col("user") % 2 + 4)
    model = cuvee.fit(walks, Recipe([SVD(factors=2)]))
    assert get_top_item(model, history={50: 5, 10: 5}) == 17


def test_retrieval_gives_the_lists_of_the_exact_scan():
    members = [Transitions(), EASE(), Popularity()]
    exact, retrieved = (
        cuvee.fit(
            make_walks(), Recipe(members, lists=Lists(shortlist=20, exact_scan=flag, trees=0))
        )
        for flag in (True, False)
    )
    assert (exact.recommend(k=1)["item"] == retrieved.recommend(k=1)["item"]).mean() > 0.97
    assert len(retrieved.recommend(0, 50, only=range(0, ITEM_COUNT, 2), repeats=True)) == 50


def test_history_features_by_hand():
    days = np.array([0, 4, 6, 6])
    table = {"user": [0] * 4, "item": [1, 1, 2, 3], "timestamp": 1_600_000_000 + days * 86_400}
    data = cuvee.read(table | {"event": ["view", "buy", "view", "view"]})
    candidates = np.array([[0, 2, -1]], np.int32)
    (features,) = compute_history_features(
        data.event_log, np.zeros(1, np.int32), candidates, ("view", "buy"), True, data.now, 3
    )
    query, log = [np.log(4), np.log(2), 0, 0.25, 0, 1, 0], np.log
    twice = [log(3), 1 / 3, 0.5, 0, 2 / 3, log(4), log(4 / 5), np.arcsinh(1)]
    last = [log(2), 1, 1, 1, 1 / 3, log(2), 0, np.arcsinh(1)]
    expected = [
        [*query, *twice, log(2), 1 / 4, log(2), 1 / 3],
        [*query, *last, log(2), 1, 0, 0],
        query + [0] * 12,
    ]
    np.testing.assert_allclose(features, expected, atol=1e-6)
