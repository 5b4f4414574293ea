"""The content model's kernels, against their plain NumPy forms."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy.sparse import csr_array

from cuvee.compute.simd import pad_matrix
from cuvee.data.attributes import SideFeatures
from cuvee.data.content_tokens import encode_words
from cuvee.models.base import TrainingContext
from cuvee.models.content.model import ContentRidge
from cuvee.models.content.neighbours import regress_on_neighbours
from cuvee.models.content.user_graph import UserGraph
from cuvee.models.content.vectors import ContentVectors, build_item_vectors
from cuvee.models.sequential.base import get_event_log
from tests.synthetic import from_rows, make_ratings


def build_attributes(titles):
    return replace(SideFeatures.create_empty(len(titles)), titles=pl.Series(titles, dtype=str))


@pytest.mark.parametrize("dimension", [0, 6])
def test_weights_are_the_ridge_solution_on_the_nearest_warm_items(dimension):
    rng = np.random.default_rng(0)
    rows = rng.random((40, 30 + dimension)).astype(np.float32)
    rows[:, :30] *= rng.random((40, 30)) < 0.4
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    vectors = ContentVectors(csr_array(rows[:, :30]), pad_matrix(rows[:, 30:]))
    user_counts, cosines = np.arange(40) % 4, rows @ rows.T
    found = regress_on_neighbours(vectors, user_counts, np.arange(40, dtype=np.int32), 12, 1.0)
    for item, neighbours in enumerate(found.items):
        eligible = np.where((user_counts > 0) & (np.arange(40) != item), cosines[item], 0)
        np.testing.assert_array_equal(neighbours, np.argsort(-eligible)[:12])
        np.testing.assert_allclose(found.similarities[item], eligible[neighbours], atol=1e-5)
        system = cosines[np.ix_(neighbours, neighbours)] + np.eye(12)
        expected = np.linalg.solve(system, eligible[neighbours])
        np.testing.assert_allclose(found.weights[item], expected, atol=1e-3)


def test_expansion_is_a_three_step_walk_on_the_interaction_graph():
    data = make_ratings(users=40, items=30, density=0.2, times=False)
    matrix = data.rows.to_scipy(np.ones(len(data), np.float32))
    graph, users = UserGraph.from_interactions(matrix), np.arange(40, dtype=np.int32)
    offsets, items, values = graph.expand_histories(get_event_log(data), users)
    scaled = matrix.toarray() / np.sqrt(matrix.sum(axis=0))
    expected = scaled @ (matrix.toarray() / matrix.sum(axis=1)[:, None]).T @ scaled
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    actual = csr_array((values, items, offsets), (40, 30)).toarray()
    np.testing.assert_allclose(actual, expected, rtol=0.05)  # The range of the tie-break.


def test_a_token_weighs_more_if_its_items_share_users():
    titles = [f"{'ab'[item % 2]} {'xy'[item // 20]}" for item in range(40)]
    interactions = csr_array(np.arange(30)[:, None] % 2 == np.arange(40) % 2, dtype=np.float32)
    tokens = build_item_vectors(build_attributes(titles), interactions).tokens
    cosines = (tokens @ tokens.T).toarray()
    assert cosines[0, 0] == pytest.approx(1)
    assert cosines[0, 20] > 5 * cosines[0, 1]


def test_words_match_across_case_width_and_scripts():
    words = encode_words(
        pl.Series(["\uff34\uff25\uff21 Чашка (1999)", "tea-ЧАШКА", "绿茶", "茶壶", None])
    )
    shared_counts = (words @ words.T).toarray()
    assert shared_counts[[0, 0, 2, 0, 4], [0, 1, 3, 2, 4]].tolist() == [2, 2, 1, 0, 0]


def test_views_score_the_last_item_and_cold_items_alone():
    titles = ["red kettle", "blue kettle", "long rope", "short rope", "new rope"]
    data = from_rows([(0, 0, 1, 0), (0, 2, 1, 9), (1, 1, 1, 0), (1, 3, 1, 9), (2, 4, 1, 0)])
    data = replace(data.take(data.item < 4), item_attributes=build_attributes(titles))
    fitted = ContentRidge(views=(0.0,)).train(data, TrainingContext())
    cold, last = (view.to_dense()[0] for view in fitted.score_views(np.zeros(1, np.int32), 5, 0))
    assert np.flatnonzero(cold).tolist() == [4]
    assert np.flatnonzero(last).tolist() == [3, 4]


@pytest.mark.parametrize("titles", [[None] * 3, ["", "", "!"], ["a", "b", "c"]])
def test_titles_without_shared_tokens_score_zero(titles):
    data = replace(from_rows([(0, 0, 1), (1, 2, 1)]), item_attributes=build_attributes(titles))
    fitted = ContentRidge().train(data, TrainingContext())
    assert not fitted.score_items(np.arange(2, dtype=np.int32), 3, 0).any()
