"""The extensions of SVD: implicit factors, time terms and adaptive user factors."""

from dataclasses import replace

import numpy as np
import pytest

from cuvee.compute.simd import pad_matrix
from cuvee.data.ratings import DAY, Pairs
from cuvee.metrics.rating import rmse
from cuvee.models import AFM, AUF, SVD, SVDe, SVDpp, Term
from cuvee.models.base import DatasetDelta, TrainingContext
from cuvee.models.factorization.implicit_factors import ImplicitFactorTrainer
from cuvee.models.factorization.time_terms import TERMS, apply_time_terms
from cuvee.models.factorization.timeline import FREQUENCY_BIN_COUNT, Timeline
from tests.synthetic import from_rows, make_ratings, split

TRAIN, TEST = split(make_ratings())
EVERY_TERM = SVDe(factors=5, periods=3, **dict.fromkeys(TERMS, Term(learning_rate=0.01)))


def compute_rmse(fitted, rows):
    return rmse(fitted.predict(rows.to_pairs()), rows.value)


def normalize_rows(rows):
    return rows.to_scipy().toarray() / np.sqrt(np.maximum(rows.counts, 1))[:, None]


def test_sweeps_converge_to_the_weighted_ridge_solution():
    rng, data = np.random.default_rng(0), make_ratings(users=60, items=15)
    vectors, weight = (
        pad_matrix(rng.normal(size=(60, 11))),
        rng.uniform(1, 9, 60).astype(np.float32),
    )
    trainer, prior_means = (
        ImplicitFactorTrainer(data, [(data.rows, 4.0)], 11),
        np.zeros_like(vectors),
    )
    trainer.set_user_weights(weight)
    for _ in range(100):
        trainer.refit(vectors, prior_means, np.zeros(60, np.float32), 0.0)
    design = normalize_rows(data.rows)
    expected = np.linalg.solve(
        design.T * weight @ design + 4 * np.eye(15), design.T * weight @ vectors
    )
    np.testing.assert_allclose(trainer.get_factors(0), expected, atol=1e-4)
    np.testing.assert_allclose(prior_means, design @ expected, atol=1e-4)


def test_an_afm_user_is_the_sum_over_rated_and_hidden_items():
    data = replace(TRAIN, hidden=TEST.rows)
    fitted = AFM(factors=8).train(data, TrainingContext())
    sums = normalize_rows(data.known) @ fitted.user_prior.implicit_factors
    np.testing.assert_allclose(fitted.user_factors, sums, atol=1e-4)
    np.testing.assert_allclose(fitted.for_users(data).user_factors, sums, atol=1e-4)


@pytest.mark.parametrize("model_type", [SVDpp, AFM, SVDe])
def test_hidden_pairs_improve_users_without_ratings(model_type):
    rng = np.random.default_rng(0)
    user, item = np.nonzero(rng.random((400, 60)) < 0.5)
    likes = user % 2 == item % 2
    seen = likes | (rng.random(len(user)) < 0.4)  # Users mostly choose what they like.
    value = 2 + 2 * likes + rng.normal(0, 0.2, len(user))
    data = from_rows(zip(user[seen], item[seen], value[seen], 0 * user[seen], strict=True))
    rated, hidden = data.take(data.user >= 40), data.take(data.user < 40)
    rmse_without_hidden = compute_rmse(
        model_type(factors=4).train(rated, TrainingContext()), hidden
    )
    rmse_with_hidden = compute_rmse(
        model_type(factors=4).train(replace(rated, hidden=hidden.rows), TrainingContext()), hidden
    )
    assert rmse_with_hidden < 0.75 * rmse_without_hidden


def test_afm_with_values_predicts_training_rows_leave_one_out():
    fitted = AFM(factors=8, values=True).train(TRAIN, TrainingContext())
    other = TRAIN.value.copy()
    other[0] = 1 if other[0] > 3 else 5
    predictions = []
    for data in (TRAIN, TRAIN.replace_values(other)):
        folded_in = replace(fitted.for_users(data), user_bias=fitted.user_bias)
        predictions.append(
            (folded_in.predict(data.to_pairs())[0], folded_in.predict_training(data)[0])
        )
    assert abs(predictions[0][0] - predictions[1][0]) > 1e-3
    assert predictions[0][1] == pytest.approx(predictions[1][1], abs=1e-5)


def test_time_features_of_known_and_unknown_days():
    rows = [(0, item, 3, 10 * DAY + item) for item in range(6)] + [(0, 6, 3, 17 * DAY)]
    timeline = Timeline.from_ratings(from_rows([*rows, (1, 0, 3, -3 * DAY)]), periods=4)
    user, time = np.array([[0, 0, 0, 0, 1, -1], [10, 17, 999, 12, -3, 10]], np.int32)
    query = Pairs(user, 0 * user, time * DAY)
    features = timeline.compute_features(query, in_training=False)
    assert features.day.tolist() == [0, 1, -1, -1, 2, -1]
    assert features.period.tolist() == [2, 3, 3, 2, 0, 2]
    assert features.drift == pytest.approx([-(6**-0.4), 1, 1, 6**-0.4, 0, 0], abs=1e-4)
    # Six ratings plus the queried one make seven, which is above the first bin edge, 6.76.
    assert features.frequency.tolist() == [1, 0, 0, 0, 0, 0]
    assert not timeline.compute_features(query, in_training=True).frequency.any()


def test_timed_predictions_follow_the_formula():
    fitted = EVERY_TERM.train(TRAIN, TrainingContext())
    u, i, t, drift, period, frequency = fitted.timeline.compute_features(
        TRAIN.to_pairs(), in_training=True
    )
    user_vectors = (
        fitted.user_factors[u] + drift[:, None] * fitted.drift_factors[u] + fitted.day_factors[t]
    )
    item_vectors = (
        fitted.item_factors[i]
        + fitted.period_factors[i, period]
        + fitted.frequency_factors[i, frequency]
    )
    item_effect = fitted.item_bias[i] + fitted.item_terms[i, FREQUENCY_BIN_COUNT + period]
    score = fitted.user_bias[u] + drift * fitted.user_terms[u, 0] + fitted.day_terms[t, 0]
    score += (
        item_effect * (1 + fitted.user_terms[u, 1] + fitted.day_terms[t, 1])
        + fitted.item_terms[i, frequency]
    )
    score += (user_vectors * item_vectors).sum(1)
    np.testing.assert_allclose(
        fitted.predict_training(TRAIN), fitted.mean + fitted.std * score, atol=1e-4
    )


@pytest.mark.parametrize("term", range(len(TERMS)), ids=TERMS)
def test_each_time_term_steps_along_its_gradient(term):
    fitted, row = EVERY_TERM.train(TRAIN, TrainingContext()), TRAIN.to_pairs().take(slice(7, 8))
    before, hyperparameters = fitted.predict_rows(TRAIN)[7], np.zeros((len(TERMS), 2), np.float32)
    hyperparameters[term, 0], residual = 0.05, 2.0
    target = np.array([(before - fitted.mean) / fitted.std + residual], np.float32)
    features, weights = (
        fitted.timeline.compute_features(row, in_training=True),
        fitted.get_weights(),
    )
    old = [table.copy() for table in weights]
    apply_time_terms(np.array([[0, 1]]), features, weights, hyperparameters, target, target.copy())
    # The score is linear in each term: a step d = rate * miss * slope adds |d|^2 / (rate * miss).
    squared_step = sum(
        ((new - previous) ** 2).sum() for new, previous in zip(weights, old, strict=True)
    )
    gain = (fitted.predict_rows(TRAIN)[7] - before) / fitted.std
    assert squared_step > 0 and gain == pytest.approx(
        squared_step / (0.05 * residual), rel=0.01, abs=1e-6
    )


def test_fold_in_learns_day_biases():
    shifted_train = TRAIN.replace_values(
        TRAIN.value + (TRAIN.time // DAY % 7 < 3).astype(np.float32)
    )
    shifted_test = TEST.replace_values(TEST.value + (TEST.time // DAY % 7 < 3).astype(np.float32))
    timed = SVDe(factors=8, day_bias=Term(learning_rate=0.05)).train(
        shifted_train, TrainingContext()
    )
    assert compute_rmse(timed, shifted_test) < 0.9 * compute_rmse(
        SVDpp(factors=8).train(shifted_train, TrainingContext()), shifted_test
    )
    assert compute_rmse(timed.for_users(shifted_train), shifted_test) < 1.03 * compute_rmse(
        timed, shifted_test
    )


@pytest.mark.parametrize("model", [EVERY_TERM, AFM(factors=8, values=True)], ids=["SVDe", "AFM"])
def test_update_preserves_unchanged_users(model):
    fitted, (users, items) = model.train(TRAIN, TrainingContext()), TRAIN.shape
    remaining = TRAIN.take(TRAIN.user > 0)  # Removing user 0 shifts every index.
    data = from_rows(
        zip(remaining.user - 1, remaining.item, remaining.value, remaining.time, strict=True)
    )
    indices = np.arange(users, dtype=np.int32)
    change = DatasetDelta(
        indices[1:], indices[:items], changed_users=indices[5:7], changed_items=indices[:0]
    )
    after = model.update(fitted, data, change, TrainingContext()).predict(data.to_pairs())
    same = np.isclose(after, fitted.predict(remaining.to_pairs()), atol=1e-5)
    np.testing.assert_array_equal(np.unique(data.user[~same]), [5, 6])


def test_adaptive_factors_are_a_weighted_ridge_refit():
    fitted = AUF(factors=4, neighbours=6, stiffness=2, recency=0.5).train(TRAIN, TrainingContext())
    svd, query = (
        SVD(factors=4).train(TRAIN, TrainingContext()),
        TRAIN.to_pairs().take(slice(0, 1)),
    )
    others = TRAIN.take((TRAIN.user == query.user) & (TRAIN.item != query.item))
    q = svd.item_factors
    unit = q / np.linalg.norm(q, axis=1, keepdims=True)
    weight = ((1 + unit[others.item] @ unit[query.item[0]]) / 2) ** 4
    weight *= 0.5 + 0.5 / (1 + np.abs(others.time - query.time) / DAY)
    weight[weight < np.sort(weight)[-6]] = 0
    features = np.column_stack([q, np.ones(len(q))])
    x, residuals = features[others.item], others.value - svd.predict(others.to_pairs())
    change = np.linalg.solve(x.T * weight @ x + 2 * np.eye(9), x.T * weight @ residuals)
    expected = svd.predict(query) + features[query.item] @ change
    assert fitted.predict(query) == pytest.approx(expected, abs=1e-4)


def test_each_extension_helps_on_real_ratings(movielens):
    train, test = split(movielens)
    errors = {
        k: compute_rmse(k(factors=16).train(train, TrainingContext()), test)
        for k in (SVD, AUF, SVDpp, SVDe)
    }
    assert errors[SVDe] + 0.003 < errors[SVDpp] < errors[SVD] < 0.9
    assert errors[AUF] < errors[SVD]
