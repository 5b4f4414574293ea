"""The weighted sum of several models' scores, from which the candidates are taken."""

from collections.abc import Sequence

import numpy as np

from cuvee.arrays import Floats, Ints, compute_offsets
from cuvee.retrieval.filters import ItemFilter
from cuvee.retrieval.scores import DenseScores, Scores
from cuvee.retrieval.sparse_scores import SparseScores

type WeightedScores = Sequence[tuple[Scores, Floats]]
"""Each model's scores, with a weight for each query."""


def fuse_all_items(terms: WeightedScores, row_count: int, item_count: int) -> DenseScores:
    """Return the weighted sum for every item."""
    total = np.zeros((row_count, item_count), np.float32)
    for scores, weights in terms:
        scores.add_to(total, weights)
    return DenseScores(total)


def fuse_retrieved_items(
    terms: WeightedScores, count: int, item_filter: ItemFilter, item_count: int
) -> SparseScores:
    """Return the weighted sum, plus a constant, for the union of each model's top `count`."""
    retrievers = [scores for scores, weights in terms if weights.max() > 0]
    pool = retrieve_pool(retrievers, count, item_filter)
    total = np.zeros(pool.shape, np.float32)
    for scores, weights in terms:
        total += scores.score_candidates(pool) * weights[:, None]
    is_item = pool >= 0
    total -= total.min(axis=1, keepdims=True, where=is_item, initial=1) - 1  # Positive scores.
    return SparseScores(compute_offsets(is_item.sum(1)), pool[is_item], total[is_item], item_count)


def retrieve_pool(models: Sequence[Scores], count: int, item_filter: ItemFilter) -> Ints:
    """Return the union of each model's top `count` items, padded with -1, for each query."""
    lists = [scores.retrieve_candidates(count, item_filter).items for scores in models]
    pool = np.sort(np.hstack([np.full((item_filter.row_count, 1), -1, np.int32), *lists]), axis=1)
    pool[:, 1:][pool[:, 1:] == pool[:, :-1]] = -1
    width = np.count_nonzero(pool >= 0, axis=1).max(initial=1)
    return np.sort(pool, axis=1)[:, -width:]
