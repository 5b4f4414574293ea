"""Each form of scores, and their fusion, against a plain NumPy matrix."""

import numpy as np
import pytest
import scipy.sparse

from cuvee.compute.selection import TopK
from cuvee.data.csr import CSRPattern
from cuvee.ranking.candidates import ScoredCandidates
from cuvee.retrieval.filters import ItemFilter
from cuvee.retrieval.scores import ConstantScores, DenseScores
from cuvee.retrieval.sparse_scores import get_item_slots, sum_item_rows

ROW_COUNT, ITEM_COUNT = 6, 150


def to_arrays(matrix):
    matrix = scipy.sparse.csr_array(matrix)
    return matrix.indptr.astype(np.int64), matrix.indices, matrix.data.astype(np.float32)


def to_pattern(mask):
    return CSRPattern(*to_arrays(mask)[:2], mask.shape[1])


def make_scores(form, random):
    """Return the scores and their matrix. Small integers give many ties."""
    matrix = random.integers(-2, 6, (ROW_COUNT, ITEM_COUNT)).astype(np.float32)
    if form == "dense":
        return DenseScores(matrix), matrix
    if form == "constant":
        return ConstantScores(matrix[0]), np.tile(matrix[0], (ROW_COUNT, 1))
    histories = matrix * (random.random(matrix.shape) < 0.05)
    links = random.integers(1, 4, (ITEM_COUNT,) * 2) * (random.random((ITEM_COUNT,) * 2) < 0.05)
    return sum_item_rows(to_arrays(histories), to_arrays(links), ITEM_COUNT), histories @ links


def test_sparse_products_agree_for_rows_with_few_and_with_many_terms():
    random = np.random.default_rng(0)
    densities = np.array([[1], [0], [0.02], [0.5], [0.02], [1]])
    histories = 1.0 * (random.random((len(densities), ITEM_COUNT)) < densities)
    links = random.integers(-2, 3, (ITEM_COUNT,) * 2) * (random.random((ITEM_COUNT,) * 2) < 0.1)
    product = sum_item_rows(to_arrays(histories), to_arrays(links), ITEM_COUNT)
    np.testing.assert_array_equal(product.to_dense(), histories @ links)


def make_filter(random, has_allowed_items):
    excluded_mask = random.random(ITEM_COUNT) < 0.3
    excluded, allowed = random.random((2, ROW_COUNT, ITEM_COUNT)) < 0.3
    allowed[0] = False
    allowed_items = to_pattern(allowed) if has_allowed_items else None
    item_filter = ItemFilter(ROW_COUNT, excluded_mask, to_pattern(excluded), allowed_items)
    return item_filter, ~excluded_mask & ~excluded & (allowed | (not has_allowed_items))


@pytest.mark.parametrize("form", ["dense", "constant", "sparse"])
@pytest.mark.parametrize("has_allowed_items", [False, True])
@pytest.mark.parametrize("count", [1, 20, 500])
def test_retrieval_is_a_stable_sort_of_the_allowed_items(form, has_allowed_items, count):
    random = np.random.default_rng(count)
    scores, matrix = make_scores(form, random)
    item_filter, is_allowed = make_filter(random, has_allowed_items)
    np.testing.assert_array_equal(np.isfinite(item_filter.mask_scores(matrix)), is_allowed)
    if form == "sparse" and not has_allowed_items:
        is_allowed &= matrix > 0
    for row, items in enumerate(scores.retrieve_candidates(count, item_filter).items):
        order = np.argsort(-matrix[row], kind="stable")
        assert items[items >= 0].tolist() == order[is_allowed[row, order]][:count].tolist()


@pytest.mark.parametrize("form", ["dense", "constant", "sparse"])
def test_arithmetic_equals_the_matrix(form):
    random = np.random.default_rng(0)
    scores, matrix = make_scores(form, random)
    items = np.argsort(random.random(matrix.shape)).astype(np.int32)[:, :30]
    np.testing.assert_allclose(scores.score_candidates(items), np.take_along_axis(matrix, items, 1))
    rms = np.broadcast_to(scores.compute_rms(), ROW_COUNT)
    np.testing.assert_allclose(rms, np.sqrt(np.mean(matrix**2, axis=1)), rtol=1e-5)
    total, weights = np.ones(matrix.shape, np.float32), np.arange(ROW_COUNT, dtype=np.float32)
    scores.add_to(total, weights)
    np.testing.assert_allclose(total, 1 + weights[:, None] * matrix)
    assert not get_item_slots(ITEM_COUNT).any()


@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_every_top_k_is_a_prefix_of_one_full_ranking(form):
    random = np.random.default_rng(1)
    scores, (item_filter, is_allowed) = make_scores(form, random)[0], make_filter(random, False)
    candidates = scores.retrieve_candidates(12, item_filter).items
    reranked = TopK(candidates, random.random(candidates.shape, np.float32))
    fallback = make_scores("constant", random)[0]
    scored = ScoredCandidates(ITEM_COUNT, item_filter, scores, reranked, fallback)
    full = scored.select_top_k(ITEM_COUNT)
    for row, items in enumerate(full.items):
        assert sorted(items[items >= 0]) == np.flatnonzero(is_allowed[row]).tolist()
    assert (full.scores[:, 1:] <= full.scores[:, :-1]).all()
    for k in (1, 12, 13, 40):
        np.testing.assert_array_equal(scored.select_top_k(k), [part[:, :k] for part in full])
    is_even = np.arange(ITEM_COUNT) % 2 == 0
    for items, even_items in zip(full.items, scored.select_top_k(15, is_even).items, strict=True):
        assert even_items.tolist() == [item for item in items if item % 2 == 0][:15]
