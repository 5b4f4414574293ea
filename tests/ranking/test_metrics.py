"""Top-K selection, and the ranking metrics."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from cuvee.compute.selection import select_top_k
from cuvee.metrics.ranking import RelevantItemRanks
from cuvee.models import Popularity
from tests.synthetic import from_rows

TIED_SCORES = arrays(
    np.float32,
    st.tuples(st.integers(1, 3), st.integers(1, 200)),
    elements=st.sampled_from([-np.inf, -1, 0, 0.5, 2, 3]),
)


@given(TIED_SCORES, st.integers(1, 250))
def test_top_k_is_a_stable_sort_of_finite_scores(scores, k):
    for row, items in zip(scores, select_top_k(scores, k).items, strict=True):
        expected = [n for n in np.argsort(-row, kind="stable")[:k] if row[n] > -np.inf]
        assert items.tolist() == expected + [-1] * (len(items) - len(expected))


def test_metrics_by_hand():
    scores = np.tile(np.arange(21, 0, -1, dtype=np.float32), (2, 1))
    relevant = from_rows([(0, 0, 1), (1, 2, 1), (1, 20, 1)]).rows
    metrics = RelevantItemRanks.from_scores(scores, relevant, 10).compute_metrics(10, 21)
    assert vars(metrics) == pytest.approx(
        {
            "ndcg": (1 + 0.5 / (1 + 1 / np.log2(3))) / 2,
            "precision": 0.1,
            "recall": 0.75,
            "hit_rate": 1,
            "average_rank": (0 + 0.1 + 1) / 3,
            "coverage": 10 / 21,
        }
    )


def test_evaluate_scores_the_lists_that_recommend_gives(films, film_split):
    test = film_split[1]
    rows = pl.DataFrame(
        {"user": test.users.decode(test.user), "item": test.items.decode(test.item)}
    )
    rows = rows.with_columns(rating=test.value)
    rows = pl.concat(
        [rows, rows.head(2).with_columns(user=-rows["user"][:2], rating=5.0)],
        how="vertical_relaxed",
    )
    rows = pl.concat([rows, rows.tail(1).with_columns(item=-1)], how="vertical_relaxed")
    relevant = dict(rows.filter(pl.col("rating") >= 4).group_by("user").agg("item").iter_rows())
    lists = films.recommend(list(relevant), 5).group_by("user").agg("item")
    hits = np.array([np.isin(items, relevant[user]) for user, items in lists.iter_rows()])
    sizes = np.array([len(relevant[user]) for user in lists["user"]])
    gains = 1 / np.log2(np.arange(5) + 2)
    result = films.evaluate(rows, k=5)
    assert result["users"] == len(relevant)
    assert result["ndcg"] == pytest.approx(
        np.mean(hits @ gains / gains.cumsum()[np.minimum(sizes, 5) - 1]), abs=1e-3
    )
    assert result["precision"] == pytest.approx(hits.mean(), abs=1e-3)
    assert result["recall"] == pytest.approx(np.mean(hits.sum(axis=1) / sizes), abs=1e-3)


def test_training_rows_are_not_scored():
    data = from_rows([(0, 0, 1), (1, 0, 1), (1, 1, 1)], "events")
    model = Popularity().fit(data)
    assert (model.evaluate(data)["users"], model.evaluate(data)["ndcg"]) == (0, None)
    assert model.evaluate(data, repeats=True)["overlap"] == 3
