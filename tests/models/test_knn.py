import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import rankdata

from cuvee.data.assemble import assemble_ratings
from cuvee.data.ids import IdMap
from cuvee.data.ratings import DAY, Pairs
from cuvee.metrics.rating import rmse
from cuvee.models import FactoredUserKNN, GlobalEffects, ItemKNN, UserKNN
from cuvee.models.base import DatasetDelta, TrainingContext
from cuvee.models.neighbours.correlations import CORRELATION_SCALE, WINDOW_RADIUS, NeighbourSearch
from cuvee.models.neighbours.factored_knn import NeighbourObjective
from tests.synthetic import from_rows, make_ratings, split

DATA = make_ratings(users=80, items=25)


def to_dense(data, values):
    table = np.full(data.shape, np.nan)
    table[data.user, data.item] = values
    return table


def to_correlation_matrix(lists):
    matrix = np.zeros((len(lists.offsets) - 1, lists.column_count))
    row = np.repeat(np.arange(len(matrix)), np.diff(lists.offsets))
    matrix[row, lists.indices] = lists.correlation / CORRELATION_SCALE
    return matrix


def compute_reference_correlation(name, a, b):
    common_mask = ~np.isnan(a + b)
    if name == "set":
        return common_mask.sum() / max(1, min(np.isfinite(a).sum(), np.isfinite(b).sum()))
    if name == "spearman":
        a, b = (rankdata(column, nan_policy="omit") for column in (a, b))
    a, b = a[common_mask], b[common_mask]
    if name == "mse":
        return 1 / (1 + np.mean((a - b) ** 2)) if common_mask.any() else 0
    return np.corrcoef(a, b)[0, 1] if common_mask.sum() > 2 and a.std() and b.std() else 0


@pytest.mark.parametrize("name", ["pearson", "spearman", "set", "mse"])
@pytest.mark.parametrize("data", [DATA, make_ratings(users=60, items=70, density=0.06)])
def test_correlations_match_the_numpy_reference(name, data):
    value = data.value - np.float32(3)
    columns = to_dense(data, value).T
    expected = np.array(
        [[compute_reference_correlation(name, a, b) for b in columns] for a in columns]
    )
    common_counts = np.isfinite(columns).astype(int) @ np.isfinite(columns).T
    expected = np.maximum(np.nan_to_num(expected) * common_counts / (common_counts + 5), 0)
    np.fill_diagonal(expected, 0)
    neighbours = NeighbourSearch(data.rows, value, name, 5, 100).find_neighbours()
    np.testing.assert_allclose(to_correlation_matrix(neighbours), expected, atol=1e-4)
    truncated = (
        NeighbourSearch(data.rows, value, name, 5, 3).find_neighbours().select_rows(np.int32([4]))
    )
    top = np.sort(expected[4])[::-1][:3]
    np.testing.assert_allclose(
        truncated.correlation / CORRELATION_SCALE, top[top > 1e-4], atol=1e-4
    )


def test_long_history_pairs_only_ratings_within_the_window():
    data = from_rows((0, item, 1) for item in range(3 * WINDOW_RADIUS))
    lists = NeighbourSearch(data.rows, data.value, "set", 0, 5000).find_neighbours()
    lengths = np.diff(lists.offsets)
    assert (lengths[0], lengths[WINDOW_RADIUS + 9]) == (WINDOW_RADIUS, 2 * WINDOW_RADIUS)


@pytest.mark.parametrize("name", ["pearson", "spearman", "set"])
@pytest.mark.parametrize("max_pairs_per_rating", [3, 1000])
def test_pair_limit_keeps_the_exact_correlations_with_the_most_rated_items(
    name, max_pairs_per_rating
):
    exact = NeighbourSearch(DATA.rows, DATA.value, name, 5, 100)
    limited = replace(exact, max_pairs_per_rating=max_pairs_per_rating)
    order = np.argsort(-DATA.rows.column_counts, kind="stable")
    pair_counts = np.bincount(DATA.item, DATA.rows.counts[DATA.user])[order]
    excluded = order[pair_counts.cumsum() > max_pairs_per_rating * len(DATA)]
    assert 0 < len(excluded) < len(order) or max_pairs_per_rating == 1000
    by_item = DATA.transposed()
    for find in (
        lambda search: search.find_neighbours(),
        lambda search: search.find_neighbours_of_new_items(by_item.rows, by_item.value),
    ):
        expected = to_correlation_matrix(find(exact))
        expected[:, excluded] = 0
        np.testing.assert_array_equal(to_correlation_matrix(find(limited)), expected)


@pytest.mark.parametrize("model_class", [ItemKNN, UserKNN])
def test_prediction_is_the_damped_mean_over_the_nearest_rated_neighbours(model_class):
    train, test = split(DATA)
    fitted = model_class(neighbours=4, shrinkage=5, damping=0.1, decay_days=50).train(
        train, TrainingContext()
    )
    residual = to_dense(train, train.value - fitted.baseline.predict(train.to_pairs()))
    times, pairs = to_dense(train, train.time), test.to_pairs()
    expected, correlations = (
        fitted.baseline.predict(pairs),
        to_correlation_matrix(fitted.neighbours),
    )
    if model_class is UserKNN:
        residual, times, pairs = residual.T, times.T, pairs.transposed()
    for n, (row, target) in enumerate(zip(pairs.user, pairs.item, strict=True)):
        rated = np.flatnonzero(np.isfinite(residual[row]))
        nearest = rated[np.argsort(-correlations[target, rated], kind="stable")[:4]]
        decay = np.exp(-abs(times[row, nearest] - pairs.time[n]) / (50 * DAY))
        weight = (correlations[target, nearest] * decay) ** 2
        expected[n] += weight @ residual[row, nearest] / (weight.sum() + 0.1)
    np.testing.assert_allclose(fitted.predict(test.to_pairs()), expected, atol=1e-4)


@pytest.mark.parametrize("model", [ItemKNN(shrinkage=5), UserKNN(shrinkage=5)])
def test_predict_training_does_not_leak_the_target(model):
    data = make_ratings()
    data = data.replace_values(np.random.default_rng(0).normal(size=len(data)).astype(np.float32))
    fitted = model.train(data, TrainingContext())
    assert np.corrcoef(fitted.predict(data.to_pairs()), data.value)[0, 1] > 0.2
    assert np.corrcoef(fitted.predict_training(data), data.value)[0, 1] < 0.04


def test_selected_damping_is_higher_for_noise_than_for_signal():
    data = make_ratings()
    noise = np.random.default_rng(0).normal(size=len(data)).astype(np.float32)
    dampings = []
    for train, validation_set in (split(data), split(data.replace_values(noise))):
        run = TrainingContext(probe=validation_set)
        selected = ItemKNN().train(train, run).predict(validation_set.to_pairs())
        refitted = (
            ItemKNN(**run.settled)
            .train(train, TrainingContext())
            .predict(validation_set.to_pairs())
        )
        np.testing.assert_array_equal(selected, refitted)
        dampings.append(run.settled["damping"])
    assert dampings[1] > 10 * dampings[0]


def test_update_keeps_the_neighbours_of_the_remaining_items():
    fitted = ItemKNN().train(DATA, TrainingContext())
    remaining = DATA.take(DATA.item > 0)
    remaining = from_rows(zip(remaining.user, remaining.item - 1, remaining.value, strict=True))
    users, items = np.arange(80, dtype=np.int32), np.arange(1, 25, dtype=np.int32)
    updated = ItemKNN().update(
        fitted, remaining, DatasetDelta(users, items, users, items[:0]), TrainingContext()
    )
    expected = to_correlation_matrix(fitted.neighbours)[1:, 1:]
    np.testing.assert_array_equal(to_correlation_matrix(updated.neighbours), expected)


@pytest.mark.parametrize(
    ("model", "user_count", "item_count", "ratings_per_user"),
    [(UserKNN(), 200_000, 5000, 2), (ItemKNN(), 30_000, 300_000, 20)],
)
def test_memory_is_not_quadratic(model, user_count, item_count, ratings_per_user):
    rng = np.random.default_rng(0)
    user = np.repeat(np.arange(user_count, dtype=np.int32), ratings_per_user)
    pairs = Pairs(user, rng.integers(0, item_count, len(user), dtype=np.int32))
    value = rng.integers(1, 6, len(user)).astype(np.float32)
    data = assemble_ratings(
        IdMap.from_count(user_count), IdMap.from_count(item_count), pairs, value, "ratings"
    )
    model.train(DATA, TrainingContext())  # Excludes compilation from the measurement.
    tracemalloc.start()
    fitted = model.train(data, TrainingContext())
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2**30
    assert np.isfinite(fitted.predict(pairs.take(slice(1000)))).all()


def test_factored_knn_gradient_matches_finite_differences():
    objective = NeighbourObjective(DATA, GlobalEffects(effects=2).train(DATA, TrainingContext()))
    weights, direction = np.random.default_rng(0).normal(0, 0.3, (2, 160, 8))
    residual, counts = to_dense(DATA, objective.residual), DATA.rows.column_counts
    scaled_residual = np.nan_to_num(residual) / np.sqrt(counts)

    def compute_loss(point):
        user_weights = point[:80] @ point[80:].T
        np.fill_diagonal(user_weights, 0)
        aggregate_norms = ((scaled_residual.T @ point[80:]) ** 2).sum(axis=1)
        return (
            np.nansum((residual - user_weights @ scaled_residual) ** 2)
            + 0.1 * counts @ aggregate_norms
        )

    derivative = (
        compute_loss(weights + 1e-5 * direction) - compute_loss(weights - 1e-5 * direction)
    ) / 2e-5
    _, negative_gradient = objective.compute_negative_gradient(
        *np.split(weights.astype(np.float32), 2), 0.1
    )
    assert -2 * (negative_gradient * direction).sum() == pytest.approx(derivative, rel=1e-3)


def test_factored_knn_training_predictions_exclude_the_self_contribution():
    fitted = FactoredUserKNN(penalty=1).train(DATA, TrainingContext())
    user_weights = fitted.query_factors @ fitted.neighbour_factors.T
    np.fill_diagonal(user_weights, 0)
    scaled_residual = np.nan_to_num(
        to_dense(DATA, NeighbourObjective(DATA, fitted.baseline).scaled_residual)
    )
    expected = fitted.baseline.predict(DATA.to_pairs())
    expected += DATA.std * (user_weights @ scaled_residual)[DATA.user, DATA.item]
    np.testing.assert_allclose(fitted.predict_training(DATA), expected, atol=1e-4)


@pytest.mark.parametrize("model", [ItemKNN(), UserKNN(), FactoredUserKNN()])
def test_rmse_is_lower_than_the_baseline_on_movielens(model, movielens):
    train, test = split(movielens)
    model_rmse, baseline_rmse = (
        rmse(config.train(train, TrainingContext()).predict(test.to_pairs()), test.value)
        for config in (model, GlobalEffects(effects=2))
    )
    assert model_rmse < baseline_rmse - 0.005
