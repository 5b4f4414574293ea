"""Exact top-K by inner product, which skips the items whose norm is too small to qualify.

Items are scanned in order of decreasing norm. Since p.q <= |p| |q|, a query is finished once |p|
times the next norm is below its K-th best score. Item norms follow popularity, so that comes early.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from cuvee.arrays import Floats, Ints, Longs
from cuvee.compute.kernel import kernel
from cuvee.compute.selection import TopK
from cuvee.compute.topk import push_heap, sort_heap
from cuvee.retrieval.filters import FilterArrays, ItemFilter, is_excluded

_FIRST_TILE_SIZE = 512
_MAX_TILE_SIZE = 8192
_TILE_SCORE_COUNT = 1 << 17
"""A tile's scores stay in the processor's cache between the product and the selection."""
_BLOCK_SIZE = 64
_ROUNDING_MARGIN = 1.0001


@dataclass(frozen=True)
class PrunedScan:
    """Item factors with their order by decreasing norm."""

    item_factors: Floats
    order: Ints
    sorted_norms: Floats

    @classmethod
    def from_factors(cls, item_factors: Floats) -> Self:
        norms = np.sqrt(np.vecdot(item_factors, item_factors))
        order = np.argsort(-norms, kind="stable").astype(np.int32)
        return cls(item_factors, order, norms[order])

    def search(self, queries: Floats, count: int, item_filter: ItemFilter) -> TopK:
        """Return the `count` best items that pass `item_filter`, for each row of `queries`."""
        shape = len(queries), max(min(count, len(self.order)), 1)
        best = TopK(np.full(shape, -1, np.int32), np.full(shape, -np.inf, np.float32))
        filter_arrays = item_filter.to_arrays()
        query_norms = np.sqrt(np.vecdot(queries, queries)) * np.float32(_ROUNDING_MARGIN)
        start, rows = 0, np.arange(len(queries))
        while start < len(self.order):
            rows = rows[query_norms[rows] * self.sorted_norms[start] > best.scores[rows, 0]]
            if not len(rows):
                break
            tile_size = min(start // 2, _TILE_SCORE_COUNT // len(rows), _MAX_TILE_SIZE)
            items = self.order[start : (start := start + max(tile_size, _FIRST_TILE_SIZE))]
            if item_filter.excluded_mask is not None:
                items = items[~item_filter.excluded_mask[items]]
            scores = queries[rows] @ self.item_factors.take(items, axis=0).T
            _push_tile(scores, rows, items, filter_arrays, *best)
        _sort_heaps(*best)
        return best

    def count_scanned_items(self, queries: Floats, thresholds: Floats) -> Longs:
        """Return how many items each query scans if its K-th best score is its threshold."""
        query_norms = np.sqrt(np.vecdot(queries, queries))
        return np.searchsorted(-self.sorted_norms, -thresholds / np.maximum(query_norms, 1e-30))


@kernel
def _push_tile(
    scores: Floats,
    rows: Longs,
    items: Ints,
    filter_arrays: FilterArrays,
    best_items: Ints,
    best_scores: Floats,
) -> None:
    for tile_row, row in enumerate(rows):
        line, heap_scores, heap_items = scores[tile_row], best_scores[row], best_items[row]
        for start in range(0, len(items), _BLOCK_SIZE):
            # Few blocks hold a candidate, and SIMD comparisons rule out the others.
            has_candidate = start + _BLOCK_SIZE > len(items)
            if not has_candidate:
                threshold = heap_scores[0]
                for step in range(_BLOCK_SIZE):
                    has_candidate |= line[np.uint64(start + step)] >= threshold
            if not has_candidate:
                continue
            for column in range(start, min(start + _BLOCK_SIZE, len(items))):
                score, item = line[np.uint64(column)], items[np.uint64(column)]
                if score >= heap_scores[0] and not is_excluded(filter_arrays, row, item):
                    push_heap(heap_scores, heap_items, score, item)


@kernel
def _sort_heaps(items: Ints, scores: Floats) -> None:
    for row in range(len(items)):
        sort_heap(scores[row], items[row])
