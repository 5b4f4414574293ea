"""Top-K selection from matrices of scores."""

from typing import NamedTuple

import numpy as np

from cuvee.arrays import Floats, Ints
from cuvee.compute.kernel import kernel
from cuvee.compute.topk import clear_heap, push_heap, sort_heap

_TARGET_BATCH_SCORES, _MAX_BATCH_SCORES = 1 << 21, 1 << 25
_BATCH_SIZE_RANGE = 16, 128
"""For fewer users, a product of factors takes longer to read the items than to multiply."""


class TopK(NamedTuple):
    """A row for each query, best first. A short row is padded with item -1 and score -inf."""

    items: Ints
    scores: Floats


def allocate_top_k(row_count: int, k: int) -> TopK:
    """Return an uninitialized result with at least one column."""
    shape = row_count, max(k, 1)
    return TopK(np.empty(shape, np.int32), np.empty(shape, np.float32))


def get_user_batch_size(item_count: int) -> int:
    """Return how many users' scores of all items to hold at a time."""
    item_count = max(item_count, 1)
    size = int(np.clip(_TARGET_BATCH_SCORES // item_count, *_BATCH_SIZE_RANGE))
    return max(min(size, _MAX_BATCH_SCORES // item_count), 1)


def select_top_k(scores: Floats, k: int) -> TopK:
    """Return the best `k` columns of each row, but none of -inf. Ties go to the lower column."""
    best = allocate_top_k(len(scores), min(k, scores.shape[1]))
    _select_columns(np.ascontiguousarray(scores, np.float32), *best)
    return best


def select_from_candidates(items: Ints, scores: Floats, k: int) -> TopK:
    """Return the best `k` of each row of `items`, which may be padded with -1."""
    best = allocate_top_k(len(items), min(k, items.shape[1]))
    scores = np.where(items >= 0, scores, -np.inf)
    _select_columns(np.ascontiguousarray(scores, np.float32), *best)
    _replace_columns(best.items, np.ascontiguousarray(items, np.int32))
    return best


@kernel
def _select_columns(scores: Floats, columns: Ints, best: Floats) -> None:
    for row in range(len(scores)):
        heap_scores, heap_columns = best[row], columns[row]
        clear_heap(heap_scores, heap_columns)
        for column, score in enumerate(scores[row]):
            if score > heap_scores[0]:
                push_heap(heap_scores, heap_columns, score, column)
        sort_heap(heap_scores, heap_columns)


@kernel
def _replace_columns(columns: Ints, items: Ints) -> None:
    """Replace each column index but -1 with that element of the same row of `items`."""
    for row in range(len(columns)):
        for position, column in enumerate(columns[row]):
            if column >= 0:
                columns[row, position] = items[row, column]
