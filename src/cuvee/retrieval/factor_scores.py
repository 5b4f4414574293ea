"""Scores that are inner products of query vectors and item factors."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cuvee.arrays import Floats, Ints
from cuvee.compute.gram import compute_gram
from cuvee.compute.kernel import kernel
from cuvee.compute.selection import TopK, select_from_candidates
from cuvee.compute.simd import dot
from cuvee.retrieval.filters import ItemFilter
from cuvee.retrieval.ivf import IVFIndex, IVFPartition
from cuvee.retrieval.pruned_scan import PrunedScan
from cuvee.retrieval.scores import Scores

_MIN_SURPLUS_COUNT = 100
"""The approximate index returns at least so many more items than requested, for filters to drop."""


@dataclass(frozen=True)
class ItemFactorIndex:
    """Padded item factors, and search structures that are built on first use. Keep the object."""

    factors: Floats
    partition: IVFPartition | None = None

    @cached_property
    def mean_gram(self) -> Floats:
        return (compute_gram(self.factors) / len(self.factors)).astype(np.float32)

    @cached_property
    def exact(self) -> PrunedScan:
        return PrunedScan.from_factors(self.factors)

    @cached_property
    def approximate(self) -> IVFIndex | None:
        return None if self.partition is None else IVFIndex(self.partition, self.factors)


@dataclass(frozen=True)
class FactorScores(Scores):
    """`queries @ index.factors.T`, which only `to_dense` computes whole."""

    queries: Floats
    index: ItemFactorIndex

    def search_items(self, count: int, item_filter: ItemFilter) -> TopK:
        count = min(count, len(self.index.factors))
        if self.index.approximate is None:
            return self.index.exact.search(self.queries, count, item_filter)
        fetch_count = count + max(count, _MIN_SURPLUS_COUNT)
        items, scores = self.index.approximate.search(self.queries, fetch_count)
        items[~item_filter.mark_allowed(items)] = -1
        best = select_from_candidates(items, scores, count)
        # A narrow filter or a long history must not shorten a list.
        if len(short_rows := np.flatnonzero(best.items[:, -1] < 0).astype(np.int32)):
            seen = item_filter.excluded_items
            seen = None if seen is None else seen.select_rows(short_rows)[0]
            short_filter = ItemFilter(len(short_rows), item_filter.excluded_mask, seen)
            exact = self.index.exact.search(self.queries[short_rows], count, short_filter)
            best.items[short_rows], best.scores[short_rows] = exact
        return best

    def score_candidates(self, items: Ints) -> Floats:
        return _score_candidates(self.queries, self.index.factors, np.ascontiguousarray(items))

    def compute_rms(self) -> Floats:
        return np.sqrt(np.maximum(np.vecdot(self.queries @ self.index.mean_gram, self.queries), 0))

    def to_dense(self) -> Floats:
        return self.queries @ self.index.factors.T


@kernel
def _score_candidates(queries: Floats, item_factors: Floats, items: Ints) -> Floats:
    scores = np.empty(items.shape, np.float32)
    for row in range(len(items)):
        for column, item in enumerate(items[row]):
            scores[row, column] = dot(queries, row, item_factors, max(item, 0))
    return scores
