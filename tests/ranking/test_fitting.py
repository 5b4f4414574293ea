"""What the reranker learns, and how recipes reach it."""

import numpy as np
import polars as pl
import pytest

import cuvee
from cuvee import CuveeError, Recipe
from cuvee.models import EASE, SVD, EventKNN, ImplicitALS, Popularity
from cuvee.ranking import Lists
from cuvee.ranking.reranker import Reranker
from cuvee.recipes.toml import from_toml
from tests import shop
from tests.synthetic import from_rows, make_ratings


def test_real_lists_beat_popularity_ease_and_the_predicted_rating(films, film_split):
    train, test = film_split
    result = films.evaluate(test)
    assert result["ndcg"] > 1.8 * result["popularity"]["ndcg"]
    assert result["ndcg"] > 1.04 * EASE(max_items=2000).fit(train).evaluate(test)["ndcg"]
    assert result["ndcg"] > 2 * films.evaluate(test, by="rating")["ndcg"]
    reported = films.list_summary.table().row(-1, named=True)
    assert (reported["model"], reported["ndcg"]) == (
        "blend",
        pytest.approx(result["ndcg"], rel=0.2),
    )


def test_the_latest_period_selects_trends(store):
    lists = store.recommend(k=3)
    non_buyer_count = 400 - shop.make_purchases().filter(item=shop.NOVELTY)["user"].n_unique()
    assert len(lists.filter(item=shop.NOVELTY)) > 0.8 * non_buyer_count
    assert store.predictor is None
    assert "latest period" in store.list_summary.notes[0]


def test_lists_with_repeats_start_with_the_staple(store):
    bought = shop.make_purchases().group_by("user").agg(pl.col("item").mode().first())
    assert len(store.recommend(k=1, repeats=True).join(bought, ["user", "item"])) > 380
    assert store.list_summary.table(repeats=True)["ndcg"][-1] > store.table()["ndcg"][-1]


def test_reranker_that_does_not_beat_the_best_base_model_is_not_used(monkeypatch):
    def train_reversed(examples, *_):
        return Reranker(-np.ones(examples.features.shape[-1], np.float32))

    monkeypatch.setattr("cuvee.ranking.strategies.train_reranker", train_reversed)
    data = cuvee.read(shop.make_purchases(), kind="events")
    model = cuvee.fit(data, Recipe([Popularity(), EASE()]), holdout="random")
    assert model.recommend().equals(EASE().fit(data).recommend())
    assert "EASE alone" in model.list_summary.notes[1]


def test_noise_claims_no_gain():
    user, item = np.nonzero(np.random.default_rng(0).random((1200, 150)) < 0.1)
    data = from_rows(zip(user, item, np.ones(len(user)), strict=True), "events")
    table = cuvee.fit(data).table()
    assert table["ndcg"][-1] < 1.25 * table["ndcg"][0]
    assert table["average_rank"][-1] == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("threads", [1, 4])
def test_the_recorded_recipe_gives_the_same_lists_on_any_threads(store, threads):
    recipe = from_toml(store.recipe_toml())
    assert recipe == store.recipe
    again = cuvee.fit(store.ratings, recipe, threads=threads)
    assert again.recommend(threads=threads).equals(store.recommend())


def test_a_recipe_of_ratings_records_its_lists(films):
    assert from_toml(films.recipe_toml()) == films.recipe
    assert "EASE" in films.recipe.lists.members


def test_work_directory_caches_ranking_models(store, tmp_path, monkeypatch):
    recipe = Recipe([EASE(), EventKNN()], lists=Lists(trees=0))
    first = cuvee.fit(store.ratings, recipe, workdir=tmp_path)
    monkeypatch.setattr(EASE, "train", lambda *_: pytest.fail("trained again"))
    assert cuvee.fit(store.ratings, recipe, workdir=tmp_path).recommend().equals(first.recommend())


@pytest.mark.parametrize("model", [SVD(), ImplicitALS(factors=8), EASE()])
def test_one_model_ranks_by_its_own_unclipped_score(model):
    data = make_ratings()
    alone = model.fit(data)
    members = alone.predictor.base_models if alone.predictor else alone.ranker.scorer.members
    (scores,) = members.score_items(np.arange(300, dtype=np.int32), 80, data.now)
    scores[data.user, data.item] = -np.inf
    assert alone.recommend(k=1)["item"].to_list() == scores.argmax(axis=1).tolist()
    assert (alone.predictor is None) != (alone.ranker is None)
    if alone.predictor:
        assert alone.recommend(k=1)["score"].max() > 5


@pytest.mark.parametrize("kind", ["ratings", "events"])
@pytest.mark.parametrize("time", [(), (7,)])
def test_tiny_data_gets_lists(kind, time):
    rows = [(0, 0, 4), (0, 1, 2), (1, 0, 5), (1, 1, 1), (1, 2, 3)]
    model = cuvee.fit(from_rows([row + time for row in rows], kind), "fast")
    assert model.recommend(k=3).select("user", "item", "rank").rows() == [(0, 2, 1)]


@pytest.mark.parametrize(
    ("events", "recipe", "message"),
    [
        (True, Recipe([SVD()]), "SVD predicts ratings, and the data holds events"),
        (True, Recipe(lists=Lists(by="rating")), "need a member that predicts ratings"),
        (False, Recipe([SVD()], lists=Lists([SVD()])), "need an implicit-feedback model"),
        (False, Recipe([SVD()], lists=EASE()), "set by Lists"),
    ],
)
def test_recipes_that_cannot_make_lists(store, events, recipe, message):
    with pytest.raises(CuveeError, match=message):
        cuvee.fit(store.ratings if events else make_ratings(), recipe)


def test_one_wrong_date_does_not_hide_the_trend():
    log = shop.make_purchases()
    log = pl.concat([log, log.head(1).with_columns(pl.col("timestamp") + 20 * 365 * 86_400)])
    lists = cuvee.fit(cuvee.read(log, kind="events"), "fast").recommend("nobody", 1)
    assert lists["item"].to_list() == [shop.NOVELTY]
    assert lists["score"][0] > 20


def test_more_folds_than_periods():
    log = shop.make_purchases().with_columns(pl.col("timestamp") // (100 * 86_400) * (100 * 86_400))
    model = cuvee.fit(cuvee.read(log, kind="events"), Recipe(lists=Lists(folds=10, trees=0)))
    assert model.table()["ndcg"][-1] > 2 * model.table()["ndcg"][0]


def test_fitted_recipe_has_the_hyperparameters_that_validation_selected():
    model = cuvee.fit(shop.make_purchases(), Recipe([EASE(damping=None), Popularity()]))
    selected = from_toml(model.recipe_toml()).members["EASE"]
    assert selected.damping is not None
    assert selected == model.ranker.scorer.members.graph.models[0]
