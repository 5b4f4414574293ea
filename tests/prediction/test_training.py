from dataclasses import replace

import numpy as np
import pytest

from cuvee import CuveeError, Recipe
from cuvee.blend import Binned, Stack
from cuvee.compute.threads import limit_threads
from cuvee.data.ratings import DAY, Pairs
from cuvee.data.splits import latest_rows, random_rows
from cuvee.ensemble import fold_training
from cuvee.ensemble.folds import make_folds
from cuvee.metrics.rating import rmse
from cuvee.models import SVD, Baseline, BayesianMF, GlobalEffects, ItemKNN, ItemRidge, Stopping
from cuvee.models.base import TrainingContext
from cuvee.prediction.meta_features import MetaFeatures, select_meta_feature_names
from cuvee.prediction.training import fit_blend, fit_chain
from cuvee.recipes.rating_presets import build_default_recipe, build_fast_recipe
from cuvee.store.stage_cache import DiskStageCache
from tests.synthetic import from_rows, make_ratings, split

DATA = make_ratings()
RECIPE = Recipe([SVD(factors=8), GlobalEffects() >> ItemKNN()], folds=2)


def get_rmse_by_model(result):
    return dict(result.evaluation.table().select("model", "rmse").iter_rows())


@pytest.mark.parametrize("holdout", ["latest", "random"])
def test_no_fold_trains_on_its_holdout_set_or_on_the_test_set(holdout):
    folds = make_folds(DATA, holdout, 3, seed=0)
    test_rows = np.flatnonzero(folds[0].holdout_mask)[folds[0].test_mask]
    assert sum(fold.holdout_mask.astype(int) for fold in folds).max() == 1
    for fold in folds:
        assert fold.excluded_mask[test_rows].all() and fold.excluded_mask[fold.holdout_mask].all()


def test_latest_holdout_size_adapts_to_the_user_count(monkeypatch):
    long_histories = make_ratings(users=4, items=3000)
    assert (
        make_folds(long_histories, "latest", 1, seed=0)[0].holdout_mask.sum()
        == len(long_histories) // 80 * 4
        > 4 * 9
    )
    monkeypatch.setattr("cuvee.ensemble.folds._MAX_HOLDOUT_ROWS", 25)
    assert [fold.holdout_mask.sum() for fold in make_folds(DATA, "latest", 2, seed=0)] == [25, 25]


def test_latest_holdout_rows_follow_the_training_rows_of_their_fold():
    for fold in make_folds(DATA, "latest", 3, seed=0):
        train, last = fold.get_training_set(), np.full(len(DATA.users), -1)
        np.maximum.at(last, train.user, train.time)
        assert (fold.holdout_set.time >= last[fold.holdout_set.user]).all()


def test_test_ratings_do_not_leak_into_test_predictions():
    recipe = Recipe([SVD(stop=Stopping()) >> ItemKNN(), SVD()], context="full", folds=2)
    fold = make_folds(DATA, "latest", 2, seed=0)[0]
    test_rows, value = np.flatnonzero(fold.holdout_mask)[fold.test_mask], DATA.value.copy()
    value[test_rows] = np.random.default_rng(0).permutation(value[test_rows])
    original, permuted = (fit_blend(data, recipe, 0) for data in (DATA, DATA.replace_values(value)))
    for one, other in zip(original.evaluation.results, permuted.evaluation.results, strict=True):
        np.testing.assert_array_equal(one.predictions, other.predictions)


def test_a_chain_adds_a_model_of_the_residuals():
    ensemble = fit_chain(DATA, GlobalEffects(effects=2) >> SVD(), 0).ensemble
    first, second = (stage.predict(DATA.to_pairs()) for stage in ensemble.base_models.stages)
    np.testing.assert_allclose(ensemble.predict(DATA.to_pairs()), first + second, atol=1e-6)
    assert abs(second.mean()) < 0.02
    assert rmse(first + second, DATA.value) < 0.8 * rmse(first, DATA.value)


def test_resolved_recipe_reproduces_the_base_models():
    result = fit_blend(DATA, Recipe([SVD(epochs=200, stop=Stopping())]), 0)
    resolved = result.recipe.members["SVD"]
    assert resolved.stop is None and resolved.epochs < 200
    refitted = fit_blend(DATA, result.recipe, 0)
    np.testing.assert_array_equal(
        *(fit.ensemble.base_models.predict(DATA.to_pairs()) for fit in (result, refitted))
    )


def test_refit_uses_hyperparameters_selected_on_the_validation_set():
    recipe = Recipe([SVD() >> ItemKNN(), ItemRidge()], folds=1)
    knn, ridge = fit_blend(DATA, recipe, 0).recipe.members.values()
    assert not recipe.members["ItemRidge"].needs_probe
    assert knn.stages[-1].damping is not None and ridge.gain is not None


def test_default_recipe_is_independent_of_the_thread_count():
    recipe, predictions = build_default_recipe(DATA), []
    recipe = recipe.replace(folds=1)
    for threads in (1, 2, 4):
        with limit_threads(threads):
            predictions.append(fit_blend(DATA, recipe, 0).ensemble.predict(DATA.to_pairs()))
    np.testing.assert_array_equal(predictions[0], predictions[1])
    np.testing.assert_array_equal(predictions[0], predictions[2])


def test_shuffled_ratings_show_no_gain():
    shuffled = DATA.replace_values(np.random.default_rng(0).permutation(DATA.value))
    train, test = split(shuffled)
    members = [BayesianMF(epochs=30), BayesianMF(epochs=30) >> ItemKNN(), SVD()]
    result = fit_blend(train, Recipe(members, blend=Stack(), context="full", holdout="random"), 0)
    rmse_by_model = get_rmse_by_model(result)
    assert min(rmse_by_model.values()) > 0.99 * rmse_by_model["global mean"]
    assert rmse(result.ensemble.predict(test.to_pairs()), test.value) == pytest.approx(
        test.std, rel=0.02
    )


def test_blend_beats_base_models_on_real_ratings_and_reports_its_error(movielens):
    test_mask = random_rows(movielens, seed=1)
    train, test = movielens.take(~test_mask), movielens.take(test_mask)
    result = fit_blend(train, build_fast_recipe(train).replace(holdout="random"), 0)
    blend_rmse = rmse(result.ensemble.predict(test.to_pairs()), test.value)
    assert blend_rmse < min(
        rmse(base, test.value) for base in result.ensemble.base_models.predict(test.to_pairs())
    )
    assert blend_rmse < 0.84
    assert get_rmse_by_model(result)["blend"] == pytest.approx(blend_rmse, abs=0.04)


def test_blend_of_a_dozen_users_matches_the_mean_of_base_models(movielens):
    ratios = []
    for first in range(12):
        data = movielens.select_users(np.arange(first, len(movielens.users), 56, dtype=np.int32))
        train, test = data.take(~(test_mask := latest_rows(data, 20))), data.take(test_mask)
        ensemble = fit_blend(train, build_fast_recipe(train), 0).ensemble
        mean = np.mean(ensemble.base_models.predict(test.to_pairs()), axis=0)
        ratios.append(rmse(ensemble.predict(test.to_pairs()), test.value) / rmse(mean, test.value))
    assert np.mean(ratios) < 1.01


def test_data_too_small_for_a_validation_set_gives_a_model():
    data = from_rows([(0, 0, 5), (0, 1, 1), (1, 0, 4), (1, 1, 2)])
    result = fit_blend(data, build_default_recipe(data), 0)
    liked, disliked, *_ = result.ensemble.predict(data.to_pairs())
    assert result.evaluation is None and liked > disliked


def test_temporal_features_count_ratings_near_the_query():
    data = from_rows([(0, 0, 5, 1000), (0, 1, 3, 1030), (0, 2, 1, 1000 + 2 * DAY), (1, 3, 3, 0)])
    features = MetaFeatures.from_ratings(data, select_meta_feature_names(data, True, ()), data.now)
    queries = Pairs(*np.array([[0, 0], [3, 3], [1000, data.now]], np.int32))
    timed, untimed = (
        dict(zip(features.names, row, strict=True)) for row in features.compute_columns(queries)
    )
    counts = [timed[f"{window}_count"] for window in ("second", "minute", "day", "month")]
    np.testing.assert_allclose(np.expm1(counts), [1, 2, 2, 3], rtol=1e-5)
    assert timed["second_rating"] == pytest.approx((2 / data.std - timed["user_bias"]) / 2)
    assert timed["log_support"] == untimed["log_support"] == pytest.approx(np.log(4))
    assert untimed["month_count"] == 0


def test_a_user_without_training_rows_has_the_meta_features_of_an_unknown_user():
    data = DATA.take(DATA.user > 0)
    features = MetaFeatures.from_ratings(data, select_meta_feature_names(data, True, ()), data.now)
    queries = Pairs(*np.array([[0, -1], [3, 3], [data.time[0]] * 2], np.int32))
    np.testing.assert_array_equal(*features.compute_columns(queries))


@pytest.mark.parametrize("side", ["user", "item"])
def test_cold_start_error_matches_the_bias_model(movielens, side):
    data = replace(movielens, item_attributes=None)
    data = data.take(data.rows.column_counts[data.item] >= 2)
    new = getattr(data, side) % 8 == 0
    train, test = data.take(~new), data.take(new)
    ensemble, biases = (
        fit_blend(train, build_fast_recipe(train), 0).ensemble,
        Baseline().train(train, TrainingContext()),
    )
    errors = [rmse(model.predict(test.to_pairs()), test.value) for model in (ensemble, biases)]
    assert errors[0] < 1.02 * errors[1]


def test_fold_in_error_with_two_ratings_matches_the_bias_model(movielens):
    late = movielens.time > np.quantile(movielens.time, 0.8)
    train = movielens.take(~late)
    new_users = movielens.take(late & (train.rows.counts == 0)[movielens.user])
    queries = new_users.take(latest_rows(new_users, 5, 1))
    histories = new_users.take(latest_rows(new_users, 7, 1) & ~latest_rows(new_users, 5, 1))
    ensemble, biases = (
        fit_blend(train, build_fast_recipe(train), 0).ensemble,
        Baseline().train(train, TrainingContext()),
    )
    errors = [
        rmse(model.for_users(histories).predict(queries.to_pairs()), queries.value)
        for model in (ensemble, biases)
    ]
    assert errors[0] < 1.02 * errors[1]


def test_blender_that_needs_times_rejects_data_without_times():
    with pytest.raises(CuveeError, match="needs times"):
        fit_blend(replace(DATA, time=None), RECIPE.replace(blend=Binned(by="date")), 0)


def test_stage_cache_resumes_and_trains_only_missing_stages(tmp_path, monkeypatch):
    expected = fit_blend(DATA, RECIPE, 0).ensemble.predict(DATA.to_pairs())
    train_stage, trained, budget = fold_training._train_stage, [], [4]

    def train_with_budget(model, *rest):
        if len(trained) >= budget[0]:
            raise KeyboardInterrupt
        trained.append(model)
        return train_stage(model, *rest)

    def fit_and_predict(data, recipe):
        trained.clear()
        with limit_threads(1):
            return fit_blend(
                data, recipe, 0, DiskStageCache.from_directory(tmp_path, data)
            ).ensemble.predict(DATA.to_pairs())

    monkeypatch.setattr(fold_training, "_train_stage", train_with_budget)
    with pytest.raises(KeyboardInterrupt):
        fit_and_predict(DATA, RECIPE)
    budget[0] = 99
    np.testing.assert_array_equal(fit_and_predict(DATA, RECIPE), expected)
    assert len(trained) == 3 * 3 - 4
    fit_and_predict(DATA, RECIPE.replace(members=[*RECIPE.members.values(), SVD(factors=2)]))
    assert trained == [SVD(factors=2)] * 3
    fit_and_predict(DATA.replace_values(DATA.value + 1), RECIPE)
    assert len(trained) == 3 * 3
