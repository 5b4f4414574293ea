from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from cuvee.compute.random import create_random_state
from cuvee.compute.simd import LANES
from cuvee.data.csr import CSRPattern
from cuvee.data.ratings import DAY, Pairs
from cuvee.data.splits import random_rows
from cuvee.metrics.rating import rmse
from cuvee.models import SVD, BayesianMF
from cuvee.models.base import TrainingContext
from cuvee.models.bayesian.average import PosteriorAverager
from cuvee.models.bayesian.chain import GibbsChain
from cuvee.models.bayesian.features import FeatureGroup, build_feature_table, sample_group
from cuvee.models.bayesian.gamma import sample_gamma
from cuvee.models.bayesian.probit import CutpointSampler
from tests.synthetic import make_ratings, split


def compute_test_rmse(model, train, test):
    return rmse(model.train(train, TrainingContext()).predict(test.to_pairs()), test.value)


def make_state():
    return create_random_state(0, 0)


@pytest.mark.parametrize("shape", [1.0, 3.5, 5000.0])
def test_gamma_samples_have_the_gamma_distribution(shape):
    state = make_state()
    samples = [sample_gamma(state, shape) for _ in range(20_000)]
    assert stats.kstest(samples, stats.gamma(shape).cdf).statistic < 0.012


def test_vector_samples_match_the_exact_conditional_distribution():
    data = make_ratings(users=3, items=30, density=0.8, times=False)
    chain, rng = GibbsChain(data, 3, False, 0), np.random.default_rng(0)
    users, items = chain.users, chain.items
    items.vectors[:, :4], users.prior_means[:, :4] = (
        rng.normal(size=(30, 4)),
        rng.normal(size=(3, 4)),
    )
    items.noise_weights[:], users.noise_weights[:] = rng.uniform(0.5, 2, 30), rng.uniform(0.5, 2, 3)
    samples = []
    for sweep in range(4000):
        users.sample_vectors(items, data.value, np.empty(0, np.int32), 2.0, sweep)
        samples.append(users.vectors[1, :4].copy())

    rated, prior = data.item[data.user == 1], np.diag(users.precision[:4])
    x = np.column_stack([items.vectors[rated, :3], np.ones(len(rated))])
    weighted = x.T * (2 * users.noise_weights[1] * items.noise_weights[rated])
    covariance = np.linalg.inv(weighted @ x + prior)
    right_hand_side = (
        weighted @ (data.value[data.user == 1] - items.bias[rated])
        + prior @ users.prior_means[1, :4]
    )
    np.testing.assert_allclose(
        users.conditional_means[1, :4], covariance @ right_hand_side, atol=1e-4
    )
    np.testing.assert_allclose(np.mean(samples, 0), covariance @ right_hand_side, atol=0.01)
    np.testing.assert_allclose(
        np.cov(np.transpose(samples)), covariance, atol=0.12 * covariance.max()
    )


def test_feature_samples_match_the_exact_conditional_distribution():
    rng, weight = np.random.default_rng(0), np.array([1.0, 0.5, 2.0])
    pattern = CSRPattern(np.array([0, 2]), np.array([0, 2], np.int32), 3)
    table, state = build_feature_table([FeatureGroup(pattern, weight, 3)], LANES), make_state()
    vectors = rng.normal(size=(3, LANES)).astype(np.float32)
    residual, samples = vectors.copy(), []
    for _ in range(4000):
        sample_group(table, 0, 0, np.full((1, LANES), 2, np.float32), state, residual)
        samples.append(table.vectors[0, 0].copy())
    precision = 3 + 2 * (1 + 4)
    np.testing.assert_allclose(
        np.mean(samples, 0), 2 * (vectors[0] + 2 * vectors[2]) / precision, atol=0.01
    )
    assert np.var(samples, 0).mean() == pytest.approx(1 / precision, rel=0.05)
    np.testing.assert_allclose(residual[2], vectors[2] - 2 * samples[-1], atol=1e-3)


def test_probit_recovers_cutpoints_and_samples_scores_within_their_intervals():
    rng, count, true_cutpoints = np.random.default_rng(0), 40_000, [-1.5, 0.2, 0.6]
    mean = rng.normal(size=count).astype(np.float32)
    level = np.searchsorted(true_cutpoints, mean + rng.normal(size=count))
    sampler = CutpointSampler(np.arange(4, dtype=np.float32), level.astype(np.float32))
    sampler.bounds[1:-1] = [-1, 0, 1]
    score, unit_weight = sampler.compute_initial_scores(), np.ones(1, np.float32)
    rows = np.array([0, count]), np.zeros(count, np.int32), unit_weight, unit_weight
    state = score, score.copy(), score - mean
    for sweep in range(15):
        bounds = sampler.bounds.copy()
        sampler.sample_scores([(0, 1)], *rows, *state, seed=sweep)
    np.testing.assert_allclose(sampler.bounds[1:-1], true_cutpoints, atol=0.03)
    assert (bounds[level] - 1e-4 <= score).all() and (score <= bounds[level + 1] + 1e-4).all()
    assert stats.kstest(score - mean, "norm").statistic < 0.01


def test_the_compressed_model_is_the_mean_of_the_samples():
    data = make_ratings(times=False)
    chain = GibbsChain(data, 6, False, 0)
    averager, samples = PosteriorAverager(chain, 36, 16), []
    for sweep in range(56):
        chain.run_sweep(sweep)
        if sweep >= 20:
            averager.add_sample()
            users, items = chain.users.conditional_means, chain.items.vectors
            samples.append(users[:, :6] @ items[:, :6].T + users[:, 6:7] + items[:, 6])
    user_count, item_count = data.shape
    scores = averager.build_posterior().score_items(
        np.arange(user_count, dtype=np.int32), item_count, 0
    )
    assert rmse(scores, data.mean + data.std * np.mean(samples, 0)) < 0.02


def test_session_biases_reduce_the_error_on_synthetic_sessions():
    train, test = split(make_ratings(stars=False, noise=0.2))
    untimed = replace(train, time=None)
    with_times, without_times = (
        compute_test_rmse(BayesianMF(epochs=60), data, test) for data in (train, untimed)
    )
    assert with_times < 0.27 < 0.29 < without_times


def test_rmse_is_lower_than_svd_on_movielens(movielens):
    test_mask = random_rows(movielens)
    train, test = movielens.take(~test_mask), movielens.take(test_mask)
    assert compute_test_rmse(BayesianMF(epochs=40), train, test) < 0.975 * compute_test_rmse(
        SVD(), train, test
    )


def test_side_features_reduce_the_error_on_cold_start_items(movielens):
    cold_start_mask = (np.random.default_rng(0).random(len(movielens.items)) < 0.15)[movielens.item]
    train, test = movielens.take(~cold_start_mask), movielens.take(cold_start_mask)
    model = BayesianMF(epochs=40)
    without_genres = compute_test_rmse(model, replace(train, item_attributes=None), test)
    assert compute_test_rmse(model, train, test) < without_genres - 0.005


def test_cold_start_item_is_predicted_between_rare_items_and_the_global_mean(movielens):
    pruned = movielens.take(movielens.rows.column_counts[movielens.item] >= 3)
    fitted = BayesianMF(epochs=20).train(replace(pruned, item_attributes=None), TrainingContext())
    new_item_pairs, is_rare = (
        Pairs(pruned.user, np.full_like(pruned.item, -1)),
        pruned.rows.column_counts == 3,
    )
    assert (
        pruned.value[is_rare[pruned.item]].mean()
        < fitted.predict(new_item_pairs).mean()
        < pruned.mean
    )


def test_query_without_a_time_has_no_session_bias():
    data = make_ratings()
    fitted = BayesianMF(epochs=10).train(data, TrainingContext())
    future_pairs = Pairs(data.user, data.item, np.full(len(data), data.now, np.int32))
    sessions = tuple(effects for effects in fitted.session_effects if effects.bucket_seconds <= DAY)
    fitted = replace(fitted, session_effects=sessions)
    assert sessions
    np.testing.assert_array_equal(
        fitted.predict(future_pairs), fitted.predict(replace(future_pairs, time=None))
    )
