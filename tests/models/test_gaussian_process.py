from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from cuvee.data.ratings import DAY, Pairs
from cuvee.data.splits import random_rows
from cuvee.metrics.rating import rmse
from cuvee.models import BayesianMF, GaussianProcess
from cuvee.models.base import TrainingContext
from cuvee.models.gaussian_process import histories
from cuvee.models.gaussian_process.covariance import (
    NOISE_VARIANCE,
    TIME_SCALES,
    differentiate_predictions,
)
from tests.synthetic import make_ratings, split

TRAIN, TEST = split(make_ratings(users=60, items=50, density=0.5))
USER = 3
RATED, QUERIED = TRAIN.take(TRAIN.user == USER), TEST.take(TEST.user == USER)


@cache
def get_fitted():
    return GaussianProcess(factors=6, epochs=12).train(TRAIN, TrainingContext())


def compute_covariance(left, right, weights):
    factors, inverse_norms, embeddings, bias, popularity = (
        array.astype(np.float64) for array in get_fitted().item_features
    )
    i, j = left.item[:, None], right.item[None]
    product, cosine = (factors @ factors.T)[i, j], (embeddings @ embeddings.T)[i, j]
    by_rating, by_feedback = (
        (1 + product * inverse_norms[i] * inverse_norms[j]) / 2,
        (1 + cosine) / 2,
    )
    distance = 4 * (bias[i] - bias[j]) ** 2 + 0.3 * (popularity[i] - popularity[j]) ** 2
    similarities = [
        *(np.ones_like(product), product, cosine),
        *(by_rating**8, by_feedback**12, (by_rating * by_feedback) ** 4),
        *(1 / (1 + distance), popularity[i] * popularity[j]),
    ]
    seconds = np.abs(left.time[:, None].astype(np.float64) - right.time)
    decays = [np.exp(-seconds / scale) for scale in TIME_SCALES]
    return np.einsum("ab,aij,bij->ij", weights, similarities, decays)


def predict_residuals(rated, queries, weights):
    covariance = compute_covariance(rated, rated, weights) + NOISE_VARIANCE * np.eye(len(rated))
    coefficients = np.linalg.solve(covariance, get_fitted().subtract_prior_means(rated).value)
    return compute_covariance(queries, rated, weights) @ coefficients


def get_prior_means(rows):
    return rows.value - get_fitted().subtract_prior_means(rows).value


@pytest.mark.parametrize("shift", [0, 40, -3 * DAY, 900 * DAY])
def test_predictions_match_the_dense_formula(shift):
    queries = replace(QUERIED, time=QUERIED.time + np.int32(shift))
    expected = get_prior_means(queries) + predict_residuals(RATED, queries, get_fitted().weights)
    assert len(queries) > 1
    np.testing.assert_allclose(get_fitted().predict(queries.to_pairs()), expected, atol=1e-4)


def test_training_predictions_leave_their_own_rating_out():
    expected = get_prior_means(RATED) + [
        predict_residuals(RATED.take(~is_own), RATED.take(is_own), get_fitted().weights)[0]
        for is_own in np.eye(len(RATED), dtype=bool)
    ]
    actual = get_fitted().predict_training(TRAIN)[TRAIN.user == USER]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_jacobian_matches_finite_differences():
    fitted = get_fitted()
    sorted_histories, rows = histories.sort_histories(TRAIN)
    users, queries, _ = histories.group_queries(QUERIED.to_pairs(), TRAIN)
    predictions = np.zeros(len(QUERIED), np.float32)
    jacobian = np.zeros((len(QUERIED), fitted.weights.size), np.float32)
    state = fitted.item_features, fitted.weights, fitted.subtract_prior_means(TRAIN).value[rows]
    differentiate_predictions(0, 1, users, queries, sorted_histories, *state, predictions, jacobian)

    base = predict_residuals(RATED, QUERIED, fitted.weights)
    steps = 1e-7 * np.eye(fitted.weights.size).reshape(-1, *fitted.weights.shape)
    expected = [predict_residuals(RATED, QUERIED, fitted.weights + step) - base for step in steps]
    np.testing.assert_allclose(predictions, base, atol=1e-4)
    np.testing.assert_allclose(jacobian, np.transpose(expected) / 1e-7, atol=2e-3)


def test_only_the_latest_ratings_of_a_long_history_are_used(monkeypatch):
    fitted = get_fitted()
    monkeypatch.setattr(histories, "MAX_HISTORY_LENGTH", 5)
    is_latest = np.argsort(np.argsort(RATED.time, kind="stable")) >= len(RATED) - 5
    residuals = predict_residuals(RATED.take(is_latest), QUERIED, fitted.weights)
    actual = replace(fitted).solve_users().predict(QUERIED.to_pairs())
    np.testing.assert_allclose(actual, get_prior_means(QUERIED) + residuals, atol=1e-4)


def test_unknown_item_gets_the_users_deviation_from_the_prior():
    generous = TRAIN.replace_values(TRAIN.value + 2 * (TRAIN.user == USER).astype(np.float32))
    pair = Pairs(*np.array([[USER], [-1], [TRAIN.now]], np.int32))
    change = get_fitted().for_users(generous).predict(pair) - get_fitted().predict(pair)
    assert 0.5 < change[0] < 2


def test_fitted_weights_beat_the_factor_model_on_movielens_and_refit_identically(movielens):
    test_mask = random_rows(movielens, 0.2)
    train, (validation, test) = movielens.take(~test_mask), split(movielens.take(test_mask))
    model, context = GaussianProcess(epochs=40), TrainingContext(0, validation)
    predictions = model.train(train, context).predict(test.to_pairs())
    factor_model = BayesianMF(epochs=40).train(train, TrainingContext())
    factor_rmse = rmse(factor_model.predict(test.to_pairs()), test.value)
    assert rmse(predictions, test.value) < 0.998 * factor_rmse
    refit = model.replace(**context.settled).train(train, TrainingContext())
    np.testing.assert_array_equal(refit.predict(test.to_pairs()), predictions)
