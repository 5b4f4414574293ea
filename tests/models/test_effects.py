from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from cuvee.data.attributes import SideFeatures
from cuvee.data.csr import CSRPattern
from cuvee.data.ratings import DAY, Pairs
from cuvee.metrics.rating import rmse
from cuvee.models import GlobalEffects
from cuvee.models.base import TrainingContext
from cuvee.models.effects.covariates import GroupStatistics
from cuvee.models.effects.model import TERMS, TIME_AWARE_TERMS
from cuvee.models.effects.slopes import StaticSlopes, TimeVaryingSlopes
from tests.synthetic import from_rows, make_ratings, split

DATA = make_ratings(users=60, items=30)


def compute_test_rmse(model, train, test):
    return rmse(model.train(train, TrainingContext()).predict(test.to_pairs()), test.value)


def get_terms(fitted):
    return [effect.term for effect in fitted.effects]


def test_the_first_two_effects_are_shrunk_means():
    residual = DATA.value - DATA.mean
    for group in (DATA.item, DATA.user):
        residual = residual - (np.bincount(group, residual) / (np.bincount(group) + 7))[group]
    fitted = GlobalEffects(effects=2, shrinkage=7).train(DATA, TrainingContext())
    np.testing.assert_allclose(fitted.predict(DATA.to_pairs()), DATA.value - residual, atol=1e-5)


def test_static_slope_is_a_ridge_regression_on_the_centred_regressor():
    x, z = np.random.default_rng(0).normal(2, 1, (2, len(DATA))).astype(np.float32)
    x[::7] = np.nan
    slopes = StaticSlopes.fit(GroupStatistics("user", DATA, z), x, z.copy(), shrinkage=3)
    row_mask = (DATA.user == 5) & ~np.isnan(x)
    centred = x[row_mask] - x[row_mask].mean()
    expected = centred @ z[row_mask] / (centred @ centred + slopes.penalty)
    assert slopes.slope[5] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("days", [-40, 5, 20, 36, 94, 400])
def test_time_varying_slope_weights_ratings_by_an_exponential_kernel(days):
    z = DATA.value - np.float32(DATA.mean)
    groups = GroupStatistics("user", DATA, z)
    slopes = TimeVaryingSlopes.fit(groups, None, z.copy(), shrinkage=2)
    slopes, residual = replace(slopes, bandwidth_days=25.0), z.copy()
    slopes, out = slopes.refit(groups, None, residual), np.zeros(1, np.float32)
    slopes.subtract_effect(np.int32([5]), None, np.int32([days * DAY]), out)
    day, targets = DATA.time[DATA.user == 5] // DAY, z[DATA.user == 5]
    weight = np.exp(-abs(day - days) / 25)
    assert -out[0] == pytest.approx(weight @ targets / (weight.sum() + 2), rel=1e-3)
    other_weights = np.exp(-abs(day[1:] - day[0]) / 25)
    expected = targets[0] - other_weights @ targets[1:] / (other_weights.sum() + 2)
    assert residual[DATA.user == 5][0] == pytest.approx(expected, abs=1e-4)


def test_estimated_shrinkage_is_the_noise_to_signal_variance_ratio():
    rng, data = np.random.default_rng(0), make_ratings(users=3000, items=40)
    z = (rng.normal(0, 0.25, 3000)[data.user] + rng.normal(0, 1, len(data))).astype(np.float32)
    assert StaticSlopes.fit(GroupStatistics("user", data, z), None, z.copy(), None).penalty == 16


@pytest.mark.parametrize("time_aware", [False, True])
def test_sparse_noise_is_not_overfitted(time_aware):
    data = make_ratings(users=3000, items=2000, density=0.002)
    noise = np.random.default_rng(1).normal(0, 1, len(data)).astype(np.float32)
    train, test = split(data.replace_values(noise))
    assert compute_test_rmse(GlobalEffects(time_aware=time_aware), train, test) < 1.005 * test.std


def test_user_slopes_on_item_popularity_are_recovered():
    rng = np.random.default_rng(0)
    user, item = np.nonzero(rng.random((400, 60)) < np.linspace(0.1, 0.9, 60))
    popularity = np.sqrt(np.bincount(item))
    value = rng.normal(0, 0.3, 400)[user] * (popularity - popularity.mean())[item]
    train, test = split(
        from_rows(zip(user, item, value + rng.normal(0, 0.3, len(user)), strict=True))
    )
    assert compute_test_rmse(GlobalEffects(effects=8), train, test) < 0.45
    assert compute_test_rmse(GlobalEffects(effects=2), train, test) > 0.8


def test_time_varying_effects_capture_daily_user_biases():
    data = make_ratings(users=200, items=150)
    daily_bias = np.random.default_rng(0).normal(0, 1, (200, 200))[data.user, data.time // DAY]
    train, test = split(data.replace_values((data.value + daily_bias).astype(np.float32)))
    time_aware_rmse = compute_test_rmse(GlobalEffects(time_aware=True), train, test)
    assert time_aware_rmse < 0.95 * compute_test_rmse(GlobalEffects(), train, test)


def test_effects_with_unavailable_covariates_are_skipped():
    titles = pl.Series([None, *(f"{'Up 2 the Sea'[: item % 9]} (1999)" for item in range(29))])
    year = np.float32([np.nan, *range(1970, 1999)])
    empty_pattern = CSRPattern(np.zeros(31, np.int64), np.empty(0, np.int32), 0)
    attributes = SideFeatures(
        empty_pattern, np.empty(0, np.float32), empty_pattern.indices, titles, year
    )
    data = replace(DATA, item_attributes=attributes, time=DATA.time + DATA.item**2 % 7 * DAY)
    model = GlobalEffects(shrinkage=50, time_aware=True)
    fitted = model.train(data, TrainingContext())
    assert np.isfinite(fitted.for_users(DATA).predict(DATA.to_pairs())).all()
    assert get_terms(fitted)[:22] == list(TIME_AWARE_TERMS)
    untimed = replace(DATA, time=None)
    expected = [term for term in TERMS if term.covariate_name not in ("age", "year")]
    assert get_terms(model.train(untimed, TrainingContext())) == expected


def test_age_covariates_are_clamped_after_the_last_rating():
    fitted = GlobalEffects(shrinkage=5).train(DATA, TrainingContext())
    pairs = Pairs(np.int32([1, 1]), np.int32([2, 2]), np.int32([DATA.now, 2_000_000_000]))
    assert len(set(fitted.predict(pairs))) == 1


def test_more_effects_reduce_movielens_rmse_also_after_fold_in(movielens):
    train, test = split(movielens)
    fitted = GlobalEffects(time_aware=True).train(train, TrainingContext())
    trained_rmse = rmse(fitted.predict(test.to_pairs()), test.value)
    assert trained_rmse < compute_test_rmse(GlobalEffects(effects=2), train, test) - 0.01
    fold_in_rmse = rmse(fitted.for_users(train).predict(test.to_pairs()), test.value)
    assert fold_in_rmse == pytest.approx(trained_rmse, abs=0.01)
