"""Scores of given pairs."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import cuvee
from cuvee.models import ImplicitALS, Popularity
from cuvee.ranking import Lists
from cuvee.ranking.reranker import Reranker


@pytest.fixture(scope="module")
def events():
    rng = np.random.default_rng(0)
    affinity = rng.normal(size=(400, 3)) @ rng.normal(size=(3, 60)) + rng.normal(0, 2, 60)
    user, item = np.nonzero(affinity + rng.gumbel(size=affinity.shape) > 3)
    return pl.DataFrame({"user": user, "item": item})


@pytest.fixture(scope="module")
def blend(events):
    """A blend with a random reranker, which a fit would not select on every data set."""
    members = [ImplicitALS(factors=3), Popularity()]
    model = cuvee.fit(events, cuvee.Recipe(members, lists=Lists(shortlist=10, folds=0)))
    weights = np.random.default_rng(0).normal(size=model.ranker.scorer.count_features(False))
    reranker = Reranker(weights.astype(np.float32))
    ranker = replace(model.ranker, unseen_reranker=reranker, repeat_reranker=reranker)
    return replace(model, ranker=ranker)


@pytest.mark.parametrize("repeats", [False, True])
def test_scores_equal_those_of_recommend_within_and_beyond_the_candidates(blend, repeats):
    expected = blend.recommend([0, 5, 10**6], k=40, repeats=repeats)
    expected = pl.concat([expected, expected.head(3)]).sample(fraction=1, shuffle=True, seed=0)
    scores = blend.score(expected.select("user", "item"), repeats=repeats)
    np.testing.assert_allclose(scores, expected["score"], rtol=1e-4, atol=1e-4)


def test_history_is_folded_in(blend):
    expected = blend.recommend(history=[1, 2, 3], k=20)
    pairs = [("new", item) for item in expected["item"]]
    np.testing.assert_allclose(blend.score(pairs, history=[1, 2, 3]), expected["score"], atol=1e-4)


def test_seen_items_get_a_score_and_unknown_items_nan(blend, events):
    assert np.isfinite(blend.score(events)).all()
    assert np.isnan(blend.score([(0, 1), (0, 999)])).tolist() == [False, True]
    assert blend.score([]).shape == (0,)


def test_predict_command_scores_pairs_with_an_implicit_model(events, cuvee_command, tmp_path):
    model = ImplicitALS(factors=3).fit(events)
    model.save(model_path := tmp_path / "model.cuvee")
    (pairs_path := tmp_path / "pairs.csv").write_text("user,item\n0,1\n0,999\n")
    status, output, _ = cuvee_command("predict", model_path, pairs_path, "--json")
    assert status == 0 and json.loads(output) == {"scores": [model.score([(0, 1)]).item(), None]}
    assert cuvee_command("predict", model_path, pairs_path)[1].startswith("user,item,score\n")
    status, _, errors = cuvee_command("predict", model_path, pairs_path, "--interval", 0.8)
    assert status == 2 and "predicts no ratings" in errors
