"""The implicit-feedback models against plain NumPy forms."""

import numpy as np
import pytest

from cuvee import CuveeError, read
from cuvee.data.ratings import DAY
from cuvee.models import (
    EASE,
    Autoencoder,
    EventKNN,
    GraphFilter,
    ImplicitALS,
    LowPassFilter,
    Popularity,
    Repeats,
    SampledSVD,
    SparseEASE,
)
from cuvee.models.base import DatasetDelta, TrainingContext
from cuvee.models.implicit import item_graph, local_regression, sparse_ease
from cuvee.models.implicit.autoencoder import compute_gradients
from cuvee.models.implicit.grid_search import Grid, search_grid
from cuvee.models.precision import round_weights
from cuvee.models.validation import NDCG, ValidationMetric
from cuvee.retrieval.filters import ItemFilter
from tests import shop
from tests.synthetic import from_rows

DATA = read(shop.make_purchases(120), kind="events")
X = DATA.rows.to_scipy().toarray().astype(np.float64)
USER_COUNTS, ITEM_COUNTS = X.sum(axis=1, keepdims=True), X.sum(axis=0)
PERSONALIZED_MODELS = [
    EASE(),
    SparseEASE(),
    EventKNN(),
    GraphFilter(coefficients=(1, 1)),
    LowPassFilter(factors=8),
    Autoencoder(hidden=16),
    ImplicitALS(factors=8),
    SampledSVD(factors=8, zeros=0.1),
]


def score_fitted(fitted, data=DATA):
    user_count, item_count = data.shape
    return fitted.score_items(np.arange(user_count, dtype=np.int32), item_count, data.now)


def train_and_score(model, data=DATA):
    return score_fitted(model.train(data, TrainingContext()), data)


def compute_ease_weights(matrix, penalty):
    inverse = np.linalg.inv(matrix.T @ matrix + penalty * np.eye(matrix.shape[1]))
    return np.eye(len(inverse)) - inverse / inverse.diagonal()


def weight_users(activity):
    """Return X with its squared rows scaled by n^-activity, and a mean square of 1."""
    weighted = X * USER_COUNTS ** (-activity / 2)
    return weighted * np.sqrt(X.sum() / np.sum(weighted**2))


def test_ease_matches_its_closed_form():
    expected = X @ compute_ease_weights(X, 7)
    np.testing.assert_allclose(train_and_score(EASE(penalty=7)), expected, atol=3e-4)


def test_large_ease_has_coarse_weights_and_stays_near_its_closed_form():
    matrix = np.random.default_rng(0).random((400, 260)) < np.geomspace(0.02, 0.3, 260)
    data = from_rows(((user, item, 1) for user, item in np.argwhere(matrix)), "events")
    fitted = round_weights(EASE(penalty=50).train(data, TrainingContext()))
    assert round_weights(fitted) is fitted
    assert np.abs(fitted.weights).mean() == pytest.approx(8, rel=0.1)
    expected = matrix @ compute_ease_weights(matrix.astype(np.float64), 50)
    assert np.linalg.norm(score_fitted(fitted, data) - expected) < 0.03 * np.linalg.norm(expected)


def test_normalized_ease_matches_its_closed_form():
    model = EASE(penalty=7, activity=1, penalty_exponent=0.5, damping=0.2)
    penalty = 7 * ITEM_COUNTS**0.5 / np.average(ITEM_COUNTS**0.5, weights=ITEM_COUNTS)
    expected = X @ compute_ease_weights(weight_users(1), penalty) / ITEM_COUNTS**0.2
    np.testing.assert_allclose(train_and_score(model), expected, atol=3e-4)


@pytest.mark.parametrize("max_items", [10, 30])
def test_ease_scores_only_the_head_items(max_items):
    head = np.sort(np.argsort(-ITEM_COUNTS, kind="stable")[:max_items])
    expected = np.zeros_like(X)
    expected[:, head] = X[:, head] @ compute_ease_weights(X[:, head], 7)
    actual = train_and_score(EASE(penalty=7, max_items=max_items))
    np.testing.assert_allclose(actual, expected, atol=3e-4)


def test_ease_learns_from_baskets_and_decays_the_history():
    baskets = shop.make_purchases(120).group_by("user", "timestamp").agg("item")["item"]
    matrix = np.array([np.isin(DATA.items.external_ids, basket) for basket in baskets], np.float64)
    last_times = np.maximum.reduceat(DATA.time, DATA.rows.offsets[:-1])
    decay = 0.5 ** ((last_times[DATA.user] - DATA.time) / (20 * DAY))
    expected = DATA.rows.to_scipy(decay).toarray() @ compute_ease_weights(matrix, 7)
    actual = train_and_score(EASE(penalty=7, baskets=True, half_life=20))
    np.testing.assert_allclose(actual, expected, atol=3e-4)


@pytest.mark.parametrize(
    ("kind", "values", "expected"),
    [("ratings", (1, 3, 5), (0.5, 0.75, 1)), ("events", (2, 2, 6), (1, 1, 2**0.5))],
)
def test_a_weighted_history_keeps_the_training_scale_in_fold_in(kind, values, expected):
    data = from_rows([(0, item, value) for item, value in enumerate(values)], kind)
    fitted = EventKNN(weighted=True).train(data, TrainingContext())
    np.testing.assert_allclose(fitted.history_weights, expected, rtol=1e-6)
    folded_in = fitted.for_users(data.take(data.item == 2))
    np.testing.assert_allclose(folded_in.history_weights, expected[2:], rtol=1e-6)


def test_sparse_ease_with_all_neighbours_is_ease():
    matrix = (np.random.default_rng(0).random((100, 20)) < 0.5).astype(np.float64)
    data = from_rows([(user, item, 1) for user, item in np.argwhere(matrix)], "events")
    expected = matrix @ compute_ease_weights(matrix, 2 * np.sqrt(matrix.sum(axis=0)))
    actual = train_and_score(SparseEASE(penalty=2, damping=0, activity=0), data)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("max_chunk_entry_count", [1 << 20, 500])
def test_sparse_ease_solves_each_items_regression(max_chunk_entry_count, monkeypatch):
    monkeypatch.setattr(local_regression, "_MAX_CHUNK_ENTRY_COUNT", max_chunk_entry_count)
    model = SparseEASE(neighbours=7, penalty=2, damping=0.1, activity=0.5)
    weights = get_graph_matrix(model.train(DATA, TrainingContext()))
    gram = weight_users(0.5).T @ weight_users(0.5)
    for item in range(len(gram)):
        sources = np.flatnonzero(weights[:, item])
        assert len(sources) == 7 and item not in sources
        system = gram[np.ix_(sources, sources)] + np.diag(2 * ITEM_COUNTS[sources] ** 0.5)
        expected = np.linalg.solve(system, gram[sources, item]) / ITEM_COUNTS[item] ** 0.1
        np.testing.assert_allclose(weights[sources, item], expected, atol=1e-5)


def get_graph_matrix(fitted):
    matrix = np.zeros((len(fitted.offsets) - 1,) * 2)
    matrix[np.arange(len(matrix)).repeat(np.diff(fitted.offsets)), fitted.targets] = fitted.weights
    return matrix


def test_sparse_ease_keeps_only_the_largest_weights_of_a_best_seller(monkeypatch):
    full = get_graph_matrix(SparseEASE(damping=0).train(DATA, TrainingContext()))
    monkeypatch.setattr(sparse_ease, "_MAX_OUT_DEGREE", 5)
    capped = get_graph_matrix(SparseEASE(damping=0).train(DATA, TrainingContext()))
    np.testing.assert_array_equal(np.sort(abs(capped))[:, -5:], np.sort(abs(full))[:, -5:])
    assert np.count_nonzero(capped, axis=1).max() == 5


def test_sparse_ease_sharpness_raises_the_weights_to_a_power():
    plain, sharp = (
        SparseEASE(penalty=0.1, sharpness=sharpness, damping=0).train(DATA, TrainingContext())
        for sharpness in (1, 2)
    )
    assert plain.weights.min() < 0
    np.testing.assert_allclose(sharp.weights, plain.weights * abs(plain.weights), rtol=1e-5)


def test_event_knn_matches_its_formula():
    model = EventKNN(neighbours=200, damping=0.3, activity=0.5, shrinkage=0)
    shared = X.T @ (X / np.sqrt(USER_COUNTS))
    degrees = shared.diagonal().copy()
    np.fill_diagonal(shared, 0)
    expected = X @ (shared / np.outer(degrees**0.7, degrees**0.3))
    np.testing.assert_allclose(train_and_score(model), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("coefficients", [(2,), (1, -0.5), (0.5, 0, 2)])
def test_graph_filter_matches_its_polynomial(coefficients):
    model = GraphFilter(neighbours=200, coefficients=coefficients, damping=0.2, activity=1)
    shared = weight_users(1).T @ weight_users(1)
    degrees = shared.diagonal() + 1
    np.fill_diagonal(shared, 0)
    graph = shared / np.outer(degrees**0.8, degrees**0.2) * degrees.sum() / shared.sum()
    expected = sum(
        coefficient * X @ np.linalg.matrix_power(graph, power)
        for power, coefficient in enumerate(coefficients, 1)
    )
    np.testing.assert_allclose(train_and_score(model), expected, rtol=1e-3, atol=1e-5)


def test_graph_filter_passes_only_the_frontier_to_the_next_hop(monkeypatch):
    monkeypatch.setattr(item_graph, "FRONTIER_SIZE", 3)
    fitted = GraphFilter(coefficients=(0, 1)).train(DATA, TrainingContext())
    graph = get_graph_matrix(fitted)
    first_hop = X @ graph
    first_hop[first_hop < np.sort(first_hop)[:, -3:-2]] = 0
    np.testing.assert_allclose(score_fitted(fitted), first_hop @ graph, atol=1e-5)


def test_low_pass_filter_matches_an_exact_svd():
    vectors = np.linalg.svd(X / np.sqrt(USER_COUNTS * ITEM_COUNTS))[2][: shop.AISLES]
    expected = X / ITEM_COUNTS**0.3 @ vectors.T @ vectors * ITEM_COUNTS**0.3
    actual = train_and_score(LowPassFilter(factors=shop.AISLES, damping=0.2))
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_low_pass_filter_beyond_the_rank_of_the_data_reproduces_it():
    actual = train_and_score(LowPassFilter(factors=200, damping=0), DATA.take(DATA.user < 10))
    np.testing.assert_allclose(actual[:10], X[:10], atol=1e-4)


def test_a_low_pass_update_embeds_new_items():
    model, (user_count, item_count) = LowPassFilter(factors=8), DATA.shape
    old = model.train(DATA.take(DATA.item != 5), TrainingContext())
    users, items = np.arange(user_count, dtype=np.int32), np.arange(item_count, dtype=np.int32)
    updated = model.update(old, DATA, DatasetDelta(users, items, users, items), TrainingContext())
    assert not score_fitted(old)[:, 5].any()
    assert np.corrcoef(score_fitted(updated)[:, 5], train_and_score(model)[:, 5])[0, 1] > 0.95


@pytest.mark.parametrize("model_class", [EASE, SparseEASE, EventKNN, GraphFilter, LowPassFilter])
def test_trend_raises_recently_popular_items(model_class):
    plain, trending = (train_and_score(model_class(trend=days)).sum(axis=0) for days in (None, 10))
    assert (trending / plain).argmax() == shop.NOVELTY


@pytest.mark.parametrize("counts", ["ignore", "linear", "log"])
def test_als_training_and_fold_in_solve_the_normal_equations(counts):
    model = ImplicitALS(factors=10, alpha=3, penalty=4, counts=counts)
    fitted = model.train(DATA, TrainingContext())
    relative = DATA.rows.to_scipy(DATA.value).toarray() / np.median(DATA.value)
    strength = {"ignore": X, "linear": relative, "log": np.log2(1 + relative)}[counts]
    q = fitted.item_factors[:, :10].astype(np.float64)
    user_factors = [
        np.linalg.solve(q.T * c @ q + 4 * np.eye(10), q.T @ (c * x))
        for x, c in zip(X, 1 + 3 * strength, strict=True)
    ]
    np.testing.assert_allclose(score_fitted(fitted), user_factors @ q.T, atol=0.02)
    np.testing.assert_allclose(score_fitted(fitted.for_users(DATA)), user_factors @ q.T, atol=1e-3)


@pytest.mark.parametrize("model", PERSONALIZED_MODELS, ids=repr)
def test_recovers_the_synthetic_clusters_in_training_and_fold_in(model):
    trained = model.train(DATA, TrainingContext())
    for fitted in (trained, trained.for_users(DATA)):
        unseen = np.where(X > 0, -np.inf, score_fitted(fitted))[:, : shop.NOVELTY]
        assert np.mean(unseen.argmax(axis=1) // shop.SHELF == np.arange(120) % shop.AISLES) > 0.95


@pytest.mark.parametrize("model", [*PERSONALIZED_MODELS, EASE(max_items=14)], ids=repr)
def test_retrieved_candidates_are_the_best_predictions(model):
    fitted, users = model.train(DATA, TrainingContext()), np.array([7, 0, 31], np.int32)
    scores = fitted.score_query(users, len(DATA.items), DATA.now)
    best = scores.retrieve_candidates(3, ItemFilter(3, None, DATA.rows.select_rows(users)[0]))
    dense = score_fitted(fitted)[users]
    expected = np.sort(np.where(X[users] > 0, -np.inf, dense))[:, :-4:-1]
    is_filled = best.items >= 0
    np.testing.assert_array_equal(is_filled, expected > 0)
    np.testing.assert_allclose(best.scores[is_filled], expected[is_filled], atol=1e-5)
    np.testing.assert_allclose(scores.compute_rms(), np.sqrt(np.mean(dense**2, axis=1)), rtol=1e-3)


@pytest.mark.parametrize("model", [SparseEASE(), GraphFilter(), LowPassFilter()], ids=repr)
def test_open_hyperparameters_are_chosen_on_the_validation_set(model):
    holdout_mask = np.random.default_rng(0).random(len(DATA)) < 0.2
    training, validation = DATA.take(~holdout_mask), DATA.take(holdout_mask)
    run = TrainingContext(probe=validation)
    tuned, untuned = model.train(training, run), model.train(training, TrainingContext())
    assert model.needs_probe and not model.replace(**run.settled).needs_probe
    losses = [NDCG().compute_loss(fitted, training, validation) for fitted in (tuned, untuned)]
    assert losses[0] < losses[1]


def test_grid_search_descends_in_both_directions_and_keeps_given_values():
    class Distance(ValidationMetric):
        def compute_loss(self, fitted, training, validation):
            return abs(fitted["penalty"] - 4) + abs(fitted["damping"] - 0.1)

    grids = {"penalty": Grid((1, 2, 3, 4, 5), 2), "damping": Grid((0, 0.1, 0.2, 0.3), 0.3)}
    for model, expected in (
        (SparseEASE(), {"penalty": 4, "damping": 0.1}),
        (SparseEASE(penalty=9), {"damping": 0.1}),
    ):
        run = TrainingContext(probe=DATA, metric=Distance())
        assert search_grid(model, grids, dict, DATA, run) == {"penalty": 9} | expected
        assert run.settled == expected


def test_autoencoder_gradients_match_finite_differences():
    rng, rows = np.random.default_rng(0), DATA.rows.select_rows(np.arange(6, dtype=np.int32))[0]
    input_mask = rng.random(len(rows)) < 0.5
    inputs, targets = rows.take(input_mask), rows.take(~input_mask)
    x, y = inputs.to_scipy().toarray(), targets.to_scipy().toarray()
    parameters = [rng.normal(size=(X.shape[1], *tail)) for tail in ((3,), (3,), ())]

    def compute_loss(encoder, decoder, bias):
        logits = np.tanh(x / np.sqrt(x.sum(axis=1, keepdims=True)) @ encoder) @ decoder.T + bias
        return -np.sum(y * (logits - np.log(np.sum(np.exp(logits) * (1 - x), 1, keepdims=True))))

    for index, gradient in enumerate(compute_gradients(inputs, targets, *parameters)):
        direction, shifted = rng.normal(size=parameters[index].shape), list(parameters)
        shifted[index] = parameters[index] + 1e-6 * direction
        slope = (compute_loss(*shifted) - compute_loss(*parameters)) / 1e-6
        assert gradient @ direction.ravel() == pytest.approx(slope, rel=1e-3)


def test_autoencoder_scores_are_a_distribution_over_the_unseen_items():
    scores = train_and_score(Autoencoder(hidden=8, epochs=2))
    np.testing.assert_allclose(scores.sum(axis=1), 1, rtol=1e-5)
    np.testing.assert_array_equal(scores > 0, X == 0)


def test_sampled_svd_reports_divergence():
    with pytest.raises(CuveeError, match=r"SampledSVD diverged.*learning_rate below 50"):
        SampledSVD(learning_rate=50).train(DATA, TrainingContext())


def test_popularity_and_repeats_count_and_decay():
    rows = [(0, 0, 9, 0), (0, 0, 1, 10 * DAY), (0, 1, 1, 0), (1, 1, 1, 20 * DAY)]
    data = from_rows(rows, "events")
    np.testing.assert_allclose(train_and_score(Popularity(), data)[0], [1, 2])
    np.testing.assert_allclose(train_and_score(Popularity(half_life=10), data)[0], [0.5, 1.25])
    np.testing.assert_allclose(train_and_score(Repeats(), data), [[2, 1], [0, 1]])
    np.testing.assert_allclose(train_and_score(Repeats(half_life=10), data), [[1.5, 0.5], [0, 1]])


@pytest.mark.parametrize(
    "model",
    [
        EASE(max_items=200),
        SparseEASE(neighbours=5),
        EventKNN(neighbours=5),
        GraphFilter(neighbours=5),
        ImplicitALS(factors=8, epochs=1),
    ],
    ids=repr,
)
def test_trains_on_a_catalogue_too_large_for_a_dense_matrix(model):
    pairs = [(n // 3, n, 1) for n in range(150_000)] + [(user, 0, 1) for user in range(1, 50)]
    fitted = model.train(from_rows(pairs, "events"), TrainingContext())
    assert fitted.score_items(np.zeros(1, np.int32), 150_000, 0)[0, 1] > 0
