"""Exact and approximate top-K by inner product, against a full scan."""

from dataclasses import replace

import numpy as np
import pytest

from cuvee import CuveeError, store
from cuvee.compute.threads import limit_threads
from cuvee.data.csr import CSRPattern
from cuvee.models.base import DatasetDelta, Fitted
from cuvee.models.implicit.als import FittedImplicitMF
from cuvee.models.implicit.confidence import ConfidenceLoss
from cuvee.retrieval import ivf
from cuvee.retrieval.factor_scores import FactorScores, ItemFactorIndex
from cuvee.retrieval.filters import ItemFilter
from tests.synthetic import from_rows

USER_COUNT, ITEM_COUNT = 40, 20_000
USERS = np.arange(USER_COUNT, dtype=np.int32)


def make_factors(norm_spread):
    """Return user and item factors around 100 directions."""
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(100, 16))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    items = directions[rng.integers(100, size=ITEM_COUNT)] + rng.normal(0, 0.1, (ITEM_COUNT, 16))
    items *= rng.lognormal(0, norm_spread, (ITEM_COUNT, 1))
    return directions[:USER_COUNT].astype(np.float32), items.astype(np.float32)


def build_model(norm_spread=0.1):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ivf, "_MIN_ITEM_COUNT", 1000)
        return FittedImplicitMF.from_factors(*make_factors(norm_spread), ConfidenceLoss(1, 1))


@pytest.fixture(scope="module")
def indexed_model():
    return build_model()


def build_filter(dense, allowed_fraction, seen_count):
    """Exclude each user's `seen_count` best items, and random items for everyone."""
    seen = np.sort(np.argsort(-dense)[:, :seen_count]).astype(np.int32)
    pattern = CSRPattern(np.arange(USER_COUNT + 1) * seen_count, seen.reshape(-1), ITEM_COUNT)
    excluded_mask = np.random.default_rng(1).random(ITEM_COUNT) >= allowed_fraction
    return ItemFilter(USER_COUNT, excluded_mask, pattern)


def retrieve_top_items(fitted, count=10):
    scores = fitted.score_query(USERS, len(fitted.item_factors), 0)
    return scores.retrieve_candidates(count, ItemFilter(USER_COUNT)).items


@pytest.mark.parametrize("norm_spread", [0, 1.5])
@pytest.mark.parametrize(("allowed_fraction", "seen_count"), [(1, 0), (0.5, 30), (0.0002, 3)])
def test_the_pruned_scan_is_exact(norm_spread, allowed_fraction, seen_count):
    queries, item_factors = make_factors(norm_spread)
    dense = queries @ item_factors.T
    item_filter = build_filter(dense, allowed_fraction, seen_count)
    best = FactorScores(queries, ItemFactorIndex(item_factors)).retrieve_candidates(10, item_filter)
    masked = item_filter.mask_scores(dense)
    np.testing.assert_allclose(best.scores, np.sort(masked)[:, :-11:-1], rtol=1e-4, atol=1e-6)
    actual = np.where(best.items >= 0, np.take_along_axis(masked, best.items, 1), -np.inf)
    np.testing.assert_allclose(actual, best.scores, rtol=1e-4, atol=1e-6)


def test_no_index_is_built_where_pruning_is_as_fast():
    assert build_model(norm_spread=1.5).partition is None


@pytest.mark.parametrize(
    ("allowed_fraction", "seen_count"), [(1, 0), (0.5, 5), (0.01, 5), (1, 500)]
)
def test_the_index_gives_full_and_nearly_exact_lists(indexed_model, allowed_fraction, seen_count):
    assert indexed_model.partition.probe_count < len(indexed_model.partition.centroids) / 4
    scores = indexed_model.score_query(USERS, ITEM_COUNT, 0)
    item_filter = build_filter(scores.to_dense(), allowed_fraction, seen_count)
    best = scores.retrieve_candidates(10, item_filter)
    assert item_filter.mark_allowed(best.items).all()
    np.testing.assert_allclose(best.scores, scores.score_candidates(best.items), rtol=1e-4)
    tenth_best = np.sort(item_filter.mask_scores(scores.to_dense()))[:, -10:-9]
    assert np.mean(best.scores >= tenth_best - 1e-5) > 0.98


def test_the_index_does_not_depend_on_the_thread_count(indexed_model):
    for thread_count in (1, 4):
        with limit_threads(thread_count):
            partition = build_model().partition
        np.testing.assert_array_equal(partition.centroids, indexed_model.partition.centroids)
        np.testing.assert_array_equal(partition.list_index, indexed_model.partition.list_index)


def test_the_index_survives_save_and_load(indexed_model, tmp_path):
    store.save(indexed_model, tmp_path / "model")
    loaded = store.load(tmp_path / "model", Fitted)
    assert loaded.partition is not None
    np.testing.assert_array_equal(retrieve_top_items(loaded), retrieve_top_items(indexed_model))


@pytest.mark.parametrize(
    "corruption",
    [
        {"list_index": np.full(ITEM_COUNT, 10_000, np.int32)},
        {"list_index": np.zeros(ITEM_COUNT - 1, np.int32)},
        {"centroids": np.zeros((141, 8), np.float32)},
        {"probe_count": 0},
    ],
)
def test_loading_rejects_an_inconsistent_index(indexed_model, corruption, tmp_path):
    partition = replace(indexed_model.partition, **corruption)
    store.save(replace(indexed_model, partition=partition), tmp_path / "model")
    with pytest.raises(CuveeError, match=next(iter(corruption))):
        store.load(tmp_path / "model", Fitted)


def test_an_update_indexes_new_items_and_drops_removed_ones(indexed_model):
    # Item 0 is removed, so all indices shift, and one new item has only user 3.
    old_item = np.append(np.arange(1, ITEM_COUNT), -1).astype(np.int32)
    data = from_rows([(3, ITEM_COUNT - 1, 1), (USER_COUNT - 1, 0, 1)], "events")
    change = DatasetDelta(USERS, old_item, USERS[:0], np.array([ITEM_COUNT - 1], np.int32))
    updated = indexed_model.apply_update(data, change)
    list_index, centroids = updated.partition.list_index, updated.partition.centroids
    np.testing.assert_array_equal(list_index[:-1], indexed_model.partition.list_index[1:])
    assert list_index[-1] == np.linalg.norm(centroids - updated.item_factors[-1], axis=1).argmin()
    np.testing.assert_array_equal(
        retrieve_top_items(updated), retrieve_top_items(indexed_model) - 1
    )


def test_fold_in_reuses_the_search_structures(indexed_model):
    folded_in = indexed_model.for_users(from_rows([(0, ITEM_COUNT - 1, 1)], "events"))
    first, second = (
        fitted.score_query(USERS[:1], ITEM_COUNT, 0) for fitted in (indexed_model, folded_in)
    )
    assert first.index is second.index
