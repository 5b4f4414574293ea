"""Assembly of `Ratings`, its sparsity patterns, and holdout splits."""

from dataclasses import replace

import numpy as np
import pytest

from cuvee.compute.threads import limit_threads
from cuvee.data.assemble import assemble_ratings
from cuvee.data.ids import IdMap
from cuvee.data.ratings import EPOCH, Pairs
from cuvee.data.splits import k_folds, latest_rows, random_rows, rows_since
from cuvee.errors import CuveeError


def make_random_rows(count, users=40, items=30):
    generator = np.random.default_rng(count)
    pairs = Pairs(*(generator.integers(0, n, count, np.int32) for n in (users, items, 50)))
    value = generator.integers(1, 6, count).astype(np.float32)
    return IdMap.from_count(users), IdMap.from_count(items), pairs, value


@pytest.fixture
def ratings():
    return assemble_ratings(*make_random_rows(800), "ratings")


def to_dense(ratings):
    return ratings.rows.to_scipy(ratings.value).toarray()


@pytest.mark.parametrize("kind", ["ratings", "events"])
@pytest.mark.parametrize(("count", "users"), [(0, 3), (1, 1), (500, 64), (3000, 37), (90, 5000)])
@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("overwrite", [False, True])
def test_assembly_matches_a_python_loop(monkeypatch, kind, count, users, is_sorted, overwrite):
    monkeypatch.setattr("cuvee.data.sorting._BUCKET_ROWS", 40)
    monkeypatch.setattr("cuvee.data.sorting._CHUNK_ROWS", 128)
    *ids, pairs, value = make_random_rows(count, users)
    if is_sorted:
        order = np.lexsort((pairs.item, pairs.user))
        pairs, value = pairs.take(order), value[order]
    expected = {}
    for row in np.argsort(pairs.time, kind="stable"):
        pair = pairs.user[row], pairs.item[row]
        previous_total = expected.get(pair, (0,))[0] if kind == "events" else 0
        expected[pair] = previous_total + value[row], pairs.time[row]
    with limit_threads(3):
        actual = assemble_ratings(*ids, pairs, value, kind, overwrite)
    assert list(zip(actual.user, actual.item, actual.value, actual.time, strict=True)) == [
        (*pair, *rest) for pair, rest in sorted(expected.items())
    ]


def test_patterns_match_the_dense_matrix(ratings):
    matrix = to_dense(ratings)
    np.testing.assert_equal(to_dense(ratings.transposed()), matrix.T)
    np.testing.assert_equal(to_dense(ratings.take(ratings.value > 3)), matrix * (matrix > 3))
    np.testing.assert_equal(ratings.rows.column_counts, (matrix > 0).sum(axis=0))
    selected, positions = ratings.rows.select_rows(np.array([5, -1, 5, 0], np.int32))
    expected = [matrix[5], 0 * matrix[0], matrix[5], matrix[0]]
    np.testing.assert_equal(
        selected.to_scipy(ratings.value[positions]).toarray(), np.array(expected)
    )


def test_summary_statistics_match_numpy(ratings):
    assert (ratings.mean, ratings.std) == pytest.approx((ratings.value.mean(), ratings.value.std()))
    assert (ratings.scale, ratings.levels.tolist()) == ((1, 5), [1, 2, 3, 4, 5])
    assert ratings.replace_values(np.arange(len(ratings), dtype=np.float32)).levels is None


def test_random_splits_are_seeded_and_have_the_requested_sizes(ratings):
    holdout_mask = random_rows(ratings, 0.25, seed=1)
    assert holdout_mask.sum() == round(len(ratings) / 4)
    assert (holdout_mask == random_rows(ratings, 0.25, seed=1)).all()
    assert (holdout_mask != random_rows(ratings, 0.25, seed=2)).any()
    folds = np.array(k_folds(ratings, 4))
    assert (folds.sum(axis=0) == 1).all() and np.ptp(folds.sum(axis=1)) <= 1


def test_time_splits_hold_out_the_latest_rows(ratings):
    holdout_mask = latest_rows(ratings, count=2, share=0.5)
    for user in range(40):
        user_mask = ratings.user == user
        assert holdout_mask[user_mask].sum() == 2
        assert (
            ratings.time[user_mask & holdout_mask].min()
            >= ratings.time[user_mask & ~holdout_mask].max()
        )
    np.testing.assert_equal(rows_since(ratings, np.datetime64(EPOCH + 20, "s")), ratings.time >= 20)
    with pytest.raises(CuveeError, match="needs times"):
        latest_rows(
            assemble_ratings(
                *make_random_rows(0)[:2],
                Pairs(ratings.user, ratings.item),
                ratings.value,
                "ratings",
            )
        )


def test_latest_rows_breaks_ties_uniformly(ratings):
    tied = replace(ratings, time=np.zeros_like(ratings.time))
    holdout_mask = np.array([latest_rows(tied, count=3, share=1, seed=seed) for seed in range(600)])
    assert (holdout_mask.sum(axis=1) == 3 * 40).all()
    np.testing.assert_allclose(
        holdout_mask.mean(axis=0), 3 / tied.rows.counts[tied.user], atol=0.08
    )


def test_assembly_does_not_modify_its_input_by_default():
    *ids, pairs, value = make_random_rows(500)
    assemble_ratings(*ids, pairs, value, "events")
    np.testing.assert_equal(
        (vars(pairs), value), (vars(make_random_rows(500)[2]), make_random_rows(500)[3])
    )


def test_select_users_returns_their_ids_and_rows(ratings):
    selected = ratings.select_users(np.array([7, 2], np.int32))
    assert selected.users.external_ids.to_list() == [7, 2]
    np.testing.assert_equal(to_dense(selected), to_dense(ratings)[[7, 2]])


def test_known_pairs_include_the_hidden_ones(ratings):
    visible = replace(ratings.take(ratings.value > 2), hidden=ratings.rows.take(ratings.value <= 2))
    np.testing.assert_equal(visible.known.to_scipy().toarray(), to_dense(ratings) > 0)
