"""Predictions stay accurate for queries that are unlike the validation set."""

from dataclasses import replace

import numpy as np
import pytest

from cuvee import Recipe
from cuvee.blend import Inputs
from cuvee.data.ratings import DAY
from cuvee.data.splits import latest_rows
from cuvee.ensemble.folds import make_folds
from cuvee.metrics.rating import rmse
from cuvee.models import SVD, Baseline
from cuvee.prediction.domain import BlenderDomain
from cuvee.prediction.training import fit_blend, fit_chain
from cuvee.recipes.rating_presets import build_fast_recipe
from tests.synthetic import make_ratings


@pytest.fixture(scope="module")
def test_masks(movielens):
    """Disjoint test sets: the last days, users' latest ratings before those, and random ones."""
    future_mask = movielens.time > np.quantile(movielens.time, 0.92)
    latest_mask = np.zeros(len(movielens), bool)
    latest_mask[~future_mask] = latest_rows(movielens.take(~future_mask), 4, seed=1)
    random_mask = np.random.default_rng(0).permutation(len(movielens)) % 8 == 3
    interior_mask = random_mask & ~future_mask & ~latest_mask
    return {"future": future_mask, "latest": latest_mask, "interior": interior_mask}


@pytest.mark.parametrize("holdout", ["latest", "random"])
def test_blend_beats_svd_for_every_kind_of_query(movielens, test_masks, holdout):
    training_set = movielens.take(~np.any(list(test_masks.values()), axis=0))
    recipe = build_fast_recipe(training_set).replace(holdout=holdout)
    ensemble = fit_blend(training_set, recipe, 0).ensemble
    svd = fit_chain(training_set, SVD(), 0).ensemble
    for name, test_mask in test_masks.items():
        test_set = movielens.take(test_mask)
        timed_pairs = test_set.to_pairs()
        untimed_pairs = replace(timed_pairs, time=np.full_like(test_set.time, training_set.now))
        for pairs in timed_pairs, untimed_pairs:
            predictions = ensemble.predict(pairs)
            svd_rmse = rmse(svd.predict(pairs), test_set.value)
            assert rmse(predictions, test_set.value) < svd_rmse, name
            if name == "interior":
                # Users' latest ratings are about 0.05 stars lower, and the blender learns that.
                assert abs(np.mean(predictions - test_set.value)) < 0.1


def test_next_holdout_has_the_folds_of_latest():
    expected_folds, folds = (
        make_folds(make_ratings(), name, 2, seed=0) for name in ("latest", "next")
    )
    for fold, expected in zip(folds, expected_folds, strict=True):
        np.testing.assert_array_equal(fold.excluded_mask, expected.excluded_mask)
        np.testing.assert_array_equal(fold.test_mask, expected.test_mask)


def test_timed_blender_serves_only_queries_that_follow_the_history():
    data = make_ratings()
    ensemble = fit_blend(data, Recipe([Baseline()], context="full", folds=1), 0).ensemble
    last_time = data.time[data.user == 0].max()

    def find_hidden_times(ensemble, times):
        pairs = replace(data.to_pairs().take(slice(len(times))), time=np.array(times, np.int32))
        return (ensemble.meta_features.hide_times_unlike_latest(pairs).time == data.now).tolist()

    times = [last_time - 1, last_time, data.now - 1, data.now + 1]
    assert find_hidden_times(ensemble, times) == [True, False, False, True]
    folded_in = ensemble.for_users(replace(data, time=data.time + 1000 * DAY))
    times = last_time + 1000 * DAY + np.array([-1, 60, 2 * DAY])
    assert find_hidden_times(folded_in, times) == [True, False, True]


def test_domain_detects_a_broken_correlation_within_each_columns_range():
    first, noise = np.random.default_rng(0).normal(size=(2, 5000))
    values = np.column_stack([first, first + 0.05 * noise, np.zeros(5000)]).astype(np.float32)
    domain = BlenderDomain.from_inputs(Inputs(values, ("a", "b", "constant"), 2))
    assert not domain.compute_shrinkage_weight(values).any()
    consistent, inconsistent = domain.compute_shrinkage_weight(np.float32([[2, 2, 0], [1, -1, 0]]))
    assert consistent == 0 and inconsistent > 0.95


def test_blend_falls_back_to_the_mean_for_base_predictions_far_outside_the_domain():
    data = make_ratings()
    result = fit_blend(data, Recipe([SVD(factors=4), Baseline()], folds=1), 0)
    values = result.holdout_table.inputs[0].values[:50] + np.float32([10, -10, 0, 0])
    mean = values[:, :2].mean(axis=1)
    unbounded = replace(result.ensemble, domains=()).apply_blender(0, values)
    assert np.abs(unbounded - mean).min() > 1
    bounded = result.ensemble.apply_blender(0, values)
    assert (np.abs(bounded - mean) < 0.05 * np.abs(unbounded - mean)).all()
