"""The contract of all models. A new model, or a variant with its own code, adds a line to CASES."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import polars as pl
import pytest

from cuvee import models, store
from cuvee.arrays import compute_offsets
from cuvee.compute.threads import limit_threads
from cuvee.data.attributes import SideFeatures
from cuvee.data.csr import CSRPattern
from cuvee.data.ids import IdMap
from cuvee.data.ratings import DAY, Pairs
from cuvee.ensemble.fold_training import compute_residuals
from cuvee.metrics.rating import rmse
from cuvee.models.base import DatasetDelta, Fitted, Model, TrainingContext
from cuvee.retrieval.filters import ItemFilter
from cuvee.retrieval.sparse_scores import SparseScores
from tests.synthetic import from_rows, make_ratings, split

CASES = {
    "EASE": models.EASE(max_items=60, half_life=30, trend=30, baskets=True),
    "SparseEASE": models.SparseEASE(neighbours=20, half_life=30, weighted=True),
    "GraphFilter": models.GraphFilter(neighbours=20, coefficients=(1, -0.4, 0.1), trend=30),
    "LowPassFilter": models.LowPassFilter(factors=12, weighted=True),
    "Transitions": models.Transitions(half_life=30, gap_days=10, views=(0.0,)),
    "two-hop Transitions": models.Transitions(hops=2, neighbours=20),
    "PrefixRidge": models.PrefixRidge(neighbours=20),
    "SessionKNN": models.SessionKNN(),
    "TrendForecast": models.TrendForecast(),
    "RecentItems": models.RecentItems(),
    "LatePopularity": models.LatePopularity(),
    "ContentRidge": models.ContentRidge(neighbours=10, views=(0.0,)),
    "Autoencoder": models.Autoencoder(hidden=8, epochs=3, max_items=60),
    "RecurrentMF": models.RecurrentMF(factors=8),
    "Transformer": models.Transformer(
        factors=16, max_length=12, negatives=32, epochs=2, batch_size=2048, device="cpu"
    ),
    "EventKNN": models.EventKNN(neighbours=20, half_life=30),
    "ImplicitALS": models.ImplicitALS(factors=12, epochs=3),
    "Popularity": models.Popularity(half_life=30),
    "Repeats": models.Repeats(half_life=30),
    "SampledSVD": models.SampledSVD(factors=8, epochs=10),
    "GlobalEffects": models.GlobalEffects(),
    "GlobalEffects in time": models.GlobalEffects(time_aware=True),
    "ItemKNN": models.ItemKNN(),
    "ItemKNN by ranks": models.ItemKNN(correlation="spearman", decay_days=1000),
    "UserKNN": models.UserKNN(correlation="spearman", decay_days=1000),
    "FactoredUserKNN": models.FactoredUserKNN(factors=8),
    "RBM": models.RBM(hidden=20, epochs=10),
    "RBM, Gaussian": models.RBM(hidden=20, epochs=10, visible="gaussian", conditional=False),
    "SVD": models.SVD(factors=8),
    "ItemRidge": models.ItemRidge(),
    "BayesianMF": models.BayesianMF(epochs=30),
    "BayesianMF probit": models.BayesianMF(epochs=30, likelihood="probit"),
    "GaussianProcess": models.GaussianProcess(epochs=30),
    "DenoisingAutoencoder": models.DenoisingAutoencoder(hidden=32, epochs=15),
    "SVD, averaged runs": models.SVD(factors=8, runs=3, biases="first"),
    "SVD, plain": models.SVD(factors=8, biases="none"),
    "SVDpp": models.SVDpp(factors=12),
    "AFM": models.AFM(factors=12),
    "AFM with values": models.AFM(factors=12, values=True),
    "SVDe": models.SVDe(factors=8),
    "SVDe, every term": models.SVDe(
        factors=12,
        periods=4,
        day_factors=models.Term(learning_rate=0.003),
        period_factors=models.Term(learning_rate=0.001),
        frequency_factors=models.Term(learning_rate=0.001),
        period_implicit_penalty=100,
        frequency_implicit_penalty=100,
    ),
    "AUF": models.AUF(factors=8),
    "ALS": models.ALS(factors=8),
    "Baseline": models.Baseline(),
    "BatchMF": models.BatchMF(factors=8, epochs=20),
    "BatchMF by CG": models.BatchMF(factors=8, epochs=20, method="cg"),
}

RATING_CASES = [name for name, model in CASES.items() if model.predicts_ratings]
NEURAL_CASES = ["Transformer"]
RANKING_CASES = [name for name in CASES if name not in RATING_CASES + NEURAL_CASES]


def parametrize_cases(names):
    marks = dict.fromkeys(NEURAL_CASES, pytest.mark.neural)
    cases = [pytest.param(name, marks=marks.get(name, ())) for name in names]
    return pytest.mark.parametrize("name", cases)


every_model = parametrize_cases(CASES)
rating_models = parametrize_cases(RATING_CASES)
ranking_models = parametrize_cases(RANKING_CASES + NEURAL_CASES)

TRAIN, TEST = split(make_ratings())
USERS, ITEMS = TRAIN.shape


def add_titles(name, data):
    if not CASES[name].uses_content:
        return data
    titles = pl.Series([f"brand{item % 7} kind{item % 5}" for item in range(len(data.items))])
    attributes = replace(SideFeatures.create_empty(len(titles)), titles=titles)
    return replace(data, item_attributes=attributes)


def train_case(name, data, seed=0, threads=None):
    with limit_threads(threads):
        return CASES[name].train(add_titles(name, data), TrainingContext(seed))


@cache
def get_fitted(name):
    return train_case(name, TRAIN)


def compute_rmse(fitted, rows=TEST):
    return rmse(fitted.predict(rows.to_pairs()), rows.value)


def make_indices(*values):
    return np.array(values, np.int32)


def test_every_registered_model_has_a_case():
    classes = {value for value in vars(models).values() if isinstance(value, type)}
    model_classes = {value for value in classes if issubclass(value, Model)}
    assert model_classes - {Model, models.Chain} <= {type(model) for model in CASES.values()}


@every_model
def test_config_round_trips_through_a_dict(name):
    for complete in (False, True):
        assert Model.from_dict(CASES[name].to_dict(complete=complete)) == CASES[name]


@rating_models
def test_beats_the_global_mean(name):
    assert compute_rmse(get_fitted(name)) < 0.93 * rmse(TRAIN.mean, TEST.value)


@rating_models
def test_works_without_times(name):
    fitted = train_case(name, replace(TRAIN, time=None))
    assert compute_rmse(fitted, replace(TEST, time=None)) < 0.93 * rmse(TRAIN.mean, TEST.value)


@rating_models
def test_accuracy_is_invariant_to_the_rating_scale(name):
    fitted = train_case(name, TRAIN.replace_values(TRAIN.value * 50 - 150))
    rescaled = compute_rmse(fitted, TEST.replace_values(TEST.value * 50 - 150)) / 50
    assert rescaled == pytest.approx(compute_rmse(get_fitted(name)), rel=0.02)


@rating_models
def test_learns_from_residuals(name):
    noise = np.random.default_rng(0).normal(0, 0.05, len(TRAIN)).astype(np.float32)
    fitted = train_case(name, TRAIN.replace_values(TRAIN.value - np.float32(TRAIN.mean) + noise))
    centred = TEST.replace_values(TEST.value - np.float32(TRAIN.mean))
    assert compute_rmse(fitted, centred) < 0.95 * rmse(0, centred.value)


@rating_models
def test_training_residuals_are_not_overfitted(name):
    residuals = compute_residuals(get_fitted(name), TRAIN).value
    assert residuals.dtype == np.float32
    assert 0.2 * TRAIN.std < residuals.std() < TRAIN.std


@every_model
def test_unknown_users_and_items_get_finite_predictions(name):
    pairs = Pairs(make_indices(-1, 0, -1), make_indices(0, -1, -1), make_indices(*[TRAIN.now] * 3))
    predictions = get_fitted(name).predict(pairs)
    assert predictions.dtype == np.float32
    assert np.isfinite(predictions).all()
    if CASES[name].predicts_ratings:
        assert abs(predictions[2] - TRAIN.mean) < 0.5


@rating_models
def test_distant_times_stay_near_the_scale(name):
    for time in (-2_000_000_000, 2_000_000_000):
        pairs = replace(TEST.to_pairs(), time=np.full(len(TEST), time, np.int32))
        assert rmse(get_fitted(name).predict(pairs), TEST.value) < 1.05 * TEST.std


@every_model
def test_prediction_does_not_depend_on_the_batch(name):
    order = np.random.default_rng(0).permutation(len(TEST))[:200]
    subset_predictions = get_fitted(name).predict(TEST.to_pairs().take(order))
    np.testing.assert_allclose(
        subset_predictions, get_fitted(name).predict(TEST.to_pairs())[order], atol=1e-4
    )
    assert len(get_fitted(name).predict(TEST.to_pairs().take(order[:0]))) == 0


@every_model
def test_score_items_agrees_with_predict(name):
    users = make_indices(3, -1, 0)
    scores = get_fitted(name).score_items(users, ITEMS, TRAIN.now)
    np.testing.assert_allclose(
        scores, Fitted.score_items(get_fitted(name), users, ITEMS, TRAIN.now), atol=1e-3
    )


def make_pattern(mask):
    return CSRPattern(
        compute_offsets(mask.sum(axis=1)), np.nonzero(mask)[1].astype(np.int32), ITEMS
    )


@every_model
def test_score_query_agrees_with_score_items(name):
    users, weights = make_indices(3, -1, 0), np.array([2, 0.5, -1], np.float32)
    expected = get_fitted(name).score_items(users, ITEMS, TRAIN.now)
    scores = get_fitted(name).score_query(users, ITEMS, TRAIN.now)
    assert_close = partial(np.testing.assert_allclose, atol=1e-4 * np.abs(expected).max())

    assert_close(np.broadcast_to(scores.to_dense(), expected.shape), expected)
    assert_close(np.broadcast_to(scores.compute_rms(), 3), np.sqrt(np.mean(expected**2, axis=1)))
    total = expected.copy()
    scores.add_to(total, weights)
    assert_close(total, expected * (1 + weights[:, None]))
    candidates = make_indices([ITEMS - 1, 0, 7, -1], [5, -1, 2, 40], [-1, -1, 61, 9])
    actual, is_item = scores.score_candidates(candidates), candidates >= 0
    assert np.isfinite(actual).all()
    assert_close(actual[is_item], np.take_along_axis(expected, candidates, axis=1)[is_item])


@every_model
@pytest.mark.parametrize("restriction", ["none", "exclusions", "allowed items"])
def test_retrieved_candidates_are_the_top_k_of_score_items(name, restriction):
    users, k, generator = make_indices(3, -1, 0), 10, np.random.default_rng(0)
    item_filter, is_allowed = ItemFilter(len(users)), np.ones((len(users), ITEMS), bool)
    if restriction != "none":
        excluded_mask, is_seen = np.arange(ITEMS) % 3 == 0, generator.random(is_allowed.shape) < 0.3
        item_filter = ItemFilter(len(users), excluded_mask, make_pattern(is_seen))
        is_allowed = ~excluded_mask & ~is_seen
    if restriction == "allowed items":
        is_listed = generator.random(is_allowed.shape) < [[0.5], [0.1], [0]]
        item_filter = replace(item_filter, allowed_items=make_pattern(is_listed))
        is_allowed &= is_listed
    matrix = get_fitted(name).score_items(users, ITEMS, TRAIN.now)
    scores = get_fitted(name).score_query(users, ITEMS, TRAIN.now)
    if isinstance(scores, SparseScores) and item_filter.allowed_items is None:
        is_allowed &= matrix > 0
    assert_close = partial(np.testing.assert_allclose, atol=1e-4 * np.abs(matrix).max())

    top_k = scores.retrieve_candidates(k, item_filter)
    for row, padded_items in enumerate(top_k.items):
        expected = np.sort(matrix[row, is_allowed[row]])[::-1][:k]
        items = padded_items[: len(expected)]
        assert (padded_items[len(expected) :] == -1).all()
        assert len(set(items) - {-1}) == len(expected) and is_allowed[row, items].all()
        assert_close(matrix[row, items], expected)
        assert_close(top_k.scores[row, : len(expected)], expected)


@every_model
def test_threads_do_not_change_the_model(name):
    data = make_ratings(users=1500, items=120, seed=1)
    predictions = [
        train_case(name, data, threads=threads).predict(data.to_pairs()) for threads in (1, 4)
    ]
    np.testing.assert_array_equal(*predictions)


@every_model
def test_saves_and_loads(name, tmp_path):
    store.save(get_fitted(name), tmp_path / "model")
    loaded = store.load(tmp_path / "model", Fitted)
    np.testing.assert_array_equal(
        loaded.predict(TEST.to_pairs()), get_fitted(name).predict(TEST.to_pairs())
    )


@every_model
@pytest.mark.parametrize("rows", [[(0, 0, 3, 0)], [(0, 0, 2, 0), (2, 3, 2, 5), (2, 0, 2, 9)]])
def test_handles_tiny_constant_tables_and_ids_without_rows(name, rows):
    data = from_rows(rows)
    users, items = data.shape
    scores = train_case(name, data).score_items(np.arange(users, dtype=np.int32), items, data.now)
    assert np.isfinite(scores).all()
    if CASES[name].predicts_ratings:
        np.testing.assert_allclose(scores, data.mean, atol=0.5)


@rating_models
def test_fold_in_is_nearly_as_accurate_as_training(name):
    folded_in = train_case(name, TRAIN.take(TRAIN.user >= 60)).for_users(
        TRAIN.take(TRAIN.user < 60)
    )
    test_rows = TEST.take(TEST.user < 60)
    assert compute_rmse(folded_in, test_rows) < 1.08 * compute_rmse(get_fitted(name), test_rows)


@every_model
def test_fold_in_accepts_an_empty_history(name):
    empty = TRAIN.take(np.zeros(len(TRAIN), bool))
    empty_history = replace(
        empty, users=IdMap.from_count(1), rows=empty.rows.select_rows(make_indices(0))[0]
    )
    assert np.isfinite(
        get_fitted(name).for_users(empty_history).score_items(make_indices(0), ITEMS, TRAIN.now)
    ).all()


NEW_USER_COUNT, NEW_ITEM_COUNT = 20, 4
"""In the tests of `update`, the users and items with the lowest indices are new."""


def train_and_update(name, data, model_path):
    """Return the models before and after an update to `data`, and the `DatasetDelta`."""
    users, items = (np.arange(count, dtype=np.int32) for count in data.shape)
    old_users, old_items = users - NEW_USER_COUNT, items - NEW_ITEM_COUNT
    delta = DatasetDelta(np.maximum(old_users, -1), np.maximum(old_items, -1), users, items)
    old = data.take((data.user >= NEW_USER_COUNT) & (data.item >= NEW_ITEM_COUNT))
    old_rows = zip(old_users[old.user], old_items[old.item], old.value, old.time, strict=True)
    stale = train_case(name, from_rows(old_rows, data.kind))
    updated = CASES[name].update(stale, add_titles(name, data), delta, TrainingContext())
    store.save(updated, model_path)
    return stale, store.load(model_path, Fitted), delta


@cache
def make_clustered_events():
    """Return events in which user u has a random half of the items i with i % 4 == u % 4."""
    generator = np.random.default_rng(0)
    user, item = np.nonzero(generator.random((USERS, ITEMS)) < 0.5)
    time = generator.integers(0, 20 * DAY, len(user))
    rows = np.column_stack([user, item, np.ones_like(user), time])
    return from_rows(rows[user % 4 == item % 4], "events")


@rating_models
def test_update_learns_ratings_of_new_users_and_items(name, tmp_path):
    _, updated, _ = train_and_update(name, TRAIN, tmp_path / "model")
    users = np.arange(USERS, dtype=np.int32)
    assert updated.score_items(users, ITEMS, TRAIN.now).shape == (USERS, ITEMS)
    new_rows = TEST.take((TEST.user < NEW_USER_COUNT) | (TEST.item < NEW_ITEM_COUNT))
    assert compute_rmse(updated, new_rows) < 1.1 * compute_rmse(get_fitted(name), new_rows)


@ranking_models
def test_update_learns_scores_of_new_users_and_items(name, tmp_path):
    """The update closes most of the gap between cold-start scores and those of a full refit."""
    data, users = make_clustered_events(), np.arange(USERS, dtype=np.int32)
    stale, updated, delta = train_and_update(name, data, tmp_path / "model")
    expected = train_case(name, data).score_items(users, ITEMS, data.now)
    actual = updated.score_items(users, ITEMS, data.now)
    old_indices = delta.old_user.repeat(ITEMS), np.tile(delta.old_item, USERS)
    cold_start = stale.predict(Pairs(*old_indices, np.full(USERS * ITEMS, data.now, np.int32)))
    cold_start = cold_start.reshape(USERS, ITEMS)
    for block in np.s_[:NEW_USER_COUNT], np.s_[NEW_USER_COUNT:, :NEW_ITEM_COUNT]:
        cold_start_error = np.linalg.norm((cold_start - expected)[block])
        assert np.linalg.norm((actual - expected)[block]) < 0.5 * cold_start_error
