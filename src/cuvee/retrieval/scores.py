"""The scores of all items for a batch of queries, in whichever form is cheapest for a model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cuvee.arrays import Floats, Ints
from cuvee.compute.kernel import kernel
from cuvee.compute.selection import TopK, allocate_top_k, select_from_candidates
from cuvee.compute.topk import clear_heap, push_heap, sort_heap
from cuvee.retrieval.filters import FilterArrays, ItemFilter, is_excluded

_BLOCK_SIZE = 64


class Scores(ABC):
    """A conceptual (queries, items) matrix. Ties go to the lower item index."""

    def retrieve_candidates(self, count: int, item_filter: ItemFilter) -> TopK:
        """Return up to `count` of each query's best items that pass `item_filter`."""
        if (allowed := item_filter.allowed_items) is None:
            return self.search_items(count, item_filter)
        items = np.full((allowed.row_count, allowed.counts.max(initial=1)), -1, np.int32)
        items[np.arange(items.shape[1]) < allowed.counts[:, None]] = allowed.indices
        items[~item_filter.mark_allowed(items)] = -1
        return select_from_candidates(items, self.score_candidates(items), count)

    @abstractmethod
    def search_items(self, count: int, item_filter: ItemFilter) -> TopK:
        """Implement `retrieve_candidates` for a filter without `allowed_items`."""

    @abstractmethod
    def score_candidates(self, items: Ints) -> Floats:
        """Return the scores of a (queries, n) matrix of items that are distinct within a row.

        The padding -1 gets some finite score.
        """

    @abstractmethod
    def compute_rms(self) -> Floats:
        """Return each query's root mean square score over all items."""

    @abstractmethod
    def to_dense(self) -> Floats:
        """Return an array that broadcasts to the whole matrix. The caller must not change it."""

    def add_to(self, total: Floats, weights: Floats) -> None:
        """Add each query's scores, times its weight, to the (queries, items) matrix `total`."""
        _add_weighted(total, self.to_dense(), weights)


@dataclass(frozen=True)
class DenseScores(Scores):
    matrix: Floats

    def search_items(self, count: int, item_filter: ItemFilter) -> TopK:
        best = allocate_top_k(len(self.matrix), min(count, self.matrix.shape[1]))
        _scan_rows(np.ascontiguousarray(self.matrix, np.float32), item_filter.to_arrays(), *best)
        return best

    def score_candidates(self, items: Ints) -> Floats:
        return self.matrix[np.arange(len(items))[:, None], items]

    def compute_rms(self) -> Floats:
        return np.sqrt(np.vecdot(self.matrix, self.matrix) / self.matrix.shape[1])

    def to_dense(self) -> Floats:
        return self.matrix


@dataclass(frozen=True)
class ConstantScores(Scores):
    """The same scores for any number of queries. Keep the object: it caches their order."""

    vector: Floats

    def search_items(self, count: int, item_filter: ItemFilter) -> TopK:
        best = allocate_top_k(item_filter.row_count, min(count, len(self.vector)))
        _take_first_allowed(self._order, self.vector, item_filter.to_arrays(), *best)
        return best

    def score_candidates(self, items: Ints) -> Floats:
        return self.vector[items]

    def compute_rms(self) -> Floats:
        return self._rms

    def to_dense(self) -> Floats:
        return self.vector[None]

    @cached_property
    def _order(self) -> Ints:
        return np.argsort(-self.vector, kind="stable").astype(np.int32)

    @cached_property
    def _rms(self) -> Floats:
        return DenseScores(self.to_dense()).compute_rms()


@kernel
def _add_weighted(total: Floats, scores: Floats, weights: Floats) -> None:
    """NumPy's temporary matrix would cost as much as the scores in a large catalogue."""
    for row in range(len(total)):
        source, target, weight = scores[row % len(scores)], total[row], weights[row]
        for item in range(len(target)):
            target[item] += weight * source[item]


@kernel
def _scan_rows(scores: Floats, filter_arrays: FilterArrays, items: Ints, best: Floats) -> None:
    item_count = scores.shape[1]
    for row in range(len(scores)):
        row_scores, heap_scores, heap_items = scores[row], best[row], items[row]
        clear_heap(heap_scores, heap_items)
        for start in range(0, item_count, _BLOCK_SIZE):
            # Few blocks have a score above the heap's worst, and SIMD rules out the others.
            may_improve = start + _BLOCK_SIZE > item_count
            if not may_improve:
                worst = heap_scores[0]
                for step in range(_BLOCK_SIZE):
                    may_improve |= row_scores[np.uint64(start + step)] > worst
            if may_improve:
                for item in range(start, min(start + _BLOCK_SIZE, item_count)):
                    score = row_scores[np.uint64(item)]
                    if score > heap_scores[0] and not is_excluded(filter_arrays, row, item):
                        push_heap(heap_scores, heap_items, score, item)
        sort_heap(heap_scores, heap_items)


@kernel
def _take_first_allowed(
    order: Ints, scores: Floats, filter_arrays: FilterArrays, items: Ints, best: Floats
) -> None:
    for row in range(len(items)):
        clear_heap(best[row], items[row])
        count = 0
        for item in order:
            if not is_excluded(filter_arrays, row, item):
                items[row, count], best[row, count] = item, scores[item]
                count += 1
                if count == items.shape[1]:
                    break
